"""Samples the next token on the device: greedy, temperature, top-k and nucleus sampling (top-p).

Every row has its own settings, which are data and not constants, so one compiled program serves
them all. A small top-k samples from a shortlist of the likeliest tokens, and anything else from the
whole vocabulary. Work that no row asks for is skipped.
"""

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

SETTINGS = 7  # int32s, which `pack` makes for each request
SHORTLIST = 64  # a top-k up to this never looks at the rest of the vocabulary again


class Scores(NamedTuple):
    """The log-probabilities of the chosen token and then of the likeliest, and the latter's ids."""

    logprobs: Float[Array, "rows 1+top"]
    top_ids: Int[Array, "rows top"]


def pack(sampling: Sampling, seed: int) -> tuple[int, ...]:
    """Returns a request's settings as the bits of int32s. All zeros, as in padding, is greedy."""
    # Beyond these, logits / temperature would overflow or vanish, and no choice changes.
    temperature = min(max(sampling.temperature, 1e-9), 1e9) if sampling.temperature else 0
    top_p = max(sampling.top_p, 1e-9)
    floats = temperature, top_p, sampling.presence_penalty, sampling.frequency_penalty
    integers = seed, sampling.top_k, sampling.logprobs is not None
    packed = struct.pack("4fIii", *floats, *integers)
    return struct.unpack(f"{SETTINGS}i", packed)


def sample(
    logits: Logits, settings: Int[Array, "rows settings"], counts: Logits, positions: Tokens
) -> tuple[Tokens, Scores]:
    """Returns a token for each row, and the log-probabilities if any row asks for them.

    `counts` is how often the row has sampled each token, for the presence and frequency penalties.
    A row's random numbers depend on its seed and position alone, never on its neighbours.
    """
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
        lambda: _from_vocabulary(scaled, jnp.where(is_short[:, None], 0, top_k), top_p, keys),
    )
    tokens = jnp.where(is_short, _from_shortlist(scaled, top_k, top_p, keys), tokens)

    top = min(MOST_LOGPROBS, logits.shape[1])
    unasked = Scores(jnp.zeros((len(logits), 1 + top)), jnp.zeros((len(logits), top), jnp.int32))
    scores = jax.lax.cond(
        wants_logprobs.any(), lambda: _logprobs(logits, tokens, top), lambda: unasked
    )
    return tokens, scores


def read_logprobs(scores: Scores, top_counts: list[int | None]) -> list[Logprobs | None]:
    """Fetches each row's log-probabilities from the device, unless no row asked for any.

    `top_counts` is how many of the likeliest tokens each row asked for, if it asked at all.
    """
    if top_counts.count(None) == len(top_counts):
        return [None] * len(top_counts)
    all_logprobs = np.asarray(scores.logprobs).tolist()
    all_top_ids = np.asarray(scores.top_ids).tolist()
    rows: list[Logprobs | None] = []
    for count, logprobs, top_ids in zip(top_counts, all_logprobs, all_top_ids, strict=False):
        if count is None:
            rows.append(None)
        else:
            top = list(zip(top_ids[:count], logprobs[1:], strict=False))
            rows.append(Logprobs(logprobs[0], top))
    return rows


def _from_shortlist(logits: Logits, top_k: Column, top_p: Column, keys: Array) -> Tokens:
    """Samples from the SHORTLIST likeliest tokens, after top-k and top-p."""
    values, ids = _top(logits, min(SHORTLIST, logits.shape[1]))
    ranks = jnp.arange(values.shape[1])[None]
    values = jnp.where(ranks < top_k, values - values[:, :1], -jnp.inf)
    # The probability of all the likelier tokens together: a cumulative sum, as a matmul.
    likelier = jnp.matmul(jax.nn.softmax(values), 1.0 * (ranks > ranks.T), precision="highest")
    in_nucleus = (likelier < top_p) | (top_p == 1) | (ranks == 0)
    values = jnp.where(in_nucleus, values, -jnp.inf)
    return jnp.take_along_axis(ids, _draw(values, keys)[:, None], axis=1)[:, 0]


def _from_vocabulary(logits: Logits, top_k: Column, top_p: Column, keys: Array) -> Tokens:
    """Samples from the whole vocabulary, after top-k and top-p."""
    logits = logits - logits.max(-1, keepdims=True)
    logits = _keep_largest(logits, top_k > 0, lambda kept: kept.sum(-1, keepdims=True) >= top_k)
    probs = jax.nn.softmax(logits)
    has_top_p = (top_p < 1) & (top_p > 0)
    logits = _keep_largest(
        logits, has_top_p, lambda kept: (probs * kept).sum(-1, keepdims=True) >= top_p
    )

    # Gumbel noise for every token would cost more than all the rest. So a group of about √vocab
    # tokens is drawn, and then a member of it.
    rows, vocab = logits.shape
    size = 2 ** math.ceil(math.log2(vocab) / 2)
    padded = jnp.pad(logits, ((0, 0), (0, -vocab % size)), constant_values=-jnp.inf)
    groups = padded.reshape(rows, -1, size)
    key_pairs = jax.vmap(jax.random.split)(keys)
    group = _draw(jnp.log(jnp.exp(groups).sum(-1)), key_pairs[:, 0])
    return group * size + _draw(groups[jnp.arange(rows), group], key_pairs[:, 1])


def _keep_largest(
    logits: Logits,
    applies: Bool[Array, "rows 1"],
    is_enough: Callable[[Bool[Array, "rows vocab"]], Bool[Array, "rows 1"]],
) -> Logits:
    """Keeps the fewest of the largest logits that `is_enough` accepts, and sets the rest to −∞.

    Sorting a vocabulary is slow, so this finds the threshold by a binary search over its bits. The
    logits must all be 0 or less: the bits of floats with one sign are in the order of their size.
    """
    magnitude = jax.lax.bitcast_convert_type(jnp.abs(logits), jnp.int32)

    def decide_bit(index: int, threshold: Int[Array, "rows 1"]) -> Int[Array, "rows 1"]:
        candidate = threshold | (1 << (30 - index))
        return jnp.where(is_enough(magnitude < candidate), threshold, candidate)

    bits = jnp.where(applies.any(), 31, 0)
    threshold = jax.lax.fori_loop(0, bits, decide_bit, jnp.zeros(applies.shape, jnp.int32))
    return jnp.where(applies & (magnitude > threshold), -jnp.inf, logits)


def _top(logits: Logits, count: int) -> tuple[Float[Array, "rows top"], Int[Array, "rows top"]]:
    # If XLA merges a later slice into this, it ends up sorting the whole vocabulary.
    return jax.lax.optimization_barrier(jax.lax.top_k(logits, count))


def _draw(logits: Float[Array, "rows choices"], keys: Array) -> Tokens:
    return jax.vmap(jax.random.categorical)(keys, logits)


def _logprobs(logits: Logits, tokens: Tokens, top: int) -> Scores:
    logprobs = jax.nn.log_softmax(logits)
    values, ids = _top(logprobs, top)
    chosen = jnp.take_along_axis(logprobs, tokens[:, None], axis=1)
    return Scores(jnp.concatenate([chosen, values], axis=1), ids)
