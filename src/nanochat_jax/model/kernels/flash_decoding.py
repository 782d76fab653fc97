"""Paged attention as a Pallas kernel for GPUs, for the steps that decode one token in each row.

The token attends to its row's pages where they lie in the KV cache, so nothing is gathered first.
As in Flash-Decoding (Dao et al. 2023), a window is split into parts that are attended to side by
side and then merged, since a few rows alone would leave most of the card idle.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array, Float, Int

from nanochat_jax.model.kernels.flash_attention import soft_cap
from nanochat_jax.model.kv_cache import MASKED, LayerCache

Queries = Float[Array, "batch heads 1 head_dim"]

# These were tuned on an H100, for 12 heads of 128 channels.
KEYS_AT_ONCE = 64  # a block of keys and one of values fit in the registers of WARPS warps
PARTS, PARTS_OF_FEW_ROWS = 8, 16
FEW_ROWS = 4
WARPS = 4


def attend_pages(
    q: Queries,
    cache: LayerCache,
    positions: Int[Array, "batch"],
    window: int,
    cap: float,
    interpret: bool,
) -> Queries:
    """Runs the kernel on a grid of rows, heads and parts. `head_dim` must be a power of two."""
    rows, heads, _, head_dim = q.shape
    grid = rows, heads, PARTS_OF_FEW_ROWS if rows <= FEW_ROWS else PARTS
    call = functools.partial(
        pl.pallas_call, compiler_params=triton.CompilerParams(num_warps=WARPS), interpret=interpret
    )
    sums = call(
        functools.partial(_attend_part, window=window, cap=cap),
        [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in (grid, grid, (*grid, head_dim))],
        grid=grid,
        name="flash_decoding",
    )(q, *cache.pages, cache.table, cache.dropped_pages, positions)
    like_q = jax.ShapeDtypeStruct(q.shape, q.dtype)
    return call(_merge_parts, like_q, grid=(rows, heads), name="merge_parts")(*sums)


def _attend_part(*refs: Any, window: int, cap: float) -> None:
    """Takes an online softmax over one part of a window. The parts take its blocks in turn."""
    q, keys, values, table, dropped_pages, positions, *outputs = refs
    row, head, part = (pl.program_id(axis) for axis in range(3))
    _, kv_heads, page_size, head_dim = keys.shape
    kv_head = head // (q.shape[1] // kv_heads)
    query, position = q[row, head, 0].astype(jnp.float32), positions[row]
    first = jnp.maximum(position - window, 0) + part * KEYS_AT_ONCE
    stride = pl.num_programs(2) * KEYS_AT_ONCE

    def add_block(turn: Array, sums: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        old_peak, total, mixed = sums
        key_positions = first + turn * stride + jnp.arange(KEYS_AT_ONCE)
        places = jnp.minimum(key_positions, position)  # later pages aren't this row's to read
        pages = table[row, places // page_size - dropped_pages[row]]
        index = pages[:, None], kv_head, (places % page_size)[:, None], jnp.arange(head_dim)[None]
        k, v = keys[index].astype(jnp.float32), values[index].astype(jnp.float32)
        scores = soft_cap((k * query[None]).sum(1), cap)
        scores = jnp.where(key_positions <= position, scores, MASKED)
        peak = jnp.maximum(old_peak, scores.max())
        weights, rescale = jnp.exp(scores - peak), jnp.exp(old_peak - peak)
        return (
            peak,
            rescale * total + weights.sum(),
            rescale * mixed + (weights[:, None] * v).sum(0),
        )

    # The first real score rescales this total of 1 to 0. Padding keeps it, and so divides by 1.
    start = jnp.float32(MASKED), jnp.float32(1), jnp.zeros(head_dim, jnp.float32)
    sums = jax.lax.fori_loop(0, (position - first + stride) // stride, add_block, start)
    for output, value in zip(outputs, sums, strict=True):
        output[row, head, part] = value


def _merge_parts(peaks: Any, totals: Any, mixed: Any, out: Any) -> None:
    """Brings one head's parts to the same peak, and adds them up. XLA would take three kernels."""
    row, head = pl.program_id(0), pl.program_id(1)
    rescale = jnp.exp(peaks[row, head] - peaks[row, head].max())
    total = (rescale * totals[row, head]).sum()
    out[row, head, 0] = ((rescale[:, None] * mixed[row, head]).sum(0) / total).astype(out.dtype)
