"""The presets, and the one way in which settings are changed.

A command starts from the default config, and lays a preset, a TOML file and its flags over it, in
that order. Each layer is a nested dict such as {"model": {"depth": 4}}, which `override` checks and
applies. The keyword arguments of the Python API go through it too.
"""

import dataclasses
import numbers
import os
import tomllib
import types
import typing
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, TypeVar

from nanochat_jax.config import (
    LLAMA,
    NOT_IN_LLAMA,
    LoraConfig,
    ModelConfig,
    Optimization,
    OptionValues,
    PretrainConfig,
    RlConfig,
    SftConfig,
)
from nanochat_jax.config.finetuning import UPSTREAM_TOP_K
from nanochat_jax.config.numerals import number, whole_number
from nanochat_jax.errors import UserError, suggestion
from nanochat_jax.files.text import open_text, rest_of

Config = TypeVar("Config")

# nanochat's architecture before 11 January 2026, as in its public d32 and d34 and in
# transformers' NanoChat.
ARCHITECTURE_2025: dict[str, Any] = {
    "value_embeddings": "off",
    "layer_scalars": False,
    "smear": False,
    "backout": False,
    "window_pattern": "L",
    "qk_scale": 1.0,
    "rope_base": 10_000.0,
}
PRESETS: dict[str, dict[str, Any]] = {
    "nano": {
        "model": {
            "width": 128,
            "depth": 4,
            "heads": 4,
            "kv_heads": 4,
            "context": 64,
            "attention_cap": 30.0,
            "value_embeddings": "shared",
        },
        "train": {"tokens_per_parameter": 1.0},
    },
    "small": {"model": {"width": 512, "depth": 6, "heads": 8, "kv_heads": 8, "context": 2048}},
    "medium": {"model": {"width": 1024, "depth": 12, "heads": 16, "kv_heads": 8, "context": 2048}},
    "large": {"model": {"width": 2048, "depth": 24, "heads": 32, "kv_heads": 8, "context": 4096}},
    "xlarge": {"model": {"width": 4096, "depth": 32, "heads": 32, "kv_heads": 8, "context": 4096}},
    "speedrun": {"model": {"depth": 24}, "train": {"tokens_per_parameter": 8.0}},
    "2025": {"model": ARCHITECTURE_2025},
    "fast": {
        "model": {
            "architecture": "builtin:fast",
            "mlp_ratio": 2,
            "qk_scale": 1.0,
            "value_embeddings": "shared",
            "smear": False,
            "backout": False,
        },
        "train": {"batch_scale": 2.0, "group_lr": {"matrices": 1.5}},
    },
    "llama": {
        "model": {
            **NOT_IN_LLAMA,
            "architecture": LLAMA,
            "window_pattern": "L",
            "norm_eps": 1e-5,
            "logit_cap": 0.0,
        }
    },
}
RL_PRESETS: dict[str, dict[str, Any]] = {
    "grpo": {},
    "nanochat": {
        "grpo": {"divide_by_spread": False, "clip": 0.0, "kl": 0.0, "updates": 1},
        "train": {"top_k": UPSTREAM_TOP_K},
    },
}

STAGE_DEFAULTS = {"pretrain": PretrainConfig(), "sft": SftConfig(), "rl": RlConfig()}

HORIZONS = ("steps", "tokens", "flops")  # the three ways to say how long to train
LONGEST_TOML = 2**20  # in characters
TYPES_IN_WORDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
NUMBER_ADVICE = 'Write a number as in 0.5, 1_000_000, 1.5e9 or "1.5B".'


def preset(name: str) -> PretrainConfig:
    """Returns the settings of one of pretraining's presets."""
    return override(PretrainConfig(), _look_up(name, PRESETS))


def with_preset(config: PretrainConfig, name: str | None) -> PretrainConfig:
    """Returns `config` with the changes of a preset, if one is named."""
    return override(config, _look_up(name, PRESETS)) if name else config


def preset_changes(name: str) -> dict[str, Any]:
    """Returns what one of pretraining's presets changes, nested by section."""
    return _look_up(name, PRESETS)


def rl_preset(name: str) -> RlConfig:
    """Returns the settings of one of RL's presets."""
    return override(RlConfig(), _look_up(name, RL_PRESETS))


def override(config: Config, changes: Mapping[str, Any], prefix: str = "") -> Config:
    """Returns a copy of `config` with the nested `changes`.

    Unknown keys and wrong types are errors. `prefix` is the section's name in their messages.
    """
    kinds = typing.get_type_hints(type(config))
    values: dict[str, Any] = {}
    for key, value in changes.items():
        name = key.replace("-", "_").lower()
        if name in values:
            raise UserError(f"{prefix}{name} is set twice. Keep one.")
        if name not in kinds:
            hint = suggestion(prefix + name, _setting_names(config, prefix))
            raise UserError(f"There is no setting {prefix}{key}. {hint}")
        if not (dataclasses.is_dataclass(kinds[name]) or kinds[name] is OptionValues):
            values[name] = _convert(value, kinds[name], prefix + name)
        elif not isinstance(value, Mapping):
            raise UserError(f"{prefix}{name} is a section: write its settings under [{name}].")
        elif kinds[name] is OptionValues:  # they are checked once their file has been run
            given = {str(key).replace("-", "_").lower(): option for key, option in value.items()}
            values[name] = OptionValues(getattr(config, name) | given)
        else:
            values[name] = override(getattr(config, name), value, f"{prefix}{name}.")

    # A horizon replaces that of an earlier layer, whichever unit each is in.
    has_horizon = any(values.get(name) is not None for name in (*HORIZONS, "tokens_per_parameter"))
    if has_horizon and isinstance(config, Optimization):
        for name in HORIZONS:
            if name in kinds:
                values.setdefault(name, None)
    return dataclasses.replace(config, **values)  # type: ignore[type-var]


