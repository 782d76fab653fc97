"""Draws the forecast, and the laws for the settings, the mixture, repeated data and a task."""

import math
from typing import Any

import numpy as np
from jaxtyping import Int
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter

from nanochat_jax.reports import style
from nanochat_jax.reports.scaling import AXIS_NAMES, COMPUTE, LAW_COLOUR, draw_band
from nanochat_jax.reports.style import COLOURS, log_axis, panels, shades
from nanochat_jax.scaling.fit.backtest import Rival, Verdict
from nanochat_jax.scaling.fit.bootstrap import Samples, Values, interval
from nanochat_jax.scaling.fit.cells import short
from nanochat_jax.scaling.fit.findings import Analysis
from nanochat_jax.scaling.fit.forecast import Forecast
from nanochat_jax.scaling.fit.hyperparameters import NAMES, Hyperparameters
from nanochat_jax.scaling.fit.mixture import MixtureLaw
from nanochat_jax.scaling.fit.repeats import RepeatsLaw
from nanochat_jax.scaling.fit.table import column
from nanochat_jax.scaling.fit.task import TaskLaw

MOST_ABOVE_BEST = 12  # in percent, on the axis of a grid's losses
MOST_SETS_DRAWN = 6
RIVAL_COLOURS = [*COLOURS[:6], "#999999", "#882255", "#AAAA00", "#332288"]


def figures(analysis: Analysis) -> dict[str, Figure]:
    """Returns the figures of what was fitted, by the name of their files."""
    drawn = {}
    if analysis.forecast and not analysis.repeats:
        drawn["forecast"] = _forecast(analysis.forecast)
    if (tuned := analysis.hyperparameters) and tuned.searched:
        drawn["optima"] = _loss_against_settings(tuned)
        drawn["settings"] = _best_settings(tuned, *analysis.size_and_horizon)
    if analysis.mixture:
        drawn["mixture"] = _weights(analysis.mixture)
        drawn["mixture-check"] = _held_out_mixtures(analysis.mixture)
    if analysis.repeats:
        drawn["repeats"] = _repeats(analysis.repeats)
    if analysis.task:
        drawn["task"] = _task(analysis.task)
    return drawn


def _forecast(forecast: Forecast) -> Figure:
    """Draws each form on the way to the target, and beside that its misses in the back-test."""
    verdict, runs, target = forecast.verdict, forecast.runs, np.log(forecast.target)
    is_tested = any(rival.misses for rival in verdict.rivals)
    figure, all_axes = panels(2 if is_tested else 1, height=3.9)
    left, right = all_axes[0], all_axes[-1]
    flops, losses = 10**runs.scale, np.exp(runs.measured)
    left.scatter(flops, losses, s=12, color="black", alpha=0.1 + 0.9 * runs.likeness, linewidth=0)

    # The way to the target is a straight line in the logs, from the middle of the runs like it.
    middle = np.average(runs.inputs[:, 0], 1, runs.likeness)
    grid = np.linspace(
        min(runs.inputs[2].min(), target[2]), max(runs.inputs[2].max(), target[2]), 60
    )
    slopes = np.array([0.5, 0.5, 1])  # for a target among the runs
    if forecast.reach > 1:
        slopes = (target - middle) / (target[2] - middle[2])
    path = (target[:, None] + slopes[:, None] * (grid - target[2]))[:, None]
    for rival, colour in zip(verdict.rivals, RIVAL_COLOURS, strict=False):
        look = _look(rival, verdict, colour)
        left.plot(np.exp(grid), np.exp(rival.predict(path)[0]), label=rival.name, **look)
        distances = [10**miss.distance for miss in rival.misses]
        right.plot(distances, [100 * miss.bias for miss in rival.misses], "o-", **look)
    _draw_estimate(left, forecast.target.flops, forecast.loss, "the forecast")
    low = (interval(forecast.loss) or [forecast.loss[0]])[0]
    highest = max(forecast.loss[0], losses[runs.likeness > 0.3 * runs.likeness.max()].max())
    left.set_ylim(0.97 * max(min(low, losses.min()), forecast.loss[0] / 3), 1.05 * highest)
    log_axis(left, "x", COMPUTE, is_flops=True)
    log_axis(left, "y", "loss")
    if is_tested:
        right.axhline(0, color="black", linewidth=0.8)
        log_axis(right, "x", "hidden runs' compute, over the largest fitted")
        right.set_ylabel("predicted above measured, %")
    figure.legend(
        *left.get_legend_handles_labels(), loc="outside upper center", ncols=5 if is_tested else 3
    )
    return figure


