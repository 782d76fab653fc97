"""Tests that decoding with a KV cache gives the logits of a full forward pass.

An experiment's model fails if it looks at other positions by any way but attention and the two of
`decoding_state.py`. `check` reports that, and the engine then generates by full passes.
"""

import functools
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from nanochat_jax.config import BUILT_IN, ModelConfig
from nanochat_jax.errors import first_line
from nanochat_jax.files.usercode import blamed_on
from nanochat_jax.model import experiments
from nanochat_jax.model.decoding_state import Pools, decode, empty_pools
from nanochat_jax.model.gpt import NO_TOKEN, Ids
from nanochat_jax.model.kernels import PLAIN
from nanochat_jax.model.kv_cache import PADDING
from nanochat_jax.model.params import BUFFERS, Params, bind, init_params, param_shapes, roles
from nanochat_jax.runtime.eager import is_eager

Logits = Float[Array, "batch seq vocab"]
Tokens = Int[np.ndarray, "batch seq"]

VOCAB_SIZE = 256
ROWS = 2
CHUNK = 7
PAGE_SIZE = 4
CACHE_TOLERANCE = 1e-3  # of the logits' spread. A KV cache changes the order of the sums
SLIDING_TOLERANCE = 0.05  # RoPE's angles round differently at later positions
MOST_TOKENS = 64  # in a row, for the test before generating
MOST_WIDTH = 128  # likewise


class Finding(NamedTuple):
    passed: bool
    detail: str


class Decoding(NamedTuple):
    """How a model may generate."""

    why_slow: str | None = None  # why it takes full passes, if it does
    slides: bool = True  # past the context. A model with absolute positions can't


def how_it_decodes(config: ModelConfig, platform: str) -> Decoding:
    """Under --debug any model decodes from the cache, so that it can be looked into."""
    experiment = experiments.find(config)
    if experiment is None or experiment.model is None or is_eager():
        return Decoding()
    if config.architecture in BUILT_IN:  # the project's own tests check those
        return Decoding()
    with blamed_on(experiment.path):
        (passed, detail), slides = _check_cheaply(config, platform)
    if passed:
        return Decoding(slides=slides)
    return Decoding(
        f"{experiment.path} fails the cache test of `nanochat check`: {detail}. So every token "
        "takes a full pass, which is slow. `with_previous` and `recurrence` declare state."
    )


@functools.cache
def _check_cheaply(config: ModelConfig, platform: str) -> tuple[Finding, bool]:
    """Tests a narrow model with the same layers, so that a large one costs no memory."""

    def check(model: ModelConfig) -> tuple[Finding, bool]:
        rng = np.random.default_rng(0)
        shape = ROWS, min(model.context, MOST_TOKENS)
        ids = rng.integers(model.vocab_size, size=shape, dtype=np.int32)
        with jax.default_device(platform), jax.default_matmul_precision("highest"):
            params = random_weights(model, rng)
            finding = check_decoding(model, params, ids)
            if not finding.passed:
                return finding, True
            first = np.asarray(full_logits(model, params, ids))
            later = np.asarray(_logits_past_the_context(model, params, ids))
        return finding, bool(np.abs(later - first).max() <= SLIDING_TOLERANCE * first.std())

    try:
        return check(narrowed(config))
    except Exception:  # the file may be written for its own sizes alone
        return check(config)


