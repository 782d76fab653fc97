"""Orbax checkpoints: checkpoints/STEP/{params,optimizer}, each a flat dictionary of arrays."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp

from nanochat_jax.config import require
from nanochat_jax.errors import UserError
from nanochat_jax.files import UNFINISHED_SUFFIX
from nanochat_jax.runs import CHECKPOINTS

_WRAPPERS = ("inner_states", "inner_state")


def saved_steps(run: Path) -> list[int]:
    return sorted(int(path.name) for path in (run / CHECKPOINTS).glob("*") if path.name.isdecimal())


def latest_step(run: Path) -> int:
    steps = saved_steps(run)
    if not steps:
        raise UserError(f"{run} has no checkpoint. Run its training command again.")
    return steps[-1]


def save(run: Path, step: int, items: dict[str, Any], keep: int) -> None:
    """A folder gets its number last and loses it first, so a numbered one is always whole."""
    root = run.absolute() / CHECKPOINTS
    unfinished = root / f"{step}{UNFINISHED_SUFFIX}"
    for leftover in root.glob(f"*{UNFINISHED_SUFFIX}"):
        shutil.rmtree(leftover)
    with ocp.StandardCheckpointer() as checkpointer:
        for name, tree in items.items():
            checkpointer.save(unfinished / name, _flatten(tree))
    unfinished.rename(root / str(step))
    for old in saved_steps(run)[:-keep]:
        shutil.rmtree((root / str(old)).rename(root / f"{old}{UNFINISHED_SUFFIX}"))


def item(run: Path, step: int, name: str) -> Path:
    return run / CHECKPOINTS / str(step) / name


def restore(run: Path, step: int, name: str, like: Any, device: jax.Device) -> Any:
    path = item(run, step, name)
    cure = f"Move {path.parent} away to go back to the checkpoint before it."
    return read(path, like, device, cure)


def write(path: Path, tree: Any) -> None:
    with _whole_or_absent(path) as unfinished, ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(unfinished, _flatten(tree))


def link(source: Path, path: Path) -> None:
    """A copy of an item. Where the file system has hard links, it takes no room."""

    def link_or_copy(old: str, new: str) -> None:
        try:
            os.link(old, new)
        except OSError:
            shutil.copyfile(old, new)

    with _whole_or_absent(path) as unfinished:
        shutil.copytree(source, unfinished, copy_function=link_or_copy)


def read(path: Path, like: Any, device: jax.Device, cure: str) -> Any:
    """An item with the structure, shapes and types of `like`, whatever device wrote it."""
    require(path.exists(), f"{path} is missing. {cure}")
    sharding = jax.sharding.SingleDeviceSharding(device)
    wanted = {
        key: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)
        for key, leaf in _flatten(like).items()
    }
    try:
        with ocp.StandardCheckpointer() as checkpointer:
            found = checkpointer.restore(path.absolute(), wanted)
    except Exception as error:  # Orbax raises a bare Exception for a damaged file
        reason = str(error).strip().partition("\n")[0][:200]
        raise UserError(
            f"{path} is damaged or doesn't fit the run's model ({reason}). {cure}"
        ) from None
    return jax.tree.unflatten(jax.tree.structure(like), [found[key] for key in wanted])


@contextmanager
def _whole_or_absent(path: Path) -> Iterator[Path]:
    unfinished = path.absolute().with_name(path.name + UNFINISHED_SUFFIX)
    shutil.rmtree(unfinished, ignore_errors=True)
    yield unfinished
    unfinished.rename(path)


def _flatten(tree: Any) -> dict[str, Any]:
    """Names leave out optax's wrappers and the places in its chains, which aren't ours to keep."""
    flat = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        parts = [jax.tree_util.keystr((key,), simple=True) for key in path]
        name = ":".join(part for part in parts if part not in _WRAPPERS and not part.isdecimal())
        assert name not in flat, f"two arrays would be stored as {name}"
        flat[name] = leaf
    return flat
