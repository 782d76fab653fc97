"""Dataclasses into flags, and results into standard output."""

import argparse
import dataclasses
import json
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar

import tyro
from tyro.constructors import ConstructorRegistry, PrimitiveConstructorSpec, PrimitiveTypeInfo

from nanochat_jax.config import Device, Dtype, PretrainConfig, settings
from nanochat_jax.config.numerals import number, whole_number
from nanochat_jax.data.readers import END_OF_TEXT
from nanochat_jax.errors import UserError
from nanochat_jax.runtime.console import printable

T = TypeVar("T")

# A nested dataclass whose flags take no prefix.
Inline = Annotated[T, tyro.conf.arg(name="")]
Switch = tyro.conf.FlagCreatePairsOff[bool]

_registry = ConstructorRegistry()


@_registry.primitive_rule
def _numbers_such_as_1e9(info: PrimitiveTypeInfo) -> PrimitiveConstructorSpec[float] | None:
    if info.type not in (int, float):
        return None
    read, kinds = (whole_number, (int,)) if info.type is int else (number, (int, float))
    return PrimitiveConstructorSpec(
        nargs=1,
        metavar="INT" if info.type is int else "FLOAT",
        instance_from_str=lambda words: read(words[0]),
        is_instance=lambda value: isinstance(value, kinds),
        str_from_instance=lambda value: [str(value)],
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class DebugFlags:  # cli/main.py acts on it
    debug: Switch = False
    """Compile nothing, so that print() and breakpoint() in the model show real values. Slow."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunFlags(DebugFlags):
    run: tyro.conf.Positional[Path]
    """The folder of a run."""
    device: Device = "auto"
    """auto: an accelerator if JAX finds one."""
    dtype: Dtype = "auto"
    """Type of the computation. auto: bfloat16 on accelerators with it."""
    architecture: Path | None = None
    """The Python file of a run that has an architecture of its own. It is run."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class PresetFlags:
    preset: str | None = None
    """nano, small, medium, large, xlarge, speedrun, or 2025 for that year's architecture."""
    config: Path | None = None
    """A TOML file of settings. It overrides the preset, and flags override it."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class TaskDataFlags:
    task_data: Path | None = None
    """A folder that holds gsm8k, mmlu, arc, humaneval, smoltalk or core, in place of downloads.
    None: $NANOCHAT_TASK_DATA, if that is set."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScoringFlags(TaskDataFlags):
    limit: int | None = None
    """Score only this many examples of each task, always the same ones."""
    run_code: Switch = False
    """Let HumanEval run the code that the model writes, in a child process with limits."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class FinetuneFlags(DebugFlags, TaskDataFlags):
    init: Path
    """The run to start from."""
    out: Path
    """The folder of the new run."""
    architecture: Path | None = None
    """The Python file of a first run that has an architecture of its own. It is run."""
    config: Path | None = None
    """A TOML file of settings. Flags override it."""
    json: Switch = False
    """Print the result as JSON."""


@dataclasses.dataclass(frozen=True)
class ReadingFlags:
    """How to find the documents in a file."""

    column: str = "text"
    """The field of a record that holds its text."""
    separator: str = END_OF_TEXT
    r"""What parts the documents of a plain text file. Write a line break as \n."""

    @property
    def literal_separator(self) -> str:
        return self.separator.replace(r"\n", "\n")


def parse(flags: type[T], command: str, arguments: list[str]) -> T:
    arguments = _gathered(arguments, _list_flags(flags))
    return tyro.cli(flags, args=arguments, prog=f"nanochat {command}", registry=_registry)


def parse_pretraining(flags: type[T], command: str, arguments: list[str]) -> tuple[T, Any]:
    name = peek("--preset", arguments)
    defaults = settings.preset(name) if name else PretrainConfig()
    return parse_layered(flags, command, arguments, defaults)


def parse_layered(flags: type[T], command: str, arguments: list[str], config: Any) -> tuple[T, Any]:
    """Parses `flags` with a config beside them: `config`, then --config's file, then the flags."""
    if path := peek("--config", arguments):
        config = settings.override_from_file(config, Path(path))
    return parse_over(flags, command, arguments, config)


def parse_over(flags: type[T], command: str, arguments: list[str], config: Any) -> tuple[T, Any]:
    """Parses `flags`, and flags that change `config`."""
    # Flags are parsed over a config without a horizon, so that any one they give replaces it.
    blank = {name: None for name in settings.HORIZONS if hasattr(config.train, name)}
    shown = dataclasses.replace(config, train=dataclasses.replace(config.train, **blank))
    both = dataclasses.make_dataclass(
        "Both",
        [
            ("flags", Inline[flags]),  # type: ignore[valid-type, misc]
            ("settings", Inline[type(config)], dataclasses.field(default=shown)),  # type: ignore[misc]
        ],
        namespace={"__doc__": flags.__doc__},
    )
    parsed: Any = parse(both, command, arguments)
    return parsed.flags, settings.override(config, _changes(shown, parsed.settings))


def peek(flag: str, arguments: list[str]) -> str | None:
    """The value of a flag that decides the defaults of the others."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument(flag, dest="value")
    try:
        return parser.parse_known_args(arguments)[0].value
    except argparse.ArgumentError:
        raise UserError(f"{flag} needs a value.") from None


def print_json(value: Any) -> None:
    print(json.dumps(value))


def print_result(found: T, as_json: bool, describe: Callable[[T], object]) -> None:
    print(json.dumps(found) if as_json else printable(str(describe(found))))


def _list_flags(flags: Any) -> set[str]:
    names = set()
    for name, kind in typing.get_type_hints(flags).items():
        if dataclasses.is_dataclass(kind):
            names |= _list_flags(kind)
        elif typing.get_origin(kind) is list or ... in typing.get_args(kind):
            names.add(f"--{name.replace('_', '-')}")
    return names


def _gathered(arguments: list[str], list_flags: set[str]) -> list[str]:
    """Joins the values of a list's flag that is given twice. tyro would keep only the last."""
    groups: list[list[str]] = [[]]
    seen: dict[str, list[str]] = {}
    current = groups[0]
    for word in arguments:
        flag, _, value = word.partition("=")
        if (flag := flag.replace("_", "-")) in list_flags:
            if flag not in seen:
                groups.append(seen.setdefault(flag, [flag]))
            current = seen[flag]
            current += [value] * bool(value)
        elif word.startswith("--"):
            groups.append(current := [word])
        else:
            current.append(word)
    return [word for group in groups for word in group]


def _changes(before: Any, after: Any) -> dict[str, Any]:
    return {
        name: _changes(getattr(before, name), value) if dataclasses.is_dataclass(value) else value
        for name, value in vars(after).items()
        if value != getattr(before, name)
    }
