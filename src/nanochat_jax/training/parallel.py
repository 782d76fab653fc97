"""Data parallelism, ZeRO-2 and FSDP (ZeRO-3): what the devices send each other during a step.

Each device takes its own rows of a batch. Inside `on_each_device`, code sees only those rows and
that device's shard of each weight, so the model itself knows nothing of sharding.

- With `data` sharding, an all-reduce gives every device the whole gradient.
- With `zero2`, a reduce-scatter gives each device one shard of the gradient. It updates that shard
  of the weights, and the shards are then gathered. While it accumulates over its micro-batches, a
  device still holds a whole gradient.
- With `full`, which is FSDP, the weights stay sharded too. Each is all-gathered just before it is
  used, and its gradient is reduce-scattered in the backward pass. That is `_build_model` and
  `_all_gather`. A device with room for a whole gradient reduces only once a step, as with `zero2`.

`runtime/sharding.py` decides along which axis each array is split.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float

from nanochat_jax.data.packing import NO_TARGET
from nanochat_jax.model.gpt import GPT
from nanochat_jax.model.params import Params, bind, buffers_of
from nanochat_jax.model.training_pass import checkpointed, noting_assignments
from nanochat_jax.runtime.eager import is_eager
from nanochat_jax.runtime.sharding import AXIS, Placement, shardings, specs
from nanochat_jax.training.plan import DevicePlan

# Makes the whole model from one device's shards of the weights that train, or from their `handles`.
BuildModel = Callable[[Params], GPT]
# What one device computes from those shards and from its rows.
DeviceFunction = Callable[[BuildModel, Params, Any], Any]


def shard_batch(plan: DevicePlan, own_rows: Any) -> Any:
    """Puts this host's rows on its devices, as its part of the whole batch."""
    placement = plan.placement
    rows_per_host = placement.rows_per_device(plan.rows) * len(placement.mesh.local_devices)
    batch = pad_rows(own_rows, rows_per_host)
    return jax.make_array_from_process_local_data(shardings(placement.batch_layout(batch)), batch)


def pad_rows(batch: Any, rows: int) -> Any:
    """Fills a batch up with rows that have no target, and so add nothing to the loss."""

    def pad(array: np.ndarray, value: int = 0) -> np.ndarray:
        padding = [(0, rows - len(array))] + [(0, 0)] * (array.ndim - 1)
        return np.pad(array, padding, constant_values=value)

    return jax.tree.map(pad, batch)._replace(targets=pad(batch.targets, NO_TARGET))


def into_micro_batches(batch: Any, rows: int) -> Any:
    """Reshapes each array from [all rows, ...] to [micro-batches, rows, ...]."""
    return jax.tree.map(lambda array: array.reshape(-1, rows, *array.shape[1:]), batch)


def on_each_device(
    plan: DevicePlan,
    function: DeviceFunction,
    out_specs: Any,
    params: Params,
    frozen: Params,
    batch: Any,
) -> Any:
    """Calls `function(build_model, params, micro_batches)` once on every device, by `shard_map`."""
    full_shapes = {name: weight.shape for name, weight in (frozen | params).items()}

    def on_one(params: Params, frozen: Params, rows: Any) -> Any:
        shards = _with_matrices_rounded(plan, frozen | params)

        def build_model(handles: Params) -> GPT:
            return _build_model(plan, shards, frozen | params | handles, full_shapes)

        return function(build_model, params, into_micro_batches(rows, plan.micro_batch_rows))

    if is_eager():  # there is one device, and shard_map would hide the values from a debugger
        return on_one(params, frozen, batch)
    return jax.shard_map(
        on_one,
        mesh=plan.placement.mesh,
        in_specs=(*specs(plan.placement.weight_layout((params, frozen))), P(AXIS)),
        out_specs=out_specs,
        check_vma=False,  # or JAX would all-reduce the gradients by itself, in every micro-batch
    )(params, frozen, batch)


def map_micro_batches(
    plan: DevicePlan,
    function: DeviceFunction,
    params: Params,
    frozen: Params,
    batch: Any,
    most: int | None = None,
) -> Any:
    """Stacks the results of `function` on every micro-batch, or on each device's first `most`."""

    def on_device(build_model: BuildModel, params: Params, micro_batches: Any) -> Any:
        taken = jax.tree.map(lambda array: array[:most], micro_batches)
        return jax.lax.map(functools.partial(function, build_model, params), taken)

    return on_each_device(plan, on_device, P(AXIS), params, frozen, batch)


def gradient_handles(plan: DevicePlan, shards: Params) -> Params:
    """What a micro-batch's loss is differentiated by. Its gradient takes the same shapes.

    That is the shards themselves, unless FSDP reduces only once. Then zeros, which are never read,
    stand for each sharded weight and receive its whole gradient.
    """
    if not plan.fsdp_reduces_once:
        return shards
    whole = plan.state_shapes.params
    return {
        name: shard if shard.shape == whole[name].shape else jnp.zeros_like(whole[name])
        for name, shard in shards.items()
    }


