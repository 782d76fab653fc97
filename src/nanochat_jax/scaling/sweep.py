"""`sweep`: plan the points, show the plan, and run what is left of it."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from nanochat_jax.errors import require
from nanochat_jax.files.storage import differences
from nanochat_jax.runtime.console import aligned, duration, ranges, say
from nanochat_jax.runtime.eager import is_eager
from nanochat_jax.scaling import workers as pool
from nanochat_jax.scaling.folder import PLAN, Point, Sweep
from nanochat_jax.scaling.planner import FEWEST_STEPS, Planner
from nanochat_jax.scaling.spec import SweepSpec
from nanochat_jax.scaling.timing import Clock
from nanochat_jax.scaling.workers import run_points

# A dearer step isn't timed: a plan must not take long, or the machine's memory.
MOST_TIMED_FLOPS = {"cpu": 3e10, "accelerator": 3e15}
STAND_IN = {"depth": 2, "width": 256, "heads": 2, "kv_heads": 2, "context": 256, "vocab_size": 256}


def sweep(
    spec: SweepSpec,
    out: Path,
    *,
    dry_run: bool = False,
    point: int | None = None,
    workers: int | None = None,
) -> dict[str, Any]:
    """Runs the points that `out` doesn't have yet, or only `point`, and returns those asked for."""
    workers = 0 if is_eager() else workers
    slots = pool.slots(workers if point is None or workers == 0 else 1, spec.base.device)
    planner = Planner(spec, Sweep.open(out).spec["rule"] if (out / PLAN).exists() else None)
    plan = _merged(out, planner, planner.points)
    if point is not None:
        asked = [p.index for p in plan.points if planner.wants(p)]
        require(
            point in asked, f"There is no point {point}: they go from {asked[0]} to {asked[-1]}."
        )
    if not dry_run:
        plan = extend(out, planner, planner.points)

    def pending() -> list[Point]:
        wanted = (p for p in plan.points if planner.wants(p) and point in (None, p.index))
        return [p for p in wanted if not plan.is_settled(p) or (is_eager() and p.index == point)]

    clock = _clock(planner, pending(), slots) if point is None and workers != 0 else None
    estimates = _estimates(planner, pending(), clock)
    seconds = max(sum(estimates.values()) / len(slots), *estimates.values(), 0.0) if clock else None
    shown = [p for p in plan.points if planner.wants(p) and point in (None, p.index)]
    planner.notes += _doubts(shown)
    _show(plan, shown, estimates)
    if point is None and planner.kind == "scale_c" and spec.axes.bracket:
        say(f"A budget whose best size is at an edge gets up to {spec.axes.bracket} more.")
    if clock and seconds:
        where = f"{len(slots)} worker{'s' * (len(slots) > 1)} on {clock.timed[0]['device']}"
        say(f"The {len(estimates)} to run should take about {duration(seconds)}, with {where}.")
    _say_notes(planner.notes)

    tried: set[int] = set()
    while not dry_run:
        run_points(plan, planner, estimates, slots)
        tried |= set(estimates)
        if point is not None:
            break
        known = len(planner.notes)
        plan = extend(out, planner, planner.brackets(Sweep.open(out)))
        estimates = _estimates(planner, [p for p in pending() if p.index not in tried], clock)
        if not estimates:
            _say_notes(planner.notes[known:])
            break
        say(f"Adding {len(estimates)} to bracket the minima.")
    plan = plan if dry_run else Sweep.open(out)
    rows = [row for row in plan.rows() if planner.wants(plan.points[row["point"]])]
    warnings = list(dict.fromkeys(planner.notes))
    return {
        "kind": planner.kind,
        "points": rows,
        "estimated_seconds": seconds,
        "warnings": warnings,
    }


