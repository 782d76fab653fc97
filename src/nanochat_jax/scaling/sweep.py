"""Runs a sweep: plans the points, shows the plan, and trains those that are left.

The plan is stored in the sweep's folder and only ever grows. So the same command resumes a
sweep, a longer one extends it, and several processes can work on it at once.
"""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from nanochat_jax.errors import require
from nanochat_jax.files.storage import differences
from nanochat_jax.runtime.console import aligned, duration, ranges, say
from nanochat_jax.runtime.eager import is_eager
from nanochat_jax.scaling import trunks
from nanochat_jax.scaling.folder import PLAN, Point, Sweep
from nanochat_jax.scaling.growth import next_points
from nanochat_jax.scaling.planner import FEWEST_STEPS, Planner
from nanochat_jax.scaling.spec import SweepSpec
from nanochat_jax.scaling.timing import COMPILE_SECONDS, Clock
from nanochat_jax.scaling.workers import InProcess, Worker, hired, is_cpu, run_points

# A dearer step isn't timed: a plan must not take long, or the machine's memory.
MOST_TIMED_FLOPS = {"cpu": 3e10, "accelerator": 3e15}
# The model that is timed if every point's step is too dear.
STAND_IN = {"depth": 2, "width": 256, "heads": 2, "kv_heads": 2, "context": 256, "vocab_size": 256}
PLAN_HEADER = [
    "point", "variant", "shape", "seed", "parameters", "tokens", "steps", "FLOPs", "epochs", "",
]  # fmt: skip


def sweep(
    spec: SweepSpec,
    out: Path,
    *,
    dry_run: bool = False,
    point: int | None = None,
    workers: int | None = None,
) -> dict[str, Any]:
    """Runs the points that `out` doesn't have yet, or only `point`, and returns those asked for."""
    if point is not None and workers != 0:
        workers = 1
    with hired(workers, spec.base.device) as crew:
        return _sweep(spec, out, dry_run, point, crew)


def _sweep(
    spec: SweepSpec, out: Path, dry_run: bool, point: int | None, workers: list[Worker]
) -> dict[str, Any]:
    # Plan the points, and add them to the stored ones.
    planner = Planner(spec, Sweep.open(out).spec if (out / PLAN).exists() else None)
    plan = _merged(out, planner, planner.points)
    if point is not None:
        indices = [p.index for p in plan.points if planner.wants(p)]
        require(
            point in indices,
            f"There is no point {point}: they go from {indices[0]} to {indices[-1]}.",
        )
    if not dry_run:
        plan = extend(out, planner, planner.points)
    selected = _selected(plan, planner, point)
    is_debugging_point = is_eager() and point is not None
    pending = [p for p in selected if is_debugging_point or not plan.is_settled(p)]

    # Show the plan, and how long it should take.
    clock = None
    if pending and point is None and not isinstance(workers[0], InProcess):
        clock = _time_points(planner, pending, workers)
    estimates = _estimate_seconds(planner, pending, clock)
    planner.warnings += _length_warnings(selected)
    _show_plan(plan, selected, estimates)
    if point is None and planner.kind == "scale_c" and spec.axes.bracket:
        say(f"A budget whose best size is at an edge gets up to {spec.axes.bracket} more.")
    if point is None and spec.axes.search:
        say("Where the best of a search is at an edge, its neighbours are added.")
    seconds = None
    if clock:
        seconds = max(sum(estimates.values()) / len(workers), max(estimates.values()))
        noun = "workers" if len(workers) > 1 else "worker"
        say(
            f"The {len(estimates)} to run should take about {duration(seconds)}, "
            f"with {len(workers)} {noun} on {clock.device}."
        )
    _say_warnings(planner.warnings)

    # Train.
    if not dry_run:
        run_points(plan, planner, estimates, workers)
        if point is None:
            _grow(out, planner, clock, workers, tried=set(estimates))
        plan = Sweep.open(out)
    return {
        "kind": planner.kind,
        "points": [row for row in plan.rows() if planner.wants(plan.points[row["point"]])],
        "estimated_seconds": seconds,
        "warnings": list(dict.fromkeys(planner.warnings)),
    }


