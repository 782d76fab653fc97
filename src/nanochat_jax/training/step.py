"""The compiled training step: accumulate over micro-batches, then update once."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from nanochat_jax.config import ModelConfig, require
from nanochat_jax.data.packing import Batch
from nanochat_jax.model.loss import token_nats
from nanochat_jax.model.params import Params, bind

# How many "targets" there were, and other sums over them, which are logged as means.
Tallies = dict[str, Array]
# A stage's loss: the sum over a micro-batch's targets.
Loss = Callable[[Params, Any], tuple[Float[Array, ""], Tallies]]

# The size of one forward pass. A CPU is fastest with small ones, whose buffers it can reuse.
CPU_TOKENS = 512
ACCELERATOR_ACTIVATIONS = 2**27  # tokens × width × depth


class TrainState(NamedTuple):
    params: Params
    optimizer: optax.OptState


def next_token_loss(config: ModelConfig, dtype: DTypeLike) -> Loss:
    def loss(params: Params, batch: Batch) -> tuple[Float[Array, ""], Tallies]:
        inputs, targets = jnp.asarray(batch.inputs), jnp.asarray(batch.targets)
        nats = token_nats(bind(config, params, dtype), inputs, targets)
        return nats.sum(), {"targets": (targets >= 0).sum()}

    return loss


def mean_loss_and_grads(
    loss: Loss, params: Params, micro_batches: Any
) -> tuple[Float[Array, ""], Params, Tallies]:
    """Sums over the leading axis and divides once, so every target weighs the same."""
    measure = jax.jit(functools.partial(jax.value_and_grad(loss, has_aux=True), params))
    first = jax.tree.map(lambda array: array[0], micro_batches)
    if len(jax.tree.leaves(micro_batches)[0]) == 1:
        sums = measure(first)
    else:
        zeros = jax.tree.map(jnp.zeros_like, measure.eval_shape(first))
        sums, _ = jax.lax.scan(
            lambda sums, batch: (jax.tree.map(jnp.add, sums, measure(batch)), None),
            zeros,
            micro_batches,
        )
    (total, tallies), grads = sums
    divisor = jnp.maximum(tallies["targets"], 1).astype(jnp.float32)
    mean, grads, means = jax.tree.map(lambda value: value / divisor, (total, grads, tallies))
    return mean, grads, means | {"targets": tallies["targets"]}


def make_step(loss: Loss, optimizer: optax.GradientTransformationExtraArgs) -> Any:
    """step(state, micro_batches, schedule, frozen) -> (state, metrics). It consumes the old state.

    `frozen` are weights that the loss needs and that don't train.
    """

    @functools.partial(jax.jit, donate_argnums=0)
    def step(
        state: TrainState, micro_batches: Any, schedule: dict[str, Any], frozen: Params
    ) -> tuple[TrainState, dict[str, Array]]:
        mean, grads, tallies = mean_loss_and_grads(
            lambda params, batch: loss(frozen | params, batch), state.params, micro_batches
        )
        updates, moments = optimizer.update(grads, state.optimizer, state.params, **schedule)
        metrics = {"loss": mean, "grad_norm": optax.tree.norm(grads), **tallies}
        return TrainState(optax.apply_updates(state.params, updates), moments), metrics

    return step


def micro_batch_rows(config: ModelConfig, rows: int, asked: int | None, device: jax.Device) -> int:
    divisors = [count for count in range(1, rows + 1) if rows % count == 0]
    if asked is None:
        tokens = ACCELERATOR_ACTIVATIONS // (config.width * config.depth)
        fitting = max(1, (CPU_TOKENS if device.platform == "cpu" else tokens) // config.context)
        return max(count for count in divisors if count <= fitting)
    require(
        asked in divisors or asked > rows,
        f"system.micro_batch_rows ({asked}) must divide the batch's {rows} rows. "
        f"Try {max(count for count in divisors if count <= asked)}.",
    )
    return min(asked, rows)


def into_micro_batches(batch: Any, rows: int) -> Any:
    return jax.tree.map(lambda array: np.reshape(array, (-1, rows, *array.shape[1:])), batch)
