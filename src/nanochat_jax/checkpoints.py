"""Orbax checkpoints: checkpoints/STEP/{params,optimizer}, each a flat dictionary of arrays.

Every host writes its own part of the arrays, and the first keeps the folder in order.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
from etils import epath

from nanochat_jax import buckets, hosts
from nanochat_jax.config import require
from nanochat_jax.errors import UserError
from nanochat_jax.files import UNFINISHED_SUFFIX
from nanochat_jax.runs import CHECKPOINTS, Run

_WRAPPERS = ("inner_states", "inner_state")


def place(run: Run, name: str) -> epath.Path:
    """In the run's bucket, unless the folder has its own, as one copied from the bucket does."""
    own = epath.Path(run.folder.absolute() / name)
    return buckets.path(run.bucket) / name if run.bucket and not own.exists() else own


def saved_steps(run: Run) -> list[int]:
    names = _names(place(run, CHECKPOINTS))
    return sorted(int(n) for n in names if n.isdecimal() and n + UNFINISHED_SUFFIX not in names)


def latest_step(run: Run) -> int:
    steps = saved_steps(run)
    if not steps:
        raise UserError(f"{run.folder} has no checkpoint. Run its training command again.")
    return steps[-1]


def save(run: Run, step: int, items: dict[str, Any], keep: int, is_frugal: bool = False) -> None:
    """A frugal save is slower, and has no more bytes under way than the largest array."""
    root = place(run, CHECKPOINTS)
    largest = max(array.nbytes for array in jax.tree.leaves(items))
    options = {"save_concurrent_gb": 1.01 * largest / 1e9} if is_frugal else {}

    def drop_old() -> None:
        for old in saved_steps(run)[:-keep]:
            _mark(root / str(old)).touch()
        for name in _names(root):  # with what a crash left
            if name.endswith(UNFINISHED_SUFFIX):
                _remove(root / name.removesuffix(UNFINISHED_SUFFIX))
                (root / name).unlink()

    with _marked(root / str(step)) as folder, _checkpointer(**options) as checkpointer:
        for name, tree in items.items():
            checkpointer.save(folder / name, _flatten(tree))
        hosts.on_first(lambda: buckets.upload(run))  # so that no checkpoint is ahead of its metrics
    hosts.on_first(drop_old)


def item(run: Run, step: int, name: str) -> epath.Path:
    return place(run, CHECKPOINTS) / str(step) / name


def restore(run: Run, step: int, name: str, like: Any) -> Any:
    path = item(run, step, name)
    return read(path, like, f"Move {path.parent} away to go back to the checkpoint before it.")


def is_whole(path: epath.Path) -> bool:
    return path.exists() and not _mark(path).exists()


def write(path: epath.Path, tree: Any) -> None:
    with _marked(path), _checkpointer() as checkpointer:
        checkpointer.save(path, _flatten(tree))


def link(source: epath.Path, path: epath.Path) -> None:
    """A copy of a local item. Where the file system has hard links, it takes no room."""

    def link_or_copy(old: str, new: str) -> None:
        try:
            os.link(old, new)
        except OSError:
            shutil.copyfile(old, new)

    with _marked(path):
        hosts.on_first(lambda: str(shutil.copytree(source, path, copy_function=link_or_copy)))


def read(path: epath.Path, like: Any, cure: str) -> Any:
    """An item with the structure, shapes, types and shardings of `like`, whatever wrote it."""
    require(is_whole(path), f"{path} is missing. {cure}")
    wanted = _flatten(like)
    try:
        with _checkpointer() as checkpointer:
            found = checkpointer.restore(path, wanted)
    except Exception as error:  # Orbax raises a bare Exception for a damaged file
        reason = str(error).strip().partition("\n")[0][:200]
        raise UserError(
            f"{path} is damaged or doesn't fit the run's model ({reason}). {cure}"
        ) from None
    return jax.tree.unflatten(jax.tree.structure(like), [found[key] for key in wanted])


def _checkpointer(**options: float) -> Any:
    import orbax.checkpoint  # slow to import

    return orbax.checkpoint.StandardCheckpointer(**options)


@contextmanager
def _marked(path: epath.Path) -> Iterator[epath.Path]:
    """A bucket can't rename a folder, so an empty file beside it says that it isn't whole."""

    def begin() -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        _mark(path).touch()
        _remove(path)

    hosts.on_first(begin)
    yield path
    hosts.on_first(_mark(path).unlink)


def _mark(path: epath.Path) -> epath.Path:
    return path.parent / (path.name + UNFINISHED_SUFFIX)


def _remove(folder: epath.Path) -> None:
    if folder.exists():
        folder.rmtree()


def _names(folder: epath.Path) -> set[str]:
    return {entry.name for entry in folder.iterdir()} if folder.exists() else set()


def _flatten(tree: Any) -> dict[str, Any]:
    """Names leave out optax's wrappers and the places in its chains, which aren't ours to keep."""
    flat = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        parts = [jax.tree_util.keystr((key,), simple=True) for key in path]
        name = ":".join(part for part in parts if part not in _WRAPPERS and not part.isdecimal())
        assert name not in flat, f"two arrays would be stored as {name}"
        flat[name] = leaf
    return flat
