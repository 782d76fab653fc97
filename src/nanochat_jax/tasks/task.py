"""The one interface of SFT, RL and evaluation: problems in two splits, and a reward for a reply."""

import zlib
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from nanochat_jax.data.chat_format import Message


@dataclass(frozen=True)
class Problem:
    messages: list[Message]  # a conversation. If it ends with a reply, that is a right one
    answer: str | None = None
    letters: tuple[str, ...] = ()  # of a multiple-choice question
    record: Mapping[str, Any] = field(default_factory=dict)  # as it stood in its file
    place: str = ""  # where that was, for messages

    @property
    def prompt(self) -> list[Message]:
        """The messages up to the user's last."""
        last = max(n for n, message in enumerate(self.messages) if message["role"] == "user")
        return self.messages[: last + 1]


# Calling it fetches what is missing. The problems may then be read lazily.
Split = Callable[[], Iterable[Problem]]
# Takes the reply's prose, without calls to the calculator. 1 or more is a pass.
Reward = Callable[[str, Problem], float]


@dataclass(frozen=True)
class Task:
    name: str
    train: Split | None
    test: Split | None  # None: part of `train` is held out
    reward: Reward | None = None
    chance: float = 0.0
    longest_reply: int | None = None  # in tokens, where that is known
    runs_code: bool = False
    warnings: tuple[str, ...] = ()


def exchange(request: str, reply: str | list[dict[str, str]]) -> list[Message]:
    return [{"role": "user", "content": request}, {"role": "assistant", "content": reply}]


def call(expression: str, result: str) -> list[dict[str, str]]:
    """A use of the calculator, as parts of a reply."""
    return [{"type": "python", "text": expression}, {"type": "python_output", "text": result}]


# Which prompts of a file are held out. SFT and RL agree, so neither trains on the other's.

ONE_IN = 20
MOST_HELD_OUT = 500


def key(ids: Sequence[int]) -> int:
    """A hash, so that copies land on the same side."""
    return zlib.crc32(array("i", ids))


def held_out(keys: Iterable[int]) -> set[int]:
    """Never all of them."""
    distinct = sorted(set(keys))
    return set(distinct[: min(max(1, len(distinct) // ONE_IN), MOST_HELD_OUT, len(distinct) - 1)])


def overlap_notes(train: Iterable[int], val: Iterable[int]) -> list[str]:
    shared = len(set(train) & set(val))
    return [f"{shared:,} of the examples in --val are trained on too."] * bool(shared)
