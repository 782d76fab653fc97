"""Loads an experiment: one Python file with a researcher's own model, optimizer, schedule or loss.

A stored run holds only the hash of that file, as `model.architecture`. The hash leads to code only
once the user has named a file with that content in this process, so opening a run can't run
anything. A built-in experiment, such as that of `--preset fast`, is stored by its name instead.
"""

import dataclasses
import functools
import hashlib
import inspect
import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from nanochat_jax.config import BUILT_IN, HASH_PREFIX, ModelConfig, OptionValues, settings
from nanochat_jax.errors import UserError, placed, require
from nanochat_jax.files.usercode import blamed_on, run_source
from nanochat_jax.model.gpt import GPT
from nanochat_jax.runs.folder import ARCHITECTURE, Run
from nanochat_jax.runtime.console import say
from nanochat_jax.runtime.eager import is_eager

# The functions that a file may define, and what each is called with.
FUNCTIONS = {
    "optimizer": ["options"],
    "schedule": ["progress", "options"],
    "loss": ["model", "batch", "options"],
    "teachers": ["options"],
}
RECIPES = Path(__file__).parents[1] / "recipes"  # the built-in experiments
REFERENCE = "See docs/experiments.md."


@dataclass(frozen=True)
class NoOptions:
    """The options of a file that defines none."""


class Experiment(NamedTuple):
    """What a file defines. Whatever it leaves out is None, and then stays as in nanochat."""

    path: Path
    source: bytes
    options: Any  # its `Options`, with their defaults
    model: type[GPT] | None
    optimizer: Callable[..., Any] | None
    schedule: Callable[..., Any] | None
    loss: Callable[..., Any] | None
    teachers: Callable[..., Any] | None


_loaded: dict[str, Experiment] = {}  # the files that the user has named, by hash


def load_experiment(config: ModelConfig) -> ModelConfig:
    """Runs the file that a user's settings name, and puts its hash in place of its path.

    The options are checked, and each that wasn't given gets its default.
    """
    if config.architecture is None:
        require(
            not config.options,
            f"options.{next(iter(config.options), '')} needs a file that defines it. "
            "Name one with --experiment.",
        )
        return config
    config = load_file(config)
    return replace(config, options=_as_values(options_of(config)))


def load_file(config: ModelConfig) -> ModelConfig:
    """The same, but it leaves the options as they are."""
    if not config.names_a_path:
        return config
    return replace(config, architecture=_load(Path(str(config.architecture))))


def load_run_experiment(run: Run, file: Path | None) -> None:
    """Runs `file`, if it is the one that `run` was trained with.

    Under --debug it may have been edited, to print or to stop, and `run.model` then names it. A run
    whose file has no `Model` needs no file, and `run.model` is then nanochat's.
    """
    trained_hash = run.model.architecture
    if trained_hash in BUILT_IN:
        require(
            not file or str(file) == trained_hash or is_eager(),
            f"{run.folder} has the model {trained_hash}, which needs no file. "
            "Leave out --experiment.",
        )
        if not file or str(file) == trained_hash:
            return
    if file:
        require(trained_hash is not None, f"{run.folder} is a plain GPT. Leave out --experiment.")
        edited = f"{file} is not the file that {run.folder} was trained with."
        if _hash(_read(file)) != trained_hash:
            copy = f"The run keeps a copy of that: {run.folder / ARCHITECTURE}."
            require(is_eager(), f"{edited} {copy} An edited file is taken only with --debug.")
            say(f"Note: {edited} --debug takes it all the same.")
        run.description["model"]["architecture"] = _load(file)
    if not run.has_own_model:
        run.description["model"] |= {"architecture": None, "options": {}}
    require(
        not run.has_own_model or file is not None,
        f"{run.folder} has a model of its own, which is Python code. Read it, and if you "
        f"trust it, pass --experiment {run.folder / ARCHITECTURE}.",
    )


def find(config: ModelConfig) -> Experiment | None:
    """Returns the loaded experiment that the settings' hash names, or None if they name none."""
    if config.architecture is None:
        return None
    if config.architecture in BUILT_IN and config.architecture not in _loaded:
        _load(RECIPES / BUILT_IN[config.architecture], config.architecture)
    require(
        config.architecture in _loaded,
        f"No file that was named holds the experiment {config.architecture}. Give its path.",
    )
    return _loaded[config.architecture]


