"""Chinchilla's second approach: the best size at each budget, and a line through those sizes."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float
from scipy.interpolate import Akima1DInterpolator

from nanochat_jax.scaling.fit.bootstrap import (
    Frontier,
    PowerLaw,
    Samples,
    Values,
    group_close,
    noise_like,
)
from nanochat_jax.scaling.fit.options import FitOptions
from nanochat_jax.scaling.fit.table import Row, column

SAME_BUDGET = 0.03
NEAR_NAMED_BUDGET = 0.15
FEWEST_SIZES = 3
GRID = 400


@dataclass(frozen=True)
class Profile:
    """One budget's loss against size."""

    flops: float
    rows: list[Row]
    sizes: Values  # a fine grid
    losses: Values  # the curve on it
    edge: str | None  # "smallest" or "largest" where the minimum isn't bracketed
    best_params: Samples
    best_tokens: Samples
    best_loss: Samples


def by_budget(rows: list[Row], named: tuple[float, ...] = ()) -> dict[float, list[Row]]:
    """In rising order. A run that is near none of the `named` budgets is in no group."""
    flops, budgets = column(rows, "flops"), column(rows, "budget")
    if not named and np.isnan(budgets).all():
        groups = group_close(flops, SAME_BUDGET)
        budgets = np.array([np.median(flops[groups == group]) for group in groups])
    else:
        known = np.array(named) if named else np.unique(budgets[~np.isnan(budgets)])
        distances = np.abs(np.log(flops[:, None] / known))
        is_near = distances.min(1) <= np.log1p(NEAR_NAMED_BUDGET)
        nearest = np.where(is_near, known[distances.argmin(1)], np.nan if named else flops)
        budgets = np.where(np.isnan(budgets) | bool(named), nearest, budgets)
    return {
        float(budget): [row for row, b in zip(rows, budgets, strict=True) if b == budget]
        for budget in np.unique(budgets[~np.isnan(budgets)])
    }


def profiles(rows: list[Row], options: FitOptions) -> list[Profile]:
    """One for each budget with enough sizes, or none if the runs weren't laid out in budgets."""
    groups = {
        budget: group
        for budget, group in by_budget(rows, options.budgets).items()
        if len({row.params for row in group}) >= FEWEST_SIZES
    }
    is_declared = bool(options.budgets) or not np.isnan(column(rows, "budget")).all()
    if not is_declared and sum(map(len, groups.values())) < 0.8 * len(rows):
        return []
    rng = np.random.default_rng(0)
    return [_profile(budget, group, options, rng) for budget, group in groups.items()]


def loose_budgets(rows: list[Row]) -> list[float]:
    """The middles of the runs' FLOPs, if those fall into clusters too wide to be taken as given."""
    flops = np.sort(column(rows, "flops"))
    clusters = np.split(flops, np.flatnonzero(flops[1:] > 1.4 * flops[:-1]) + 1)
    is_tight = all(len(c) >= FEWEST_SIZES and c[-1] < 1.3 * c[0] for c in clusters)
    return [float(np.median(cluster)) for cluster in clusters if is_tight]


def frontier(bracketed: list[Profile], draws: int) -> Frontier:
    """The draws scatter the minima as they are scattered about the line, which needs three."""
    flops = np.array([profile.flops for profile in bracketed])

    def line(values: Values) -> PowerLaw:
        best = PowerLaw.through(flops, values[None])
        if len(flops) < 3 or not draws:
            return best
        fitted = np.array([best(budget)[0] for budget in flops])
        shape, rng = (draws, len(flops)), np.random.default_rng(0)
        noise = noise_like(np.log(values / fitted), len(flops) - 2, shape, rng)
        return PowerLaw.through(
            flops, np.vstack([values, fitted * np.exp(np.clip(noise, -99, 99))])
        )

    return Frontier(
        line(np.array([profile.best_params[0] for profile in bracketed])),
        line(np.array([profile.best_tokens[0] for profile in bracketed])),
    )


def _profile(
    flops: float, rows: list[Row], options: FitOptions, rng: np.random.Generator
) -> Profile:
    log_sizes, log_losses = np.log(column(rows, "params")), np.log(column(rows, "loss"))
    x, size_of, repeats = np.unique(log_sizes, return_inverse=True, return_counts=True)
    y = np.bincount(size_of, log_losses) / repeats
    # The noise is that between seeds, or without seeds, what a smooth curve leaves unexplained.
    if len(rows) > len(x):
        residuals, freedom = log_losses - y[size_of], len(rows) - len(x)
    else:
        degree = 2 if len(x) < 6 else 3
        residuals, freedom = y - np.polynomial.Polynomial.fit(x, y, degree)(x), len(x) - degree - 1
    curves = y[None]
    if freedom:
        noise = noise_like(residuals, freedom, (options.bootstrap, len(x)), rng)
        curves = np.vstack([y, y + np.clip(noise / np.sqrt(repeats), -9, 9)])

    grid = np.linspace(x[0], x[-1], GRID)
    smooth = INTERPOLATORS[options.minima](x, curves, grid)
    lowest = smooth.argmin(1)
    at_edge = {0: "smallest", len(x) - 1: "largest"}.get(int(y.argmin()))
    tokens = np.bincount(size_of, np.log(column(rows, "tokens") * flops / column(rows, "flops")))
    return Profile(
        flops=flops,
        rows=rows,
        sizes=np.exp(grid),
        losses=np.exp(smooth[0]),
        edge=at_edge or {0: "smallest", GRID - 1: "largest"}.get(int(lowest[0])),
        best_params=np.exp(grid[lowest]),
        best_tokens=np.exp(np.interp(grid[lowest], x, tokens / repeats)),
        best_loss=np.exp(smooth.min(1)),
    )


Curves = Float[np.ndarray, "samples points"]
INTERPOLATORS: dict[str, Callable[[Values, Curves, Values], Curves]] = {
    "akima": lambda x, y, grid: Akima1DInterpolator(x, y.T)(grid).T,
    "parabola": lambda x, y, grid: (np.vander(grid, 3) @ np.polyfit(x, y.T, 2)).T,
}
