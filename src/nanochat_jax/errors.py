"""The failures that end a command with one message and no traceback, and how they are worded."""

import difflib
import errno
import math
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
NOT_ALLOWED = (errno.EACCES, errno.EPERM, errno.EROFS)
DISK_ERRORS = NO_ROOM + NOT_ALLOWED


class UserError(Exception):
    """A mistake that the user can fix. The message says where it is and how to fix it."""


class PromptTooLong(UserError):
    """The prompt alone doesn't fit the model's context."""


class BadRecord(UserError):
    """One record of a file is faulty, and the others may be good. See `data/bad_records.py`."""


class NewerFormat(UserError):
    """A later release wrote the file."""


class Diverged(Exception):
    """Training produced a loss or gradient that isn't finite. The first lines say where."""


class OutOfMemory(MemoryError):
    """The work doesn't fit in memory. The message names the settings that would help."""


class TooLarge(UserError, OutOfMemory):
    """The settings ask for far more memory than there is. Nothing has been allocated."""


class Interrupted(BaseException):
    """A signal stopped training, after a checkpoint was written. `except Exception` lets it by."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number


def require(condition: bool, message: str) -> None:
    """Raises a UserError with the message unless the condition holds."""
    if not condition:
        raise UserError(message)


@contextmanager
def placed(place: object) -> Iterator[None]:
    """Puts a place before the message of any UserError that the block raises."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{place}: {error}") from None


def require_at_least(least: float, section: str, config: object, *names: str) -> None:
    """Checks that each named field of `config` is None, or else finite and `least` or more.

    `section` goes before the field's name in the message, as "train." does in train.steps.
    """
    for name in names:
        value = getattr(config, name)
        if value is not None and not least <= value < math.inf:
            raise UserError(f"{section}{name} must be {least} or more, not {value}.")


def suggestion(word: str, choices: Iterable[str]) -> str:
    """Returns a sentence that names the choice nearest to `word`, or all if none is near."""
    choices = list(choices)
    nearest = difflib.get_close_matches(word, choices, n=1)
    if not nearest:
        nearest = [choice for choice in choices if choice.lower() == word.lower()]
    if nearest:
        return f"Did you mean {nearest[0]}?"
    return f"Choose from: {', '.join(choices)}."


NO_VALUES = "Compiled code has no values to look at. With --debug it has."


def is_tracer_error(error: BaseException) -> bool:
    """Tells that compiled code has asked for an array's value. This file imports no JAX."""
    name = type(error).__name__
    return name == "ConcretizationTypeError" or (name.startswith("Tracer") and "Conversion" in name)


def is_out_of_memory(error: BaseException) -> bool:
    """Says whether Python or XLA ran out of memory."""
    if isinstance(error, MemoryError):
        return True
    # XLA has no exception of its own for this, only a status at the start of a message.
    if isinstance(error, RuntimeError | ValueError):
        return "RESOURCE_EXHAUSTED" in str(error) or "Out of memory" in str(error)
    return False


def disk_error_number(error: BaseException) -> int | None:
    """Returns the errno if the error came of a full disk or a lack of permission, or else None."""
    if isinstance(error, OSError) and error.errno:
        return error.errno if error.errno in DISK_ERRORS else None
    # Libraries in C++ and Rust give only the system's words for it.
    for number in DISK_ERRORS:
        if os.strerror(number) in str(error):
            return number
    return None


def describe_os_error(error: OSError) -> str:
    """Says what failed and on which file, and what to do about it if that is known."""
    problem = f"{error.strerror}: {error.filename}." if error.filename else f"{error.strerror}."
    if error.errno in NO_ROOM:
        return f"{problem} Make room, and repeat the command. What was saved before is intact."
    if error.errno in NOT_ALLOWED:
        return f"{problem} Change its permissions, or work on a copy in another place."
    return problem


def first_line(error: BaseException) -> str:
    """Returns the start of a library's message, which may go on for pages."""
    return str(error).strip().partition("\n")[0][:300]
