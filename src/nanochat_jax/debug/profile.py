"""`profile`: says where the time of a pretraining step goes, and what bounds it.

It takes real steps under JAX's profiler, and gives each operation's time to a part of the model
(trace.py). Then it holds each operation against the device's measured ceilings for arithmetic and
for memory traffic, as the roofline model does.
"""

import functools
import itertools
import re
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from nanochat_jax.config import PretrainConfig
from nanochat_jax.data.mixture import MixedRows, Mixture
from nanochat_jax.data.prepare import DEFAULT_VOCAB_SIZE
from nanochat_jax.debug.trace import (
    Operation,
    Program,
    Span,
    is_our_trace,
    record_spans,
    share_time,
    write_trace,
)
from nanochat_jax.errors import require
from nanochat_jax.model.experiments import load_experiment
from nanochat_jax.model.flops import flops_per_token
from nanochat_jax.model.params import param_shapes
from nanochat_jax.model.probes import ROOT
from nanochat_jax.runtime.console import Progress, aligned, printable, say
from nanochat_jax.training.dry_run import DryRun
from nanochat_jax.training.memory import peak_bytes
from nanochat_jax.training.parallel import shard_batch

PARTS = ("data", "attention", "mlp", "loss", "optimizer", "communication", "other", "idle")
DATA, STEP = "data", "step"  # the host's marks in the trace
ROUNDS = 5  # of plain steps and traced ones in turn, so that a drifting machine treats both alike
ROUND_SECONDS = 0.5
MOST_STEPS = 10  # of each kind in a round
SUM_TOLERANCE = 0.1  # between the sum of the parts and a plain step
# For the ceilings: the side of a matmul, and the bytes of an array far larger than the caches.
SIZES = {"cpu": (1536, 2**28), "gpu": (8192, 2**30), "tpu": (8192, 2**30)}
TRIES = 6

NOTES = {
    "data": "training does this while the devices work",
    "attention": "with its projections",
    "loss": "with the head",
    "communication": "with waiting for the slowest device",
    "other": "embeddings, norms, adding up gradients",
    "idle": "between operations",
}
ADVICE = {
    "arithmetic": "Only fewer FLOPs, a narrower type or more devices would speed it up much.",
    "memory": "Try another --system.micro-batch-rows, or a narrower --system.dtype.",
    "communication": "Try a larger --train.batch-tokens, or fewer --system.devices.",
    "host": "Look at the loader and its disk, or raise --train.batch-tokens.",
}
LONGEST_SHAPE = 32


class Ceilings(NamedTuple):
    """The most arithmetic and memory traffic that the devices give a program of XLA's."""

    flops_per_second: float
    bytes_per_second: float


