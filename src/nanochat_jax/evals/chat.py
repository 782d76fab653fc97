"""Scores a chat task: by the likeliest letter, or by the reward of a greedy reply."""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from jaxtyping import Float

from nanochat_jax.config import EngineConfig, Sampling
from nanochat_jax.data.chat_format import render
from nanochat_jax.data.tokenizer import Tokenizer
from nanochat_jax.evals.likelihood import Span, judge
from nanochat_jax.inference.generation import Completion, Engines
from nanochat_jax.inference.trained import TrainedModel
from nanochat_jax.runs.scores import Score
from nanochat_jax.runtime.console import Progress
from nanochat_jax.runtime.hardware import core_count
from nanochat_jax.tasks import sandbox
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


# Scores a chat task: by the likeliest letter, or by the reward of a greedy reply.

MAX_TOKENS = 512
SHUFFLE_SEED = 42  # upstream's, so that a limit takes the same problems


def score_chat_task(
    model: TrainedModel, task: Task, problems: Sequence[Problem], limit: int | None = None
) -> Score:
    order = np.random.default_rng(SHUFFLE_SEED).permutation(len(problems))
    chosen, context = [problems[index] for index in order[:limit]], model.config.context
    prompts = [prompt_ids(problem, model.tokenizer) for problem in chosen]
    warnings = list(task.warnings)
    if all(problem.letters for problem in chosen):
        values = np.array(list(_by_letter(model, task, chosen, prompts)), float)
    else:
        if task.runs_code and (missing := sandbox.missing_limits()):
            warnings.append(f"This system ran the code with no limit on: {', '.join(missing)}.")
        sampling = Sampling(temperature=0, max_tokens=task.longest_reply or MAX_TOKENS)
        ends = [prompt[-context:] for prompt in prompts]
        replies = Engines(model, EngineConfig()).complete(ends, sampling)
        if cut := sum(reply.finish_reason == "length" for reply in replies):
            warnings.append(f"{cut:,} replies were cut at {sampling.max_tokens} tokens.")
        values = reward_replies(task, chosen, replies)[:, 0]
    return Score(
        name=task.name,
        value=float(values.mean()),
        error=standard_error(values),
        chance=task.chance,
        examples=len(chosen),
        available=len(problems),
        cropped=sum(len(prompt) > context for prompt in prompts),
        warnings=warnings,
    )


def _by_letter(
    model: TrainedModel, task: Task, problems: list[Problem], prompts: list[list[int]]
) -> Iterator[bool]:
    def spans() -> Iterator[Span]:
        for done, (problem, prompt) in enumerate(zip(problems, prompts, strict=True), 1):
            for letter in problem.letters:
                yield Span(prompt + model.tokenizer.encode(letter), len(prompt))
            progress.show(f"{task.name}: {done:,} of {len(problems):,}")

    with Progress() as progress:
        verdicts = iter(judge(model, spans()))
    for problem in problems:
        nats = [next(verdicts).nats for _ in problem.letters]
        yield problem.letters[nats.index(min(nats))] == problem.answer
