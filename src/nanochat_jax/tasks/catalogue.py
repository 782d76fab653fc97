"""Opens the task that a name or a path on the command line stands for.

A name is a published task or a generated one. A path is the user's own task: conversations, or
prompts with answers. A Python file of the user's may replace any task's reward.
"""

import inspect
import math
import numbers
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from nanochat_jax.data import legacy_records, listing
from nanochat_jax.data.bad_records import usable
from nanochat_jax.data.listing import RECORD_SUFFIXES, list_files
from nanochat_jax.data.records import (
    answer_of,
    fields_of,
    filled_records,
    messages_of,
    used_names,
)
from nanochat_jax.data.tool_calls import names_of
from nanochat_jax.data.tool_records import tools_of
from nanochat_jax.data.unlearnable import refuse_preferences
from nanochat_jax.data.unused import UnusedFields
from nanochat_jax.errors import BadRecord, UserError, require, suggestion
from nanochat_jax.files.usercode import blamed_on, run_source
from nanochat_jax.inference.tools import CALCULATOR, Toolbox
from nanochat_jax.tasks import rewards
from nanochat_jax.tasks.generated import GENERATED, TRAIN_PROBLEMS, generated_task
from nanochat_jax.tasks.published import DATA_SETS, published_task
from nanochat_jax.tasks.task import Problem, Task

NAMES = (*DATA_SETS, *GENERATED)
FOLDER_VARIABLE = "NANOCHAT_TASK_DATA"
MOST_GENERATED = 10**7


def open_task(
    spec: str | Path,
    task_data: Path | None = None,
    reward: Path | None = None,
    held_out: Sequence[Path] = (),
    other_names: Iterable[str] = (),
    for_sft: bool = False,
    is_legacy: bool = False,
    tools: Toolbox = CALCULATOR,
) -> Task:
    """Opens a task by its name or its path. A name wins: write ./gsm8k for a folder of your own.

    `other_names` are further names that the caller takes, to be suggested after a misspelling.
    """
    name = count = ""  # a Path is never taken for a name
    if isinstance(spec, str):
        name, _, count = spec.lower().partition(":")
    if name in GENERATED:
        require(
            not count or (count.isdecimal() and 1 <= int(count) <= MOST_GENERATED),
            f"{spec} needs a number of problems from 1 to {MOST_GENERATED:,}, as in {name}:2000.",
        )
        task = generated_task(name, int(count or TRAIN_PROBLEMS))
    elif name in DATA_SETS and not count:
        task = published_task(name, task_folder(task_data))
    elif listing.exists(spec):
        task = user_task(Path(spec), held_out, for_sft, is_legacy)
    else:
        looks_like_a_path = isinstance(spec, Path) or "." in spec or "/" in spec
        hint = "Check the path." if looks_like_a_path else suggestion(name, [*NAMES, *other_names])
        raise UserError(f"{spec} is neither a task nor a file or folder. {hint}")
    task = replace(task, tools=tools)
    return with_own_reward(task, reward) if reward else task


def with_listed_tools(task: Task, problems: Iterable[Problem]) -> Task:
    """A record may list tools that no function answers. A call to one then ends the reply."""
    names = {name for problem in problems for name in names_of(problem.tools)}
    unanswered = frozenset(name for name in names if not task.tools.knows(name))
    return replace(task, tools=replace(task.tools, elsewhere=unanswered))


def scorable(task: Task, problems: Iterable[Problem]) -> list[Problem]:
    """Returns the problems to which a reply can be rewarded. A few others are left out."""
    require(task.reward is not None, f"{task.name} has no right answers. It is for sft only.")

    def answered(problem: Problem, place: str) -> Problem:
        if problem.answer is None and task.reward is rewards.by_answer:
            refuse_preferences(fields_of(problem.record), place)
            raise BadRecord(
                f'{place}: there is no "answer" as text or a number. Add one, or a --reward.'
            )
        return problem if problem.tools else replace(problem, tools=task.tools.listed)

    placed = ((problem.place, problem) for problem in problems)
    kept = list(usable(placed, answered, task.name, task.warnings.append))
    require(bool(kept), f"{task.name} holds no problem. Check the file.")
    return kept


def user_task(
    source: Path, held_out: Sequence[Path] = (), for_sft: bool = False, is_legacy: bool = False
) -> Task:
    """Opens a user's file or folder of records. A folder leaves out the files in `held_out`.

    A task that is `for_sft` refuses records whose replies couldn't be learned as they are meant.
    One that `is_legacy` reads them as the first release did, for a run which that began.
    """
    files, notes = list_files(source, RECORD_SUFFIXES, held_out)
    warnings = [*notes, legacy_records.WARNING] if is_legacy else list(notes)
    unused = UnusedFields()

    def as_problem(record: Any, place: str) -> Problem:
        if is_legacy:
            messages = legacy_records.messages_of(record, place)
        else:
            messages = messages_of(record, place, for_sft)
        if for_sft:
            named = fields_of(record)
            unused.add(named, used_names(named), messages)
        answer = answer_of(record)
        if answer:
            answer = rewards.final_answer(answer)
        fields = record if isinstance(record, dict) else {"messages": record}
        tools = () if is_legacy else tools_of(fields_of(record), messages, place)
        return Problem(messages, answer, record=fields, place=place, tools=tools)

    def read() -> Iterator[Problem]:
        records = filled_records(files, source, warnings.append)
        problem = None
        for problem in usable(records, as_problem, source, warnings.append):
            yield problem
        if problem is None and warnings:  # they say what was passed over
            raise UserError(" ".join([f"{source} holds no record.", *warnings]))
        unused.report(source, warnings.append)

    name = source.absolute().name
    return Task(name, train=read, test=None, reward=rewards.by_answer, warnings=warnings)


def with_own_reward(task: Task, path: Path) -> Task:
    """Runs a user's file that defines `reward(reply, record)`, and gives the task that reward.

    If the function has a parameter `calls`, it gets the reply's tool calls.
    """
    require(path.is_file(), f"{path} is not a file. --reward takes one Python file.")
    function = run_source(path.read_bytes(), path).get("reward")
    if not callable(function):
        raise UserError(f"{path} must define `reward(reply, record)`. See examples/reward.py.")

    with blamed_on(path):
        takes_calls = "calls" in list(inspect.signature(function).parameters)[2:]

    def reward(reply: str, problem: Problem, calls: Sequence[dict[str, Any]] = ()) -> float:
        record = dict(problem.record)
        if not record:  # a generated problem was never in a file
            record = {"prompt": problem.prompt[-1]["content"], "answer": problem.answer}
        with blamed_on(path):
            value = function(reply, record, **({"calls": calls} if takes_calls else {}))
        require(
            isinstance(value, numbers.Real | np.bool_) and math.isfinite(value),
            f"{path}: `reward` returned {value!r:.80} for the reply {reply!r:.80} to "
            f"{problem.place or 'a problem'}. It must return a finite number.",
        )
        return float(value)

    return replace(task, reward=reward, runs_code=False, rewards_calls=takes_calls)


def task_folder(given: Path | None) -> Path | None:
    """Returns the folder of task data: the one given, or else the one in the environment."""
    if given:
        return given
    from_environment = os.environ.get(FOLDER_VARIABLE)
    return Path(from_environment) if from_environment else None
