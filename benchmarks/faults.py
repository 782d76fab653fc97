"""Kills real commands at random moments, repeats them, and compares with an unbroken run. Linux.

python benchmarks/faults.py [--kills 50] [--seed 0]

Every second kill waits for a save to begin. It ends with status 1 if any result differs.
"""

import argparse
import contextlib
import csv
import hashlib
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

import nanochat_jax
from nanochat_jax.data.synthetic import synthetic_stories
from nanochat_jax.runtime.console import aligned, say

MODEL = "--model.heads 2 --model.context 64 --train.batch-tokens 512"
OFTEN = "--monitor.checkpoint-seconds 0.2 --monitor.val-every"
# In order: each starts from the unbroken result of the one before, which has the stage's name.
COMMANDS = {
    "prepare": "prepare text.jsonl --val val.jsonl --vocab-size 400",
    "pretrain": f"pretrain --data prepare --model.depth 2 --model.width 32 {MODEL} "
    f"--train.steps 100 {OFTEN} 40 --monitor.probes",
    "sft": f"sft --init pretrain --data arithmetic:2000 --train.steps 150 {OFTEN} 50",
    "rl": "rl --init sft --task arithmetic:200 --reward reward.py --train.steps 20 "
    f"--train.prompts 2 --train.samples 4 --train.max-tokens 32 {OFTEN} 10 "
    "--monitor.val-problems 4 --monitor.val-samples 2 --engine.rows 8",
    "sweep": f"sweep --kind grid --sizes 2x32 --tokens 4e4 --seeds 2 --data prepare {MODEL} "
    "--monitor.checkpoint-seconds 0.2 --workers 2",
}
REWARD = "def reward(reply, record):\n    return sum(reply.encode()) % 7 / 7\n"


def write_inputs(stories: int) -> None:
    for name, count, seed in (("text.jsonl", stories, 0), ("val.jsonl", 20, 1)):
        lines = (json.dumps({"text": text}) + "\n" for text in synthetic_stories(count, seed))
        Path(name).write_text("".join(lines))
    Path("reward.py").write_text(REWARD)


def start(stage: str, out: Path) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-m", "nanochat_jax", *COMMANDS[stage].split(), "--out", str(out)]
    with Path("log").open("ab") as log:
        return subprocess.Popen(command, stdout=log, stderr=log)


def finish(process: subprocess.Popen[bytes]) -> None:
    if process.wait():
        sys.exit(f"{process.args!r} failed:\n{Path('log').read_text()[-3000:]}")


def unfinished_saves(out: Path) -> set[Path]:
    """A sweep's table is left out, or it would draw every kill."""
    places = ("*.writing", "checkpoints/*.writing", "runs/*/checkpoints/*.writing")
    found = {path for place in places for path in out.glob(place)}
    return {path for path in found if path.stem.isdecimal() or path.stem == "preparing.json"}


def kill(process: subprocess.Popen[bytes], with_children: bool) -> bool:
    """False if it had ended already. A sweep's points may outlive it, or die with the machine."""
    children = []
    with contextlib.suppress(OSError):
        children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
    for child in children * with_children:
        with contextlib.suppress(ProcessLookupError):
            os.kill(int(child), signal.SIGKILL)
    process.kill()
    return process.wait() == -signal.SIGKILL


def wait_for_a_moment(
    process: subprocess.Popen[bytes], out: Path, seconds: float, in_a_save: bool, rng: random.Random
) -> None:
    if not in_a_save:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(rng.uniform(0, seconds))
        return
    before, saves = unfinished_saves(out), rng.randint(1, 3)
    while saves and process.poll() is None:
        saves -= bool((now := unfinished_saves(out)) - before)
        before = now
        time.sleep(0.0005)
    if not (out / "preparing.json").exists():  # whose saves are over at once
        time.sleep(rng.uniform(0, 0.04))


def untimed(record: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in record.items() if "seconds" not in key}


def outcome(out: Path) -> dict[str, Any]:
    """All that mustn't depend on the kills."""
    if (out / "data.json").exists():
        files = [path for path in out.iterdir() if path.name != ".lock"]
        return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in files}
    if (out / "sweep.json").exists():
        rows = csv.DictReader((out / "results.csv").read_text().splitlines())
        runs = {run.name: outcome(run) for run in (out / "runs").iterdir()}
        return {"table": list(map(untimed, rows))} | runs
    records = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    weights = nanochat_jax.load(out).weights
    return {
        "metrics": [untimed(record) for record in records if record["kind"] != "compile"],
        "repeats": max(Counter((record["kind"], record["step"]) for record in records).values()),
        "result": untimed(json.loads((out / "result.json").read_text())),
        "weights": {name: np.asarray(array).tobytes() for name, array in weights.items()},
    }


def trial(stage: str, kills: int, rng: random.Random) -> Counter[str]:
    started = time.monotonic()
    finish(start(stage, Path(stage)))
    seconds, expected, tally = time.monotonic() - started, outcome(Path(stage)), Counter[str]()
    if stage == "rl" and not any(record.get("mixed_groups") for record in expected["metrics"]):
        sys.exit("RL had nothing to learn from, so its weights would prove nothing.")
    while tally["kills"] < kills:
        out = Path(f"{stage}-{tally['runs']}")
        while True:
            process, before = start(stage, out), unfinished_saves(out)
            if tally["kills"] < kills:
                in_a_save = tally["mid-save"] <= tally["kills"] / 2 and rng.random() < 0.9
                wait_for_a_moment(process, out, seconds, in_a_save, rng)
                if kill(process, with_children=in_a_save or rng.random() < 0.5):
                    tally["kills"] += 1
                    tally["mid-save"] += bool(unfinished_saves(out) - before)
                    say(f"{stage}: kill {tally['kills']} of {kills}")
                    continue
            finish(process)
            break
        found = outcome(out)
        tally["runs"] += 1
        if wrong := [key for key in expected | found if expected.get(key) != found.get(key)]:
            say(f"{out} differs from the unbroken run in: {', '.join(wrong)}")
            tally["differing"] += 1
    return tally


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50, help="shared among the five stages")
    parser.add_argument("--seed", type=int, default=0)
    flags, columns = parser.parse_args(), ["kills", "mid-save", "runs", "differing"]
    each, rng = -(-flags.kills // len(COMMANDS)), random.Random(flags.seed)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        write_inputs(stories=70_000)  # enough for `prepare` to save three times
        tallies = {stage: trial(stage, each, rng) for stage in COMMANDS}
    rows = [[stage, *(str(tally[name]) for name in columns)] for stage, tally in tallies.items()]
    print(aligned([["stage", *columns], *rows]))
    sys.exit(any(tally["differing"] for tally in tallies.values()))
