"""Where arrays live. The devices form one ring, and each takes its own rows of a batch.

| level | weights | gradients and optimizer state |
| data  | whole   | whole                         |
| zero2 | whole   | split                         |
| full  | split   | split                         |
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

from nanochat_jax.config import Level

AXIS = "devices"


@dataclass(frozen=True)
class Placement:
    mesh: Mesh
    level: Level = "data"

    @classmethod
    def over(cls, devices: Sequence[jax.Device], level: Level = "data") -> Self:
        try:  # neighbours in the ring are then neighbours in a TPU's network
            ring = mesh_utils.create_device_mesh((len(devices),), devices)
        except (AssertionError, NotImplementedError, ValueError):  # only part of a slice
            ring = np.array(devices)
        return cls(Mesh(ring, (AXIS,)), level)

    @property
    def count(self) -> int:
        return self.mesh.size

    @property
    def device(self) -> jax.Device:
        """Any one, for what they all have in common."""
        return self.mesh.devices.flat[0]

    def weight_axis(self, shape: tuple[int, ...]) -> int | None:
        return self.state_axis(shape) if self.level == "full" else None

    def state_axis(self, shape: tuple[int, ...]) -> int | None:
        """The first side of a matrix that divides evenly. Anything else stays whole."""
        if self.level == "data" or len(shape) < 2:
            return None
        return next((axis for axis, size in enumerate(shape) if size % self.count == 0), None)

    def weights(self, like: Any) -> Any:
        """The shapes of `like`, each with its sharding."""
        return jax.tree.map(lambda x: self._placed(x, self.weight_axis(x.shape)), like)

    def state(self, like: Any) -> Any:
        return jax.tree.map(lambda x: self._placed(x, self.state_axis(x.shape)), like)

    def rows(self, like: Any) -> Any:
        return jax.tree.map(lambda x: self._placed(x, 0), like)

    def rows_each(self, rows: int) -> int:
        """Where they don't divide evenly, the last devices get some padding."""
        return -(-rows // self.count)

    def own_rows(self, rows: int) -> range:
        """Those of a batch that this host reads."""
        size = self.rows_each(rows) * len(self.mesh.local_devices)
        return range(rows)[size * jax.process_index() :][:size]

    def map_matrices(
        self, function: Callable[[jax.Array], jax.Array], stack: jax.Array
    ) -> jax.Array:
        """Deals a stack of matrices out, so that `function` gets each whole on one device."""
        if self.level == "data":
            return function(stack)
        split = self.state_axis(stack.shape[1:])
        by_side = NamedSharding(self.mesh, _spec(None if split is None else split + 1))
        padded = jnp.pad(stack, ((0, -len(stack) % self.count), (0, 0), (0, 0)))
        # With both ends named, the partitioner swaps the pieces and never gathers the stack.
        dealt = jax.shard_map(function, mesh=self.mesh, in_specs=P(AXIS), out_specs=P(AXIS))
        result = dealt(jax.lax.with_sharding_constraint(padded, by_side))
        return jax.lax.with_sharding_constraint(result, by_side)[: len(stack)]

    def _placed(self, like: Any, axis: int | None) -> jax.ShapeDtypeStruct:
        sharding = NamedSharding(self.mesh, _spec(axis))
        return jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=sharding)


def shardings(placed: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.sharding, placed)


def specs(placed: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.sharding.spec, placed)


def bytes_each(placed: Any) -> int:
    """What one device holds of these arrays."""
    leaves = jax.tree.leaves(placed)
    return sum(int(np.prod(x.sharding.shard_shape(x.shape))) * x.dtype.itemsize for x in leaves)


def local_copies(array: jax.Array) -> list[jax.Array]:
    """The whole of an array, once for each of this host's devices. Free unless it is split."""
    if not array.is_fully_replicated:
        array = jax.device_put(array, NamedSharding(array.sharding.mesh, P()))  # type: ignore[attr-defined]
    return [shard.data for shard in sorted(array.addressable_shards, key=lambda s: s.device.id)]


def _spec(axis: int | None) -> P:
    return P() if axis is None else P(*[None] * axis, AXIS)
