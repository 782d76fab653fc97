"""Fits a sum of power laws by the summed Huber loss of its log residuals, many times at once.

The model is log L = logsumexp(design @ theta). A bootstrap needs a thousand such fits, and
SciPy's solvers take them one at a time, so this is Levenberg–Marquardt over a batch.
"""

import numpy as np
from jaxtyping import Float

DELTA = 1e-3  # where the Huber loss turns from a parabola to a line, as in Hoffmann et al. 2022
MOST_STEPS = 400
TOLERANCE = 1e-9
LARGEST_LOG = 200.0
BATCH_POINTS = 50_000  # fits × points at once

Design = Float[np.ndarray, "points terms unknowns"]
Thetas = Float[np.ndarray, "batch unknowns"]
Bounds = Float[np.ndarray, "2 unknowns"]
PerPoint = Float[np.ndarray, "batch points"]
PerFit = Float[np.ndarray, "batch"]


def minimise(
    design: Design, log_losses: PerPoint, counts: PerPoint, starts: Thetas, bounds: Bounds
) -> tuple[Thetas, PerFit]:
    """Returns the local minimum from each start, and its objective.

    `counts` says how many times each point is taken. Any of `log_losses`, `counts` and `starts`
    may have a single row, which then holds for every fit.
    """
    fits = max(len(log_losses), len(counts), len(starts))
    points, _, unknowns = design.shape
    log_losses = np.broadcast_to(log_losses, (fits, points))
    counts = np.broadcast_to(counts, (fits, points))
    starts = np.broadcast_to(starts, (fits, unknowns))

    thetas, objectives = np.empty((fits, unknowns)), np.empty(fits)
    batch_size = max(1, BATCH_POINTS // points)
    for first in range(0, fits, batch_size):
        batch = slice(first, first + batch_size)
        thetas[batch], objectives[batch] = _levenberg_marquardt(
            design, log_losses[batch], counts[batch], starts[batch], bounds
        )
    return thetas, objectives


def log_prediction(design: Design, thetas: Thetas) -> PerPoint:
    return np.log(_terms(design, thetas).sum(0))


def _levenberg_marquardt(
    design: Design, log_losses: PerPoint, counts: PerPoint, starts: Thetas, bounds: Bounds
) -> tuple[Thetas, PerFit]:
    """Takes damped Gauss–Newton steps within the bounds, until each fit stops improving."""
    thetas = starts.copy()
    identity = np.eye(starts.shape[1])
    objectives = _huber_loss(log_prediction(design, thetas) - log_losses, counts)
    damping = np.full(len(thetas), 1e-3)
    # Outside ±DELTA the loss has no curvature. Lending it that of the parabola which touches it
    # is safe but slow, so the loan shrinks for as long as steps succeed.
    loan = np.ones(len(thetas))
    active = np.arange(len(thetas))  # the fits that aren't done
    for _ in range(MOST_STEPS):
        theta, target, count = thetas[active], log_losses[active], counts[active]
        terms = _terms(design, theta)
        total = terms.sum(0)
        residuals = np.log(total) - target
        jacobian = ((terms / total).T @ design).swapaxes(0, 1)
        weights = DELTA / np.maximum(np.abs(residuals), DELTA)
        gradient = ((count * weights * residuals)[:, None] @ jacobian)[:, 0]

        weights = count * np.where(weights < 1, loan[active, None] * weights, 1)
        # An unknown that presses on its bound stays there, and the others move without it.
        free = np.where(gradient > 0, theta > bounds[0], theta < bounds[1])
        curvature = (jacobian.mT * weights[:, None]) @ jacobian * free[:, None] * free[..., None]
        curvature += damping[active, None, None] * identity
        step = np.linalg.solve(curvature, (gradient * free)[..., None])[..., 0]
        proposal = np.clip(theta - step, bounds[0], bounds[1])
        gain = objectives[active] - _huber_loss(log_prediction(design, proposal) - target, count)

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


def _huber_loss(residuals: PerPoint, counts: PerPoint) -> PerFit:
    size = np.abs(residuals)
    inner = np.minimum(size, DELTA)
    return np.sum(counts * inner * (size - inner / 2), axis=-1)


def _terms(design: Design, thetas: Thetas) -> Float[np.ndarray, "terms batch points"]:
    """Returns each term of the law, the floor included, at each point."""
    return np.exp(np.minimum(thetas @ design.transpose(1, 2, 0), LARGEST_LOG))
