"""The probes of a training step. They are compiled apart from it, so it stays the same program."""

import time
from collections import defaultdict
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float

from nanochat_jax.config import ModelConfig
from nanochat_jax.model import activations
from nanochat_jax.model.params import Params
from nanochat_jax.runtime.sharding import shardings
from nanochat_jax.training.setup import Setup
from nanochat_jax.training.step import Build, each_micro_batch

MOST_TOKENS = 16_384  # on each device. More would hardly sharpen the statistics
PASS_TOKENS = 1024  # whole logits are held


class Before(NamedTuple):
    readings: dict[str, Array]
    params: Params  # a copy, since the step consumes them
    seconds: float


class Prober:
    def __init__(self, config: ModelConfig, setup: Setup) -> None:
        self._config, self._setup = config, replace(setup, remat=False)
        on_every_host = NamedSharding(setup.placement.mesh, P())
        self._read = jax.jit(self._read_model, out_shardings=on_every_host)
        self._compare = jax.jit(_read_weights, static_argnums=0, out_shardings=on_every_host)

    def before(self, params: Params, frozen: Params, batch: Any) -> Before:
        started = time.perf_counter()
        found = jax.block_until_ready(self._read(params, frozen, batch))
        split = shardings(self._setup.placement.state(params))
        copy = jax.block_until_ready(jax.jit(_copy, out_shardings=split)(params))
        return Before(found, copy, time.perf_counter() - started)

    def after(
        self, before: Before, params: Params, grad_norms: Float[Array, "arrays"]
    ) -> dict[str, Any]:
        """The record for the run's metrics."""
        started = time.perf_counter()
        found = self._compare(self._config.depth, before.params, params, grad_norms)
        values = activations.as_numbers(before.readings | found)
        return {"seconds": before.seconds + time.perf_counter() - started, "values": values}

    def _read_model(self, params: Params, frozen: Params, batch: Any) -> dict[str, Array]:
        def measure(build: Build, params: Params, rows: Any) -> activations.Partials:
            # A prompt is no target and is real. Padding is what follows a row's last target.
            is_real = jax.lax.cummax((rows.targets >= 0).astype(jnp.int32), 1, reverse=True) > 0
            return activations.partials(
                activations.named_values(build(params), rows.inputs), is_real
            )

        length, rows = batch.inputs.shape[1], self._setup.micro_batch_rows
        rows = max(
            n for n in range(1, rows + 1) if rows % n == 0 and (n - 1) * length < PASS_TOKENS
        )
        setup, passes = replace(self._setup, micro_batch_rows=rows), MOST_TOKENS // (rows * length)
        found = each_micro_batch(self._config, setup, measure, params, frozen, batch, passes or 1)
        return activations.pooled(found)


def _copy(params: Params) -> Params:
    return jax.tree.map(jnp.copy, params)


def _read_weights(
    depth: int, old: Params, new: Params, grad_norms: Float[Array, "arrays"]
) -> dict[str, Array]:
    """Of each array, and of those of each layer together."""
    squares: dict[str, Any] = defaultdict(float)
    found = {}
    for name, grad_norm in zip(sorted(new), grad_norms, strict=True):
        change, size = jnp.sum((new[name] - old[name]) ** 2), jnp.sum(old[name] ** 2)
        layer = [".".join(name.split(".")[:2])] * name.startswith("blocks.")
        for key in (name, *layer):
            squares[key] += jnp.stack([grad_norm**2, change, size])
        if old[name].size == 1:
            found[f"{name}/value"] = old[name].reshape(())
        elif old[name].shape == (depth,) and not layer:
            found |= {f"blocks.{i}.{name}/value": old[name][i] for i in range(depth)}
    for key, (grad, change, size) in squares.items():
        found |= {
            f"{key}/grad_norm": jnp.sqrt(grad),
            f"{key}/update_ratio": jnp.sqrt(change / size),
        }
    return found
