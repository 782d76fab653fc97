"""Failures that end a command with one message and no traceback."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """Something the user can fix. The message names the place and the cure."""


class PromptTooLong(UserError):
    """The prompt alone doesn't fit the model's context."""


class Diverged(Exception):
    """Training produced a loss or gradient that isn't finite. The first lines say where."""


class OutOfMemory(MemoryError):
    """The message names the settings that would help."""


class Interrupted(Exception):
    """A signal stopped training, after a checkpoint was written."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence with the nearest choice, or with all of them when none is near."""
    choices = list(choices)
    near = difflib.get_close_matches(word, choices, n=1)
    return f"Did you mean {near[0]}?" if near else f"Choose from: {', '.join(choices)}."


def is_out_of_memory(error: BaseException) -> bool:
    """XLA has no exception of its own for this, only a status at the start of a message."""
    text = str(error) if isinstance(error, RuntimeError | ValueError) else ""
    return isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in text or "Out of memory" in text
