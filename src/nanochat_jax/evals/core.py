"""CORE (Li et al. 2024) by upstream's rules, for any model that can encode text and judge spans."""

import itertools
import math
import random
import shutil
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import numpy as np
import yaml

from nanochat_jax.data import hub
from nanochat_jax.data.readers import read_records
from nanochat_jax.errors import UserError, require
from nanochat_jax.evals.chat import standard_error
from nanochat_jax.evals.likelihood import Span, Verdict
from nanochat_jax.files.storage import UNFINISHED_SUFFIX
from nanochat_jax.files.text import open_text
from nanochat_jax.runs.scores import CORE_PREFIX, Score
from nanochat_jax.runtime.console import Progress
from nanochat_jax.tasks.published import local_folder

URL = "https://karpathy-public.s3.us-west-2.amazonaws.com/eval_bundle.zip"
SETTINGS = "core.yaml"
KINDS = ("multiple_choice", "schema", "language_modeling")


class Example(NamedTuple):
    options: list[tuple[str, str]]  # each a context and its continuation
    gold: int


@dataclass(frozen=True)
class CoreTask:
    name: str
    kind: str
    shots: int
    delimiter: str
    chance: float
    path: Path

    def examples(self) -> list[Example]:
        found = [self._example(record, place) for place, record in read_records(self.path)]
        require(
            len(found) > self.shots,
            f"{self.path} has {len(found)} examples, and {self.shots} shots need more. "
            "Fetch the bundle again.",
        )
        return found

    def _example(self, record: Any, place: str) -> Example:
        try:
            if self.kind == "language_modeling":
                return Example([(record["context"].strip(), str(record["continuation"]))], 0)
            if self.kind == "schema":
                options = [(text, record["continuation"]) for text in record["context_options"]]
            else:
                options = [(record["query"], text) for text in record["choices"]]
            gold = range(len(options)).index(record["gold"])
            return Example([(str(first), str(second)) for first, second in options], gold)
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise UserError(
                f"{place} is no {self.kind} example ({error!r}). Fetch the bundle again."
            ) from None


def core_tasks(task_data: Path | None) -> dict[str, CoreTask]:
    """By name. A task's file may be missing."""
    is_unpacked = task_data and (task_data / "eval_bundle").is_dir()
    folder = local_folder(task_data, "eval_bundle" if is_unpacked else "core", SETTINGS)
    folder = folder or _download()
    rows = [row for _, row in read_records(folder / "eval_meta_data.csv")]
    try:
        with open_text(folder / SETTINGS) as file:
            listed = yaml.safe_load(file)["icl_tasks"]
        chances = {row["Eval Task"]: row["Random baseline"] for row in rows}
        tasks = [
            CoreTask(
                name=CORE_PREFIX + task["label"],
                kind=KINDS[KINDS.index(task["icl_task_type"])],
                shots=int(task["num_fewshot"][0]),
                delimiter=task.get("continuation_delimiter", " "),
                chance=float(chances[task["label"]]) / 100,
                path=folder / "eval_data" / task["dataset_uri"],
            )
            for task in listed
        ]
    except (yaml.YAMLError, LookupError, TypeError, ValueError) as error:
        raise UserError(
            f"{folder / SETTINGS} or the table beside it is damaged ({error!r:.200}). "
            "Fetch the bundle again."
        ) from None
    return {task.name: task for task in tasks}


def _download() -> Path:
    cache = hub.cache_for("karpathy/core")
    folder, unfinished = cache / "unpacked", cache / f"unpacked{UNFINISHED_SUFFIX}"
    with filelock.FileLock(cache / "unpacked.lock"):
        if not folder.exists():
            try:
                archive = hub.fetch(URL, cache / "eval_bundle.zip")
            except hub.HubUnavailable as error:
                cure = "If you have it, unpack it and pass that folder as --task-data."
                raise hub.HubUnavailable(f"{error} {cure}") from None
            shutil.rmtree(unfinished, ignore_errors=True)
            try:
                with zipfile.ZipFile(archive) as zipped:
                    zipped.extractall(unfinished)
            except zipfile.BadZipFile as error:
                raise UserError(f"{URL} came damaged ({error}). Try again.") from None
            finally:
                archive.unlink()
            unfinished.rename(folder)
    return folder / "eval_bundle"


# CORE (Li et al. 2024) by upstream's rules, for any model that can encode text and judge spans.

SHUFFLE_SEED = 1337
SHOTS_SEED = 1234


class Scorer(NamedTuple):
    encode: Callable[[str], list[int]]  # with a bos first
    judge: Callable[[Iterable[Span]], list[Verdict]]


def score_core_task(scorer: Scorer, task: CoreTask, limit: int | None = None) -> Score:
    examples = task.examples()
    random.Random(SHUFFLE_SEED).shuffle(examples)
    count = min(limit or len(examples), len(examples))
    lengths: list[list[int]] = []  # how many tokens are scored, for each option of each example

    def spans() -> Iterator[Span]:
        for index in range(count):
            options = spans_of(task, examples, index, scorer.encode)
            lengths.append([len(ids) - start for ids, start in options])
            yield from options
            progress.show(f"{task.name}: {index + 1:,} of {count:,}")

    with Progress() as progress:
        verdicts = iter(scorer.judge(spans()))
    right, cropped = [], 0
    for example, sizes in zip(examples, lengths, strict=False):
        own = list(itertools.islice(verdicts, len(sizes)))
        cropped += any(verdict.is_cropped for verdict in own)
        if task.kind == "language_modeling":
            right.append(own[0].is_greedy)
        else:
            # An option with no token of its own has no mean, and as upstream wins only if first.
            losses = [v.nats / n if n else math.nan for v, n in zip(own, sizes, strict=True)]
            right.append(min(range(len(own)), key=losses.__getitem__) == example.gold)
    error = standard_error(np.array(right, float))
    return Score(task.name, sum(right) / count, error, task.chance, count, len(examples), cropped)


def spans_of(
    task: CoreTask, examples: Sequence[Example], index: int, encode: Callable[[str], list[int]]
) -> list[Span]:
    """One for each option. The shots come from the whole task, however few examples are scored."""
    others = random.Random(SHOTS_SEED + index).sample(range(len(examples) - 1), task.shots)
    shots = (examples[other + (other >= index)] for other in others)
    before = "".join(task.delimiter.join(shot.options[shot.gold]) + "\n\n" for shot in shots)
    options = examples[index].options
    rows = [encode(before + task.delimiter.join(option)) for option in options]
    if task.kind == "schema":
        end = shared_start([row[:0:-1] for row in rows])
        return [Span(row, len(row) - end) for row in rows]
    if task.kind == "language_modeling":
        # Stripped, since a closing space would belong to the continuation's first token.
        question = encode((before + options[0][0] + task.delimiter).strip())
        return [Span(rows[0], shared_start([question, rows[0]]))]
    start = shared_start(rows)
    return [Span(row, start) for row in rows]


def shared_start(rows: Sequence[Sequence[int]]) -> int:
    columns = zip(*rows, strict=False)
    return sum(1 for _ in itertools.takewhile(lambda column: len(set(column)) == 1, columns))
