"""Carries uncertainty through a fit, as bootstrap draws.

A quantity is an array of `Samples`: the estimate first, and then its draws. Whatever is computed
from such arrays, element by element, has its confidence interval with it. The power laws here,
which all three approaches share, are made of such arrays.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Float, Int

from nanochat_jax.config.commands import FEWEST_DRAWS

Samples = Float[np.ndarray, "samples"]
Values = Float[np.ndarray, "points"]

CONFIDENCE = 0.95


def interval(samples: Samples) -> list[float] | None:
    """Returns the central 95% of the draws, or None if they are too few or an end isn't finite."""
    draws = samples[1:][~np.isnan(samples[1:])]
    if len(draws) < FEWEST_DRAWS:
        return None
    ends = np.quantile(draws, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2], method="nearest")
    return ends.tolist() if np.isfinite(ends).all() else None


def summarise(**quantities: Samples | None) -> dict[str, Any]:
    """Returns each estimate under its name, and all the intervals under `intervals`."""
    estimates: dict[str, Any] = dict.fromkeys(quantities)
    intervals = {}
    for name, samples in quantities.items():
        if samples is None or not math.isfinite(samples[0]):
            continue
        estimates[name] = float(samples[0])
        if ends := interval(samples):
            intervals[name] = ends
    return estimates | {"intervals": intervals}


def noise_like(
    residuals: Values, freedom: int, shape: tuple[int, int], rng: np.random.Generator
) -> Float[np.ndarray, "draws points"]:
    """Draws normal noise of the residuals' size, which have `freedom` degrees of freedom.

    Few residuals leave that size unsure, so it varies from draw to draw.
    """
    variances = np.sum(residuals**2) / rng.chisquare(freedom, (shape[0], 1))
    return np.sqrt(variances) * rng.standard_normal(shape)


def group_close(values: Values, tolerance: float) -> Int[np.ndarray, "points"]:
    """Returns each value's group: the values within `tolerance` of the least one in it.

    The groups are numbered from 0, in rising order.
    """
    groups = np.zeros(len(values), int)
    group, least = -1, 0.0
    for index in np.argsort(values):
        if values[index] > least * (1 + tolerance):
            group += 1
            least = values[index]
        groups[index] = group
    return groups


@dataclass(frozen=True)
class PowerLaw:
    """y = exp(log_scale) · x^exponent"""

    log_scale: Samples
    exponent: Samples

    @classmethod
    def through(cls, x: Values, y: Float[np.ndarray, "samples points"]) -> Self:
        """Fits a line in log-log to each row of `y`, by least squares."""
        exponent, log_scale = np.polyfit(np.log(x), np.log(y).T, 1)
        return cls(log_scale, exponent)

    def __call__(self, x: float | Samples) -> Samples:
        with np.errstate(over="ignore", divide="ignore"):
            return np.exp(self.log_scale + self.exponent * np.log(x))


class Frontier(NamedTuple):
    """The compute-optimal frontier: the best size and number of tokens, against FLOPs."""

    params: PowerLaw
    tokens: PowerLaw

    def summary(self) -> dict[str, Any]:
        return summarise(
            a=self.params.exponent,
            b=self.tokens.exponent,
            params_scale=self.params(1),
            tokens_scale=self.tokens(1),
        )
