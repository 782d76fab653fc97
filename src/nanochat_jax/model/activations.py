"""Reads the model's named values in a forward pass: whole, or boiled down to statistics."""

import math
from collections.abc import Callable
from typing import Any, get_args

import jax
import jax.numpy as jnp
from jax.extend.core import get_opaque_trace_state
from jaxtyping import Array, Bool, Float

from nanochat_jax.errors import require, suggestion
from nanochat_jax.model.gpt import GPT, Ids
from nanochat_jax.model.probes import SATURATED, Statistic, probe, watching

Named = dict[str, tuple[Array, tuple[Statistic, ...]]]
# By "name/statistic", what it takes to pool several passes: a sum or an extreme, and a count.
Partials = dict[str, tuple[Float[Array, "..."], Float[Array, "..."]]]


def named_values(model: GPT, ids: Ids) -> Named:
    found: Named = {}
    here = get_opaque_trace_state()

    def keep(name: str, value: Array, statistics: tuple[Statistic, ...]) -> Array:
        if get_opaque_trace_state() == here:
            found[name] = jnp.asarray(value), statistics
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
    return found


def partials(named: Named, is_real: Bool[Array, "batch seq"]) -> Partials:
    """Padding is left out of every value that starts with the axes of `is_real`."""
    found = {}
    for name, (value, statistics) in named.items():
        x, counts = jnp.atleast_1d(value).astype(jnp.float32), jnp.ones((), bool)
        if x.shape[:2] == is_real.shape:
            counts = is_real.reshape(*is_real.shape, *[1] * (x.ndim - 2))
        counts = jnp.broadcast_to(counts, x.shape)
        for statistic in statistics:
            found[f"{name}/{statistic}"] = _partial(statistic, x, counts), counts.sum(dtype=x.dtype)
    return found


def pooled(passes: Partials) -> dict[str, Float[Array, ""]]:
    """From the partials of several passes, stacked on the first axis."""
    pools: dict[str, Callable[[Array, Array], Array]] = {
        "mean": lambda sums, counts: sums.sum() / counts.sum(),
        "rms": lambda squares, counts: jnp.sqrt(squares.sum() / counts.sum()),
        "min": lambda lows, _: lows.min(),
        "max": lambda highs, _: highs.max(),
        "dead": lambda highs, _: (highs.max(0) <= 0).mean(),
    }
    return {key: pools[key.rpartition("/")[2]](*parts) for key, parts in passes.items()}


def as_numbers(readings: dict[str, Any]) -> dict[str, float | None]:
    """For JSON, which has no NaN."""
    numbers = {key: float(value) for key, value in jax.device_get(readings).items()}
    return {key: float(f"{x:.6g}") if math.isfinite(x) else None for key, x in numbers.items()}


def _partial(statistic: Statistic, x: Float[Array, "*any"], counts: Bool[Array, "*any"]) -> Array:
    known = get_args(Statistic)
    require(
        statistic in known,
        f"A probe has no statistic {statistic!r}. {suggestion(statistic, known)}",
    )
    if statistic in ("mean", "rms"):
        return jnp.sum(x if statistic == "mean" else x * x, where=counts)
    if statistic == "min":
        return x.min(where=counts, initial=jnp.inf)
    axes = tuple(range(x.ndim - (statistic == "dead")))
    return x.max(axes, where=counts, initial=-jnp.inf)
