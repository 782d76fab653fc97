"""Causal attention within a window. Only this file knows whether there is a cache."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from nanochat_jax.config import round_up
from nanochat_jax.model import flash
from nanochat_jax.model.cache import HIDDEN, LayerCache, Walk, store
from nanochat_jax.model.compute import Compute

Queries = Float[Array, "batch heads seq head_dim"]
Keys = Float[Array, "batch kv_heads keys head_dim"]
# The query heads that share a key head become more rows of one product.
Scores = Float[Array, "batch kv_heads group*seq keys"]
PerQuery = Float[Array, "batch kv_heads group*seq 1"]
Sums = tuple[PerQuery, PerQuery, Float[Array, "batch kv_heads group*seq head_dim"]]

BLOCK = 128  # queries
MOST_SPANS = 8  # they are unrolled, so each costs compile time
LONGEST_KEPT = 512  # up to this length, a row's scores are kept for the backward pass
FEWEST_KEYS = 32  # in a block of pages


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
    compute: Compute,
) -> tuple[Float[Array, "batch seq heads head_dim"], LayerCache | None]:
    """Each token reads itself and the `window` tokens before it."""
    q, interpret = q / math.sqrt(q.shape[3]), compute.platform == "cpu"
    if cache is None and compute.attention == "cudnn":
        return flash.cudnn(q, k, v, window), None
    if cache is None and compute.attention == "splash":
        return flash.splash(q, k, v, window, cap, interpret), None

    # Heads go first, once, so that no product below has to transpose its operands.
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    if cache is None:
        return _mix_rows(q, k, v, positions, window, cap).swapaxes(1, 2), None
    cache = store(cache, k, v, positions)  # first: one row may continue another
    if compute.decoding == "paged" and q.shape[2] == 1:
        from nanochat_jax.model.paged import attend_pages  # Pallas is slow to import

        return attend_pages(q, cache, positions[:, 0], window, cap, interpret).swapaxes(1, 2), cache
    return _mix_pages(q, cache, positions, window, cap).swapaxes(1, 2), cache


def _mix_rows(
    q: Queries, k: Keys, v: Keys, positions: Int[Array, "#batch seq"], window: int, cap: float
) -> Queries:
    """Taking the queries in spans skips most of the keys that the mask would hide."""
    length = q.shape[2]

    def mix(seen: slice, q: Queries, places: Int[Array, "#batch seq"]) -> Queries:
        scores = _scores(q, k[:, :, seen], places, positions[:, seen], window, cap)
        return _mix(scores, v[:, :, seen]).reshape(q.shape)

    size, spans = round_up(math.ceil(length / MOST_SPANS), BLOCK), []
    for start in range(0, length, size):
        new, seen = slice(start, start + size), slice(max(0, start - window), start + size)
        mix_span = functools.partial(mix, seen)
        if length > LONGEST_KEPT:
            mix_span = functools.partial(_block_by_block, mix_span)
        spans.append(mix_span(q[:, :, new], positions[:, new]))
    return jnp.concatenate(spans, axis=2)


def _block_by_block(
    mix: Callable[[Queries, Array], Queries], q: Queries, positions: Int[Array, "#batch seq"]
) -> Queries:
    """Holds one block's scores at a time. The backward pass makes them again."""
    batch, heads, length, head_dim = q.shape
    spare = -length % BLOCK
    blocks = jnp.pad(q, ((0, 0), (0, 0), (0, spare), (0, 0)))
    blocks = jnp.moveaxis(blocks.reshape(batch, heads, -1, BLOCK, head_dim), 2, 0)
    places = jnp.pad(positions, ((0, 0), (0, spare)), "edge").reshape(len(positions), -1, BLOCK)
    mixed = jax.lax.map(jax.checkpoint(lambda pair: mix(*pair)), (blocks, places.swapaxes(0, 1)))
    return jnp.moveaxis(mixed, 0, 2).reshape(batch, heads, -1, head_dim)[:, :, :length]


def _scores(
    q: Queries,
    k: Keys,
    query_positions: Int[Array, "#batch seq"],
    key_positions: Int[Array, "#batch keys"],
    window: int,
    cap: float,
) -> Scores:
    batch, heads, length, head_dim = q.shape
    group = heads // k.shape[1]
    grouped = q.reshape(batch, -1, group * length, head_dim)
    scores = jnp.einsum("bhqd,bhkd->bhqk", grouped, k, preferred_element_type=jnp.float32)
    age = jnp.tile(query_positions, (1, group))[:, :, None] - key_positions[:, None, :]
    return jnp.where(((age >= 0) & (age <= window))[:, None], soft_cap(scores, cap), HIDDEN)


def _mix(scores: Scores, v: Keys) -> Float[Array, "batch kv_heads group*seq head_dim"]:
    # Dividing after the product leaves less to do, forward and backward, for each pair of tokens.
    weights = jnp.exp(scores - jax.lax.stop_gradient(scores).max(-1, keepdims=True))
    return ((weights.astype(v.dtype) @ v) / weights.sum(-1, keepdims=True)).astype(v.dtype)


def _mix_pages(
    q: Queries, cache: LayerCache, positions: Int[Array, "batch seq"], window: int, cap: float
) -> Queries:
    """A running softmax over a few blocks of pages at a time, for as many as there are."""
    batch, _, length, head_dim = q.shape
    walk = Walk(cache, positions, window, block_keys=max(FEWEST_KEYS, length))
    at_once = max(batch, 2)

    def add_blocks(turn: int, sums: Sums) -> Sums:
        old_peak, total, mixed = sums
        rows, key_positions, k, v = walk.read(turn * at_once + jnp.arange(at_once))
        scores = _scores(q[rows], k, positions[rows], key_positions, window, cap)
        peak = old_peak.at[rows].max(scores.max(-1, keepdims=True))
        weights, fade = jnp.exp(scores - peak[rows]), jnp.exp(old_peak - peak)
        new = jnp.matmul(weights.astype(v.dtype), v, preferred_element_type=jnp.float32)
        total = (fade * total).at[rows].add(weights.sum(-1, keepdims=True))
        return peak, total, (fade * mixed).at[rows].add(new)

    nothing = jnp.zeros(q.shape).reshape(batch, cache.pages.keys.shape[1], -1, head_dim)
    # The first real score fades this total away. Padding keeps it, and so divides by 1.
    start = nothing[..., :1] + HIDDEN, nothing[..., :1] + 1, nothing
    _, total, mixed = jax.lax.fori_loop(0, -(-walk.length // at_once), add_blocks, start)
    return (mixed / total).astype(q.dtype).reshape(q.shape)
