"""Parses a command line into dataclasses, with tyro, and prints a command's result.

Each field of a dataclass becomes a flag, and its docstring becomes the flag's help. The groups of
flags that several commands take are here too.
"""

import argparse
import dataclasses
import json
import re
import typing
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, TypeVar

import tyro
from tyro.constructors import ConstructorRegistry, PrimitiveConstructorSpec, PrimitiveTypeInfo

from nanochat_jax.config import (
    Device,
    Dtype,
    ModelConfig,
    OptionValues,
    PretrainConfig,
    Quantize,
    settings,
)
from nanochat_jax.config.numerals import number, whole_number
from nanochat_jax.data.readers import END_OF_TEXT
from nanochat_jax.errors import UserError, require
from nanochat_jax.runtime.console import printable, say

if typing.TYPE_CHECKING:
    from nanochat_jax.inference.trained import TrainedModel

T = TypeVar("T")

EXPERIMENT_FLAGS = ("--experiment", "--architecture", "--model.architecture")

# A nested dataclass whose flags take no prefix: --top-k, and not --sampling.top-k.
Inline = Annotated[T, tyro.conf.arg(name="")]
# A flag that is off unless it is given, and has no --no-… twin.
Switch = tyro.conf.FlagCreatePairsOff[bool]


@dataclass(frozen=True, kw_only=True)
class DebugFlags:  # cli/main.py acts on it
    debug: Switch = False
    """Compile nothing, so that print() and breakpoint() in the model show real values. Slow."""


@dataclass(frozen=True, kw_only=True)
class ExperimentFlags:
    experiment: Path | None = None
    """The Python file of a run whose experiment has a model of its own. Its code is run."""
    architecture: Path | None = None
    """Another name for --experiment."""

    @property
    def experiment_file(self) -> Path | None:
        require(not (self.experiment and self.architecture), "Leave out --architecture.")
        return self.experiment or self.architecture


@dataclass(frozen=True, kw_only=True)
class RunFlags(ExperimentFlags, DebugFlags):
    run: tyro.conf.Positional[Path]
    """The folder of a run, or RUN@STEP for a kept checkpoint."""
    device: Device = "auto"
    """The kind of device to compute on. auto: a GPU or TPU if JAX finds one."""
    dtype: Dtype = "auto"
    """The precision to compute in. auto: bfloat16 on accelerators that have it."""


@dataclass(frozen=True, kw_only=True)
class InferenceFlags(RunFlags):
    quantize: Quantize | None = None
    """Round the weights to int8, which takes a quarter of the memory, and is faster on a CPU."""

    def load(self, for_scoring: bool = False) -> "TrainedModel":
        from nanochat_jax.inference.trained import load

        file = self.experiment_file
        return load(self.run, self.device, self.dtype, file, None, for_scoring, self.quantize)


@dataclass(frozen=True, kw_only=True)
class ToolFlags:
    tools: Path | None = None
    """A Python file of functions that the model may call, as it calls the calculator.
    Its code is run."""


@dataclass(frozen=True, kw_only=True)
class PresetFlags:
    preset: str | None = None
    """Settings to start from: nano, small, medium, large, xlarge or speedrun.
    fast is our best recipe for small models, and 2025 gives that year's architecture.
    llama is Llama's architecture, which llama.cpp can run."""
    config: Path | None = None
    """A TOML file of settings. It overrides the preset, and flags override it."""


@dataclass(frozen=True, kw_only=True)
class TaskDataFlags:
    task_data: Path | None = None
    """A folder that holds gsm8k, mmlu, arc, humaneval, smoltalk or core, in place of downloads.
    None: $NANOCHAT_TASK_DATA, if that is set."""


@dataclass(frozen=True, kw_only=True)
class ScoringFlags(TaskDataFlags):
    limit: int | None = None
    """Score only this many examples of each task, always the same ones."""
    run_code: Switch = False
    """Let HumanEval run the code that the model writes, in a child process with limits."""


@dataclass(frozen=True)
class ReadingFlags:
    """How to find the documents in a file."""

    column: str = "text"
    """The field of a record that holds its text."""
    separator: str = END_OF_TEXT
    r"""The text that separates the documents of a plain text file. Write a line break as \n."""

    @property
    def literal_separator(self) -> str:
        """The separator, with a real line break wherever the flag spelled one."""
        return self.separator.replace(r"\n", "\n")


