"""Samples the next token on the device: greedy, temperature, top-k, nucleus (top-p) and min-p.

Every row has its own settings, which are data and not constants. A small top-k, as by default, and
greedy decoding take a shortlist of the likeliest tokens, inside the engine's step. The rest is in
small programs that follow the step only if a row asks for them: penalties, biases and a grammar's
mask, sampling from the whole vocabulary, and log-probabilities. The host decides that, since it
would have to wait for a GPU at every conditional and at every turn of a loop.

A row's random numbers depend on its seed and position alone, never on its neighbours.
"""

import math
import struct
from collections.abc import Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt8

from nanochat_jax.config import MOST_LOGPROBS, Sampling
from nanochat_jax.inference.reply import Logprobs
from nanochat_jax.inference.scheduler import Request

Logits = Float[Array, "rows vocab"]
Column = Float[Array, "rows 1"]
Tokens = Int[Array, "rows"]

SETTINGS = 6  # int32s, which `pack` makes for each request
LARGE_VOCABULARY = 2**14
SHORTLIST = 64  # a top-k up to this never looks at the rest of the vocabulary again


class Scores(NamedTuple):
    """The log-probabilities of the chosen token and then of the likeliest, and the latter's ids."""

    logprobs: Float[Array, "rows 1+top"]
    top_ids: Int[Array, "rows top"]


class Batch(NamedTuple):
    """What there is to sample from."""

    logits: Logits
    settings: Int[Array, "rows settings"]
    positions: Int[Array, "rows"]  # of the tokens to be sampled


