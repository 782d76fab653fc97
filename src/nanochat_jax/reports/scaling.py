"""The figures of a sweep, or of a table of runs."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

from nanochat_jax.reports import style
from nanochat_jax.reports.style import COLOURS, log_axis, panels, shades
from nanochat_jax.scaling.fit.analysis import BEYOND_LARGEST, Analysis
from nanochat_jax.scaling.fit.bootstrap import Samples, Values, interval
from nanochat_jax.scaling.fit.summary import TITLES, short
from nanochat_jax.scaling.fit.table import column

AXIS_NAMES = {"params": "parameters N", "tokens": "tokens D"}
COMPUTE = "training FLOPs C"
APPROACH_COLOURS = dict(zip(("isoflop", "parametric", "envelope"), COLOURS, strict=False))


def figures(found: Analysis) -> dict[str, Figure]:
    """By the name of their files. Only those that the runs can support."""
    drawn = {
        "ablation": _ablation(found),
        "isoflop": _isoflop(found),
        "frontier": _frontier(found),
        "envelope": _envelope(found),
        "law": _law(found),
        "residuals": _residuals(found),
    }
    return {name: figure for name, figure in drawn.items() if figure}


def _ablation(found: Analysis) -> Figure | None:
    if not found.ablation:
        return None
    variants = found.ablation["variants"]
    figure, (axes,) = panels(1, height=1.0 + 0.3 * len(variants))
    figure.set_figwidth(7.5)
    for place, variant in enumerate(variants):
        colour = {"better": COLOURS[2], "worse": COLOURS[1]}.get(variant["verdict"], "#777777")
        if variant["interval"]:
            axes.plot(variant["interval"], [place, place], color=colour)
        if seeds := variant["by_seed"]:
            axes.plot(seeds, [place] * len(seeds), "|", color=colour, markersize=7)
            axes.plot(variant["difference"], place, "o", color=colour)
    axes.axvline(0, color="black", linewidth=0.8)
    axes.set_yticks(range(len(variants)), [style.label(v["variant"]) for v in variants])
    axes.set_ylim(len(variants) - 0.4, -0.6)
    verdicts = axes.secondary_yaxis("right")
    verdicts.set_yticks(range(len(variants)), [v["verdict"] for v in variants])
    baseline = style.label(found.ablation["baseline"])
    axes.set_xlabel(f"difference from {baseline}, in {style.label(found.ablation['unit'])}")
    return figure


def _isoflop(found: Analysis) -> Figure | None:
    if not found.profiles:
        return None
    figure, axes = panels(1 + bool(found.compute_law and found.bracketed))
    colours = shades(len(found.profiles))
    for profile, colour in zip(found.profiles, colours, strict=True):
        axes[0].plot(profile.sizes, profile.losses, color=colour, label=style.flops(profile.flops))
        axes[0].plot(
            column(profile.rows, "params"), column(profile.rows, "loss"), "o", color=colour
        )
        if not profile.edge:
            star = {"color": colour, "markersize": 11, "mec": "black", "mew": 0.5, "zorder": 3}
            axes[0].plot(profile.best_params[0], profile.best_loss[0], "*", **star)
            for other in axes[1:]:
                other.plot(profile.flops, profile.best_loss[0], "*", **star)
    log_axis(axes[0], "x", AXIS_NAMES["params"])
    log_axis(axes[0], "y", "loss")
    axes[0].legend(title="FLOPs", loc="center left", bbox_to_anchor=(1, 0.5), handlelength=1)
    if len(axes) > 1 and found.compute_law:
        grid = _budgets(found, np.array([profile.flops for profile in found.profiles]))
        law = [found.compute_law(flops) for flops in grid]
        _band(axes[1], grid, law, "#555555", "E + K/C^γ, with its 95% band")
        log_axis(axes[1], "x", COMPUTE, is_flops=True)
        log_axis(axes[1], "y", "loss at the best size")
        axes[1].legend(loc="upper right")
    return figure


def _frontier(found: Analysis) -> Figure | None:
    if not found.frontiers:
        return None
    figure, both = panels(2)
    flops = column(found.rows, "flops")
    grid = _budgets(found, flops)
    for axes, variable, symbol in zip(both, AXIS_NAMES, "ab", strict=True):
        values = column(found.rows, variable)
        axes.plot(flops, values, ".", color="#bbbbbb", label="runs")
        for name, frontier in found.frontiers.items():
            line = getattr(frontier, variable)
            text = f"{TITLES[name]}, {symbol} = {line.exponent[0]:.2f}"
            _band(axes, grid, [line(budget) for budget in grid], APPROACH_COLOURS[name], text)
        for profile in found.bracketed:
            best = getattr(profile, f"best_{variable}")[0]
            axes.plot(profile.flops, best, "*", color=COLOURS[0], markersize=9)
        axes.set_ylim(values.min() / 2, values.max() * 4)  # a wild band mustn't set the scale
        log_axis(axes, "x", COMPUTE, is_flops=True)
        log_axis(axes, "y", f"best {AXIS_NAMES[variable]}")
        axes.legend(loc="upper left")
    return figure


def _envelope(found: Analysis) -> Figure | None:
    if not (envelope := found.envelope):
        return None
    figure, (axes,) = panels(1)
    sizes = np.array([row.params for row, _ in envelope.curves])
    scale = LogNorm(sizes.min(), sizes.max())
    hidden = axes.scatter(envelope.flops, envelope.losses, 0, envelope.params, norm=scale)
    for row, curve in envelope.curves:
        axes.plot(*curve, color=hidden.cmap(scale(row.params)), linewidth=0.8, alpha=0.8)
    axes.plot(envelope.flops, envelope.losses, ".", color="black", markersize=2, label="envelope")
    axes.set_xlim(left=envelope.flops[0] / 2)
    low, high = envelope.losses.min(), envelope.losses.max()
    axes.set_ylim(0.97 * min(low, column(found.rows, "loss").min()), 1.15 * high)
    log_axis(axes, "x", COMPUTE, is_flops=True)
    log_axis(axes, "y", "loss along the way")
    bar = figure.colorbar(hidden, label=AXIS_NAMES["params"])
    bar.set_ticks(np.geomspace(sizes.min(), sizes.max(), 5).tolist())
    bar.ax.yaxis.set_major_formatter(FuncFormatter(lambda size, _: short(size)))
    bar.ax.yaxis.set_minor_formatter(NullFormatter())
    axes.legend(loc="lower left", markerscale=3)
    return figure


def _law(found: Analysis) -> Figure | None:
    """The loss against whatever varies, where no IsoFLOP curve shows it."""
    if found.profiles or not found.variables or (found.ablation and not found.law):
        return None
    figure, all_axes = panels(len(found.variables))
    for axes, variable in zip(all_axes, found.variables, strict=True):
        values = column(found.rows, variable)
        axes.plot(values, column(found.rows, "loss"), "o", color=COLOURS[0], label="runs", zorder=3)
        if found.law and len(found.variables) == 1:
            grid = np.geomspace(values.min(), BEYOND_LARGEST * values.max(), 60)
            _band(axes, grid, [found.law(x) for x in grid], "#555555", "the law, with its 95% band")
        elif found.law:
            axes.plot(values, _fitted(found), "+", color=COLOURS[1], label="the law", zorder=4)
        log_axis(axes, "x", AXIS_NAMES[variable])
        log_axis(axes, "y", "loss")
        axes.legend(loc="upper right")
    return figure


def _residuals(found: Analysis) -> Figure | None:
    if not found.law:
        return None
    figure, all_axes = panels(len(found.variables), height=2.8)
    errors = 100 * (column(found.rows, "loss") / _fitted(found) - 1)
    held = [row for row, _ in found.held_out]
    missed = [100 * (row.loss / guess - 1) for row, guess in found.held_out]
    for axes, variable in zip(all_axes, found.variables, strict=True):
        axes.axhline(0, color="black", linewidth=0.8)
        axes.plot(
            column(found.rows, variable), errors, "o", color=COLOURS[0], label="fitted to all"
        )
        if held:
            axes.plot(column(held, variable), missed, "x", color=COLOURS[1], label="held out")
        log_axis(axes, "x", AXIS_NAMES[variable])
        axes.set_ylabel("loss above the law, %")
    figure.legend(*all_axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=2)
    return figure


def _fitted(found: Analysis) -> Values:
    assert found.law
    return found.law.best_guess(*(column(found.rows, name) for name in found.variables))


def _budgets(found: Analysis, flops: Values) -> Values:
    return np.geomspace(flops.min(), max(found.options.optimal or 0, BEYOND_LARGEST * flops.max()))


def _band(axes: Axes, x: Values, samples: list[Samples], colour: str, text: str) -> None:
    axes.plot(x, [values[0] for values in samples], color=colour, label=text)
    ends = [interval(values) for values in samples]
    if all(ends):
        axes.fill_between(x, *np.array(ends).T, color=colour, alpha=0.13, linewidth=0)