def parse(flags_class: type[T], command: str, arguments: list[str]) -> T:
    """Returns the flags that `arguments` give. With --help or a mistake, it prints and exits."""
    arguments = _settle_repeats(arguments, _list_flags(flags_class))
    registry = ConstructorRegistry()
    registry.primitive_rule(_number_rule)
    return tyro.cli(
        flags_class,
        args=arguments,
        prog=f"nanochat {command}",
        registry=registry,
        config=(tyro.conf.HelptextFromCommentsOff,),  # searching for comments slows every start
    )


def parse_pretraining(
    flags_class: type[T], command: str, arguments: list[str], defaults: PretrainConfig | None = None
) -> tuple[T, PretrainConfig]:
    """Returns the flags and pretraining's settings: --preset, then --config, then the flags."""
    defaults = layered(defaults or PretrainConfig(), arguments)
    return parse_with_settings(flags_class, command, arguments, defaults)


def layered(defaults: PretrainConfig, arguments: list[str]) -> PretrainConfig:
    """Returns `defaults` under --preset and --config, and before the other flags."""
    defaults = settings.with_preset(defaults, peek("--preset", arguments))
    path = peek("--config", arguments)
    return settings.override_from_file(defaults, Path(path)) if path else defaults


def parse_layered(
    flags_class: type[T], command: str, arguments: list[str], defaults: Any
) -> tuple[T, Any]:
    """Returns the flags and the settings: `defaults`, then --config's file, then the flags."""
    if path := peek("--config", arguments):
        defaults = settings.override_from_file(defaults, Path(path))
    return parse_with_settings(flags_class, command, arguments, defaults)


def parse_with_settings(
    flags_class: type[T], command: str, arguments: list[str], defaults: Any
) -> tuple[T, Any]:
    """Returns the flags, and `defaults` as changed by flags such as --model.depth."""
    # Only one of steps, tokens and FLOPs may be set. So the parser starts from none of them, and
    # whichever the flags give then replaces the one in `defaults`.
    no_horizon = {name: None for name in settings.HORIZONS if hasattr(defaults.train, name)}
    start = replace(defaults, train=replace(defaults.train, **no_horizon))
    file = experiment_named(arguments) or defaults.experiment
    if isinstance(defaults, PretrainConfig):
        file = file or defaults.model.architecture
        start = replace(start, model=replace(start.model, options=OptionValues()))
    start = replace(start, options=OptionValues())
    inline: Any = Inline
    fields = [
        ("flags", inline[flags_class]),
        ("settings", inline[type(defaults)], dataclasses.field(default=start)),
    ]
    parsed, options = parse_with_options(fields, flags_class.__doc__, command, arguments, file)
    changes = _typed_settings(parsed.settings, typed_keys(arguments))
    changes["options"] = options
    if "experiment" in changes:  # which pretraining's settings have already moved into `model`
        changes["experiment"] = peek("--experiment", arguments)
    return parsed.flags, settings.override(defaults, changes)


def experiment_named(arguments: list[str]) -> str | None:
    """Returns the file that --experiment names, or one of that flag's older names."""
    files = {peek(flag, arguments) for flag in EXPERIMENT_FLAGS} - {None}
    require(len(files) < 2, f"Give only one of {', '.join(EXPERIMENT_FLAGS)}.")
    return files.pop() if files else None


def parse_with_options(
    fields: list[Any], summary: str | None, command: str, arguments: list[str], file: str | None
) -> tuple[Any, dict[str, Any]]:
    """Parses the `fields`, and returns them with the typed options of the experiment in `file`."""
    typed = typed_keys(arguments)
    names = sorted(key for key in typed if key.startswith("options."))
    require(
        bool(file) or not names,
        f"--{''.join(names[:1])} needs a file that defines it. Name one with --experiment.",
    )
    has_options = bool(file) and (bool(names) or "--help" in arguments or "-h" in arguments)
    if has_options:
        from nanochat_jax.model import experiments  # which imports JAX

        model = experiments.load_file(ModelConfig(architecture=file))
        defaults = experiments.options_of(model)
        fields = [
            *fields,
            (
                "own",
                Annotated[type(defaults), tyro.conf.arg(name="options")],
                dataclasses.field(default=defaults),
            ),
        ]
    everything = dataclasses.make_dataclass("Everything", fields, namespace={"__doc__": summary})
    parsed: Any = parse(everything, command, arguments)
    return parsed, _typed_settings(parsed.own, typed, "options.") if has_options else {}


