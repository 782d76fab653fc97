"""Matmuls in the forms that a CPU is fast at. Accelerators get the plain ones.

XLA's fast CPU kernels need a left operand whose last axis is the one summed over. A weight's
gradient sums over tokens, the first axis, and left to autodiff it runs at half the speed.
"""

import jax
from jaxtyping import Array, Float

Rows = Float[Array, "tokens inputs"]
Kernel = Float[Array, "inputs outputs"]
Product = Float[Array, "tokens outputs"]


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


def weights_first(x: Rows, kernel: Kernel) -> Product:
    """Returns `x @ kernel`, computed with the weights as the left operand.

    A CPU repacks the right operand at each call, which for a few tokens is most of the work.
    The engine keeps kernels transposed for this. The barrier stops XLA swapping back.
    """
    return jax.lax.optimization_barrier(jax.numpy.einsum("oi,ti->ot", kernel.T, x)).T
