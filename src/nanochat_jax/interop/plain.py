"""Safetensors files, and the plain export: our own names, settings and tokenizer."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 (it gives NumPy bfloat16)
from safetensors import safe_open
from safetensors.numpy import save_file

from nanochat_jax.config import ModelConfig, settings
from nanochat_jax.data.tokenizer import Tokenizer
from nanochat_jax.errors import UserError, require
from nanochat_jax.files.storage import TOKENIZER_NAME, read_versioned, write_versioned
from nanochat_jax.interop.folders import Folder
from nanochat_jax.interop.layouts import PLAIN, Foreign, Leaving, Stored, Tensor
from nanochat_jax.model import architectures
from nanochat_jax.runs.folder import ARCHITECTURE

FORMAT_VERSION = 1
DESCRIPTION = "model.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"


def read(folder: Folder) -> Foreign:
    path = folder.get(DESCRIPTION)
    stored = read_versioned(path, FORMAT_VERSION)

    def tokenizer() -> Tokenizer | None:
        is_there = TOKENIZER_NAME in folder.names
        return Tokenizer.load(folder.get(TOKENIZER_NAME).parent) if is_there else None

    model = stored_model(stored.get("model"), path)
    return Foreign(
        "safetensors", path.parent, model, PLAIN, read_tensors(folder), tokenizer, **past(stored)
    )


def write(leaving: Leaving, out: Path) -> None:
    write_tensors(leaving.tensors(PLAIN), out, "flax")
    write_versioned(
        out / DESCRIPTION, FORMAT_VERSION, {"model": asdict(leaving.model)} | history(leaving)
    )
    leaving.tokenizer.save(out)
    if own := architectures.find(leaving.model):
        (out / ARCHITECTURE).write_bytes(own.source)


def history(leaving: Leaving) -> dict[str, Any]:
    return {"stage": leaving.stage, "step": leaving.step, "synthetic": leaving.is_synthetic}


def past(stored: dict[str, Any]) -> dict[str, Any]:
    """`history`, read back."""
    stage, step = stored.get("stage"), stored.get("step")
    return {
        "stage": stage if stage in ("pretrain", "sft", "rl") else None,
        "step": step if type(step) is int and step > 0 else 1,
        "is_synthetic": stored.get("synthetic") is True,
    }


def stored_model(fields: Any, path: Path) -> ModelConfig:
    try:
        require(isinstance(fields, dict) and bool(fields.get("vocab_size")), "it has no model.")
        model = settings.override(ModelConfig(), fields, "model.")
        own = model.architecture
        # A path would be run.
        require(
            not own or own.startswith(architectures.HASH_PREFIX), "its architecture is no hash."
        )
        return model.resolve(model.vocab_size)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def read_tensors(folder: Folder) -> dict[str, Stored]:
    names = [WEIGHTS]
    if INDEX in folder.names:
        places = folder.json(INDEX).get("weight_map")
        names = sorted(set(map(str, places.values()))) if isinstance(places, dict) else names
    found: dict[str, Stored] = {}
    for name in names:
        require(
            name in folder.names, f"{folder.label} has no {name}. Save the model as safetensors."
        )
        with _opened(path := folder.get(name)) as file:
            shapes = {key: tuple(file.get_slice(key).get_shape()) for key in file.keys()}  # noqa: SIM118
        for key, shape in shapes.items():
            require(key not in found, f"{folder.label} has {key} in two files. Fetch it again.")
            found[key] = Stored(shape, functools.partial(_read, path, key))
    return found


def write_tensors(tensors: dict[str, Tensor], out: Path, framework: str) -> None:
    save_file(tensors, out / WEIGHTS, metadata={"format": framework})
    (out / WEIGHTS).chmod(out.stat().st_mode & 0o666)  # the library lets only its owner read it


def _read(path: Path, key: str) -> Tensor:
    with _opened(path) as file:  # anew for each, so that no more than one stays mapped
        return file.get_tensor(key)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "numpy") as file:
            yield file
    except MemoryError:
        raise
    except Exception as error:
        raise UserError(f"{path} can't be read as safetensors ({error}). Fetch it again.") from None
