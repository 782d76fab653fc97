"""Runs that were never trained, with just the files that `runs` and `report` read."""

import json
import shutil
from dataclasses import asdict

from helpers import TINY, write_jsonl
from reference import FIXTURES

from nanochat_jax.runs.folder import Run

BATCH = 100


def plant_sweep(folder):
    """A sweep of three points, of which the last is unfinished."""
    shutil.copytree(FIXTURES / "format-1/sweep", folder)
    (folder / "runs/002/result.json").unlink()
    return folder


def plant(folder, done=10, steps=10, parent=None, stage="pretrain", cost=7, extra=lambda step: {}):
    """A run whose loss is 10 / step, with a validation every 4 steps. `cost` is a token's FLOPs."""
    folder.mkdir(parents=True)
    description = {
        "format_version": 1,
        "stage": stage,
        "model": asdict(TINY),
        "recipe": {"steps": steps, "batch_tokens": BATCH},
        "seed": 0,
        "data_fingerprint": "planted",
        "synthetic": False,
        "flops_per_token": cost,
        "parent": parent,
    }
    (folder / "run.json").write_text(json.dumps(description))
    before = parent if parent and stage == "pretrain" else {"tokens": 0, "flops": 0}
    records = []
    for step in range(1, done + 1):
        figures = {"tokens": before["tokens"] + step * BATCH, "loss": 10 / step, "seconds": 2.0}
        records.append({"kind": "train", "step": step, **figures, **extra(step)})
        if step % 4 == 0:
            records.append({"kind": "val", "step": step, "val_loss": 9 / step, "val_bpb": 8 / step})
    write_jsonl(folder / "metrics.jsonl", records)
    if done == steps:
        result = {"steps": steps, "val_loss": 0.75, "val_bpb": 0.5, "parent": parent}
        result["tokens"] = before["tokens"] + steps * BATCH
        result["flops"] = before["flops"] + steps * BATCH * cost
        Run.open(folder).finish(result | {"warnings": []})
    return folder
