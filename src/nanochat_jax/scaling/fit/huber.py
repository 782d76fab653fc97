"""Fits a sum of power laws by the summed Huber loss of its log residuals, many times at once.

The model is log L = logsumexp(design @ theta). A bootstrap needs a thousand such fits, and
SciPy's solvers take them one at a time, so this is Levenberg–Marquardt over a batch.
"""

import numpy as np
from jaxtyping import Float

Design = Float[np.ndarray, "points terms unknowns"]
Thetas = Float[np.ndarray, "batch unknowns"]
PerPoint = Float[np.ndarray, "batch points"]

DELTA = 1e-3  # as in Hoffmann et al. 2022
MOST_STEPS = 400
TOLERANCE = 1e-9
LARGEST_LOG = 200.0


def log_prediction(design: Design, thetas: Thetas) -> PerPoint:
    return np.log(_terms(design, thetas).sum(0))


def objective(residuals: PerPoint, counts: PerPoint) -> Float[np.ndarray, "batch"]:
    size = np.abs(residuals)
    inner = np.minimum(size, DELTA)
    return np.sum(counts * inner * (size - inner / 2), axis=-1)


def minimise(
    design: Design,
    log_losses: PerPoint,
    counts: PerPoint,
    starts: Thetas,
    bounds: Float[np.ndarray, "2 unknowns"],
) -> tuple[Thetas, Float[np.ndarray, "batch"]]:
    """The local minimum from each start, and its objective. `counts` repeats points."""
    thetas, identity = starts.copy(), np.eye(starts.shape[1])
    values = objective(log_prediction(design, thetas) - log_losses, counts)
    damping = np.full(len(thetas), 1e-3)
    # Outside ±DELTA the loss has no curvature. Lending it that of the parabola which touches it
    # is safe but slow, so the loan shrinks for as long as steps succeed.
    loan = np.ones(len(thetas))
    active = np.arange(len(thetas))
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
        trial = np.clip(theta - step, *bounds)
        gain = values[active] - objective(log_prediction(design, trial) - target, count)

        better = gain > 0
        thetas[active[better]] = trial[better]
        values[active[better]] -= gain[better]
        was_safe = loan[active] == 1
        damping[active] *= np.where(better, 0.25, np.where(was_safe, 8, 2))
        damping[active] = np.maximum(damping[active], 1e-12)
        loan[active] = np.clip(loan[active] * np.where(better, 0.5, 8), 1e-3, 1)
        is_done = np.where(better, gain < TOLERANCE * values[active], damping[active] > 1e4)
        active = active[~is_done]
        if not len(active):
            break
    return thetas, values


def _terms(design: Design, thetas: Thetas) -> Float[np.ndarray, "terms batch points"]:
    return np.exp(np.minimum(thetas @ design.transpose(1, 2, 0), LARGEST_LOG))
