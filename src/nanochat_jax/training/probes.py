"""--monitor.probes: statistics of the activations, the gradients and the updates during training.

They are computed beside the step, by programs of their own. A step that computed them too would be
fused and rounded differently, so turning probes on would change the run.
"""

import time
from collections import defaultdict
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float

from nanochat_jax.model import activations
from nanochat_jax.model.params import Params
from nanochat_jax.runtime.sharding import shardings
from nanochat_jax.training.parallel import BuildModel, map_micro_batches
from nanochat_jax.training.plan import DevicePlan

MOST_TOKENS = 16_384  # on each device. More would hardly sharpen the statistics
MICRO_BATCH_TOKENS = 1024  # few, since a probe holds the logits of all of them at once


class BeforeStep(NamedTuple):
    statistics: dict[str, Array]
    params: Params  # a copy, since the step overwrites them
    seconds: float


class Prober:
    def __init__(self, plan: DevicePlan) -> None:
        self._plan = replace(plan, remat=False)
        on_every_host = NamedSharding(plan.placement.mesh, P())
        self._activation_statistics = jax.jit(self._read_model, out_shardings=on_every_host)
        self._weight_statistics = jax.jit(
            _weight_statistics, static_argnums=0, out_shardings=on_every_host
        )

    def before_step(self, params: Params, frozen: Params, batch: Any) -> BeforeStep:
        """Measures the activations on the step's batch, and keeps the weights to compare with."""
        started = time.perf_counter()
        statistics = jax.block_until_ready(self._activation_statistics(params, frozen, batch))
        sharded = shardings(self._plan.placement.state_layout(params))
        copy = jax.block_until_ready(jax.jit(_copy, out_shardings=sharded)(params))
        return BeforeStep(statistics, copy, time.perf_counter() - started)

    def after_step(
        self, before: BeforeStep, params: Params, grad_norms: Float[Array, "weights"]
    ) -> dict[str, Any]:
        """Measures the update, and returns the whole record for the run's metrics."""
        started = time.perf_counter()
        depth = self._plan.model.depth
        old, new = self._plan.trained(before.params), self._plan.trained(params)
        of_weights = self._weight_statistics(depth, old, new, grad_norms)
        values = activations.as_numbers(before.statistics | of_weights)
        return {"seconds": before.seconds + time.perf_counter() - started, "values": values}

    def _read_model(self, params: Params, frozen: Params, batch: Any) -> dict[str, Array]:
        def measure(build_model: BuildModel, params: Params, rows: Any) -> activations.Partials:
            # Padding is what follows a row's last target. A prompt has no targets, but is real.
            is_real = jax.lax.cummax((rows.targets >= 0).astype(jnp.int32), 1, reverse=True) > 0
            values = activations.named_values(build_model(params), rows.inputs)
            return activations.partials(values, is_real)

        length, planned_rows = batch.inputs.shape[1], self._plan.micro_batch_rows
        most_rows = min(planned_rows, -(-MICRO_BATCH_TOKENS // length))
        rows = max(count for count in range(1, most_rows + 1) if planned_rows % count == 0)
        micro_batches = max(1, MOST_TOKENS // (rows * length))
        plan = replace(self._plan, micro_batch_rows=rows)
        return activations.pooled(
            map_micro_batches(plan, measure, params, frozen, batch, micro_batches)
        )


def _copy(params: Params) -> Params:
    return jax.tree.map(jnp.copy, params)


def _weight_statistics(
    depth: int, old: Params, new: Params, grad_norms: Float[Array, "weights"]
) -> dict[str, Array]:
    """The gradient's norm and the update's relative size, for each weight and for each layer."""
    statistics = {}
    squares: dict[str, Any] = defaultdict(float)
    for name, grad_norm in zip(sorted(new), grad_norms, strict=True):
        change = jnp.sum((new[name] - old[name]) ** 2)
        size = jnp.sum(old[name] ** 2)
        own_squares = jnp.stack([grad_norm**2, change, size])
        squares[name] += own_squares
        is_in_layer = name.startswith("blocks.")
        if is_in_layer:
            layer = ".".join(name.split(".")[:2])
            squares[layer] += own_squares

        # Learned scalars are logged as they are.
        if old[name].size == 1:
            statistics[f"{name}/value"] = old[name].reshape(())
        elif old[name].shape == (depth,) and not is_in_layer:
            for index in range(depth):
                statistics[f"blocks.{index}.{name}/value"] = old[name][index]
    for name, (grad, change, size) in squares.items():
        statistics[f"{name}/grad_norm"] = jnp.sqrt(grad)
        statistics[f"{name}/update_ratio"] = jnp.sqrt(change / size)
    return statistics
