"""Causal attention within a window. Only this file knows whether there is a cache."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from nanochat_jax.config import ModelConfig

Queries = Float[Array, "batch seq heads head_dim"]
Keys = Float[Array, "batch keys kv_heads head_dim"]

PADDING = -1  # the position of a token that only fills a compiled shape
SMALLEST_BLOCK = 64
MOST_BLOCKS = 8  # blocks are unrolled, so each costs compile time


class LayerCache(NamedTuple):
    """A ring of keys and values for each row: position p lives in slot p % slots."""

    keys: Float[Array, "batch slots kv_heads head_dim"]
    values: Float[Array, "batch slots kv_heads head_dim"]


def empty_cache(config: ModelConfig, rows: int, chunk: int, dtype: DTypeLike) -> list[LayerCache]:
    """A cache that takes up to `chunk` tokens a call without overwriting a key in the window."""
    shapes = [
        (rows, config.window(layer) + chunk, config.kv_heads, config.head_dim)
        for layer in range(config.depth)
    ]
    return [LayerCache(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype)) for shape in shapes]


def soft_cap(x: Float[Array, "*any"], cap: float) -> Float[Array, "*any"]:
    return cap * jnp.tanh(x / cap) if cap else x


def attend(
    q: Queries,
    k: Keys,
    v: Keys,
    positions: Int[Array, "#batch seq"],
    window: int,
    cap: float,
    cache: LayerCache | None,
) -> tuple[Queries, LayerCache | None]:
    """Each token reads itself and the `window` tokens before it."""
    if cache is not None:
        cache, held = _store(cache, k, v, positions)
        return _mix(q, cache.keys, cache.values, positions, held, window, cap), cache

    # Taking the queries in blocks skips most of the keys that the mask would hide.
    length = q.shape[1]
    size = max(SMALLEST_BLOCK, math.ceil(length / MOST_BLOCKS))
    blocks = []
    for start in range(0, length, size):
        new, seen = slice(start, start + size), slice(max(0, start - window), start + size)
        places = positions[:, new], positions[:, seen]
        blocks.append(_mix(q[:, new], k[:, seen], v[:, seen], *places, window, cap))
    return jnp.concatenate(blocks, axis=1), None


def _store(
    cache: LayerCache, k: Keys, v: Keys, positions: Int[Array, "batch seq"]
) -> tuple[LayerCache, Int[Array, "batch slots"]]:
    """The cache with the new tokens, and the position that each slot holds (negative: none)."""
    rows, slots = cache.keys.shape[:2]
    # Padding aims past the end, where it is dropped. An index of -1 would wrap instead.
    where = jnp.arange(rows)[:, None], jnp.where(positions == PADDING, slots, positions % slots)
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
    batch, length, _, head_dim = q.shape
    grouped = q.reshape(batch, length, k.shape[2], -1, head_dim) / math.sqrt(head_dim)
    scores = jnp.einsum("bqhgd,bkhd->bhgqk", grouped, k, preferred_element_type=jnp.float32)
    age = query_positions[:, :, None] - key_positions[:, None, :]
    visible = (age >= 0) & (age <= window) & (key_positions >= 0)[:, None, :]
    # A finite floor keeps padding, which sees no key, from turning into NaN.
    scores = jnp.where(visible[:, None, None], soft_cap(scores, cap), -1e30)
    weights = jax.nn.softmax(scores, axis=-1).astype(v.dtype)
    return jnp.einsum("bhgqk,bkhd->bqhgd", weights, v).reshape(q.shape)
