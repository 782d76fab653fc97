"""The Llama family: the model of `--preset llama`, and of an imported Llama, SmolLM2 or Qwen.

Unlike nanochat's, it has weights in its RMSNorms and a SwiGLU MLP, and no value embeddings, x0,
smear or backout. Qwen2 adds biases to Q, K and V, and Qwen3 a QK norm with weights.

Stored runs name this file, so what it computes must not change. To build on it, copy it or import
from it, and pass your file to --experiment beside --preset llama.
"""

import math
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from nanochat_jax import UserError
from nanochat_jax.experiment import (
    GPT,
    Attention,
    Heads,
    Linear,
    ModelConfig,
    Stream,
    Table,
    attend,
    fan_in,
    probe,
    rms_norm,
    soft_cap,
    with_role,
)

Ids = Int[Array, "batch seq"]
zeros, normal = nnx.initializers.zeros, nnx.initializers.normal


@dataclass(frozen=True)
class Options:
    mlp_width: int = 0
    """The MLP's hidden size. 0: 8/3 of the width, rounded up to a multiple of 32."""
    tied: bool = False
    """Use the embedding table as the output head too."""
    attention_bias: Literal["none", "qkv", "all"] = "none"
    """Which of attention's projections have a bias. Qwen2 has qkv."""
    mlp_bias: bool = False
    """Give the MLP's projections a bias."""
    qk_norm: bool = False
    """Apply an RMSNorm with weights to each head's queries and keys, as Qwen3 does."""
    rope_factor: float = 1.0
    """RoPE scaling: slow the rotations down by this factor."""
    rope_wavelengths: tuple[float, float] = (0.0, 0.0)
    """Llama 3's scaling leaves wavelengths below the first alone, slows those above the second
    fully, and blends between them. 0 0: slow all, which is linear scaling."""

    def __post_init__(self) -> None:
        short, long = self.rope_wavelengths
        if self.mlp_width < 0 or self.rope_factor <= 0:
            raise UserError("options.mlp_width must be 0 or more, and rope_factor above 0.")
        if not (0 < short < long or short == long == 0):
            raise UserError("options.rope_wavelengths must rise from above 0, or be 0 0.")


class RMSNorm(nnx.Module):
    def __init__(self, channels: int, eps: float) -> None:
        self.gain, self.eps = nnx.Param(jnp.ones(channels)), eps

    def __call__(self, x: Float[Array, "*lead channels"]) -> Float[Array, "*lead channels"]:
        return rms_norm(x, self.eps) * jnp.broadcast_to(self.gain[...].astype(x.dtype), x.shape)


class BiasedLinear(Linear):
    def __init__(self, inputs: int, outputs: int, init: Any, rngs: nnx.Rngs) -> None:
        super().__init__(inputs, outputs, init, rngs)
        self.bias = nnx.Param(jnp.zeros(outputs))

    def __call__(self, x: Float[Array, "*lead inputs"]) -> Float[Array, "*lead outputs"]:
        y = super().__call__(x)
        return y + jnp.broadcast_to(self.bias[...].astype(y.dtype), y.shape)


def rope_frequencies(config: Any) -> Float[np.ndarray, "head_dim/2"]:
    """Returns the angle by which each pair of channels turns from one token to the next."""
    half = config.head_dim // 2
    frequencies = config.rope_base ** -(np.arange(half) / half)
    short, long = config.options.rope_wavelengths
    kept = np.interp(frequencies / math.tau, [1 / long, 1 / short], [0, 1]) if short else 0
    return frequencies * (kept + (1 - kept) / config.options.rope_factor)


def rope(x: Heads, positions: Ids, config: ModelConfig) -> Heads:
    """RoPE turns the halves (a, b) of a head into (a·cos − b·sin, b·cos + a·sin)."""
    frequencies = rope_frequencies(config).astype(np.float32)
    angles = positions[..., None, None].astype(jnp.float32) * frequencies[None, None, None]
    cos = jnp.concatenate([jnp.cos(angles), jnp.cos(angles)], -1).astype(x.dtype)
    sin = jnp.concatenate([-jnp.sin(angles), jnp.sin(angles)], -1).astype(x.dtype)
    cos, sin = jax.lax.optimization_barrier((cos, sin))  # or XLA redoes them for every head
    return x * cos + jnp.flip(x.reshape(*x.shape[:-1], 2, -1), -2).reshape(x.shape) * sin


