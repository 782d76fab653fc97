"""A product with FP8 operands, forward and backward, by nanochat's recipe.

Each tensor gets one scale, from its largest magnitude. Inputs and weights are e4m3, which is more
precise, and gradients e5m2, which reaches further.
"""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

Matrix = Float[Array, "rows columns"]
Scaled = tuple[Matrix, Float[Array, ""]]  # FP8 values, and what to multiply them by

SIDE_MULTIPLE = 16
SHORTEST_SIDE = 128


def suits(shape: tuple[int, ...]) -> bool:
    return all(side % SIDE_MULTIPLE == 0 and side >= SHORTEST_SIDE for side in shape)


@jax.custom_vjp
def matmul(
    x: Float[Array, "tokens inputs"], kernel: Float[Array, "inputs outputs"]
) -> Float[Array, "tokens outputs"]:
    return _forward(x, kernel)[0]


def _forward(x: Matrix, kernel: Matrix) -> tuple[Matrix, tuple[Scaled, Scaled]]:
    kept = _scaled(x, jnp.float8_e4m3fn), _scaled(kernel, jnp.float8_e4m3fn)
    return _product(*kept, (1, 0), x.dtype), kept


def _backward(kept: tuple[Scaled, Scaled], cotangent: Matrix) -> tuple[Matrix, Matrix]:
    (x, kernel), grad, dtype = kept, _scaled(cotangent, jnp.float8_e5m2), cotangent.dtype
    return _product(grad, kernel, (1, 1), dtype), _product(x, grad, (0, 0), dtype)


matmul.defvjp(_forward, _backward)


def _scaled(x: Matrix, dtype: DTypeLike) -> Scaled:
    most = float(jnp.finfo(dtype).max)
    scale = jnp.maximum(jnp.abs(x).max().astype(jnp.float32), 1e-12) / most
    # Rounding may carry a value just past the range, which would cast to NaN.
    return jnp.clip(x.astype(jnp.float32) / scale, -most, most).astype(dtype), scale


def _product(left: Scaled, right: Scaled, summed: tuple[int, int], dtype: DTypeLike) -> Matrix:
    """Sums over one axis of each. `@` would first bring the two kinds of FP8 to one type."""
    axes = (summed[:1], summed[1:]), ((), ())
    product = jax.lax.dot_general(left[0], right[0], axes, preferred_element_type=dtype)
    return (product.astype(jnp.float32) * (left[1] * right[1])).astype(dtype)
