"""The page of `compare`: the ledger, and the figures of one trial."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from nanochat_jax.config.commands import FEWEST_SEEDS
from nanochat_jax.reports import style
from nanochat_jax.reports.page import FORMATS, Page, page_path
from nanochat_jax.scaling import ledger
from nanochat_jax.scaling.fit.sequential import judge

SIDES = {"baseline": style.COLOURS[0], "idea": style.COLOURS[1]}
CAPTION = (
    "Left: the search for each side's learning rate, with a line at the one taken. Middle: "
    "each pair's difference, and the interval after it. Right: the compute that the baseline needs "
    "for the idea's loss."
)


def write_comparison(
    folder: Path,
    entry: ledger.Entry | None = None,
    out: Path | None = None,
    formats: tuple[str, ...] = FORMATS,
) -> Path:
    """Writes the page for one trial, by default the last, and returns its path."""
    trials, path = ledger.entries(folder), page_path(out or folder)
    page = Page(folder.resolve().name)
    with style.styled():
        if entry := entry or (trials[-1] if trials else None):
            page.add("h2", f"Trial {entry['trial']}: {entry['name']}")
            page.add("p", f"{entry['verdict'].capitalize()}. {entry['reason']}")
            for warning in entry["warnings"]:
                page.warn(warning)
            for number, found in enumerate([entry, *entry["repeats"]], 1):
                if found["baseline"]:
                    if "setting" in found:
                        page.add("h3", f"The repeat {found['setting']}")
                    page.table(_sides_table(found))
                    page.figure(f"trial-{entry['trial']}-{number}", _figure(found), CAPTION)
        page.add("h2", "The ledger")
        page.table(ledger.table(trials))
        page.add("p", "A difference below 0 is a gain. The intervals hold 95% of the time.")
        page.write(path, formats)
    return path


def _sides_table(found: dict[str, Any]) -> list[list[str]]:
    rows = [["side", "shape", "parameters", "tokens", "FLOPs", "rates ×", "bits per byte"]]
    for index, name in enumerate(SIDES):
        side, losses = found[name], [pair[index] for pair in found["pairs"]]
        counts = [f"{side['parameters']:,}", f"{side['tokens']:,}", f"{side['flops']:.3g}"]
        loss = f"{np.mean(losses):.4f}" if losses else "–"
        rows.append([name, side["shape"], *counts, f"{side['rate']:.3g}", loss])
    return rows


def _figure(found: dict[str, Any]) -> Figure:
    figure, panels = style.panels(3)
    for draw, axes in zip((_draw_search, _draw_pairs, _draw_curves), panels, strict=True):
        draw(axes, found)
        if not axes.lines:
            axes.set_axis_off()
    return figure


def _draw_search(axes: Axes, found: dict[str, Any]) -> None:
    for name, colour in SIDES.items():
        if finished := [point for point in found[name]["search"] if point[1] is not None]:
            axes.plot(*np.transpose(finished), "o-", color=colour, label=name)
            axes.axvline(found[name]["rate"], color=colour, linestyle=":")
    if axes.lines:
        style.log_axis(axes, "x", "learning rates, times the recipe's")
        axes.set_ylabel("bits per byte")
        axes.legend()


def _draw_pairs(axes: Axes, found: dict[str, Any]) -> None:
    if not found["pairs"]:
        return
    baseline, idea = np.transpose(found["pairs"])
    counts = np.arange(1, len(idea) + 1)
    axes.plot(counts, idea - baseline, "o", color=SIDES["idea"], label="a pair")
    axes.axhline(0, color="black", linewidth=0.8)
    low, high = axes.get_ylim()
    for count in counts[FEWEST_SEEDS - 1 :]:
        _, _, interval, _ = judge(baseline[:count], idea[:count])
        label = "the interval so far" if count == FEWEST_SEEDS else None
        axes.plot([count + 0.12] * 2, interval or [], color="#888888", label=label)
    last = found["interval"] or [low, high]  # the first intervals are too wide to show whole
    low, high = min(low, last[0]), max(high, last[1])
    axes.set_ylim(low - 0.15 * (high - low), high + 0.15 * (high - low))
    axes.set(xlabel="pairs of seeds", ylabel="idea − baseline, bits per byte")
    axes.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    axes.legend()


def _draw_curves(axes: Axes, found: dict[str, Any]) -> None:
    if not found["curves"]:
        return
    scales, losses = np.mean(found["curves"], axis=0).T
    axes.plot(scales, losses, "o-", color=SIDES["baseline"], label="baseline")
    reached = losses[scales == 1][0] + found["difference"]
    axes.plot([1], [reached], "o", color=SIDES["idea"], label="idea")
    if found["speedup"]:
        axes.plot([1, found["speedup"]], [reached] * 2, ":", color=SIDES["idea"])
    style.log_axis(axes, "x", "compute, times the trial's")
    axes.set_ylabel("bits per byte")
    axes.legend()
