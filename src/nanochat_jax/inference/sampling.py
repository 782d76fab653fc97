"""Choosing the next token, on the device."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, UInt32


class RowSampling(NamedTuple):
    temperature: Float[ArrayLike, "rows"]
    top_k: Int[ArrayLike, "rows"]
    seed: UInt32[ArrayLike, "rows"]

    @classmethod
    def of(cls, rows: list[tuple[float, int, int]]) -> "RowSampling":
        temperature, top_k, seed = zip(*rows, strict=True)
        return cls(np.float32(temperature), np.int32(top_k), np.uint32(seed))  # type: ignore[arg-type]


def sample(
    logits: Float[Array, "rows vocab"], settings: RowSampling, positions: Int[Array, "rows"]
) -> Int[Array, "rows"]:
    """A row's random numbers depend on its seed and position alone, never on its neighbours."""

    def one(logits: Float[Array, "vocab"], row: RowSampling, position: Int[Array, ""]) -> Array:
        key = jax.random.fold_in(jax.random.key(row.seed), position)
        allowed = (row.top_k == 0) | (logits >= _kth_largest(logits, row.top_k))
        # The Gumbel-max trick, multiplied through by the temperature so that 0 is greedy.
        noisy = logits + row.temperature * jax.random.gumbel(key, logits.shape)
        return jnp.argmax(jnp.where(allowed, noisy, -jnp.inf))

    return jax.vmap(one)(logits, settings, positions)


def _kth_largest(values: Float[Array, "vocab"], k: Int[ArrayLike, ""]) -> Float[Array, ""]:
    """By bisection: k isn't known when compiling, and sorting a vocabulary is slow."""

    def halve(_: int, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = (low + high) / 2
        enough = jnp.sum(values >= middle) >= k
        return jnp.where(enough, middle, low), jnp.where(enough, high, middle)

    return jax.lax.fori_loop(0, 32, halve, (values.min(), values.max() + 1))[0]
