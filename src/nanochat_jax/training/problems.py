"""The problems of an RL run: those to train on, in an order for each step, and those held out."""

import functools
import hashlib
import json
import random
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from nanochat_jax.config import require
from nanochat_jax.data.readers import RECORD_SUFFIXES, list_files
from nanochat_jax.data.tokenizer import Tokenizer
from nanochat_jax.evals.replies import prompt_ids
from nanochat_jax.tasks import splits
from nanochat_jax.tasks.catalogue import open_task, scorable
from nanochat_jax.tasks.own import own_task
from nanochat_jax.tasks.rewards import MARKER
from nanochat_jax.tasks.task import Problem, Task


class Posed(NamedTuple):
    problem: Problem
    prompt: list[int]


@dataclass(frozen=True)
class Problems:
    task: Task
    train: list[Posed]
    val: list[Posed]
    dropped: int
    fingerprint: str
    warnings: list[str]

    def at(self, step: int, count: int, seed: int) -> list[Posed]:
        places = (divmod(n, len(self.train)) for n in range(step * count, (step + 1) * count))
        return [self.train[_order(seed, epoch, len(self.train))[place]] for epoch, place in places]


def load_problems(
    spec: str | Path,
    val: Path | None,
    reward: Path | None,
    task_data: Path | None,
    tokenizer: Tokenizer,
    context: int,
) -> Problems:
    task = open_task(spec, task_data, reward, list_files(val, RECORD_SUFFIXES)[0] if val else ())
    require(bool(task.train), f"{task.name} has nothing to train on. It is for eval only.")
    if val:
        task = replace(task, test=own_task(val).train)
    sides, dropped, warnings = [], 0, list(task.warnings)
    for split in filter(None, (task.train, task.test)):
        posed = [Posed(p, prompt_ids(p, tokenizer)) for p in scorable(task, split())]
        sides.append([one for one in posed if len(one.prompt) <= context])
        dropped += len(posed) - len(sides[-1])
        require(
            bool(sides[-1]),
            f"No {'held-out ' * (len(sides) - 1)}prompt of {task.name} fits the model's context "
            f"of {context:,} tokens. Use shorter ones, or a model with a longer context.",
        )
    if dropped:
        warnings.append(f"{dropped:,} prompts were left out, being longer than {context:,} tokens.")
    train, held_out = sides if task.test else _hold_out(sides[0])
    if val:
        warnings += splits.overlap_notes(_keys(train), _keys(held_out))
    if val and not reward:
        _require_winnable(task, held_out)
    if not held_out:
        held_out = train[:1]
        warnings.append("There is just one prompt, so validation uses it too.")
    random.Random(0).shuffle(held_out)  # a validation may take only the first
    digest = hashlib.sha256(reward.read_bytes() if reward else b"")
    for problem, prompt in train + held_out:
        facts = [prompt, problem.answer, problem.record if reward else None]
        digest.update(json.dumps(facts, default=str).encode())
    return Problems(task, train, held_out, dropped, digest.hexdigest()[:16], warnings)


def _hold_out(problems: list[Posed]) -> list[list[Posed]]:
    chosen = splits.held_out(_keys(problems))
    sides: list[list[Posed]] = [[], []]
    for one in problems:
        sides[splits.key(one.prompt) in chosen].append(one)
    return sides


def _keys(problems: list[Posed]) -> list[int]:
    return [splits.key(one.prompt) for one in problems]


def _require_winnable(task: Task, problems: list[Posed]) -> None:
    """A file of prompts is scored by the task's reward, which may need another kind of answer."""
    assert task.reward
    for problem, _ in problems:
        replies = (problem.answer, MARKER + problem.answer) if problem.answer else ()
        require(
            any(task.reward(reply, problem) for reply in replies),
            f'{problem.place}: there is no "answer" of the kind that {task.name} rewards. '
            "Add one, or a --reward.",
        )


@functools.lru_cache(maxsize=2)
def _order(seed: int, epoch: int, count: int) -> Int[np.ndarray, "count"]:
    return np.random.RandomState([seed, epoch]).permutation(count)
