"""The engine's compiled step, which runs the model on a batch and samples, and what it takes.

Prefill and decoding are this same step at two lengths. `model_runner.py` calls it.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from nanochat_jax.config import EngineConfig, ModelConfig
from nanochat_jax.inference import sampling
from nanochat_jax.inference.kv_cache import Layout
from nanochat_jax.inference.weights import Weights
from nanochat_jax.model.decoding_state import Pools, decode, pool_shapes
from nanochat_jax.model.kernels import Compute
from nanochat_jax.model.kv_cache import PADDING
from nanochat_jax.model.params import param_shapes
from nanochat_jax.runtime.compilation import CUBLAS_MATMULS, reported

# To merge the matmuls of one input, XLA would join their matrices anew at every step.
GPU_OPTIONS = {"xla_gpu_dot_merger_threshold_mb": 0}

# All that changes from step to step goes to the device in one array, the feed, since each transfer
# takes time. Each row of it holds:
#   start, end, dropped_pages | sampling settings | page table | the id before the piece | its ids
# A row of zeros is padding. In decoding, the id ~n stands for the token that the step before
# sampled in its row n, which the host hasn't seen yet.
SETTINGS_AT = 3
HEADER = SETTINGS_AT + sampling.SETTINGS  # the columns before the page table


@functools.cache
def step_for(platform: str, is_prefill: bool) -> Any:
    """Returns `step` under `jax.jit`. Its `pages` are donated, so they are updated in place."""
    options = None
    if platform == "gpu":
        options = GPU_OPTIONS | CUBLAS_MATMULS if is_prefill else GPU_OPTIONS
    return jax.jit(step, static_argnums=(0, 1, 2), donate_argnums=4, compiler_options=options)


@reported("the engine's step", planned=("length", "pages", "feed", "last_tokens"))
def step(
    config: ModelConfig,
    compute: Compute,
    length: int,
    weights: Weights,
    pages: Pools,
    feed: Int[Array, "rows columns"],
    last_tokens: sampling.Tokens,
) -> tuple[sampling.Tokens, sampling.Batch, Pools]:
    """Runs the model on up to `length` tokens in each row, and samples the token after them.

    The tokens are those of the shortlist. `sampling.finish` takes them, with the batch.
    """
    rows, columns = feed.shape
    header, settings, table, ids = jnp.split(feed, [SETTINGS_AT, HEADER, columns - length - 1], 1)
    start, end, dropped_pages = header.T
    previous_ids, ids = ids[:, :-1], ids[:, 1:]
    if length == 1:
        ids = jnp.where(ids < 0, last_tokens[~ids], ids)
    positions = start[:, None] + jnp.arange(length)[None]
    positions = jnp.where(positions < end[:, None], positions, PADDING)
    model = weights.bound(config, compute)
    hidden, pages = decode(model, ids, previous_ids, positions, pages, table, dropped_pages)
    last_hidden = hidden[jnp.arange(rows), jnp.maximum(end - start - 1, 0)]
    batch = sampling.Batch(model.logits(last_hidden), settings, end)
    return sampling.from_shortlist(batch, compute.platform), batch, pages


def lower_decoding(
    config: ModelConfig, compute: Compute, device: jax.Device, rows: int = EngineConfig.rows
) -> dict[str, jax.stages.Lowered]:
    """Lowers every program of decoding from shapes alone, so the device needn't be there.

    "step" is all that greedy decoding and the default sampling run. It carries its compiler
    options, and has pages for every row at the whole context.
    """
    page_size, platform = EngineConfig.page_size, compute.platform
    width = Layout(config.context, rows, 0, page_size, 1, 1).pages_per_request
    page_count = rows * (width + 1) + 1

    def placed(shapes: Any) -> Any:
        sharding = jax.sharding.make_single_device_sharding(device)
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), shapes
        )

    weights = jax.eval_shape(lambda params: Weights.of(params, compute), param_shapes(config))
    pages = pool_shapes(config, compute, page_count, page_size)
    feed = jax.ShapeDtypeStruct((rows, HEADER + width + 2), jnp.int32)
    tokens = placed(jax.ShapeDtypeStruct((rows,), jnp.int32))
    inputs = *placed((weights, pages, feed)), tokens
    lowered = step_for(platform, False).lower(config, compute, 1, *inputs)
    batch = placed(lowered.out_info[1])
    adjustments = placed(sampling.Adjustments.neutral(rows, config.vocab_size))
    return {
        "step": lowered,
        "adjust": sampling.adjust.lower(batch, adjustments, platform),
        "vocabulary": sampling.from_vocabulary.lower(batch, tokens, None, platform),
        "scale": sampling.scale.lower(batch),
        "cut vocabulary": sampling.from_vocabulary.lower(batch, tokens, batch.logits, platform),
        "logprobs": sampling.score.lower(batch.logits, tokens, platform),
    }
