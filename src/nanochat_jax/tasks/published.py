"""The published tasks: SmolTalk, MMLU, ARC, GSM8K and HumanEval, worded as upstream words them.

A function for each turns a record into a problem, and `DATA_SETS` says where the records are.
They are read from a folder of task data if there is one, and are downloaded otherwise.
"""

import functools
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nanochat_jax.data import hub
from nanochat_jax.data.listing import RECORD_SUFFIXES, list_files
from nanochat_jax.data.messages import check_messages
from nanochat_jax.data.readers import read_records
from nanochat_jax.data.records import messages_of
from nanochat_jax.errors import UserError, require
from nanochat_jax.runtime.console import say
from nanochat_jax.tasks import rewards, sandbox
from nanochat_jax.tasks.task import Problem, Reward, Task, calculator_call, exchange

Record = dict[str, Any]


def multiple_choice(
    question: str, letters: Sequence[str], choices: Sequence[str], answer: str
) -> Problem:
    """Words a multiple-choice question. Scores depend on this very wording.

    A letter follows `=` with no space, so that it is the same token as in the reply.
    """
    options = "".join(f"- {text}={letter}\n" for letter, text in zip(letters, choices, strict=True))
    request = f"Multiple Choice question: {question}\n{options}"
    request += "\nRespond only with the letter of the correct answer."
    if answer not in letters:
        raise ValueError(f"the answer {answer!r} is none of the letters")
    cloze = question, str(choices[list(letters).index(answer)])
    return Problem(exchange(request, answer), answer, tuple(letters), cloze=cloze)


def _smoltalk(record: Record) -> Problem:
    return Problem(messages_of(record, "its messages"))


def _mmlu(record: Record) -> Problem:
    answer = str(record["answer"])  # the hub's is an index, and a user's may be a letter
    answer = {"0": "A", "1": "B", "2": "C", "3": "D"}.get(answer, answer)
    return multiple_choice(record["question"], tuple("ABCD"), record["choices"], answer)


def _arc(record: Record) -> Problem:
    letters, choices = record["choices"]["label"], record["choices"]["text"]
    return multiple_choice(record["question"], list(letters), choices, record["answerKey"])


def _gsm8k(record: Record) -> Problem:
    """Turns each <<expression=result>> of the worked answer into a call to the calculator."""
    parts = []
    for place, text in enumerate(re.split(r"<<([^>]+)>>", record["answer"])):
        if place % 2 == 0:  # outside the brackets
            parts.append({"type": "text", "text": text})
        elif "=" in text:
            expression, result = text.rsplit("=", 1)
            parts += calculator_call(expression, result)
        else:
            parts += calculator_call(text, "")
    answer = rewards.marked_number(record["answer"])
    if answer is None:
        raise ValueError(f"no number follows {rewards.MARKER!r}")
    return Problem(exchange(record["question"], parts), answer)


def _humaneval(record: Record) -> Problem:
    """Keeps the record's tests as the problem's answer, for `by_tests` to run."""
    solution = record["prompt"] + record.get("canonical_solution", "")
    checks = f"{record['test']}\ncheck({record['entry_point']})"
    return Problem(exchange(record["prompt"], solution), checks)


def by_tests(reply: str, problem: Problem) -> float:
    """Runs the prompt's imports, the reply's first code block or else all of it, and the tests."""
    lines = (line.strip() for line in problem.messages[0]["content"].split("\n"))
    code = (line for line in lines if line and not line.startswith("#"))
    imports = itertools.takewhile(lambda line: line.startswith(("import ", "from ")), code)
    block = re.search(r"```(?:python)?\s*\n(.*?)\n```", reply, re.DOTALL)
    program = [*imports, (block[1] if block else reply).strip(), str(problem.answer)]
    return float(sandbox.runs_to_its_end("\n\n".join(program)))


@dataclass(frozen=True)
class DataSet:
    """Where a published task is, and how to read and score it."""

    folder: str  # its name in a folder of task data
    repo: str  # on the hub
    subset: str  # its folder in that repository
    problem: Callable[[Record], Problem]
    reward: Reward | None
    chance: float = 0.0
    train_split: str | None = "train"
    train_shards: int = 1


