"""Draws the fits of a sweep, or of a table of runs: IsoFLOP curves, frontiers and laws."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

from nanochat_jax.reports import style
from nanochat_jax.reports.style import COLOURS, log_axis, panels, shades
from nanochat_jax.scaling.fit.bootstrap import Samples, Values, interval
from nanochat_jax.scaling.fit.cells import short
from nanochat_jax.scaling.fit.findings import BEYOND_LARGEST, Analysis
from nanochat_jax.scaling.fit.summary import TITLES
from nanochat_jax.scaling.fit.table import column

AXIS_NAMES = {"params": "parameters N", "tokens": "tokens D"}
COMPUTE = "training FLOPs C"
APPROACH_COLOURS = {"isoflop": COLOURS[0], "parametric": COLOURS[1], "envelope": COLOURS[2]}
VERDICT_COLOURS = {"better": COLOURS[2], "worse": COLOURS[1]}
LAW_COLOUR = "#555555"


def figures(analysis: Analysis) -> dict[str, Figure]:
    """Returns the figures that the runs can support, by the name of their files."""
    drawn = {
        "ablation": _ablation(analysis),
        "isoflop": _isoflop(analysis),
        "frontier": _frontier(analysis),
        "envelope": _envelope(analysis),
        "law": _law(analysis),
        "residuals": _residuals(analysis),
    }
    return {name: figure for name, figure in drawn.items() if figure}


def _ablation(analysis: Analysis) -> Figure | None:
    """Draws each variant's difference from the baseline, with its seeds and its interval."""
    if not analysis.ablation:
        return None
    variants = analysis.ablation["variants"]
    figure, (axes,) = panels(1, height=1.0 + 0.3 * len(variants))
    names = [style.label(variant["variant"]) for variant in variants]
    figure.set_figwidth(max(7.5, 5 + 0.08 * max(map(style.label_width, names))))
    for place, variant in enumerate(variants):
        colour = VERDICT_COLOURS.get(variant["verdict"], "#777777")
        if variant["interval"]:
            axes.plot(variant["interval"], [place, place], color=colour)
        if seeds := variant["by_seed"]:
            axes.plot(seeds, [place] * len(seeds), "|", color=colour, markersize=7)
            axes.plot(variant["difference"], place, "o", color=colour)
    axes.axvline(0, color="black", linewidth=0.8)
    axes.set_yticks(range(len(variants)), names)
    axes.set_ylim(len(variants) - 0.4, -0.6)
    verdicts = axes.secondary_yaxis("right")
    verdicts.set_yticks(range(len(variants)), [v["verdict"] for v in variants])
    baseline = style.label(analysis.ablation["baseline"])
    axes.set_xlabel(f"difference from {baseline}, in {style.label(analysis.ablation['unit'])}")
    return figure


def _isoflop(analysis: Analysis) -> Figure | None:
    """Draws the IsoFLOP curves, and beside them the law of their minima if there is one."""
    if not analysis.profiles:
        return None
    compute_law = analysis.compute_law if analysis.bracketed else None
    figure, all_axes = panels(2 if compute_law else 1)
    left, right = all_axes[0], all_axes[-1]
    for profile, colour in zip(analysis.profiles, shades(len(analysis.profiles)), strict=True):
        left.plot(profile.sizes, profile.losses, color=colour, label=style.flops(profile.flops))
        left.plot(column(profile.rows, "params"), column(profile.rows, "loss"), "o", color=colour)
        if not profile.edge:
            star = {"color": colour, "markersize": 11, "mec": "black", "mew": 0.5, "zorder": 3}
            left.plot(profile.best_params[0], profile.best_loss[0], "*", **star)
            if compute_law:
                right.plot(profile.flops, profile.best_loss[0], "*", **star)
    log_axis(left, "x", AXIS_NAMES["params"])
    log_axis(left, "y", "loss")
    left.legend(title="FLOPs", loc="center left", bbox_to_anchor=(1, 0.5), handlelength=1)
    if compute_law:
        budgets = np.array([profile.flops for profile in analysis.profiles])
        grid = _flops_grid(budgets, analysis.options.optimal)
        losses = [compute_law(flops) for flops in grid]
        draw_band(right, grid, losses, LAW_COLOUR, "E + K/C^γ, with its 95% band")
        log_axis(right, "x", COMPUTE, is_flops=True)
        log_axis(right, "y", "loss at the best size")
        right.legend(loc="upper right")
    return figure


def _frontier(analysis: Analysis) -> Figure | None:
    """Draws the compute-optimal N and D against FLOPs, by each approach."""
    if not analysis.frontiers:
        return None
    figure, all_axes = panels(2)
    flops = column(analysis.rows, "flops")
    grid = _flops_grid(flops, analysis.options.optimal)
    for axes, variable, symbol in zip(all_axes, ("params", "tokens"), ("a", "b"), strict=True):
        values = column(analysis.rows, variable)
        axes.plot(flops, values, ".", color="#bbbbbb", label="runs")
        for name, frontier in analysis.frontiers.items():
            line = getattr(frontier, variable)
            text = f"{TITLES[name]}, {symbol} = {line.exponent[0]:.2f}"
            draw_band(axes, grid, [line(budget) for budget in grid], APPROACH_COLOURS[name], text)
        for profile in analysis.bracketed:
            best = profile.best_params if variable == "params" else profile.best_tokens
            axes.plot(profile.flops, best[0], "*", color=COLOURS[0], markersize=9)
        axes.set_ylim(values.min() / 2, values.max() * 4)  # a wild band mustn't set the scale
        log_axis(axes, "x", COMPUTE, is_flops=True)
        log_axis(axes, "y", f"best {AXIS_NAMES[variable]}")
        axes.legend(loc="upper left")
    return figure