class Adjustments(NamedTuple):
    """What changes the logits before sampling. A set of tokens has one bit for each."""

    bias: Float[np.ndarray, "rows vocab"]  # logit_bias, less the presence and frequency penalties
    repeated: UInt8[np.ndarray, "rows vocab/8"]  # the tokens that the repetition penalty is for
    banned: UInt8[np.ndarray, "rows vocab/8"]  # by a grammar

    @classmethod
    def neutral(cls, rows: int, vocab: int) -> Self:
        repeated, banned = np.zeros((2, rows, -(-vocab // 8)), np.uint8)
        return cls(np.zeros((rows, vocab), np.float32), repeated, banned)


class Settings(NamedTuple):
    """Each row's settings, on the device."""

    temperature: Column
    top_k: Column
    top_p: Column
    min_p: Column
    repetition_penalty: Column
    keys: Array


class Needs(NamedTuple):
    """What some row of a batch asks for, beyond the shortlist."""

    vocabulary: bool = False
    cut: bool = False  # of the whole vocabulary, by top-k or top-p
    logprobs: bool = False
    adjustments: bool = False

    @classmethod
    def of(cls, requests: Sequence[Request]) -> Self:
        vocabulary = cut = logprobs = adjustments = False
        for request in requests:
            row = request.sampling
            if row.temperature and not 0 < row.top_k <= SHORTLIST:
                vocabulary = True
                cut |= row.top_k > 0 or row.top_p < 1
            logprobs |= row.logprobs is not None
            adjustments |= request.steering is not None
        return cls(vocabulary, cut, logprobs, adjustments)


# Between them, these run every program that `finish` has.
ALL_NEEDS = Needs(vocabulary=True), Needs(True, True, True, True)


def pack(sampling: Sampling, seed: int) -> tuple[int, ...]:
    """Returns a request's settings as the bits of int32s. All zeros, as in padding, is greedy."""
    # Beyond these, logits / temperature would overflow or vanish, and no choice changes.
    temperature = min(max(sampling.temperature, 1e-9), 1e9) if sampling.temperature else 0
    top_p = max(sampling.top_p, 1e-9)
    floats = temperature, top_p, sampling.min_p, sampling.repetition_penalty
    packed = struct.pack("4fIi", *floats, seed, sampling.top_k)
    return struct.unpack(f"{SETTINGS}i", packed)


def from_shortlist(batch: Batch, platform: str) -> Tokens:
    """Samples from each row's SHORTLIST likeliest tokens, after top-k, top-p and min-p."""
    temperature, top_k, top_p, min_p, _, keys = _unpack(batch)
    values, ids = _top(batch.logits / temperature, SHORTLIST, platform)
    ranks = jnp.arange(values.shape[1])[None]
    values = jnp.where(ranks < top_k, values - values[:, :1], -jnp.inf)
    # The probability of all the likelier tokens together: a cumulative sum, as a matmul.
    likelier = jnp.matmul(jax.nn.softmax(values), 1.0 * (ranks > ranks.T), precision="highest")
    in_nucleus = (likelier < top_p) | (top_p == 1) | (ranks == 0)
    values = jnp.where(in_nucleus & (values >= jnp.log(min_p)), values, -jnp.inf)
    return jnp.take_along_axis(ids, _draw(values, keys)[:, None], axis=1)[:, 0]


def finish(
    batch: Batch, adjustments: Adjustments | None, tokens: Tokens, needs: Needs, platform: str
) -> tuple[Tokens, Scores | None]:
    """Takes the shortlist's tokens, and starts the programs for whatever else the rows ask for."""
    logits = batch.logits
    if adjustments:
        batch, tokens = adjust(batch, adjustments, platform)
    if needs.vocabulary:
        tokens = from_vocabulary(batch, tokens, scale(batch) if needs.cut else None, platform)
    return tokens, score(logits, tokens, platform) if needs.logprobs else None


@jax.jit(static_argnums=2)
def adjust(batch: Batch, adjustments: Adjustments, platform: str) -> tuple[Batch, Tokens]:
    """Applies the penalties, the biases and the bans, and samples from the shortlist anew."""
    logits, penalty = batch.logits, _unpack(batch).repetition_penalty
    is_repeated, is_banned = (
        jnp.unpackbits(bits, 1, logits.shape[1], "little") > 0 for bits in adjustments[1:]
    )
    logits = jnp.where(is_repeated, logits * jnp.where(logits > 0, 1 / penalty, penalty), logits)
    batch = batch._replace(logits=jnp.where(is_banned, -jnp.inf, logits + adjustments.bias))
    return batch, from_shortlist(batch, platform)


@jax.jit
def scale(batch: Batch) -> Logits:
    """The logits over the temperature, less their largest."""
    logits = batch.logits / _unpack(batch).temperature
    return logits - logits.max(-1, keepdims=True)


@jax.jit(static_argnums=3)
def from_vocabulary(batch: Batch, tokens: Tokens, to_cut: Logits | None, platform: str) -> Tokens:
    """Samples anew, from the whole vocabulary, in the rows that the shortlist is too short for.

    Top-k and top-p need the result of `scale` from a program of its own. In this one XLA would
    compute it anew for each use, and the last token to be kept could round past its own threshold.
    """
    _, top_k, top_p, min_p, _, keys = _unpack(batch)
    is_wide = (top_k == 0) | (top_k > SHORTLIST)
    logits = scale(batch) if to_cut is None else to_cut
    if to_cut is not None:
        ones = jnp.ones(logits.shape, jnp.int32)
        logits = _keep_largest(logits, is_wide & (top_k > 0), ones, top_k, platform)
        probs = jax.nn.softmax(logits)
        logits = _keep_largest(logits, is_wide & (top_p < 1), probs, top_p, platform)
    # The likeliest token has 0 here, give or take a rounding, and must stay at a min-p of 1.
    logits = jnp.where(logits >= jnp.minimum(jnp.log(min_p), -1e-3), logits, -jnp.inf)

    # Gumbel noise for every token would cost more than all the rest. So a group of about √vocab
    # tokens is drawn, and then a member of it.
    groups = _in_groups(logits, math.sqrt(logits.shape[1]))
    key_pairs = jax.vmap(jax.random.split)(keys)
    group = _draw(jnp.log(jnp.exp(groups).sum(-1)), key_pairs[:, 0])
    member = _draw(groups[jnp.arange(len(groups)), group], key_pairs[:, 1])
    return jnp.where(is_wide[:, 0], group * groups.shape[2] + member, tokens)


@jax.jit(static_argnums=2)
def score(logits: Logits, tokens: Tokens, platform: str) -> Scores:
    logprobs = jax.nn.log_softmax(logits)
    values, ids = _top(logprobs, MOST_LOGPROBS, platform)
    chosen = jnp.take_along_axis(logprobs, tokens[:, None], axis=1)
    return Scores(jnp.concatenate([chosen, values], axis=1), ids)


def read_logprobs(scores: Scores, top_counts: list[int | None]) -> list[Logprobs | None]:
    """Fetches each row's log-probabilities from the device.

    `top_counts` is how many of the likeliest tokens each row asked for, if it asked at all.
    """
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


def _unpack(batch: Batch) -> Settings:
    """Undoes `pack`. Greedy decoding becomes a top-k of 1."""
    floats = jax.lax.bitcast_convert_type(batch.settings[:, :4], jnp.float32)
    temperature, top_p, min_p, repetition_penalty = jnp.split(floats, 4, axis=1)
    seed, top_k = jnp.split(batch.settings[:, 4:], 2, axis=1)
    key_data = jnp.concatenate([seed, batch.positions[:, None]], axis=1).astype(jnp.uint32)
    keys = jax.random.wrap_key_data(key_data, impl="threefry2x32")
    is_greedy = temperature == 0
    temperature, top_k = (jnp.where(is_greedy, 1, column) for column in (temperature, top_k))
    return Settings(temperature, top_k, top_p, min_p, repetition_penalty, keys)


def _keep_largest(
    logits: Logits, applies: Bool[Array, "rows 1"], shares: Logits, enough: Column, platform: str
) -> Logits:
    """Keeps the fewest of the largest logits whose shares add up to `enough`. The rest become −∞.

    Sorting a vocabulary is slow, so this searches for the threshold, a few of its bits at each
    turn. The logits must all be 0 or less: the bits of floats with one sign are in the order of
    their size.
    """
    magnitude = jax.lax.bitcast_convert_type(jnp.abs(logits), jnp.uint32)
    bits = 1 if platform == "cpu" else 4  # an accelerator pays more for a turn than for its work
    digits = jnp.arange(1, 2**bits, dtype=jnp.uint32)[None]

    def decide_bits(turn: int, threshold: Int[Array, "rows 1"]) -> Int[Array, "rows 1"]:
        shift = jnp.uint32(32 - bits * (turn + 1))
        candidates = threshold | (digits << shift)
        kept = (shares[:, None] * (magnitude[:, None] < candidates[..., None])).sum(-1)
        return threshold | ((kept < enough).sum(-1, jnp.uint32, keepdims=True) << shift)

    zeros = jnp.zeros(applies.shape, jnp.uint32)
    if platform == "cpu":  # where a loop can be skipped. It starts after the sign bit
        threshold = jax.lax.fori_loop(1, jnp.where(applies.any(), 32, 1), decide_bits, zeros)
    else:
        threshold = jax.lax.fori_loop(0, 32 // bits, decide_bits, zeros, unroll=True)
    return jnp.where(applies & (magnitude > threshold), -jnp.inf, logits)


def _top(
    logits: Logits, count: int, platform: str
) -> tuple[Float[Array, "rows top"], Int[Array, "rows top"]]:
    """Returns the largest logits of each row, and their ids. Among equals the lowest id wins."""
    rows, vocab = logits.shape
    count = min(count, vocab)
    if platform == "tpu" or (platform == "cpu" and vocab < LARGE_VOCABULARY):
        # If XLA merges a later slice into this, it ends up sorting the whole vocabulary.
        return jax.lax.optimization_barrier(jax.lax.top_k(logits, count))

    def largest(values: Array, ids: Array) -> tuple[Array, Array]:
        if platform == "cpu":
            values, places = jax.lax.optimization_barrier(jax.lax.top_k(values, count))
            return values, jnp.take_along_axis(ids, places, axis=1)
        negated, ids = jax.lax.sort((-values, ids), num_keys=2, is_stable=False)
        return -negated[:, :count], ids[:, :count]

    # A top_k of the whole vocabulary is slow, and on a GPU a sort. But the largest logits all lie
    # in the groups with the largest maxima, so two short sorts will do.
    groups = _in_groups(logits, math.sqrt(vocab / count))
    _, numbers, size = groups.shape
    _, best = largest(groups.max(-1), jnp.tile(jnp.arange(numbers), (rows, 1)))
    if platform == "cpu":
        best = jnp.sort(best)  # so that the lowest id comes first
    members = groups[jnp.arange(rows)[:, None], best]
    ids = best[:, :, None] * size + jnp.arange(size)[None, None]
    return largest(members.reshape(rows, -1), ids.reshape(rows, -1))


def _in_groups(logits: Logits, least: float) -> Float[Array, "rows groups size"]:
    """Splits the vocabulary into groups, whose size is `least` rounded up to a power of two."""
    rows, vocab = logits.shape
    size = 2 ** math.ceil(math.log2(least))
    padded = jnp.pad(logits, ((0, 0), (0, -vocab % size)), constant_values=-jnp.inf)
    return padded.reshape(rows, -1, size)


def _draw(logits: Float[Array, "rows choices"], keys: Array) -> Tokens:
    return jax.vmap(jax.random.categorical)(keys, logits)
