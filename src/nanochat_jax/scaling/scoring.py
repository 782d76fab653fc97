"""Scores a sweep's points on tasks. The scores join its table, for `fit --law task`."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nanochat_jax.config import BUILT_IN, Device, Dtype
from nanochat_jax.errors import require
from nanochat_jax.evals.evaluate import EvalOptions, evaluate
from nanochat_jax.runtime.console import aligned, printable, say
from nanochat_jax.scaling.folder import Point, Sweep
from nanochat_jax.scaling.growth import grouped, mean_loss


def score_points(
    folder: Path,
    tasks: Sequence[str],
    options: EvalOptions,
    device: Device,
    dtype: Dtype,
    experiment: Path | None,
) -> list[dict[str, Any]]:
    """Returns what `eval --json` gives for each finished point, with its index as `point`."""
    sweep = Sweep.open(folder)
    points = _best_of_each_search(sweep)
    require(bool(points), f"{folder} has no finished point to score. Run the sweep first.")
    if left_out := len(sweep.points) - len(points):
        say(f"Leaving out {left_out} points, which are unfinished or were beaten in a search.")
    evaluations = []
    for number, point in enumerate(points, 1):
        say(f"Point {point.index} ({point.label}), {number} of {len(points)}:")
        file = None if point.config["model"]["architecture"] in (None, *BUILT_IN) else experiment
        evaluation = evaluate(sweep.run_folder(point), tasks, options, device, dtype, file)
        evaluations.append({"point": point.index} | evaluation)
    with Sweep.locked(folder):
        Sweep.open(folder).write_table()
    return evaluations


def describe(evaluations: list[dict[str, Any]]) -> str:
    """Returns a table with a row for each point and task, and the warnings below it."""
    table = [["point", "task", "score", "chance", "answer's bpb"]]
    for evaluation in evaluations:
        for score in evaluation["scores"]:
            figures = [score[key] for key in ("value", "chance", "answer_bpb")]
            cells = ["–" if figure is None else f"{figure:.4f}" for figure in figures]
            table.append([str(evaluation["point"]), score["name"], *cells])
    warnings = [warning for evaluation in evaluations for warning in evaluation["warnings"]]
    notes = [f"Note: {warning}" for warning in dict.fromkeys(warnings)]
    return printable("\n".join([aligned(table), *notes]))


def _best_of_each_search(sweep: Sweep) -> list[Point]:
    """Returns the seeds of each setting's cell with the lowest mean loss, as `fit` does."""
    best = []
    for tried in grouped(sweep.points, lambda point: (point.variant, point.setting)):
        cells = grouped(tried, lambda point: point.search)
        begun = [cell for cell in cells if any(sweep.status(p) == "finished" for p in cell)]
        best += min(begun, key=functools.partial(mean_loss, sweep), default=[])
    finished = (point for point in best if sweep.status(point) == "finished")
    return sorted(finished, key=lambda point: point.index)
