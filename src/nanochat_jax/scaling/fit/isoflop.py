"""Chinchilla's second approach: find the best size at each budget of FLOPs.

An IsoFLOP curve, or profile, is the loss against the size for the runs of one budget. A power
law through the curves' minima is the compute-optimal frontier.
"""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float
from scipy.interpolate import Akima1DInterpolator

from nanochat_jax.config.commands import FitOptions
from nanochat_jax.scaling.fit.bootstrap import (
    Frontier,
    PowerLaw,
    Samples,
    Values,
    group_close,
    noise_like,
)
from nanochat_jax.scaling.fit.table import Row, column

SAME_BUDGET = 0.03
NEAR_NAMED_BUDGET = 0.15
FEWEST_SIZES = 3
FEWEST_MINIMA = 4  # for a law of the best loss against FLOPs
LEAST_SHARE_ON_CURVES = 0.8  # of the runs, where nobody has said that they lie in budgets
GRID_POINTS = 400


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


def fit_profiles(rows: list[Row], options: FitOptions) -> list[Profile]:
    """Fits a curve for each budget with enough sizes, or none if the runs don't lie in budgets."""
    groups = {
        budget: group
        for budget, group in by_budget(rows, options.budgets).items()
        if len({row.params for row in group}) >= FEWEST_SIZES
    }
    is_declared = bool(options.budgets) or not np.isnan(column(rows, "budget")).all()
    rows_on_curves = sum(len(group) for group in groups.values())
    if not is_declared and rows_on_curves < LEAST_SHARE_ON_CURVES * len(rows):
        return []
    rng = np.random.default_rng(0)
    return [
        _fit_profile(budget, group, options.minima, options.bootstrap, rng)
        for budget, group in groups.items()
    ]


def fit_frontier(bracketed: list[Profile], draws: int) -> Frontier:
    """Fits power laws through the best N and the best D of each budget."""
    flops = np.array([profile.flops for profile in bracketed])
    params = np.array([profile.best_params[0] for profile in bracketed])
    tokens = np.array([profile.best_tokens[0] for profile in bracketed])
    return Frontier(_fit_power_law(flops, params, draws), _fit_power_law(flops, tokens, draws))


def by_budget(rows: list[Row], named: tuple[float, ...] = ()) -> dict[float, list[Row]]:
    """Groups the runs by their budget, in rising order.

    With `named` budgets, each run joins the nearest, or no group if it is near none. Otherwise a
    run's own budget holds. If no run has one, those with nearly the same FLOPs share a budget.
    """
    flops, budgets = column(rows, "flops"), column(rows, "budget")
    is_blank = np.isnan(budgets)
    if named:
        budgets = _nearest_budgets(flops, np.array(named), otherwise=np.nan)
    elif is_blank.all():
        groups = group_close(flops, SAME_BUDGET)
        budgets = np.array([np.median(flops[groups == group]) for group in groups])
    else:
        nearest = _nearest_budgets(flops, np.unique(budgets[~is_blank]), otherwise=flops)
        budgets = np.where(is_blank, nearest, budgets)
    return {
        float(budget): [rows[index] for index in np.flatnonzero(budgets == budget)]
        for budget in np.unique(budgets[~np.isnan(budgets)])
    }


def loose_budgets(rows: list[Row]) -> list[float]:
    """Returns budgets to suggest, if the FLOPs fall into clusters too wide to be taken as given."""
    flops = np.sort(column(rows, "flops"))
    clusters = np.split(flops, np.flatnonzero(flops[1:] > 1.4 * flops[:-1]) + 1)
    for cluster in clusters:
        if len(cluster) < FEWEST_SIZES or cluster[-1] >= 1.3 * cluster[0]:
            return []
    return [float(np.median(cluster)) for cluster in clusters]


def _nearest_budgets(flops: Values, budgets: Values, otherwise: float | Values) -> Values:
    """Returns the nearest budget to each run's FLOPs, or `otherwise` where none is near."""
    distances = np.abs(np.log(flops[:, None] / budgets))
    is_near = distances.min(1) <= np.log1p(NEAR_NAMED_BUDGET)
    return np.where(is_near, budgets[distances.argmin(1)], otherwise)


def _fit_profile(
    flops: float, rows: list[Row], method: str, draws: int, rng: np.random.Generator
) -> Profile:
    """Finds the minimum of a smooth curve in log-log. The draws add noise to the runs' losses."""
    log_sizes, log_losses = np.log(column(rows, "params")), np.log(column(rows, "loss"))
    # x holds each log size once, and y the mean log loss of its runs.
    x, size_index, repeats = np.unique(log_sizes, return_inverse=True, return_counts=True)
    y = np.bincount(size_index, log_losses) / repeats

    # The noise is that between seeds, or without seeds, what a smooth curve leaves unexplained.
    if len(rows) > len(x):
        residuals = log_losses - y[size_index]
        freedom = len(rows) - len(x)
    else:
        degree = 2 if len(x) < 6 else 3
        residuals = y - np.polynomial.Polynomial.fit(x, y, degree)(x)
        freedom = len(x) - degree - 1
    samples = y[None]
    if freedom:
        noise = noise_like(residuals, freedom, (draws, len(x)), rng)
        samples = np.vstack([y, y + np.clip(noise / np.sqrt(repeats), -9, 9)])

    grid = np.linspace(x[0], x[-1], GRID_POINTS)
    curves = _interpolate(x, samples, grid, method)
    lowest = curves.argmin(1)
    # Each run's tokens are scaled to what the budget would buy exactly.
    log_tokens = np.log(column(rows, "tokens") * flops / column(rows, "flops"))
    mean_log_tokens = np.bincount(size_index, log_tokens) / repeats
    return Profile(
        flops=flops,
        rows=rows,
        sizes=np.exp(grid),
        losses=np.exp(curves[0]),
        edge=_edge_of_minimum(y) or _edge_of_minimum(curves[0]),
        best_params=np.exp(grid[lowest]),
        best_tokens=np.exp(np.interp(grid[lowest], x, mean_log_tokens)),
        best_loss=np.exp(curves.min(1)),
    )


def _interpolate(
    x: Values, y: Float[np.ndarray, "samples points"], grid: Values, method: str
) -> Float[np.ndarray, "samples grid"]:
    """Evaluates an Akima spline, or the least-squares parabola, through each row of `y`."""
    if method == "akima":
        return Akima1DInterpolator(x, y.T)(grid).T
    return (np.vander(grid, 3) @ np.polyfit(x, y.T, 2)).T


def _edge_of_minimum(losses: Values) -> str | None:
    """Returns which end of the sizes has the lowest loss, or None if neither does."""
    lowest = losses.argmin()
    if lowest == len(losses) - 1:
        return "largest"
    if lowest == 0:
        return "smallest"
    return None


def _fit_power_law(flops: Values, values: Values, draws: int) -> PowerLaw:
    """Fits a line in log-log. The draws scatter the points as they are scattered about it."""
    line = PowerLaw.through(flops, values[None])
    if len(flops) < 3 or not draws:  # two points show no scatter
        return line
    fitted = np.array([line(budget)[0] for budget in flops])
    rng = np.random.default_rng(0)
    noise = noise_like(np.log(values / fitted), len(flops) - 2, (draws, len(flops)), rng)
    scattered = fitted * np.exp(np.clip(noise, -99, 99))
    return PowerLaw.through(flops, np.vstack([values, scattered]))