DATA_SETS = {
    "smoltalk": DataSet(
        "smoltalk", "HuggingFaceTB/smol-smoltalk", "data", _smoltalk, reward=None, train_shards=4
    ),
    "mmlu": DataSet(
        "mmlu",
        "cais/mmlu",
        "all",
        _mmlu,
        rewards.by_text,
        chance=0.25,
        train_split="auxiliary_train",
    ),
    "arc-easy": DataSet("arc", "allenai/ai2_arc", "ARC-Easy", _arc, rewards.by_text, chance=0.25),
    "arc-challenge": DataSet(
        "arc", "allenai/ai2_arc", "ARC-Challenge", _arc, rewards.by_text, chance=0.25
    ),
    "gsm8k": DataSet("gsm8k", "openai/gsm8k", "main", _gsm8k, rewards.by_marked_number),
    "humaneval": DataSet(
        "humaneval",
        "openai/openai_humaneval",
        "openai_humaneval",
        _humaneval,
        by_tests,
        train_split=None,
    ),
}


def published_task(name: str, task_data: Path | None) -> Task:
    """Returns the task of this name. Nothing is read or downloaded until a split is called."""
    data = DATA_SETS[name]
    read = functools.partial(_read, data, task_data)
    return Task(
        name,
        train=functools.partial(read, data.train_split) if data.train_split else None,
        test=functools.partial(read, "test"),
        reward=data.reward,
        chance=data.chance,
        runs_code=data.reward is by_tests,
    )


def local_folder(task_data: Path | None, name: str, *marks: str) -> Path | None:
    """Finds a data set in the folder of task data, or returns None if it must be downloaded.

    It is `task_data`/`name`, or `task_data` itself if that has the name or holds one of `marks`.
    """
    if task_data is None:
        return None
    require(task_data.is_dir(), f"{task_data} is not a folder. Check --task-data.")
    if (task_data / name).is_dir():
        return task_data / name
    has_a_mark = any((task_data / mark).exists() for mark in marks)
    if task_data.resolve().name.lower() == name or has_a_mark:
        return task_data
    say(f"{task_data} has no folder {name}, so that comes from the download cache or the network.")
    return None


def _read(data: DataSet, task_data: Path | None, split: str) -> Iterator[Problem]:
    folder = local_folder(task_data, data.folder)
    files = _files_in(folder, data, split) if folder else _download(data, split)
    return (
        _checked_problem(data, place, record)
        for file in files
        for place, record in read_records(file)
    )


def _files_in(folder: Path, data: DataSet, split: str) -> list[Path]:
    """Finds a split's files, in the hub's layout or with names such as test.jsonl."""
    # ARC's two subsets share a folder, and must not be taken for each other.
    if (folder / data.subset).is_dir() or data.folder == "arc":
        folder /= data.subset
    prefixes = (split, "train") if split == data.train_split else (split, data.folder)
    files, _ = list_files(folder, RECORD_SUFFIXES)
    files = [
        file for file in files if file.parent == folder and file.name.lower().startswith(prefixes)
    ]
    require(
        bool(files),
        f"{folder} has no file of the {split} split, such as {split}.jsonl. "
        "Add it, or leave out --task-data to download it.",
    )
    return files


def _download(data: DataSet, split: str) -> list[Path]:
    shards = 1 if split == "test" else data.train_shards
    names = (f"{data.subset}/{split}-{n:05d}-of-{shards:05d}.parquet" for n in range(shards))
    try:
        return [hub.download(data.repo, name) for name in names]
    except hub.HubUnavailable as error:
        cure = f"If you have the files, put them in DIR/{data.folder} and pass --task-data DIR."
        raise hub.HubUnavailable(f"{error} {cure}") from None


def _checked_problem(data: DataSet, place: str, record: Record) -> Problem:
    try:
        problem = data.problem(record)
    except (LookupError, TypeError, ValueError, AttributeError, UserError) as error:
        reason = f"it has no {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise UserError(
            f"{place} is not a record of {data.repo} ({reason}). Keep the hub's columns."
        ) from None
    check_messages(problem.messages, place)
    return replace(problem, record=record, place=place)
