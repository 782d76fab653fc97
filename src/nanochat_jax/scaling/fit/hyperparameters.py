"""Laws for the best learning rate and batch size: each is a power law of N and D.

First, each size and horizon gets its optimum, from a bowl through its runs near the best. All bowls
share one shape, which a noisy or sparse grid couldn't show alone. Then the power laws go through
those optima. One beyond the edge of its grid counts only as a bound (a censored observation).
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from nanochat_jax.scaling.fit.bootstrap import Samples, Values, group_close, summarise
from nanochat_jax.scaling.fit.cells import Section, short, written
from nanochat_jax.scaling.fit.regression import Unknown, regress
from nanochat_jax.scaling.fit.table import Row, column

NAMES = {"lr": "learning rate", "batch_tokens": "batch size"}
SAME_SIZE, SAME_HORIZON = 0.01, 0.06  # a horizon is rounded to whole batches
BLOWN_UP = 1.3  # times the best loss, at a higher rate: the run diverged, though it stayed finite
WINDOW = 0.9  # the width of the bowl's weights, in the log of each setting
ROUNDS = 12
DAMPING, LONGEST_STEP = 0.7, 0.5
OUTLIER = 0.003  # in log loss. A run further from its bowl counts for less
DELTA = 0.3  # of the Huber loss, in the log of an optimum
COLLINEAR = 0.99
MOST_NAMED = 4  # settings, in a warning

Pair = Float[np.ndarray, "2"]  # for the learning rate and the batch size


@dataclass(frozen=True)
class Grid:
    """The runs of one size and horizon."""

    rows: list[Row]  # those that didn't diverge
    diverged: list[Row]
    optimum: Pair  # in logs, within the range that was tried
    beyond: Pair  # -1 or 1 where the optimum lies below or above that range

    @property
    def params(self) -> float:
        return float(np.median(column(self.rows, "params")))

    @property
    def tokens(self) -> float:
        return float(np.median(column(self.rows, "tokens")))

    @property
    def label(self) -> str:
        return f"N = {short(self.params)}, D = {short(self.tokens)}"

    @property
    def is_at_cliff(self) -> bool:
        """Whether the loss falls until the next rate diverges, so that the edge is the optimum."""
        highest = max(row.extra["lr"] for row in self.rows)
        return self.beyond[0] > 0 and any(row.extra["lr"] > highest for row in self.diverged)

    def edge(self, axis: int) -> str | None:
        if not self.beyond[axis] or (axis == 0 and self.is_at_cliff):
            return None
        return "highest" if self.beyond[axis] > 0 else "lowest"


@dataclass(frozen=True)
class SettingLaw:
    """scale · N^a · D^b"""

    log_scale: Samples
    params_exponent: Samples
    tokens_exponent: Samples

    def __call__(self, params: float, tokens: float) -> Samples:
        logs = self.params_exponent * math.log(params) + self.tokens_exponent * math.log(tokens)
        return np.exp(np.clip(self.log_scale + logs, -100, 100))

    def result(self) -> dict[str, Any]:
        return summarise(scale=self(1, 1), a=self.params_exponent, b=self.tokens_exponent)


@dataclass(frozen=True)
class Hyperparameters:
    grids: list[Grid]
    laws: dict[str, SettingLaw]  # by the keys of NAMES. A table may lack the batch size
    searched: list[str]  # those that vary within a grid
    warnings: list[str]

    def recommendation(self, params: float, tokens: float) -> dict[str, Any]:
        best = {name: law(params, tokens) for name, law in self.laws.items()}
        if "batch_tokens" in best:
            best["batch_tokens"] = np.maximum(1, best["batch_tokens"].round())
        return {"params": params, "tokens": tokens} | summarise(**dict.fromkeys(NAMES) | best)

    def result(self) -> dict[str, Any]:
        optima = []
        for grid in self.grids:
            optimum = {"params": grid.params, "tokens": grid.tokens} | dict.fromkeys(NAMES)
            optimum |= dict(zip(self.laws, np.exp(grid.optimum).tolist(), strict=False))
            counts = {"runs": len(grid.rows) + len(grid.diverged), "diverged": len(grid.diverged)}
            edges = {name: grid.edge(axis) for axis, name in enumerate(NAMES)}
            optima.append(optimum | counts | {"edges": edges})
        laws = {name: law.result() for name, law in self.laws.items()}
        return dict.fromkeys(NAMES) | laws | {"optima": optima}

    def sections(self, params: float, tokens: float) -> list[Section]:
        optima = [["N", "D", "runs", "diverged", *(NAMES[name] for name in self.laws), "loss"]]
        for grid in self.grids:
            cells = [short(grid.params), short(grid.tokens)]
            cells += [str(len(grid.rows) + len(grid.diverged)), str(len(grid.diverged))]
            for axis in range(len(self.laws)):
                sign = {"highest": "≥ ", "lowest": "≤ ", None: ""}[grid.edge(axis)]
                cells.append(sign + short(math.exp(grid.optimum[axis])))
            optima.append([*cells, f"{column(best_runs(grid.rows, []), 'loss').mean():.4f}"])
        laws = [["", "recommended", "a", "b"]]
        for name, law in self.laws.items():
            exponents = [written(e, ".2f") for e in (law.params_exponent, law.tokens_exponent)]
            laws.append([NAMES[name], written(law(params, tokens)), *exponents])
        title = f"The best settings for {short(params)} parameters and {short(tokens)} tokens"
        return [
            Section("optima", "The best settings of each size and horizon", "", optima),
            Section("settings", title, "Each grows as N^a · D^b. A batch is in tokens.", laws),
        ]


def fit_hyperparameters(rows: list[Row], diverged: list[Row], draws: int) -> Hyperparameters:
    """Fits the laws. Each row has `lr` in its `extra`, and all or none have `batch_tokens`."""
    names = [name for name in NAMES if name in rows[0].extra]
    grids, lost = [], []
    for group in by_size_and_horizon(rows + diverged):
        finite = [row for row in group if math.isfinite(row.loss)]
        if not finite:
            lost.append(f"N = {short(group[0].params)}, D = {short(group[0].tokens)}")
            continue
        best = min(finite, key=lambda row: row.loss)
        blown_up = [
            row
            for row in group
            if not math.isfinite(row.loss)
            or (row.loss > BLOWN_UP * best.loss and row.extra["lr"] > best.extra["lr"])
        ]
        stable = [row for row in finite if not any(row is other for other in blown_up)]
        grids.append(Grid(stable, blown_up, _settings([best])[0], np.zeros(2)))

    # A grid with one value of a setting says nothing of its optimum, if others have tried more.
    varies = np.array([np.ptp(_settings(grid.rows + grid.diverged), 0) > 0 for grid in grids])
    is_searched = varies.max(0)
    grids = _with_optima(grids, varies)
    laws, warnings = {}, _grid_warnings(grids, lost)
    for axis, name in enumerate(names):
        known = [g for g, v in zip(grids, varies, strict=True) if v[axis] or not is_searched[axis]]
        laws[name] = _fit_power_law(known, axis, draws)
        if _has_too_few_optima(known, axis):
            warnings.append(
                f"Too few grids hold their best {NAMES[name]}, so the recommended one only "
                "continues their edges, and has no interval."
            )
    searched = [name for name, flag in zip(names, is_searched, strict=False) if flag]
    warnings += _law_warnings(grids, names, searched)
    if unsearched := int((~varies[:, is_searched]).any(1).sum()):
        warnings.append(
            f"{unsearched} of the sizes and horizons tried only one value of a setting, and don't "
            "count towards its law."
        )
    return Hyperparameters(grids, laws, searched, warnings)


def by_size_and_horizon(rows: list[Row]) -> list[list[Row]]:
    groups = []
    sizes = group_close(column(rows, "params"), SAME_SIZE)
    for size in np.unique(sizes):
        same_size = [rows[index] for index in np.flatnonzero(sizes == size)]
        horizons = group_close(column(same_size, "tokens"), SAME_HORIZON)
        groups += [
            [same_size[i] for i in np.flatnonzero(horizons == h)] for h in np.unique(horizons)
        ]
    return groups


def best_runs(rows: list[Row], diverged: list[Row]) -> list[Row]:
    """Returns each size and horizon's runs at the settings with the lowest mean loss.

    Settings at which some seed diverged come last.
    """
    kept = []
    for group in by_size_and_horizon(rows + diverged):
        cells: dict[tuple[float, ...], list[Row]] = {}
        for row, settings in zip(group, _settings(group), strict=True):
            cells.setdefault(tuple(settings), []).append(row)
        best = min(
            cells.values(), key=lambda cell: np.nan_to_num(column(cell, "loss"), nan=1e9).mean()
        )
        kept += [row for row in best if math.isfinite(row.loss)]
    return kept


def _settings(rows: list[Row]) -> Float[np.ndarray, "points 2"]:
    return np.log([[row.extra.get(name, 1) for name in NAMES] for row in rows])


def _with_optima(grids: list[Grid], varies: Bool[np.ndarray, "grids 2"]) -> list[Grid]:
    """Moves each grid's optimum from its best run to the bottom of its bowl, by Newton's method."""
    tried = [[np.unique(values.round(2)) for values in _settings(g.rows).T] for g in grids]
    counts = np.array([[len(values) for values in pair] for pair in tried])
    steps = [
        np.concatenate([np.diff(values) for values in axis]) for axis in zip(*tried, strict=True)
    ]
    window = np.array([max(WINDOW, 1.1 * np.median(axis)) if len(axis) else 1 for axis in steps])
    lows = np.array([_settings(grid.rows).min(0) for grid in grids])
    highs = np.array([_settings(grid.rows).max(0) for grid in grids])

    optima = np.array([grid.optimum for grid in grids])
    trust = np.ones(sum(len(grid.rows) for grid in grids))
    for _ in range(ROUNDS):
        hessian, slopes, trust = _fit_bowls(grids, optima, window, trust)
        unbounded = optima.copy()
        for index, is_free in enumerate(counts > 2):  # two values show no bottom
            step = np.linalg.solve(hessian[is_free][:, is_free], slopes[index, is_free])
            unbounded[index, is_free] -= np.clip(DAMPING * step, -LONGEST_STEP, LONGEST_STEP)
        optima = np.clip(unbounded, lows, highs)

    beyond = np.sign((unbounded - optima).round(6))
    beyond = np.where(counts == 2, np.sign(2 * optima - lows - highs), beyond)
    beyond[:, 0] += varies[:, 0] & (counts[:, 0] == 1)  # all the other rates diverged
    return [replace(g, optimum=o, beyond=b) for g, o, b in zip(grids, optima, beyond, strict=True)]


def _fit_bowls(
    grids: list[Grid], centres: Float[np.ndarray, "grids 2"], window: Pair, trust: Values
) -> tuple[Float[np.ndarray, "2 2"], Float[np.ndarray, "grids 2"], Values]:
    """Returns the bowls' one Hessian, each bowl's slopes at its centre, and each run's new trust.

    A bowl is a quadratic in the logs of the two settings, fitted to the runs near its centre. A
    cubic term lets it rise faster above the best learning rate than below.
    """
    owner = np.repeat(np.arange(len(grids)), [len(grid.rows) for grid in grids])
    rows = [row for grid in grids for row in grid.rows]
    gaps, losses = _settings(rows) - centres[owner], np.log(column(rows, "loss"))
    u, v = gaps.T[..., None]
    is_own = np.eye(len(grids))[owner]
    design = np.hstack([u * u, u * v, v * v, u**3, is_own, is_own * u, is_own * v])
    roots = np.sqrt(trust * np.exp(-0.5 * np.sum((gaps / window) ** 2, 1)))
    # A slight ridge keeps the cross term and the cubic one at 0 where no run shows them.
    ridge = 0.3 * np.eye(design.shape[1])[[1, 3]]
    weighted = np.vstack([design * roots[:, None], ridge])
    theta = np.linalg.lstsq(weighted, np.append(losses * roots, [0, 0]))[0]

    uu, vv = np.maximum(theta[[0, 2]], 1e-6)
    steepest_ridge = 1.6 * math.sqrt(uu * vv)  # at 2, it would be no bowl
    uv = np.clip(theta[1], -steepest_ridge, steepest_ridge)
    trust = 1 / np.maximum(1, abs(design @ theta - losses) / OUTLIER)
    return np.array([[2 * uu, uv], [uv, 2 * vv]]), theta[4:].reshape(3, -1)[1:].T, trust


def _fit_power_law(grids: list[Grid], axis: int, draws: int) -> SettingLaw:
    logs = np.log([(grid.params, grid.tokens) for grid in grids])
    centre = logs.mean(0)
    directions = _directions(grids)
    variables = np.hstack([np.ones((len(grids), 1)), (logs - centre) @ directions.T])
    optima: Values = np.array([grid.optimum[axis] for grid in grids])
    edges = np.array([grid.edge(axis) for grid in grids])
    if _has_too_few_optima(grids, axis):
        edges[:], draws = None, 0  # bounds alone would leave the law free, so it goes through them
    low = np.where(edges == "lowest", optima, -np.inf)
    high = np.where(edges == "highest", optima, np.inf)

    start = np.linalg.lstsq(variables, optima)[0]
    unknowns = [Unknown(value - 20, value + 20, (value,)) for value in start]
    draws = draws if len(grids) > len(unknowns) else 0
    thetas = regress(
        lambda t: np.clip(t @ variables.T, low, high), optima, unknowns, draws, DELTA
    ).thetas
    exponents = thetas[:, 1:] @ directions
    return SettingLaw(thetas[:, 0] - exponents @ centre, *exponents.T)


def _has_too_few_optima(grids: list[Grid], axis: int) -> bool:
    return sum(not grid.edge(axis) for grid in grids) <= len(_directions(grids))


def _directions(grids: list[Grid]) -> Float[np.ndarray, "directions 2"]:
    """Returns the directions in log N and log D along which the grids differ."""
    logs = np.log([(grid.params, grid.tokens) for grid in grids])
    varies = np.ptp(logs, axis=0) > np.log1p([SAME_SIZE, SAME_HORIZON])
    if varies.all() and abs(np.corrcoef(logs.T)[0, 1]) > COLLINEAR:
        return np.linalg.svd(logs - logs.mean(0), full_matrices=False).Vh[:1]
    return np.eye(2)[varies]


def _grid_warnings(grids: list[Grid], lost: list[str]) -> list[str]:
    warnings = []
    if count := sum(len(grid.diverged) for grid in grids):
        warnings.append(
            f"{count} of the runs diverged: they have no loss, or one over {BLOWN_UP - 1:.0%} "
            "above the best at a higher learning rate. Remove the rows of any that weren't run."
        )
    if lost:
        warnings.append(f"Every run diverged at {_some(lost)}. Try lower learning rates there.")
    if cliffs := [grid.label for grid in grids if grid.is_at_cliff]:
        warnings.append(
            f"The best learning rate is the last before a divergence at {_some(cliffs)}. "
            "So the recommended one may lie close to diverging."
        )
    for axis, words in enumerate(NAMES.values()):
        for edge, cure in (("highest", "higher"), ("lowest", "lower")):
            if labels := [grid.label for grid in grids if grid.edge(axis) == edge]:
                warnings.append(
                    f"The best {words} is at the edge of the grid, as the {edge} tried, at "
                    f"{_some(labels)}. That is only a bound on it. Add {cure} ones."
                )
    return warnings


def _law_warnings(grids: list[Grid], names: list[str], searched: list[str]) -> list[str]:
    warnings = []
    for name, words in NAMES.items():
        if name not in names:
            warnings.append(f"There is no column {name}, so no {words} is recommended.")
        elif name not in searched:
            warnings.append(
                f"No size and horizon tried more than one {words}, so its law only continues "
                "the values that were used."
            )
    directions = _directions(grids)
    if not len(directions):
        warnings.append("All runs have one size and horizon, so the settings are only for those.")
    elif len(directions) == 1:
        warnings.append(
            "N and D don't vary apart, so the settings' laws hold only along the line of the runs."
        )
    return warnings


def _some(labels: list[str]) -> str:
    more = len(labels) - MOST_NAMED
    return "; ".join(labels[:MOST_NAMED]) + (f" and {more} more" if more > 0 else "")