def typed_keys(arguments: list[str]) -> set[str]:
    """Returns the dotted key of each flag that was typed. --model.no-smear gives model.smear."""
    flags = filter(None, map(_flag_of, arguments))
    return {re.sub(r"(--|(?<=\.))(no-)?", "", flag).replace("-", "_") for flag in flags}


def peek(flag: str, arguments: list[str]) -> str | None:
    """Returns one flag's value ahead of parsing, for a flag that sets the others' defaults."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument(flag, dest="value")
    try:
        known, _ = parser.parse_known_args(arguments)
    except argparse.ArgumentError:
        raise UserError(f"{flag} needs a value.") from None
    return known.value


def print_json(value: Any) -> None:
    print(json.dumps(value))


def print_result(result: T, as_json: bool, describe: Callable[[T], object]) -> None:
    """Prints the result as JSON, or else in the words that `describe` gives it."""
    if as_json:
        print_json(result)
    else:
        print(printable(str(describe(result))))


def _number_rule(info: PrimitiveTypeInfo) -> PrimitiveConstructorSpec[float] | None:
    """Teaches tyro to read every int and float as people write them, such as 1e9 or 1.5B."""
    if info.type is int:
        return PrimitiveConstructorSpec(
            nargs=1,
            metavar="INT",
            instance_from_str=lambda words: whole_number(words[0]),
            is_instance=lambda value: isinstance(value, int),
            str_from_instance=lambda value: [str(value)],
        )
    if info.type is float:
        return PrimitiveConstructorSpec(
            nargs=1,
            metavar="FLOAT",
            instance_from_str=lambda words: number(words[0]),
            is_instance=lambda value: isinstance(value, int | float),
            str_from_instance=lambda value: [str(value)],
        )
    return None


def _flag_of(word: str) -> str | None:
    """Returns the flag that a word names, as in --top-k for --top_k=5, or None if it is a value."""
    match = re.fullmatch(r"(--[a-z][\w.-]*)(=.*)?", word, re.DOTALL)
    return match[1].replace("_", "-") if match else None


def _list_flags(flags_class: Any, prefix: str = "--") -> set[str]:
    """Returns the flags that take any number of values."""
    flags = set()
    annotated = typing.get_type_hints(flags_class, include_extras=True)
    for name, kind in typing.get_type_hints(flags_class).items():
        flag = prefix + name.replace("_", "-")
        if dataclasses.is_dataclass(kind):
            is_inline = annotated[name] is not kind
            flags |= _list_flags(kind, prefix if is_inline else f"{flag}.")
        elif typing.get_origin(kind) is list or ... in typing.get_args(kind):
            flags.add(flag)
    return flags


def _settle_repeats(arguments: list[str], list_flags: set[str]) -> list[str]:
    """Rewrites `--data a --data b` as `--data a b`, since tyro would keep only the last.

    Of any other flag the last does count, so that a script can append to its defaults.
    """
    end = arguments.index("--") if "--" in arguments else len(arguments)
    group: list[str] = []  # a flag and its values. The first group is what precedes any flag
    groups = [group]
    group_of_flag: dict[str, list[str]] = {}
    for word in arguments[:end]:
        flag = _flag_of(word)
        if flag is None:
            group.append(word)
        elif flag in list_flags and flag in group_of_flag:
            group = group_of_flag[flag]
            if "=" in word:
                value = word.partition("=")[2]
                is_like_a_flag = bool(re.match(r"-+[^\W\d]|--$", value))
                require(not is_like_a_flag, f"Put {word} before any other {flag}.")
                group.append(value)
        else:
            if flag in group_of_flag:
                say(f"Note: {flag} is given more than once. The last one counts.")
            group = group_of_flag[flag] = [word]
            groups.append(group)
    return [word for group in groups for word in group] + arguments[end:]


def _typed_settings(config: Any, typed: set[str], prefix: str = "") -> dict[str, Any]:
    """Returns those settings of `config` whose dotted keys are in `typed`, nested by section."""
    changes = {}
    for name, value in vars(config).items():
        if dataclasses.is_dataclass(value):
            changes[name] = _typed_settings(value, typed, f"{prefix}{name}.")
        elif prefix + name in typed:
            changes[name] = value
    return changes