def reduce_gradient(
    grad: Float[Array, "..."], full_shape: tuple[int, ...], placement: Placement
) -> Float[Array, "..."]:
    """Sums one weight's gradient over the devices, and returns this device's shard of the sum."""
    if grad.shape != full_shape:
        return grad  # FSDP: the backward pass of `_all_gather` has already done it
    axis = placement.state_axis(full_shape)
    if axis is None:
        return jax.lax.psum(grad, AXIS)  # data parallelism: an all-reduce
    return _reduce_scatter(grad, axis)


def _with_matrices_rounded(plan: DevicePlan, shards: Params) -> Params:
    """Casts the blocks' matrices to the dtype of the computation, which a GPU does by a copy.

    Done here, that happens once in a step, and not in every micro-batch.
    """
    if plan.compute.platform != "gpu":
        return shards
    matrices = [name for name in shards if name.startswith("blocks.") and name.endswith(".kernel")]
    return shards | {name: shards[name].astype(plan.compute.dtype) for name in matrices}


@jax.custom_jvp
def _widened(rounded: Float[Array, "..."], handle: Float[Array, "..."]) -> Float[Array, "..."]:
    """Returns `rounded` in the dtype of `handle`, which gets its gradient. XLA copies nothing."""
    return rounded.astype(handle.dtype)


_widened.defjvp(lambda primals, tangents: (_widened(*primals), tangents[1]))


def _build_model(
    plan: DevicePlan, shards: Params, handles: Params, full_shapes: dict[str, tuple[int, ...]]
) -> GPT:
    """The whole model on one device, with FSDP and activation checkpointing as planned."""

    def gather(name: str) -> Array:
        axis = plan.placement.weight_axis(full_shapes[name])
        if axis is None:
            is_rounded = shards[name].dtype != handles[name].dtype
            return _widened(shards[name], handles[name]) if is_rounded else handles[name]
        dtype = plan.compute.dtype if name.endswith(".kernel") else "float32"
        return _all_gather(shards[name], handles[name], axis, dtype)

    weights = {name: gather(name) for name in shards}  # the compiler drops gathers that go unused

    def checkpointed_block(layer: int) -> Callable[..., Any]:
        """Activation checkpointing (remat): the backward pass computes the block again."""

        def block(*arguments: Any, **keywords: Any) -> Any:
            # Gathering in here lets the block's whole weights be freed after the forward pass.
            gathered = {n: gather(n) for n in shards if n.startswith(f"blocks.{layer}.")}
            if plan.compute.platform == "gpu":
                gathered, arguments = _with_gradients_together((gathered, arguments))
            model = bind(plan.model, weights | gathered, plan.compute)
            with noting_assignments(lambda: buffers_of(model)):
                return model.blocks[layer](*arguments, **keywords)

        return checkpointed(block)

    model = bind(plan.model, weights, plan.compute)
    if plan.remat:
        for layer, block in enumerate(model.blocks):
            block.call_instead = checkpointed_block(layer)  # type: ignore[attr-defined]
            object.__setattr__(block, "__class__", _redirected(type(block)))
    return model


@functools.cache
def _redirected(base: Any) -> type:
    """A block keeps its attributes, which an experiment may read, and only its call changes."""

    def call(self: Any, *arguments: Any, **keywords: Any) -> Any:
        return self.call_instead(*arguments, **keywords)

    return type(base)(base.__name__, (base,), {"__call__": call})


@jax.custom_gradient
def _with_gradients_together(values: Any) -> Any:
    """Returns `values`. The backward pass goes on from them only once it has all their gradients.

    A GPU's scheduler would put off the weights' gradients to have work beside its collectives, and
    so keep the activations that remat is meant to free.
    """

    def backward(grads: Any) -> Any:
        floats = jax.tree.map(lambda g: None if g.dtype == jax.dtypes.float0 else g, grads)
        return (jax.lax.optimization_barrier(floats),)

    return values, backward


def _all_gather(
    shard: Float[Array, "..."], handle: Float[Array, "..."], axis: int, dtype: str
) -> Float[Array, "..."]:
    """FSDP's gather of one weight, which travels as `dtype`. `handle` gets the float32 gradient."""

    @jax.custom_gradient
    def gather(shard: Array, handle: Array) -> tuple[Array, Callable[[Array], Any]]:
        def backward(grad: Array) -> tuple[None, Array]:
            grad = grad.astype(jnp.float32)
            if handle_shape == grad.shape:
                return None, grad
            # Without the barrier, a TPU's compiler moves this sum out of the loop over
            # micro-batches, and each device then holds a whole gradient.
            return None, jax.lax.optimization_barrier(_reduce_scatter(grad, axis))

        handle_shape = handle.shape
        return jax.lax.all_gather(shard.astype(dtype), AXIS, axis=axis, tiled=True), backward

    return gather(shard, handle)


def _reduce_scatter(grad: Float[Array, "..."], axis: int) -> Float[Array, "..."]:
    return jax.lax.psum_scatter(grad, AXIS, scatter_dimension=axis, tiled=True)
