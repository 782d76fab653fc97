"""Sharding: which device holds which part of each array.

The devices form a mesh with one axis, and each takes its own rows of a batch. The level says what
else is split among them:

| level | also known as    | weights    | gradients and optimizer state |
| data  | data parallelism | replicated | replicated                    |
| zero2 | ZeRO-2           | replicated | sharded                       |
| full  | FSDP, ZeRO-3     | sharded    | sharded                       |

`training/parallel.py` has the communication that a training step needs at each level.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float

from nanochat_jax.config import ShardingLevel

AXIS = "devices"

Matrices = Float[Array, "stack inputs outputs"]


@dataclass(frozen=True)
class Placement:
    """A mesh of devices and a sharding level.

    A layout is a tree of shapes, each with its sharding. The three `_layout` methods take a tree
    of arrays or shapes, and say how weights, gradients and optimizer state, or a batch are sharded.
    """

    mesh: Mesh
    level: ShardingLevel = "data"

    @classmethod
    def over(cls, devices: Sequence[jax.Device], level: ShardingLevel = "data") -> Self:
        try:  # neighbours in the mesh are then neighbours in a TPU's network
            ordered = mesh_utils.create_device_mesh((len(devices),), devices)
        except (AssertionError, NotImplementedError, ValueError):  # only part of a TPU slice
            ordered = np.array(devices)
        return cls(Mesh(ordered, (AXIS,)), level)

    @property
    def count(self) -> int:
        return self.mesh.size

    @property
    def device(self) -> jax.Device:
        """Any one of the devices, to ask what they all have in common."""
        return self.mesh.devices.flat[0]

    def state_axis(self, shape: tuple[int, ...]) -> int | None:
        """The axis along which a gradient or an optimizer state is sharded, if it is.

        That is the first axis of a matrix that divides evenly. Anything else is replicated.
        """
        if self.level == "data" or len(shape) < 2:
            return None
        for axis, size in enumerate(shape):
            if size % self.count == 0:
                return axis
        return None

    def weight_axis(self, shape: tuple[int, ...]) -> int | None:
        """The axis along which a weight is sharded. Only FSDP shards weights."""
        return self.state_axis(shape) if self.level == "full" else None

    def weight_layout(self, arrays: Any) -> Any:
        return jax.tree.map(lambda x: self._sharded(x, self.weight_axis(x.shape)), arrays)

    def state_layout(self, arrays: Any) -> Any:
        return jax.tree.map(lambda x: self._sharded(x, self.state_axis(x.shape)), arrays)

    def batch_layout(self, arrays: Any) -> Any:
        return jax.tree.map(lambda x: self._sharded(x, 0), arrays)

    def rows_per_device(self, rows: int) -> int:
        """Rounds up: where a batch doesn't divide evenly, the last devices get some padding."""
        return -(-rows // self.count)

    def own_rows(self, rows: int) -> range:
        """The rows of a batch that this host reads."""
        per_host = self.rows_per_device(rows) * len(self.mesh.local_devices)
        first = per_host * jax.process_index()
        return range(rows)[first : first + per_host]

    def map_matrices(self, function: Callable[[Matrices], Matrices], stack: Matrices) -> Matrices:
        """Applies a function that needs whole matrices, such as Muon's, to sharded ones.

        Each device gets a few of the matrices whole, in place of a shard of each.
        """
        if self.level == "data":
            return function(stack)
        axis = self.state_axis(stack.shape[1:])
        as_stored = NamedSharding(self.mesh, _spec(None if axis is None else axis + 1))
        padded = jnp.pad(stack, ((0, -len(stack) % self.count), (0, 0), (0, 0)))
        # With the sharding given on both sides, XLA uses an all-to-all and never gathers the stack.
        by_matrix = jax.shard_map(function, mesh=self.mesh, in_specs=P(AXIS), out_specs=P(AXIS))
        result = by_matrix(jax.lax.with_sharding_constraint(padded, as_stored))
        return jax.lax.with_sharding_constraint(result, as_stored)[: len(stack)]

    def _sharded(self, array: Any, axis: int | None) -> jax.ShapeDtypeStruct:
        sharding = NamedSharding(self.mesh, _spec(axis))
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)


def shardings(arrays: Any) -> Any:
    return jax.tree.map(lambda array: array.sharding, arrays)


def specs(arrays: Any) -> Any:
    return jax.tree.map(lambda array: array.sharding.spec, arrays)


def bytes_per_device(arrays: Any) -> int:
    """How much of these sharded arrays one device holds."""
    total = 0
    for array in jax.tree.leaves(arrays):
        total += int(np.prod(array.sharding.shard_shape(array.shape))) * array.dtype.itemsize
    return total


def local_copies(array: jax.Array) -> list[jax.Array]:
    """The whole array on each of this host's devices. It costs nothing unless it is sharded."""
    if not array.is_fully_replicated:
        replicated = NamedSharding(array.sharding.mesh, P())  # type: ignore[attr-defined]
        array = jax.device_put(array, replicated)
    shards = sorted(array.addressable_shards, key=lambda shard: shard.device.id)
    return [shard.data for shard in shards]


def _spec(axis: int | None) -> P:
    """The partition spec that shards `axis` and no other."""
    if axis is None:
        return P()
    earlier_axes = [None] * axis
    return P(*earlier_axes, AXIS)