def profile(
    config: PretrainConfig,
    data: Sequence[str | Path] = (),
    trace: Path | None = None,
    operations: int = 12,
) -> dict[str, Any]:
    """Profiles steps on new weights, and returns the report, whose times are for one step.

    It saves nothing but the trace.
    """
    require(operations >= 0, "--operations must be 0 or more.")
    if trace and trace.exists():
        require(
            trace.is_file() and is_our_trace(trace),
            f"{trace} is there already, and isn't a trace. Choose another --trace.",
        )
    mixture = Mixture.open(data) if data else None
    vocab_size = mixture.tokenizer.vocab_size if mixture else config.model.vocab_size
    model = load_experiment(config.model).resolve(vocab_size or DEFAULT_VOCAB_SIZE)
    say("Compiling the training step.")
    with _names_in_the_cache_key():
        run = DryRun(replace(config, model=model), is_profiled=True)
    say(run.plan.sentence())
    source = MixedRows(mixture, model.context, config.seed) if mixture else None
    plain_seconds, traces, steps = _take_steps(_step_function(run, source))

    # `known` has the operations of the step that ran, by their names in the compiled program.
    program = Program(run.compiled.as_text() or "", _scopes(list(param_shapes(model))))
    counts = Counter(span.name for spans in traces for span in spans)
    known = {}
    for name in counts:
        if operation := program.operation(name):
            known[name] = operation
    require(bool(known), "JAX's trace holds no operation. A GPU needs CUDA's CUPTI library for it.")
    calls = {name: count / steps for name, count in counts.items()}
    seconds = {name: total / steps for name, total in _total_seconds(traces, known).items()}
    if trace:
        write_trace(trace, _labelled(traces[-1], known))

    parts = dict.fromkeys(PARTS, 0.0) | {"data": seconds[DATA], "idle": seconds[STEP]}
    for name, operation in known.items():
        parts[part_of(operation)] += seconds[name]
    ceilings = _ceilings(run)
    bounds = _time_by_bound(known, seconds, ceilings) | {"host": parts["data"] + parts["idle"]}
    step_seconds = statistics.fmean(plain_seconds)

    warnings = list(run.plan.warnings)
    if not data:
        warnings.append("The rows are random. --data times the real loader.")
    if abs(sum(parts.values()) / step_seconds - 1) > SUM_TOLERANCE:
        warnings.append(
            "The parts don't add up: the machine is busy, or tracing slows these steps."
        )
    return {
        **run.plan.describe(),
        "batch_tokens": run.schedule.batch_tokens,
        "step_seconds": step_seconds,
        "parts": parts,
        "bound": max(bounds, key=lambda bound: bounds[bound]),
        "seconds_bound_by": bounds,
        "model_flops": run.schedule.batch_tokens * flops_per_token(model),
        "flops": round(sum(op.flops * calls[name] for name, op in known.items())),
        "bytes": round(sum(op.bytes * calls[name] for name, op in known.items())),
        **_compiler_costs(run),
        "ceilings": ceilings._asdict(),
        "operations": _costliest(known, seconds, calls)[:operations],
        "trace": str(trace) if trace else None,
        "warnings": warnings,
    }


def part_of(operation: Operation) -> str:
    """Returns the part of the step, one of PARTS, that an operation belongs to."""
    words = operation.scope.split(".")
    if operation.is_collective:
        return "communication"
    if words[0] == "head":
        return "loss"
    return next((part for part in PARTS if part in words), "other")


def _step_function(run: DryRun, source: MixedRows | None) -> Callable[[], float]:
    """Returns a function that takes the next step, and returns its seconds."""
    rows = run.plan.rows
    counter = itertools.count()

    def step() -> float:
        started = time.perf_counter()
        first = next(counter) * rows
        with jax.profiler.TraceAnnotation(DATA):
            batch = source.between(first, first + rows) if source else run.random_rows
            placed = jax.block_until_ready(shard_batch(run.plan, batch))
        with jax.profiler.TraceAnnotation(STEP):
            run.step_on(placed)
        return time.perf_counter() - started

    return step


def _take_steps(step: Callable[[], float]) -> tuple[list[float], list[list[Span]], int]:
    """Returns the seconds of each plain step, each round's trace, and the traced steps' count."""
    step()  # to warm up
    count = min(MOST_STEPS, max(1, round(ROUND_SECONDS / step())))
    plain, traces = [], []
    with Progress() as progress:
        for done in range(ROUNDS):
            progress.show(f"Profiling: round {done + 1} of {ROUNDS}")
            plain += [step() for _ in range(count)]
            traces.append(record_spans(lambda: [step() for _ in range(count)], (DATA, STEP)))
    return plain, traces, ROUNDS * count


def _scopes(weights: list[str]) -> set[str]:
    """Returns the names under which the step's operations are traced: mostly its modules'."""
    scopes = {ROOT, "loss", "optimizer"}
    for name in weights:
        words = name.split(".")
        scopes.update(".".join(words[:length]) for length in range(1, len(words)))
    return scopes


