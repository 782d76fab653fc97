"""Chinchilla's third approach: fit the loss as power laws above a floor, L = E + A/N^α + B/D^β.

The same code fits a law of one variable, such as L = E + K/C^γ. huber.py does the minimising.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nanochat_jax.scaling.fit import huber
from nanochat_jax.scaling.fit.bootstrap import Frontier, PowerLaw, Samples, Values, noise_like

EXPONENTS = (0.01, 3.0)  # the range that is searched
LOG_SHARES = (-12.0, 3.0)  # likewise for each term, as a share of a typical loss
# The search starts from every combination of these.
START_EXPONENTS = (0.1, 0.35, 1.0)
START_SHARES = (0.05, 0.5)
POINTS_PER_UNKNOWN = 4  # fewer than this are too few to resample


@dataclass(frozen=True)
class Law:
    """L = floor + Σ terms[i](x[i]), where each exponent is negative."""

    floor: Samples
    terms: list[PowerLaw]
    objective: float  # the summed Huber loss that the fit reached

    def __call__(self, *x: float | Samples) -> Samples:
        """Returns the loss at one point, which has a value for each variable."""
        return self.floor + sum(term(value) for term, value in zip(self.terms, x, strict=True))

    def predict(self, *x: Values) -> Values:
        """Returns the estimate of the loss, without its draws, at many points."""
        return np.array([self(*point)[0] for point in zip(*x, strict=True)])

    def frontier(self, flops_per_token: PowerLaw) -> Frontier:
        """Minimises L(N, D) where a token costs k·N^g FLOPs, which is 6N if nothing else counts."""
        size_term, data_term = self.terms
        alpha, beta = -size_term.exponent, -data_term.exponent
        log_k, g = flops_per_token.log_scale, flops_per_token.exponent
        balance = np.log(alpha / (g * beta)) + size_term.log_scale - data_term.log_scale
        params = PowerLaw((balance - beta * log_k) / (alpha + g * beta), beta / (alpha + g * beta))
        tokens = PowerLaw(-log_k - g * params.log_scale, 1 - g * params.exponent)
        return Frontier(params, tokens)

    def at_bound(self) -> bool:
        """Returns whether an exponent ran to an end of the range that is searched."""
        return any(np.isclose(-term.exponent[0], EXPONENTS).any() for term in self.terms)


def fit_law(
    variables: Sequence[Values], losses: Values, tied: bool = False, draws: int = 0, seed: int = 0
) -> Law:
    """Fits a law to more points than it has unknowns. `tied` gives all variables one exponent.

    The unknowns, theta, are first the log share of the floor and of each term in the loss at a
    typical point, and then the exponents. That point is the mean of the logs.
    """
    points = len(losses)
    unknowns = count_unknowns(len(variables), tied)
    shares = 1 + len(variables)
    exponents = unknowns - shares
    # Where in theta each variable's exponent is.
    slots = [shares if tied else shares + i for i in range(len(variables))]

    centres = np.log(variables).mean(1)
    level = np.log(losses).mean()
    target = np.log(losses) - level
    design = np.zeros((points, shares, unknowns))
    design[:, :, :shares] = np.eye(shares)
    for i, slot in enumerate(slots):
        design[:, 1 + i, slot] = centres[i] - np.log(variables[i])
    bounds = np.array([LOG_SHARES] * shares + [EXPONENTS] * exponents).T

    start_values = [np.log(START_SHARES)] * shares + [np.array(START_EXPONENTS)] * exponents
    starts = np.array(list(itertools.product(*start_values)))
    once_each = np.ones((1, points))
    minima, objectives = huber.minimise(design, target[None], once_each, starts, bounds)
    best = minima[[objectives.argmin()]]

    thetas = best
    if draws:
        rng = np.random.default_rng(seed)
        if points >= POINTS_PER_UNKNOWN * unknowns:
            counts = rng.multinomial(points, np.ones(points) / points, draws)
            refits, _ = huber.minimise(design, target[None], counts, best, bounds)
        else:
            # A resample would often have too few different points: use a parametric bootstrap.
            fitted = huber.log_prediction(design, best)[0]
            noise = noise_like(target - fitted, points - unknowns, (draws, points), rng)
            refits, _ = huber.minimise(design, fitted + noise, once_each, best, bounds)
        thetas = np.concatenate([best, refits])

    floor = np.exp(level + thetas[:, 0])
    terms = [
        PowerLaw(level + thetas[:, 1 + i] + thetas[:, slot] * centres[i], -thetas[:, slot])
        for i, slot in enumerate(slots)
    ]
    return Law(floor, terms, float(objectives.min()))


def count_unknowns(variables: int, tied: bool = False) -> int:
    """Counts the floor, a scale for each variable, and the exponents."""
    exponents = 1 if tied else variables
    return 1 + variables + exponents
