"""Orbax checkpoints: checkpoints/STEP/{params,optimizer}, each a flat dictionary of arrays.

Every host writes its own part of the arrays, and the first keeps the folder in order.
"""

import errno
import functools
import logging
import os
import re
import shutil
import sys
import traceback
import warnings
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
from etils import epath

from nanochat_jax.errors import NewerFormat, UserError, disk_error_number, first_line, require
from nanochat_jax.files.storage import (
    UNFINISHED_SUFFIX,
    read_versioned,
    write_versioned,
    writing_to,
)
from nanochat_jax.runs import buckets
from nanochat_jax.runs.folder import CHECKPOINTS, RESULT, Run
from nanochat_jax.runtime import hosts
from nanochat_jax.runtime.console import say, say_once

ITEMS = ("params", "optimizer")
_WRAPPERS = ("inner_states", "inner_state")


def place(run: Run, name: str) -> epath.Path:
    """In the run's bucket, unless the folder has its own, as one copied from the bucket does."""
    own = epath.Path(run.folder.absolute() / name)
    return buckets.path(run.bucket) / name if run.bucket and not own.exists() else own


def saved_steps(run: Run) -> list[int]:
    names = _names(place(run, CHECKPOINTS))
    return sorted(int(n) for n in names if n.isdecimal() and n + UNFINISHED_SUFFIX not in names)


def latest_step(run: Run, names: tuple[str, ...] = ("params",)) -> int:
    """The newest checkpoint whose items of these names are as they were written."""
    steps, faults = saved_steps(run), list[Path]()
    require(bool(steps), f"{run.folder} has no checkpoint. Run its training command again.")
    for step in reversed(steps):
        if not (found := [file for name in names if (file := damage(item(run, step, name)))]):
            for fault in faults:
                say(f"Warning: {fault} is damaged, so this uses the checkpoint of step {step:,}.")
            return step
        faults.append(found[0])
    raise UserError(
        f"{faults[0]} is damaged, and no earlier checkpoint is whole. Restore it from a copy, or "
        f"remove {place(run, CHECKPOINTS)} and any {RESULT} to train again from the start."
    )


def resuming_step(run: Run) -> int:
    """Where training goes on. A damaged checkpoint after it is given up, and will be made again."""
    steps = saved_steps(run)
    step = latest_step(run, ITEMS) if steps else 0
    for later in filter(step.__lt__, steps):
        _mark(place(run, CHECKPOINTS) / str(later)).touch()
    return step


def damage(path: epath.Path) -> Path | None:
    """A file of the item that isn't as it was written. Cloud Storage checks its own."""
    if not _is_local(path):
        return None
    return damaged_file(Path(path)) if path.exists() else Path(path)


def save(run: Run, step: int, items: dict[str, Any], keep: int, is_frugal: bool = False) -> None:
    """A frugal save is slower, and has no more bytes under way than the largest array."""
    root = place(run, CHECKPOINTS)
    options = {}
    if is_frugal:
        largest = max(array.nbytes for array in jax.tree.leaves(items))
        options["save_concurrent_gb"] = 1.01 * largest / 1e9

    def drop_old() -> None:
        for old in saved_steps(run)[:-keep]:
            _mark(root / str(old)).touch()
        for name in _names(root):  # with what a crash left
            if name.endswith(UNFINISHED_SUFFIX):
                _remove(root / name.removesuffix(UNFINISHED_SUFFIX))
                (root / name).unlink()

    with _marked(root / str(step)) as folder:
        _write({folder / name: tree for name, tree in items.items()}, **options)
        hosts.on_first(run.sync_metrics)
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
    with _marked(path):
        _write({path: tree})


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
        reason = first_line(error.__cause__ or error)
        raise UserError(
            f"{path} is damaged or doesn't fit the run's model ({reason}). {cure}"
        ) from None
    return jax.tree.unflatten(jax.tree.structure(like), [found[key] for key in wanted])


def _write(trees: dict[epath.Path, Any], **options: float) -> None:
    with _checkpointer(**options) as checkpointer:
        for path, tree in trees.items():
            checkpointer.save(path, _flatten(tree))
    for path in filter(_is_local, trees):
        hosts.on_first(functools.partial(record, Path(path)))


