"""Power laws above a floor: L = E + A/N^α + B/D^β, and the same with one variable."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from nanochat_jax.scaling.fit import huber
from nanochat_jax.scaling.fit.bootstrap import Frontier, PowerLaw, Samples, Values, noise_like

EXPONENTS = (0.01, 3.0)  # the range that is searched
LOG_SHARES = (-12.0, 3.0)  # likewise for each term, as a share of a typical loss
START_EXPONENTS = (0.1, 0.35, 1.0)
START_SHARES = (0.05, 0.5)
POINTS_PER_UNKNOWN = 4  # fewer than this are too few to resample
BATCH_POINTS = 50_000  # fits × points at once


@dataclass(frozen=True)
class Law:
    """floor + Σ terms[i](x[i]), where each exponent is negative."""

    floor: Samples
    terms: list[PowerLaw]
    objective: float

    def __call__(self, *x: float | Samples) -> Samples:
        return self.floor + sum(term(value) for term, value in zip(self.terms, x, strict=True))

    def best_guess(self, *x: Values) -> Values:
        return np.array([self(*point)[0] for point in zip(*x, strict=True)])

    def frontier(self, flops_per_token: PowerLaw) -> Frontier:
        """Minimises L(N, D) where a token costs k·N^g FLOPs, which is 6N if nothing else counts."""
        (size, data), log_k, g = self.terms, flops_per_token.log_scale, flops_per_token.exponent
        alpha, beta = -size.exponent, -data.exponent
        balance = np.log(alpha / (g * beta)) + size.log_scale - data.log_scale
        params = PowerLaw((balance - beta * log_k) / (alpha + g * beta), beta / (alpha + g * beta))
        return Frontier(params, PowerLaw(-log_k - g * params.log_scale, 1 - g * params.exponent))

    def at_bound(self) -> bool:
        return any(np.isclose(-term.exponent[0], EXPONENTS).any() for term in self.terms)


def unknowns(variables: int, tied: bool = False) -> int:
    return 1 + variables + (1 if tied else variables)


def fit_law(
    variables: Sequence[Values], losses: Values, tied: bool = False, draws: int = 0, seed: int = 0
) -> Law:
    """Needs more points than unknowns. `tied` gives all the variables one exponent."""
    count, size = len(variables), unknowns(len(variables), tied)
    # Centred, theta holds each term's log share of the loss at a typical point, then the exponents.
    centres, level = np.log(variables).mean(1), np.log(losses).mean()
    target = np.log(losses) - level
    slots = [1 + count + (0 if tied else i) for i in range(count)]
    design = np.zeros((len(losses), 1 + count, size))
    design[:, :, : 1 + count] = np.eye(1 + count)
    for i, slot in enumerate(slots):
        design[:, 1 + i, slot] = centres[i] - np.log(variables[i])
    bounds = np.array([LOG_SHARES] * (1 + count) + [EXPONENTS] * (size - 1 - count)).T

    def solve(*arrays: Float[np.ndarray, "..."]) -> tuple[huber.Thetas, Samples]:
        batch = max(len(np.atleast_2d(array)) for array in arrays)
        full = [np.broadcast_to(array, (batch, array.shape[-1])) for array in arrays]
        step = max(1, BATCH_POINTS // len(losses))
        parts = [
            huber.minimise(design, *(array[i : i + step] for array in full), bounds)  # type: ignore[call-arg]
            for i in range(0, batch, step)
        ]
        return np.concatenate([p[0] for p in parts]), np.concatenate([p[1] for p in parts])

    grid = [np.log(START_SHARES)] * (1 + count) + [np.array(START_EXPONENTS)] * (size - 1 - count)
    once = np.ones(len(losses))
    found, values = solve(target, once, np.array(list(itertools.product(*grid))))
    thetas = best = found[[values.argmin()]]
    if draws:
        rng = np.random.default_rng(seed)
        if len(losses) >= POINTS_PER_UNKNOWN * size:
            counts = rng.multinomial(len(losses), once / len(losses), draws)
            redone, _ = solve(target, counts, best)
        else:  # a resample would often have too few different points to fit
            fitted = huber.log_prediction(design, best)[0]
            noise = noise_like(target - fitted, len(losses) - size, (draws, len(losses)), rng)
            redone, _ = solve(fitted + noise, once, best)
        thetas = np.concatenate([best, redone])
    terms = [
        PowerLaw(level + thetas[:, 1 + i] + thetas[:, slot] * centres[i], -thetas[:, slot])
        for i, slot in enumerate(slots)
    ]
    return Law(np.exp(level + thetas[:, 0]), terms, float(values.min()))
