"""The plain export: safetensors under our own names, with the model's settings and tokenizer.

hf_model.py reads and writes its safetensors files, and its record of the run, through this file.
"""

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
from nanochat_jax.errors import UserError, placed, require
from nanochat_jax.files.storage import TOKENIZER_NAME, read_versioned, write_versioned
from nanochat_jax.interop.folders import Folder
from nanochat_jax.interop.layouts import PLAIN, IncomingModel, OutgoingModel, Stored, Tensor
from nanochat_jax.model import experiments
from nanochat_jax.runs.folder import ARCHITECTURE

FORMAT_VERSION = 1
DESCRIPTION = "model.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"


def read(folder: Folder) -> IncomingModel:
    """Reads a plain export."""
    path = folder.get(DESCRIPTION)
    stored = read_versioned(path, FORMAT_VERSION)

    def tokenizer() -> Tokenizer | None:
        if TOKENIZER_NAME not in folder.names:
            return None
        return Tokenizer.load(folder.get(TOKENIZER_NAME).parent)

    return IncomingModel(
        format="safetensors",
        place=path.parent,
        model=stored_model(stored.get("model"), path),
        layout=PLAIN,
        tensors=read_tensors(folder),
        tokenizer=tokenizer,
        **read_history(stored),
    )


def write(outgoing: OutgoingModel, out: Path) -> None:
    """Writes the weights, the settings, the tokenizer and any architecture file."""
    write_tensors(outgoing.tensors(PLAIN), out, "flax")
    description = {"model": asdict(outgoing.model)} | history(outgoing)
    write_versioned(out / DESCRIPTION, FORMAT_VERSION, description)
    outgoing.tokenizer.save(out)
    if architecture := experiments.find(outgoing.model):
        (out / ARCHITECTURE).write_bytes(architecture.source)


def history(outgoing: OutgoingModel) -> dict[str, Any]:
    """Returns what an export records about the run that it came from."""
    return {
        "stage": outgoing.stage,
        "step": outgoing.step,
        "synthetic": outgoing.is_synthetic,
        "lists_tools": outgoing.tokenizer.lists_tools,
    }


def read_history(stored: dict[str, Any]) -> dict[str, Any]:
    """Reads back what `history` recorded, with a default for whatever is missing or wrong."""
    stage, step = stored.get("stage"), stored.get("step")
    return {
        "stage": stage if stage in ("pretrain", "sft", "rl") else None,
        "step": step if type(step) is int and step > 0 else 1,
        "is_synthetic": stored.get("synthetic") is True,
        "lists_tools": stored.get("lists_tools") is True,
        "was_exported_here": bool(stored),
    }


def stored_model(fields: Any, path: Path) -> ModelConfig:
    """Checks the model settings that were read from `path`, and returns them resolved."""
    with placed(path):
        require(isinstance(fields, dict) and bool(fields.get("vocab_size")), "it has no model.")
        model = settings.override(ModelConfig(), settings.as_first_stored(fields), "model.")
        require(not model.names_a_path, "its architecture is no hash.")
        return model.resolve(model.vocab_size)


def read_tensors(folder: Folder) -> dict[str, Stored]:
    """Lists the tensors of a folder's safetensors file, or of its shards, without reading any."""
    names = [WEIGHTS]
    if INDEX in folder.names:
        weight_map = folder.json(INDEX).get("weight_map")
        if isinstance(weight_map, dict):
            names = sorted({str(name) for name in weight_map.values()})
    tensors: dict[str, Stored] = {}
    for name in names:
        require(
            name in folder.names, f"{folder.label} has no {name}. Save the model as safetensors."
        )
        path = folder.get(name)
        with _opened(path) as file:
            shapes = {key: tuple(file.get_slice(key).get_shape()) for key in file.keys()}  # noqa: SIM118
        for key, shape in shapes.items():
            require(key not in tensors, f"{folder.label} has {key} in two files. Fetch it again.")
            tensors[key] = Stored(shape, functools.partial(_read, path, key))
    return tensors


def write_tensors(tensors: dict[str, Tensor], out: Path, framework: str) -> None:
    """Writes the tensors to the folder's one safetensors file."""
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
