"""The compiled training step. Each device sums over its own micro-batches, the sums are added
up once, and the optimizer makes one update."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float

from nanochat_jax import hosts
from nanochat_jax.config import ModelConfig
from nanochat_jax.console import say
from nanochat_jax.data.packing import NO_TARGET, Batch
from nanochat_jax.devices import release_compiler_memory
from nanochat_jax.errors import is_out_of_memory
from nanochat_jax.model.gpt import GPT
from nanochat_jax.model.loss import total_nats
from nanochat_jax.model.params import Params, bind
from nanochat_jax.sharding import AXIS, Placement, shardings, specs
from nanochat_jax.training.setup import USABLE_SHARE, Setup, TrainState

# How many "targets" there were, and other sums over them, which are logged as means.
Tallies = dict[str, Array]
# A stage's loss: the sum over a micro-batch's targets.
Loss = Callable[[GPT, Any], tuple[Float[Array, ""], Tallies]]


def next_token_loss(model: GPT, batch: Batch) -> tuple[Float[Array, ""], Tallies]:
    inputs, targets = map(jnp.asarray, batch)
    return total_nats(model, inputs, targets), {"targets": (targets >= 0).sum()}


def make_step(
    config: ModelConfig, loss: Loss, optimizer: optax.GradientTransformationExtraArgs, setup: Setup
) -> Any:
    """step(state, batch, schedule, frozen) -> (state, metrics). It consumes the old state.

    `frozen` are weights that the loss needs and that don't train.
    """
    placement, pin = setup.placement, jax.lax.with_sharding_constraint

    @functools.partial(jax.jit, donate_argnums=0)
    def step(
        state: TrainState, batch: Any, schedule: dict[str, Any], frozen: Params
    ) -> tuple[TrainState, dict[str, Array]]:
        means, grads = mean_loss_and_grads(config, loss, setup, state.params, frozen, batch)
        # Each device updates the part of the weights that it has the gradient of.
        split = shardings(placement.state(grads))
        params = pin(state.params, split)
        updates, moments = optimizer.update(
            grads, state.optimizer, params, **schedule, each_whole=placement.each_whole
        )
        params = pin(optax.apply_updates(params, updates), split)
        new = TrainState(
            pin(params, shardings(placement.weights(params))),
            pin(moments, shardings(placement.state(moments))),
        )
        return new, means | {"grad_norm": optax.tree.norm(grads)}

    return step


def mean_loss_and_grads(
    config: ModelConfig, loss: Loss, setup: Setup, params: Params, frozen: Params, batch: Any
) -> tuple[Tallies, Params]:
    """Divides once, by the targets of the whole batch, so that each weighs the same."""
    placement, shapes = setup.placement, frozen | params

    def on_each_device(params: Params, frozen: Params, rows: Any) -> tuple[Tallies, Params]:
        def measure(params: Params, micro_batch: Any) -> tuple[Array, Tallies]:
            total, tallies = loss(_model(config, setup, frozen | params, shapes), micro_batch)
            return total, tallies | {"loss": total}

        grads, sums = _accumulate(
            functools.partial(jax.grad(measure, has_aux=True), params),
            into_micro_batches(rows, setup.micro_batch_rows),
        )
        reduced = {name: _reduce(g, shapes[name].shape, placement) for name, g in grads.items()}
        return jax.lax.psum(sums, AXIS), reduced

    sums, grads = jax.shard_map(
        on_each_device,
        mesh=placement.mesh,
        in_specs=(*specs(placement.weights((params, frozen))), P(AXIS)),
        out_specs=(P(), specs(placement.state(params))),
        check_vma=False,  # or JAX would add up the gradients by itself, for every micro-batch
    )(params, frozen, batch)
    divisor = jnp.maximum(sums["targets"], 1).astype(jnp.float32)
    means, grads = jax.tree.map(lambda value: value / divisor, (sums, grads))
    return means | {"targets": sums["targets"]}, grads


def compile_fitting(
    lower: Callable[[Setup], jax.stages.Lowered], setups: Sequence[Setup], memory: int | None
) -> tuple[Setup, jax.stages.Compiled]:
    """The first that fits by the compiler's own count, or else the last."""
    for setup in setups[:-1]:
        try:
            compiled = _compiled(lower(setup))
            fits = not memory or peak_bytes(compiled) <= USABLE_SHARE * memory
        except Exception as error:  # a TPU's compiler refuses what doesn't fit
            if not is_out_of_memory(error):
                raise
            fits = False
        if all(hosts.gather(fits)):
            return setup, compiled
        say(f"{setup.micro_batch_rows} rows at a time don't fit. Compiling a smaller step.")
    return setups[-1], _compiled(lower(setups[-1]))


