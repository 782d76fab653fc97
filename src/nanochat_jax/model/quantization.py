"""int8 quantization of the weights, for inference: `--quantize int8`.

Each row of a matrix, which makes one output, is rounded to whole numbers from −127 to 127 and gets
one float32 scale (symmetric, per-channel quantization). It needs no calibration data.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int8

LEAST_SIDE = 32  # a thinner matrix, such as a gate, saves nothing


class Quantized(NamedTuple):
    """A kernel, transposed, or an embedding table as it is."""

    values: Int8[Array, "outputs inputs"]
    scales: Float[Array, "outputs"]

    def rows(self) -> Float[Array, "outputs inputs"]:
        return self.values * self.scales[:, None]


def quantize(params: dict[str, Array]) -> dict[str, Any]:
    """Returns the weights with every large kernel and table as `Quantized`."""
    weights: dict[str, Any] = dict(params)
    for name, weight in params.items():
        is_large = weight.ndim == 2 and min(weight.shape) >= LEAST_SIDE
        if is_large and name.endswith((".kernel", ".table")):
            weights[name] = _by_row(weight, name.endswith(".kernel"))
    return weights


def dequantized(name: str, weight: Any) -> Array:
    """Returns a weight as floats, in the model's own layout."""
    if not isinstance(weight, Quantized):
        return weight
    return weight.rows().T if name.endswith(".kernel") else weight.rows()


@jax.jit(static_argnums=1)
def _by_row(weight: Float[Array, "_ _"], transpose: bool) -> Quantized:
    rows = (weight.T if transpose else weight).astype(jnp.float32)
    scales = jnp.abs(rows).max(1) / 127
    values = jnp.round(rows / jnp.where(scales > 0, scales, 1)[:, None])
    return Quantized(values.astype(jnp.int8), scales)
