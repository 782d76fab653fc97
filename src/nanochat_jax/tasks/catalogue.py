"""What a task's name on the command line stands for."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from nanochat_jax.config import require
from nanochat_jax.errors import UserError, suggestion
from nanochat_jax.tasks import rewards
from nanochat_jax.tasks.generated import GENERATED, TRAIN_PROBLEMS, generated_task
from nanochat_jax.tasks.own import own_reward, own_task
from nanochat_jax.tasks.published import DATA_SETS, published_task
from nanochat_jax.tasks.task import Problem, Task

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
