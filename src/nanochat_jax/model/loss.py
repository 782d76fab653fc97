"""Cross-entropy that holds the logits of only one chunk of tokens at a time."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from nanochat_jax.model.gpt import GPT

CHUNK_TOKENS = 1024


def token_nats(
    model: GPT, inputs: Int[Array, "batch seq"], targets: Int[Array, "batch seq"]
) -> Float[Array, "batch seq"]:
    """Minus the log-probability of each target, and 0 where the target is negative."""
    hidden, _ = model(inputs)

    @jax.checkpoint  # the backward pass makes the chunk's logits again
    def chunk_nats(
        chunk: tuple[Float[Array, "tokens width"], Int[Array, "tokens"]],
    ) -> Float[Array, "tokens"]:
        states, wanted = chunk
        logits = model.logits(states)
        is_wanted = jnp.arange(logits.shape[1])[None] == wanted[:, None]
        nats = jax.nn.logsumexp(logits, axis=1) - jnp.sum(logits, axis=1, where=is_wanted)
        return jnp.where(wanted >= 0, nats, 0)

    chunks = -(-targets.size // CHUNK_TOKENS)
    spare = -targets.size % chunks
    states = jnp.pad(hidden.reshape(targets.size, -1), ((0, spare), (0, 0)))
    wanted = jnp.pad(targets.ravel(), (0, spare), constant_values=-1).reshape(chunks, -1)
    nats = jax.lax.map(chunk_nats, (states.reshape(*wanted.shape, -1), wanted))
    return nats.ravel()[: targets.size].reshape(targets.shape)