class LlamaAttention(Attention):
    def __init__(self, config: Any, layer: int, rngs: nnx.Rngs) -> None:
        self.config, self.window = config, config.window(layer)
        width, head_dim, bias = config.width, config.head_dim, config.options.attention_bias
        into = Linear if bias == "none" else BiasedLinear
        self.query = into(width, config.heads * head_dim, fan_in(width), rngs)
        self.key = into(width, config.kv_heads * head_dim, fan_in(width), rngs)
        self.value = into(width, config.kv_heads * head_dim, fan_in(width), rngs)
        out_of = BiasedLinear if bias == "all" else Linear
        self.out = out_of(config.heads * head_dim, width, zeros, rngs)
        if config.options.qk_norm:
            self.query_norm = RMSNorm(head_dim, config.norm_eps)
            self.key_norm = RMSNorm(head_dim, config.norm_eps)

    def __call__(self, x: Stream, _: None, positions: Ids, cache: Any) -> tuple[Stream, Any]:  # type: ignore[override]
        config: Any = self.config
        by_head = (*x.shape[:2], -1, config.head_dim)
        q, k, v = (project(x).reshape(by_head) for project in (self.query, self.key, self.value))
        if config.options.qk_norm:
            q, k = self.query_norm(q), self.key_norm(k)
        q, k = rope(q, positions, config), rope(k, positions, config)
        cap = config.attention_cap
        mixed, cache = attend(q, k, v, positions, self.window, cap, cache, self.compute)
        return self.out(mixed.reshape(*x.shape[:2], -1)), cache


class SwiGLU(nnx.Module):
    def __init__(self, config: Any, rngs: nnx.Rngs) -> None:
        width = config.width
        hidden = config.options.mlp_width or 32 * math.ceil(8 / 3 * width / 32)
        linear = BiasedLinear if config.options.mlp_bias else Linear
        self.gate = linear(width, hidden, fan_in(width), rngs)
        self.up = linear(width, hidden, fan_in(width), rngs)
        self.down = linear(hidden, width, zeros, rngs)

    def __call__(self, x: Stream) -> Stream:
        return self.down(probe("units", nnx.silu(self.gate(x)) * self.up(x), "rms"))


class Block(nnx.Module):
    def __init__(self, config: ModelConfig, layer: int, rngs: nnx.Rngs) -> None:
        self.attention_norm = RMSNorm(config.width, config.norm_eps)
        self.attention = LlamaAttention(config, layer, rngs)
        self.mlp_norm = RMSNorm(config.width, config.norm_eps)
        self.mlp = SwiGLU(config, rngs)

    def __call__(self, x: Stream, _: None, positions: Ids, cache: Any) -> tuple[Stream, Any]:
        attended, cache = self.attention(self.attention_norm(x), None, positions, cache)
        x = x + attended
        return probe("residual", x + self.mlp(self.mlp_norm(x)), "rms"), cache


class Model(GPT):
    def __init__(self, config: Any, dtype: jnp.dtype, rngs: nnx.Rngs) -> None:
        self.config, self.dtype = config, dtype
        self.tied = config.options.tied
        width, vocab = config.width, config.padded_vocab_size
        if self.tied:  # the table then needs the scale and the learning rate of a head
            self.embedding = with_role(Table(vocab, width, normal(0.02), rngs), "head")
        else:
            self.embedding = Table(vocab, width, normal(0.8), rngs)
            self.head = Linear(width, vocab, normal(0.001), rngs)
        blocks: list[Any] = [Block(config, layer, rngs) for layer in range(config.depth)]
        self.blocks = nnx.List(blocks)
        self.norm = RMSNorm(width, config.norm_eps)

    def __call__(
        self, ids: Ids, previous_ids: Any = None, positions: Ids | None = None, cache: Any = None
    ) -> tuple[Stream, list[Any]]:
        if positions is None:
            positions = jnp.arange(ids.shape[1])[None]
        x, new_cache = self.embedding(ids, self.dtype), []
        for layer, block in enumerate(self.blocks):
            x, layer_cache = block(x, None, positions, cache[layer] if cache else None)
            if layer_cache is not None:
                new_cache.append(layer_cache)
        return self.norm(x), new_cache

    def logits(self, hidden: Float[Array, "*lead width"]) -> Float[Array, "*lead vocab"]:
        logits = self.embedding.as_head(hidden) if self.tied else self.head(hidden)
        logits = logits[..., : self.config.vocab_size].astype(jnp.float32)
        return soft_cap(logits, self.config.logit_cap)