def _merged(out: Path, planner: Planner, points: list[Point]) -> Sweep:
    """The stored sweep with those of `points` that it lacks. No point's index ever changes."""
    fixed = planner.fixed()
    stored = Sweep.open(out) if (out / PLAN).exists() else Sweep(out, fixed, [])
    variants = stored.spec["variants"]
    shared = {label: variant for label, variant in fixed["variants"].items() if label in variants}
    changed = differences(stored.spec, fixed | {"variants": shared})
    changed += [
        f"the variant {label} no longer sets {key}"
        for label, variant in shared.items()
        for key in variants[label]["changes"].keys() - variant["changes"].keys()
    ]
    if any(".val_bytes was" in change for change in changed):
        changed = ["its data has changed, and every point must validate on the same sets"]
    require(
        not changed,
        f"{out} holds a sweep with other settings: {'; '.join(changed)}. "
        "Repeat its settings to go on with it, or choose a new --out.",
    )
    known = {point.key for point in stored.points}
    new = enumerate((point for point in points if point.key not in known), len(stored.points))
    merged = stored.points + [replace(point, index=index) for index, point in new]
    return Sweep(out, stored.spec | {"variants": variants | fixed["variants"]}, merged)


def extend(out: Path, planner: Planner, points: list[Point]) -> Sweep:
    with Sweep.locked(out):
        plan = _merged(out, planner, points)
        plan.save()
        plan.write_table()
    return plan


def _clock(planner: Planner, points: list[Point], slots: list[pool.Slot]) -> Clock | None:
    if not points:
        return None
    limit = MOST_TIMED_FLOPS["cpu" if pool.is_cpu(planner.spec.base.device) else "accelerator"]
    cheap = sorted((p for p in points if p.flops / p.steps <= limit), key=lambda p: p.size)
    jobs = [planner.job(p) for p in {p.size: p for p in cheap[:1] + cheap[-1:]}.values()]
    if not jobs:
        job = planner.job(points[0])
        model = job["config"]["model"] | STAND_IN
        job["config"] |= {"model": model, "train": {"steps": 100, "batch_tokens": 1024}}
        jobs = [job]
        planner.notes.append("The time is scaled up from a far smaller model's, so it is rough.")
    say("Timing a few steps.")
    outcomes = []
    with tempfile.TemporaryDirectory() as folder:
        for start in range(0, len(jobs), len(slots)):
            group = enumerate(zip(jobs[start:], slots, strict=False), start)
            children = [pool.Child(*pair, Path(folder, f"{i}.log")) for i, pair in group]
            outcomes += [child.outcome() for child in children]
    if timed := [outcome["value"] for outcome in outcomes if "value" in outcome]:
        return Clock(timed)
    planner.notes.append(f"There is no estimate of the time. {outcomes[0].get('message', '')}")
    return None


def _estimates(planner: Planner, points: list[Point], clock: Clock | None) -> dict[int, float]:
    def val_tokens(point: Point) -> int:
        return sum(len(p.data.val.tokens) for p in planner.variants[point.variant].mixture.parts)

    return {p.index: clock.seconds(p, val_tokens(p)) if clock else 0.0 for p in points}


def _doubts(points: list[Point]) -> list[str]:
    doubts = []
    if repeating := [point for point in points if point.epochs > 1]:
        doubts.append(
            f"These points repeat data, up to {max(p.epochs for p in repeating):.1f} times, and "
            f"repeats count for less than new text: {ranges(p.index for p in repeating)}."
        )
    if brief := [point.index for point in points if point.steps < FEWEST_STEPS]:
        doubts.append(f"These points take under {FEWEST_STEPS} steps: {ranges(brief)}.")
    return doubts


def _show(plan: Sweep, points: list[Point], estimates: dict[int, float]) -> None:
    table = [["point", "variant", "shape", "seed", "parameters", "tokens", "steps", "FLOPs"]]
    table[0] += ["epochs", ""]
    for p in points:
        state = duration(s) if (s := estimates.get(p.index)) else plan.status(p).replace("_", " ")
        sizes = [f"{count:,}" for count in (p.size, p.tokens, p.steps)]
        costs = [f"{p.flops:.2e}", f"{p.epochs:.2f}", state]
        table.append([str(p.index), p.variant, p.shape, str(p.seed), *sizes, *costs])
    say(aligned(table))
    say(
        f"{len(points)} of the sweep's {len(plan.points)} points, with "
        f"{sum(p.flops for p in points):.2e} FLOPs. Parameters are counted without lookup tables."
    )


def _say_notes(notes: list[str]) -> None:
    for note in dict.fromkeys(notes):
        say(f"Warning: {note}")
