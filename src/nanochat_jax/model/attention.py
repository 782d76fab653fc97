"""Causal attention within a window. Only this file knows whether there is a cache."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from nanochat_jax.config import ModelConfig

Queries = Float[Array, "batch heads seq head_dim"]
Keys = Float[Array, "batch kv_heads keys head_dim"]

PADDING = -1  # the position of a token that only fills a compiled shape
SMALLEST_BLOCK = 128
MOST_BLOCKS = 8  # blocks are unrolled, so each costs compile time


class LayerCache(NamedTuple):
    """A ring of keys and values for each row: position p lives in slot p % slots."""

    keys: Float[Array, "batch kv_heads slots head_dim"]
    values: Float[Array, "batch kv_heads slots head_dim"]


def empty_cache(config: ModelConfig, rows: int, chunk: int, dtype: DTypeLike) -> list[LayerCache]:
    """A cache that takes up to `chunk` tokens a call without overwriting a key in the window."""
    shapes = [
        (rows, config.kv_heads, config.window(layer) + chunk, config.head_dim)
        for layer in range(config.depth)
    ]
    return [LayerCache(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype)) for shape in shapes]


def soft_cap(x: Float[Array, "*any"], cap: float) -> Float[Array, "*any"]:
    return cap * jnp.tanh(x / cap) if cap else x


def attend(
    q: Float[Array, "batch seq heads head_dim"],
    k: Float[Array, "batch seq kv_heads head_dim"],
    v: Float[Array, "batch seq kv_heads head_dim"],
    positions: Int[Array, "#batch seq"],
    window: int,
    cap: float,
    cache: LayerCache | None,
) -> tuple[Float[Array, "batch seq heads head_dim"], LayerCache | None]:
    """Each token reads itself and the `window` tokens before it."""
    _, length, _, head_dim = q.shape
    # Heads go first, once, so that no product below has to transpose its operands.
    q, k, v = (x.swapaxes(1, 2) for x in (q / math.sqrt(head_dim), k, v))
    if cache is not None:
        cache, held = _store(cache, k, v, positions)
        return _mix(q, cache.keys, cache.values, positions, held, window, cap).swapaxes(1, 2), cache

    # Taking the queries in blocks skips most of the keys that the mask would hide.
    size = max(SMALLEST_BLOCK, math.ceil(length / MOST_BLOCKS))
    blocks = []
    for start in range(0, length, size):
        new, seen = slice(start, start + size), slice(max(0, start - window), start + size)
        places = positions[:, new], positions[:, seen]
        blocks.append(_mix(q[:, :, new], k[:, :, seen], v[:, :, seen], *places, window, cap))
    return jnp.concatenate(blocks, axis=2).swapaxes(1, 2), None


def _store(
    cache: LayerCache, k: Keys, v: Keys, positions: Int[Array, "batch seq"]
) -> tuple[LayerCache, Int[Array, "batch slots"]]:
    """The cache with the new tokens, and the position that each slot holds (negative: none)."""
    rows, heads, slots, _ = cache.keys.shape
    # Padding aims past the end, where it is dropped. An index of -1 would wrap instead.
    slot = jnp.where(positions == PADDING, slots, positions % slots)
    where = jnp.arange(rows)[:, None, None], jnp.arange(heads)[None, :, None], slot[:, None]
    keys = cache.keys.at[where].set(k, mode="drop")
    values = cache.values.at[where].set(v, mode="drop")
    newest = positions.max(axis=1, keepdims=True)
    return LayerCache(keys, values), newest - (newest - jnp.arange(slots)[None]) % slots


def _mix(
    q: Queries,
    k: Keys,
    v: Keys,
    query_positions: Int[Array, "#batch seq"],
    key_positions: Int[Array, "#batch keys"],
    window: int,
    cap: float,
) -> Queries:
    batch, heads, length, head_dim = q.shape
    group = heads // k.shape[1]
    # The query heads that share a key head become more rows of one product.
    grouped = q.reshape(batch, -1, group * length, head_dim)
    scores = jnp.einsum("bhqd,bhkd->bhqk", grouped, k, preferred_element_type=jnp.float32)
    age = jnp.tile(query_positions, (1, group))[:, :, None] - key_positions[:, None, :]
    visible = (age >= 0) & (age <= window) & (key_positions >= 0)[:, None, :]
    # A finite floor keeps padding, which sees no key, from turning into NaN.
    scores = jnp.where(visible[:, None], soft_cap(scores, cap), -1e30)
    # Dividing after the product leaves less to do, forward and backward, for each pair of tokens.
    weights = jnp.exp(scores - jax.lax.stop_gradient(scores).max(-1, keepdims=True))
    mixed = (weights.astype(v.dtype) @ v) / weights.sum(-1, keepdims=True)
    return mixed.astype(v.dtype).reshape(q.shape)
