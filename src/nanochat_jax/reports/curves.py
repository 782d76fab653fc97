"""Draws the training curves of one or more runs, and makes the tables that go with them.

Pretraining and SFT are shown by their loss, and RL by its rewards. Runs come in a dict, by the
name to show.
"""

import itertools
from collections.abc import Callable, Mapping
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
FEWEST_POINTS = 10
LETTERS_PER_INCH = 15  # in a legend
DASHES = ["-", "--", ":", "-."]
LOOKS = len(style.COLOURS) * len(DASHES)  # so many runs can be told apart
MOST_COLUMNS = 5  # of runs, in the table of their settings. More get a row each
AXIS_NAMES = {
    "steps": "steps",
    "tokens": "tokens",
    "flops": "training FLOPs",
    "seconds": "seconds of training",
}
# For each key of a run's result: its column's title, and how it is written.
SCORES: dict[str, tuple[str, Callable[[Any], str]]] = {
    "parameters": ("parameters", "{:,}".format),
    "tokens": ("tokens", "{:,}".format),
    "flops": ("FLOPs", "{:.3g}".format),
    "epochs": ("epochs", "{:.2f}".format),
    "train_seconds": ("time", duration),
    "val_loss": ("validation loss", "{:.4f}".format),
    "val_bpb": ("bits per byte", "{:.4f}".format),
}
# For each panel of an RL run: the key in a step's record, that in a validation's, and the label.
REWARD_PANELS = (
    ("reward", "val_reward", "reward"),
    ("pass_at_k", "val_pass_at_k", "pass@k"),
    (None, "val_greedy", "greedy replies that pass"),
    ("kl", None, "KL from the first run, per token"),
    ("entropy", None, "entropy, in nats per token"),
    ("length", None, "tokens in a reply"),
)
REWARD_COLUMNS = {
    "val_reward": "reward",
    "val_pass_at_1": "pass@1",
    "val_pass_at_k": "pass@k",
    "val_greedy": "greedy",
}


def loss_figure(runs: Mapping[str, Run]) -> Figure | None:
    """Draws the loss against steps, FLOPs and seconds. Returns None if no run has taken a step.

    Lines are the training loss, averaged over stretches of steps, and dots are validations.
    A branch counts its steps from 1, so if there is one, tokens take the place of steps.
    """
    has_branch = any(run.inherited("tokens") for run in runs.values())
    keys = ["tokens" if has_branch else "steps", "flops", "seconds"]
    figure, all_axes = style.panels(len(keys))
    lines: dict[str, Line2D] = {}
    for index, (name, run) in enumerate(runs.items()):
        records = run.metrics()
        train_records = [record for record in records if record["kind"] == "train"]
        if not train_records:
            continue
        steps = [record["step"] for record in train_records]  # some may have been left out
        losses = np.array([record["loss"] for record in train_records])
        steps_before = run.inherited("tokens") // run.description["recipe"]["batch_tokens"]
        stretches = _stretches(len(steps), steps_before)
        mean_losses = [losses[stretch].mean() for stretch in stretches]
        val_records = [r for r in records if r["kind"] in ("val", "final") and r["step"] > 0]
        val_steps = [record["step"] for record in val_records]
        val_losses = [record["val_loss"] for record in val_records]

        colour = look(index)["color"]
        x_values = _x_values(run, train_records)
        for axes, key in zip(all_axes, keys, strict=True):
            if (x := x_values[key]) is None:
                continue
            mean_x = [x[stretch].mean() for stretch in stretches]
            (lines[name],) = axes.plot(mean_x, mean_losses, **look(index))
            val_x = np.interp(val_steps, steps, x)
            axes.plot(val_x, val_losses, "o", color=colour, markeredgecolor="white", markersize=6)
    if not lines:
        return None

    for axes, key in zip(all_axes, keys, strict=True):
        if not axes.lines:
            figure.delaxes(axes)
            continue
        style.log_axis(axes, "x", AXIS_NAMES[key], is_flops=key == "flops")
        style.log_axis(axes, "y", "loss, in nats per token")
    figure.set_size_inches(9.6, 3.2)
    add_legend(figure, lines)
    return figure


