"""Checks the numbers on whatever devices there are, then times training and decoding.

python benchmarks/accelerator.py [--small]    (needs safetensors, and no network)

Each part is a process of its own, so that it has its own peak of memory and fails alone.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import time
from dataclasses import replace
from typing import Any

from nanochat_jax.config import (
    EngineConfig,
    ModelConfig,
    PretrainConfig,
    Sampling,
    SystemConfig,
    settings,
)
from nanochat_jax.runtime import hardware
from nanochat_jax.runtime.console import aligned, duration, say

# A step's settings and its vocabulary. The batches are per device.
MODELS = {
    "nano": (settings.PRESETS["nano"]["model"], 256, 128 * 64),
    "d12": ({"depth": 12}, 32_768, 2**18),
    "d24": ({"depth": 24}, 32_768, 2**18),
    "small": ({"depth": 1, "context": 64}, 256, 256),
}
# The most telling come first, since what is left at the deadline is skipped.
PARTS = ["checks", "train d24", "train d24 fp8", "train nano", "decode d24", "train d12"]
PARTS += ["train d12 fp8", "train nano fp8"]
SMALL_PARTS = ["checks", "train small", "train small fp8", "decode small"]
TIMED_SECONDS = 2.0
PROMPT_TOKENS, NEW_TOKENS = 32, 64
HEADINGS = {
    "checks": ["check", "error", "limit", "verdict"],
    "train": ["model", "type", "compile s", "step ms", "tokens/s", "MFU", "peak GB", "set-up"],
    "decode": ["model", "rows", "step ms", "tokens/s", "of the bandwidth limit", "kernel"],
}

Table = list[list[str]]


def why_not(work: str, device: Any) -> str | None:
    """The only reasons to leave something out."""
    from nanochat_jax.model.kernels.selection import FP8_CAPABILITY
    from nanochat_jax.runtime.devices import BFLOAT16_CAPABILITY, capability

    needs = {"fp8": FP8_CAPABILITY, "attention kernel": BFLOAT16_CAPABILITY}
    if device.platform != "gpu":
        return None
    if any(word in work and capability(device) < least for word, least in needs.items()):
        return f"{device.device_kind} is too old for it"
    return "a GPU decodes through XLA" if work == "decoding kernel" else None


def checks() -> Table:
    from accelerator_checks import CHECKS

    from nanochat_jax.runtime.devices import select_devices

    devices, rows = select_devices(), []
    say(f"{len(devices)} × {devices[0].device_kind}")
    for check in CHECKS:
        name = check.__name__.replace("_", " ")
        if reason := why_not(name, devices[0]):
            rows.append([name, "", "", f"skipped: {reason}"])
            continue
        try:
            error, limit = check(devices)
            rows.append([name, f"{error:.1e}", f"{limit:g}", "ok" if error <= limit else "FAILED"])
        except Exception as failure:  # the others still tell something
            rows.append([name, "", "", f"FAILED: {failure!r:.200}"])
    return rows


def train(name: str, fp8: str = "") -> Table:
    import jax

    from nanochat_jax.runtime.devices import select_devices
    from nanochat_jax.training.dry_run import DryRun

    shape, vocab_size, batch = MODELS[name]
    batch *= len(devices := select_devices())
    jax.config.update("jax_enable_compilation_cache", False)  # or its time would be the cache's
    config = settings.override(PretrainConfig(), {"train": {"steps": 1000, "batch_tokens": batch}})
    model, system = ModelConfig(**shape).resolve(vocab_size), SystemConfig(fp8=bool(fp8))
    run = DryRun(replace(config, model=model, system=system))
    run.step()
    times: list[float] = []
    while len(times) < 3 or sum(times) < TIMED_SECONDS:
        times.append(run.step())
    if not jax.numpy.isfinite(run.metrics["loss"]):
        sys.exit("The loss isn't finite.")
    seconds, stats = statistics.median(times), devices[0].memory_stats()
    own_peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak, mfu = stats["peak_bytes_in_use"] if stats else own_peak, run.plan.mfu(seconds)
    speed = f"{run.compile_seconds:.1f}", f"{1000 * seconds:.1f}", f"{batch / seconds:,.0f}"
    share, setup = f"{mfu:.1%}" if mfu else "–", run.plan.sentence()
    return [[name, fp8 or run.plan.compute.dtype, *speed, share, f"{peak / 1e9:.1f}", setup]]


def decode(name: str) -> Table:
    """At best, a step takes as long as reading the matrices and the keys and values once."""
    import jax
    import numpy as np
    from shapes import endless, random_prompt

    from nanochat_jax.inference.engine import Engine
    from nanochat_jax.model.kernels import selection
    from nanochat_jax.model.params import init_params
    from nanochat_jax.runtime.devices import select_devices

    shape, vocab_size, _ = MODELS[name]
    config, device = ModelConfig(**shape).resolve(vocab_size), select_devices()[0]
    compute = selection.intended(config, SystemConfig(attention="xla"), device)
    model = replace(endless(config, init_params(config, 0)), compute=compute)
    engine, rng, table = Engine(model, EngineConfig()), np.random.default_rng(0), []
    known, size = hardware.identify(device.device_kind), jax.numpy.dtype(compute.dtype).itemsize
    matrices = sum(value.size for key, value in model.params.items() if key.endswith(".kernel"))
    cached = 2 * config.depth * config.kv_heads * config.head_dim * (PROMPT_TOKENS + NEW_TOKENS / 2)
    for rows in (1, EngineConfig.rows):
        for _ in range(rows):
            engine.add(random_prompt(model, PROMPT_TOKENS, rng), Sampling(max_tokens=NEW_TOKENS))
        times = []
        while engine.busy:
            started = time.perf_counter()
            if len(engine.step()) == rows:
                times.append(time.perf_counter() - started)
        seconds = statistics.median(times)
        terabytes = size * (matrices + rows * cached) / 1e12
        share = f"{terabytes / known.terabytes_per_second / seconds:.0%}" if known else "–"
        speed = f"{1000 * seconds:.2f}", f"{rows / seconds:,.0f}"
        table.append([name, str(rows), *speed, share, engine.model.compute.decoding])
    return table


def run_part(part: str) -> Any:
    from nanochat_jax.runtime.devices import select_devices

    kind, *arguments = part.split()
    if reason := why_not(part, select_devices()[0]):
        return f"skipped: {reason}"
    return {"checks": checks, "train": train, "decode": decode}[kind](*arguments)


def run_all(parts: list[str], seconds: float) -> bool:
    started, notes, has_failed = time.monotonic(), [], False
    tables = {kind: [heading] for kind, heading in HEADINGS.items()}
    for part in parts:
        say(f"{duration(time.monotonic() - started)}: {part}")
        command, left = [sys.executable, __file__, "--part", part], started + seconds
        try:
            done = subprocess.run(command, stdout=subprocess.PIPE, timeout=left - time.monotonic())
        except subprocess.TimeoutExpired:
            notes.append(f"{part}: out of time. Raise --minutes, or name it with --parts.")
            has_failed = True
            continue
        found = "FAILED" if done.returncode else json.loads(done.stdout.splitlines()[-1])
        has_failed |= "FAILED" in str(found)
        if isinstance(found, str):
            notes.append(f"{part}: {found}")
        else:
            tables[part.split()[0]] += found
    print(*(aligned(table) for table in tables.values() if table[1:]), *notes, sep="\n\n")
    print(f"\nIt took {duration(time.monotonic() - started)}.")
    return not has_failed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="a tiny model, for a CPU")
    parser.add_argument("--parts", nargs="+", choices=sorted({*PARTS, *SMALL_PARTS}))
    parser.add_argument("--minutes", type=float, default=7.9, help="the deadline")
    parser.add_argument("--part", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.part:
        print(json.dumps(run_part(flags.part)))
    elif not run_all(flags.parts or (SMALL_PARTS if flags.small else PARTS), 60 * flags.minutes):
        sys.exit(1)
