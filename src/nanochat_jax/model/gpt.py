"""nanochat's architecture, whole: a decoder-only transformer without biases or weights in norms.

It has rotary position embeddings (RoPE), QK norm, grouped-query attention (GQA) in sliding windows,
a squared-ReLU MLP and logit soft-capping. nanochat adds value embeddings, x0, smear and backout,
which the layers below explain. A `probe` only names a value for debugging, and returns it.

Axes: `batch` rows of `seq` tokens; a residual stream of `width` channels; `heads` query heads and
`kv_heads` key and value heads, each of `head_dim` channels; `vocab` tokens.
"""

import math

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from nanochat_jax.config import ModelConfig
from nanochat_jax.model.attention import attend
from nanochat_jax.model.kernels import Compute
from nanochat_jax.model.kernels.flash_attention import soft_cap
from nanochat_jax.model.kv_cache import LayerCache
from nanochat_jax.model.layers import Linear, Prepared, matmul
from nanochat_jax.model.probes import probe

Stream = Float[Array, "batch seq width"]
Heads = Float[Array, "batch seq heads head_dim"]
Ids = Int[Array, "batch seq"]
Initializer = jax.nn.initializers.Initializer

NO_TOKEN = -1  # the id before a sequence's first token
ACTIVATIONS = {"relu2": lambda x: jnp.square(nnx.relu(x)), "relu": nnx.relu, "gelu": nnx.gelu}


def rms_norm(x: Float[Array, "*lead channels"], eps: float) -> Float[Array, "*lead channels"]:
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + eps)).astype(x.dtype)


def norm(x: Stream, config: ModelConfig) -> Stream:
    if config.norm == "layer":
        x = x - x.mean(-1, keepdims=True)
    return rms_norm(x, config.norm_eps)


def rope(x: Heads, positions: Ids, base: float) -> Heads:
    """RoPE: rotates the halves (a, b) of each head into (a·cos + b·sin, b·cos − a·sin)."""
    half = x.shape[-1] // 2
    frequencies = base ** -(jnp.arange(half, dtype=jnp.float32) / half)
    angles = positions[..., None, None].astype(jnp.float32) * frequencies[None, None, None]
    cos = jnp.concatenate([jnp.cos(angles), jnp.cos(angles)], -1).astype(x.dtype)
    sin = jnp.concatenate([jnp.sin(angles), -jnp.sin(angles)], -1).astype(x.dtype)
    cos, sin = jax.lax.optimization_barrier((cos, sin))  # or XLA redoes them for every head
    swapped = jnp.flip(x.reshape(*x.shape[:-1], 2, half), -2).reshape(x.shape)
    return x * cos + swapped * sin


def uniform(low: float, high: float) -> Initializer:
    return lambda key, shape, *_: jax.random.uniform(key, shape, jnp.float32, low, high)


def fan_in(width: int, gain: float = 1.0) -> Initializer:
    """Draws weights with a standard deviation of gain / √width, uniformly, to avoid outliers."""
    bound = gain * math.sqrt(3 / width)
    return uniform(-bound, bound)


class Table(nnx.Module):
    """An embedding table, which holds a vector for each token."""

    compute = Compute()

    def __init__(self, rows: int, channels: int, init: Initializer, rngs: nnx.Rngs) -> None:
        self.table = nnx.Param(init(rngs.params(), (rows, channels), jnp.float32))
        self.prepared: Prepared | None = None  # the engine sets it

    def __call__(self, ids: Ids, dtype: DTypeLike) -> Float[Array, "batch seq channels"]:
        if self.prepared and self.prepared.stands_for(self.table):
            return self.prepared.rows(ids).astype(dtype)
        return self.table[...][ids].astype(dtype)  # [...] takes the array out of an nnx.Param

    def as_head(self, x: Float[Array, "*lead channels"]) -> Float[Array, "*lead rows"]:
        """For a model with tied embeddings: the product of `x` with each token's vector."""
        if self.prepared and self.prepared.stands_for(self.table):
            return self.prepared.multiply(x, self.compute.platform)
        return matmul(x, self.table[...].T, self.compute)


