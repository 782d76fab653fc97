"""The figures and tables of one or more runs."""

from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from nanochat_jax.reports import style
from nanochat_jax.runs.folder import Run
from nanochat_jax.runtime.console import duration
from nanochat_jax.scaling.fit.bootstrap import Values

CURVE_POINTS = 120
DASHES = ["-", "--", ":", "-."]
AXIS_NAMES = {"steps": "steps", "flops": "training FLOPs", "seconds": "seconds of training"}
SCORES: dict[str, tuple[str, Callable[[Any], str]]] = {
    "parameters": ("parameters", "{:,}".format),
    "tokens": ("tokens", "{:,}".format),
    "flops": ("FLOPs", "{:.3g}".format),
    "epochs": ("epochs", "{:.2f}".format),
    "train_seconds": ("time", duration),
    "val_loss": ("validation loss", "{:.4f}".format),
    "val_bpb": ("bits per byte", "{:.4f}".format),
}


def loss_figure(runs: dict[str, Run]) -> Figure | None:
    """Lines are the training loss, averaged over stretches of steps, and dots are validations."""
    figure, all_axes = style.panels(3)
    lines: dict[str, Line2D] = {}
    for place, (name, run) in enumerate(runs.items()):
        records = run.metrics()
        if not (steps := [record for record in records if record["kind"] == "train"]):
            continue
        dash, colour = divmod(place, len(style.COLOURS))
        look: Any = {"color": style.COLOURS[colour], "linestyle": DASHES[dash % len(DASHES)]}
        losses = np.array([record["loss"] for record in steps])
        stretches = _stretches(len(steps))
        means = [losses[stretch].mean() for stretch in stretches]
        taken = [record["step"] for record in steps]  # some may have been left out
        checks = [r for r in records if r["kind"] in ("val", "final") and r["step"] > 0]
        for axes, x in zip(all_axes, _places(run, steps), strict=True):
            if x is not None:
                (lines[name],) = axes.plot([x[s].mean() for s in stretches], means, **look)
                dots = (
                    np.interp([r["step"] for r in checks], taken, x),
                    [r["val_loss"] for r in checks],
                )
                axes.plot(*dots, "o", color=look["color"], markeredgecolor="white", markersize=6)
    if not lines:
        return None
    for axes, (key, name) in zip(all_axes, AXIS_NAMES.items(), strict=True):
        if not axes.lines:
            figure.delaxes(axes)
            continue
        style.log_axis(axes, "x", name, is_flops=key == "flops")
        style.log_axis(axes, "y", "loss, in nats per token")
    labels = [style.label(name) for name in lines]
    figure.legend(lines.values(), labels, loc="outside upper center", ncols=3)
    figure.set_size_inches(9.6, 3.2 + 0.2 * (len(lines) // 3))
    return figure


def _stretches(steps: int) -> list[slice]:
    """Even on a logarithmic axis."""
    ends = np.unique(np.geomspace(1, steps, CURVE_POINTS).round().astype(int)).tolist()
    return [slice(*pair) for pair in zip([0, *ends], ends, strict=False)]


def _places(run: Run, steps: list[dict[str, Any]]) -> list[Values | None]:
    """Where each step lies on each of the axes."""
    result, cost = run.result(), run.description.get("flops_per_token")
    cost = cost or (result["flops"] / result["tokens"] if result else None)
    tokens = np.array([record["tokens"] for record in steps], float)
    seconds = np.cumsum([record["seconds"] for record in steps])
    return [
        np.array([record["step"] for record in steps], float),
        tokens * cost if cost else None,
        seconds,
    ]


def score_table(runs: dict[str, Run]) -> list[list[str]]:
    table = [["run", "stage", "shape", "steps", *(title for title, _ in SCORES.values())]]
    for name, run in runs.items():
        result, planned = run.result() or {}, run.steps
        done = max((record["step"] for record in run.metrics()), default=0)
        steps = f"{planned:,}" if result else f"{done:,} of {planned:,}"
        scores = [
            "–" if result.get(k) is None else show(result[k]) for k, (_, show) in SCORES.items()
        ]
        shape = f"{run.model.depth}x{run.model.width}"
        table.append([name, run.description["stage"], shape, steps, *scores])
    return table


def difference_table(runs: dict[str, Run]) -> list[list[str]]:
    """The settings that aren't the same in all the runs."""
    settings = [
        {key: run.description[key] for key in ("seed", "data_fingerprint")}
        | {f"model.{key}": value for key, value in vars(run.model).items()}
        | {
            f"{s}.{k}": v
            for s in ("lora", "grpo")
            for k, v in (run.description.get(s) or {}).items()
        }
        | {f"recipe.{k}": v for k, v in run.description["recipe"].items() if k != "rates"}
        for run in runs.values()
    ]
    keys = dict.fromkeys(key for own in settings for key in own)
    rows = [[key, *(_shown(own.get(key, "–")) for own in settings)] for key in keys]
    rows = [row for row in rows if len(set(row[1:])) > 1]
    return [["setting", *runs], *rows] if rows else []


def _shown(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)


# The figure and the table of RL runs.

# For each panel: the key of a step, that of a validation, and the label.
PANELS = (
    ("reward", "val_reward", "reward"),
    ("pass_at_k", "val_pass_at_k", "pass@k"),
    (None, "val_greedy", "greedy replies that pass"),
    ("kl", None, "KL from the first run, per token"),
    ("entropy", None, "entropy, in nats per token"),
    ("length", None, "tokens in a reply"),
)
COLUMNS = {"val_reward": "reward", "val_pass_at_1": "pass@1", "val_pass_at_k": "pass@k"}
COLUMNS |= {"val_greedy": "greedy"}


def reward_figure(runs: dict[str, Run]) -> Figure | None:
    figure = Figure((9.6, 5.4), layout="constrained")
    all_axes, lines = figure.subplots(2, 3, sharex=True).ravel(), {}
    for place, (name, run) in enumerate(runs.items()):
        records, colour = run.metrics(), style.COLOURS[place % len(style.COLOURS)]
        for axes, (of_step, of_val, _) in zip(all_axes, PANELS, strict=True):
            if points := _points(records, of_step):
                axes.plot(*points, color=colour, linewidth=0.9, alpha=0.45 if of_val else 1)
            if points := _points(records, of_val):
                (lines[name],) = axes.plot(*points, "o-", color=colour, markeredgecolor="white")
    for place, (axes, (_, _, label)) in enumerate(zip(all_axes, PANELS, strict=True)):
        axes.set(ylabel=label, xlabel="steps" if place > 2 else "")
        style.keep_above_zero(axes)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
    figure.legend(lines.values(), map(style.label, lines), loc="outside upper center", ncols=3)
    return figure if lines else None


def reward_table(runs: dict[str, Run]) -> list[list[str]]:
    table = [["run", "task", "step", "problems", "k", *COLUMNS.values()]]
    for name, run in runs.items():
        checks = [record for record in run.metrics() if "val_reward" in record]
        for val in checks[:1] + checks[1:][-1:]:
            counts = (f"{val[key]:,}" for key in ("step", "val_problems", "val_k"))
            task = run.description["data"]["task"]
            table.append([name, task, *counts, *(f"{val[key]:.3f}" for key in COLUMNS)])
    return table


def _points(records: list[dict[str, Any]], key: str | None) -> list[tuple[float, ...]]:
    return list(zip(*((r["step"], r[key]) for r in records if key in r), strict=True))
