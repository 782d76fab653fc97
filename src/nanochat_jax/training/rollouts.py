"""Rollouts for RL: replies sampled from the current weights, with their rewards and advantages."""

import random
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from nanochat_jax.config import EngineConfig, ModelConfig, RlMonitorConfig, RolloutConfig, Sampling
from nanochat_jax.data.messages import text_of
from nanochat_jax.data.packing import NO_TARGET, Batch
from nanochat_jax.evals.chat import pass_at, reward_replies, standard_error, transcript
from nanochat_jax.inference.generation import Completion, Engines
from nanochat_jax.inference.trained import TrainedModel
from nanochat_jax.model.kernels import Compute
from nanochat_jax.model.kv_cache import empty_pages
from nanochat_jax.model.lora import merge_adapter
from nanochat_jax.model.loss import policy_logprobs
from nanochat_jax.model.params import Params, bind, parameter_counts
from nanochat_jax.runtime import hosts
from nanochat_jax.runtime.compilation import model_program, reported
from nanochat_jax.runtime.console import say
from nanochat_jax.training.parallel import into_micro_batches, pad_rows
from nanochat_jax.training.plan import DevicePlan
from nanochat_jax.training.problems import EncodedProblem, Problems

DEFAULT_MAX_TOKENS = 256
SHOWN_SAMPLES = 3

PerToken = Float[Array, "*rows seq"]
Rewards = Float[np.ndarray, "problems samples"]


class Rollouts(NamedTuple):
    """A batch for RL. A row is a prompt and one reply, and its targets are what the model chose."""

    inputs: Int[ArrayLike, "rows seq"]
    targets: Int[ArrayLike, "rows seq"]
    advantages: Float[ArrayLike, "rows"]
    old_logprobs: Float[ArrayLike, "rows seq"]  # under the weights that sampled the reply
    reference_logprobs: Float[ArrayLike, "rows seq"]  # under the weights that RL started from


