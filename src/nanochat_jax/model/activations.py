"""Collects the values that probes name in a forward pass, whole or as statistics.

`named_values` runs the pass. `partials` reduces its values to sums and extremes, and `pooled`
combines those of several passes, such as the micro-batches of a step.
"""

import math
from typing import Any, get_args

import jax
import jax.numpy as jnp
from jax.extend.core import get_opaque_trace_state
from jaxtyping import Array, Bool, Float

from nanochat_jax.errors import require, suggestion
from nanochat_jax.model.gpt import GPT, Ids
from nanochat_jax.model.probes import SATURATED, Statistic, probe, watching

# By name, each value and the statistics that its probe asks for.
Named = dict[str, tuple[Array, tuple[Statistic, ...]]]
# By "name/statistic", what it takes to pool several passes: a sum or an extreme, and a count.
Partials = dict[str, tuple[Float[Array, "..."], Float[Array, "..."]]]


def named_values(model: GPT, ids: Ids) -> Named:
    """Runs the model up to its logits, and returns every value that was named on the way."""
    named: Named = {}
    our_trace = get_opaque_trace_state()

    def keep(name: str, value: Array, statistics: tuple[Statistic, ...]) -> Array:
        if get_opaque_trace_state() == our_trace:
            named[name] = jnp.asarray(value), statistics
        else:
            require(
                not statistics,
                f"The probe {name} is inside a jit, vmap or scan of the model's own, which its "
                "value can't leave. Return the value, and probe it outside.",
            )
        return value

    with watching(keep):
        logits = probe("logits", model.logits(model(ids)[0]), "rms", "max")
        if cap := model.config.logit_cap:
            probe("logits_saturated", (jnp.abs(logits) > SATURATED * cap).mean(-1), "mean")
    return named


def partials(named: Named, is_real: Bool[Array, "batch seq"]) -> Partials:
    """Reduces each value as far as its statistics allow within one pass.

    Padding is left out of every value that starts with the axes of `is_real`.
    """
    reduced = {}
    for name, (value, statistics) in named.items():
        x = jnp.atleast_1d(value).astype(jnp.float32)
        mask = jnp.ones((), bool)
        if x.shape[:2] == is_real.shape:
            mask = is_real.reshape(is_real.shape + (1,) * (x.ndim - 2))
        mask = jnp.broadcast_to(mask, x.shape)
        for statistic in statistics:
            reduced[f"{name}/{statistic}"] = _reduce(statistic, x, mask), mask.sum(dtype=x.dtype)
    return reduced


def pooled(passes: Partials) -> dict[str, Float[Array, ""]]:
    """Returns the statistics, from the partials of several passes stacked on the first axis."""
    statistics = {}
    for key, (reduced, counts) in passes.items():
        match key.rpartition("/")[2]:
            case "mean":
                statistics[key] = reduced.sum() / counts.sum()
            case "rms":
                statistics[key] = jnp.sqrt(reduced.sum() / counts.sum())
            case "min":
                statistics[key] = reduced.min()
            case "max":
                statistics[key] = reduced.max()
            case "dead":
                statistics[key] = (reduced.max(0) <= 0).mean()
    return statistics


def as_numbers(statistics: dict[str, Any]) -> dict[str, float | None]:
    """Rounds the statistics for JSON, with None for one that isn't finite, as JSON has no NaN."""
    numbers = {key: float(value) for key, value in jax.device_get(statistics).items()}
    return {key: float(f"{x:.6g}") if math.isfinite(x) else None for key, x in numbers.items()}


def _reduce(statistic: Statistic, x: Float[Array, "*any"], mask: Bool[Array, "*any"]) -> Array:
    known = get_args(Statistic)
    require(
        statistic in known,
        f"A probe has no statistic {statistic!r}. {suggestion(statistic, known)}",
    )
    if statistic == "mean":
        return jnp.sum(x, where=mask)
    if statistic == "rms":
        return jnp.sum(x * x, where=mask)
    if statistic == "min":
        return x.min(where=mask, initial=jnp.inf)
    if statistic == "max":
        return x.max(where=mask, initial=-jnp.inf)
    # "dead" needs each channel's largest value.
    return x.max(tuple(range(x.ndim - 1)), where=mask, initial=-jnp.inf)
