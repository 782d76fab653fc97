"""Causal attention in a sliding window, with or without a KV cache.

`attend` is the one place that knows whether there is a cache. Without one, as in training and
scoring, it calls a FlashAttention kernel on whole rows. With one, it stores the new keys and values
and runs paged attention: by an accelerator's kernel, or by one of the two forms in plain XLA below.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from nanochat_jax.model import probes
from nanochat_jax.model.kernels import Compute, flash_attention
from nanochat_jax.model.kernels.flash_attention import attend_rows, soft_cap
from nanochat_jax.model.kv_cache import MASKED, BlockList, LayerCache, read_window, store

Queries = Float[Array, "batch heads seq head_dim"]
Keys = Float[Array, "batch kv_heads keys head_dim"]
# Grouped-query attention (GQA): the query heads that share a key head are more rows of one matmul.
Scores = Float[Array, "batch kv_heads group*seq keys"]
PerQuery = Float[Array, "batch kv_heads group*seq 1"]
# The state of an online softmax: the largest score so far, the sum of the weights, and the weighted
# sum of the values.
Sums = tuple[PerQuery, PerQuery, Float[Array, "batch kv_heads group*seq head_dim"]]

FEWEST_KEYS = 64  # in a block of pages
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
    """Lets each token attend to itself and to the `window` tokens before it.

    Returns the mixed values, and the cache with `k` and `v` in it. `cap` soft-caps the scores.
    `largest_rms` bounds the RMS of each head of `q` and `k`, as QK norm does. That bounds the
    scores, which saves a pass over them.
    """
    head_dim = q.shape[3]
    q = q / math.sqrt(head_dim)
    interpret = compute.platform == "cpu"  # a CPU can only interpret a Pallas kernel

    if cache is None:
        if probes.is_watched():
            _probe_scores(*jax.lax.stop_gradient((q, k)), positions, window, cap)
        if compute.attention == "counted":
            return _for_counting(q, k, v, window), None
        if compute.attention == "cudnn":
            return flash_attention.cudnn(q, k, v, window), None
        if compute.attention == "splash":
            return flash_attention.splash(q, k, v, window, cap, interpret), None
        largest_score = largest_rms**2 * math.sqrt(head_dim)
        return attend_rows(q, k, v, window, cap, largest_score, compute.platform), None

    # Heads go first, once, so that no matmul below has to transpose its operands.
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    cache = store(cache, k, v, positions)  # before any is read: one row may continue another
    if compute.decoding == "paged" and q.shape[2] == 1:
        from nanochat_jax.model.kernels import flash_decoding, paged_attention  # slow to import

        kernel = flash_decoding if compute.platform == "gpu" else paged_attention
        mixed = kernel.attend_pages(q, cache, positions[:, 0], window, cap, interpret)
    elif compute.platform == "gpu":
        mixed = _gathered_attention(q, cache, positions, window, cap)
    else:
        mixed = _paged_attention(q, cache, positions, window, cap)
    return mixed.swapaxes(1, 2), cache


def _for_counting(
    q: Float[Array, "batch seq heads head_dim"],
    k: Float[Array, "batch seq kv_heads head_dim"],
    v: Float[Array, "batch seq kv_heads head_dim"],
    window: int,
) -> Float[Array, "batch seq heads head_dim"]:
    """Has attention's two products, over a whole window for each token. flops.py traces it."""
    k, v = (jnp.broadcast_to(x[0, :1, 0], (window, x.shape[3])) for x in (k, v))
    return (q @ k.T) @ v


def _gathered_attention(
    q: Queries, cache: LayerCache, positions: Int[Array, "batch seq"], window: int, cap: float
) -> Queries:
    """Gathers a fixed number of pages for each row, and takes one masked softmax.

    This suits a GPU, whose host would wait at every turn of a loop, and whose scatter-adds come
    in no fixed order.
    """
    key_positions, k, v = read_window(cache, positions, window)
    weights = jax.nn.softmax(_scores(q, k, positions, key_positions, window, cap))
    return (weights.astype(v.dtype) @ v).reshape(q.shape)


