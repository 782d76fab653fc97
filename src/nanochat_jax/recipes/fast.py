"""The model and the optimizer of `--preset fast`. docs/fast.md has the evidence for each idea.

A small transformer spends much of its training on learning what a lookup can tell it: what usually
follows the last two or three tokens, and what followed them earlier in the same text. This model
is handed both, and so gets by with less attention. With every option off, it is nanochat's.

Stored runs name this file, so what it computes must not change. To build on it, copy it or import
from it, and pass your file to --experiment.
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import Array, Float, Int

from nanochat_jax.experiment import (
    GPT,
    Block,
    Linear,
    ModelConfig,
    Stream,
    Table,
    fan_in,
    is_decoding,
    norm,
    probe,
    with_previous,
    with_role,
)

Ids = Int[Array, "batch seq"]
zeros, constant = nnx.initializers.zeros, nnx.initializers.constant

LONGEST_MATCH = 4  # tokens
LEAST_NGRAM_ROWS, NGRAM_ROWS_PER_TOKEN = 32_768, 8
HASH_MULTIPLIER = 0x9E3779B1  # 2³² over the golden ratio
TABLE_RATE, HEAD_RATE = 2.0, 0.28  # each is divided by √channels
SQUARES_BETA, COVARIANCE_BETA = 0.995, 0.98
WHITEN_EVERY, DAMPING = 10, 1e-3


@dataclass(frozen=True)
class Options:
    ngram_channels: int = 64
    """The width of the hashed n-gram embeddings. 0: off."""
    ngram_rows: int = 0
    """The rows of their table. 0: 8 for each token of the vocabulary, and at least 32,768."""
    copy: bool = True
    """Show the model what followed the last few tokens when they came up before."""
    taps: int = 2
    """How many earlier tokens a causal convolution before each MLP sees. 0: off."""
    key_shift: bool = True
    """Take half of each key's channels from the previous token."""
    attention_every: int = 2
    """Only every Nth layer has attention, counted back from the last."""
    rmsprop: bool = True
    """Train the tables and the head by RMSprop with one scale for each token, in place of AdamW."""
    whiten: bool = True
    """Before RMSprop, whiten the head's gradient, as one side of Shampoo does."""

    def __post_init__(self) -> None:
        if min(self.ngram_channels, self.ngram_rows, self.taps, self.attention_every - 1) < 0:
            raise ValueError("No option may be below 0, nor options.attention_every below 1.")


def earlier(ids: Ids, count: int) -> list[Ids]:
    """Returns the ids from 0, 1, … `count` tokens ago, and -1 before the first token."""
    past = with_previous(ids + 1, count) - 1
    return [past[:, count - age : count - age + ids.shape[1]] for age in range(count + 1)]


def longest_match(ids: Ids, context: int) -> tuple[Ids, Ids]:
    """Finds the latest place where the longest run of the last few tokens stood before.

    Returns the run's length, which is 0 if there is none, and the token that came next there.
    """
    reach = context if is_decoding() else 0
    text = with_previous(ids + 1, reach)  # 0 stands before the first token
    size = text.shape[1]
    padded = jnp.pad(text, ((0, 0), (LONGEST_MATCH, 0)))
    ago = [padded[:, LONGEST_MATCH - age :][:, :size] for age in range(LONGEST_MATCH + 1)]

    # The last axis is the place of the token to copy.
    places = jnp.arange(size)[None, None]
    distance = jnp.arange(reach, size)[None, :, None] - places
    matches = (distance >= 0) & (distance <= context - LONGEST_MATCH)
    lengths = jnp.zeros((), jnp.int32)
    for age in range(LONGEST_MATCH):
        here, there = ago[age][:, reach:, None], ago[age + 1][:, None]
        matches = matches & (here == there) & (there > 0)
        lengths = lengths + matches
    length, place = jnp.divmod((lengths * size + places).max(-1), size)
    return length, jnp.where(length > 0, jnp.take_along_axis(text, place, 1) - 1, 0)


