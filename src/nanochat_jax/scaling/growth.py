"""Grows a sweep until each optimum lies inside what it has tried. Nothing here trains or writes.

A search adds the neighbours of each setting's best learning rate and batch size. Once that is done,
an IsoFLOP curve whose minimum lies at an end gets one more size there, to bracket the minimum.
"""

import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from statistics import fmean

from nanochat_jax.scaling.folder import Point, Sweep
from nanochat_jax.scaling.ladder import Shape, nearest_rung
from nanochat_jax.scaling.planner import SIZE_STEP, Planner, Setting
from nanochat_jax.training.recipe import EPOCHS_WORTH_A_WARNING


def next_points(planner: Planner, sweep: Sweep) -> list[Point]:
    """Returns the points to add, by the results so far."""
    wanted = [point for point in sweep.points if planner.wants(point)]
    points = []
    for curve in grouped(wanted, lambda point: (point.variant, point.budget)):
        added = _missing_seeds(planner, curve)
        if not added and planner.spec.axes.search:
            for tried in grouped(curve, lambda point: point.setting):
                added += _around_the_best(planner, sweep, tried)
        if not added and planner.kind == "scale_c":
            added = _bracket(planner, sweep, curve)
        points += added
    return points


def _missing_seeds(planner: Planner, points: list[Point]) -> list[Point]:
    """Returns the points that are missing from what was added while the sweep had fewer seeds."""
    keys = {point.key for point in points}
    missing = []
    for point, *_ in grouped(points, lambda point: (point.setting, point.search)):
        for seed in planner.seeds:
            config = point.config | {"seed": seed}
            reseeded = replace(point, config=config, parent=None, shared_steps=0)
            if reseeded.key not in keys:
                missing.append(reseeded)
    return missing


def _around_the_best(planner: Planner, sweep: Sweep, tried: list[Point]) -> list[Point]:
    """Returns the untried neighbours of one setting's best learning rate and batch size."""
    if any(sweep.status(point) == "waiting" for point in tried):
        return []
    cells = grouped(tried, lambda point: point.search)
    losses = {cell[0].search: mean_loss(sweep, cell) for cell in cells}
    best = min(losses, key=lambda cell: (losses[cell], cell[0]))  # if all diverged, the lowest rate
    if losses[best] == math.inf and not any(sweep.status(point) == "diverged" for point in tried):
        return []  # no learning rate cures a failure
    points = []
    for start in (point for point in tried if not any(point.search)):
        points += [point for point in planner.neighbours(start, best) if point.search not in losses]
    return points


def _bracket(planner: Planner, sweep: Sweep, curve: list[Point]) -> list[Point]:
    """Returns the points of the next size out, if a finished curve is lowest at an end."""
    sizes_added = len({point.size for point in curve if point.added})
    is_unfinished = any(sweep.status(point) == "waiting" for point in curve)
    finished = [point for point in curve if sweep.status(point) == "finished"]
    if is_unfinished or not finished or sizes_added >= planner.spec.axes.bracket:
        return []

    cells = grouped(finished, lambda point: (point.size, point.search))
    best_size = min(cells, key=lambda cell: mean_loss(sweep, cell))[0].size
    # A size that failed still marks the end, since going past it would fail too.
    smallest = min(curve, key=lambda point: point.size)
    largest = max(curve, key=lambda point: point.size)
    points = []
    if best_size == smallest.size:
        points += _points_beyond(planner, smallest, direction=-1)
    if best_size == largest.size:
        points += _points_beyond(planner, largest, direction=1)
    return points


def _points_beyond(planner: Planner, end: Point, direction: int) -> list[Point]:
    """Returns the points one size above (1) or below (-1) a curve's end, or warns why not."""
    size = planner.size(Shape(end.config["model"]["depth"], end.config["model"]["width"]))
    shape = nearest_rung(size * SIZE_STEP**direction, planner.size)
    points = planner.points_at(end.variant, Setting(shape, {"train.flops": end.budget}))
    problem = f"{end.variant} at {end.budget:.3g} FLOPs can't be bracketed"
    if direction * (planner.size(shape) - size) <= 0:
        planner.warnings.append(f"{problem}: the ladder of sizes ends at {shape}.")
        return []
    if points and points[0].epochs > EPOCHS_WORTH_A_WARNING:
        planner.warnings.append(f"{problem}: {shape} would take {points[0].epochs:.1f} epochs.")
        return []
    return [replace(point, added=True) for point in points]


def mean_loss(sweep: Sweep, seeds: list[Point]) -> float:
    """It is infinite unless every seed has finished."""
    if any(sweep.status(point) != "finished" for point in seeds):
        return math.inf
    return fmean((sweep.result(point) or {})["val_loss"] for point in seeds)


def grouped(points: Iterable[Point], key: Callable[[Point], Hashable]) -> list[list[Point]]:
    groups: dict[Hashable, list[Point]] = {}
    for point in points:
        groups.setdefault(key(point), []).append(point)
    return list(groups.values())
