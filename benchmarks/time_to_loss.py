"""How soon `--preset fast` reaches upstream's loss, when upstream is given our tuned settings.

python benchmarks/time_to_loss.py --upstream CHECKOUT --data PREPARED --width 128 \\
    --tokens 2.5e6 --fast-tokens 1.65e6

For each seed the runs take turns on the same rows, each a twentieth of its length at a time.
Upstream and our default are the same model on the same schedule, so their times differ by the step
alone. Our default and `fast` share the step, so theirs differ by the recipe alone.
"""

import argparse
import itertools
import math
import time
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np
from sides import Ours, Side, Upstream

from nanochat_jax.config import ModelConfig, PretrainConfig, settings
from nanochat_jax.data.packing import NO_TARGET, Batch, Rows
from nanochat_jax.data.store import PreparedData
from nanochat_jax.runtime.console import aligned, say

DEPTH, CONTEXT, HEAD_DIM, TURNS = 4, 256, 64, 20
THEIR_PASS_ROWS = 32  # as in upstream's runs/runcpu.sh
HEADING = ["run", "steps × tokens", "parameters", "bits per byte", "by seed", "seconds"]
HEADING += ["of upstream's", "by seed", "peak GB", "start-up, seconds"]


class Outcome(NamedTuple):
    steps: str
    parameters: int
    bits_per_byte: float
    seconds: float
    peak_bytes: int
    start_seconds: float  # with compiling and the first step


def bits_per_byte(side: Side, data: PreparedData) -> float:
    """As `pretrain` validates: every held-out token once, in windows of the context."""
    windows = [
        data.val.tokens[first : min(first + CONTEXT + 1, end)]
        for start, end in itertools.pairwise(data.val.offsets.tolist())
        for first in range(start, end - 1, CONTEXT)
    ]
    inputs = np.zeros((len(windows) + -len(windows) % 8, CONTEXT), np.int32)
    targets = np.full_like(inputs, NO_TARGET)
    for row, ids in enumerate(windows):
        inputs[row, : len(ids) - 1], targets[row, : len(ids) - 1] = ids[:-1], ids[1:]
    batches = (Batch(inputs[i : i + 8], targets[i : i + 8]) for i in range(0, len(inputs), 8))
    nats = sum(side.call("nats", batch) for batch in batches)
    return nats / (math.log(2) * data.manifest["val"]["bytes"])


def race(flags: argparse.Namespace, seed: int) -> dict[str, Outcome]:
    # These import JAX, which upstream's processes must not.
    from nanochat_jax.model.params import parameter_counts
    from nanochat_jax.training.recipe import pretraining_schedule

    data = PreparedData.open(flags.data)
    model = ModelConfig(DEPTH, flags.width, flags.width // HEAD_DIM, context=CONTEXT)
    model = replace(model, window_pattern="L").resolve(data.tokenizer.vocab_size)
    plain = PretrainConfig(seed, "cpu", model=model)
    default = settings.override(plain, {"train": {"tokens": int(flags.tokens)}})
    fast = settings.with_preset(plain, "fast")
    fast = settings.override(fast, {"train": {"tokens": int(flags.fast_tokens)}})

    theirs = Upstream, flags.upstream, model, THEIR_PASS_ROWS, seed, "cpu", False
    runs = {"upstream": ((*theirs, "float32"), default)}
    if flags.bfloat16:
        runs["upstream in bfloat16"] = (*theirs, "bfloat16"), default
    runs |= {"our default": ((Ours, default), default), "fast": ((Ours, fast), fast)}
    schedules = {name: pretraining_schedule(c.model, c.train) for name, (_, c) in runs.items()}
    rows = Rows(data.train, CONTEXT, seed)

    def take(name: str, first: int, end: int) -> float:
        schedule = schedules[name]
        size = schedule.batch_tokens // CONTEXT
        work = [(rows.between(s * size, (s + 1) * size), schedule.at(s)) for s in range(first, end)]
        return sides[name].steps(work)

    sides, starting, seconds = {}, {}, dict.fromkeys(runs, 0.0)
    with ExitStack() as stack:
        for name, (arguments, _) in runs.items():
            started = time.perf_counter()
            sides[name] = stack.enter_context(closing(Side(*arguments)))
            take(name, 0, 1)  # PyTorch compiles in it
            starting[name] = time.perf_counter() - started
        for turn in range(TURNS):
            for name in list(runs)[:: -1 if turn % 2 else 1]:
                ends = (1 + (schedules[name].steps - 1) * t // TURNS for t in (turn, turn + 1))
                seconds[name] += take(name, *ends)
            times = ", ".join(f"{s:.0f} s" for s in seconds.values())
            say(f"Seed {seed}, turn {turn + 1}/{TURNS}: {times}")
        peaks = {name: side.peak_bytes() for name, side in sides.items()}  # before validation
        return {
            name: Outcome(
                f"{schedule.steps:,} × {schedule.batch_tokens:,}",
                parameter_counts(runs[name][1].model).total(),
                bits_per_byte(sides[name], data),
                seconds[name],
                peaks[name],
                starting[name],
            )
            for name, schedule in schedules.items()
        }


def table(races: list[dict[str, Outcome]]) -> str:
    rows = [HEADING]
    for name, first in races[0].items():
        losses = [each[name].bits_per_byte for each in races]
        shares = [each[name].seconds / each["upstream"].seconds for each in races]
        rows.append(
            [
                name,
                first.steps,
                f"{first.parameters:,}",
                f"{fmean(losses):.4f}",
                " ".join(f"{loss:.4f}" for loss in losses),
                f"{fmean(each[name].seconds for each in races):.0f}",
                f"{fmean(shares):.3f}",
                " ".join(f"{share:.3f}" for share in shares),
                f"{max(each[name].peak_bytes for each in races) / 1e9:.2f}",
                f"{races[-1][name].start_seconds:.0f}",
            ]
        )
    return aligned(rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--upstream", type=Path, required=True)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--width", type=int, required=True)
    parser.add_argument("--tokens", type=float, required=True, help="for upstream and our default")
    parser.add_argument("--fast-tokens", type=float, required=True)
    parser.add_argument("--bfloat16", action="store_true", help="add upstream in its bfloat16")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    flags, races = parser.parse_args(), []
    for seed in flags.seeds:
        races.append(race(flags, seed))
        say(table(races))
    print(table(races))
