"""The problems of an RL run: those to train on, in an order for each step, and those held out."""

import functools
import hashlib
import json
import random
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from nanochat_jax.data.listing import RECORD_SUFFIXES, list_files
from nanochat_jax.data.tokenizer import Tokenizer
from nanochat_jax.errors import require
from nanochat_jax.evals.chat import prompt_ids
from nanochat_jax.inference.tools import load_tools
from nanochat_jax.tasks.catalogue import open_task, scorable, user_task, with_listed_tools
from nanochat_jax.tasks.rewards import MARKER
from nanochat_jax.tasks.task import Problem, Task, held_out_keys, overlap_notes, prompt_key


class EncodedProblem(NamedTuple):
    problem: Problem
    prompt: list[int]


@dataclass(frozen=True)
class Problems:
    task: Task
    train: list[EncodedProblem]
    val: list[EncodedProblem]
    dropped: int  # for being longer than the context
    fingerprint: str
    warnings: list[str]

    def at(self, steps_done: int, count: int, seed: int) -> list[EncodedProblem]:
        """The `count` problems of one step. Each epoch goes through them all in a new order."""
        problems = []
        for position in range(steps_done * count, (steps_done + 1) * count):
            epoch, index = divmod(position, len(self.train))
            problems.append(self.train[_epoch_order(seed, epoch, len(self.train))[index]])
        return problems

    def describe(self) -> dict[str, Any]:
        return {
            "task": self.task.name,
            "dropped": self.dropped,
            "problems": len(self.train),
            "held_out": len(self.val),
        }


def load_problems(
    name: str | Path,
    val_file: Path | None,
    reward_file: Path | None,
    task_data: Path | None,
    tokenizer: Tokenizer,
    context: int,
    is_legacy: bool = False,
    tools_file: Path | None = None,
) -> Problems:
    """Validation takes `val_file`, or else the task's test split, or else a share of its own."""
    val_files = list_files(val_file, RECORD_SUFFIXES)[0] if val_file else ()
    tools = load_tools(tools_file)
    task = open_task(name, task_data, reward_file, val_files, is_legacy=is_legacy, tools=tools)
    require(bool(task.train), f"{task.name} has nothing to train on. It is for eval only.")
    assert task.train
    load_train = task.train
    val_task = user_task(val_file, is_legacy=is_legacy) if val_file else None
    if val_task:
        task = replace(task, test=val_task.train)

    train, dropped = _encode(task, load_train(), tokenizer, context, "prompt")
    if task.test:
        val, dropped_from_val = _encode(task, task.test(), tokenizer, context, "held-out prompt")
        dropped += dropped_from_val
    else:
        train, val = _split(train)
    warnings = task.warnings + (val_task.warnings if val_task else [])
    if dropped:
        warnings.append(f"{dropped:,} prompts were left out, being longer than {context:,} tokens.")
    if val_file:
        warnings += overlap_notes(_keys(train), _keys(val))
        if not reward_file:
            _require_winnable(task, val)
    if not val:
        val = train[:1]
        warnings.append("There is just one prompt, so validation uses it too.")
    random.Random(0).shuffle(val)  # a validation may take only the first few
    task = with_listed_tools(task, (problem for problem, _ in train + val))
    fingerprint = _fingerprint(train + val, reward_file, tools.source)
    return Problems(task, train, val, dropped, fingerprint, warnings)


def _encode(
    task: Task, problems: Iterable[Problem], tokenizer: Tokenizer, context: int, kind: str
) -> tuple[list[EncodedProblem], int]:
    """Returns the problems whose prompts fit the context, and the number of those that don't."""
    encoded = [EncodedProblem(p, prompt_ids(p, tokenizer)) for p in scorable(task, problems)]
    fitting = [problem for problem in encoded if len(problem.prompt) <= context]
    require(
        bool(fitting),
        f"No {kind} of {task.name} fits the model's context of {context:,} tokens. "
        "Use shorter ones, or a model with a longer context.",
    )
    return fitting, len(encoded) - len(fitting)


def _split(problems: list[EncodedProblem]) -> tuple[list[EncodedProblem], list[EncodedProblem]]:
    """Holds out the same prompts as SFT does, so that neither trains on the other's."""
    val_keys = held_out_keys(_keys(problems))
    train = [problem for problem in problems if prompt_key(problem.prompt) not in val_keys]
    val = [problem for problem in problems if prompt_key(problem.prompt) in val_keys]
    return train, val


def _keys(problems: list[EncodedProblem]) -> list[int]:
    return [prompt_key(problem.prompt) for problem in problems]


def _require_winnable(task: Task, problems: list[EncodedProblem]) -> None:
    """A file of prompts is scored by the task's reward, which may need another kind of answer."""
    assert task.reward
    for problem, _ in problems:
        replies = (problem.answer, MARKER + problem.answer) if problem.answer else ()
        require(
            any(task.reward(reply, problem) for reply in replies),
            f'{problem.place}: there is no "answer" of the kind that {task.name} rewards. '
            "Add one, or a --reward.",
        )


def _fingerprint(problems: list[EncodedProblem], reward_file: Path | None, tools: bytes) -> str:
    """A hash of all that the rewards depend on, which a resumed run must match."""
    digest = hashlib.sha256(reward_file.read_bytes() if reward_file else b"")
    digest.update(tools)
    for problem, prompt in problems:
        facts = [prompt, problem.answer, problem.record if reward_file else None]
        digest.update(json.dumps(facts, default=str).encode())
    return digest.hexdigest()[:16]


@functools.lru_cache(maxsize=2)
def _epoch_order(seed: int, epoch: int, count: int) -> Int[np.ndarray, "count"]:
    return np.random.RandomState([seed, epoch]).permutation(count)
