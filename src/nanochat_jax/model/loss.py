"""The cross-entropy loss, computed so that only one chunk of tokens' logits is held at a time.

The logits of a whole batch would be the largest array of a training step. So the final hidden
states are cut into chunks, and the chunks go through the head one after another. A loss is called
`nats`, after its unit. A negative target, as padding has, is ignored.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import checkpoint_policies as policies
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int

from nanochat_jax.model.gpt import GPT, Ids
from nanochat_jax.runtime.eager import is_eager

# An accelerator needs long chunks to be busy with more than adding up the head's gradient.
CHUNK_TOKENS = {"cpu": 1024, "gpu": 16_384, "tpu": 4096}
KEEP_MATMULS_AND_TOTALS = policies.save_from_both_policies(
    policies.dots_saveable, policies.save_only_these_names("log_total")
)

Logits = Float[Array, "tokens vocab"]
Hidden = Float[Array, "tokens width"]
Targets = Int[Array, "tokens"]
PerToken = Float[Array, "batch seq"]


def token_nats(model: GPT, inputs: Ids, targets: Ids) -> PerToken:
    """Returns the negative log-probability of each target, and 0 where the target is negative."""
    return _by_chunk(model, inputs, targets, cross_entropy)


def total_nats(model: GPT, inputs: Ids, targets: Ids) -> Float[Array, ""]:
    """Returns the sum of `token_nats`. This is the loss of pretraining and fine-tuning.

    Since the result is one number, a chunk's gradient can be made in the forward pass, while its
    logits are still there. The backward pass then only scales it.
    """
    hidden, targets = _chunks(model, inputs, targets)

    def chunk_total(hidden: Hidden, targets: Targets) -> Float[Array, ""]:
        return cross_entropy(model.logits(hidden), targets).sum()

    if model.compute.platform == "gpu" and not is_eager():
        # A GPU soft-caps the head's output a second time sooner than it stores a float32 copy.
        chunk_total = jax.checkpoint(chunk_total, policy=KEEP_MATMULS_AND_TOTALS)
    if len(hidden) == 1:
        return chunk_total(hidden[0], targets[0])
    # A custom gradient needs the weights as arguments. `head` are whichever ones `logits` uses,
    # which may include a LoRA adapter's, or those of a user's architecture.
    total_given_head, head = jax.closure_convert(chunk_total, hidden[0], targets[0])

    @jax.custom_vjp
    def total(head: list[Array], hidden: Array, targets: Array) -> Float[Array, ""]:
        return jax.lax.map(lambda chunk: total_given_head(*chunk, *head), (hidden, targets)).sum()

    def forward(head: list[Array], hidden: Array, targets: Array) -> tuple[Float[Array, ""], Any]:
        def add_chunk(d_head: list[Array], chunk: tuple[Hidden, Targets]) -> Any:
            chunk_hidden, chunk_targets = chunk
            with_gradients = jax.value_and_grad(
                lambda head, hidden: total_given_head(hidden, chunk_targets, *head), argnums=(0, 1)
            )
            nats, (chunk_d_head, d_hidden) = with_gradients(head, chunk_hidden)
            return jax.tree.map(jnp.add, d_head, chunk_d_head), (nats, d_hidden)

        zeros = jax.tree.map(jnp.zeros_like, head)
        d_head, (nats, d_hidden) = jax.lax.scan(add_chunk, zeros, (hidden, targets))
        return nats.sum(), (d_head, d_hidden)

    def backward(grads: Any, d_total: Float[Array, ""]) -> Any:
        d_head, d_hidden = jax.tree.map(lambda grad: d_total.astype(grad.dtype) * grad, grads)
        return d_head, d_hidden, None

    total.defvjp(forward, backward)
    return total(head, hidden, targets)


def policy_logprobs(
    model: GPT, inputs: Ids, targets: Ids, temperature: float
) -> tuple[PerToken, PerToken]:
    """Returns each target's log-probability at this temperature, and the entropy at its position.

    Reinforcement learning trains on the first. The second has no gradient.
    """

    def measure(logits: Logits, targets: Targets) -> tuple[Array, Array]:
        logits = logits / temperature
        logprobs = jax.nn.log_softmax(jax.lax.stop_gradient(logits))
        return -cross_entropy(logits, targets), -(jnp.exp(logprobs) * logprobs).sum(1)

    return _by_chunk(model, inputs, targets, measure)


@jax.custom_vjp
def cross_entropy(logits: Logits, targets: Targets) -> Float[Array, "tokens"]:
    """Returns the negative log-probability of each target under the softmax of its logits."""
    nats, _ = _cross_entropy_forward(logits, targets)
    return nats


def _cross_entropy_forward(logits: Logits, targets: Targets) -> tuple[Float[Array, "tokens"], Any]:
    log_total = jax.lax.platform_dependent(
        logits, cuda=online_logsumexp, default=lambda logits: jax.nn.logsumexp(logits, axis=1)
    )
    log_total = checkpoint_name(log_total[:, None], "log_total")
    nats = log_total - jnp.take_along_axis(logits, targets[:, None], axis=1)
    return jnp.where(targets >= 0, nats[:, 0], 0), (logits, log_total, targets)


def _cross_entropy_backward(residuals: Any, d_nats: Float[Array, "tokens"]) -> tuple[Logits, None]:
    """Computes softmax minus one-hot in one pass over the logits, where autodiff takes three."""
    logits, log_total, targets = residuals
    is_target = jnp.arange(logits.shape[1])[None] == targets[:, None]
    weight = jnp.where(targets >= 0, d_nats, 0)[:, None]
    return weight * (jnp.exp(logits - log_total) - is_target), None


cross_entropy.defvjp(_cross_entropy_forward, _cross_entropy_backward)


def online_logsumexp(logits: Logits) -> Float[Array, "tokens"]:
    """Returns log Σ exp of each row by an online softmax, which reads each logit only once."""

    def merge(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        (peak_a, total_a), (peak_b, total_b) = a, b
        rescale = jnp.exp(-jnp.abs(peak_a - peak_b))
        total = jnp.where(peak_a > peak_b, total_a + rescale * total_b, rescale * total_a + total_b)
        return jnp.maximum(peak_a, peak_b), total

    lowest = jnp.finfo(logits.dtype).min  # finite, since two infinities have no difference
    each = jnp.maximum(logits, lowest), jnp.ones_like(logits)
    peak, total = jax.lax.reduce(each, (lowest, jnp.zeros((), logits.dtype)), merge, (1,))
    return peak + jnp.log(total)


def _by_chunk(
    model: GPT, inputs: Ids, targets: Ids, measure: Callable[[Logits, Targets], Any]
) -> Any:
    """Applies `measure` to each chunk's logits, and returns its results in the targets' shape."""

    def measure_chunk(chunk: tuple[Hidden, Targets]) -> Any:
        return measure(model.logits(chunk[0]), chunk[1])

    hidden, chunked_targets = _chunks(model, inputs, targets)
    if len(hidden) == 1:
        measured = measure_chunk((hidden[0], chunked_targets[0]))
    else:  # with activation checkpointing: the backward pass computes each chunk's logits again
        measured = jax.lax.map(jax.checkpoint(measure_chunk), (hidden, chunked_targets))
    return jax.tree.map(lambda x: x.ravel()[: targets.size].reshape(targets.shape), measured)


def _chunks(
    model: GPT, inputs: Ids, targets: Ids
) -> tuple[Float[Array, "chunks tokens width"], Int[Array, "chunks tokens"]]:
    """Runs the model, and cuts its final hidden states and the targets into equal chunks."""
    hidden, _ = model(inputs)
    # The gradient of a loop over chunks is traced, which would hide the head from a debugger.
    chunks = 1 if is_eager() else -(-targets.size // CHUNK_TOKENS[model.compute.platform])
    padding = -targets.size % chunks
    hidden = jnp.pad(hidden.reshape(targets.size, -1), ((0, padding), (0, 0)))
    targets = jnp.pad(targets.ravel(), (0, padding), constant_values=-1).reshape(chunks, -1)
    return hidden.reshape(*targets.shape, -1), targets
