"""A Pallas kernel for TPUs: one token of each row attends to that row's pages, where they lie.

JAX's own paged kernels lack either windows or head counts such as 12.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float, Int

from nanochat_jax.model.kv_cache import HIDDEN, LayerCache, window_pages

Queries = Float[Array, "batch heads 1 head_dim"]

KEYS_AT_ONCE = 128


def attend_pages(
    q: Queries,
    cache: LayerCache,
    positions: Int[Array, "batch"],
    window: int,
    cap: float,
    interpret: bool,
) -> Queries:
    keys, values = cache.pages
    _, kv_heads, page_size, head_dim = keys.shape
    at_once = max(1, KEYS_AT_ONCE // page_size)
    turns = pl.cdiv(pl.cdiv(window, page_size) + 1, at_once)
    pages, starts = window_pages(cache, positions, window, turns * at_once)
    grouped = q.reshape(len(q), kv_heads, -1, head_dim)

    def page(place: int) -> pl.BlockSpec:
        # Past a row's end each is the scratch page, and a block that stays is not fetched again.
        def locate(row: Array, turn: Array, pages: Any, *_: Any) -> tuple[Any, ...]:
            return pages[(row * turns + turn) * at_once + place], 0, 0, 0

        return pl.BlockSpec((None, *keys.shape[1:]), locate)

    row = pl.BlockSpec((None, *grouped.shape[1:]), lambda row, *_: (row, 0, 0, 0))
    sums = [(*grouped.shape[1:3], channels) for channels in (1, 1, head_dim)]
    mixed = pl.pallas_call(
        functools.partial(_kernel, window=window, cap=cap),
        out_shape=jax.ShapeDtypeStruct(grouped.shape, q.dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=3,
            grid=(len(q), turns),
            in_specs=[row, *[[page(place) for place in range(at_once)]] * 2],
            out_specs=row,
            scratch_shapes=[pltpu.VMEM(shape, jnp.float32) for shape in sums],
        ),
        interpret=interpret,
        name="paged_attention",
    )(pages.ravel(), starts, positions, grouped, [keys] * at_once, [values] * at_once)
    return mixed.reshape(q.shape)


def _kernel(*refs: Any, window: int, cap: float) -> None:
    """A running softmax, which takes in a few pages of one row at each turn."""
    _, starts, positions, q, key_pages, value_pages, out, peak, total, mixed = refs
    row, turn = pl.program_id(0), pl.program_id(1)
    start = starts[row] + turn * len(key_pages) * key_pages[0].shape[1]

    @pl.when(turn == 0)
    def begin() -> None:
        # The first real score fades this total away. Padding keeps it, and so divides by 1.
        for ref, value in ((peak, HIDDEN), (total, 1), (mixed, 0)):
            ref[...] = jnp.full(ref.shape, value, jnp.float32)

    @pl.when(start <= positions[row])
    def add_pages() -> None:
        k, v = (jnp.concatenate([p[...] for p in pages], 1) for pages in (key_pages, value_pages))
        scores = jnp.einsum("hqd,hkd->hqk", q[...], k, preferred_element_type=jnp.float32)
        scores = cap * jnp.tanh(scores / cap) if cap else scores
        age = positions[row] - start - jax.lax.broadcasted_iota(jnp.int32, scores.shape, 2)
        scores = jnp.where((age >= 0) & (age <= window), scores, HIDDEN)
        new_peak = jnp.maximum(peak[...], scores.max(2, keepdims=True))
        weights, fade = jnp.exp(scores - new_peak), jnp.exp(peak[...] - new_peak)
        new = jnp.einsum(
            "hqk,hkd->hqd", weights.astype(v.dtype), v, preferred_element_type=jnp.float32
        )
        total[...] = fade * total[...] + weights.sum(2, keepdims=True)
        peak[...], mixed[...] = new_peak, fade * mixed[...] + new

    @pl.when(turn == pl.num_programs(1) - 1)
    def end() -> None:
        out[...] = (mixed[...] / total[...]).astype(out.dtype)
