"""GRPO (Shao et al. 2024) and upstream's REINFORCE, as settings of one loss."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from nanochat_jax.config import GrpoConfig, ModelConfig
from nanochat_jax.model.gpt import GPT
from nanochat_jax.model.kernels import Compute
from nanochat_jax.model.loss import policy_logprobs
from nanochat_jax.model.params import Params, bind
from nanochat_jax.runtime.compilation import reported
from nanochat_jax.training.step import Loss, Tallies

PerToken = Float[Array, "*rows seq"]


class Rollouts(NamedTuple):
    """A row is a prompt and one reply. Only the tokens that the model chose are targets."""

    inputs: Int[ArrayLike, "rows seq"]
    targets: Int[ArrayLike, "rows seq"]
    advantages: Float[ArrayLike, "rows"]
    sampled: Float[ArrayLike, "rows seq"]  # log-probabilities under the weights that sampled
    reference: Float[ArrayLike, "rows seq"]  # and under the first run's


def advantages(
    rewards: Float[np.ndarray, "prompts samples"], divide_by_spread: bool
) -> Float[np.ndarray, "prompts samples"]:
    """Exactly 0 in a group of equal rewards, where the mean's rounding would be scaled up to ±1."""
    differs = np.ptp(rewards, axis=1, keepdims=True) > 0
    centred = np.where(differs, rewards - rewards.mean(1, keepdims=True), 0)
    spread = rewards.std(1, keepdims=True)
    return centred / np.where(spread > 0, spread, 1) if divide_by_spread else centred


def divergence(logprobs: PerToken, reference: PerToken) -> PerToken:
    """Never negative, and its mean over sampled tokens estimates KL(policy ‖ reference)."""
    gap = reference - logprobs
    return jnp.expm1(gap) - gap


def grpo_loss(grpo: GrpoConfig, temperature: float) -> Loss:
    """At the first update the ratio is 1, and its gradient that of the log-probability. So with
    no clip, no KL term and one update, this is REINFORCE."""

    def loss(model: GPT, batch: Rollouts) -> tuple[Float[Array, ""], Tallies]:
        inputs, targets, advantage, sampled, reference = map(jnp.asarray, batch)
        logprobs, _ = policy_logprobs(model, inputs, targets, temperature)
        ratio = jnp.exp(logprobs - sampled)
        gain = free = advantage[:, None] * ratio
        if grpo.clip:
            held = advantage[:, None] * jnp.clip(ratio, 1 - grpo.clip, 1 + grpo.clip)
            gain = jnp.where(held < free, held, free)
        cost = grpo.kl * divergence(logprobs, reference) - gain if grpo.kl else -gain
        counts = targets >= 0
        tallies = {"targets": counts.sum(), "clipped": jnp.sum(gain < free, where=counts)}
        return jnp.sum(cost, where=counts), tallies

    return loss


@jax.jit(static_argnums=(0, 1, 2))
@reported("the scoring of replies")
def score_rows(
    model: ModelConfig,
    compute: Compute,
    temperature: float,
    params: Params,
    rows: tuple[Int[Array, "passes rows seq"], Int[Array, "passes rows seq"]],
) -> tuple[PerToken, PerToken]:
    """Log-probabilities and entropies, by the very computation of the loss and not the engine's,
    so that their rounding doesn't pass for a change of policy."""
    bound = bind(model, params, compute)
    return jax.lax.map(lambda pair: policy_logprobs(bound, pair[0], pair[1], temperature), rows)