def _paged_attention(
    q: Queries, cache: LayerCache, positions: Int[Array, "batch seq"], window: int, cap: float
) -> Queries:
    """Attends to the KV cache by an online softmax, a few blocks of pages at each turn.

    The loop takes only as many turns as the pages in use need.
    """
    batch, _, length, head_dim = q.shape
    kv_heads = cache.pages.keys.shape[1]
    blocks = BlockList(cache, positions, window, block_keys=max(FEWEST_KEYS, length))
    at_once = max(batch, 2)

    def add_blocks(turn: int, sums: Sums) -> Sums:
        old_peak, total, mixed = sums
        rows, key_positions, k, v = blocks.read(turn * at_once + jnp.arange(at_once))
        scores = _scores(q[rows], k, positions[rows], key_positions, window, cap)
        peak = old_peak.at[rows].max(scores.max(-1, keepdims=True))
        weights = jnp.exp(scores - peak[rows])
        rescale = jnp.exp(old_peak - peak)  # the sums so far were relative to the old peak
        weighted = jnp.matmul(weights.astype(v.dtype), v, preferred_element_type=jnp.float32)
        total = (rescale * total).at[rows].add(weights.sum(-1, keepdims=True))
        mixed = (rescale * mixed).at[rows].add(weighted)
        return peak, total, mixed

    zeros = jnp.zeros(q.shape).reshape(batch, kv_heads, -1, head_dim)
    # The first real score rescales this total of 1 to 0. Padding keeps it, and so divides by 1.
    start = zeros[..., :1] + MASKED, zeros[..., :1] + 1, zeros
    turns = -(-blocks.length // at_once)
    _, total, mixed = jax.lax.fori_loop(0, turns, add_blocks, start)
    return (mixed / total).astype(q.dtype).reshape(q.shape)


def _scores(
    q: Queries,
    k: Keys,
    query_positions: Int[Array, "#batch seq"],
    key_positions: Int[Array, "#batch keys"],
    window: int,
    cap: float,
) -> Scores:
    """Returns the soft-capped scores, and MASKED for each key outside its query's window."""
    batch, heads, length, head_dim = q.shape
    group = heads // k.shape[1]
    grouped = q.reshape(batch, -1, group * length, head_dim)
    scores = jnp.einsum("bhqd,bhkd->bhqk", grouped, k, preferred_element_type=jnp.float32)
    age = jnp.tile(query_positions, (1, group))[:, :, None] - key_positions[:, None, :]
    is_seen = (age >= 0) & (age <= window)
    return jnp.where(is_seen[:, None], soft_cap(scores, cap), MASKED)


def _probe_scores(
    q: Float[Array, "batch seq heads head_dim"],
    k: Float[Array, "batch seq kv_heads head_dim"],
    positions: Int[Array, "#batch seq"],
    window: int,
    cap: float,
) -> None:
    """Shows the attention map and its statistics to whoever watches the probes.

    No kernel hands its scores out, so they are computed again. What nobody reads is never run.
    """

    def measure(token: tuple[Float[Array, "batch heads head_dim"], Int[Array, "#batch"]]) -> Any:
        query, position = token[0][:, :, None], token[1][:, None]
        scores = _scores(query, k.swapaxes(1, 2), position, positions, window, cap)
        scores = scores.reshape(*query.shape[:2], -1)
        log_weights = jax.nn.log_softmax(scores)
        is_seen = scores > MASKED
        saturated = (jnp.abs(scores) > probes.SATURATED * cap).mean(-1, where=is_seen)
        weights = jnp.exp(log_weights)
        entropy = -(weights * log_weights).sum(-1)
        return weights, entropy, scores.max(-1), saturated

    by_token = jax.lax.map(measure, (q.swapaxes(0, 1), positions.T), batch_size=PROBED_QUERIES)
    weights, entropy, largest, saturated = (x.swapaxes(0, 1) for x in by_token)
    probes.show("map", weights.swapaxes(1, 2))
    probes.probe("entropy", entropy, "mean")
    probes.probe("score", largest, "max")
    if cap:
        probes.probe("saturated", saturated, "mean")
