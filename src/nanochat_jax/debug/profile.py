"""`profile`: where the time of a pretraining step goes, and what bounds it."""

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
from nanochat_jax.debug import trace as timeline
from nanochat_jax.debug.trace import Operation, Program, Span
from nanochat_jax.errors import require
from nanochat_jax.model.architectures import load_architecture
from nanochat_jax.model.params import flops_per_token, param_shapes
from nanochat_jax.model.probes import ROOT
from nanochat_jax.runtime.console import Progress, aligned, printable, say
from nanochat_jax.training.dry_run import DryRun
from nanochat_jax.training.memory import peak_bytes
from nanochat_jax.training.parallel import shard_batch

PARTS = ("data", "attention", "mlp", "loss", "optimizer", "communication", "other", "idle")
DATA, STEP = "data", "step"  # the host's marks in the trace
ROUNDS = 5  # of plain steps and traced ones in turn, so that a drifting machine treats both alike
ROUND_SECONDS, MOST_STEPS = 0.5, 10
ADDS_UP = 0.1


def profile(
    config: PretrainConfig,
    data: Sequence[str | Path] = (),
    trace: Path | None = None,
    operations: int = 12,
) -> dict[str, Any]:
    """Takes real steps on new weights, and saves nothing but the trace. Times are for one step."""
    require(operations >= 0, "--operations must be 0 or more.")
    require(
        not (trace and trace.exists()) or (trace.is_file() and timeline.is_our_trace(trace)),
        f"{trace} is there already, and isn't a trace. Choose another --trace.",
    )
    mixture = Mixture.open(data) if data else None
    vocab_size = mixture.tokenizer.vocab_size if mixture else config.model.vocab_size
    model = load_architecture(config.model).resolve(vocab_size or DEFAULT_VOCAB_SIZE)
    say("Compiling the training step.")
    with _names_in_the_cache_key():
        run = DryRun(replace(config, model=model))
    say(run.plan.sentence())
    source = MixedRows(mixture, model.context, config.seed) if mixture else None
    plain, traces, steps = _measure(_stepper(run, source))

    spans = [span for one in traces for span in one]
    program = Program(run.compiled.as_text() or "", _scopes(list(param_shapes(model))))
    known = {n: op for n in {span.name for span in spans} if (op := program.operation(n))}
    require(bool(known), "JAX's trace holds no operation. A GPU needs CUDA's CUPTI library for it.")
    seconds: Counter[str] = Counter()  # by the name of each operation and mark
    for one in traces:
        shares = timeline.share_time((s.name, s) for s in one if s.name in known)
        waited = sum(s.end - s.start for s in one if s.name == STEP) - sum(shares.values())
        seconds.update(shares | {DATA: sum(s.end - s.start for s in one if s.name == DATA)})
        seconds[STEP] += max(0, waited)  # type: ignore[assignment]
    each = {name: value / steps for name, value in seconds.items()}
    calls = {n: count / steps for n, count in Counter(span.name for span in spans).items()}
    if trace:
        shown = (s for s in traces[-1] if s.name in known or s.name in (DATA, STEP))
        timeline.write_trace(trace, ((s, *_label_and_part(s, known)) for s in shown))

    parts = dict.fromkeys(PARTS, 0.0) | {"data": each[DATA], "idle": each[STEP]}
    for name, operation in known.items():
        parts[part_of(operation)] += each[name]
    limits = _ceilings(run)
    step_seconds, costs = statistics.fmean(plain), _compiler_costs(run)
    bounds = _time_by_bound(known, each, limits) | {"host": parts["data"] + parts["idle"]}
    warnings = run.plan.warnings + ["The rows are random. --data times the real loader."] * (
        not data
    )
    if abs(sum(parts.values()) / step_seconds - 1) > ADDS_UP:
        warnings.append(
            "The parts don't add up: the machine is busy, or tracing slows these steps."
        )
    return {
        **run.plan.describe(),
        "batch_tokens": run.schedule.batch_tokens,
        "step_seconds": step_seconds,
        "parts": parts,
        "bound": max(bounds, key=bounds.__getitem__),
        "seconds_bound_by": bounds,
        "model_flops": run.schedule.batch_tokens * flops_per_token(model),
        "flops": round(sum(op.flops * calls[name] for name, op in known.items())),
        "bytes": round(sum(op.bytes * calls[name] for name, op in known.items())),
        **costs,
        "ceilings": limits._asdict(),
        "operations": _costliest(known, each, calls)[:operations],
        "trace": str(trace) if trace else None,
        "warnings": warnings,
    }


