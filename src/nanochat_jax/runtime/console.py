"""Messages and progress. They go to standard error, which leaves standard output for results."""

import functools
import itertools
import os
import re
import shutil
import sys
import threading
import time
from collections.abc import Iterable
from typing import Self

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
TERMINAL_SECONDS = 0.1
LOG_SECONDS = 10.0
_CLEAR_LINE = "\r\x1b[K"
_thread = threading.local()


def mute(is_muted: bool = True) -> None:
    """For a thread or a host that works beside the one that reports."""
    _thread.is_muted = is_muted


def printable(text: str) -> str:
    """Spells out control characters, so that a model or a file can't drive the terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def say(message: str = "") -> None:
    _write(_CLEAR_LINE * _is_terminal() + printable(message) + "\n")


def say_notes(notes: Iterable[str]) -> None:
    for note in notes:
        say(f"Note: {note}")


@functools.cache
def say_once(message: str) -> None:
    """For work that is repeated, such as reading a file."""
    say(message)


def _is_terminal() -> bool:
    return sys.stderr.isatty() and os.environ.get("TERM") != "dumb"


def _write(text: str) -> None:
    if getattr(_thread, "is_muted", False):
        return
    try:
        print(text, end="", file=sys.stderr, flush=True)
    except OSError:  # Ctrl-C also ends a `| tee`, and the checkpoint must still be written
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours}h {minutes:02}m"
    return f"{minutes}m {seconds:02}s" if minutes else f"{seconds}s"


def ranges(numbers: Iterable[int]) -> str:
    """Rising numbers, as in 0–3, 7."""
    streaks = itertools.groupby(enumerate(numbers), key=lambda pair: pair[1] - pair[0])
    spans = ([number for _, number in streak] for _, streak in streaks)
    return ", ".join(f"{span[0]}–{span[-1]}" if span[1:] else str(span[0]) for span in spans)


def aligned(rows: list[list[str]]) -> str:
    """A table under its first row. Columns of numbers are set to the right."""
    columns = []
    for is_numeric, *cells in zip(numeric_columns(rows), *rows, strict=True):
        pad = str.rjust if is_numeric else str.ljust
        columns.append([pad(cell, max(map(len, cells))) for cell in cells])
    return "\n".join("  ".join(row).rstrip() for row in zip(*columns, strict=True))


def numeric_columns(rows: list[list[str]]) -> list[bool]:
    columns = zip(*rows, strict=True)
    return [all(re.match(r"[-+–]?(\d|$)", cell) for cell in cells[1:]) for cells in columns]


class Progress:
    """One line that rewrites itself on a terminal, and a line every ten seconds in a log."""

    def __init__(self) -> None:
        self._on_terminal = _is_terminal()
        self._shown_at = time.monotonic()

    def show(self, status: str) -> None:
        if time.monotonic() - self._shown_at < (
            TERMINAL_SECONDS if self._on_terminal else LOG_SECONDS
        ):
            return
        self._shown_at = time.monotonic()
        if self._on_terminal:
            line = printable(status)[: shutil.get_terminal_size().columns - 1]
            _write(_CLEAR_LINE + line)
        else:
            say(status)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        _write(_CLEAR_LINE * self._on_terminal)