def defined_names(config: ModelConfig) -> list[str]:
    """Returns the parts of a run that its experiment replaces, as run.json records them."""
    experiment = find(config)
    return [name for name in ("model", *FUNCTIONS) if getattr(experiment, name, None)]


@functools.cache
def options_of(config: ModelConfig) -> Any:
    """Returns the settings' options as an instance of the file's own `Options`."""
    experiment = find(config)
    if experiment is None:
        return NoOptions()
    with blamed_on(experiment.path), placed(experiment.path):
        return settings.override(experiment.options, config.options, "options.")


def named_teachers(config: ModelConfig) -> dict[str, Any]:
    experiment = find(config)
    if not (experiment and experiment.teachers):
        return {}
    with blamed_on(experiment.path):
        return dict(experiment.teachers(options_of(config)))


def teacher_runs(config: ModelConfig) -> dict[str, Run]:
    """Opens the runs that the experiment's `teachers` names."""
    runs = {}
    for name, folder in named_teachers(config).items():
        require(bool(folder), f"The experiment's `teachers` has no run for {name!r}. Name one.")
        runs[name] = Run.open(Path(folder))
        # An option may come from a stored run, so it must never lead to a file that gets run.
        if not runs[name].has_own_model:
            load_run_experiment(runs[name], None)
        require(
            runs[name].model.architecture in (None, *BUILT_IN, *_loaded),
            f"The teacher {folder} has a model of its own. If you trust its file, call "
            f"nanochat_jax.load({str(folder)!r}, experiment=FILE) at the top of yours.",
        )
        require(
            runs[name].model.vocab_size == config.vocab_size,
            f"The teacher {folder} has another tokenizer. Prepare data with --tokenizer {folder}.",
        )
    return runs


def teacher_configs(config: ModelConfig) -> dict[str, ModelConfig]:
    return {name: run.model for name, run in teacher_runs(config).items()}


def _load(path: Path, built_in: str | None = None) -> str:
    """Runs the file, unless one with the same content has been run, and returns its hash."""
    source = _read(path)
    key = built_in or _hash(source)
    if key not in _loaded:
        names = run_source(source, path)
        model = names.get("Model")
        functions = {name: _function(names.get(name), name, path) for name in FUNCTIONS}
        is_model = isinstance(model, type) and issubclass(model, GPT)
        require(
            is_model or (model is None and any(functions.values())),
            f"{path} must define `class Model(GPT)`, `optimizer`, `schedule` or `loss`. "
            f"{REFERENCE}",
        )
        require(
            bool(functions["loss"]) or not functions["teachers"],
            f"{path} has `teachers`, and no `loss` to use them. {REFERENCE}",
        )
        options = _default_options(names.get("Options", NoOptions), path)
        _loaded[key] = Experiment(path, source, options, model, **functions)
    return key


def _function(function: Any, name: str, path: Path) -> Callable[..., Any] | None:
    if function is not None:
        try:
            inspect.signature(function).bind_partial(*FUNCTIONS[name])
        except TypeError:
            form = f"{name}({', '.join(FUNCTIONS[name])})"
            raise UserError(f"{path}: `{name}` must be a function, as in `def {form}`.") from None
    return function


def _default_options(kind: Any, path: Path) -> Any:
    require(
        isinstance(kind, type)
        and dataclasses.is_dataclass(kind)
        and kind.__dataclass_params__.frozen,  # type: ignore[attr-defined]
        f"{path}: put @dataclass(frozen=True) above `class Options`.",
    )
    try:
        options = kind()
        return settings.override(options, _as_values(options), "options.")
    except (TypeError, UserError) as error:
        raise UserError(
            f"{path}: each option needs a name in lower case, a default, and one of the types int, "
            f"float, bool, str, Path, Literal or tuple. {error}"
        ) from None


def _as_values(options: Any) -> OptionValues:
    """Returns the options as they are stored, with lists for tuples and text for paths."""
    return OptionValues(json.loads(json.dumps(dataclasses.asdict(options), default=str)))


def _read(path: Path) -> bytes:
    require(path.is_file(), f"{path} is not a file. An experiment is one Python file.")
    return path.read_bytes()


def _hash(source: bytes) -> str:
    return HASH_PREFIX + hashlib.sha256(source).hexdigest()
