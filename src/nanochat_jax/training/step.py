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

from nanochat_jax.config import ModelConfig
from nanochat_jax.data.packing import NO_TARGET, Batch
from nanochat_jax.errors import is_out_of_memory
from nanochat_jax.model.gpt import GPT
from nanochat_jax.model.loss import total_nats
from nanochat_jax.model.params import Params, bind
from nanochat_jax.runtime import hosts
from nanochat_jax.runtime.console import say
from nanochat_jax.runtime.devices import keep_step_buffers, release_compiler_memory
from nanochat_jax.runtime.eager import is_eager
from nanochat_jax.runtime.sharding import AXIS, Placement, shardings, specs
from nanochat_jax.training.setup import USABLE_SHARE, Setup, TrainState

# How many "targets" there were, and other sums over them, which are logged as means.
Tallies = dict[str, Array]
# A stage's loss: the sum over a micro-batch's targets.
Loss = Callable[[GPT, Any], tuple[Float[Array, ""], Tallies]]
# From a device's parts of the weights that train to the whole model.
Build = Callable[[Params], GPT]
# What a device does with those parts and with its rows.
Work = Callable[[Build, Params, Any], Any]

# By default XLA orders a CPU's operations so that many can run at once, which keeps more buffers
# alive. A step has the cores busy anyway, and pays a page fault for every page that it touches.
COMPILER_OPTIONS: dict[str, dict[str, Any]] = {
    "cpu": {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
}


def next_token_loss(model: GPT, batch: Batch) -> tuple[Float[Array, ""], Tallies]:
    inputs, targets = map(jnp.asarray, batch)
    return total_nats(model, inputs, targets), {"targets": (targets >= 0).sum()}


def make_step(
    config: ModelConfig, loss: Loss, optimizer: optax.GradientTransformationExtraArgs, setup: Setup
) -> Any:
    """step(state, batch, schedule, frozen) -> (state, metrics). It consumes the old state.

    `frozen` are weights that the loss needs and that don't train. A step whose loss or gradient
    isn't finite returns the state as it was. "grad_norms" are in the order of the sorted names.
    """
    placement, pin = setup.placement, jax.lax.with_sharding_constraint

    @functools.partial(jax.jit, donate_argnums=0)
    def step(
        state: TrainState, batch: Any, schedule: dict[str, Any], frozen: Params
    ) -> tuple[TrainState, dict[str, Array]]:
        means, grads = mean_loss_and_grads(config, loss, setup, state.params, frozen, batch)
        with jax.named_scope("optimizer"):
            squares = jnp.stack([jnp.sum(grad * grad) for grad in jax.tree.leaves(grads)])
            norms = {"grad_norm": jnp.sqrt(squares.sum()), "grad_norms": jnp.sqrt(squares)}
            is_finite = jnp.isfinite(means["loss"] + norms["grad_norm"])
            # Each device updates the part of the weights that it has the gradient of.
            split = shardings(placement.state(grads))
            old = TrainState(pin(state.params, split), state.optimizer)
            updates, moments = optimizer.update(
                grads, old.optimizer, old.params, **schedule, map_matrices=placement.map_matrices
            )
            new = TrainState(optax.apply_updates(old.params, updates), moments)
            params, moments = optax.tree.where(is_finite, new, old)
            new = TrainState(
                pin(pin(params, split), shardings(placement.weights(params))),
                pin(moments, shardings(placement.state(moments))),
            )
        return new, means | norms

    return step


def mean_loss_and_grads(
    config: ModelConfig, loss: Loss, setup: Setup, params: Params, frozen: Params, batch: Any
) -> tuple[Tallies, Params]:
    """Divides once, by the targets of the whole batch, so that each weighs the same."""
    placement, shapes = setup.placement, frozen | params

    def work(build: Build, params: Params, micro_batches: Any) -> tuple[Tallies, Params]:
        def measure(params: Params, micro_batch: Any) -> tuple[Array, Tallies]:
            model = build(params)
            with jax.named_scope("loss"):
                total, tallies = loss(model, micro_batch)
            return total, tallies | {"loss": total}

        gradient = functools.partial(jax.grad(measure, has_aux=True), params)
        grads, sums = _accumulate(gradient, micro_batches)
        if placement.count == 1:
            return sums, grads  # a CPU would copy them
        reduced = {name: _reduce(g, shapes[name].shape, placement) for name, g in grads.items()}
        return jax.lax.psum(sums, AXIS), reduced

    out_specs = P(), specs(placement.state(params))
    sums, grads = _on_each_device(config, setup, work, out_specs, params, frozen, batch)
    divisor = jnp.maximum(sums["targets"], 1).astype(jnp.float32)
    means, grads = jax.tree.map(lambda value: value / divisor, (sums, grads))
    return means | {"targets": sums["targets"]}, grads


def each_micro_batch(
    config: ModelConfig,
    setup: Setup,
    measure: Work,
    params: Params,
    frozen: Params,
    batch: Any,
    most: int | None = None,
) -> Any:
    """The results for all micro-batches, or for the `most` first of each device, stacked."""

    def work(build: Build, params: Params, micro_batches: Any) -> Any:
        taken = jax.tree.map(lambda array: array[:most], micro_batches)
        return jax.lax.map(functools.partial(measure, build, params), taken)

    return _on_each_device(config, setup, work, P(AXIS), params, frozen, batch)


def compile_fitting(
    lower: Callable[[Setup], jax.stages.Lowered], setups: Sequence[Setup], memory: int | None
) -> tuple[Setup, jax.stages.Compiled]:
    """The first that fits by the compiler's own count, or else the last."""
    for setup in setups[:-1]:
        try:
            compiled = compile_for(setup, lower(setup))
            fits = not memory or peak_bytes(compiled) <= USABLE_SHARE * memory
        except Exception as error:  # a TPU's compiler refuses what doesn't fit
            if not is_out_of_memory(error):
                raise
            fits = False
        if all(hosts.gather(fits)):
            return setup, compiled
        say(f"{setup.micro_batch_rows} rows at a time don't fit. Compiling a smaller step.")
    return setups[-1], compile_for(setups[-1], lower(setups[-1]))


def compile_for(setup: Setup, lowered: jax.stages.Lowered) -> jax.stages.Compiled:
    release_compiler_memory()
    compiled = lowered.compile(COMPILER_OPTIONS.get(setup.compute.platform))
    release_compiler_memory()
    keep_step_buffers()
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


def _on_each_device(
    config: ModelConfig,
    setup: Setup,
    work: Work,
    out_specs: Any,
    params: Params,
    frozen: Params,
    batch: Any,
) -> Any:
    placement, shapes = setup.placement, frozen | params

    def on_one(params: Params, frozen: Params, rows: Any) -> Any:
        def build(params: Params) -> GPT:
            return _model(config, setup, frozen | params, shapes)

        return work(build, params, into_micro_batches(rows, setup.micro_batch_rows))

    if is_eager():  # on one device. shard_map would hide the values
        return on_one(params, frozen, batch)
    return jax.shard_map(
        on_one,
        mesh=placement.mesh,
        in_specs=(*specs(placement.weights((params, frozen))), P(AXIS)),
        out_specs=out_specs,
        check_vma=False,  # or JAX would add up the gradients by itself, for every micro-batch
    )(params, frozen, batch)


def _accumulate(measure: Callable[[Any], Any], micro_batches: Any) -> Any:
    def nth(place: int) -> Any:
        return jax.tree.map(lambda array: array[place], micro_batches)

    if (count := len(jax.tree.leaves(micro_batches)[0])) == 1 or is_eager():
        return functools.reduce(optax.tree.add, (measure(nth(place)) for place in range(count)))
    once, first = jax.jit(measure), nth(0)  # so that it is traced once
    sums, _ = jax.lax.scan(
        lambda sums, batch: (optax.tree.add(sums, once(batch)), None),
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
    axis = placement.state_axis(shape)
    return jax.lax.psum(grad, AXIS) if axis is None else _scatter(grad, axis)
