"""Saves and restores a run's checkpoints, so that a crash or a damaged disk loses only the last.

A checkpoint is the folder checkpoints/STEP. It has two items, `params` and `optimizer`, and each
item is a flat dictionary of arrays that Orbax writes. Two things guard it:

- While a folder is being written or removed, an empty file beside it marks it as unfinished.
- Each item lists the checksums of its files. Orbax notices a file that is cut short, but reads a
  changed byte as a changed weight.

With several hosts, each writes its own part of the arrays, and the first keeps the folder in order.

A save has two halves. The first copies the arrays to the host's memory. The second writes them, and
uses no device, so a thread may run it while training goes on.
"""

import errno
import os
import shutil
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
from etils import epath

from nanochat_jax.errors import NewerFormat, UserError, first_line, require
from nanochat_jax.files.storage import (
    UNFINISHED_SUFFIX,
    read_versioned,
    write_versioned,
    writing_to,
)
from nanochat_jax.runs import buckets, orbax_io
from nanochat_jax.runs.folder import CHECKPOINTS, KEPT, RESULT, Run, finished_steps
from nanochat_jax.runtime import hosts
from nanochat_jax.runtime.console import say, say_once

ITEMS = ("params", "optimizer")
CHECKSUMS = "checksums.json"
CHECKSUMS_VERSION = 1
BLOCK_BYTES = 2**20
_OPTAX_WRAPPERS = ("inner_states", "inner_state")


def save(run: Run, step: int, items: dict[str, Any], keep: int, is_frugal: bool = False) -> None:
    """Writes the items as the checkpoint of a step, and removes all but the newest `keep`.

    A frugal save is slower, and has no more bytes under way than the largest array.
    """
    options = {}
    if is_frugal:
        largest = max(array.nbytes for array in jax.tree.leaves(items))
        options["save_concurrent_gb"] = 1.01 * largest / 1e9

    start_save(run, step, items, keep, is_kept=False, **options)()
    hosts.gather(None)  # the first host has the most to do


def start_save(
    run: Run, step: int, items: dict[str, Any], keep: int, is_kept: bool = False, **options: float
) -> Callable[[], None]:
    """Does the first half of `save`, and returns the second, which must then be called.

    A checkpoint that `is_kept` stays for good, however many newer ones there are.
    """
    folder = location(run, CHECKPOINTS) / str(step)
    _mark_unfinished(folder)
    with _removed_on_failure(folder):
        finish_items = _start_items({folder / name: items[name] for name in items}, **options)

    def finish() -> None:
        with _removed_on_failure(folder):
            finish_items()
            if hosts.is_first():  # no checkpoint may be ahead of its metrics
                run.sync_metrics()
                buckets.upload(run)
                if is_kept:
                    (folder / KEPT).touch()
        if hosts.is_first():
            _unfinished_mark(folder).unlink()
            _remove_old_checkpoints(run, keep)

    return finish


def restore(run: Run, step: int, name: str, template: Any) -> Any:
    """Reads one item of a step's checkpoint, in the form of the template."""
    path = item_path(run, step, name)
    return read(path, template, f"Move {path.parent} away to go back to the checkpoint before it.")


def resuming_step(run: Run) -> int:
    """Returns the step from which training goes on, which is 0 for a new run.

    A damaged checkpoint after it is given up, and will be made again.
    """
    steps = saved_steps(run)
    if not steps:
        return 0
    latest = latest_step(run, ITEMS)
    for step in steps:
        if step > latest:
            _unfinished_mark(location(run, CHECKPOINTS) / str(step)).touch()
    return latest