def _selected(plan: Sweep, planner: Planner, index: int | None) -> list[Point]:
    """Returns the points that are asked for. On a trunk, each needs those before it."""
    points = [point for point in plan.points if planner.wants(point)]
    if index is not None:  # as a task of a job array, it also trains what goes on from it
        return [point for point in points if trunks.descends_from(plan, point, index)]
    indices = {point.index for point in points}
    for point in points:
        while point.parent is not None and not plan.is_settled(point):
            point = plan.points[point.parent]
            indices.add(point.index)
    return [plan.points[index] for index in sorted(indices)]


def extend(out: Path, planner: Planner, points: list[Point]) -> Sweep:
    """Adds those of `points` that the stored sweep lacks, and saves it."""
    with Sweep.locked(out):
        plan = _merged(out, planner, points)
        plan.save()
        plan.write_table()
    return plan


def _merged(out: Path, planner: Planner, points: list[Point]) -> Sweep:
    """Returns the stored sweep with those of `points` that it lacks. No index ever changes."""
    fixed = planner.fixed()
    stored = Sweep.open(out) if (out / PLAN).exists() else Sweep(out, fixed, [])
    conflicts = _conflicts(stored.spec, fixed)
    require(
        not conflicts,
        f"{out} holds a sweep with other settings: {'; '.join(conflicts)}. "
        "Repeat its settings to go on with it, or choose a new --out.",
    )
    stored_keys = {point.key for point in stored.points}
    lacking = [point for point in points if point.key not in stored_keys]
    new = [replace(point, index=i) for i, point in enumerate(lacking, len(stored.points))]
    if fixed["cooldown"]:
        new = trunks.linked(stored.points, new)
    grown = {key: stored.spec[key] | fixed[key] for key in ("variants", "trunks")}
    # Only for the command that `fit --write-config` suggests, since folders may move.
    folders = {label: variant.data for label, variant in planner.variants.items()}
    grown["folders"] = stored.spec.get("folders", {}) | folders
    return Sweep(out, stored.spec | grown, stored.points + new)


def _conflicts(stored: dict[str, Any], fixed: dict[str, Any]) -> list[str]:
    """Describes how the settings differ from the stored ones. Variants may come and go."""
    shared = {label: v for label, v in fixed["variants"].items() if label in stored["variants"]}
    conflicts = differences(stored, fixed | {"variants": shared, "trunks": {}})
    for label, variant in shared.items():
        for key in stored["variants"][label]["changes"]:
            if key not in variant["changes"]:
                conflicts.append(f"the variant {label} no longer sets {key}")
    if any(".val_bytes was" in conflict for conflict in conflicts):
        return ["its data has changed, and every point must validate on the same sets"]
    return conflicts


def _grow(
    out: Path, planner: Planner, clock: Clock | None, workers: list[Worker], tried: set[int]
) -> None:
    """Adds points and trains them, until there are no more to add. No point is tried twice."""
    while True:
        warned = len(planner.warnings)
        plan = extend(out, planner, next_points(planner, Sweep.open(out)))
        untried = [p for p in plan.points if planner.wants(p) and p.index not in tried]
        pending = [p for p in untried if not plan.is_settled(p)]
        if not pending:
            _say_warnings(planner.warnings[warned:])
            return
        say(f"Adding {len(pending)} to bracket the optima.")
        run_points(plan, planner, _estimate_seconds(planner, pending, clock), workers)
        tried = tried | {p.index for p in pending}