def part_of(operation: Operation) -> str:
    words = operation.scope.split(".")
    if operation.is_collective:
        return "communication"
    if words[0] == "head":
        return "loss"
    return next((part for part in PARTS if part in words), "other")


def _stepper(run: DryRun, source: MixedRows | None) -> Callable[[], float]:
    rows, counter = run.plan.rows, itertools.count()

    def step() -> float:
        started, first = time.perf_counter(), next(counter) * rows
        with jax.profiler.TraceAnnotation(DATA):
            batch = source.between(first, first + rows) if source else run.random_rows
            placed = jax.block_until_ready(shard_batch(run.plan, batch))
        with jax.profiler.TraceAnnotation(STEP):
            run.step_on(placed)
        return time.perf_counter() - started

    return step


def _measure(step: Callable[[], float]) -> tuple[list[float], list[list[Span]], int]:
    """The seconds of plain steps, the traces of others, and how many those were."""
    step()
    count = min(MOST_STEPS, max(1, round(ROUND_SECONDS / step())))
    plain, traces = [], []
    with Progress() as progress:
        for done in range(ROUNDS):
            progress.show(f"Profiling: round {done + 1} of {ROUNDS}")
            plain += [step() for _ in range(count)]
            traces.append(timeline.trace(lambda: [step() for _ in range(count)], (DATA, STEP)))
    return plain, traces, ROUNDS * count


def _scopes(weights: list[str]) -> set[str]:
    modules = {
        name.rsplit(".", cut)[0] for name in weights for cut in range(1, name.count(".") + 1)
    }
    return modules | {ROOT, "loss", "optimizer"}


def _ceilings(run: DryRun) -> "Ceilings":
    placement = run.plan.placement
    count = 1 if placement.device.platform == "cpu" else placement.count
    one = measure(placement.device, run.plan.compute.dtype)
    return Ceilings(*(count * rate for rate in one))


def _compiler_costs(run: DryRun) -> dict[str, Any]:
    """For one device. The compiler counts the body of a loop once."""
    costs: Any = run.compiled.cost_analysis() or {}
    return {
        "compiler_flops": costs.get("flops"),
        "compiler_bytes": costs.get("bytes accessed"),
        "peak_bytes": peak_bytes(run.compiled),
    }


def _time_by_bound(
    known: dict[str, Operation], seconds: dict[str, float], limits: "Ceilings"
) -> dict[str, float]:
    """An operation is bound by whichever ceiling would give it the longer time."""
    found = {"arithmetic": 0.0, "memory": 0.0, "communication": 0.0}
    for name, op in known.items():
        is_dense = op.flops / limits.flops_per_second > op.bytes / limits.bytes_per_second
        bound = "arithmetic" if is_dense or op.is_product_kernel else "memory"
        found["communication" if op.is_collective else bound] += seconds[name]
    return found


def _costliest(
    known: dict[str, Operation], seconds: dict[str, float], calls: dict[str, float]
) -> list[dict[str, Any]]:
    """The same operation in several layers is one row."""
    alike = defaultdict(list)
    for name, op in known.items():
        alike[re.sub(r"^blocks\.\d+", "blocks.*", op.label), op.shape, part_of(op)].append(name)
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


def _label_and_part(span: Span, known: dict[str, Operation]) -> tuple[str, str]:
    return (op.label, part_of(op)) if (op := known.get(span.name)) else (span.name, "host")


@contextmanager
def _names_in_the_cache_key() -> Iterator[None]:
    """Or a cached program might come back with another model's names."""
    option = "jax_compilation_cache_include_metadata_in_key"
    before = jax.config.values[option]
    jax.config.update(option, True)
    try:
        yield
    finally:
        jax.config.update(option, before)


