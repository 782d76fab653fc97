"""Scores a chat task: multiple choice by the likeliest letter, others by a greedy reply's reward.

Reinforcement learning builds its prompts, rewards its replies and reports pass@k with the same
functions.
"""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from jaxtyping import Float

from nanochat_jax.config import EngineConfig, Sampling
from nanochat_jax.data.chat_format import render, reply_prompt
from nanochat_jax.data.tokenizer import Tokenizer
from nanochat_jax.errors import placed
from nanochat_jax.evals.likelihood import Continuation, answer_bits_per_byte, score_continuations
from nanochat_jax.inference.generation import Completion, Engines, text_prompt
from nanochat_jax.inference.trained import TrainedModel
from nanochat_jax.runs.scores import Score
from nanochat_jax.runtime.console import Progress
from nanochat_jax.runtime.hardware import core_count
from nanochat_jax.tasks import sandbox
from nanochat_jax.tasks.task import Problem, Task

MAX_TOKENS = 512  # of a reply, unless the task has its own limit
SHUFFLE_SEED = 42  # upstream's, so that a limit takes the same problems
PASS = 1.0  # the least reward that counts as a pass
MOST_PROCESSES = 8  # that run the replies' code at once


def score_chat_task(
    model: TrainedModel, task: Task, problems: Sequence[Problem], limit: int | None = None
) -> Score:
    """Returns the mean accuracy or reward over the problems, or over `limit` random ones."""
    context = model.config.context
    order = np.random.default_rng(SHUFFLE_SEED).permutation(len(problems))
    chosen = [problems[index] for index in order[:limit]]
    prompts = [prompt_ids(problem, model.tokenizer) for problem in chosen]
    warnings = list(task.warnings)
    if all(problem.letters for problem in chosen):
        values = np.array(_multiple_choice(model, task, chosen, prompts), float)
    else:
        if task.runs_code and (missing := sandbox.missing_limits()):
            warnings.append(f"This system ran the code with no limit on: {', '.join(missing)}.")
        greedy = Sampling(temperature=0, max_tokens=task.longest_reply or MAX_TOKENS)
        cropped_prompts = [prompt[-context:] for prompt in prompts]
        replies = Engines(model, EngineConfig()).complete(cropped_prompts, greedy, task.tools)
        if cut := sum(reply.finish_reason == "length" for reply in replies):
            warnings.append(f"{cut:,} replies were cut at {greedy.max_tokens} tokens.")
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
        answer_bpb=answer_bits_per_byte(model, _right_answers(chosen, model.tokenizer)),
    )


def _right_answers(problems: Sequence[Problem], tokenizer: Tokenizer) -> Iterator[Continuation]:
    """Yields the right reply to each problem that has one.

    A letter would tell little until a model can follow the format, so a multiple-choice question is
    asked in the cloze form, which is answered by the right choice's text.
    """
    for problem in problems:
        if problem.cloze:
            question, choice = problem.cloze
            prompt = text_prompt(f"Question: {question}\nAnswer:", tokenizer)
            yield Continuation(prompt + tokenizer.encode(f" {choice}"), len(prompt))
            continue
        replies = problem.messages[len(problem.prompt) :]
        if not replies and problem.answer is not None:
            replies = [{"role": "assistant", "content": problem.answer}]
        if replies:
            tools = problem.tools if tokenizer.lists_tools else ()
            ids, supervised = render([*problem.prompt, *replies], tokenizer, tools)
            start = len(prompt_ids(problem, tokenizer))
            yield Continuation(np.array(ids), start, np.array(supervised, bool))


def prompt_ids(problem: Problem, tokenizer: Tokenizer) -> list[int]:
    """Returns the problem in the chat format, up to where the assistant's reply begins."""
    with placed(problem.place or "A problem"):
        return reply_prompt(problem.prompt, tokenizer, problem.tools)


def reward_replies(
    task: Task, problems: Sequence[Problem], replies: Sequence[Completion]
) -> Float[np.ndarray, "problems samples"]:
    """Returns each reply's reward. Every problem has as many replies, in the problems' order."""
    assert task.reward
    samples = len(replies) // len(problems)
    texts = [reply.text for reply in replies]
    problem_of_reply = [problem for problem in problems for _ in range(samples)]
    rewards = []
    pool = ThreadPoolExecutor(min(MOST_PROCESSES, core_count()))
    try:
        # Only child processes gain from threads, and a user's function may not be safe in them.
        if task.runs_code:
            results = pool.map(task.reward, texts, problem_of_reply)
        elif task.rewards_calls:
            calls = [reply.calls(task.tools) for reply in replies]
            results = map(task.reward, texts, problem_of_reply, calls)
        else:
            results = map(task.reward, texts, problem_of_reply)
        with Progress() as progress:
            for reward in results:
                rewards.append(reward)
                progress.show(f"Checking replies: {len(rewards):,} of {len(replies):,}")
    finally:
        pool.shutdown(cancel_futures=True)
    return np.reshape(rewards, (len(problems), samples))


def pass_at(
    k: int, rewards: Float[np.ndarray, "problems samples"]
) -> Float[np.ndarray, "problems"]:
    """Returns pass@k: the chance that k of a problem's replies hold a pass.

    This is the unbiased estimator of Chen et al. 2021.
    """
    samples = rewards.shape[1]
    failures = (rewards < PASS).sum(1).tolist()
    return np.array([1 - math.comb(failed, k) / math.comb(samples, k) for failed in failures])


def standard_error(values: Float[np.ndarray, "examples"]) -> float | None:
    """Returns the standard error of the mean, which a single value doesn't have."""
    if len(values) < 2:
        return None
    return float(np.std(values, ddof=1) / math.sqrt(len(values)))


def transcript(reply: Completion) -> str:
    """Returns the reply's text with its tool calls, as in [12*3 = 36]."""
    shown = ""
    for part in reply.parts:
        if part["type"] == "python":
            shown += f"[{part['text']}]"
        elif part["type"] == "python_output":  # it goes inside the brackets of its call
            shown = shown.removesuffix("]") + f" = {part['text']}] "
        else:
            shown += part["text"]
    return shown


def _multiple_choice(
    model: TrainedModel, task: Task, problems: list[Problem], prompts: list[list[int]]
) -> list[bool]:
    """Returns, for each problem, whether the likeliest of its letters is the answer."""

    tokenizer = model.tokenizer
    gap = tokenizer.template.gap if tokenizer.template and not tokenizer.adds_space else ""

    def continuations() -> Iterator[Continuation]:
        for done, (problem, prompt) in enumerate(zip(problems, prompts, strict=True), 1):
            for letter in problem.letters:
                yield Continuation(prompt + tokenizer.encode(gap + letter), len(prompt))
            progress.show(f"{task.name}: {done:,} of {len(problems):,}")

    with Progress() as progress:
        scores = iter(score_continuations(model, continuations()))
    is_right = []
    for problem in problems:
        nats = [next(scores).nats for _ in problem.letters]
        is_right.append(problem.letters[nats.index(min(nats))] == problem.answer)
    return is_right