def _time_points(planner: Planner, points: list[Point], workers: list[Worker]) -> Clock | None:
    """Times a few steps in child processes. Returns None, with a warning, if they all fail."""
    jobs = _jobs_to_time(planner, points)
    say("Timing a few steps.")
    outcomes = []
    with tempfile.TemporaryDirectory() as folder:
        for first in range(0, len(jobs), len(workers)):
            turn = list(zip(range(first, len(jobs)), workers, strict=False))
            for index, worker in turn:
                worker.start(jobs[index], Path(folder, f"{index}.log"))
            outcomes += [worker.outcome() for _, worker in turn]
    if timings := [outcome["value"] for outcome in outcomes if "value" in outcome]:
        return Clock(timings)
    planner.warnings.append(f"There is no estimate of the time. {outcomes[0].get('message', '')}")
    return None


def _jobs_to_time(planner: Planner, points: list[Point]) -> list[dict[str, Any]]:
    """Returns the smallest and the largest point whose steps are cheap enough, or a stand-in."""
    limit = MOST_TIMED_FLOPS["cpu" if is_cpu(planner.spec.base.device) else "accelerator"]
    cheap = sorted((p for p in points if p.flops / p.steps <= limit), key=lambda p: p.size)
    if not cheap:
        planner.warnings.append("The time is scaled up from a far smaller model's, so it is rough.")
        job = planner.job(points[0])
        model = job["config"]["model"] | STAND_IN
        job["config"] |= {"model": model, "train": {"steps": 100, "batch_tokens": 1024}}
        return [job]
    smallest, largest = cheap[0], cheap[-1]
    if smallest.size == largest.size:
        return [planner.job(largest)]
    return [planner.job(smallest), planner.job(largest)]


def _estimate_seconds(
    planner: Planner, points: list[Point], clock: Clock | None
) -> dict[int, float]:
    """Returns the seconds that each point should take, by its index. Without a clock they are 0."""
    estimates = {point.index: 0.0 for point in points}
    if clock:
        programs = set()
        for point in points:
            parts = planner.variants[point.variant].mixture.parts
            val_tokens = sum(len(part.data.val.tokens) for part in parts)
            estimates[point.index] = clock.seconds(point, val_tokens)
            program = str(point.config["model"]), point.tokens // point.steps
            if program not in programs:
                estimates[point.index] += COMPILE_SECONDS
            programs.add(program)
    return estimates


def _length_warnings(points: list[Point]) -> list[str]:
    """Returns warnings of points that are too long for their data, or too short to learn."""
    warnings = []
    if repeating := [point for point in points if point.epochs > 1]:
        warnings.append(
            f"These points repeat data, up to {max(p.epochs for p in repeating):.1f} times, and "
            f"repeats count for less than new text: {ranges(p.index for p in repeating)}."
        )
    if brief := [point.index for point in points if point.steps < FEWEST_STEPS]:
        warnings.append(f"These points take under {FEWEST_STEPS} steps: {ranges(brief)}.")
    return warnings


def _show_plan(plan: Sweep, points: list[Point], estimates: dict[int, float]) -> None:
    """Prints a row for each point, which ends in its estimated time or else its status."""
    table = [PLAN_HEADER]
    for point in points:
        seconds = estimates.get(point.index)
        state = duration(seconds) if seconds else plan.status(point).replace("_", " ")
        variant = ", ".join(filter(None, [point.variant, point.search_label]))
        if point.parent is not None:
            variant += f", from {point.parent}"
        names = [str(point.index), variant, point.shape, str(point.seed)]
        counts = [f"{count:,}" for count in (point.size, point.tokens, point.steps)]
        table.append([*names, *counts, f"{point.flops:.2e}", f"{point.epochs:.2f}", state])
    say(aligned(table))
    spent, separate = sum(p.spent_flops for p in points), sum(p.flops for p in points)
    say(
        f"{len(points)} of the sweep's {len(plan.points)} points, with {spent:.2e} FLOPs. "
        "Parameters are counted without lookup tables."
    )
    if spent < separate:
        say(f"That is {spent / separate:.0%} of the {separate:.2e} that separate runs would take.")


def _say_warnings(warnings: list[str]) -> None:
    for warning in dict.fromkeys(warnings):
        say(f"Warning: {warning}")
