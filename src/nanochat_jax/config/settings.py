"""Lays a preset, then a TOML file, then flags over the default config."""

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

from nanochat_jax.config import PretrainConfig, RlConfig
from nanochat_jax.config.finetuning import UPSTREAM_TOP_K
from nanochat_jax.config.numerals import number, whole_number
from nanochat_jax.errors import UserError, suggestion
from nanochat_jax.files.text import open_text, rest_of

Config = TypeVar("Config")

KINDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
NUMBERS = 'Write a number as in 0.5, 1_000_000, 1.5e9 or "1.5B".'
LONGEST_TOML = 2**20
HORIZONS = ("steps", "tokens", "flops")


def _shape(width: int, depth: int, heads: int, kv_heads: int, context: int) -> dict[str, Any]:
    return {
        "width": width,
        "depth": depth,
        "heads": heads,
        "kv_heads": kv_heads,
        "context": context,
    }


# Upstream's before 11 January 2026, as in its public d32 and d34 and in transformers' NanoChat.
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
        "model": _shape(128, 4, 4, 4, 64) | {"attention_cap": 30.0, "value_embeddings": "shared"},
        "train": {"tokens_per_parameter": 1.0},
    },
    "small": {"model": _shape(512, 6, 8, 8, 2048)},
    "medium": {"model": _shape(1024, 12, 16, 8, 2048)},
    "large": {"model": _shape(2048, 24, 32, 8, 4096)},
    "xlarge": {"model": _shape(4096, 32, 32, 8, 4096)},
    "speedrun": {"model": {"depth": 24}, "train": {"tokens_per_parameter": 8.0}},
    "2025": {"model": ARCHITECTURE_2025},
}
RL_PRESETS: dict[str, dict[str, Any]] = {
    "grpo": {},
    "nanochat": {
        "grpo": {"divide_by_spread": False, "clip": 0.0, "kl": 0.0, "updates": 1},
        "train": {"top_k": UPSTREAM_TOP_K},
    },
}


def preset(name: str) -> PretrainConfig:
    return _preset(PretrainConfig(), name, PRESETS)


def rl_preset(name: str) -> RlConfig:
    return _preset(RlConfig(), name, RL_PRESETS)


def _preset(defaults: Config, name: str, presets: dict[str, dict[str, Any]]) -> Config:
    if name not in presets:
        raise UserError(f"There is no preset {name!r}. {suggestion(name, presets)}")
    return override(defaults, presets[name])


def override_from_file(config: Config, path: Path) -> Config:
    with reading_toml(path) as changes:
        return override(config, changes)


@contextmanager
def reading_toml(path: Path) -> Iterator[dict[str, Any]]:
    """The file's content. A mistake that is found while using it gets the file's name."""
    with open_text(path) as file:
        text = rest_of(file, path, LONGEST_TOML)
    try:
        yield tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise UserError(
            f"{path} is not valid TOML: {error}. Text needs quotes. {NUMBERS}"
        ) from None
    except RecursionError:
        raise UserError(f"{path} is nested too deeply. Flatten it.") from None
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def override(config: Config, changes: Mapping[str, Any], prefix: str = "") -> Config:
    """A copy of `config` with the nested `changes`. Unknown keys and wrong types are errors."""
    kinds = typing.get_type_hints(type(config))
    values: dict[str, Any] = {}
    for key, value in changes.items():
        name = key.replace("-", "_").lower()
        if name in values:
            raise UserError(f"{prefix}{name} is set twice. Keep one.")
        if name not in kinds:
            hint = suggestion(prefix + name, _setting_names(config, prefix))
            raise UserError(f"There is no setting {prefix}{key}. {hint}")
        if not dataclasses.is_dataclass(kinds[name]):
            values[name] = _convert(value, kinds[name], prefix + name)
        elif isinstance(value, Mapping):
            values[name] = override(getattr(config, name), value, f"{prefix}{name}.")
        else:
            raise UserError(f"{prefix}{name} is a section: write its settings under [{name}].")
    # A horizon replaces that of an earlier layer, whichever unit each is in.
    if any(values.get(name) is not None for name in (*HORIZONS, "tokens_per_parameter")):
        values = {name: None for name in HORIZONS if name in kinds} | values
    return dataclasses.replace(config, **values)  # type: ignore[type-var]


def _setting_names(config: Any, prefix: str) -> list[str]:
    names = []
    for name, value in vars(config).items():
        names.append(prefix + name)
        if dataclasses.is_dataclass(value):
            names += _setting_names(value, f"{prefix}{name}.")
    return names


def _convert(value: Any, kind: Any, name: str) -> Any:
    if typing.get_origin(kind) in (types.UnionType, typing.Union):
        return None if value is None else _convert(value, typing.get_args(kind)[0], name)
    if typing.get_origin(kind) is Literal:
        if value not in typing.get_args(kind):
            hint = suggestion(str(value), typing.get_args(kind))
            raise UserError(f"{name} can't be {value!r}. {hint}")
        return value
    if typing.get_origin(kind) is tuple:
        values, kinds = value if isinstance(value, list | tuple) else [value], typing.get_args(kind)
        if ... not in kinds and len(values) != len(kinds):
            raise UserError(f"{name} takes {len(kinds)} values, not {len(values)}.")
        return tuple(_convert(item, typing.get_args(kind)[0], name) for item in values)
    if type(value) is kind:
        return value
    if kind in (str, Path) and isinstance(value, str | os.PathLike):
        return kind(value)
    if isinstance(value, numbers.Real) and not isinstance(value, bool):  # NumPy's too
        value = int(value) if isinstance(value, numbers.Integral) else float(value)
    wanted = KINDS.get(kind, "a path")
    try:
        if kind in (int, float) and type(value) in (int, float, str):
            return whole_number(str(value)) if kind is int else number(str(value))
    except ValueError:
        raise UserError(f"{name} must be {wanted}, not {value!r}. {NUMBERS}") from None
    raise UserError(f"{name} must be {wanted}, not {value!r}.")
