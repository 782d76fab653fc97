"""Log-probabilities of targets, holding the logits of only one chunk of tokens at a time."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from nanochat_jax.model.gpt import GPT, Ids
from nanochat_jax.runtime.eager import is_eager

# An accelerator needs long chunks to be busy with more than adding up the head's gradient.
CHUNK_TOKENS = {"cpu": 1024, "gpu": 8192, "tpu": 4096}

Logits = Float[Array, "tokens vocab"]
Hidden = Float[Array, "tokens width"]
Wanted = Int[Array, "tokens"]
PerToken = Float[Array, "batch seq"]


def token_nats(model: GPT, inputs: Ids, targets: Ids) -> PerToken:
    """Minus the log-probability of each target, and 0 where the target is negative."""
    return _by_chunk(model, inputs, targets, nats_of)


def total_nats(model: GPT, inputs: Ids, targets: Ids) -> Float[Array, ""]:
    """The sum of `token_nats`. A chunk's gradient is made while its logits are still there."""
    hidden, wanted = _chunks(model, inputs, targets)

    def chunk_total(hidden: Hidden, wanted: Wanted) -> Float[Array, ""]:
        return nats_of(model.logits(hidden), wanted).sum()

    if len(hidden) == 1:
        return chunk_total(hidden[0], wanted[0])
    # `head` are whichever weights `logits` uses, with an adapter or in a model of one's own.
    explicit, head = jax.closure_convert(chunk_total, hidden[0], wanted[0])

    @jax.custom_vjp
    def total(head: list[Array], hidden: Array, wanted: Array) -> Float[Array, ""]:
        return jax.lax.map(lambda chunk: explicit(*chunk, *head), (hidden, wanted)).sum()

    def forward(head: list[Array], hidden: Array, wanted: Array) -> tuple[Float[Array, ""], Any]:
        def visit(d_head: list[Array], chunk: tuple[Hidden, Wanted]) -> Any:
            measure = jax.value_and_grad(lambda head, x: explicit(x, chunk[1], *head), (0, 1))
            nats, (more, d_hidden) = measure(head, chunk[0])
            return jax.tree.map(jnp.add, d_head, more), (nats, d_hidden)

        zeros = jax.tree.map(jnp.zeros_like, head)
        d_head, (nats, d_hidden) = jax.lax.scan(visit, zeros, (hidden, wanted))
        return nats.sum(), (d_head, d_hidden)

    def backward(grads: Any, d_total: Float[Array, ""]) -> Any:
        return *jax.tree.map(lambda grad: d_total.astype(grad.dtype) * grad, grads), None

    total.defvjp(forward, backward)
    return total(head, hidden, wanted)


def policy_logprobs(
    model: GPT, inputs: Ids, targets: Ids, temperature: float
) -> tuple[PerToken, PerToken]:
    """At this temperature, each target's log-probability and the entropy that it was drawn from."""

    def measure(logits: Logits, wanted: Wanted) -> tuple[Array, Array]:
        logits = logits / temperature
        spread = jax.nn.log_softmax(jax.lax.stop_gradient(logits))
        return -nats_of(logits, wanted), -(jnp.exp(spread) * spread).sum(1)

    return _by_chunk(model, inputs, targets, measure)


@jax.custom_vjp
def nats_of(logits: Logits, wanted: Wanted) -> Float[Array, "tokens"]:
    return _nats_forward(logits, wanted)[0]


def _nats_forward(logits: Logits, wanted: Wanted) -> tuple[Float[Array, "tokens"], Any]:
    log_total = jax.nn.logsumexp(logits, axis=1, keepdims=True)
    nats = log_total - jnp.take_along_axis(logits, wanted[:, None], axis=1)
    return jnp.where(wanted >= 0, nats[:, 0], 0), (logits, log_total, wanted)


def _nats_backward(kept: Any, d_nats: Float[Array, "tokens"]) -> tuple[Logits, None]:
    """One pass over the logits, where autodiff takes three."""
    logits, log_total, wanted = kept
    is_wanted = jnp.arange(logits.shape[1])[None] == wanted[:, None]
    weight = jnp.where(wanted >= 0, d_nats, 0)[:, None]
    return weight * (jnp.exp(logits - log_total) - is_wanted), None


nats_of.defvjp(_nats_forward, _nats_backward)


def _by_chunk(
    model: GPT, inputs: Ids, targets: Ids, measure: Callable[[Logits, Wanted], Any]
) -> Any:
    def measure_chunk(chunk: tuple[Hidden, Wanted]) -> Any:
        return measure(model.logits(chunk[0]), chunk[1])

    hidden, wanted = _chunks(model, inputs, targets)
    if len(hidden) == 1:
        measured = measure_chunk((hidden[0], wanted[0]))
    else:  # the backward pass makes each chunk's logits again
        measured = jax.lax.map(jax.checkpoint(measure_chunk), (hidden, wanted))
    return jax.tree.map(lambda x: x.ravel()[: targets.size].reshape(targets.shape), measured)


def _chunks(
    model: GPT, inputs: Ids, targets: Ids
) -> tuple[Float[Array, "chunks tokens width"], Int[Array, "chunks tokens"]]:
    hidden, _ = model(inputs)
    # The gradient of a loop over chunks is traced, which would hide the head from a debugger.
    chunks = 1 if is_eager() else -(-targets.size // CHUNK_TOKENS[model.compute.platform])
    spare = -targets.size % chunks
    hidden = jnp.pad(hidden.reshape(targets.size, -1), ((0, spare), (0, 0)))
    wanted = jnp.pad(targets.ravel(), (0, spare), constant_values=-1).reshape(chunks, -1)
    return hidden.reshape(*wanted.shape, -1), wanted
