"""A user's own task: conversations, or prompts with answers or with a reward function."""

import math
import numbers
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from nanochat_jax.config import require
from nanochat_jax.data.readers import RECORD_SUFFIXES, list_files
from nanochat_jax.data.records import answer_of, filled_records, messages_of
from nanochat_jax.errors import UserError
from nanochat_jax.files.usercode import blamed_on, run_source
from nanochat_jax.tasks import rewards
from nanochat_jax.tasks.task import Problem, Reward, Task


def own_task(source: Path, held_out: Sequence[Path] = ()) -> Task:
    """`held_out` are files that a folder leaves out."""
    files, notes = list_files(source, RECORD_SUFFIXES, held_out)

    def read() -> Iterator[Problem]:
        for place, record in (row for file in files for row in filled_records(file)):
            messages, answer = messages_of(record, place), answer_of(record)
            fields = record if isinstance(record, dict) else {"messages": record}
            yield Problem(messages, answer and rewards.final_answer(answer), (), fields, place)

    return Task(source.absolute().name, read, None, rewards.by_answer, warnings=tuple(notes))


def own_reward(path: Path) -> Reward:
    """Runs a file that defines `reward(reply, record)`."""
    require(path.is_file(), f"{path} is not a file. --reward takes one Python file.")
    function = run_source(path.read_bytes(), path).get("reward")
    if not callable(function):
        raise UserError(f"{path} must define `reward(reply, record)`. See examples/reward.py.")

    def reward(reply: str, problem: Problem) -> float:
        generated = {"prompt": problem.prompt[-1]["content"], "answer": problem.answer}
        with blamed_on(path):
            value = function(reply, dict(problem.record) or generated)
        require(
            isinstance(value, numbers.Real | np.bool_) and math.isfinite(value),
            f"{path}: `reward` returned {value!r:.80} for the reply {reply!r:.80} to "
            f"{problem.place or 'a problem'}. It must return a finite number.",
        )
        return float(value)

    return reward
