"""`merge`: adds a LoRA run's adapter into its weights, which gives an ordinary run."""

import shutil
from pathlib import Path

from nanochat_jax.errors import require
from nanochat_jax.files.storage import TOKENIZER_NAME
from nanochat_jax.inference.trained import restore_weights
from nanochat_jax.model.architectures import load_run_architecture
from nanochat_jax.runs import checkpoints
from nanochat_jax.runs.folder import ARCHITECTURE, METRICS, Run, start_run
from nanochat_jax.runs.start import finished_result
from nanochat_jax.runtime.devices import select_devices
from nanochat_jax.runtime.sharding import Placement


def merge(folder: Path, out: Path, architecture: Path | None = None) -> None:
    run = Run.open(folder)
    require(run.lora.rank > 0, f"{folder} has no adapter, so there is nothing to merge.")
    load_run_architecture(run, architecture)
    result = run.result() or {}
    require(bool(result), f"{folder} is unfinished. Run its training command again first.")
    step = checkpoints.latest_step(run)
    require(step == result["steps"], f"{folder} has lost its last checkpoint. Train it again.")
    weights = restore_weights(run, step, Placement.over(select_devices("cpu", 1)))
    without_adapter = {"lora": None, "bucket": None, "merged": run.description["lora"]}
    with start_run(out, run.description | without_adapter, {}) as merged:
        if finished_result(merged):
            return
        for name in (TOKENIZER_NAME, METRICS, ARCHITECTURE):
            if (folder / name).exists():
                shutil.copyfile(folder / name, out / name)
        checkpoints.save(merged, step, {"params": weights}, keep=1)
        merged.finish(result)
