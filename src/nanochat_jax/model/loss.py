"""Log-probabilities of targets, holding the logits of only one chunk of tokens at a time."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from nanochat_jax.model.gpt import GPT, Ids

# An accelerator needs long chunks to be busy with more than adding up the head's gradient.
CHUNK_TOKENS = {"cpu": 1024, "gpu": 8192, "tpu": 4096}

Logits = Float[Array, "tokens vocab"]
PerToken = Float[Array, "batch seq"]


def token_nats(model: GPT, inputs: Ids, targets: Ids) -> PerToken:
    """Minus the log-probability of each target, and 0 where the target is negative."""
    return _by_chunk(model, inputs, targets, nats_of)


def policy_logprobs(
    model: GPT, inputs: Ids, targets: Ids, temperature: float
) -> tuple[PerToken, PerToken]:
    """At this temperature, each target's log-probability and the entropy that it was drawn from."""

    def measure(logits: Logits, wanted: Int[Array, "tokens"]) -> tuple[Array, Array]:
        logits = logits / temperature
        spread = jax.nn.log_softmax(jax.lax.stop_gradient(logits))
        return -nats_of(logits, wanted), -(jnp.exp(spread) * spread).sum(1)

    return _by_chunk(model, inputs, targets, measure)


def nats_of(logits: Logits, wanted: Int[Array, "tokens"]) -> Float[Array, "tokens"]:
    is_wanted = jnp.arange(logits.shape[1])[None] == wanted[:, None]
    nats = jax.nn.logsumexp(logits, axis=1) - jnp.sum(logits, axis=1, where=is_wanted)
    return jnp.where(wanted >= 0, nats, 0)


def _by_chunk(
    model: GPT, inputs: Ids, targets: Ids, measure: Callable[[Logits, Int[Array, "tokens"]], Any]
) -> Any:
    hidden, _ = model(inputs)

    @jax.checkpoint  # the backward pass makes the chunk's logits again
    def measure_chunk(chunk: tuple[Float[Array, "tokens width"], Int[Array, "tokens"]]) -> Any:
        return measure(model.logits(chunk[0]), chunk[1])

    chunks = -(-targets.size // CHUNK_TOKENS[model.compute.platform])
    spare = -targets.size % chunks
    states = jnp.pad(hidden.reshape(targets.size, -1), ((0, spare), (0, 0)))
    wanted = jnp.pad(targets.ravel(), (0, spare), constant_values=-1).reshape(chunks, -1)
    measured = jax.lax.map(measure_chunk, (states.reshape(*wanted.shape, -1), wanted))
    return jax.tree.map(lambda x: x.ravel()[: targets.size].reshape(targets.shape), measured)