def reward_figure(runs: Mapping[str, Run]) -> Figure | None:
    """Draws the `REWARD_PANELS` of RL runs. Returns None if no run has validated."""
    figure = Figure((9.6, 5.4), layout="constrained")
    all_axes = figure.subplots(2, 3, sharex=True).ravel()
    lines: dict[str, Line2D] = {}
    for index, (name, run) in enumerate(runs.items()):
        records = run.metrics()
        colour = style.COLOURS[index % len(style.COLOURS)]
        for axes, (train_key, val_key, _) in zip(all_axes, REWARD_PANELS, strict=True):
            steps, values = _series(records, train_key)
            if steps:
                axes.plot(steps, values, color=colour, linewidth=0.9, alpha=0.45 if val_key else 1)
            steps, values = _series(records, val_key)
            if steps:
                (line,) = axes.plot(steps, values, "o-", color=colour, markeredgecolor="white")
                lines[name] = line
    if not lines:
        return None

    for index, (axes, (_, _, label)) in enumerate(zip(all_axes, REWARD_PANELS, strict=True)):
        is_in_bottom_row = index >= 3
        axes.set(ylabel=label, xlabel="steps" if is_in_bottom_row else "")
        style.keep_above_zero(axes)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
    add_legend(figure, lines)
    return figure


def score_table(runs: Mapping[str, Run]) -> list[list[str]]:
    """Returns a row for each run, with its size, its cost and its latest validation."""
    table = [["run", "stage", "shape", "steps", *(title for title, _ in SCORES.values())]]
    for name, run in runs.items():
        result = run.result() or {}
        steps = f"{run.steps:,}"
        if not result:
            done = max((record["step"] for record in run.metrics()), default=0)
            steps = f"{done:,} of {steps}"
            result = _figures_so_far(run)
        row = [name, run.description["stage"], f"{run.model.depth}x{run.model.width}", steps]
        for key, (_, write) in SCORES.items():
            row.append("–" if result.get(key) is None else write(result[key]))
        table.append(row)
    return table


def reward_table(runs: Mapping[str, Run]) -> list[list[str]]:
    """Returns rows for the first and the last validation of each RL run."""
    table = [["run", "task", "step", "problems", "k", *REWARD_COLUMNS.values()]]
    for name, run in runs.items():
        records = [record for record in run.metrics() if "val_reward" in record]
        if len(records) > 2:
            records = [records[0], records[-1]]
        for record in records:
            counts = [f"{record[key]:,}" for key in ("step", "val_problems", "val_k")]
            scores = [f"{record[key]:.3f}" for key in REWARD_COLUMNS]
            table.append([name, run.description["data"]["task"], *counts, *scores])
    return table


def difference_table(runs: Mapping[str, Run]) -> list[list[str]]:
    """Returns a row for each setting that isn't the same in all the runs, or [] if none is so."""
    all_settings = [_settings_of(run) for run in runs.values()]
    rows = []
    for key in dict.fromkeys(key for settings in all_settings for key in settings):
        values = [settings.get(key, "–") for settings in all_settings]
        if len(set(values)) > 1:
            rows.append([key, *values])
    if not rows:
        return []
    if len(runs) > MOST_COLUMNS:
        return [list(cells) for cells in zip(["run", *runs], *rows, strict=True)]
    return [["setting", *runs], *rows]


def look(index: int) -> dict[str, Any]:
    """Once the colours are used up, they come round again with another kind of line."""
    turn, place = divmod(index % LOOKS, len(style.COLOURS))
    return {"color": style.COLOURS[place], "linestyle": DASHES[turn]}


