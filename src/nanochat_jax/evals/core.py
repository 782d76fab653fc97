"""CORE, the benchmark of base models from DCLM (Li et al. 2024), scored by upstream's rules.

Its 22 tasks come as one bundle, which is downloaded once. An example becomes a few-shot prompt with
a continuation for each option, and the continuations' log-likelihoods decide it. Any model that can
encode text and score continuations will do, which is how a benchmark checks this file on GPT-2.
"""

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
from nanochat_jax.evals.likelihood import Continuation, ContinuationScore
from nanochat_jax.files.storage import UNFINISHED_SUFFIX
from nanochat_jax.files.text import open_text
from nanochat_jax.runs.scores import CORE_PREFIX, Score
from nanochat_jax.runtime.console import Progress
from nanochat_jax.tasks.published import local_folder

URL = "https://karpathy-public.s3.us-west-2.amazonaws.com/eval_bundle.zip"
SETTINGS = "core.yaml"
# multiple_choice: one context and several continuations. schema: several contexts and one
# continuation. language_modeling: one of each, and greedy decoding must give the continuation.
KINDS = ("multiple_choice", "schema", "language_modeling")
SHUFFLE_SEED = 1337
SHOTS_SEED = 1234


class Scorer(NamedTuple):
    """All that CORE needs of a model."""

    encode: Callable[[str], list[int]]  # with a BOS token first
    score: Callable[[Iterable[Continuation]], list[ContinuationScore]]


class Example(NamedTuple):
    options: list[tuple[str, str]]  # each a context and its continuation
    gold: int  # the index of the right option


@dataclass(frozen=True)
class CoreTask:
    name: str
    kind: str
    shots: int  # solved examples at the start of each prompt
    delimiter: str  # between a context and its continuation
    chance: float
    path: Path

    def examples(self) -> list[Example]:
        """Reads the task's file."""
        examples = [self._example(record, place) for place, record in read_records(self.path)]
        require(
            len(examples) > self.shots,
            f"{self.path} has {len(examples)} examples, and {self.shots} shots need more. "
            "Fetch the bundle again.",
        )
        return examples

    def _example(self, record: Any, place: str) -> Example:
        try:
            if self.kind == "language_modeling":
                return Example([(record["context"].strip(), str(record["continuation"]))], 0)
            if self.kind == "schema":
                options = [(text, record["continuation"]) for text in record["context_options"]]
            else:
                options = [(record["query"], text) for text in record["choices"]]
            gold = range(len(options)).index(record["gold"])  # raises unless it names an option
            return Example([(str(first), str(second)) for first, second in options], gold)
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise UserError(
                f"{place} is no {self.kind} example ({error!r}). Fetch the bundle again."
            ) from None


def score_core_task(scorer: Scorer, task: CoreTask, limit: int | None = None) -> Score:
    """Returns the accuracy on the task's examples, or on `limit` random ones."""
    examples = task.examples()
    random.Random(SHUFFLE_SEED).shuffle(examples)
    count = min(limit or len(examples), len(examples))
    lengths: list[list[int]] = []  # how many tokens are scored, for each option of each example
    has_own_answer: list[bool] = []  # whether the right answer is scored apart from the options

    def continuations() -> Iterator[Continuation]:
        for index in range(count):
            options, answer = continuations_of(task, examples, index, scorer.encode)
            lengths.append([len(option.ids) - option.start for option in options])
            yield from options
            has_own_answer.append(answer.start != options[examples[index].gold].start)
            if has_own_answer[-1]:  # it shares that option's forward pass
                yield answer
            progress.show(f"{task.name}: {index + 1:,} of {count:,}")

    with Progress() as progress:
        all_scores = iter(scorer.score(continuations()))
    is_right = []
    cropped = 0
    answers = []
    for example, option_lengths, is_apart in zip(examples, lengths, has_own_answer, strict=False):
        scores = [next(all_scores) for _ in option_lengths]
        answers.append(next(all_scores) if is_apart else scores[example.gold])
        if any(score.is_cropped for score in scores):
            cropped += 1
        if task.kind == "language_modeling":
            is_right.append(scores[0].is_greedy)
        else:
            is_right.append(_lowest_mean_loss(scores, option_lengths) == example.gold)
    accuracy = sum(is_right) / count
    error = standard_error(np.array(is_right, float))
    size = sum(answer.bytes for answer in answers)
    bits = sum(answer.nats for answer in answers) / (math.log(2) * size) if size else None
    return Score(task.name, accuracy, error, task.chance, count, len(examples), cropped, [], bits)


def continuations_of(
    task: CoreTask, examples: Sequence[Example], index: int, encode: Callable[[str], list[int]]
) -> tuple[list[Continuation], Continuation]:
    """Returns what to score for each option of `examples[index]`, and for the whole right answer.

    Options are scored only from where they differ. The shots before them come from the whole task,
    however few of its examples are scored.
    """
    few_shot = ""
    for other in random.Random(SHOTS_SEED + index).sample(range(len(examples) - 1), task.shots):
        shot = examples[other if other < index else other + 1]  # never the example itself
        few_shot += task.delimiter.join(shot.options[shot.gold]) + "\n\n"
    options = examples[index].options
    rows = [encode(few_shot + task.delimiter.join(option)) for option in options]
    gold = examples[index].gold
    if task.kind == "schema":
        reversed_without_bos = [row[:0:-1] for row in rows]
        suffix_length = common_prefix_length(reversed_without_bos)
        scored = [Continuation(row, len(row) - suffix_length) for row in rows]
        return scored, scored[gold]
    context, _ = options[gold]
    # Stripped, since a closing space would belong to the continuation's first token.
    prompt = encode((few_shot + context + task.delimiter).strip())
    answer = Continuation(rows[gold], common_prefix_length([prompt, rows[gold]]))
    if task.kind == "language_modeling":
        return [answer], answer
    start = common_prefix_length(rows)
    return [Continuation(row, start) for row in rows], answer


def common_prefix_length(rows: Sequence[Sequence[int]]) -> int:
    """Returns how many tokens all the rows have in common at their start."""
    length = 0
    for column in zip(*rows, strict=False):
        if len(set(column)) > 1:
            break
        length += 1
    return length


def _lowest_mean_loss(scores: list[ContinuationScore], lengths: list[int]) -> int:
    """Returns the index of the option that has the fewest nats per token."""
    losses = []
    for score, length in zip(scores, lengths, strict=True):
        # An option with no token of its own has no mean, and as upstream wins only if first.
        losses.append(score.nats / length if length else math.nan)
    return min(range(len(losses)), key=lambda option: losses[option])


def core_tasks(task_data: Path | None) -> dict[str, CoreTask]:
    """Returns the bundle's tasks by name. A task's file may be missing."""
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
                kind=KINDS[KINDS.index(task["icl_task_type"])],  # raises for an unknown kind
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
    """Returns the bundle's folder in the cache, after fetching and unpacking it if need be."""
    cache = hub.cache_for("karpathy/core")
    folder = cache / "unpacked"
    unfinished = cache / f"unpacked{UNFINISHED_SUFFIX}"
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
