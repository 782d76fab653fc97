"""The most arithmetic and memory traffic that a device gives a program of XLA's, as measured."""

import functools
import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

# The side of a product, and the bytes of an array that is far larger than the caches.
SIZES = {"cpu": (1536, 2**28), "gpu": (8192, 2**30), "tpu": (8192, 2**30)}
TRIES = 6


class Ceilings(NamedTuple):
    flops_per_second: float
    bytes_per_second: float


def measure(device: jax.Device, dtype: str) -> Ceilings:
    """A CPU's are those of all its cores, however many devices it has been made into."""
    side, size = SIZES[device.platform]
    with jax.default_device(device):
        # Random, since a chip draws less power on zeros and so runs faster.
        square = jax.random.normal(jax.random.key(0), (side, side), dtype) / side**0.5
        product = _best_seconds(functools.partial(jax.jit(jnp.matmul), square), square)
        stream = _best_seconds(jax.jit(lambda x: x + 1, donate_argnums=0), jnp.zeros(size // 4))
    return Ceilings(2 * side**3 / product, 2 * size / stream)


def _best_seconds(function: Callable[[Array], Array], x: Array) -> float:
    seconds = []
    for _ in range(TRIES):
        started = time.perf_counter()
        x = function(x).block_until_ready()
        seconds.append(time.perf_counter() - started)
    return min(seconds)
