"""Gated linear attention in place of softmax attention, in every layer without value embeddings.

nanochat pretrain --experiment examples/linear_attention.py ...

Each head keeps a matrix, which forgets a little at each token and adds the token's key times its
value. Training computes all positions at once, and decoding carries that matrix along.
"""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from nanochat_jax.experiment import (
    GPT,
    Heads,
    Linear,
    ModelConfig,
    Stream,
    fan_in,
    is_decoding,
    recurrence,
    rms_norm,
)


def step(memory: Float[Array, "batch heads size size"], token: tuple) -> tuple[Array, Array]:
    q, k, v, log_keep = token
    memory = jnp.exp(log_keep)[..., None, None] * memory + k[..., None] * v[..., None, :]
    return memory, jnp.einsum("bhk,bhkv->bhv", q, memory)


def all_at_once(q: Heads, k: Heads, v: Heads, log_keep: Float[Array, "batch seq heads"]) -> Heads:
    kept = jnp.cumsum(log_keep, axis=1).swapaxes(1, 2)
    is_past = jnp.tri(q.shape[1], dtype=bool)[None, None]
    decay = jnp.exp(jnp.where(is_past, kept[..., None] - kept[..., None, :], -jnp.inf))
    return jnp.einsum("bhts,bshv->bthv", jnp.einsum("bthk,bshk->bhts", q, k) * decay, v)


class LinearAttention(nnx.Module):
    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        self.config, width = config, config.width
        self.query = Linear(width, width, fan_in(width), rngs)
        self.key = Linear(width, width, fan_in(width), rngs)
        self.value = Linear(width, width, fan_in(width), rngs)
        self.forget = Linear(width, config.heads, fan_in(width), rngs)
        self.out = Linear(width, width, nnx.initializers.zeros, rngs)

    def __call__(self, x: Stream, token_values: None, positions: Array, cache: object) -> tuple:
        heads, size, eps = self.config.heads, self.config.head_dim, self.config.norm_eps
        by_head = (*x.shape[:2], heads, size)
        projections = self.query, self.key, self.value
        q, k, v = (project(x).reshape(by_head).astype(jnp.float32) for project in projections)
        log_keep = nnx.log_sigmoid(self.forget(x).astype(jnp.float32) + 3)
        tokens = rms_norm(q, eps) / size, rms_norm(k, eps), v, log_keep
        if is_decoding():
            mixed = recurrence(step, jnp.zeros((len(x), heads, size, size)), tokens)
        else:
            mixed = all_at_once(*tokens)
        return self.out(mixed.reshape(x.shape).astype(x.dtype)), cache


class Model(GPT):
    def __init__(self, config: ModelConfig, dtype: jnp.dtype, rngs: nnx.Rngs) -> None:
        super().__init__(config, dtype, rngs)
        for layer, block in enumerate(self.blocks):
            if not config.value_table(layer):
                block.attention = LinearAttention(config, rngs)
