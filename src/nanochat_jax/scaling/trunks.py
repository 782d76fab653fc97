"""Cheap ladders: the horizons of one model share a trunk, and each cools down from it.

With warmup-stable-decay, a run's steps before its decay don't depend on its length. So each horizon
goes on from where the next shorter one began to decay, as `pretrain --extend` does. The stable
parts together are the trunk, and each decay is a cooldown branch.
"""

from dataclasses import replace
from typing import Any

from nanochat_jax.scaling.folder import Point, Sweep


def linked(stored: list[Point], new: list[Point]) -> list[Point]:
    """Returns the `new` points, each with the longest shorter point of its trunk as its parent."""
    trunks: dict[str, list[Point]] = {}
    for point in stored + new:
        trunks.setdefault(_trunk_of(point), []).append(point)
    points = []
    for point in new:
        shorter = [other for other in trunks[_trunk_of(point)] if other.steps < point.steps]
        if shorter:
            parent = max(shorter, key=lambda other: other.steps)
            decay_steps = round(parent.config["train"]["decay_fraction"] * parent.steps)
            point = replace(point, parent=parent.index, shared_steps=parent.steps - decay_steps)
        points.append(point)
    return points


def first_of_trunk(sweep: Sweep, point: Point) -> Point:
    """Returns the ancestor that started from new weights, whose settings a branch repeats."""
    while point.parent is not None:
        point = sweep.points[point.parent]
    return point


def branching(sweep: Sweep, point: Point) -> dict[str, Any]:
    """Returns the arguments of `pretrain` that make the point go on from its parent."""
    if point.parent is None:
        return {}
    parent = sweep.points[point.parent]
    return {"init": str(sweep.run_folder(parent)), "extend": point.steps - parent.steps}


def descends_from(sweep: Sweep, point: Point, index: int) -> bool:
    """Returns whether the point is that of `index`, or comes after it on its trunk."""
    while point.index != index and point.parent is not None:
        point = sweep.points[point.parent]
    return point.index == index


def _trunk_of(point: Point) -> str:
    batch = point.tokens // point.steps
    return str([point.variant, point.shape, point.seed, list(point.search), batch])
