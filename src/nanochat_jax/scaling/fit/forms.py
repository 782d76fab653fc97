"""The rival forms of the loss that a forecast chooses among, and how each is fitted.

A forecast is of a large, well-trained run. So small runs count for less than large ones, and a run
far above the best loss for its compute hardly counts, unless it is shaped like the target.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from nanochat_jax.scaling.fit.backtest import Inputs, Predictor
from nanochat_jax.scaling.fit.bootstrap import Values
from nanochat_jax.scaling.fit.isoflop import Profile
from nanochat_jax.scaling.fit.parametric import EXPONENTS, LOG_SHARES
from nanochat_jax.scaling.fit.regression import Unknown, regress

DELTA = 0.004  # of the Huber loss: about the noise between seeds, so that it wastes few runs
USUAL_NOISE = 0.002
STEEPEST = 0.3  # an exponent of N and D that lasts, by published fits. That of C is half of it
RECENCY = 0.35  # a run's weight grows as C to this power
LOCAL_RECENCY = 0.8  # for a capped form, which isn't meant to fit the smallest runs
NEAR_FRONTIER = 0.02  # a run this far above the best loss for its compute has a quarter the weight
ALIKE_ABOVE_FRONTIER = 0.08  # the same, for a run with the target's tokens per parameter
ALIKE_RATIO = 0.7  # in the log of tokens per parameter

# Each coefficient is the log of its term at a typical run, as a share of a typical loss.
FLOOR = Unknown(*LOG_SHARES, starts=(-2.5, -0.5))
TERM = Unknown(-30, 10, starts=(-1,))
FADING_TERM = Unknown(*LOG_SHARES, starts=(-4,))
EXPONENT = Unknown(*EXPONENTS, starts=(0.3,))
FADING_EXPONENT = Unknown(0.3, 2, starts=(0.6,))
COUPLING = Unknown(0.1, 3, starts=(0.5,))

Array = Float[np.ndarray, "samples points"]


class Runs(NamedTuple):
    """The logs of N, D, C and the loss."""

    params: Values
    tokens: Values
    flops: Values
    losses: Values


@dataclass(frozen=True)
class Form:
    formula: str
    unknowns: tuple[Unknown, ...]
    # Takes the logs of N, D and C and then the unknowns, and returns the log of each term.
    terms: Callable[..., list[Array]]
    recency: float | None = RECENCY  # None: all runs count alike

    def fit(self, runs: Runs, weights: Values, draws: int) -> Predictor:
        """Returns the log loss as a function of the logs of N, D and C."""
        centre, level = np.mean(runs[:3], 1)[:, None, None], runs.losses.mean()

        def log_loss(inputs: Inputs, thetas: Float[np.ndarray, "samples unknowns"]) -> Array:
            terms = self.terms(*(inputs - centre), *thetas.T[..., None])
            return level + np.log(sum(np.exp(np.minimum(term, 50)) for term in terms))

        inputs = np.array(runs[:3])[:, None]
        if self.recency is None or len(weights) <= len(self.unknowns) + 1:  # none can be spared
            weights = np.ones(len(weights))
        else:
            weights = weights * np.exp(self.recency * (runs.flops - runs.flops.max()))
        fit = regress(
            lambda thetas: log_loss(inputs, thetas),
            runs.losses,
            self.unknowns,
            draws,
            DELTA,
            weights / weights.mean(),
            USUAL_NOISE,
        )
        return lambda inputs: log_loss(inputs, fit.thetas)


def _capped(steepest: float) -> Unknown:
    return Unknown(EXPONENTS[0], steepest, starts=(0.8 * steepest,))


def _coupled(first: Array, second: Array, power: Array) -> Array:
    """A soft maximum of two terms, which is their sum where `power` is 1."""
    return power * np.logaddexp(first / power, second / power)


# For runs that vary both N and D. Without a back-test, the first that can be fitted is taken.
SURFACES = {
    "tied": Form(
        "E + A/N^α + B/D^α",
        (FLOOR, TERM, TERM, EXPONENT),
        lambda n, d, c, e, a, b, alpha: [e, a - alpha * n, b - alpha * d],
    ),
    "additive": Form(
        "E + A/N^α + B/D^β",
        (FLOOR, TERM, TERM, EXPONENT, EXPONENT),
        lambda n, d, c, e, a, b, alpha, beta: [e, a - alpha * n, b - beta * d],
    ),
    "coupled": Form(
        "E + (A/N^α + B/D^β)^p",
        (FLOOR, TERM, TERM, EXPONENT, EXPONENT, COUPLING),
        lambda n, d, c, e, a, b, alpha, beta, p: [e, _coupled(a - alpha * n, b - beta * d, p)],
    ),
    "coupled and tied": Form(
        "E + (A/N^α + B/D^α)^p",
        (FLOOR, TERM, TERM, EXPONENT, COUPLING),
        lambda n, d, c, e, a, b, alpha, p: [e, _coupled(a - alpha * n, b - alpha * d, p)],
    ),
    # Badly trained small runs make a free exponent too steep, and so the floor too high.
    "capped": Form(
        f"E + (A/N^α + B/D^α)^p, with αp ≤ {STEEPEST}",
        (FLOOR, TERM, TERM, _capped(STEEPEST), COUPLING),
        lambda n, d, c, e, a, b, alpha, p: [e, _coupled(a - alpha * n, b - alpha * d, p)],
        recency=LOCAL_RECENCY,
    ),
    "transient": Form(
        f"E + (A/N^α + B/D^α)^p + J/C^δ, with αp ≤ {STEEPEST}",
        (FLOOR, TERM, TERM, _capped(STEEPEST), COUPLING, FADING_TERM, FADING_EXPONENT),
        lambda n, d, c, e, a, b, alpha, p, j, delta: [
            e,
            _coupled(a - alpha * n, b - alpha * d, p),
            j - delta * c,
        ],
    ),
}
SURFACES["additive, unweighted"] = replace(SURFACES["additive"], recency=None)


def curves(steepest: float) -> dict[str, Form]:
    """Returns the forms for runs along one line, where a lasting exponent is `steepest` at most."""
    return {
        "compute": Form(
            "E + K/C^γ",
            (FLOOR, TERM, EXPONENT),
            lambda n, d, c, e, k, gamma: [e, k - gamma * c],
        ),
        "compute, capped": Form(
            f"E + K/C^γ, with γ ≤ {steepest}",
            (FLOOR, TERM, _capped(steepest)),
            lambda n, d, c, e, k, gamma: [e, k - gamma * c],
            recency=LOCAL_RECENCY,
        ),
        "compute, transient": Form(
            f"E + K/C^γ + J/C^δ, with γ ≤ {steepest}",
            (FLOOR, TERM, _capped(steepest), FADING_TERM, FADING_EXPONENT),
            lambda n, d, c, e, k, gamma, j, delta: [e, k - gamma * c, j - delta * c],
        ),
    }


def fit_through_minima(form: Form, minima: list[Profile], draws: int) -> Predictor:
    """Fits a curve through the IsoFLOP minima. Another size costs what it does at the largest."""
    best = [(m.best_params[0], m.best_tokens[0], m.flops, m.best_loss[0]) for m in minima]
    runs = Runs(*np.log(best).T)
    at_best_size = form.fit(runs, np.ones(len(minima)), draws)
    best_size = np.polynomial.Polynomial.fit(runs.flops, runs.params, 1)

    squares, excesses = [], []
    for minimum in minima[-3:]:
        squares.append(np.log(minimum.sizes / minimum.best_params[0]) ** 2)
        excesses.append(np.log(minimum.losses / minimum.best_loss[0]))
    square, excess = np.concatenate(squares), np.concatenate(excesses)
    weights = _closeness(excess, NEAR_FRONTIER) * square
    curvature = weights @ excess / (weights @ square)
    return lambda inputs: at_best_size(inputs) + curvature * (inputs[0] - best_size(inputs[2])) ** 2


def nearness(runs: Runs) -> Values:
    """Returns 1 for a run on the compute-optimal frontier, and less the further it is above."""
    return _closeness(_excess(runs), NEAR_FRONTIER)


def likeness(runs: Runs, log_ratio: float) -> Values:
    """Returns 1 for a well-trained run with this log of tokens per parameter, and else less."""
    ratios = runs.tokens - runs.params
    gaps = (ratios - np.clip(log_ratio, ratios.min(), ratios.max())) / ALIKE_RATIO
    return np.exp(-np.minimum(gaps**2 / 2, 30)) * _closeness(_excess(runs), ALIKE_ABOVE_FRONTIER)


def _closeness(excess: Values, scale: float) -> Values:
    return (1 + (excess / scale) ** 2) ** -2


def _excess(runs: Runs) -> Values:
    """Returns how far each run lies above the lower convex hull of log loss against log compute."""
    x, y = runs.flops, runs.losses
    hull: list[int] = []
    for index in np.lexsort((y, x)):
        if hull and y[index] >= y[hull[-1]]:
            continue
        while len(hull) > 1:
            first, last = hull[-2:]
            if (y[last] - y[first]) * (x[index] - x[first]) < (y[index] - y[first]) * (
                x[last] - x[first]
            ):
                break
            hull.pop()
        hull.append(index)
    return y - np.interp(x, x[hull], y[hull])