def _loss_against_settings(tuned: Hyperparameters) -> Figure:
    """Draws each grid's loss against one setting, with the other at its best."""
    figure, all_axes = panels(len(tuned.searched))
    flops = np.array([grid.rows[0].flops for grid in tuned.grids])
    colours = np.array(shades(256))[_places(flops, 255)]
    for axes, name in zip(all_axes, tuned.searched, strict=True):
        for grid, colour in zip(tuned.grids, colours, strict=True):
            values = np.array([row.extra[name] for row in grid.rows])
            above = 100 * (column(grid.rows, "loss") / column(grid.rows, "loss").min() - 1)
            if name == "lr" and "batch_tokens" in tuned.searched:  # at the best run's batch size
                batches = np.array([row.extra["batch_tokens"] for row in grid.rows])
                is_shown = batches == batches[above.argmin()]
                values, above = values[is_shown], above[is_shown]
            tried = np.unique(values)
            axes.plot(
                tried,
                [above[values == value].min() for value in tried],
                "o-",
                color=colour,
                markersize=3,
                linewidth=1,
            )
            if lost := [row.extra[name] for row in grid.diverged if name == "lr"]:
                axes.plot(lost, [MOST_ABOVE_BEST] * len(lost), "x", color=colour, clip_on=False)
        has_diverged = name == "lr" and any(grid.diverged for grid in tuned.grids)
        top = MOST_ABOVE_BEST if has_diverged else min(MOST_ABOVE_BEST, axes.get_ylim()[1])
        axes.set(ylim=(-0.03 * top, top), ylabel="loss above the grid's best, %")
        log_axis(axes, "x", NAMES[name])
    return figure


