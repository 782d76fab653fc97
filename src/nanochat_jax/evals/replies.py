"""Replies to a task's problems from the engine, and their rewards."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from jaxtyping import Float

from nanochat_jax.data.chat_format import render
from nanochat_jax.data.tokenizer import Tokenizer
from nanochat_jax.inference.generation import Completion
from nanochat_jax.runtime.console import Progress
from nanochat_jax.runtime.cores import core_count
from nanochat_jax.tasks.task import Problem, Task

PASS = 1.0  # the least reward that counts as one
MOST_PROCESSES = 8


def prompt_ids(problem: Problem, tokenizer: Tokenizer) -> list[int]:
    return [*render(problem.prompt, tokenizer).ids, tokenizer.control.assistant_start]


def reward_replies(
    task: Task, problems: Sequence[Problem], replies: Sequence[Completion]
) -> Float[np.ndarray, "problems samples"]:
    """`replies` has the same number for each problem, in the problems' order."""
    assert task.reward
    samples, rewards = len(replies) // len(problems), []
    arguments = [reply.text for reply in replies], [p for p in problems for _ in range(samples)]
    pool = ThreadPoolExecutor(min(MOST_PROCESSES, core_count()))
    try:
        with Progress() as progress:
            # Only child processes gain from threads, and a user's function may not be safe in them.
            for reward in (pool.map if task.runs_code else map)(task.reward, *arguments):
                rewards.append(reward)
                progress.show(f"Checking replies: {len(rewards):,} of {len(replies):,}")
    finally:
        pool.shutdown(cancel_futures=True)
    return np.reshape(rewards, (len(problems), samples))


def pass_at(
    k: int, rewards: Float[np.ndarray, "problems samples"]
) -> Float[np.ndarray, "problems"]:
    """The chance that k of a problem's replies hold a pass, without bias (Chen et al. 2021)."""
    samples, failures = rewards.shape[1], (rewards < PASS).sum(1).tolist()
    return np.array([1 - math.comb(failed, k) / math.comb(samples, k) for failed in failures])


def standard_error(values: Float[np.ndarray, "examples"]) -> float | None:
    return float(np.std(values, ddof=1) / math.sqrt(len(values))) if len(values) > 1 else None


def transcript(reply: Completion) -> str:
    """The reply with its calls, as in [12*3 = 36]."""
    forms = {"text": "{}", "python": "[{}]", "python_output": "= {}] "}
    shown = ""
    for part in reply.parts:
        if part["type"] == "python_output":
            shown = shown.removesuffix("]") + " "
        shown += forms[part["type"]].format(part["text"])
    return shown
