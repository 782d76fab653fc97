"""Samples replies under the current weights, for a step of RL or for its validation."""

import random
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, Int

from nanochat_jax.config import RlConfig, Sampling
from nanochat_jax.data.packing import NO_TARGET
from nanochat_jax.evaluation import replies as judging
from nanochat_jax.inference.engine import Engine
from nanochat_jax.inference.text import Completion, complete
from nanochat_jax.inference.trained import TrainedModel
from nanochat_jax.model.lora import merged
from nanochat_jax.model.params import Params
from nanochat_jax.stages.problems import Posed, Problems
from nanochat_jax.training import grpo
from nanochat_jax.training.loop import Feed
from nanochat_jax.training.step import into_micro_batches

MAX_TOKENS = 256
SHOWN_SAMPLES = 3


def sampling_for(problems: Problems, config: RlConfig) -> Sampling:
    max_tokens = config.train.max_tokens or problems.task.longest_reply or MAX_TOKENS
    return Sampling(config.train.temperature, config.train.top_k, max_tokens=max_tokens)


def row_length(problems: Problems, config: RlConfig) -> int:
    """One length for the whole run, so that the step is compiled once."""
    longest = max(len(one.prompt) for one in problems.train)
    return longest + sampling_for(problems, config).max_tokens - 1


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
        self, reference: TrainedModel, problems: Problems, config: RlConfig, micro_batch_rows: int
    ) -> None:
        self._reference, self._problems, self._config = reference, problems, config
        self._micro_batch_rows, self._length = micro_batch_rows, row_length(problems, config)
        self._sampling = sampling_for(problems, config)
        self._engine = Engine(reference, config.engine)
        self._engine.warm_up()

    def feed(self, step: int, params: Params) -> Feed:
        """A function of the seed, the step and the weights, so a resumed run samples the same."""
        config, samples = self._config, self._config.train.samples
        posed = self._problems.at(step, config.train.prompts, config.seed)
        weights = merged(params)
        self._engine.set_weights(weights)
        seed = random.Random(f"{config.seed} step {step}").getrandbits(32)
        replies, rewards = self._sample(posed, samples, replace(self._sampling, seed=seed))
        rows = as_rows([one.prompt for one in posed for _ in range(samples)], replies, self._length)
        sampled, entropy = self._score(weights, rows)
        reference, _ = self._score(self._reference.params, rows)
        advantages = grpo.advantages(rewards, config.grpo.divide_by_spread).astype(np.float32)
        chosen = rows[1] != NO_TARGET
        facts = {
            "reward": rewards.mean(),
            "pass_at_1": judging.pass_at(1, rewards).mean(),
            "pass_at_k": judging.pass_at(samples, rewards).mean(),
            "kl": np.asarray(grpo.divergence(sampled, reference))[chosen].mean(),  # type: ignore[arg-type]
            "entropy": entropy[chosen].mean(),
            "length": np.mean([len(reply.outputs) for reply in replies]),
            "unfinished": np.mean([reply.finish_reason == "length" for reply in replies]),
            "mixed_groups": advantages.any(1).mean(),
        }
        batch = grpo.Rollouts(*rows, advantages.ravel(), sampled, reference)
        return Feed(batch, {name: float(value) for name, value in facts.items()})

    def validate(self, params: Params) -> dict[str, Any]:
        """Always the same problems and random numbers, so that only the model differs."""
        monitor = self._config.monitor
        posed, k = self._problems.val[: monitor.val_problems], monitor.val_samples
        self._engine.set_weights(merged(params))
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
        replies = complete(self._engine, prompts, sampling, tools=True)
        problems = [one.problem for one in posed]
        return replies, judging.reward_replies(self._problems.task, problems, replies)

    def _score(
        self, weights: Params, rows: tuple[Int[np.ndarray, "rows length"], ...]
    ) -> list[Float[np.ndarray, "rows length"]]:
        model, passes = self._reference, into_micro_batches(rows, self._micro_batch_rows)
        scores = grpo.score_rows(
            model.config, model.dtype, self._sampling.temperature, weights, passes
        )
        return [array.reshape(rows[0].shape) for array in jax.device_get(scores)]
