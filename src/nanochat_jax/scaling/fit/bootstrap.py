"""Quantities with uncertainty. Each is an array: the estimate first, then its bootstrap draws.

Whatever is computed from such arrays, element by element, has its interval with it.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Float, Int

Samples = Float[np.ndarray, "samples"]
Values = Float[np.ndarray, "points"]

CONFIDENCE = 0.95
FEWEST_DRAWS = 20


def interval(samples: Samples) -> list[float] | None:
    """None where there was too little data to resample, or an end is out of range."""
    draws = samples[1:][~np.isnan(samples[1:])]
    if len(draws) < FEWEST_DRAWS:
        return None
    ends = np.quantile(draws, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2], method="nearest")
    return ends.tolist() if np.isfinite(ends).all() else None


def summarise(**quantities: Samples | None) -> dict[str, Any]:
    """Each estimate under its name, and all the intervals under `intervals`."""
    known = {name: s for name, s in quantities.items() if s is not None and math.isfinite(s[0])}
    estimates = {name: float(known[name][0]) if name in known else None for name in quantities}
    intervals = {name: ends for name, s in known.items() if (ends := interval(s))}
    return estimates | {"intervals": intervals}


def noise_like(
    residuals: Values, freedom: int, shape: tuple[int, int], rng: np.random.Generator
) -> Float[np.ndarray, "draws points"]:
    """Normal noise of the residuals' size. Few residuals leave that size unsure, so it varies."""
    variances = np.sum(residuals**2) / rng.chisquare(freedom, (shape[0], 1))
    return np.sqrt(variances) * rng.standard_normal(shape)


def group_close(values: Values, tolerance: float) -> Int[np.ndarray, "points"]:
    """Numbers the groups, in rising order, of values within `tolerance` of their group's least."""
    groups, group, least = np.zeros(len(values), int), -1, 0.0
    for index in np.argsort(values):
        if values[index] > least * (1 + tolerance):
            group, least = group + 1, values[index]
        groups[index] = group
    return groups


@dataclass(frozen=True)
class PowerLaw:
    """y = exp(log_scale) · x^exponent"""

    log_scale: Samples
    exponent: Samples

    @classmethod
    def through(cls, x: Values, y: Float[np.ndarray, "samples points"]) -> Self:
        exponent, log_scale = np.polyfit(np.log(x), np.log(y).T, 1)
        return cls(log_scale, exponent)

    def __call__(self, x: float | Samples) -> Samples:
        with np.errstate(over="ignore", divide="ignore"):
            return np.exp(self.log_scale + self.exponent * np.log(x))


class Frontier(NamedTuple):
    """The best size and the best number of tokens, against FLOPs."""

    params: PowerLaw
    tokens: PowerLaw

    def summary(self) -> dict[str, Any]:
        return summarise(
            a=self.params.exponent,
            b=self.tokens.exponent,
            params_scale=self.params(1),
            tokens_scale=self.tokens(1),
        )
