"""Attention over whole rows by the accelerators' own kernels. The queries come scaled."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from nanochat_jax.config import round_up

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
