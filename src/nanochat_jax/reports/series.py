"""Draws what is measured along runs besides the loss: scores, and an experiment's own values.

Each gets a panel, with a line for each run.
"""

import math
import textwrap
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, MaxNLocator

from nanochat_jax.reports import curves, style
from nanochat_jax.reports.snapshots import Snapshot
from nanochat_jax.runs.folder import EXPERIMENT_PREFIX, Run
from nanochat_jax.runs.forecasts import UNITS
from nanochat_jax.runs.scores import BITS_PER_BYTE
from nanochat_jax.scaling.fit.bootstrap import Values
from nanochat_jax.scaling.fit.cells import short

COLUMNS = 3
MOST_POINTS = 300  # of a line. More steps are averaged in stretches


class Series(NamedTuple):
    steps: Values
    values: Values
    errors: Values | None = None
    chance: float | None = None


def score_figure(runs: Mapping[str, Snapshot]) -> Figure | None:
    """Draws each task that some run was scored on at several steps. Returns None if none was."""
    panels: dict[str, dict[str, Series]] = defaultdict(dict)
    for name, run in runs.items():
        for task, by_step in run.history.items():
            scores = list(by_step.values())
            # Scores on a part of a task don't share a panel with those on all of it.
            is_part = scores[0].examples < scores[0].available
            title = f"{task} ({scores[0].examples:,} examples)" if is_part else task
            panels[title][name] = Series(
                steps=np.array(list(by_step), float),
                values=np.array([score.value for score in scores]),
                errors=np.array([score.error or 0 for score in scores]),
                chance=None if task.startswith(BITS_PER_BYTE) else scores[0].chance,
            )
            bits = {step: s.answer_bpb for step, s in by_step.items() if s.answer_bpb is not None}
            if bits:
                steps, values = np.array(list(bits.items())).T
                panels[f"{title}: the answer's bpb"][name] = Series(steps, values)
    with_curves = {
        title: lines
        for title, lines in panels.items()
        if any(len(series.steps) > 1 for series in lines.values())
    }
    return _draw(with_curves, runs)


def experiment_figure(runs: Mapping[str, Run]) -> Figure | None:
    """Draws each value that an experiment logged with its steps. Returns None if there is none."""
    panels: dict[str, dict[str, Series]] = defaultdict(dict)
    for name, run in runs.items():
        points = defaultdict(list)
        for record in run.metrics():
            for key in record:
                if key.startswith(EXPERIMENT_PREFIX) and record["kind"] == "train":
                    points[key].append((record["step"], record[key]))
        for key, pairs in points.items():
            stretches = np.array_split(np.array(pairs, float), min(len(pairs), MOST_POINTS))
            steps, values = np.array([stretch.mean(0) for stretch in stretches]).T
            panels[key.removeprefix(EXPERIMENT_PREFIX)][name] = Series(steps, values)
    return _draw(panels, runs)


def _draw(panels: Mapping[str, dict[str, Series]], runs: Mapping[str, Run]) -> Figure | None:
    """The x axis has steps where a step means the same in every run, and otherwise tokens."""
    if not panels:
        return None
    scales = {
        name: (run.inherited("tokens"), run.description["recipe"]["batch_tokens"])
        for name, run in runs.items()
        if any(name in lines for lines in panels.values())
    }
    is_by_tokens = len(set(scales.values())) > 1 or any(start for start, _ in scales.values())
    looks = {name: curves.look(index) for index, name in enumerate(runs)}
    columns = min(COLUMNS, len(panels))
    rows = math.ceil(len(panels) / columns)
    size = (6.4, 3.2) if columns == 1 else (9.6, 0.6 + 2.2 * rows)
    figure = Figure(size, layout="constrained")

    legend: dict[str, Line2D] = {}
    for number, (title, lines) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, number)
        for name, series in lines.items():
            start, batch_tokens = scales[name]
            x = start + series.steps * batch_tokens if is_by_tokens else series.steps
            marker = "o" if series.errors is not None or len(x) == 1 else ""
            (legend[name],) = axes.plot(x, series.values, marker=marker, **looks[name])
            if series.errors is not None:
                low, high = series.values - series.errors, series.values + series.errors
                axes.vlines(x, low, high, color=looks[name]["color"], alpha=0.35)
        for chance in {series.chance for series in lines.values()} - {None}:
            axes.axhline(chance or 0, color="#999999", linewidth=0.8, linestyle=":", zorder=1)
        axes.set_title(textwrap.fill(style.label(title), 40), fontsize=9)
        if number > len(panels) - columns:
            axes.set_xlabel("tokens" if is_by_tokens else "steps")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: short(value)))
    curves.add_legend(figure, {name: legend[name] for name in runs if name in legend})
    return figure


def forecast_figure(run: Snapshot, forecast: dict[str, Any]) -> Figure:
    """Draws a run's validations on their way to the forecast of the last."""
    figure, (axes,) = style.panels(1)
    key = f"val_{forecast['unit']}"
    records = [record for record in run.metrics() if record.get(key) and record["step"] > 0]
    steps, values = [record["step"] for record in records], [record[key] for record in records]
    if ends := forecast["interval"]:
        axes.axhspan(*ends, color=style.COLOURS[1], alpha=0.13, linewidth=0, label="95% interval")
    axes.axhline(forecast["loss"], color=style.COLOURS[1], label="forecast")
    axes.plot(steps, values, "o-", color=style.COLOURS[0], label="measured")
    axes.set(xlabel="steps", ylabel=UNITS[forecast["unit"]], xlim=(0, 1.03 * run.steps))
    axes.legend(loc="upper right")
    return figure
