"""Chinchilla's third approach: fit the loss as power laws above a floor, L = E + A/N^α + B/D^β.

The same code fits a law of one variable, such as L = E + K/C^γ. regression.py does the fitting.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nanochat_jax.scaling.fit import huber
from nanochat_jax.scaling.fit.bootstrap import Frontier, PowerLaw, Samples, Values
from nanochat_jax.scaling.fit.regression import Unknown, regress

EXPONENTS = (0.01, 3.0)  # the range that is searched
LOG_SHARES = (-12.0, 3.0)  # likewise for each term, as a share of a typical loss
# The search starts from every combination of these.
START_EXPONENTS = (0.1, 0.35, 1.0)
START_SHARES = (0.05, 0.5)
SHARE = Unknown(*LOG_SHARES, starts=tuple(map(math.log, START_SHARES)))
EXPONENT = Unknown(*EXPONENTS, starts=START_EXPONENTS)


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
    variables: Sequence[Values],
    losses: Values,
    tied: bool = False,
    draws: int = 0,
    squares: bool = False,
) -> Law:
    """Fits a law to more points than it has unknowns. `tied` gives all variables one exponent.

    The unknowns, theta, are first the log share of the floor and of each term in the loss at a
    typical point, and then the exponents. That point is the mean of the logs.
    With `squares` it minimises the squared residuals in L, and not their Huber loss in log L.
    """
    points = len(losses)
    unknowns = count_unknowns(len(variables), tied)
    shares = 1 + len(variables)
    exponents = unknowns - shares
    # Where in theta each variable's exponent is.
    slots = [shares if tied else shares + i for i in range(len(variables))]

    centres = np.log(variables).mean(1)
    level = np.log(losses).mean()
    design = np.zeros((points, shares, unknowns))
    design[:, :, :shares] = np.eye(shares)
    for i, slot in enumerate(slots):
        design[:, 1 + i, slot] = centres[i] - np.log(variables[i])

    log_model, unknown = huber.LogSumExp(design), [SHARE] * shares + [EXPONENT] * exponents
    if squares:
        fit = regress(lambda t: np.exp(level + log_model(t)), losses, unknown, draws, math.inf)
    else:
        fit = regress(log_model, np.log(losses) - level, unknown, draws)

    thetas = fit.thetas
    floor = np.exp(level + thetas[:, 0])
    terms = [
        PowerLaw(level + thetas[:, 1 + i] + thetas[:, slot] * centres[i], -thetas[:, slot])
        for i, slot in enumerate(slots)
    ]
    return Law(floor, terms, fit.objective)


def count_unknowns(variables: int, tied: bool = False) -> int:
    """Counts the floor, a scale for each variable, and the exponents."""
    exponents = 1 if tied else variables
    return 1 + variables + exponents
