"""Samples replies under the current weights, for a step of RL or for its validation."""

import functools
import hashlib
import json
import random
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from nanochat_jax.config import EngineConfig, ModelConfig, RlConfig, Sampling
from nanochat_jax.data.packing import NO_TARGET, Batch
from nanochat_jax.data.readers import RECORD_SUFFIXES, list_files
from nanochat_jax.data.tokenizer import Tokenizer
from nanochat_jax.errors import require
from nanochat_jax.evals import chat as judging
from nanochat_jax.evals.chat import prompt_ids
from nanochat_jax.inference.generation import Completion, Engines
from nanochat_jax.inference.trained import TrainedModel
from nanochat_jax.model.kernels import Compute
from nanochat_jax.model.kv_cache import page_bytes
from nanochat_jax.model.lora import merged
from nanochat_jax.model.params import Params, parameter_counts
from nanochat_jax.runtime import hosts
from nanochat_jax.tasks import task as splits
from nanochat_jax.tasks.catalogue import open_task, own_task, scorable
from nanochat_jax.tasks.rewards import MARKER
from nanochat_jax.tasks.task import Problem, Task
from nanochat_jax.training import grpo
from nanochat_jax.training.setup import Setup
from nanochat_jax.training.step import into_micro_batches, padded
from nanochat_jax.training.trainer import Feed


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


# Samples replies under the current weights, for a step of RL or for its validation.

MAX_TOKENS = 256
SHOWN_SAMPLES = 3


def sampling_for(problems: Problems, config: RlConfig) -> Sampling:
    max_tokens = config.train.max_tokens or problems.task.longest_reply or MAX_TOKENS
    return Sampling(config.train.temperature, config.train.top_k, max_tokens=max_tokens)


def row_length(problems: Problems, config: RlConfig) -> int:
    """One length for the whole run, so that the step is compiled once."""
    longest = max(len(one.prompt) for one in problems.train)
    return longest + sampling_for(problems, config).max_tokens - 1