# The most arithmetic and memory traffic that a device gives a program of XLA's, as measured.

# The side of a product, and the bytes of an array that is far larger than the caches.
SIZES = {"cpu": (1536, 2**28), "gpu": (8192, 2**30), "tpu": (8192, 2**30)}
TRIES = 6


class Ceilings(NamedTuple):
    flops_per_second: float
    bytes_per_second: float


def measure(device: jax.Device, dtype: str) -> "Ceilings":
    """A CPU's are those of all its cores, however many devices it has been made into."""
    side, size = SIZES[device.platform]
    with jax.default_device(device):
        # Random, since a chip draws less power on zeros and so runs faster.
        square = jax.random.normal(jax.random.key(0), (side, side), dtype) / side**0.5
        product = _best_seconds(functools.partial(jax.jit(jnp.matmul), square), square)
        stream = _best_seconds(jax.jit(lambda x: x + 1, donate_argnums=0), jnp.zeros(size // 4))
    return Ceilings(2 * side**3 / product, 2 * size / stream)


def _best_seconds(function: Callable[[Array], Array], x: Array) -> float:
    seconds = []
    for _ in range(TRIES):
        started = time.perf_counter()
        x = function(x).block_until_ready()
        seconds.append(time.perf_counter() - started)
    return min(seconds)


# A profile, for reading.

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


def describe(found: dict[str, Any]) -> str:
    step, parts, limits = found["step_seconds"], found["parts"], found["ceilings"]
    total = sum(parts.values())

    def timed(seconds: float) -> list[str]:
        return [f"{seconds * 1e3:,.1f}", f"{seconds / total:.0%}"]

    def against(amount: float, unit: str, ceiling: float) -> str:
        rate = amount / step
        return (
            f"{amount / 1e9:,.2f} {unit} a step, {rate / 1e9:,.1f} a second: "
            f"{rate / ceiling:.0%} of the {ceiling / 1e9:,.1f} measured"
        )

    split = [["part", "ms", "share", ""]]
    split += [[part, *timed(seconds), NOTES.get(part, "")] for part, seconds in parts.items()]
    split += [["all", *timed(total), f"{total / step:.0%} of a step that isn't traced"]]
    once = (found["compiler_flops"] or 0) / 1e9, (found["compiler_bytes"] or 0) / 1e9
    costs = [
        ["Products", against(found["flops"], "GFLOP", limits["flops_per_second"])],
        ["", f"the model's own count is {found['model_flops'] / 1e9:,.2f}"],
        ["Traffic", against(found["bytes"], "GB", limits["bytes_per_second"])],
        [
            "Compiler",
            "{:,.2f} GFLOP and {:,.2f} GB a device, with each loop counted once".format(*once),
        ],
        ["Peak memory", f"{found['peak_bytes'] / 1e6:,.0f} MB a device"],
    ]
    bounds = ", ".join(
        f"{k} {seconds / total:.0%}" for k, seconds in found["seconds_bound_by"].items()
    )
    operations = [["operation", "result", "calls", "ms", "share", "GFLOP/s", "GB/s"]]
    for one in found["operations"]:
        rates = (
            f"{one[k] / one['seconds'] / 1e9:,.0f}" if one[k] else "" for k in ("flops", "bytes")
        )
        shape = one["shape"][:LONGEST_SHAPE] + "…" * (len(one["shape"]) > LONGEST_SHAPE)
        operations.append([one["name"], shape, f"{one['calls']:,}", *timed(one["seconds"]), *rates])
    sections = [
        f"A step of {found['batch_tokens']:,} tokens takes {step * 1e3:,.1f} ms: "
        f"{found['batch_tokens'] / step:,.0f} tokens/s.",
        aligned(split),
        aligned(costs),
        f"It is bound by {'the ' * (found['bound'] == 'host')}{found['bound']} ({bounds}).\n"
        + ADVICE[found["bound"]],
        aligned(operations) if found["operations"] else "",
        f"Open {found['trace']} in Perfetto." if found["trace"] else "",
        "\n".join(f"Note: {warning}" for warning in found["warnings"]),
    ]
    return printable("\n\n".join(filter(None, sections)))