class Sampler:
    """Writes and rewards replies, for the steps of RL and for its validation."""

    def __init__(
        self,
        plan: DevicePlan,
        reference: TrainedModel,
        problems: Problems,
        train: RolloutConfig,
        engine: EngineConfig,
        seed: int,
        divide_by_spread: bool,
    ) -> None:
        self._plan = plan
        self._reference = reference
        self._problems = problems
        self._train = train
        self._seed = seed
        self._divide_by_spread = divide_by_spread
        self._sampling = sampling_for(problems, train)
        self._engines = Engines(reference, engine)
        self._engines.warm_up()

    def get_batch(self, steps_done: int, weights: Params) -> tuple[Rollouts, dict[str, float]]:
        """It depends only on the seed, the step and the weights, so a resumed run gets the same."""
        group_size = self._train.samples
        problems = self._problems.at(steps_done, self._train.prompts, self._seed)
        policy = self._reference.with_weights(merge_adapter(weights))
        self._engines.set_weights(policy)
        seed = random.Random(f"{self._seed} step {steps_done}").getrandbits(32)
        replies, rewards = self._sample(problems, group_size, replace(self._sampling, seed=seed))
        advantages = group_advantages(rewards, self._divide_by_spread).astype(np.float32)

        # Every host has all the replies, and makes rows of its own share.
        own = self._plan.placement.own_rows(len(replies))
        prompts = [problems[row // group_size].prompt for row in own]
        rows = as_rows(prompts, [replies[row] for row in own], self._plan.row_length)
        old_logprobs, entropy = self._score(policy, rows)
        reference_logprobs, _ = self._score(self._reference, rows)
        own_advantages = advantages.ravel()[own.start : own.stop]
        batch = Rollouts(*rows, own_advantages, old_logprobs, reference_logprobs)

        is_target = rows.targets != NO_TARGET
        kl = np.asarray(kl_divergence(old_logprobs, reference_logprobs))  # type: ignore[arg-type]
        own_sums = [float(values[is_target].sum()) for values in (kl, entropy, is_target)]
        kl_sum, entropy_sum, targets = np.sum(hosts.gather(own_sums), axis=0)
        metrics = {
            "reward": rewards.mean(),
            "pass_at_1": pass_at(1, rewards).mean(),
            "pass_at_k": pass_at(group_size, rewards).mean(),
            "kl": kl_sum / targets,
            "entropy": entropy_sum / targets,
            "length": np.mean([len(reply.outputs) for reply in replies]),
            "unfinished": np.mean([reply.finish_reason == "length" for reply in replies]),
            "mixed_groups": advantages.any(1).mean(),  # the share of groups that teach anything
        }
        return batch, {name: float(value) for name, value in metrics.items()}

    def validate(self, monitor: RlMonitorConfig, step: int, weights: Params) -> dict[str, Any]:
        """It always takes the same problems and random numbers, so that only the model differs."""
        problems = self._problems.val[: monitor.val_problems]
        k = monitor.val_samples
        self._engines.set_weights(self._reference.with_weights(merge_adapter(weights)))
        replies, rewards = self._sample(problems, k, replace(self._sampling, seed=0))
        _, greedy_rewards = self._sample(problems, 1, replace(self._sampling, temperature=0))
        passes = pass_at(1, rewards)
        record: dict[str, Any] = {
            "val_reward": float(rewards.mean()),
            "val_pass_at_1": float(passes.mean()),
            "val_pass_at_1_error": standard_error(passes),
            "val_pass_at_k": float(pass_at(k, rewards).mean()),
            "val_greedy": float(pass_at(1, greedy_rewards).mean()),
            "val_k": k,
            "val_problems": len(problems),
            "samples": [],
        }
        say(
            f"Step {step:,}, validation on {len(problems):,} problems: reward "
            f"{record['val_reward']:.3f}, pass@1 {record['val_pass_at_1']:.1%}, pass@{k} "
            f"{record['val_pass_at_k']:.1%}, greedy {record['val_greedy']:.1%}"
        )
        if monitor.samples:
            for index, problem in enumerate(problems[:SHOWN_SAMPLES]):
                prompt = text_of(problem.problem.prompt[-1])
                reply, reward = transcript(replies[index * k]), float(rewards[index, 0])
                record["samples"].append({"prompt": prompt, "reply": reply, "reward": reward})
                say(f"  {prompt!r} → {reply!r}, reward {reward:g}")
        return record

    def _sample(
        self, problems: list[EncodedProblem], samples: int, sampling: Sampling
    ) -> tuple[list[Completion], Rewards]:
        prompts = [problem.prompt for problem in problems for _ in range(samples)]
        replies = self._engines.complete(prompts, sampling, self._problems.task.tools)
        task_problems = [encoded.problem for encoded in problems]
        return replies, reward_replies(self._problems.task, task_problems, replies)

    def _score(
        self, model: TrainedModel, rows: Batch
    ) -> tuple[Float[np.ndarray, "rows seq"], Float[np.ndarray, "rows seq"]]:
        """Log-probabilities and entropies. Each device scores the rows that it will train on."""
        plan, replicas = self._plan, model.replicas
        per_device = plan.placement.rows_per_device(plan.rows)
        shares = into_micro_batches(pad_rows(rows, per_device * len(replicas)), per_device)
        temperature = self._sampling.temperature
        pending = []
        for replica, inputs, targets in zip(replicas, shares.inputs, shares.targets, strict=True):
            micro_batches = into_micro_batches((inputs, targets), plan.micro_batch_rows)
            pending.append(
                score_rows(model.config, model.compute, temperature, replica.params, micro_batches)
            )
        logprobs, entropies = zip(*jax.device_get(pending), strict=True)

        def join(parts: tuple[Any, ...]) -> Float[np.ndarray, "rows seq"]:
            return np.concatenate(parts).reshape(-1, plan.row_length)[: len(rows.inputs)]

        return join(logprobs), join(entropies)


def group_advantages(rewards: Rewards, divide_by_spread: bool) -> Rewards:
    """Each reward minus its group's mean, and if asked, over the group's standard deviation."""
    # A group of equal rewards must get exactly 0, or the mean's rounding would be scaled up to ±1.
    differs = np.ptp(rewards, axis=1, keepdims=True) > 0
    centred = np.where(differs, rewards - rewards.mean(1, keepdims=True), 0)
    if not divide_by_spread:
        return centred
    spread = rewards.std(1, keepdims=True)
    return centred / np.where(spread > 0, spread, 1)


def kl_divergence(logprobs: PerToken, reference_logprobs: PerToken) -> PerToken:
    """The k3 estimator: never negative, and its mean over samples is KL(policy ‖ reference)."""
    log_ratio = reference_logprobs - logprobs
    return jnp.expm1(log_ratio) - log_ratio


def as_rows(prompts: list[list[int]], replies: list[Completion], length: int) -> Batch:
    """The targets are the tokens that the model chose, and not the prompt or a tool's output."""
    inputs = np.zeros((len(replies), length), np.int32)
    targets = np.full_like(inputs, NO_TARGET)
    for row, (prompt, reply) in enumerate(zip(prompts, replies, strict=True)):
        ids = prompt + [output.token for output in reply.outputs]
        inputs[row, : len(ids) - 1] = ids[:-1]
        chosen = [NO_TARGET if output.forced else output.token for output in reply.outputs]
        targets[row, len(prompt) - 1 : len(ids) - 1] = chosen
    return Batch(inputs, targets)


@model_program(static_argnums=(0, 1, 2))
@reported("the scoring of replies")
def score_rows(
    config: ModelConfig,
    compute: Compute,
    temperature: float,
    params: Params,
    rows: tuple[Int[Array, "micro_batches rows seq"], Int[Array, "micro_batches rows seq"]],
) -> tuple[PerToken, PerToken]:
    """The log-probability and the entropy at each target, for (inputs, targets).

    This repeats the computation of the loss. The engine's own log-probabilities round differently,
    which would pass for a change of policy.
    """
    model = bind(config, params, compute)
    return jax.lax.map(lambda pair: policy_logprobs(model, pair[0], pair[1], temperature), rows)


def sampling_for(problems: Problems, train: RolloutConfig) -> Sampling:
    max_tokens = train.max_tokens or problems.task.longest_reply or DEFAULT_MAX_TOKENS
    return Sampling(train.temperature, train.top_k, max_tokens=max_tokens)


def row_length(problems: Problems, train: RolloutConfig) -> int:
    """One length that holds any prompt with any reply, so that the step is compiled once."""
    longest_prompt = max(len(problem.prompt) for problem in problems.train)
    return longest_prompt + sampling_for(problems, train).max_tokens - 1


def engine_config(model: ModelConfig, row_length: int, engine: EngineConfig) -> EngineConfig:
    """Sizes the KV cache for rows of this length and no more, since training needs the memory."""
    if engine.pages:
        return engine

    def pages_for(tokens: int) -> int:
        return -(-tokens // engine.page_size) + 2

    longest = pages_for(model.context)
    return replace(engine, pages=max(longest, engine.rows * min(pages_for(row_length), longest)))


def sampler_bytes(model: ModelConfig, engine: EngineConfig, dtype: str) -> int:
    """What the sampler holds on each device: the reference, the engine's weights, the KV cache."""
    weights = parameter_counts(model).total() * (4 + jnp.dtype(dtype).itemsize)
    pages = jax.eval_shape(lambda: empty_pages(model, engine.pages or 0, engine.page_size, dtype))
    return weights + sum(pool.size * pool.dtype.itemsize for pool in jax.tree.leaves(pages))
