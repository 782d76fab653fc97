"""SmolTalk, MMLU, ARC, GSM8K and HumanEval as upstream words them, from the hub or a folder."""

import functools
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nanochat_jax.data import hub
from nanochat_jax.data.chat_format import check_messages
from nanochat_jax.data.readers import RECORD_SUFFIXES, list_files, read_records
from nanochat_jax.data.records import messages_of
from nanochat_jax.errors import UserError, require
from nanochat_jax.runtime.console import say
from nanochat_jax.tasks import rewards, sandbox
from nanochat_jax.tasks.task import Problem, Reward, Task, call, exchange

Record = dict[str, Any]


def multiple_choice(
    question: str, letters: Sequence[str], choices: Sequence[str], answer: str
) -> Problem:
    """Scores depend on this very wording. A letter follows `=` so as to be the reply's token."""
    options = "".join(f"- {text}={letter}\n" for letter, text in zip(letters, choices, strict=True))
    request = f"Multiple Choice question: {question}\n{options}"
    request += "\nRespond only with the letter of the correct answer."
    if answer not in letters:
        raise ValueError(f"the answer {answer!r} is none of the letters")
    return Problem(exchange(request, answer), answer, tuple(letters))


def _mmlu(record: Record) -> Problem:
    answer = dict(zip("0123", "ABCD", strict=True)).get(given := str(record["answer"]), given)
    return multiple_choice(record["question"], tuple("ABCD"), record["choices"], answer)


def _arc(record: Record) -> Problem:
    letters, choices = record["choices"]["label"], record["choices"]["text"]
    return multiple_choice(record["question"], list(letters), choices, record["answerKey"])


def _gsm8k(record: Record) -> Problem:
    """Each <<expression=result>> becomes a call and its output."""
    parts = []
    for place, text in enumerate(re.split(r"<<([^>]+)>>", record["answer"])):
        if place % 2:
            parts += call(*text.rsplit("=", 1)) if "=" in text else call(text, "")
        else:
            parts.append({"type": "text", "text": text})
    if (answer := rewards.marked_number(record["answer"])) is None:
        raise ValueError(f"no number follows {rewards.MARKER!r}")
    return Problem(exchange(record["question"], parts), answer)


def _humaneval(record: Record) -> Problem:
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
    folder: str  # its name in a folder of task data
    repo: str
    subset: str
    problem: Callable[[Record], Problem]
    reward: Reward | None
    chance: float = 0.0
    train_split: str | None = "train"
    train_shards: int = 1


DATA_SETS = {
    "smoltalk": DataSet(
        "smoltalk", "HuggingFaceTB/smol-smoltalk", "data",
        lambda record: Problem(messages_of(record, "its messages")), None, train_shards=4,
    ),
    "mmlu": DataSet("mmlu", "cais/mmlu", "all", _mmlu, rewards.by_text, 0.25, "auxiliary_train"),
    "arc-easy": DataSet("arc", "allenai/ai2_arc", "ARC-Easy", _arc, rewards.by_text, 0.25),
    "arc-challenge": DataSet(
        "arc", "allenai/ai2_arc", "ARC-Challenge", _arc, rewards.by_text, 0.25
    ),
    "gsm8k": DataSet("gsm8k", "openai/gsm8k", "main", _gsm8k, rewards.by_marked_number),
    "humaneval": DataSet(
        "humaneval", "openai/openai_humaneval", "openai_humaneval", _humaneval, by_tests,
        train_split=None,
    ),
}  # fmt: skip


def published_task(name: str, task_data: Path | None) -> Task:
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
    """`task_data`/`name`, or `task_data` itself if it has that name or one of the `marks`."""
    if task_data is None:
        return None
    require(task_data.is_dir(), f"{task_data} is not a folder. Check --task-data.")
    if (task_data / name).is_dir():
        return task_data / name
    if task_data.resolve().name.lower() == name or any((task_data / m).exists() for m in marks):
        return task_data
    say(f"{task_data} has no folder {name}, so that comes from the download cache or the network.")
    return None


def _read(data: DataSet, task_data: Path | None, split: str) -> Iterator[Problem]:
    folder = local_folder(task_data, data.folder)
    files = _files_in(folder, data, split) if folder else _download(data, split)
    return (_checked(data, *row) for file in files for row in read_records(file))


def _files_in(folder: Path, data: DataSet, split: str) -> list[Path]:
    """Takes the hub's layout, or files such as test.jsonl."""
    # ARC's two subsets share a folder, and must not be taken for each other.
    if (folder / data.subset).is_dir() or data.folder == "arc":
        folder /= data.subset
    starts = (split, "train") if split == data.train_split else (split, data.folder)
    files = list_files(folder, RECORD_SUFFIXES)[0]
    files = [
        file for file in files if file.parent == folder and file.name.lower().startswith(starts)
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


def _checked(data: DataSet, place: str, record: Record) -> Problem:
    try:
        problem = data.problem(record)
    except (LookupError, TypeError, ValueError, AttributeError, UserError) as error:
        reason = f"it has no {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise UserError(
            f"{place} is not a record of {data.repo} ({reason}). Keep the hub's columns."
        ) from None
    check_messages(problem.messages, place)
    return replace(problem, record=record, place=place)