def narrowed(config: ModelConfig) -> ModelConfig:
    small = replace(config, vocab_size=0, short_window=min(config.short_window, MOST_TOKENS // 4))
    if config.width > MOST_WIDTH:
        small = replace(small, width=MOST_WIDTH, heads=4, kv_heads=2)
    return small.resolve(VOCAB_SIZE)


def random_weights(config: ModelConfig, rng: np.random.Generator) -> Params:
    """Returns random values for all weights.

    A fresh model's output projections are zero, which would hide every fault behind them.
    """
    by_role = roles(config)
    weights = init_params(config, 0) if BUFFERS in by_role.values() else {}
    for name, param in param_shapes(config).items():
        if by_role[name] == BUFFERS:  # only its own code knows what values it may take
            continue
        if param.ndim >= 2 and (name.endswith(".kernel") or by_role[name] == "matrices"):
            values = rng.normal(0, param.shape[-2] ** -0.5, param.shape)
        elif param.ndim < 2:  # gains and scales
            values = rng.normal(0.7, 0.2, param.shape)
        else:
            values = rng.normal(0, 1, param.shape)
        weights[name] = jax.device_put(np.asarray(values, np.float32))  # which compiles nothing
    return weights


def check_decoding(config: ModelConfig, params: Params, ids: Tokens) -> Finding:
    """Decodes as the engine does: chunked prefill, its last chunk padded, then token by token."""
    whole = np.asarray(full_logits(config, params, ids))
    length = ids.shape[1]
    previous = np.pad(ids[:, :-1], ((0, 0), (1, 0)), constant_values=NO_TOKEN)
    positions = np.broadcast_to(np.arange(length, dtype=np.int32), ids.shape)
    feed = np.stack([ids, previous, positions])

    prompt = length // 2
    prefill = [(start, min(start + CHUNK, prompt), CHUNK) for start in range(0, prompt, CHUNK)]
    decoding = [(place, place + 1, 1) for place in range(prompt, length)]
    decoded = []
    try:
        pools = empty_pools(config, PLAIN, ROWS * -(-length // PAGE_SIZE) + 1, PAGE_SIZE)
        for start, end, padded_size in prefill + decoding:
            chunk = np.zeros((3, ROWS, padded_size), np.int32)
            chunk[2] = PADDING
            chunk[..., : end - start] = feed[..., start:end]
            logits, pools = _cached_logits(config, params, chunk, pools)
            decoded.append(np.asarray(logits)[:, : end - start])
    except Exception as error:  # the full pass has worked, so the file just can't decode
        if is_eager():
            raise
        return Finding(False, f"decoding raises {type(error).__name__} ({first_line(error)})")

    errors = np.abs(np.concatenate(decoded, axis=1) - whole).max((0, 2))
    wrong = ~(errors <= CACHE_TOLERANCE * whole.std())
    if wrong.any():
        return Finding(
            False,
            f"decoding departs from the full pass at position {wrong.argmax()}, "
            f"by up to {errors.max():.2g} in a logit",
        )
    return Finding(True, f"decoding gives the full pass's logits, within {errors.max():.1g}")


@jax.jit(static_argnums=0)
def full_logits(config: ModelConfig, params: Params, ids: Ids) -> Logits:
    model = bind(config, params)
    return model.logits(model(ids)[0])


@jax.jit(static_argnums=0)
def _logits_past_the_context(config: ModelConfig, params: Params, ids: Ids) -> Logits:
    model = bind(config, params)
    previous = jnp.pad(ids[:, :-1], ((0, 0), (1, 0)), constant_values=NO_TOKEN)
    positions = jnp.broadcast_to(config.context + jnp.arange(ids.shape[1]), ids.shape)
    return model.logits(model(ids, previous, positions, None)[0])


@jax.jit(static_argnums=0)
def _cached_logits(
    config: ModelConfig, params: Params, feed: Int[Array, "3 batch seq"], pools: Pools
) -> tuple[Logits, Pools]:
    """Every row has pages of its own, after the scratch page."""
    model = bind(config, params)
    table = jnp.arange(1, len(pools.layers[0].keys)).reshape(ROWS, -1)
    hidden, new = decode(model, feed[0], feed[1], feed[2], pools, table, jnp.zeros(ROWS, jnp.int32))
    if len(new.layers) != len(pools.layers):
        raise ValueError("each block must return its cache, whether it uses that or not")
    return model.logits(hidden), new