def engine_for(model: ModelConfig, length: int, wanted: EngineConfig) -> EngineConfig:
    """With pages for replies of this length and no more, since training needs the memory."""
    each, longest = (-(-n // wanted.page_size) + 2 for n in (length, model.context))
    return replace(wanted, pages=wanted.pages or max(longest, wanted.rows * min(each, longest)))


def sampler_bytes(model: ModelConfig, engine: EngineConfig, compute: Compute) -> int:
    """What stays on each device during a step: the reference, the engine's weights, its pages."""
    weights = parameter_counts(model).total() * (4 + jax.numpy.dtype(compute.dtype).itemsize)
    return weights + (engine.pages or 0) * page_bytes(model, engine.page_size, compute.dtype)


def as_rows(
    prompts: list[list[int]], replies: list[Completion], length: int
) -> tuple[Int[np.ndarray, "rows length"], Int[np.ndarray, "rows length"]]:
    """The targets are what the model chose: its ending token, and no prompt or forced token."""
    inputs = np.zeros((len(replies), length), np.int32)
    targets = np.full_like(inputs, NO_TARGET)
    for row, (prompt, reply) in enumerate(zip(prompts, replies, strict=True)):
        ids = prompt + [output.token for output in reply.outputs]
        inputs[row, : len(ids) - 1] = ids[:-1]
        chosen = [NO_TARGET if output.forced else output.token for output in reply.outputs]
        targets[row, len(prompt) - 1 : len(ids) - 1] = chosen
    return inputs, targets


class Sampler:
    def __init__(
        self, reference: TrainedModel, problems: Problems, config: RlConfig, setup: Setup
    ) -> None:
        self._reference, self._problems, self._config = reference, problems, config
        self._setup, self._length = setup, row_length(problems, config)
        self._sampling = sampling_for(problems, config)
        self._engines = Engines(reference, config.engine)
        self._engines.warm_up()

    def feed(self, step: int, params: Params) -> Feed:
        """A function of the seed, the step and the weights, so a resumed run samples the same."""
        config, samples = self._config, self._config.train.samples
        posed = self._problems.at(step, config.train.prompts, config.seed)
        current = self._reference.with_weights(merged(params))
        self._engines.set_weights(current)
        seed = random.Random(f"{config.seed} step {step}").getrandbits(32)
        replies, rewards = self._sample(posed, samples, replace(self._sampling, seed=seed))
        own = self._setup.placement.own_rows(len(replies))
        prompts = [posed[row // samples].prompt for row in own]
        rows = Batch(*as_rows(prompts, [replies[row] for row in own], self._length))
        sampled, entropy = self._score(current, rows, len(replies))
        reference, _ = self._score(self._reference, rows, len(replies))
        advantages = grpo.advantages(rewards, config.grpo.divide_by_spread).astype(np.float32)
        chosen, divergence = rows.targets != NO_TARGET, grpo.divergence(sampled, reference)  # type: ignore[arg-type]
        sums = [float(np.asarray(array)[chosen].sum()) for array in (divergence, entropy, chosen)]
        kl_sum, entropy_sum, targets = np.sum(hosts.gather(sums), axis=0)
        facts = {
            "reward": rewards.mean(),
            "pass_at_1": judging.pass_at(1, rewards).mean(),
            "pass_at_k": judging.pass_at(samples, rewards).mean(),
            "kl": kl_sum / targets,
            "entropy": entropy_sum / targets,
            "length": np.mean([len(reply.outputs) for reply in replies]),
            "unfinished": np.mean([reply.finish_reason == "length" for reply in replies]),
            "mixed_groups": advantages.any(1).mean(),
        }
        batch = grpo.Rollouts(*rows, advantages.ravel()[own.start : own.stop], sampled, reference)
        return Feed(batch, {name: float(value) for name, value in facts.items()})

    def validate(self, params: Params) -> dict[str, Any]:
        """Always the same problems and random numbers, so that only the model differs."""
        monitor = self._config.monitor
        posed, k = self._problems.val[: monitor.val_problems], monitor.val_samples
        self._engines.set_weights(self._reference.with_weights(merged(params)))
        replies, rewards = self._sample(posed, k, replace(self._sampling, seed=0))
        _, greedy = self._sample(posed, 1, replace(self._sampling, temperature=0))
        passes = judging.pass_at(1, rewards)
        shown = [
            {
                "prompt": self._reference.tokenizer.decode(one.prompt[2:-2]),
                "reply": judging.transcript(replies[place * k]),
                "reward": float(rewards[place, 0]),
            }
            for place, one in enumerate(posed[: SHOWN_SAMPLES * monitor.samples])
        ]
        return {
            "val_reward": float(rewards.mean()),
            "val_pass_at_1": float(passes.mean()),
            "val_pass_at_1_error": judging.standard_error(passes),
            "val_pass_at_k": float(judging.pass_at(k, rewards).mean()),
            "val_greedy": float(judging.pass_at(1, greedy).mean()),
            "val_k": k,
            "val_problems": len(posed),
            "samples": shown,
        }

    def _sample(
        self, posed: list[Posed], samples: int, sampling: Sampling
    ) -> tuple[list[Completion], Float[np.ndarray, "problems samples"]]:
        prompts = [one.prompt for one in posed for _ in range(samples)]
        replies = self._engines.complete(prompts, sampling)
        problems = [one.problem for one in posed]
        return replies, judging.reward_replies(self._problems.task, problems, replies)

    def _score(
        self, model: TrainedModel, own: Batch, rows: int
    ) -> list[Float[np.ndarray, "own length"]]:
        """Each device scores the very rows that it will train on."""
        each, replicas = self._setup.placement.rows_each(rows), model.replicas
        shares, found = into_micro_batches(padded(own, each * len(replicas)), each), []
        for replica, *share in zip(replicas, *shares, strict=True):
            passes = into_micro_batches(tuple(share), self._setup.micro_batch_rows)
            fixed = model.config, model.compute, self._sampling.temperature
            found.append(grpo.score_rows(*fixed, replica.params, passes))
        joined = (np.concatenate(arrays) for arrays in zip(*jax.device_get(found), strict=True))
        return [array.reshape(-1, self._length)[: len(own.inputs)] for array in joined]