def _figures_so_far(run: Run) -> dict[str, Any]:
    """Stands in for a result. RUN@STEP gets a validation only if it is of that very step."""
    records = run.metrics()
    figures = {}
    if train_records := [record for record in records if record["kind"] == "train"]:
        x_values = _x_values(run, train_records)
        figures["tokens"] = train_records[-1]["tokens"]
        for key, x in (("flops", x_values["flops"]), ("train_seconds", x_values["seconds"])):
            figures[key] = None if x is None else x[-1]
    for record in records:
        if record["kind"] in ("val", "final") and run.step in (None, record["step"]):
            figures |= {key: record.get(key) for key in ("val_loss", "val_bpb")}
    return figures


def _stretches(steps: int, steps_before: int) -> list[slice]:
    """Cuts the steps into stretches that are equally long on a logarithmic axis."""
    first, last = steps_before + 1, steps_before + steps
    share = 1 - np.log(first) / np.log(last + 1)  # of the axis. A branch is smoothed as its parent
    places = np.geomspace(first, last, max(FEWEST_POINTS, int(share * CURVE_POINTS))) - steps_before
    ends = np.unique(places.round().astype(int)).tolist()
    return [slice(start, stop) for start, stop in itertools.pairwise([0, *ends])]


def _x_values(run: Run, train_records: list[dict[str, Any]]) -> dict[str, Values | None]:
    """Returns where the steps lie on each of `AXIS_NAMES`. The FLOPs may be unknown."""
    steps = np.array([record["step"] for record in train_records], float)
    tokens = np.array([record["tokens"] for record in train_records], float)
    seconds = np.cumsum([record["seconds"] for record in train_records])
    flops_per_token = run.description.get("flops_per_token")
    # A parent may have had another context, and so another cost for each token.
    tokens_before, flops_before = run.inherited("tokens"), run.inherited("flops")
    result = run.result()
    if not flops_per_token and result:
        flops_per_token = (result["flops"] - flops_before) / (result["tokens"] - tokens_before)
    flops = flops_before + (tokens - tokens_before) * flops_per_token if flops_per_token else None
    return {"steps": steps, "tokens": tokens, "flops": flops, "seconds": seconds}


def _series(records: list[dict[str, Any]], key: str | None) -> tuple[list[int], list[float]]:
    """Returns the steps whose records have `key`, and its values there."""
    if key is None:
        return [], []
    records = [record for record in records if key in record]
    return [record["step"] for record in records], [record[key] for record in records]


def add_legend(figure: Figure, lines: dict[str, Line2D]) -> None:
    """Names the lines above the figure, which grows by that much. Too many get no names."""
    if len(lines) > LOOKS:
        return
    widest = max(style.label_width(style.label(name)) for name in lines)
    columns = max(1, min(3, int(LETTERS_PER_INCH * figure.get_figwidth() / (widest + 8))))
    figure.set_figheight(figure.get_figheight() + 0.2 * (len(lines) // columns))
    blanks = [" "] * len(lines)
    legend = figure.legend(lines.values(), blanks, loc="outside upper center", ncols=columns)
    # Before matplotlib 3.10, a legend dropped a label that it was given with a leading _.
    for text, name in zip(legend.get_texts(), lines, strict=True):
        text.set_text(style.label(name))


def _settings_of(run: Run) -> dict[str, str]:
    """Returns a run's settings as text, by dotted key."""
    description = run.description
    settings = {key: description[key] for key in ("seed", "data_fingerprint")}
    sections = {
        "model": {key: value for key, value in vars(run.model).items() if key != "options"},
        "options": description["model"].get("options") or {},
        "lora": description.get("lora") or {},
        "grpo": description.get("grpo") or {},
        "recipe": {key: value for key, value in description["recipe"].items() if key != "rates"},
    }
    for section, values in sections.items():
        for key, value in values.items():
            settings[f"{section}.{key}"] = value
    return {
        key: f"{value:.6g}" if isinstance(value, float) else str(value)
        for key, value in settings.items()
    }
