"""Causal attention within a window. Only this file knows whether there is a cache."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from nanochat_jax.model import probes
from nanochat_jax.model.kernels import Compute, flash_attention
from nanochat_jax.model.kernels.flash_attention import attend_rows, soft_cap
from nanochat_jax.model.kv_cache import HIDDEN, LayerCache, Walk, store

Queries = Float[Array, "batch heads seq head_dim"]
Keys = Float[Array, "batch kv_heads keys head_dim"]
# The query heads that share a key head become more rows of one product.
Scores = Float[Array, "batch kv_heads group*seq keys"]
PerQuery = Float[Array, "batch kv_heads group*seq 1"]
Sums = tuple[PerQuery, PerQuery, Float[Array, "batch kv_heads group*seq head_dim"]]

FEWEST_KEYS = 32  # in a block of pages
PROBED_QUERIES = 128  # at a time


def attend(
    q: Float[Array, "batch seq heads head_dim"],
    k: Float[Array, "batch seq kv_heads head_dim"],
    v: Float[Array, "batch seq kv_heads head_dim"],
    positions: Int[Array, "#batch seq"],
    window: int,
    cap: float,
    cache: LayerCache | None,
    compute: Compute,
    largest_rms: float = math.inf,
) -> tuple[Float[Array, "batch seq heads head_dim"], LayerCache | None]:
    """Each token reads itself and the `window` tokens before it.

    A bound on the RMS of each head of `q` and `k` bounds the scores, which saves a pass over them.
    """
    q, interpret = q / math.sqrt(q.shape[3]), compute.platform == "cpu"
    if cache is None and probes.is_watched():
        _probe_scores(*jax.lax.stop_gradient((q, k)), positions, window, cap)
    if cache is None and compute.attention == "cudnn":
        return flash_attention.cudnn(q, k, v, window), None
    if cache is None and compute.attention == "splash":
        return flash_attention.splash(q, k, v, window, cap, interpret), None
    if cache is None:
        bound = largest_rms**2 * math.sqrt(q.shape[3])
        return attend_rows(q, k, v, window, cap, bound, compute.platform), None

    # Heads go first, once, so that no product below has to transpose its operands.
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    cache = store(cache, k, v, positions)  # first: one row may continue another
    if compute.decoding == "paged" and q.shape[2] == 1:
        from nanochat_jax.model.kernels.paged_attention import (
            attend_pages,  # Pallas is slow to import
        )

        return attend_pages(q, cache, positions[:, 0], window, cap, interpret).swapaxes(1, 2), cache
    return _mix_pages(q, cache, positions, window, cap).swapaxes(1, 2), cache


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


def _probe_scores(
    q: Float[Array, "batch seq heads head_dim"],
    k: Float[Array, "batch seq kv_heads head_dim"],
    positions: Int[Array, "#batch seq"],
    window: int,
    cap: float,
) -> None:
    """No kernel hands its scores out, so they are made again. What nobody reads is never run."""

    def read(query: tuple[Float[Array, "batch heads head_dim"], Int[Array, "#batch"]]) -> Any:
        one, position = query[0][:, :, None], query[1][:, None]
        scores = _scores(one, k.swapaxes(1, 2), position, positions, window, cap)
        scores = scores.reshape(*one.shape[:2], -1)
        logs, is_seen = jax.nn.log_softmax(scores), scores > HIDDEN
        saturated = (jnp.abs(scores) > probes.SATURATED * cap).mean(-1, where=is_seen)
        return jnp.exp(logs), -(jnp.exp(logs) * logs).sum(-1), scores.max(-1), saturated

    found = jax.lax.map(read, (q.swapaxes(0, 1), positions.T), batch_size=PROBED_QUERIES)
    weights, entropy, largest, saturated = (x.swapaxes(0, 1) for x in found)
    probes.show("map", weights.swapaxes(1, 2))
    probes.probe("entropy", entropy, "mean")
    probes.probe("score", largest, "max")
    if cap:
        probes.probe("saturated", saturated, "mean")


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
