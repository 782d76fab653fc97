"""Messages, progress and tables for the terminal.

Messages and progress go to standard error, which leaves standard output for results.
"""

import functools
import os
import re
import shutil
import sys
import threading
import time
from collections.abc import Iterable
from typing import Self

TERMINAL_SECONDS = 0.1  # between two updates of a progress line
LOG_SECONDS = 10.0  # likewise, when standard error is no terminal
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_CLEAR_LINE = "\r\x1b[K"
_thread = threading.local()


def say(message: str = "") -> None:
    """Writes a line to standard error, in place of any progress line."""
    line = printable(message) + "\n"
    _write(_CLEAR_LINE + line if _is_terminal() else line)


def say_notes(notes: Iterable[str]) -> None:
    for note in notes:
        say(f"Note: {note}")


@functools.cache
def say_once(message: str) -> None:
    """Says a message only the first time. It is for work that repeats, such as reading a file."""
    say(message)


def mute(is_muted: bool = True) -> None:
    """Silences this thread. It is for a thread or a host that works beside the one that reports."""
    _thread.is_muted = is_muted


class Progress:
    """One line that rewrites itself on a terminal, and a line every ten seconds in a log."""

    def __init__(self) -> None:
        self._on_terminal = _is_terminal()
        self._shown_at = time.monotonic()

    def show(self, status: str) -> None:
        """Shows the status, unless the last one was shown only just now."""
        interval = TERMINAL_SECONDS if self._on_terminal else LOG_SECONDS
        if time.monotonic() - self._shown_at < interval:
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
        if self._on_terminal:
            _write(_CLEAR_LINE)


def _is_terminal() -> bool:
    return sys.stderr.isatty() and os.environ.get("TERM") != "dumb"


def _write(text: str) -> None:
    if getattr(_thread, "is_muted", False):
        return
    try:
        print(text, end="", file=sys.stderr, flush=True)
    except OSError:  # Ctrl-C also ends a `| tee`, and the checkpoint must still be written
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())


def printable(text: str) -> str:
    """Spells out control characters, so that a model or a file can't drive the terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def duration(seconds: float) -> str:
    """Spells a time as 42s, 3m 07s or 2h 05m."""
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours}h {minutes:02}m"
    return f"{minutes}m {seconds:02}s" if minutes else f"{seconds}s"


def ranges(numbers: Iterable[int]) -> str:
    """Spells rising numbers as ranges, such as 0–3, 7."""
    streaks: list[list[int]] = []
    for number in numbers:
        if streaks and number == streaks[-1][-1] + 1:
            streaks[-1].append(number)
        else:
            streaks.append([number])
    return ", ".join(
        f"{streak[0]}–{streak[-1]}" if len(streak) > 1 else str(streak[0]) for streak in streaks
    )


def aligned(rows: list[list[str]]) -> str:
    """Lays out a table whose first row is its header. Columns of numbers are set to the right."""
    columns = []
    for is_numeric, cells in zip(numeric_columns(rows), zip(*rows, strict=True), strict=True):
        width = max(map(len, cells))
        columns.append([cell.rjust(width) if is_numeric else cell.ljust(width) for cell in cells])
    return "\n".join("  ".join(row).rstrip() for row in zip(*columns, strict=True))


def numeric_columns(rows: list[list[str]]) -> list[bool]:
    """Returns for each column whether its cells under the header are all numbers or blank."""
    columns = zip(*rows, strict=True)
    return [all(re.match(r"[-+–]?(\d|$)", cell) for cell in cells[1:]) for cells in columns]