def _total_seconds(traces: list[list[Span]], known: dict[str, Operation]) -> dict[str, float]:
    """Adds up the time of each operation and mark. STEP gets only the time in which none ran."""
    seconds: dict[str, float] = defaultdict(float)
    for spans in traces:
        shares = share_time((span.name, span) for span in spans if span.name in known)
        for name, share in shares.items():
            seconds[name] += share
        in_steps = sum(span.end - span.start for span in spans if span.name == STEP)
        seconds[STEP] += max(0, in_steps - sum(shares.values()))
        seconds[DATA] += sum(span.end - span.start for span in spans if span.name == DATA)
    return seconds


def _labelled(spans: list[Span], known: dict[str, Operation]) -> Iterator[tuple[Span, str, str]]:
    """Gives the spans of the operations and the marks, each with its label and its part."""
    for span in spans:
        if operation := known.get(span.name):
            yield span, operation.label, part_of(operation)
        elif span.name in (DATA, STEP):
            yield span, span.name, "host"


def _ceilings(run: DryRun) -> Ceilings:
    """Measures one device, and counts them all. A CPU's devices share the same cores."""
    placement = run.plan.placement
    count = 1 if placement.device.platform == "cpu" else placement.count
    measured = _measure_ceilings(placement.device, run.plan.compute.dtype)
    return Ceilings(count * measured.flops_per_second, count * measured.bytes_per_second)