class Copy(nnx.Module):
    """What an induction head would learn. Each length of match has its own weights."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        lengths, width = LONGEST_MATCH + 1, config.width
        self.scale = Table(lengths, width, constant(0.3), rngs)
        self.shift = Table(lengths, width, zeros, rngs)
        self.gate = Table(lengths, width, zeros, rngs)
        self.gate_offset = Table(lengths, 1, zeros, rngs)

    def hint(self, length: Ids, embedded: Stream) -> Stream:
        """Returns what to add to the input, given the embedding of the token to copy."""
        hint = self.scale(length, embedded.dtype) * embedded + self.shift(length, embedded.dtype)
        return jnp.where(length[..., None] > 0, hint, 0)

    def boost(self, length: Ids, hidden: Stream, direction: Stream) -> Stream:
        """Returns what to add to the output: some of the `direction` that raises that logit."""
        gate = (hidden * self.gate(length, hidden.dtype)).sum(-1, keepdims=True)
        gate = gate * hidden.shape[-1] ** -0.5 + self.gate_offset(length, hidden.dtype)
        return jnp.where(length[..., None] > 0, 0.3 * gate * direction, 0)


class NGrams(nnx.Module):
    """Hashed n-gram embeddings, which are added before every layer and before the head."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        options: Any = config.options
        rows = options.ngram_rows or max(LEAST_NGRAM_ROWS, NGRAM_ROWS_PER_TOKEN * config.vocab_size)
        channels = options.ngram_channels * (3 if options.copy else 2)
        self.hashed = Table(rows, options.ngram_channels, zeros, rngs)
        self.project = with_role(Linear(channels, config.width, fan_in(channels), rngs), "matrices")
        self.scales = nnx.Param(jnp.full(config.depth + 1, 0.1))
        self.gates = nnx.Param(jnp.zeros((config.depth + 1, config.width)), role="vectors")

    def __call__(self, ids: Ids, copied: Ids | None, dtype: Any) -> Stream:
        """Looks up the bigram, the trigram, and the pair of this token and the one to copy."""

        def extended(state: Array, token: Ids) -> Array:
            return (state ^ (state >> 15) ^ token.astype(jnp.uint32)) * jnp.uint32(HASH_MULTIPLIER)

        _, previous, before_that = earlier(ids, 2)
        unigram = extended(jnp.uint32(1), ids)
        bigram = extended(unigram, previous)
        hashes = [bigram, extended(bigram, before_that)]
        if copied is not None:
            hashes.append(extended(unigram + 1, copied))
        rows = (jnp.stack(hashes, -1) >> 8) % len(self.hashed.table)  # the high bits mix best
        return self.project(self.hashed(rows.astype(jnp.int32), dtype).reshape(*ids.shape, -1))

    def add(self, x: Stream, ngrams: Stream, layer: int) -> Stream:
        """A gate lets the stream refuse an n-gram that doesn't suit it, or a hash collision."""
        scale, weights = self.scales[layer].astype(x.dtype), self.gates[layer].astype(x.dtype)
        gate = 2 * nnx.sigmoid(0.1 * (x * weights[None, None]).sum(-1, keepdims=True))
        return x + scale * gate * ngrams


