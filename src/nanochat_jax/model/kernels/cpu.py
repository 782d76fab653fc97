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
from jaxtyping import Array, Float

Rows = Float[Array, "tokens inputs"]
Kernel = Float[Array, "inputs outputs"]
Product = Float[Array, "tokens outputs"]

BFLOAT16_SIDE = 256  # the least of a matrix that is worth the rounding
TIMED_TOKENS, TIMED_ROUNDS = 512, 12
ROW_BY_ROW = "...mk,...nk->...mn"  # a @ b.T


def transposed(x: Float[Array, "*lead m n"], platform: str = "cpu") -> Float[Array, "*lead n m"]:
    """Swaps the last two axes, and on a CPU really copies the result.

    Without the barriers, XLA would fold the transpose into the next matmul, or into the last.
    """
    barrier = jax.lax.optimization_barrier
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
    a, b = (
        jax.lax.optimization_barrier(x.astype(jnp.bfloat16).ravel()).reshape(x.shape)
        for x in (a, b)
    )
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


def weights_first(x: Rows, kernel: Kernel) -> Product:
    """Returns `x @ kernel`, computed with the weights as the left operand.

    A CPU repacks the right operand at each call, which for a few tokens is most of the work.
    The engine keeps kernels transposed for this. The barrier stops XLA swapping back.
    """
    return jax.lax.optimization_barrier(jnp.einsum("oi,ti->ot", kernel.T, x)).T