def latest_step(run: Run, names: tuple[str, ...] = ("params",)) -> int:
    """Returns the step of the newest checkpoint whose items of these names are undamaged.

    Of a run that was opened as RUN@STEP, only that checkpoint will do.
    """
    steps = saved_steps(run)
    require(bool(steps), f"{run.folder} has no checkpoint. Run its training command again.")
    if run.step is not None:
        run.require_step_among(steps)
        for name in names:
            file = damaged_file(item_path(run, run.step, name))
            require(not file, f"{file} is damaged. Restore it from a copy, or name another step.")
        return run.step
    damaged_files: list[Path] = []  # one for each checkpoint that was passed over
    for step in reversed(steps):
        for name in names:
            if file := damaged_file(item_path(run, step, name)):
                damaged_files.append(file)
                break
        else:
            for file in damaged_files:
                say(f"Warning: {file} is damaged, so this uses the checkpoint of step {step:,}.")
            return step
    raise UserError(
        f"{damaged_files[0]} is damaged, and no earlier checkpoint is whole. Restore it from a "
        f"copy, or remove {location(run, CHECKPOINTS)} and any {RESULT} to train again from "
        "the start."
    )


def saved_steps(run: Run) -> list[int]:
    """Returns the steps whose checkpoints were written to the end, in rising order."""
    return finished_steps(location(run, CHECKPOINTS))


def item_path(run: Run, step: int, name: str) -> epath.Path:
    """Returns the folder of one item of a step's checkpoint."""
    return location(run, CHECKPOINTS) / str(step) / name


def location(run: Run, name: str) -> epath.Path:
    """Returns where the run keeps the folder of this name.

    That is the run's bucket if it has one, unless the folder is here, as in a copy of the bucket.
    """
    local = epath.Path(run.folder.absolute() / name)
    if run.bucket and not local.exists():
        return buckets.path(run.bucket) / name
    return local


def _remove_old_checkpoints(run: Run, keep: int) -> None:
    """Marks them first, and then removes all that is marked, with what a crash left."""
    root = location(run, CHECKPOINTS)
    for step in saved_steps(run)[:-keep]:
        if not (root / str(step) / KEPT).exists():
            _unfinished_mark(root / str(step)).touch()
    for entry in list(root.iterdir()):
        if entry.name.endswith(UNFINISHED_SUFFIX):
            _remove(root / entry.name.removesuffix(UNFINISHED_SUFFIX))
            (root / entry.name).unlink()


# One item, at any path. A LoRA run keeps its frozen weights as such an item too.


def read(path: epath.Path, template: Any, cure: str) -> Any:
    """Reads an item with the structure, shapes, types and shardings of the template.

    It may have been written with any other sharding. `cure` ends the message of a failure.
    """
    require(is_whole(path), f"{path} is missing. {cure}")
    flat_template = _flatten(template)
    try:
        arrays = orbax_io.restore(path, flat_template)
    except Exception as error:  # Orbax raises a bare Exception for a damaged file
        reason = first_line(error.__cause__ or error)
        raise UserError(
            f"{path} is damaged or doesn't fit the run's model ({reason}). {cure}"
        ) from None
    leaves = [arrays[name] for name in flat_template]
    return jax.tree.unflatten(jax.tree.structure(template), leaves)


def misfit(path: epath.Path, template: Any) -> str | None:
    """Names an array that the item and the template don't have in the same shape, if any."""
    stored = orbax_io.shapes(path)
    wanted = {name: tuple(array.shape) for name, array in _flatten(template).items()}
    for name in sorted(stored | wanted):
        if stored.get(name) != wanted.get(name):
            return (
                f"{name} was {stored.get(name, 'absent')} and is now {wanted.get(name, 'absent')}"
            )
    return None


def write(path: epath.Path, tree: Any) -> None:
    """Writes a pytree of arrays as an item."""
    with _marked_unfinished(path):
        _start_items({path: tree})()


def link(source: epath.Path, path: epath.Path) -> None:
    """Copies a local item. Where the file system has hard links, the copy takes no room."""

    def link_or_copy(old: str, new: str) -> None:
        try:
            os.link(old, new)
        except OSError:
            shutil.copyfile(old, new)

    def copy_item() -> None:
        shutil.copytree(source, path, copy_function=link_or_copy)

    with _marked_unfinished(path):
        hosts.on_first(copy_item)


def is_whole(path: epath.Path) -> bool:
    """Returns whether the item is there, and was written to the end."""
    return path.exists() and not _unfinished_mark(path).exists()


