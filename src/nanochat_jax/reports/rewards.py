"""The figure and the table of RL runs."""

from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from nanochat_jax.reports import style
from nanochat_jax.runs.folder import Run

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