def with_defaults(description: dict[str, Any]) -> dict[str, Any]:
    """Returns a stored run's description, with the default of each setting that is newer than it.

    So a new setting's default must be what the code did without it.
    """
    filled = dict(description)
    stored_model = description["model"]
    if stored_model.keys() < vars(ModelConfig()).keys():
        model = ModelConfig(**as_first_stored(stored_model))
        filled["model"] = vars(model.resolve(model.vocab_size)) | stored_model
    if lora := description.get("lora"):
        adapter = LoraConfig(**lora)
        filled["lora"] = vars(adapter) | {"alpha": adapter.scale * adapter.rank} | lora
    defaults = STAGE_DEFAULTS.get(description["stage"])
    if defaults and "imported" not in description:  # an imported model wasn't trained here
        filled.setdefault("seed", defaults.seed)
        for section in ("train", "grpo"):
            if hasattr(defaults, section):
                default = dataclasses.asdict(getattr(defaults, section))
                filled[section] = _merged(default, description.get(section, {}))
    return filled


def _merged(defaults: dict[str, Any], stored: dict[str, Any]) -> dict[str, Any]:
    """Returns `defaults | stored`, in every nested section too."""
    merged = defaults | stored
    for key, value in stored.items():
        if isinstance(value, dict) and isinstance(defaults.get(key), dict):
            merged[key] = _merged(defaults[key], value)
    return merged


def as_first_stored(model: dict[str, Any]) -> dict[str, Any]:
    """The first release stored no `untied`, and gave every name a weight of its own."""
    return {"untied": bool(model.get("architecture"))} | model


def override_from_file(config: Config, path: Path) -> Config:
    """Returns a copy of `config` with the changes in a TOML file."""
    with reading_toml(path) as changes:
        return override(config, changes)


@contextmanager
def reading_toml(path: Path) -> Iterator[dict[str, Any]]:
    """Yields the file's content. A UserError that is raised in the block gets the file's name."""
    with open_text(path) as file:
        text = rest_of(file, path, LONGEST_TOML)
    try:
        yield tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise UserError(
            f"{path} is not valid TOML: {error}. Text needs quotes. {NUMBER_ADVICE}"
        ) from None
    except RecursionError:
        raise UserError(f"{path} is nested too deeply. Flatten it.") from None
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def _look_up(name: str, presets: dict[str, dict[str, Any]]) -> dict[str, Any]:
    if name not in presets:
        raise UserError(f"There is no preset {name!r}. {suggestion(name, presets)}")
    return presets[name]


def _setting_names(config: Any, prefix: str) -> list[str]:
    """Returns the dotted name of every setting and section in `config`."""
    names = []
    for name, value in vars(config).items():
        names.append(prefix + name)
        if dataclasses.is_dataclass(value):
            names += _setting_names(value, f"{prefix}{name}.")
    return names


def _convert(value: Any, kind: Any, name: str) -> Any:
    """Returns `value` as the type `kind` of the setting `name`, or says why it can't be that."""
    generic, arguments = typing.get_origin(kind), typing.get_args(kind)
    if generic in (types.UnionType, typing.Union):  # always `T | None`
        return None if value is None else _convert(value, arguments[0], name)
    if generic is Literal:
        choice = value.lower() if isinstance(value, str) else value  # all choices are lower case
        if choice not in arguments:
            raise UserError(f"{name} can't be {value!r}. {suggestion(str(value), arguments)}")
        return choice
    if generic is tuple:
        items = value if isinstance(value, list | tuple) else [value]
        if ... not in arguments and len(items) != len(arguments):
            raise UserError(f"{name} takes {len(arguments)} values, not {len(items)}.")
        return tuple(_convert(item, arguments[0], name) for item in items)
    return _convert_scalar(value, kind, name)


def _convert_scalar(value: Any, kind: type, name: str) -> Any:
    if type(value) is kind:
        return value
    if kind in (str, Path) and isinstance(value, str | os.PathLike):
        return kind(value)
    if isinstance(value, numbers.Real) and not isinstance(value, bool):  # NumPy's too
        value = int(value) if isinstance(value, numbers.Integral) else float(value)
    expected = TYPES_IN_WORDS.get(kind, "a path")
    if kind not in (int, float) or type(value) not in (int, float, str):
        raise UserError(f"{name} must be {expected}, not {value!r}.")
    try:
        return whole_number(str(value)) if kind is int else number(str(value))
    except ValueError:
        raise UserError(f"{name} must be {expected}, not {value!r}. {NUMBER_ADVICE}") from None
