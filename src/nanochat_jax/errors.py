"""Failures that end a command with one message and no traceback."""

import difflib
import errno
import math
import os
from collections.abc import Iterable

_MAKE_ROOM = "Make room, and repeat the command. What was saved before is intact."
_ALLOW = "Change its permissions, or work on a copy in another place."
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
DISK_CURES = dict.fromkeys(NO_ROOM, _MAKE_ROOM)
DISK_CURES |= dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), _ALLOW)


class UserError(Exception):
    """Something the user can fix. The message names the place and the cure."""


class PromptTooLong(UserError):
    """The prompt alone doesn't fit the model's context."""


class NewerFormat(UserError):
    """A later release wrote the file."""


class Diverged(Exception):
    """Training produced a loss or gradient that isn't finite. The first lines say where."""


class OutOfMemory(MemoryError):
    """The message names the settings that would help."""


class Interrupted(BaseException):
    """A signal stopped training, after a checkpoint was written. `except Exception` lets it by."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number


def require(condition: bool, message: str) -> None:
    if not condition:
        raise UserError(message)


def require_at_least(least: float, section: str, config: object, *names: str) -> None:
    for name in names:
        value = getattr(config, name)
        if value is not None and not least <= value < math.inf:
            raise UserError(f"{section}{name} must be {least} or more, not {value}.")


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence with the nearest choice, or with all of them when none is near."""
    choices = list(choices)
    near = difflib.get_close_matches(word, choices, n=1) or [
        c for c in choices if c.lower() == word.lower()
    ]
    return f"Did you mean {near[0]}?" if near else f"Choose from: {', '.join(choices)}."


def is_out_of_memory(error: BaseException) -> bool:
    """XLA has no exception of its own for this, only a status at the start of a message."""
    text = str(error) if isinstance(error, RuntimeError | ValueError) else ""
    return isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in text or "Out of memory" in text


def disk_error_number(error: BaseException) -> int | None:
    """Libraries in C++ and Rust give only the system's words for it."""
    if isinstance(error, OSError) and error.errno:
        return error.errno if error.errno in DISK_CURES else None
    return next((number for number in DISK_CURES if os.strerror(number) in str(error)), None)


def describe_os_error(error: OSError) -> str:
    place = f": {error.filename}" if error.filename else ""
    return f"{error.strerror}{place}. {DISK_CURES.get(error.errno or 0, '')}".strip()


def first_line(error: BaseException) -> str:
    """Of a library's message, which may go on for pages."""
    return str(error).strip().partition("\n")[0][:300]