def _is_local(path: epath.Path) -> bool:
    return "://" not in str(path)


@contextmanager
def _checkpointer(**options: float) -> Iterator[Any]:
    import orbax.checkpoint  # slow to import

    with silenced(), orbax.checkpoint.StandardCheckpointer(**options) as checkpointer:
        yield checkpointer


@contextmanager
def _marked(path: epath.Path) -> Iterator[epath.Path]:
    """A bucket can't rename a folder, so an empty file beside it says that it isn't whole."""

    def begin() -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        _mark(path).touch()
        _remove(path)

    hosts.on_first(begin)
    try:
        with writing_to(path):
            yield path
    except OSError:
        if jax.process_count() == 1 and _is_local(path):  # so that the disk isn't left full
            shutil.rmtree(path, ignore_errors=True)
        raise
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


# A list of a folder's files with their CRC-32, kept in the folder.
#
# Orbax notices a file that is cut short, but reads a changed byte as a changed weight.

FORMAT_VERSION = 1
NAME = "checksums.json"
BLOCK_BYTES = 2**20


def record(folder: Path) -> None:
    names = sorted(p.relative_to(folder).as_posix() for p in folder.rglob("*") if p.is_file())
    write_versioned(folder / NAME, FORMAT_VERSION, {"crc32": _sums(folder, names)})


def damaged_file(folder: Path) -> Path | None:
    """The first that is missing or has changed. A folder without a list passes."""
    if not (folder / NAME).exists():
        say_once(f"Note: {folder} has no {NAME}, so it is read unchecked.")
        return None
    try:
        recorded = read_versioned(folder / NAME, FORMAT_VERSION, "crc32")["crc32"]
    except NewerFormat:
        raise
    except UserError:
        return folder / NAME
    if not isinstance(recorded, dict):
        return folder / NAME
    found = _sums(folder, list(recorded))
    return next((folder / name for name in recorded if found[name] != recorded[name]), None)


def _sums(folder: Path, names: list[str]) -> dict[str, int | None]:
    with ThreadPoolExecutor() as pool:
        return dict(zip(names, pool.map(_crc, map(folder.joinpath, names)), strict=True))


def _crc(path: Path) -> int | None:
    if not path.is_file():
        return None
    crc = 0
    try:
        with path.open("rb") as file:
            while block := file.read(BLOCK_BYTES):
                crc = zlib.crc32(block, crc)
    except OSError as error:
        if error.errno != errno.EIO:  # a bad sector
            raise
        return None
    return crc


# Keeps one failed checkpoint to one message.
#
# Orbax raises the first error, and abandons the other arrays under way. Each of those then reports
# itself with a traceback, from another thread or as the process ends.

_TENSORSTORE_STATUS = re.compile(r"[A-Z_]{7,}: ")  # such as OUT_OF_RANGE


@contextmanager
def silenced() -> Iterator[None]:
    _filter_reports()
    try:
        yield
    except Exception:  # this warning doesn't say whose coroutine it was
        warnings.filterwarnings("ignore", "coroutine .* was never awaited", RuntimeWarning)
        raise


@functools.cache
def _filter_reports() -> None:
    logging.getLogger("absl").addFilter(_is_not_about_the_disk)
    logging.getLogger("asyncio").addFilter(_is_no_abandoned_array)
    report_others = sys.unraisablehook

    def report(fault: Any) -> None:
        is_late_callback = fault.object is None and str(fault.exc_value) == "Event loop is closed"
        if not (is_late_callback or _is_from_orbax(fault.exc_value)):
            report_others(fault)

    sys.unraisablehook = report


def _is_not_about_the_disk(record: logging.LogRecord) -> bool:
    error = record.exc_info and record.exc_info[1]
    return not disk_error_number(error or ValueError(record.getMessage()))


def _is_no_abandoned_array(record: logging.LogRecord) -> bool:
    error = record.exc_info and record.exc_info[1]
    return not (_is_from_orbax(error) if error else "orbax" in record.getMessage())


def _is_from_orbax(error: BaseException | None) -> bool:
    frames = traceback.walk_tb(error.__traceback__ if error else None)
    modules = {frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in frames}
    return "orbax" in modules or bool(_TENSORSTORE_STATUS.match(str(error)))
