"""What a run spends outside its step: starting, compiling, the loop, the loader and `prepare`.

python benchmarks/overheads.py TEXT.jsonl
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path
from statistics import median

from sides import REST_SECONDS

from nanochat_jax.config import MonitorConfig, PretrainConfig, settings
from nanochat_jax.data.packing import Rows
from nanochat_jax.data.prepare import prepare
from nanochat_jax.data.store import PreparedData
from nanochat_jax.runtime.console import aligned, mute, say
from nanochat_jax.runtime.hardware import core_count

COMMAND = [sys.executable, "-m", "nanochat_jax"]
Figures = Iterator[tuple[str, list[float]]]


def seconds_of(work: Callable[..., object], *arguments: object, **named: object) -> float:
    started = time.perf_counter()
    work(*arguments, **named)
    return time.perf_counter() - started


def start(text: Path, folder: Path) -> Figures:
    def first_step(out: Path, cache: Path) -> None:
        command = [*COMMAND, "pretrain", "--preset", "nano", "--data", data, "--out", out]
        environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(cache)}
        environment["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.2"  # as in the default one
        log = out / "metrics.jsonl"
        with subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL) as child:
            while not (log.exists() and '"train"' in log.read_text()):
                assert child.poll() is None, "pretrain failed"
                time.sleep(0.02)
            child.kill()

    prepare([text], data := folder / "bytes", tokenizer="bytes")
    yield "--help, s", [seconds_of(subprocess.check_output, [*COMMAND, "--help"]) for _ in range(5)]
    for cache in ("cold", "warm"):
        runs = ((folder / f"{cache}{turn}", folder / f"cache{turn}") for turn in range(3))
        yield f"nano's first step, {cache}, s", [seconds_of(first_step, *run) for run in runs]


def points(text: Path, folder: Path) -> Figures:
    """From a worker's getting a point to the end of its first step. Each seed is a point."""
    from nanochat_jax.runs.folder import Run
    from nanochat_jax.scaling.workers import Worker, hired

    prepare(["synthetic:200"], data := folder / "few", tokenizer="bytes")  # quick to validate on
    seeds = itertools.count()

    def first_step(worker: Worker) -> float:
        changes = {"seed": next(seeds), "train": {"steps": 2}, "monitor": {"samples": False}}
        config = settings.override(settings.preset("nano"), changes)
        out, started = folder / f"point{config.seed}", time.time()
        job = {"config": asdict(config), "data": [str(data)], "files": [None], "out": str(out)}
        worker.result_of(job, folder / "points.log")
        first = next(record for record in Run.open(out).metrics() if record["kind"] == "train")
        return first["unix_seconds"] - started

    seconds = []
    for _ in range(4):  # the first worker fills the compilation cache
        with hired(1, "cpu") as [worker]:
            seconds.append([first_step(worker) for _ in range(4)])
    yield "a worker's first point, with a warm cache, s", [row[0] for row in seconds[1:]]
    yield "its later points, s", [later for row in seconds[1:] for later in row[1:]]


def deep(text: Path, folder: Path) -> Figures:
    import jax
    import numpy as np

    from nanochat_jax.data.packing import Batch
    from nanochat_jax.model.objective import next_token_loss
    from nanochat_jax.training.plan import plan_devices
    from nanochat_jax.training.recipe import pretraining_schedule
    from nanochat_jax.training.step import compile_step

    config = settings.preset("speedrun")
    model = config.model.resolve(32_768)
    shape = 512, model.context
    plan = plan_devices(model, "muon", shape, config.system, config.device)
    jax.config.update("jax_enable_compilation_cache", False)
    batch = plan.placement.batch_layout(Batch(*np.zeros((2, *shape), np.int32)))
    hyperparameters = pretraining_schedule(model, config.train).at(0)
    seconds = seconds_of(compile_step, plan, next_token_loss, batch, hyperparameters, {})
    yield "compiling depth 24, s", [seconds]


def loop(text: Path, folder: Path, turn_steps: int = 40) -> Figures:
    """`nano`'s whole run, paused now and then for as many bare steps."""
    from nanochat_jax.runs.folder import Run
    from nanochat_jax.training.dry_run import DryRun
    from nanochat_jax.training.pretrain import pretrain

    prepare([text], data := folder / "bytes", tokenizer="bytes")
    config: PretrainConfig = settings.preset("nano")
    bare = DryRun(replace(config, model=config.model.resolve(256)))
    real_log, seconds = Run.log, {}

    def log_in_turns(run: Run, kind: str, step: int, **values: object) -> None:
        real_log(run, kind, step, **values)
        if kind == "train" and step % turn_steps == 0:
            if step > turn_steps:
                seconds["loop"] += time.perf_counter() - seconds["started"]
                seconds["bare"] += sum(bare.step() for _ in range(turn_steps))
            seconds["started"] = time.perf_counter()

    Run.log = log_in_turns
    cases = {
        "a checkpoint a minute": MonitorConfig(val_every=0, checkpoint_seconds=60),
        "the default validations and samples": MonitorConfig(),
    }
    for name, monitor in cases.items():
        seconds.update(loop=0, bare=0)
        pretrain(data, folder / name, replace(config, monitor=monitor))
        yield f"the loop's speed over the step's, with {name}", [seconds["bare"] / seconds["loop"]]


def loader(text: Path, folder: Path, context: int = 2048, rows: int = 256) -> Figures:
    def rate(seed: int, steps: int = 50) -> float:
        source = Rows(PreparedData.open(folder / "bpe").train, context, seed)
        seconds = sum(seconds_of(source.between, s * rows, (s + 1) * rows) for s in range(steps))
        return steps * rows * context / seconds / 1e6

    prepare([text], folder / "bpe", vocab_size=4096)
    yield "the loader, with packing, M tokens/s", [rate(seed) for seed in range(5)]


def encoding(text: Path, folder: Path) -> Figures:
    prepare([text], folder / "bpe", vocab_size=4096)
    texts = [json.loads(line)["text"] for line in text.open(encoding="utf-8")]
    bpe, cores = PreparedData.open(folder / "bpe").tokenizer._bpe, core_count()

    def by_shares() -> None:
        shares = (texts[core::cores] for core in range(cores))
        with ThreadPoolExecutor(cores) as pool:
            list(pool.map(lambda share: [bpe.encode_ordinary(one) for one in share], shares))

    ways = [
        lambda: bpe.encode_ordinary_batch(texts, num_threads=cores),
        lambda: [bpe.encode_ordinary(one) for one in texts],
        by_shares,
    ]
    ratios = []
    for turn in range(5):
        time.sleep(REST_SECONDS)
        ours = seconds_of(prepare, [text], folder / f"again{turn}", tokenizer=folder / "bpe")
        ratios.append(min(map(seconds_of, ways)) / ours)
    yield "prepare's speed over tiktoken's best, on texts in memory", ratios


PARTS = {part.__name__: part for part in (start, points, loader, encoding, loop, deep)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help='JSON Lines with a "text" in each')
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    flags, table = parser.parse_args(), [["figure", "median", "range"]]
    with tempfile.TemporaryDirectory() as scratch:
        for part in flags.parts:
            say(f"Measuring: {part}")
            mute()
            for name, found in PARTS[part](flags.text, Path(scratch)):
                table.append([name, f"{median(found):.2f}", f"{min(found):.2f}–{max(found):.2f}"])
            mute(False)
    print(aligned(table))