def _envelope(analysis: Analysis) -> Figure | None:
    """Draws every training curve, coloured by its size, and the lowest at each budget."""
    envelope = analysis.envelope
    if not envelope:
        return None
    figure, (axes,) = panels(1)
    sizes = np.array([row.params for row, _ in envelope.curves])
    scale = LogNorm(sizes.min(), sizes.max())
    # Dots of size 0 show nothing, but give the colour bar its scale.
    hidden = axes.scatter(envelope.flops, envelope.losses, s=0, c=envelope.params, norm=scale)
    for row, curve in envelope.curves:
        colour = hidden.cmap(scale(row.params))
        axes.plot(curve.flops, curve.losses, color=colour, linewidth=0.8, alpha=0.8)
    axes.plot(envelope.flops, envelope.losses, ".", color="black", markersize=2, label="envelope")
    axes.set_xlim(left=envelope.flops[0] / 2)
    lowest = min(envelope.losses.min(), column(analysis.rows, "loss").min())
    axes.set_ylim(0.97 * lowest, 1.15 * envelope.losses.max())
    log_axis(axes, "x", COMPUTE, is_flops=True)
    log_axis(axes, "y", "loss along the way")
    bar = figure.colorbar(hidden, label=AXIS_NAMES["params"])
    bar.set_ticks(np.geomspace(sizes.min(), sizes.max(), 5).tolist())
    bar.ax.yaxis.set_major_formatter(FuncFormatter(lambda size, _: short(size)))
    bar.ax.yaxis.set_minor_formatter(NullFormatter())
    axes.legend(loc="lower left", markerscale=3)
    return figure


def _law(analysis: Analysis) -> Figure | None:
    """Draws the loss against whatever varies, where no IsoFLOP curve shows it."""
    if analysis.profiles or not analysis.variables or (analysis.ablation and not analysis.law):
        return None
    figure, all_axes = panels(len(analysis.variables))
    losses = column(analysis.rows, "loss")
    for axes, variable in zip(all_axes, analysis.variables, strict=True):
        values = column(analysis.rows, variable)
        axes.plot(values, losses, "o", color=COLOURS[0], label="runs", zorder=3)
        if analysis.law and len(analysis.variables) == 1:
            grid = np.geomspace(values.min(), BEYOND_LARGEST * values.max(), 60)
            curve = [analysis.law(x) for x in grid]
            draw_band(axes, grid, curve, LAW_COLOUR, "the law, with its 95% band")
        elif analysis.law:
            fitted = _fitted_losses(analysis)
            axes.plot(values, fitted, "+", color=COLOURS[1], label="the law", zorder=4)
        log_axis(axes, "x", AXIS_NAMES[variable])
        log_axis(axes, "y", "loss")
        axes.legend(loc="upper right")
    return figure


def _residuals(analysis: Analysis) -> Figure | None:
    """Draws how far each run is from the law, and each held-out run from a law without it."""
    if not analysis.law:
        return None
    figure, all_axes = panels(len(analysis.variables), height=2.8)
    errors = 100 * (column(analysis.rows, "loss") / _fitted_losses(analysis) - 1)
    held_out = [row for row, _ in analysis.held_out]
    held_out_errors = [100 * (row.loss / predicted - 1) for row, predicted in analysis.held_out]
    for axes, variable in zip(all_axes, analysis.variables, strict=True):
        axes.axhline(0, color="black", linewidth=0.8)
        values = column(analysis.rows, variable)
        axes.plot(values, errors, "o", color=COLOURS[0], label="fitted to all")
        if held_out:
            values = column(held_out, variable)
            axes.plot(values, held_out_errors, "x", color=COLOURS[1], label="held out")
        log_axis(axes, "x", AXIS_NAMES[variable])
        axes.set_ylabel("loss above the law, %")
    handles, labels = all_axes[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside upper center", ncols=2)
    return figure


def _fitted_losses(analysis: Analysis) -> Values:
    assert analysis.law
    return analysis.law.predict(*(column(analysis.rows, name) for name in analysis.variables))


def _flops_grid(flops: Values, optimal: float | None) -> Values:
    """Returns budgets from the smallest run to beyond the largest, and as far as --optimal."""
    return np.geomspace(flops.min(), max(optimal or 0, BEYOND_LARGEST * flops.max()))


def draw_band(axes: Axes, x: Values, y: list[Samples], colour: str, label: str) -> None:
    """Draws a line through the estimates, and their intervals as a band if all have one."""
    axes.plot(x, [samples[0] for samples in y], color=colour, label=label)
    intervals = [interval(samples) for samples in y]
    if all(intervals):
        low, high = np.array(intervals).T
        axes.fill_between(x, low, high, color=colour, alpha=0.13, linewidth=0)