class Attention(nnx.Module):
    """Causal self-attention. It is GQA if there are fewer `kv_heads` than `heads`.

    Every second layer also gets value embeddings: `token_values`, looked up by the token's id
    alone, which a learned gate for each head adds to the values.
    """

    compute = Compute()  # the dtype and the kernels to use. `bind` in params.py sets it

    def __init__(self, config: ModelConfig, layer: int, rngs: nnx.Rngs) -> None:
        self.config = config
        self.window = config.window(layer)
        width, kv_width = config.width, config.kv_heads * config.head_dim
        self.query = Linear(width, width, fan_in(width), rngs)
        self.key = Linear(width, kv_width, fan_in(width), rngs)
        self.value = Linear(width, kv_width, fan_in(width), rngs)
        self.out = Linear(width, width, nnx.initializers.zeros, rngs)
        if config.value_table(layer):
            channels = config.value_gate_channels
            self.value_gate = Linear(channels, config.kv_heads, uniform(0, 0.02), rngs)

    def __call__(
        self,
        x: Stream,
        token_values: Float[Array, "batch seq kv_width"] | None,
        positions: Ids,
        cache: LayerCache | None,
    ) -> tuple[Stream, LayerCache | None]:
        config = self.config
        by_head = (*x.shape[:2], -1, config.head_dim)
        q, k, v = (project(x).reshape(by_head) for project in (self.query, self.key, self.value))
        if token_values is not None:
            gate = nnx.sigmoid(self.value_gate(x[..., : config.value_gate_channels]))
            gate = probe("gate", config.value_gate_scale * gate, "mean")
            v = v + gate[..., None] * token_values.reshape(by_head)
        largest_rms = math.inf  # of a head of q or k. A bound saves attention a pass
        if config.qk_norm != "off":
            # QK norm. "rms" gives q and k an RMS of qk_scale, and "unit" a length of √qk_scale.
            is_unit = config.qk_norm == "unit"
            gain = math.sqrt(config.qk_scale / config.head_dim) if is_unit else config.qk_scale
            q, k = gain * rms_norm(q, config.norm_eps), gain * rms_norm(k, config.norm_eps)
            largest_rms = gain
        if config.rope:  # a rotation keeps the norm, and in this order fewer arrays are written
            q, k = rope(q, positions, config.rope_base), rope(k, positions, config.rope_base)
        mixed, cache = attend(
            q, k, v, positions, self.window, config.attention_cap, cache, self.compute, largest_rms
        )
        return self.out(mixed.reshape(x.shape)), cache


class MLP(nnx.Module):
    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        self.activation = config.activation
        width, hidden = config.width, config.mlp_ratio * config.width
        self.up = Linear(width, hidden, fan_in(width, gain=0.4), rngs)
        self.down = Linear(hidden, width, nnx.initializers.zeros, rngs)

    def __call__(self, x: Stream) -> Stream:
        units = ACTIVATIONS[self.activation](self.up(x))
        # `probe` returns its value. With --monitor.probes it also logs a statistic, here "dead".
        return self.down(probe("units", units, "dead"))


class Block(nnx.Module):
    """A pre-norm transformer block: attention, then the MLP, each added to the stream."""

    def __init__(self, config: ModelConfig, layer: int, rngs: nnx.Rngs) -> None:
        self.config = config
        self.attention = Attention(config, layer, rngs)
        self.mlp = MLP(config, rngs)

    def __call__(
        self,
        x: Stream,
        token_values: Float[Array, "batch seq kv_width"] | None,
        positions: Ids,
        cache: LayerCache | None,
    ) -> tuple[Stream, LayerCache | None]:
        attended, cache = self.attention(norm(x, self.config), token_values, positions, cache)
        x = x + attended
        return probe("residual", x + self.mlp(norm(x, self.config)), "rms"), cache