class ShiftedKey(Linear):
    """A key that tells of two tokens lets a single layer of attention do induction."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        width = config.width
        super().__init__(width, config.kv_heads * config.head_dim, fan_in(width), rngs)
        self.frequencies = config.head_dim // 2

    def __call__(self, x: Stream) -> Float[Array, "batch seq kv_width"]:
        keys = super().__call__(x)
        # RoPE hardly turns these channels, so they don't tell where they are from.
        is_slow = jnp.arange(keys.shape[-1]) % self.frequencies >= self.frequencies // 2
        return jnp.where(is_slow[None, None], with_previous(keys, 1)[:, :-1], keys)


class FastBlock(Block):
    def __init__(self, config: ModelConfig, layer: int, rngs: nnx.Rngs) -> None:
        super().__init__(config, layer, rngs)
        options: Any = config.options
        if not has_attention(config, layer):
            del self.attention
        elif options.key_shift:
            self.attention.key = ShiftedKey(config, rngs)
        if options.taps:
            self.taps = nnx.Param(jnp.zeros((options.taps, config.width)), role="vectors")

    def __call__(
        self, x: Stream, token_values: Any, positions: Ids, cache: Any
    ) -> tuple[Stream, Any]:
        if hasattr(self, "attention"):
            attended, cache = self.attention(norm(x, self.config), token_values, positions, cache)
            x = x + attended
        mixed = norm(x, self.config)
        if hasattr(self, "taps"):
            taps = self.taps[...].astype(x.dtype)
            past = with_previous(mixed, len(taps))
            for index, tap in enumerate(taps):
                mixed = mixed + tap[None, None] * past[:, index : index + x.shape[1]]
        return probe("residual", x + self.mlp(mixed), "rms"), cache


def has_attention(config: ModelConfig, layer: int) -> bool:
    options: Any = config.options
    return (config.depth - 1 - layer) % options.attention_every == 0


def value_table(config: ModelConfig, layer: int) -> str | None:
    return config.value_table(layer) if has_attention(config, layer) else None


class Model(GPT):
    def __init__(self, config: ModelConfig, dtype: Any, rngs: nnx.Rngs) -> None:
        super().__init__(config, dtype, rngs)
        options: Any = config.options
        layers = range(config.depth)
        self.blocks = nnx.List([FastBlock(config, layer, rngs) for layer in layers])
        for name in set(self.value_tables) - {value_table(config, layer) for layer in layers}:
            del self.value_tables[name]
        self.copy = with_role(Copy(config, rngs), "vectors") if options.copy else None
        self.ngrams = NGrams(config, rngs) if options.ngram_channels else None

    def __call__(
        self, ids: Ids, previous_ids: Any = None, positions: Any = None, cache: Any = None
    ) -> tuple[Stream, list[Any]]:
        config, dtype = self.config, self.dtype
        if previous_ids is None:
            previous_ids = earlier(ids, 1)[1]
        if positions is None:
            positions = jnp.arange(ids.shape[1])[None]

        x0, copied = self._embed(ids, previous_ids), None
        if self.copy:
            length, copied = longest_match(ids, config.context)
            x0 = x0 + self.copy.hint(length, norm(self.embedding(copied, dtype), config))
        if self.ngrams:
            ngrams = self.ngrams(ids, copied, dtype)

        x, new_cache = x0, []
        for layer, block in enumerate(self.blocks):
            if config.layer_scalars:
                keep, add = self.resid_scales[layer], self.x0_scales[layer]
                x = keep.astype(dtype) * x + add.astype(dtype) * x0
            if self.ngrams:
                x = self.ngrams.add(x, ngrams, layer)
            table = value_table(config, layer)
            token_values = self.value_tables[table](ids, dtype) if table else None
            x, layer_cache = block(x, token_values, positions, cache[layer] if cache else None)
            if layer_cache is not None:
                new_cache.append(layer_cache)
            if layer == config.depth // 2:
                middle = x

        if config.backout:
            x = x - self.backout_scale[...].astype(dtype) * middle
        if self.ngrams:
            x = self.ngrams.add(x, ngrams, config.depth)
        x = norm(x, config)
        if self.copy and copied is not None:
            x = x + self.copy.boost(length, x, self._head_direction(copied))
        return x, new_cache

    def _head_direction(self, tokens: Ids) -> Stream:
        columns = self.head.kernel[...].T[tokens]
        if self.head.adapter:  # so that merging a LoRA adapter changes nothing
            down, up = self.head.adapter
            columns = columns + up.T[tokens] @ down.T
        return norm(jax.lax.stop_gradient(columns), self.config).astype(self.dtype)


def optimizer(options: Options) -> dict[str, optax.GradientTransformation]:
    if not options.rmsprop:
        return {}
    head = rmsprop_by_token(HEAD_RATE, channel_axis=0)
    return {
        "embedding": rmsprop_by_token(TABLE_RATE, channel_axis=1),
        "value_tables": rmsprop_by_token(TABLE_RATE, channel_axis=1),
        "head": optax.chain(whiten(), head) if options.whiten else head,
    }


def rmsprop_by_token(rate: float, channel_axis: int) -> optax.GradientTransformation:
    """Keeps one number for each token, where AdamW keeps two for each weight."""

    def init(params: Any) -> Any:
        return jnp.zeros(()), jax.tree.map(lambda w: jnp.zeros(w.shape[1 - channel_axis]), params)

    def update(grads: Any, state: Any, _: Any = None) -> Any:
        step = state[0] + 1
        latest = jax.tree.map(lambda grad: jnp.mean(grad * grad, channel_axis), grads)
        squares = optax.incremental_update(state[1], latest, SQUARES_BETA)

        def scaled(grad: Float[Array, "m n"], square: Float[Array, "tokens"]) -> Array:
            rms = jnp.sqrt(square / (1 - SQUARES_BETA**step)) + 1e-12
            return grad * jnp.expand_dims(
                -rate / grad.shape[channel_axis] ** 0.5 / rms, channel_axis
            )

        return jax.tree.map(scaled, grads, squares), (step, squares)

    return optax.GradientTransformation(init, update)


def whiten() -> optax.GradientTransformation:
    """Multiplies a gradient by the inverse square root of its channels' covariance.

    A few directions dominate the hidden states, and would take up nearly all of the head's update.
    """

    def init(params: Any) -> Any:
        identity = jax.tree.map(lambda w: jnp.eye(len(w)), params)
        return jnp.zeros((), jnp.int32), optax.tree.zeros_like(identity), identity

    def inverse_root(covariance: Float[Array, "width width"]) -> Float[Array, "width width"]:
        values, vectors = jnp.linalg.eigh(covariance / (jnp.diag(covariance).mean() + 1e-30))
        return (vectors * jax.lax.rsqrt(jnp.maximum(values, 0) + DAMPING)[None]) @ vectors.T

    def update(grads: Any, state: Any, _: Any = None) -> Any:
        step, covariance, root = state
        covariance = jax.tree.map(lambda c, g: COVARIANCE_BETA * c + g @ g.T, covariance, grads)
        root = jax.lax.cond(
            step % WHITEN_EVERY == 0, lambda: jax.tree.map(inverse_root, covariance), lambda: root
        )
        return jax.tree.map(jnp.matmul, root, grads), (step + 1, covariance, root)

    return optax.GradientTransformation(init, update)