def _best_settings(tuned: Hyperparameters, params: float, tokens: float) -> Figure:
    """Draws each optimum against N and against D. The law carries the other to the target's."""
    figure = Figure((8.8, 3.0 * len(tuned.searched)), layout="constrained")
    rows = figure.subplots(len(tuned.searched), 2, squeeze=False, sharey="row")
    target = {"params": params, "tokens": tokens}
    for all_axes, name in zip(rows, tuned.searched, strict=True):
        law, axis = tuned.laws[name], list(NAMES).index(name)
        for axes, variable in zip(all_axes, target, strict=True):
            values = np.array([getattr(grid, variable) for grid in tuned.grids])
            for grid, value in zip(tuned.grids, values, strict=True):
                carried = law(**target | {variable: value})[0] / law(grid.params, grid.tokens)[0]
                marker = {"highest": "^", "lowest": "v", None: "o"}[grid.edge(axis)]
                axes.plot(value, carried * math.exp(grid.optimum[axis]), marker, color=COLOURS[0])
            line = np.geomspace(
                min(values.min(), target[variable]), max(values.max(), target[variable])
            )
            draw_band(
                axes, line, [law(**target | {variable: x}) for x in line], LAW_COLOUR, "the law"
            )
            _draw_estimate(axes, target[variable], law(**target), "recommended")
            log_axis(axes, "x", AXIS_NAMES[variable])
        for axes in all_axes:
            log_axis(axes, "y", f"best {NAMES[name]}")
    figure.legend(*rows[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=2)
    return figure


def _weights(law: MixtureLaw) -> Figure:
    """Draws the loss against the weight of each of the heaviest sets in the recommendation."""
    drawn = np.sort(np.argsort(-law.best, kind="stable")[:MOST_SETS_DRAWN])
    columns = min(3, len(drawn))
    rows = math.ceil(len(drawn) / columns)
    figure = Figure((max(5.6, 3.1 * columns), 0.3 + 2.7 * rows), layout="constrained")
    all_axes = figure.subplots(rows, columns, squeeze=False, sharey=True).ravel()
    for axes, index in zip(all_axes, drawn, strict=False):
        tried = law.weights[:, index]
        axes.plot(tried, law.losses, ".", color="#aaaaaa", label="runs")
        others = law.best.copy() if law.best[index] < 0.999 else law.weights.mean(0)
        others[index] = 0
        shares = np.linspace(tried.min(), tried.max(), 60)
        mixtures = np.outer(1 - shares, others / others.sum())
        mixtures[:, index] = shares
        draw_band(axes, shares, list(law.predict(mixtures).T), COLOURS[0], "the law")
        _draw_estimate(axes, law.best[index], law.best_loss, "recommended")
        axes.set_xlabel(f"weight of {style.label(law.names[index])}")
    low, high = min(law.losses.min(), law.best_loss[0]), law.losses.max()
    margin = max(0.05 * (high - low), 1e-3)
    all_axes[0].set_ylim(low - margin, high + margin)  # a wild band mustn't set the scale
    for axes in all_axes[len(drawn) :]:
        figure.delaxes(axes)
    for axes in all_axes[::columns]:
        axes.set_ylabel("loss")
    figure.legend(*all_axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    return figure


def _held_out_mixtures(law: MixtureLaw) -> Figure:
    figure, (axes,) = panels(1)
    held_out = np.mean([rival.held_out for rival in law.used], axis=0)
    axes.plot(law.losses, held_out, "o", color=COLOURS[0], markersize=3)
    axes.axline((law.losses[0],) * 2, slope=1, color="black", linewidth=0.8)
    axes.set(xlabel="measured loss", ylabel="loss predicted without the run")
    return figure


def _repeats(law: RepeatsLaw) -> Figure:
    """Draws what the epochs are worth, and beside that each run against the law."""
    figure, (left, right) = panels(2)
    epochs = np.maximum(1, np.exp(law.inputs[1, 0] - law.inputs[2, 0]))
    grid = np.geomspace(1, max(32, epochs.max()))
    left.plot(grid, grid, "--", color="black", linewidth=0.8, label="if repeats were new")
    draw_band(
        left,
        grid,
        [law.worth_of(count)[1] for count in grid],
        COLOURS[0],
        "the law, with its 95% band",
    )
    log_axis(left, "x", "epochs")
    log_axis(left, "y", "worth, in epochs of new data")
    left.legend(loc="upper left")

    sizes = column(law.rows, "params")
    above = 100 * (column(law.rows, "loss") / law.fitted() - 1)
    dots = right.scatter(
        epochs, above, s=12, c=sizes, norm=LogNorm(sizes.min(), 1.001 * sizes.max())
    )
    if np.ptp(sizes):
        bar = figure.colorbar(dots, label=AXIS_NAMES["params"])
        bar.ax.yaxis.set_major_formatter(FuncFormatter(lambda size, _: short(size)))
        bar.ax.yaxis.set_minor_formatter(NullFormatter())
    right.axhline(0, color="black", linewidth=0.8)
    log_axis(right, "x", "epochs")
    right.set_ylabel("loss above the law, %")
    return figure


def _task(law: TaskLaw) -> Figure:
    figure, (axes,) = panels(1)
    axes.plot(law.losses, law.errors, "o", color="black", label="runs", zorder=3)
    ends = [*law.losses, *(interval(law.loss) or [law.loss[0]])]
    grid = np.linspace(min(ends), max(ends), 100)
    for rival, colour in zip(law.verdict.rivals, RIVAL_COLOURS, strict=False):
        look = _look(rival, law.verdict, colour)
        axes.plot(grid, rival.predict(grid[None, None])[0], label=rival.name, **look)
    _draw_estimate(axes, law.loss[0], law.error, "the forecast")
    axes.xaxis.set_major_locator(MaxNLocator(7))
    axes.set(xlabel="loss", ylabel="error on the task")
    axes.legend(loc="lower right")
    return figure


def _look(rival: Rival, verdict: Verdict, colour: str) -> dict[str, Any]:
    is_winner = rival is verdict.winner
    return {"color": colour, "linewidth": 2.4 if is_winner else 0.9, "zorder": 2 + is_winner}


def _draw_estimate(axes: Axes, x: float, samples: Samples, label: str) -> None:
    if ends := interval(samples):
        axes.plot([x, x], ends, "_-", color="black", markersize=7, linewidth=1, zorder=4)
    axes.plot(x, samples[0], "*", color="white", mec="black", markersize=11, label=label, zorder=5)


def _places(values: Values, last: int) -> Int[np.ndarray, "points"]:
    """Spreads values over 0 to `last`, on a logarithmic scale."""
    return np.interp(np.log(values), np.log([values.min(), values.max()]), [0, last]).astype(int)