class GPT(nnx.Module):
    """The model. Calling it gives the final hidden states, and `logits` applies the head."""

    compute = Compute()
    built_from: ModelConfig  # the run's settings. `bind` sets it, as it does any teacher's weights
    teacher_weights: dict[str, Array]

    def __init__(self, config: ModelConfig, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.config, self.dtype = config, dtype
        depth, width, vocab = config.depth, config.width, config.padded_vocab_size
        self.embedding = Table(vocab, width, nnx.initializers.normal(0.8), rngs)
        self.blocks = nnx.List([Block(config, layer, rngs) for layer in range(depth)])
        self.head = Linear(width, vocab, nnx.initializers.normal(0.001), rngs)
        kv_width = config.kv_heads * config.head_dim
        names = sorted({name for layer in range(depth) if (name := config.value_table(layer))})
        self.value_tables = nnx.Dict(
            {name: Table(vocab, kv_width, fan_in(width), rngs) for name in names}
        )
        if config.layer_scalars:
            # x0 is the embedded input. Before each block the stream is rescaled and a share of x0
            # is added back, by two learned scalars for that layer.
            self.resid_scales = nnx.Param(jnp.linspace(1.15, 1.05, depth))
            self.x0_scales = nnx.Param(jnp.linspace(0.20, 0.05, depth))
        if config.smear:
            # Smear adds a gated share of the previous token's embedding to each token's, so that
            # the first layer already sees pairs of tokens.
            self.smear_gate = Linear(config.smear_channels, 1, uniform(0, 0.02), rngs)
            self.smear_scale = nnx.Param(jnp.zeros((), jnp.float32))
        if config.backout:
            # Backout subtracts a share of the middle layer's output before the head, to remove
            # low-level features that the later layers needed but the prediction doesn't.
            self.backout_scale = nnx.Param(jnp.full((), 0.2, jnp.float32))

    def __call__(
        self,
        ids: Ids,
        previous_ids: Ids | None = None,
        positions: Ids | None = None,
        cache: list[LayerCache] | None = None,
    ) -> tuple[Stream, list[LayerCache]]:
        """Returns the final hidden states, and the KV cache with these tokens in it.

        By default each row is a sequence from its start. To continue one, give the id before
        each token (NO_TOKEN where there is none), the positions and the cache.
        """
        config, dtype = self.config, self.dtype
        if previous_ids is None:
            previous_ids = jnp.pad(ids[:, :-1], ((0, 0), (1, 0)), constant_values=NO_TOKEN)
        if positions is None:
            positions = jnp.arange(ids.shape[1])[None]

        x = x0 = self._embed(ids, previous_ids)
        new_cache = []
        for layer, block in enumerate(self.blocks):
            if config.layer_scalars:
                keep, add = self.resid_scales[layer], self.x0_scales[layer]
                x = keep.astype(dtype) * x + add.astype(dtype) * x0
            table = config.value_table(layer)
            token_values = self.value_tables[table](ids, dtype) if table else None
            x, layer_cache = block(x, token_values, positions, cache[layer] if cache else None)
            if layer_cache is not None:
                new_cache.append(layer_cache)
            if layer == config.depth // 2:
                middle = x
        if config.backout:
            x = x - self.backout_scale[...].astype(dtype) * middle
        return norm(x, config), new_cache

    def logits(self, hidden: Float[Array, "*lead width"]) -> Float[Array, "*lead vocab"]:
        """Applies the head and logit soft-capping, to only the positions that a caller needs."""
        logits = self.head(hidden)[..., : self.config.vocab_size].astype(jnp.float32)
        return soft_cap(logits, self.config.logit_cap)

    def _embed(self, ids: Ids, previous_ids: Ids) -> Stream:
        """Returns x0: the tokens' normalised embeddings, with smear."""
        x = norm(self.embedding(ids, self.dtype), self.config)
        if not self.config.smear:
            return x
        previous = norm(self.embedding(previous_ids, self.dtype), self.config)
        gate = nnx.sigmoid(self.smear_gate(x[..., : self.config.smear_channels]))
        gate = jnp.where((previous_ids == NO_TOKEN)[..., None], 0, probe("smear", gate, "mean"))
        return x + self.smear_scale[...].astype(self.dtype) * gate * previous
