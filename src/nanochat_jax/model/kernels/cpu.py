"""Matmuls in the forms that a CPU is fast at. Accelerators get the plain ones.

XLA's fast CPU kernels need a left operand whose last axis is the one summed over. A weight's
gradient sums over tokens, the first axis, and left to autodiff it runs at half the speed.

A CPU with bfloat16 instructions is faster still at `bfloat16_matmul`. Its operands are rounded, and
its sums and results stay float32, since XLA has no fast CPU kernel with a bfloat16 result.
"""

import functools
import time

import jax
import jax.numpy as jnp
from jax.lax import optimization_barrier as barrier
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Shaped

from nanochat_jax.model.quantization import Quantized

Rows = Float[Array, "tokens inputs"]
Kernel = Float[Array, "inputs outputs"]
Product = Float[Array, "tokens outputs"]

BFLOAT16_SIDE = 256  # the least of a matrix that is worth the rounding
TIMED_TOKENS, TIMED_ROUNDS = 512, 12
ROW_BY_ROW = "...mk,...nk->...mn"  # a @ b.T
FEW_TOKENS = 64  # up to this many, a matmul is faster with the weights first
FEW_INT8_ROWS = 16
FINE_STEPS = 252  # in one step of an activation's coarse digit


def transposed(x: Float[Array, "*lead m n"], platform: str = "cpu") -> Float[Array, "*lead n m"]:
    """Swaps the last two axes, and on a CPU really copies the result.

    Without the barriers, XLA would fold the transpose into the next matmul, or into the last.
    """
    return barrier(barrier(x).mT) if platform == "cpu" else x.mT


@jax.custom_vjp
def cpu_matmul(x: Rows, kernel: Kernel) -> Product:
    """Returns `x @ kernel`, with a backward pass that suits a CPU."""
    return x @ kernel


def _forward(x: Rows, kernel: Kernel) -> tuple[Product, tuple[Rows, Kernel]]:
    return x @ kernel, (x, kernel)


def _backward(residuals: tuple[Rows, Kernel], d_product: Product) -> tuple[Rows, Kernel]:
    x, kernel = residuals
    tokens = len(x)
    inputs, outputs = kernel.shape
    if tokens * inputs <= (tokens + inputs) * outputs:  # whichever way copies less
        return d_product @ kernel.T, transposed(x) @ d_product
    return d_product @ kernel.T, transposed(transposed(d_product) @ x)


cpu_matmul.defvjp(_forward, _backward)


@jax.custom_vjp
def bfloat16_matmul(x: Rows, kernel: Kernel) -> Product:
    """Returns `x @ kernel`. All three matmuls of training take bfloat16 operands."""
    return _bfloat16_forward(x, kernel)[0]


def _bfloat16_forward(x: Rows, kernel: Kernel) -> tuple[Product, tuple[Rows, Kernel]]:
    return rounded_matmul(x, kernel).astype(x.dtype), (x, kernel)


def _bfloat16_backward(residuals: tuple[Rows, Kernel], d_product: Product) -> tuple[Rows, Kernel]:
    x, kernel = residuals
    d_x = rounded_matmul(d_product, kernel, ROW_BY_ROW)
    if x.size <= d_product.size + kernel.size:
        d_kernel = rounded_matmul(transposed(x), d_product)
    else:
        d_kernel = transposed(rounded_matmul(transposed(d_product), x))
    return d_x.astype(x.dtype), d_kernel.astype(kernel.dtype)


bfloat16_matmul.defvjp(_bfloat16_forward, _bfloat16_backward)


def rounded_matmul(
    a: Float[Array, "*lead m k"], b: Float[Array, "*lead _ _"], axes: str = "...mk,...kn->...mn"
) -> Float[Array, "*lead m n"]:
    """Multiplies in bfloat16.

    XLA would fold an operand's transpose into the matmul, and then widen both operands again. It
    doesn't if they pass a barrier as flat arrays.
    """
    a, b = (barrier(x.astype(jnp.bfloat16).ravel()).reshape(x.shape) for x in (a, b))
    return jnp.einsum(axes, a, b, preferred_element_type=jnp.float32)


@functools.cache
def bfloat16_speedup() -> float:
    """Times a layer's three matmuls both ways. Not every JAX uses the instructions of every CPU."""
    x, kernel = (
        jnp.ones((TIMED_TOKENS, BFLOAT16_SIDE)),
        jnp.ones((BFLOAT16_SIDE, 4 * BFLOAT16_SIDE)),
    )
    programs = [
        jax.jit(jax.grad(lambda *operands, f=f: jnp.square(f(*operands)).sum(), (0, 1)))
        for f in (cpu_matmul, bfloat16_matmul)
    ]
    least = [float("inf")] * 2
    for _ in range(TIMED_ROUNDS):
        for index, program in enumerate(programs):
            started = time.perf_counter()
            jax.block_until_ready(program(x, kernel))
            least[index] = min(least[index], time.perf_counter() - started)
    return least[0] / least[1]


def inference_matmul(x: Rows, matrix: Float[Array, "outputs inputs"] | Quantized) -> Product:
    """Returns `x @ matrix.T`, in the form that is fastest for this many tokens."""
    if isinstance(matrix, Quantized):
        return int8_matmul(x.astype(jnp.float32), matrix)
    matrix = matrix.astype(x.dtype)
    if len(x) == 1:
        return barrier(matrix @ x[0])[None]
    if len(x) <= FEW_TOKENS:
        return _weights_first(x, matrix, x.dtype)
    return x @ matrix.T


def int8_matmul(x: Rows, matrix: Quantized) -> Product:
    """Multiplies in integers. Each token is split into two int8 rows, a coarse and a fine one.

    One row alone would be too rough, since a few channels are far larger than the rest. A single
    token has to be padded to two rows anyway, or XLA takes a slow kernel.
    """
    unit = jnp.maximum(jnp.abs(x).max(1, keepdims=True), 1e-30) / 127
    scaled = (x * barrier(1 / unit))[None]
    is_fine = jnp.arange(2)[:, None, None] == 1
    digits = _rounded(jnp.where(is_fine, (scaled - _rounded(scaled)) * FINE_STEPS, scaled))
    digits = barrier(digits.astype(jnp.int8)).reshape(2 * len(x), -1)
    if len(digits) <= FEW_INT8_ROWS:
        sums = _weights_first(digits, matrix.values, jnp.int32)
    else:
        sums = jnp.einsum("ti,oi->to", digits, matrix.values, preferred_element_type=jnp.int32)
    coarse, fine = sums.astype(jnp.float32).reshape(2, len(x), -1)
    return (coarse + fine * (1 / FINE_STEPS)) * unit * matrix.scales[None]


def _rounded(x: Float[Array, "*any"]) -> Float[Array, "*any"]:
    return jnp.floor(x + 0.5)


def _weights_first(x: Rows, matrix: Shaped[Array, "outputs inputs"], dtype: DTypeLike) -> Product:
    """A CPU repacks the right operand at each call, which for a few tokens is most of the work.

    So the weights go on the left. The barrier stops XLA swapping them back.
    """
    return barrier(jnp.einsum("oi,ti->ot", matrix, x, preferred_element_type=dtype)).T
