"""Scores a chat task: by the likeliest letter, or by the reward of a greedy reply."""

from collections.abc import Iterator, Sequence

import numpy as np

from nanochat_jax.config import EngineConfig, Sampling
from nanochat_jax.evals.replies import prompt_ids, reward_replies, standard_error
from nanochat_jax.evals.spans import Span, judge
from nanochat_jax.inference.engines import Engines
from nanochat_jax.inference.trained import TrainedModel
from nanochat_jax.runs.scores import Score
from nanochat_jax.runtime.console import Progress
from nanochat_jax.tasks import sandbox
from nanochat_jax.tasks.task import Problem, Task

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