def _start_items(trees: dict[epath.Path, Any], **options: float) -> Callable[[], None]:
    """Starts to write the items. Returns what waits for that, and then adds their checksums."""
    paths = list(trees)
    wait = orbax_io.start_save(((path, _flatten(trees[path])) for path in paths), **options)

    def finish() -> None:
        wait()
        for path in paths:
            if hosts.is_first() and _is_local(path):
                _record_checksums(Path(path))

    return finish


def _flatten(tree: Any) -> dict[str, Any]:
    """Returns the arrays of a pytree by the names under which they are stored.

    Names leave out optax's wrappers and the places in its chains, which another optax may change.
    """
    flat = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        keys = [jax.tree_util.keystr((key,), simple=True) for key in path]
        name = ":".join(key for key in keys if key not in _OPTAX_WRAPPERS and not key.isdecimal())
        assert name not in flat, f"two arrays would be stored as {name}"
        flat[name] = leaf
    return flat


@contextmanager
def _marked_unfinished(path: epath.Path) -> Iterator[None]:
    """Marks a folder as unfinished until the block has written it."""
    _mark_unfinished(path)
    with _removed_on_failure(path):
        yield
    hosts.on_first(_unfinished_mark(path).unlink)


def _mark_unfinished(path: epath.Path) -> None:
    """Clears the way for a folder, and puts the mark beside it.

    The usual way is to write under another name and rename, but a bucket can't rename a folder.
    """

    def begin() -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        _unfinished_mark(path).touch()
        _remove(path)

    hosts.on_first(begin)


@contextmanager
def _removed_on_failure(path: epath.Path) -> Iterator[None]:
    try:
        with writing_to(path):
            yield
    except OSError:
        if jax.process_count() == 1 and _is_local(path):  # so that the disk isn't left full
            shutil.rmtree(path, ignore_errors=True)
        raise


def _unfinished_mark(path: epath.Path) -> epath.Path:
    return path.parent / (path.name + UNFINISHED_SUFFIX)


def _remove(folder: epath.Path) -> None:
    if folder.exists():
        folder.rmtree()


def _is_local(path: epath.Path) -> bool:
    return "://" not in str(path)


# An item's checksums.


def damaged_file(path: epath.Path) -> Path | None:
    """Returns the first file of an item that is missing or has changed, or None if there is none.

    An item without checksums passes. So does one in Cloud Storage, which checks its own files.
    """
    if not _is_local(path):
        return None
    folder = Path(path)
    if not folder.exists():
        return folder
    listing = folder / CHECKSUMS
    if not listing.exists():
        say_once(f"Note: {folder} has no {CHECKSUMS}, so it is read unchecked.")
        return None
    try:
        recorded = read_versioned(listing, CHECKSUMS_VERSION, "crc32")["crc32"]
    except NewerFormat:
        raise
    except UserError:
        return listing
    if not isinstance(recorded, dict):
        return listing
    for name, checksum in _checksums(folder, list(recorded)).items():
        if checksum != recorded[name]:
            return folder / name
    return None


def _record_checksums(folder: Path) -> None:
    files = [path for path in folder.rglob("*") if path.is_file()]
    names = sorted(file.relative_to(folder).as_posix() for file in files)
    write_versioned(folder / CHECKSUMS, CHECKSUMS_VERSION, {"crc32": _checksums(folder, names)})


def _checksums(folder: Path, names: list[str]) -> dict[str, int | None]:
    with ThreadPoolExecutor() as pool:
        checksums = pool.map(_crc32, [folder / name for name in names])
        return dict(zip(names, checksums, strict=True))


def _crc32(path: Path) -> int | None:
    """Returns None for a file that is missing or lies on a bad sector."""
    if not path.is_file():
        return None
    crc = 0
    try:
        with path.open("rb") as file:
            while block := file.read(BLOCK_BYTES):
                crc = zlib.crc32(block, crc)
    except OSError as error:
        if error.errno != errno.EIO:
            raise
        return None
    return crc
