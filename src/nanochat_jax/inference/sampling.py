"""Choosing the next token, on the device. Work that no row asks for is skipped."""

import math
import struct
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from nanochat_jax.config import MOST_LOGPROBS, Sampling
from nanochat_jax.inference.reply import Logprobs

Logits = Float[Array, "rows vocab"]
Column = Float[Array, "rows 1"]
Tokens = Int[Array, "rows"]

SETTINGS = 7
SHORTLIST = 64  # a top-k up to this never looks at the rest of the vocabulary again


class Scores(NamedTuple):
    """The log-probabilities of the chosen token and then of the likeliest, and the latter's ids."""

    logprobs: Float[Array, "rows 1+top"]
    top_ids: Int[Array, "rows top"]


def pack(sampling: Sampling, seed: int) -> tuple[int, ...]:
    """A request's settings as the bits of int32s. All zeros, as in padding, is greedy."""
    # Beyond these, logits / temperature would overflow or vanish, and no choice changes.
    temperature = min(max(sampling.temperature, 1e-9), 1e9) if sampling.temperature else 0
    top_p = max(sampling.top_p, 1e-9)
    floats = temperature, top_p, sampling.presence_penalty, sampling.frequency_penalty
    packed = struct.pack("4fIii", *floats, seed, sampling.top_k, sampling.logprobs is not None)
    return struct.unpack(f"{SETTINGS}i", packed)


def sample(
    logits: Logits, settings: Int[Array, "rows settings"], counts: Logits, positions: Tokens
) -> tuple[Tokens, Scores]:
    """A row's random numbers depend on its seed and position alone, never on its neighbours."""
    floats = jax.lax.bitcast_convert_type(settings[:, :4], jnp.float32)
    temperature, top_p, presence, frequency = jnp.split(floats, 4, axis=1)
    seed, top_k, wants_logprobs = jnp.split(settings[:, 4:], 3, axis=1)
    key_data = jnp.concatenate([seed, positions[:, None]], axis=1).astype(jnp.uint32)
    keys = jax.random.wrap_key_data(key_data, impl="threefry2x32")

    is_greedy = temperature == 0
    penalised = logits - presence * (counts > 0) - frequency * counts
    scaled = penalised / jnp.where(is_greedy, 1, temperature)
    top_k = jnp.where(is_greedy, 1, top_k)
    is_short = ((top_k > 0) & (top_k <= SHORTLIST))[:, 0]
    tokens = jax.lax.cond(
        is_short.all(),
        lambda: jnp.zeros(len(logits), jnp.int32),
        lambda: _from_all(scaled, jnp.where(is_short[:, None], 0, top_k), top_p, keys),
    )
    tokens = jnp.where(is_short, _from_shortlist(scaled, top_k, top_p, keys), tokens)
    top = min(MOST_LOGPROBS, logits.shape[1])
    unasked = Scores(jnp.zeros((len(logits), 1 + top)), jnp.zeros((len(logits), top), jnp.int32))
    scores = jax.lax.cond(
        wants_logprobs.any(), lambda: _score(logits, tokens, top), lambda: unasked
    )
    return tokens, scores


def read_logprobs(scores: Scores, wanted: list[int | None]) -> list[Logprobs | None]:
    """`wanted` is how many of the likeliest tokens each row asked for, if it asked at all."""
    if wanted.count(None) == len(wanted):
        return [None] * len(wanted)
    logprobs, top_ids = (np.asarray(array).tolist() for array in scores)
    return [
        None if top is None else Logprobs(row[0], list(zip(ids[:top], row[1:], strict=False)))
        for top, row, ids in zip(wanted, logprobs, top_ids, strict=False)
    ]


def _from_shortlist(logits: Logits, top_k: Column, top_p: Column, keys: Array) -> Tokens:
    values, ids = _top(logits, min(SHORTLIST, logits.shape[1]))
    ranks = jnp.arange(values.shape[1])[None]
    values = jnp.where(ranks < top_k, values - values[:, :1], -jnp.inf)
    likelier = jnp.matmul(jax.nn.softmax(values), 1.0 * (ranks > ranks.T), precision="highest")
    values = jnp.where((likelier < top_p) | (top_p == 1) | (ranks == 0), values, -jnp.inf)
    return jnp.take_along_axis(ids, _draw(values, keys)[:, None], axis=1)[:, 0]


def _from_all(logits: Logits, top_k: Column, top_p: Column, keys: Array) -> Tokens:
    logits = logits - logits.max(-1, keepdims=True)
    logits = _keep(logits, top_k > 0, lambda kept: kept.sum(-1, keepdims=True) >= top_k)
    chances = jax.nn.softmax(logits)
    is_cut = (top_p < 1) & (top_p > 0)
    logits = _keep(logits, is_cut, lambda kept: (chances * kept).sum(-1, keepdims=True) >= top_p)
    # Noise for every token would cost more than the rest. A group is drawn, and then a member.
    rows, vocab = logits.shape
    size = 2 ** math.ceil(math.log2(vocab) / 2)
    padded = jnp.pad(logits, ((0, 0), (0, -vocab % size)), constant_values=-jnp.inf)
    groups, halves = padded.reshape(rows, -1, size), jax.vmap(jax.random.split)(keys)
    group = _draw(jnp.log(jnp.exp(groups).sum(-1)), halves[:, 0])
    return group * size + _draw(groups[jnp.arange(rows), group], halves[:, 1])


def _keep(
    logits: Logits,
    applies: Bool[Array, "rows 1"],
    is_enough: Callable[[Bool[Array, "rows vocab"]], Bool[Array, "rows 1"]],
) -> Logits:
    """Keeps the fewest of the largest logits, all 0 or less, that are enough.

    Sorting a vocabulary is slow, so this finds the cut bit by bit: the bits of floats with one sign
    are in the order of their size.
    """
    depth = jax.lax.bitcast_convert_type(jnp.abs(logits), jnp.int32)

    def settle(index: int, cut: Int[Array, "rows 1"]) -> Int[Array, "rows 1"]:
        trial = cut | (1 << (30 - index))
        return jnp.where(is_enough(depth < trial), cut, trial)

    bits = jnp.where(applies.any(), 31, 0)
    cut = jax.lax.fori_loop(0, bits, settle, jnp.zeros(applies.shape, jnp.int32))
    return jnp.where(applies & (depth > cut), -jnp.inf, logits)


def _top(logits: Logits, count: int) -> tuple[Float[Array, "rows top"], Int[Array, "rows top"]]:
    # If XLA merges a later slice into this, it ends up sorting the whole vocabulary.
    return jax.lax.optimization_barrier(jax.lax.top_k(logits, count))


def _draw(logits: Float[Array, "rows choices"], keys: Array) -> Tokens:
    return jax.vmap(jax.random.categorical)(keys, logits)


def _score(logits: Logits, tokens: Tokens, top: int) -> Scores:
    logprobs = jax.nn.log_softmax(logits)
    values, ids = _top(logprobs, top)
    chosen = jnp.take_along_axis(logprobs, tokens[:, None], axis=1)
    return Scores(jnp.concatenate([chosen, values], axis=1), ids)
