"""Keeps one failed checkpoint to one message.

Orbax raises the first error, and abandons the other arrays under way. Each of those then reports
itself with a traceback, from another thread or as the process ends.
"""

import functools
import logging
import re
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from nanochat_jax.errors import disk_error_number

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
