"""Fits any law to points, from a grid of starts, and draws its coefficients by a bootstrap.

Every law goes through `regress`. huber.py does the minimising.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from nanochat_jax.scaling.fit import huber
from nanochat_jax.scaling.fit.bootstrap import Values, noise_like

POINTS_PER_UNKNOWN = 4  # fewer than this are too few to resample
PRIOR_POINTS = 4  # what the prior of the noise counts for


class Unknown(NamedTuple):
    """The range that is searched for one coefficient. Every combination of starts is tried."""

    low: float
    high: float
    starts: tuple[float, ...]


class Fit(NamedTuple):
    thetas: Float[np.ndarray, "samples unknowns"]  # the estimate, and then its draws
    objective: float  # the summed Huber loss that the estimate reached


def regress(
    model: huber.Model,
    targets: Values,
    unknowns: Sequence[Unknown],
    draws: int = 0,
    delta: float = huber.DELTA,
    weights: Values | None = None,
    usual_noise: float | None = None,
) -> Fit:
    """Fits a model to more points than it has unknowns.

    `usual_noise` is a prior for the noise, which few residuals would leave very unsure.
    """
    points = len(targets)
    counts = np.ones((1, points)) if weights is None else weights[None]
    bounds = np.array([(unknown.low, unknown.high) for unknown in unknowns]).T
    starts = np.array(list(itertools.product(*(unknown.starts for unknown in unknowns))), float)
    minima, objectives = huber.minimise(model, targets[None], counts, starts, bounds, delta)
    best = minima[[objectives.argmin()]]
    fitted = model(best)[0]
    residuals = targets - fitted

    refits = best[:0]
    rng = np.random.default_rng(0)
    effective_points = counts.sum() ** 2 / np.sum(counts**2)
    if draws and effective_points >= POINTS_PER_UNKNOWN * len(unknowns):
        counts = counts * rng.multinomial(points, np.ones(points) / points, draws)
        refits, _ = huber.minimise(model, targets[None], counts, best, bounds, delta)
    elif draws:
        # A resample would often have too few different points: use a parametric bootstrap.
        weighted = residuals * np.sqrt(counts[0] / counts.mean())
        prior = [usual_noise] * PRIOR_POINTS if usual_noise else []
        freedom = max(1, points - len(unknowns) + len(prior))
        noise = noise_like(np.append(weighted, prior), freedom, (draws, points), rng)
        refits, _ = huber.minimise(model, fitted + noise, counts, best, bounds, delta)
    return Fit(np.concatenate([best, refits]), float(objectives.min()))
