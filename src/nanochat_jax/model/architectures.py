"""Loads a researcher's own architecture, which is one Python file with a `class Model(GPT)`.

A stored run holds only the hash of that file. The hash leads to code only once the user has named
a file with that content in this process, so opening a run can't run anything.
"""

import hashlib
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from nanochat_jax.config import ModelConfig
from nanochat_jax.errors import UserError, require
from nanochat_jax.files.usercode import run_source
from nanochat_jax.model.gpt import GPT
from nanochat_jax.runs.folder import ARCHITECTURE, Run
from nanochat_jax.runtime.console import say
from nanochat_jax.runtime.eager import is_eager

HASH_PREFIX = "sha256:"


class Architecture(NamedTuple):
    path: Path
    source: bytes
    model: type[GPT]


_loaded: dict[str, Architecture] = {}  # the files that the user has named, by hash


def load_architecture(config: ModelConfig) -> ModelConfig:
    """Runs the file that a user's settings name, and puts its hash in place of its path."""
    if config.architecture is None or config.architecture.startswith(HASH_PREFIX):
        return config
    return replace(config, architecture=_load(Path(config.architecture)))


def load_run_architecture(run: Run, file: Path | None) -> None:
    """Runs `file`, if it is the one that `run` was trained with.

    Under --debug it may have been edited, to print or to stop, and `run.model` then names it.
    """
    trained_hash = run.model.architecture
    if file:
        require(trained_hash is not None, f"{run.folder} is a plain GPT. Leave out --architecture.")
        edited = f"{file} is not the file that {run.folder} was trained with."
        if _hash(_read(file)) != trained_hash:
            copy = f"The run keeps a copy of that: {run.folder / ARCHITECTURE}."
            require(is_eager(), f"{edited} {copy} An edited file is taken only with --debug.")
            say(f"Note: {edited} --debug takes it all the same.")
        run.description["model"]["architecture"] = _load(file)
    require(
        trained_hash is None or file is not None,
        f"{run.folder} has an architecture of its own, which is Python code. Read it, and if you "
        f"trust it, pass --architecture {run.folder / ARCHITECTURE}.",
    )


def find(config: ModelConfig) -> Architecture | None:
    """Returns the loaded architecture that the settings' hash names, or None for nanochat's."""
    if config.architecture is None:
        return None
    require(
        config.architecture in _loaded,
        f"No file that was named holds the architecture {config.architecture}. Give its path.",
    )
    return _loaded[config.architecture]


def _load(path: Path) -> str:
    """Runs the file, unless one with the same content has been run, and returns its hash."""
    source = _read(path)
    key = _hash(source)
    if key not in _loaded:
        model = run_source(source, path).get("Model")
        if not (isinstance(model, type) and issubclass(model, GPT)):
            raise UserError(f"{path} must define `class Model(GPT)`. See examples/swiglu.py.")
        _loaded[key] = Architecture(path, source, model)
    return key


def _read(path: Path) -> bytes:
    require(path.is_file(), f"{path} is not a file. An architecture is one Python file.")
    return path.read_bytes()


def _hash(source: bytes) -> str:
    return HASH_PREFIX + hashlib.sha256(source).hexdigest()
