"""The calls to Orbax, with a failure kept to one exception.

Orbax raises the first error that it meets, and abandons the other arrays under way. Each of those
then reports itself with a traceback, from another thread or when it is collected, and Orbax has no
option against that. So those reports are dropped while a call lasts, and a failed call lasts until
the abandoned work is gone. Afterwards, Python's logging and error reporting are as they were.
A save lasts from its start until it has been waited for.
"""

import asyncio
import gc
import logging
import re
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from etils import epath

from nanochat_jax.errors import disk_error_number

Arrays = dict[str, Any]

MOST_WAIT_SECONDS = 5.0  # for abandoned work to end
_TENSORSTORE_STATUS = re.compile(r"[A-Z_]{7,}: .*tensorstore", re.DOTALL)  # OUT_OF_RANGE: …
_ORBAX_FILE = re.compile(r"orbax[/\\]checkpoint[/\\]")  # where a task says that it stopped
_one_call_at_a_time = threading.Lock()  # or two threads could restore each other's settings


def start_save(items: Iterable[tuple[epath.Path, Arrays]], **options: float) -> Callable[[], None]:
    """Copies each dictionary of arrays to the host's memory, and starts writing it to its folder.

    Returns a function that must be called, and waits until every host has written its part. Any
    thread may call it, since Orbax's hosts meet there without the devices.

    The arrays may be donated at once. On a CPU the "copy" is a view of an array's own buffer, but
    JAX doesn't reuse a buffer of which there is a view.
    """
    checkpointers: list[Any] = []
    with ExitStack() as stack:
        stack.enter_context(_quiet_orbax())
        stack.callback(_close, checkpointers)
        for path, arrays in items:
            _start(checkpointers, path, arrays, **options)
        unfinished = stack.pop_all()
    return unfinished.close


def restore(path: epath.Path, template: Arrays) -> Arrays:
    """Reads a dictionary of arrays with the shapes, types and shardings of the template."""
    with _quiet_orbax():
        return _restore(path, template)


def shapes(path: epath.Path) -> dict[str, tuple[int, ...]]:
    """Returns the shape of each array, without reading any."""
    with _quiet_orbax():
        import orbax.checkpoint

        with orbax.checkpoint.StandardCheckpointer() as checkpointer:
            arrays = checkpointer.metadata(path).item_metadata.tree
    return {name: tuple(array.shape) for name, array in arrays.items()}


# These three have frames of their own, so that a failed checkpointer can be collected.
def _start(checkpointers: list[Any], path: epath.Path, arrays: Arrays, **options: float) -> None:
    import orbax.checkpoint

    # By default Orbax ends by renaming the folder, which a mounted bucket can't do.
    in_place = orbax.checkpoint.path.atomicity.CommitFileTemporaryPath
    # One for each item, since a checkpointer's second save would wait for its first.
    checkpointers.append(
        orbax.checkpoint.StandardCheckpointer(temporary_path_class=in_place, **options)
    )
    checkpointers[-1].save(path, arrays)


def _close(checkpointers: list[Any]) -> None:
    """Waits for them all, even if one has failed."""
    if checkpointers:
        try:
            checkpointers.pop().close()
        finally:
            _close(checkpointers)


def _restore(path: epath.Path, template: Arrays) -> Arrays:
    import orbax.checkpoint

    with orbax.checkpoint.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(path, template)


@contextmanager
def _quiet_orbax() -> Iterator[None]:
    """Drops Orbax's repeats of an error inside the block, and lets all other reports through."""
    with _one_call_at_a_time, ExitStack() as undo:
        # Orbax logs through absl, which sets up the root logger for good if that has no handler.
        if not logging.root.handlers and logging.lastResort:
            logging.root.addHandler(logging.lastResort)
            undo.callback(logging.root.removeHandler, logging.lastResort)
        import orbax.checkpoint  # noqa: F401 (slow to import, and it makes absl's logger)

        for name, keep in (("absl", _is_not_about_the_disk), ("asyncio", _is_no_abandoned_array)):
            logging.getLogger(name).addFilter(keep)
            undo.callback(logging.getLogger(name).removeFilter, keep)

        report = sys.unraisablehook

        def report_others(fault: Any) -> None:
            is_late = fault.object is None and str(fault.exc_value) == "Event loop is closed"
            if not (is_late or _is_from_orbax(fault.exc_value)):
                report(fault)

        sys.unraisablehook = report_others
        undo.callback(setattr, sys, "unraisablehook", report)
        try:
            yield
        except BaseException as error:
            _collect_abandoned_work(error)
            raise


def _collect_abandoned_work(error: BaseException | None) -> None:
    """Waits until the tasks that a failed call left behind have been collected."""
    with warnings.catch_warnings(record=True) as caught:
        _clear_frames(error)
        deadline = time.monotonic() + MOST_WAIT_SECONDS
        while True:
            time.sleep(0.05)
            gc.collect()
            if not _has_abandoned_tasks() or time.monotonic() > deadline:
                break
    for warning in caught:  # Orbax's say that a coroutine was never awaited
        code = getattr(warning.source, "cr_code", None)
        if code is None or "orbax" not in code.co_filename:
            warnings.showwarning(
                warning.message, warning.category, warning.filename, warning.lineno
            )


def _clear_frames(error: BaseException | None) -> None:
    """Their variables would keep the tasks alive. The context may be another item's failure."""
    if error is not None:
        traceback.clear_frames(error.__traceback__)
        for earlier in {error.__cause__, error.__context__}:
            _clear_frames(earlier)


def _has_abandoned_tasks() -> bool:
    """TensorStore holds on to such a task until the read or write that it awaits has ended."""
    tasks = (thing for thing in gc.get_objects() if type(thing) is asyncio.Task)
    return any(not task.done() and task.get_loop().is_closed() for task in tasks)


def _is_not_about_the_disk(record: logging.LogRecord) -> bool:
    error = record.exc_info[1] if record.exc_info else None
    return not disk_error_number(error or ValueError(record.getMessage()))


def _is_no_abandoned_array(record: logging.LogRecord) -> bool:
    error = record.exc_info[1] if record.exc_info else None
    if error:
        return not _is_from_orbax(error)
    return not _ORBAX_FILE.search(record.getMessage())


def _is_from_orbax(error: BaseException | None) -> bool:
    frames = traceback.walk_tb(error.__traceback__ if error else None)
    packages = {frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in frames}
    return "orbax" in packages or bool(_TENSORSTORE_STATUS.match(str(error)))
