"""Chinchilla's first approach: at each amount of compute, find the size whose curve is lowest.

Those lowest points are the envelope of the training curves. A power law through their sizes is
the compute-optimal frontier.
"""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int

from nanochat_jax.scaling.fit.bootstrap import Frontier, PowerLaw, Values, group_close
from nanochat_jax.scaling.fit.table import Curve, Row, column

GRID_POINTS = 300
SAME_SIZE = 0.02
FEWEST_CURVES = 4
FEWEST_WINNERS = 3
LEAST_USABLE_SHARE = 0.8  # of the runs, and of the bootstrap's draws


@dataclass(frozen=True)
class Envelope:
    curves: list[tuple[Row, Curve]]
    flops: Values  # where the lowest curve has both a smaller and a larger rival
    params: Values  # of the lowest curve there
    losses: Values
    frontier: Frontier


def fit_envelope(rows: list[Row], draws: int) -> Envelope | None:
    """Returns the envelope, or None unless at least three sizes are each the best for a while.

    The bootstrap's draws resample the curves.
    """
    curves = _curves(rows)
    if len(curves) < FEWEST_CURVES:
        return None
    ends = [end for _, curve in curves for end in (curve.flops[0], curve.flops[-1])]
    grid = np.geomspace(min(ends), max(ends), GRID_POINTS)
    log_losses = np.array([_log_losses_at(grid, curve) for _, curve in curves])
    sizes = np.array([row.params for row, _ in curves])
    flops_per_token = np.array([row.flops / row.tokens for row, _ in curves])

    def fit_lines(chosen: Int[np.ndarray, "curves"]) -> Float[np.ndarray, "2 2"] | None:
        """Returns the slopes, then the intercepts, of log N and log D against log FLOPs."""
        places, winners = _winners(log_losses[chosen], sizes[chosen])
        winners = chosen[winners]
        if len(set(sizes[winners])) < 2:
            return None
        best = np.log([sizes[winners], grid[places] / flops_per_token[winners]])
        return np.polyfit(np.log(grid[places]), best.T, 1)

    all_curves = np.arange(len(curves))
    estimate = fit_lines(all_curves)
    places, winners = _winners(log_losses, sizes)
    if estimate is None or len(set(sizes[winners])) < FEWEST_WINNERS:
        return None

    rng = np.random.default_rng(0)
    refits = []
    for _ in range(draws):
        refit = fit_lines(np.unique(rng.choice(all_curves, len(all_curves))))
        if refit is not None:
            refits.append(refit)
    if len(refits) < LEAST_USABLE_SHARE * draws:
        refits = []  # an interval from only the draws that worked would be too narrow
    fits = np.array([estimate, *refits])
    slopes, intercepts = fits[:, 0], fits[:, 1]
    frontier = Frontier(
        params=PowerLaw(intercepts[:, 0], slopes[:, 0]),
        tokens=PowerLaw(intercepts[:, 1], slopes[:, 1]),
    )
    losses = np.exp(log_losses[winners, places])
    return Envelope(curves, grid[places], sizes[winners], losses, frontier)


def _curves(rows: list[Row]) -> list[tuple[Row, Curve]]:
    """Returns the training curves, or where there are none, each size's final losses as a curve."""
    if any(row.curve for row in rows):
        return [(row, row.curve) for row in rows if row.curve and len(row.curve.flops) > 1]
    groups = group_close(column(rows, "params"), SAME_SIZE)
    curves = []
    rows_used = 0
    for group in np.unique(groups):
        same_size = [rows[index] for index in np.flatnonzero(groups == group)]
        flops, which = np.unique(column(same_size, "flops"), return_inverse=True)
        if len(flops) > 1:
            mean_losses = np.bincount(which, column(same_size, "loss")) / np.bincount(which)
            curves.append((same_size[0], Curve(flops, mean_losses)))
            rows_used += len(same_size)
    # Where few sizes recur, those that do would win for want of rivals.
    return curves if rows_used >= LEAST_USABLE_SHARE * len(rows) else []


def _log_losses_at(flops: Values, curve: Curve) -> Values:
    """Interpolates a curve in log-log. Beyond its ends the loss is infinite, so it can't win."""
    return np.interp(
        np.log(flops), np.log(curve.flops), np.log(curve.losses), left=np.inf, right=np.inf
    )


def _winners(
    log_losses: Float[np.ndarray, "curves grid"], sizes: Values
) -> tuple[Int[np.ndarray, "places"], Int[np.ndarray, "places"]]:
    """Returns where the lowest curve has a smaller and a larger rival, and which curve it is."""
    winners = log_losses.argmin(0)
    size_ratios = np.where(np.isfinite(log_losses), sizes[:, None] / sizes[winners], 1)
    places = np.flatnonzero((size_ratios.min(0) < 1) & (size_ratios.max(0) > 1))
    return places, winners[places]
