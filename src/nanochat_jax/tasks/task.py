"""What SFT, RL and evaluation all take: a task's problems in two splits, and a reward for a reply.

A task without a test split has some of its prompts held out, by a hash of their token ids. SFT and
RL both use the rule that is here, so neither trains on the other's validation prompts.
"""

import zlib
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from nanochat_jax.data.messages import Message
from nanochat_jax.data.tool_calls import Tool
from nanochat_jax.inference.tools import CALCULATOR, Toolbox

HOLD_OUT_ONE_IN = 20  # prompts
MOST_HELD_OUT = 500


@dataclass(frozen=True)
class Problem:
    """One example of a task."""

    messages: list[Message]  # a conversation. If it ends with a reply, that is a right one
    answer: str | None = None
    letters: tuple[str, ...] = ()  # of a multiple-choice question
    record: Mapping[str, Any] = field(default_factory=dict)  # as it stood in its file
    place: str = ""  # where that was, for messages
    # Of a multiple-choice question: the question alone, and the text of the right choice.
    cloze: tuple[str, str] | None = None
    tools: tuple[Tool, ...] = ()  # that its prompt lists

    @property
    def prompt(self) -> list[Message]:
        """The messages up to the user's last."""
        last = max(n for n, message in enumerate(self.messages) if message["role"] == "user")
        return self.messages[: last + 1]


# Calling it fetches what is missing. The problems may then be read lazily.
Split = Callable[[], Iterable[Problem]]
# Takes the reply's prose and its `Problem`, and if the task says so, its tool calls.
# 1 or more is a pass.
Reward = Callable[..., float]


@dataclass(frozen=True)
class Task:
    """A named set of problems. Without a `reward`, it is only for SFT."""

    name: str
    train: Split | None
    test: Split | None  # None: part of `train` is held out
    reward: Reward | None = None
    chance: float = 0.0  # the accuracy of guessing
    longest_reply: int | None = None  # in tokens, where that is known
    runs_code: bool = False  # the reward runs what the model wrote
    warnings: list[str] = field(default_factory=list)  # reading a split may add to them
    tools: Toolbox = CALCULATOR
    rewards_calls: bool = False  # whether the reward takes the tool calls too


def exchange(request: str, reply: str | list[dict[str, str]]) -> list[Message]:
    """Returns a conversation of one request and its reply."""
    return [{"role": "user", "content": request}, {"role": "assistant", "content": reply}]


def calculator_call(expression: str, result: str) -> list[dict[str, str]]:
    """Returns a tool call to the calculator and its output, as parts of a reply."""
    return [{"type": "python", "text": expression}, {"type": "python_output", "text": result}]


def prompt_key(ids: Sequence[int]) -> int:
    """Hashes token ids, so that all copies of a prompt land in the same split."""
    return zlib.crc32(array("i", ids))


def lowest_keys(keys: Iterable[int]) -> list[int]:
    """Returns the lowest distinct keys, in order: all that `held_out_keys` needs of a large set."""
    most = MOST_HELD_OUT * HOLD_OUT_ONE_IN
    lowest: set[int] = set()
    for key in keys:
        lowest.add(key)
        if len(lowest) > 2 * most:
            lowest = set(sorted(lowest)[:most])
    return sorted(lowest)[:most]


def held_out_keys(keys: Iterable[int]) -> set[int]:
    """Chooses the keys to validate on: the lowest twentieth, at least one, but never all."""
    distinct = lowest_keys(keys)
    count = max(1, len(distinct) // HOLD_OUT_ONE_IN)
    return set(distinct[: min(count, MOST_HELD_OUT, len(distinct) - 1)])


def overlap_notes(train: Iterable[int], val: Iterable[int]) -> list[str]:
    """Returns a warning if the two splits have keys in common."""
    shared = len(set(val).intersection(train))
    if not shared:
        return []
    return [f"{shared:,} of the examples in --val are trained on too."]
