"""How far a kernel is from the XLA path, on a small input of the model's own heads."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nanochat_jax.config import ModelConfig
from nanochat_jax.model.attention import attend
from nanochat_jax.model.kernels import Compute
from nanochat_jax.model.kv_cache import PADDING, Pages, private_cache

TRIAL_TOKENS = 256
TRIAL_WINDOW = 6  # so short that one key too many or too few shows
TRIAL_CAP = 2.0  # and so low that it bends the scores


def attention_error(config: ModelConfig, compute: Compute) -> float:
    """The worst of the values and their three gradients, with a window and without."""
    length = min(config.context, TRIAL_TOKENS)
    heads = config.heads, config.kv_heads, config.kv_heads, config.heads
    *inputs, cotangent = _noise(compute, *((2, length, n, config.head_dim) for n in heads))

    def run(compute: Compute, inputs: Any, cotangent: Any) -> list[Any]:
        def mix(q: Any, k: Any, v: Any, window: int) -> Any:
            return attend(q, k, v, jnp.arange(length)[None], window, _cap(config), None, compute)[0]

        passes = [
            jax.vjp(functools.partial(mix, window=w), *inputs) for w in (TRIAL_WINDOW, length)
        ]
        return [(mixed, pull_back(cotangent)) for mixed, pull_back in passes]

    return _worst_error(run, compute, inputs, cotangent)


def decoding_error(config: ModelConfig, compute: Compute, page_size: int) -> float:
    positions = np.array([[TRIAL_TOKENS - 1], [PADDING], [0], [page_size % TRIAL_TOKENS]])
    [cache] = private_cache(replace(config, depth=1), len(positions), TRIAL_TOKENS, page_size)
    heads = config.heads, config.kv_heads, config.kv_heads
    inputs = _noise(compute, *((len(positions), 1, n, config.head_dim) for n in heads))
    cache = cache._replace(pages=Pages(*_noise(compute, *(pool.shape for pool in cache.pages))))

    def run(compute: Compute, inputs: Any, cache: Any) -> list[Any]:
        q, k, v = inputs
        places, windows = jnp.asarray(positions), (TRIAL_WINDOW, TRIAL_TOKENS)
        mixed = [attend(q, k, v, places, w, _cap(config), cache, compute)[0] for w in windows]
        return [rows[positions[:, 0] != PADDING] for rows in mixed]

    return _worst_error(run, compute, inputs, cache)


def _worst_error(run: Callable[..., Any], compute: Compute, *inputs: Any) -> float:
    both = compute, replace(compute, attention="xla", decoding="xla")
    found, expected = (jax.tree.leaves(jax.jit(run, static_argnums=0)(c, *inputs)) for c in both)
    pairs = ((np.float64(a), np.float64(b)) for a, b in zip(found, expected, strict=True))
    return float(np.max([np.linalg.norm(a - b) / (np.linalg.norm(b) + 1e-6) for a, b in pairs]))


def _noise(compute: Compute, *shapes: tuple[int, ...]) -> list[Any]:
    generator = np.random.default_rng(0)
    return [generator.normal(size=shape).astype(jnp.dtype(compute.dtype)) for shape in shapes]


def _cap(config: ModelConfig) -> float:
    return TRIAL_CAP if config.attention_cap else 0.0
