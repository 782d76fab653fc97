"""Chinchilla's first approach: at each amount of compute, the size whose curve is lowest."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int

from nanochat_jax.scaling.fit.bootstrap import Frontier, PowerLaw, Values, group_close
from nanochat_jax.scaling.fit.table import Curve, Row, column

GRID = 300
SAME_SIZE = 0.02
FEWEST_CURVES = 4
FEWEST_WINNERS = 3
MOST = 0.8


@dataclass(frozen=True)
class Envelope:
    curves: list[tuple[Row, Curve]]
    flops: Values  # where the lowest curve has both a smaller and a larger rival
    params: Values
    losses: Values
    frontier: Frontier


def envelope(rows: list[Row], draws: int) -> Envelope | None:
    """None unless at least three sizes are each the best for a while. The draws resample curves."""
    curves = _curves(rows)
    if len(curves) < FEWEST_CURVES:
        return None
    ends = [end for _, curve in curves for end in (curve.flops[0], curve.flops[-1])]
    grid = np.geomspace(min(ends), max(ends), GRID)
    losses = np.array(
        [
            np.interp(np.log(grid), np.log(c.flops), np.log(c.losses), np.inf, np.inf)
            for _, c in curves
        ]
    )
    sizes = np.array([row.params for row, _ in curves])
    costs = np.array([row.flops / row.tokens for row, _ in curves])

    def lines(chosen: Int[np.ndarray, "curves"]) -> Float[np.ndarray, "2 2"] | None:
        places, winners = _winners(losses[chosen], sizes[chosen])
        winners = chosen[winners]
        if len(set(sizes[winners])) < 2:
            return None
        best = np.log([sizes[winners], grid[places] / costs[winners]])
        return np.polyfit(np.log(grid[places]), best.T, 1)

    everyone, rng = np.arange(len(curves)), np.random.default_rng(0)
    if (estimate := lines(everyone)) is None:
        return None
    places, winners = _winners(losses, sizes)
    if len(set(sizes[winners])) < FEWEST_WINNERS:
        return None
    redone = [lines(np.unique(rng.choice(everyone, len(everyone)))) for _ in range(draws)]
    usable = [fit for fit in redone if fit is not None]
    # An interval from only the draws that worked would be too narrow.
    fits = np.array([estimate, *usable * (len(usable) >= MOST * draws)])
    frontier = Frontier(*(PowerLaw(fits[:, 1, i], fits[:, 0, i]) for i in range(2)))
    return Envelope(curves, grid[places], sizes[winners], np.exp(losses[winners, places]), frontier)


def _winners(
    losses: Float[np.ndarray, "curves grid"], sizes: Values
) -> tuple[Int[np.ndarray, "places"], Int[np.ndarray, "places"]]:
    winners = losses.argmin(0)
    rivals = np.where(np.isfinite(losses), sizes[:, None] / sizes[winners], 1)
    places = np.flatnonzero((rivals.min(0) < 1) & (rivals.max(0) > 1))
    return places, winners[places]


def _curves(rows: list[Row]) -> list[tuple[Row, Curve]]:
    """Training curves, or where there are none, the final losses of each size's runs."""
    if any(row.curve for row in rows):
        return [(row, row.curve) for row in rows if row.curve and len(row.curve.flops) > 1]
    groups, curves, used = group_close(column(rows, "params"), SAME_SIZE), [], 0
    for group in np.unique(groups):
        alike = [row for row, g in zip(rows, groups, strict=True) if g == group]
        flops, which = np.unique(column(alike, "flops"), return_inverse=True)
        if len(flops) > 1:
            means = np.bincount(which, column(alike, "loss")) / np.bincount(which)
            curves.append((alike[0], Curve(flops, means)))
            used += len(alike)
    # Where few sizes recur, those that do would win for want of rivals.
    return curves if used >= MOST * len(rows) else []
