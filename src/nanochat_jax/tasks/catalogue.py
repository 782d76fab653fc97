"""What a task's name on the command line stands for."""

import math
import numbers
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from nanochat_jax.data.readers import RECORD_SUFFIXES, list_files
from nanochat_jax.data.records import answer_of, filled_records, messages_of
from nanochat_jax.errors import UserError, require, suggestion
from nanochat_jax.files.usercode import blamed_on, run_source
from nanochat_jax.tasks import rewards
from nanochat_jax.tasks.generated import GENERATED, TRAIN_PROBLEMS, generated_task
from nanochat_jax.tasks.published import DATA_SETS, published_task
from nanochat_jax.tasks.task import Problem, Reward, Task

NAMES = (*DATA_SETS, *GENERATED)
FOLDER_VARIABLE = "NANOCHAT_TASK_DATA"
MOST_GENERATED = 10**7


def task_folder(given: Path | None) -> Path | None:
    return given or (Path(named) if (named := os.environ.get(FOLDER_VARIABLE)) else None)


def open_task(
    spec: str | Path,
    task_data: Path | None = None,
    reward: Path | None = None,
    held_out: Sequence[Path] = (),
    other_names: Iterable[str] = (),
) -> Task:
    """A name wins over a path; write ./gsm8k for a folder of your own."""
    name, _, count = spec.lower().partition(":") if isinstance(spec, str) else ("", "", "")
    if name in GENERATED:
        require(
            not count or (count.isdecimal() and 1 <= int(count) <= MOST_GENERATED),
            f"{spec} needs a number of problems from 1 to {MOST_GENERATED:,}, as in {name}:2000.",
        )
        task = generated_task(name, int(count or TRAIN_PROBLEMS))
    elif name in DATA_SETS and not count:
        task = published_task(name, task_folder(task_data))
    elif Path(spec).exists():
        task = own_task(Path(spec), held_out)
    else:
        looks_like_a_path = isinstance(spec, Path) or "." in spec
        hint = "Check the path." if looks_like_a_path else suggestion(name, [*NAMES, *other_names])
        raise UserError(f"{spec} is neither a task nor a file or folder. {hint}")
    return replace(task, reward=own_reward(reward), runs_code=False) if reward else task


def scorable(task: Task, problems: Iterable[Problem]) -> list[Problem]:
    """The problems, once it is sure that a reply to each can be rewarded."""
    require(task.reward is not None, f"{task.name} has no right answers. It is for sft only.")
    found = list(problems)
    require(bool(found), f"{task.name} holds no problem. Check the file.")
    for problem in found:
        require(
            problem.answer is not None or task.reward is not rewards.by_answer,
            f'{problem.place}: there is no "answer" as text or a number. Add one, or a --reward.',
        )
    return found


# A user's own task: conversations, or prompts with answers or with a reward function.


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
