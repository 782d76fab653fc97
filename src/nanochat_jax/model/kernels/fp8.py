"""A matmul with FP8 operands, forward and backward, by nanochat's recipe.

Each tensor gets one scale, from its largest magnitude. Inputs and weights are e4m3, which is more
precise, and gradients e5m2, which reaches further.
"""

import jax
import jax.numpy as jnp
from jax.lax import Precision
from jax.typing import DTypeLike
from jaxtyping import Array, Float

Matrix = Float[Array, "rows columns"]
Quantised = tuple[Matrix, Float[Array, ""]]  # FP8 values, and what to multiply them by

SIDE_MULTIPLE = 16
SHORTEST_SIDE = 128
# How cuBLASLt accumulates. The fast way drops the low bits of a long sum, as a gradient's is.
FAST, PRECISE = Precision.DEFAULT, Precision.HIGHEST


def suits(shape: tuple[int, ...]) -> bool:
    """Returns whether a weight matrix of this shape is multiplied in FP8."""
    return all(side % SIDE_MULTIPLE == 0 and side >= SHORTEST_SIDE for side in shape)


@jax.custom_vjp
def matmul(
    x: Float[Array, "tokens inputs"], kernel: Float[Array, "inputs outputs"]
) -> Float[Array, "tokens outputs"]:
    """Returns `x @ kernel` in the dtype of `x`, from operands that are quantised to FP8."""
    return _forward(x, kernel)[0]


def _forward(x: Matrix, kernel: Matrix) -> tuple[Matrix, tuple[Quantised, Quantised]]:
    x_fp8 = _quantise(x, jnp.abs(x).max(), jnp.float8_e4m3fn)
    kernel_fp8 = _quantise(kernel, jnp.abs(kernel).max(), jnp.float8_e4m3fn)
    return _product(x_fp8, kernel_fp8, (1, 0), x.dtype, FAST), (x_fp8, kernel_fp8)


def _backward(residuals: tuple[Quantised, Quantised], cotangent: Matrix) -> tuple[Matrix, Matrix]:
    x_fp8, kernel_fp8 = residuals
    # The kernel that writes the cotangent finds its largest magnitude on the way. Without the
    # barrier, XLA would compute it twice, or store the logits' in float32.
    cotangent, peak = jax.lax.optimization_barrier((cotangent, jnp.abs(cotangent).max()))
    grad_fp8 = _quantise(cotangent, peak, jnp.float8_e5m2)
    d_x = _product(grad_fp8, kernel_fp8, (1, 1), cotangent.dtype, PRECISE)
    d_kernel = _product(x_fp8, grad_fp8, (0, 0), cotangent.dtype, PRECISE)
    return d_x, d_kernel


matmul.defvjp(_forward, _backward)


def _quantise(x: Matrix, peak: Float[Array, ""], dtype: DTypeLike) -> Quantised:
    """Scales `x` so that `peak`, its largest magnitude, becomes the largest number of `dtype`."""
    largest = float(jnp.finfo(dtype).max)
    scale = jnp.maximum(peak.astype(jnp.float32), 1e-12) / largest
    # Rounding may carry a value just past the range, which would cast to NaN.
    values = jnp.clip(x.astype(jnp.float32) * (1 / scale), -largest, largest).astype(dtype)
    # cuBLASLt needs them transposed too. XLA's kernel for both at once is slower than two kernels.
    return jax.lax.optimization_barrier(values), scale


def _product(
    left: Quantised, right: Quantised, summed: tuple[int, int], dtype: DTypeLike, sums: Precision
) -> Matrix:
    """Multiplies over the axes `summed`. `@` would first bring both kinds of FP8 to one type."""
    left_values, left_scale = left
    right_values, right_scale = right
    axes = (summed[:1], summed[1:]), ((), ())
    product = jax.lax.dot_general(
        left_values, right_values, axes, sums, preferred_element_type=dtype
    )
    return (product.astype(jnp.float32) * (left_scale * right_scale)).astype(dtype)