def _compiled(lowered: jax.stages.Lowered) -> jax.stages.Compiled:
    release_compiler_memory()
    compiled = lowered.compile()
    release_compiler_memory()
    return compiled


def peak_bytes(compiled: jax.stages.Compiled) -> int:
    """On one device. The outputs take the place of the donated arguments."""
    sizes: Any = compiled.memory_analysis()
    kept = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return kept + sizes.temp_size_in_bytes + sizes.generated_code_size_in_bytes


def padded(batch: Any, rows: int) -> Any:
    """Fills a batch up with rows that have no target."""

    def pad(array: np.ndarray, value: int = 0) -> np.ndarray:
        spare = [(0, rows - len(array))] + [(0, 0)] * (array.ndim - 1)
        return np.pad(array, spare, constant_values=value)

    return jax.tree.map(pad, batch)._replace(targets=pad(batch.targets, NO_TARGET))


def put_rows(batch: Any, rows: int, placement: Placement) -> Any:
    """This host's own rows, as its part of a batch of `rows`."""
    batch = padded(batch, placement.rows_each(rows) * len(placement.mesh.local_devices))
    return jax.make_array_from_process_local_data(shardings(placement.rows(batch)), batch)


def into_micro_batches(batch: Any, rows: int) -> Any:
    return jax.tree.map(lambda array: array.reshape(-1, rows, *array.shape[1:]), batch)


def _accumulate(measure: Callable[[Any], Any], micro_batches: Any) -> Any:
    first = jax.tree.map(lambda array: array[0], micro_batches)
    if len(jax.tree.leaves(micro_batches)[0]) == 1:
        return measure(first)
    once = jax.jit(measure)  # so that it is traced once
    sums, _ = jax.lax.scan(
        lambda sums, batch: (jax.tree.map(jnp.add, sums, once(batch)), None),
        jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), once.eval_shape(first)),
        micro_batches,
    )
    return sums


def _model(config: ModelConfig, setup: Setup, parts: Params, shapes: Params) -> GPT:
    """The model on one device, which may hold only a part of each weight."""

    def gathered(prefix: str) -> Params:
        return {name: whole(name) for name in parts if name.startswith(prefix)}

    def whole(name: str) -> Array:
        axis = setup.placement.weight_axis(shapes[name].shape)
        dtype = setup.compute.dtype if name.endswith(".kernel") else "float32"
        return parts[name] if axis is None else _gather(parts[name], axis, dtype)

    def again(layer: int) -> Callable[..., Any]:
        # Its weights are gathered inside, so that the backward pass does that again too.
        return jax.checkpoint(
            lambda *inputs, **named: bind(
                config, weights | gathered(f"blocks.{layer}."), setup.compute
            ).blocks[layer](*inputs, **named)
        )

    weights = gathered("")  # the compiler drops what isn't used
    model = bind(config, weights, setup.compute)
    for layer in range(len(model.blocks) * setup.remat):
        model.blocks[layer] = again(layer)  # type: ignore[assignment]
    return model


def _gather(part: Array, axis: int, dtype: str) -> Array:
    """A weight travels in the type that it is used in. Its gradient is added up in float32."""

    @jax.custom_gradient
    def gather(part: Array) -> tuple[Array, Callable[[Array], Array]]:
        whole = jax.lax.all_gather(part.astype(dtype), AXIS, axis=axis, tiled=True)
        # Without the barrier a TPU's compiler moves the sum out of the loop over micro-batches,
        # and each device then holds a whole gradient.
        barrier = jax.lax.optimization_barrier
        return whole, lambda grad: barrier(_scatter(grad.astype(jnp.float32), axis))

    return gather(part)


def _scatter(grad: Array, axis: int) -> Array:
    return jax.lax.psum_scatter(grad, AXIS, scatter_dimension=axis, tiled=True)


def _reduce(grad: Array, shape: tuple[int, ...], placement: Placement) -> Array:
    if placement.weight_axis(shape) is not None:
        return grad  # the backward pass of `_gather` has added it up
    if placement.count == 1:
        return grad  # a CPU would copy it
    axis = placement.state_axis(shape)
    return jax.lax.psum(grad, AXIS) if axis is None else _scatter(grad, axis)
