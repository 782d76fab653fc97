"""Minimises the summed Huber loss of a model's residuals, many times at once.

A bootstrap needs a thousand fits, and SciPy's solvers take them one at a time, so this is
Levenberg–Marquardt over a batch.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

DELTA = 1e-3  # where the Huber loss turns from a parabola to a line, as in Hoffmann et al. 2022
MOST_STEPS = 400
TOLERANCE = 1e-9
LARGEST_LOG = 200.0
NUDGE = 1e-6  # for finite differences
BATCH_POINTS = 50_000  # fits × points at once

Design = Float[np.ndarray, "points terms unknowns"]
Thetas = Float[np.ndarray, "batch unknowns"]
Bounds = Float[np.ndarray, "2 unknowns"]
PerPoint = Float[np.ndarray, "batch points"]
PerFit = Float[np.ndarray, "batch"]
Jacobian = Float[np.ndarray, "batch points unknowns"]
Model = Callable[[Thetas], PerPoint]


@dataclass(frozen=True)
class LogSumExp:
    """The model log L = logsumexp(design @ theta), such as a sum of power laws.

    It knows its derivatives, so it fits faster than a model that needs finite differences.
    """

    design: Design

    def __call__(self, thetas: Thetas) -> PerPoint:
        return np.log(self._terms(thetas).sum(0))

    def linearised(self, thetas: Thetas) -> tuple[PerPoint, Jacobian]:
        terms = self._terms(thetas)
        total = terms.sum(0)
        return np.log(total), ((terms / total).T @ self.design).swapaxes(0, 1)

    def _terms(self, thetas: Thetas) -> Float[np.ndarray, "terms batch points"]:
        return np.exp(np.minimum(thetas @ self.design.transpose(1, 2, 0), LARGEST_LOG))


def minimise(
    model: Model,
    targets: PerPoint,
    counts: PerPoint,
    starts: Thetas,
    bounds: Bounds,
    delta: float = DELTA,
) -> tuple[Thetas, PerFit]:
    """Returns the local minimum from each start, and its objective.

    `counts` says how many times each point is taken. Any of `targets`, `counts` and `starts`
    may have a single row, which then holds for every fit. An infinite `delta` is least squares.
    """
    fits = max(len(targets), len(counts), len(starts))
    points, unknowns = targets.shape[1], starts.shape[1]
    targets = np.broadcast_to(targets, (fits, points))
    counts = np.broadcast_to(counts, (fits, points))
    starts = np.broadcast_to(starts, (fits, unknowns))

    thetas, objectives = np.empty((fits, unknowns)), np.empty(fits)
    batch_size = max(1, BATCH_POINTS // points)
    for first in range(0, fits, batch_size):
        batch = slice(first, first + batch_size)
        thetas[batch], objectives[batch] = _levenberg_marquardt(
            model, targets[batch], counts[batch], starts[batch], bounds, delta
        )
    return thetas, objectives


def _levenberg_marquardt(
    model: Model, targets: PerPoint, counts: PerPoint, starts: Thetas, bounds: Bounds, delta: float
) -> tuple[Thetas, PerFit]:
    """Takes damped Gauss–Newton steps within the bounds, until each fit stops improving."""
    thetas = starts.copy()
    identity = np.eye(starts.shape[1])
    objectives = _huber_loss(model(thetas) - targets, counts, delta)
    damping = np.full(len(thetas), 1e-3)
    # Outside ±delta the loss has no curvature. Lending it that of the parabola which touches it
    # is safe but slow, so the loan shrinks for as long as steps succeed.
    loan = np.ones(len(thetas))
    active = np.arange(len(thetas))  # the fits that aren't done
    for _ in range(MOST_STEPS):
        theta, target, count = thetas[active], targets[active], counts[active]
        predictions, jacobian = _linearised(model, theta)
        residuals = predictions - target
        weights = 1 / np.maximum(np.abs(residuals) / delta, 1)
        gradient = ((count * weights * residuals)[:, None] @ jacobian)[:, 0]

        weights = count * np.where(weights < 1, loan[active, None] * weights, 1)
        # An unknown that presses on its bound stays there, and the others move without it.
        free = np.where(gradient > 0, theta > bounds[0], theta < bounds[1])
        curvature = (jacobian.mT * weights[:, None]) @ jacobian * free[:, None] * free[..., None]
        curvature += damping[active, None, None] * identity
        step = np.linalg.solve(curvature, (gradient * free)[..., None])[..., 0]
        proposal = np.clip(theta - step, bounds[0], bounds[1])
        gain = objectives[active] - _huber_loss(model(proposal) - target, count, delta)

        # A step that helps is kept, and the next is bolder. After any other, the next is warier.
        better = gain > 0
        thetas[active[better]] = proposal[better]
        objectives[active[better]] -= gain[better]
        was_safe = loan[active] == 1
        growth = np.where(was_safe, 8, 2)
        damping[active] = np.maximum(damping[active] * np.where(better, 0.25, growth), 1e-12)
        loan[active] = np.clip(loan[active] * np.where(better, 0.5, 8), 1e-3, 1)
        is_done = np.where(better, gain < TOLERANCE * objectives[active], damping[active] > 1e4)
        active = active[~is_done]
        if not len(active):
            break
    return thetas, objectives


def _linearised(model: Model, thetas: Thetas) -> tuple[PerPoint, Jacobian]:
    if isinstance(model, LogSumExp):
        return model.linearised(thetas)
    fits, unknowns = thetas.shape
    nudged = thetas[:, None] + NUDGE * np.eye(1 + unknowns, unknowns, -1)  # the first isn't
    predictions = model(nudged.reshape(-1, unknowns)).reshape(fits, 1 + unknowns, -1)
    return predictions[:, 0], (predictions[:, 1:] - predictions[:, :1]).mT / NUDGE


def _huber_loss(residuals: PerPoint, counts: PerPoint, delta: float) -> PerFit:
    size = np.abs(residuals)
    inner = np.minimum(size, delta)
    return np.sum(counts * inner * (size - inner / 2), axis=-1)