def _measure_ceilings(device: jax.Device, dtype: str) -> Ceilings:
    """Times a large matmul, and one pass over a large array."""
    side, size = SIZES[device.platform]
    with jax.default_device(device):
        # Random, since a chip draws less power on zeros and so runs faster.
        square = jax.random.normal(jax.random.key(0), (side, side), dtype) / side**0.5
        matmul = _best_seconds(functools.partial(jax.jit(jnp.matmul), square), square)
        stream = _best_seconds(jax.jit(lambda x: x + 1, donate_argnums=0), jnp.zeros(size // 4))
    return Ceilings(2 * side**3 / matmul, 2 * size / stream)


def _best_seconds(function: Callable[[Array], Array], x: Array) -> float:
    seconds = []
    for _ in range(TRIES):
        started = time.perf_counter()
        x = function(x).block_until_ready()
        seconds.append(time.perf_counter() - started)
    return min(seconds)


def _compiler_costs(run: DryRun) -> dict[str, Any]:
    """Returns the compiler's counts for one device. It counts the body of a loop only once."""
    costs: Any = run.compiled.cost_analysis() or {}
    return {
        "compiler_flops": costs.get("flops"),
        "compiler_bytes": costs.get("bytes accessed"),
        "peak_bytes": peak_bytes(run.compiled),
    }


def _time_by_bound(
    known: dict[str, Operation], seconds: dict[str, float], ceilings: Ceilings
) -> dict[str, float]:
    """Adds up the time by what bounds it: the ceiling that gives an operation the longer time."""
    by_bound = {"arithmetic": 0.0, "memory": 0.0, "communication": 0.0}
    for name, operation in known.items():
        arithmetic_seconds = operation.flops / ceilings.flops_per_second
        memory_seconds = operation.bytes / ceilings.bytes_per_second
        if operation.is_collective:
            bound = "communication"
        elif operation.is_matmul_kernel or arithmetic_seconds > memory_seconds:
            bound = "arithmetic"
        else:
            bound = "memory"
        by_bound[bound] += seconds[name]
    return by_bound


def _costliest(
    known: dict[str, Operation], seconds: dict[str, float], calls: dict[str, float]
) -> list[dict[str, Any]]:
    """Lists the operations, slowest first. The same one in several layers is one row."""
    alike = defaultdict(list)
    for name, operation in known.items():
        label = re.sub(r"^blocks\.\d+", "blocks.*", operation.label)
        alike[label, operation.shape, part_of(operation)].append(name)
    rows = [
        {
            "name": label,
            "shape": shape,
            "part": part,
            "seconds": sum(seconds[name] for name in names),
            "calls": round(sum(calls[name] for name in names)),
            "flops": round(sum(known[name].flops * calls[name] for name in names)),
            "bytes": round(sum(known[name].bytes * calls[name] for name in names)),
        }
        for (label, shape, part), names in alike.items()
    ]
    return sorted(rows, key=lambda row: row["seconds"], reverse=True)


@contextmanager
def _names_in_the_cache_key() -> Iterator[None]:
    """Keeps the compilation cache from giving back a program with another model's names."""
    option = "jax_compilation_cache_include_metadata_in_key"
    before = jax.config.values[option]
    jax.config.update(option, True)
    try:
        yield
    finally:
        jax.config.update(option, before)


def describe(report: dict[str, Any]) -> str:
    """Returns the report as text for the terminal."""
    step = report["step_seconds"]
    total = sum(report["parts"].values())

    parts = [["part", "ms", "share", ""]]
    for part, seconds in report["parts"].items():
        parts.append([part, *_ms_and_share(seconds, total), NOTES.get(part, "")])
    parts.append(
        ["all", *_ms_and_share(total, total), f"{total / step:.0%} of a step that isn't traced"]
    )
    bound = "the host" if report["bound"] == "host" else report["bound"]
    shares = ", ".join(
        f"{name} {seconds / total:.0%}" for name, seconds in report["seconds_bound_by"].items()
    )
    sections = [
        f"A step of {report['batch_tokens']:,} tokens takes {step * 1e3:,.1f} ms: "
        f"{report['batch_tokens'] / step:,.0f} tokens/s.",
        aligned(parts),
        aligned(_costs_table(report)),
        f"It is bound by {bound} ({shares}).\n{ADVICE[report['bound']]}",
    ]
    if report["operations"]:
        sections.append(aligned(_operations_table(report["operations"], total)))
    if report["trace"]:
        sections.append(f"Open {report['trace']} in Perfetto.")
    if report["warnings"]:
        sections.append("\n".join(f"Note: {warning}" for warning in report["warnings"]))
    return printable("\n\n".join(sections))


def _costs_table(report: dict[str, Any]) -> list[list[str]]:
    def against(amount: float, unit: str, ceiling: float) -> str:
        rate = amount / report["step_seconds"]
        return (
            f"{amount / 1e9:,.2f} {unit} a step, {rate / 1e9:,.1f} a second: "
            f"{rate / ceiling:.0%} of the {ceiling / 1e9:,.1f} measured"
        )

    ceilings = report["ceilings"]
    gigaflops = (report["compiler_flops"] or 0) / 1e9
    gigabytes = (report["compiler_bytes"] or 0) / 1e9
    compiler = f"{gigaflops:,.2f} GFLOP and {gigabytes:,.2f} GB a device"
    return [
        ["Products", against(report["flops"], "GFLOP", ceilings["flops_per_second"])],
        ["", f"the model's own count is {report['model_flops'] / 1e9:,.2f}"],
        ["Traffic", against(report["bytes"], "GB", ceilings["bytes_per_second"])],
        ["Compiler", f"{compiler}, with each loop counted once"],
        ["Peak memory", f"{report['peak_bytes'] / 1e6:,.0f} MB a device"],
    ]


def _operations_table(operations: list[dict[str, Any]], total: float) -> list[list[str]]:
    table = [["operation", "result", "calls", "ms", "share", "GFLOP/s", "GB/s"]]
    for operation in operations:
        shape, seconds = operation["shape"], operation["seconds"]
        if len(shape) > LONGEST_SHAPE:
            shape = shape[:LONGEST_SHAPE] + "…"
        row = [operation["name"], shape, f"{operation['calls']:,}", *_ms_and_share(seconds, total)]
        for amount in (operation["flops"], operation["bytes"]):
            row.append(f"{amount / seconds / 1e9:,.0f}" if amount else "")
        table.append(row)
    return table


def _ms_and_share(seconds: float, total: float) -> list[str]:
    return [f"{seconds * 1e3:,.1f}", f"{seconds / total:.0%}"]
