"""A model's weights, in the dtype and the layout that a step of the engine reads fastest."""

from dataclasses import replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from nanochat_jax.config import ModelConfig, round_up
from nanochat_jax.model.gpt import GPT, Table
from nanochat_jax.model.kernels import Compute
from nanochat_jax.model.layers import Linear, Prepared
from nanochat_jax.model.params import Params, bind, param_shapes, stored_names
from nanochat_jax.model.quantization import Quantized
from nanochat_jax.runtime.devices import release_freed_memory

Matrix = Float[Array, "outputs inputs"] | Quantized

ALIGNMENT = 64  # bytes, at which JAX takes an array over without a copy
RELEASED_EVERY = 2**26  # bytes
# Layers that take the same input, and so can share one product.
SIBLINGS = ("query", "key", "value"), ("gate", "up")


class Weights(NamedTuple):
    plain: Params
    # Kernels as [outputs, inputs], so that one token's product is a pass along each row. Siblings
    # are stacked into one matrix, whose key is all their names.
    matrices: dict[tuple[str, ...], Matrix]

    @classmethod
    def of(cls, params: dict[str, Any], compute: Compute) -> Self:
        plain: Params = {}
        matrices: dict[tuple[str, ...], Matrix] = {}
        for name, value in params.items():
            if name.endswith((".kernel", ".table")) and not isinstance(value, Quantized):
                value = value.astype(compute.dtype)
            if name.endswith(".kernel") and isinstance(value, Quantized):
                matrices[name,] = value
            elif name.endswith(".kernel") and value.ndim == 2 and compute.platform != "tpu":
                matrices[name,] = value.T
            else:
                plain[name] = value
        for names in _siblings(matrices):
            parts = [matrices.pop((name,)) for name in names]
            matrices[names] = jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *parts)
        return cls(plain, matrices)

    def bound(self, config: ModelConfig, compute: Compute) -> GPT:
        """Returns the model. Call it in a compiled step, where only what is read gets computed."""
        params: dict[str, Any] = dict(self.plain)
        prepared = {
            name: Prepared(table, (0, param_shapes(config)[name].shape[0]))
            for name, table in params.items()
            if name.endswith(".table")
        }
        for names, matrix in self.matrices.items():
            end = 0
            for name in names:
                start, end = end, end + param_shapes(config)[name].shape[1]
                prepared[name] = Prepared(matrix, (start, end))
                # For an experiment's layer that reads its kernel itself.
                rows = matrix.rows() if isinstance(matrix, Quantized) else matrix
                params[name] = rows[start:end].T
        model = bind(config, params, compute)
        for path, layer in list(nnx.iter_graph(model)):
            if isinstance(layer, Linear | Table):
                kind = "kernel" if isinstance(layer, Linear) else "table"
                name = stored_names(config).get(".".join(map(str, (*path, kind))), "")
                if name.endswith(kind) and name in prepared:
                    weight = getattr(layer, kind).get_value()
                    layer.prepared = nnx.data(replace(prepared[name], weight=weight))
        return model


def in_huge_pages(weights: Weights, device: jax.Device) -> Weights:
    """Moves a CPU's weights into one block of NumPy's, for which Linux gives pages of 2 MB.

    A token reads every weight once, and with pages of 4 kB a tenth of its time goes to the TLB.
    """
    arrays, structure = jax.tree.flatten(weights)
    del weights  # so that each array is freed once it has moved
    sizes = [round_up(array.nbytes, ALIGNMENT) for array in arrays]
    block = np.empty(sum(sizes) + ALIGNMENT, np.uint8)
    start = -block.ctypes.data % ALIGNMENT
    for index, size in enumerate(sizes):
        view = np.ndarray(arrays[index].shape, arrays[index].dtype, block, start)
        view[...] = arrays[index]
        arrays[index], start = jax.device_put(view, device, may_alias=True), start + size
        if start // RELEASED_EVERY > (start - size) // RELEASED_EVERY:
            release_freed_memory()
    return jax.tree.unflatten(structure, arrays)


def _siblings(matrices: dict[tuple[str, ...], Matrix]) -> list[tuple[str, ...]]:
    """Finds the kernels that can be stacked. A user's architecture may have none."""
    groups = []
    for layer in sorted({name.rpartition(".")[0].rpartition(".")[0] for (name,) in matrices}):
        for members in SIBLINGS:
            names = tuple(f"{layer}.{member}.kernel" for member in members)
            if all((name,) in matrices for name in names):
                firsts = [jax.tree.leaves(matrices[name,])[0] for name in names]
                if len({(array.shape[1], array.dtype) for array in firsts}) == 1:
                    groups.append(names)
    return groups
