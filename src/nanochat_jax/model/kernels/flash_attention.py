"""Attention over whole rows in plain XLA, by the method of FlashAttention (Dao et al. 2022).

One loop visits the pairs of a block of queries and a block of keys that the mask leaves anything
of, and holds the scores of one pair. The backward pass makes them again.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from nanochat_jax.config import round_up
from nanochat_jax.model.kernels.cpu import transposed
from nanochat_jax.model.kv_cache import HIDDEN

Heads = Float[Array, "batch seq heads head_dim"]
# The query heads that share a key head become more rows of one product.
Blocks = Float[Array, "blocks batch kv_heads rows channels"]
Scores = Float[Array, "batch kv_heads group*block block"]
Pair = Int[Array, "2"]
Sums = tuple[Blocks, Blocks, Blocks]
Kept = tuple[Blocks, Blocks, Blocks, Blocks, Blocks, Blocks]

BLOCK = {"cpu": 128, "gpu": 512, "tpu": 512}  # tokens
SAFE_SCORE = 30.0  # within ± this, float32 holds the exponentials and their sums as they are


class Plan(NamedTuple):
    block: int
    window: int
    cap: float
    is_bounded: bool
    platform: str

    def pairs(self, blocks: int) -> Int[Array, "pairs 2"]:
        reach = -(-self.window // self.block)
        return jnp.array([(i, j) for i in range(blocks) for j in range(max(0, i - reach), i + 1)])

    def masked(self, scores: Scores, pair: Pair) -> Scores:
        queries, keys = jnp.arange(scores.shape[2]) % self.block, jnp.arange(self.block)
        age = (pair[0] - pair[1]) * self.block + queries[:, None] - keys[None]
        is_seen = (age >= 0) & (age <= self.window)
        return jnp.where(is_seen[None, None], soft_cap(scores, self.cap), HIDDEN)


def soft_cap(x: Float[Array, "*any"], cap: float) -> Float[Array, "*any"]:
    return cap * jnp.tanh(x / cap) if cap else x


@functools.partial(jax.jit, static_argnums=(3, 4, 5, 6))  # so that like layers are traced once
def attend_rows(
    q: Heads, k: Heads, v: Heads, window: int, cap: float, bound: float, platform: str
) -> Heads:
    """No score is further from 0 than `bound`."""
    (batch, length, _, head_dim), kv_heads = q.shape, k.shape[2]
    count = -(-length // BLOCK[platform])
    block = -(-length // count)
    plan = Plan(block, window, cap, min(bound, cap or bound) <= SAFE_SCORE, platform)

    def into_blocks(x: Heads) -> Blocks:
        x = jnp.pad(x, ((0, 0), (0, -length % block), (0, 0), (0, 0)))
        x = x.reshape(batch, count, block, kv_heads, -1, head_dim).transpose(1, 0, 3, 4, 2, 5)
        return x.reshape(count, batch, kv_heads, -1, head_dim)

    mixed = _attend(plan, *map(into_blocks, (q, k, v)))
    mixed = mixed.reshape(count, batch, -1, block, head_dim).transpose(1, 0, 3, 2, 4)
    return mixed.reshape(batch, count * block, -1, head_dim)[:, :length]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(plan: Plan, q: Blocks, k: Blocks, v: Blocks) -> Blocks:
    return _forward(plan, q, k, v)[0]


def _forward(plan: Plan, q: Blocks, k: Blocks, v: Blocks) -> tuple[Blocks, Kept]:
    def visit(sums: Sums, pair: Pair) -> tuple[Sums, None]:
        (i, j), (peaks, totals, mixed) = pair, sums
        scores, fade = plan.masked(_dots(q[i], k[j]), pair), jnp.ones(())
        if not plan.is_bounded:
            peak = jnp.maximum(peaks[i], scores.max(-1, keepdims=True))
            peaks, fade = _put(peaks, i, peak), jnp.exp(peaks[i] - peak)
            scores -= peak
        weights = jnp.exp(scores)
        totals = _put(totals, i, fade * totals[i] + weights.sum(-1, keepdims=True))
        return (peaks, totals, _put(mixed, i, fade * mixed[i] + _times(weights, v[j]))), None

    zeros = jnp.zeros(q.shape, jnp.float32)
    start = zeros[..., :1] + HIDDEN, zeros[..., :1], zeros
    (peaks, totals, mixed), _ = jax.lax.scan(visit, start, plan.pairs(len(q)))
    mixed = (mixed / totals).astype(q.dtype)
    return mixed, (q, k, v, peaks, totals, mixed)


def _backward(plan: Plan, kept: Kept, d_mixed: Blocks) -> tuple[Blocks, Blocks, Blocks]:
    q, k, v, peaks, totals, mixed = kept
    d_sums = (d_mixed / totals).astype(q.dtype)
    d_totals = -(d_mixed.astype(jnp.float32) * mixed).sum(-1, keepdims=True) / totals
    # With the gradients of keys and values transposed, no block of scores has to be.
    q_t, d_sums_t = transposed(q, plan.platform), transposed(d_sums, plan.platform)

    def visit(sums: Sums, pair: Pair) -> tuple[Sums, None]:
        (i, j), (d_q, d_k_t, d_v_t) = pair, sums
        peak = 0.0 if plan.is_bounded else peaks[i]
        weights, pull_back = jax.vjp(
            lambda scores: jnp.exp(plan.masked(scores, pair) - peak), _dots(q[i], k[j])
        )
        [d_scores] = pull_back(_dots(d_sums[i], v[j]) + d_totals[i])
        return (
            _put(d_q, i, d_q[i] + _times(d_scores, k[j])),
            _put(d_k_t, j, d_k_t[j] + _times(q_t[i], d_scores)),
            _put(d_v_t, j, d_v_t[j] + _times(d_sums_t[i], weights)),
        ), None

    start = jax.tree.map(lambda x: jnp.zeros(x.shape, jnp.float32), (q, k.mT, v.mT))
    (d_q, d_k_t, d_v_t), _ = jax.lax.scan(visit, start, plan.pairs(len(q)))
    d_k, d_v = (transposed(x.astype(q.dtype), plan.platform) for x in (d_k_t, d_v_t))
    return d_q.astype(q.dtype), d_k, d_v


_attend.defvjp(_forward, _backward)


def _dots(a: Float[Array, "*lead m k"], b: Float[Array, "*lead n k"]) -> Float[Array, "*lead m n"]:
    return jnp.einsum("...mk,...nk->...mn", a, b, preferred_element_type=jnp.float32)


def _times(a: Float[Array, "*lead m k"], b: Float[Array, "*lead k n"]) -> Float[Array, "*lead m n"]:
    """In the narrower type of the two, and added up in float32."""
    dtype = min(a.dtype, b.dtype, key=lambda kind: kind.itemsize)
    return jnp.matmul(a.astype(dtype), b.astype(dtype), preferred_element_type=jnp.float32)


def _put(blocks: Blocks, index: Int[Array, ""], block: Float[Array, "*rest"]) -> Blocks:
    return jax.lax.dynamic_update_index_in_dim(blocks, block, index, 0)


# Attention over whole rows by the accelerators' own kernels. The queries come scaled.

Queries = Float[Array, "batch seq heads head_dim"]
Keys = Float[Array, "batch seq kv_heads head_dim"]

LANES = 128  # a TPU's tiles are this wide
SPLASH_BLOCKS = (512, 256, 128)


def cudnn(q: Queries, k: Keys, v: Keys, window: int) -> Queries:
    sides = (window, 0) if window < q.shape[1] - 1 else None
    return jax.nn.dot_product_attention(
        q, k, v, scale=1.0, is_causal=True, local_window_size=sides, implementation="cudnn"
    )


def splash(q: Queries, k: Keys, v: Keys, window: int, cap: float, interpret: bool) -> Queries:
    from jax.experimental.pallas.ops.tpu import splash_attention as library  # slow to import

    _, length, heads, head_dim = q.shape
    size = round_up(length, LANES)
    block = next(block for block in SPLASH_BLOCKS if size % block == 0)
    mask = library.LocalMask((size, size), window_size=(window, 0), offset=0)
    kernel = library.make_splash_mha_single_device(
        library.MultiHeadMask([mask] * heads),
        block_sizes=library.BlockSizes(
            block, block, block_q_dkv=block, block_kv_dkv=block, use_fused_bwd_kernel=True
        ),
        attn_logits_soft_cap=cap or None,
        interpret=interpret,
    )
    # No real token sees the later ones that fill a tile, and channels of 0 add nothing to a score.
    padding = (0, 0), (0, 0), (0, size - length), (0, -head_dim % LANES)
    mixed = jax.vmap(kernel)(*(jnp.pad(x.swapaxes(1, 2), padding) for x in (q, k, v)))
    return mixed[:, :, :length, :head_dim].swapaxes(1, 2)
