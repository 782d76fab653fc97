"""CORE (Li et al. 2024) by upstream's rules, for any model that can encode text and judge spans."""

import itertools
import math
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from nanochat_jax.evals.bundle import CoreTask, Example
from nanochat_jax.evals.replies import standard_error
from nanochat_jax.evals.spans import Span, Verdict
from nanochat_jax.runs.scores import Score
from nanochat_jax.runtime.console import Progress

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
