"""What SFT and RL take from the run that they start from, which is the one named by --init.

`merge` ends a LoRA fine-tuning: it adds the adapter into the weights.
"""

import functools
import hashlib
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import jax

from nanochat_jax.config import LoraConfig
from nanochat_jax.errors import require
from nanochat_jax.files.storage import TOKENIZER_NAME
from nanochat_jax.inference.trained import restore_frozen, restore_weights
from nanochat_jax.model.architectures import load_run_architecture
from nanochat_jax.model.lora import init_adapter
from nanochat_jax.model.params import Params
from nanochat_jax.runs import checkpoints
from nanochat_jax.runs.folder import ARCHITECTURE, DESCRIPTION, FROZEN, METRICS, Run, start_run
from nanochat_jax.runs.start import finished_result
from nanochat_jax.runtime import hosts
from nanochat_jax.runtime.console import say
from nanochat_jax.runtime.devices import select_devices
from nanochat_jax.runtime.sharding import Placement
from nanochat_jax.training.plan import DevicePlan, TrainState
from nanochat_jax.training.schedules import Schedule
from nanochat_jax.training.trainer import restore_state


@dataclass(frozen=True)
class InitCheckpoint:
    """The newest checkpoint of the run that fine-tuning starts from."""

    run: Run
    step: int

    @classmethod
    def open(cls, folder: Path, architecture: Path | None) -> Self:
        run = Run.open(folder)
        load_run_architecture(run, architecture)
        return cls(run, checkpoints.latest_step(run))

    @property
    def pretraining(self) -> Schedule:
        """Pretraining's schedule. Each later stage derives its own from it, and hands it on."""
        description = self.run.description
        return Schedule(**description.get("pretraining", description["recipe"]))

    @property
    def warnings(self) -> list[str]:
        if self.step >= self.run.steps:
            return []
        return [f"The first run is unfinished: using step {self.step:,} of {self.run.steps:,}."]

    def settings(self, lora: LoraConfig) -> dict[str, Any]:
        """Identifies this checkpoint and the adapter, so that a resumed run can't get others."""
        digest = hashlib.sha256((self.run.folder / DESCRIPTION).read_bytes()).hexdigest()[:16]
        adapter = {"rank": lora.rank, "alpha": lora.scale * lora.rank} if lora.rank else None
        return {"init": {"fingerprint": digest, "step": self.step}, "lora": adapter}

    def weights(self, placement: Placement) -> Params:
        return restore_weights(self.run, self.step, placement)

    def frozen_weights(self, new_run: Run, placement: Placement) -> Params:
        """The weights that a LoRA run adapts. It stores its own copy, so that it stands alone."""
        if not new_run.lora.rank:
            return {}
        path = checkpoints.location(new_run, FROZEN)
        if not hosts.on_first(lambda: checkpoints.is_whole(path)):
            if self.run.lora.rank or self.run.bucket or new_run.bucket:
                checkpoints.write(path, self.weights(placement))
            else:
                checkpoints.link(checkpoints.item_path(self.run, self.step, "params"), path)
        return restore_frozen(new_run, placement)

    def initial_state(self, new_run: Run, plan: DevicePlan) -> TrainState:
        """A new adapter for LoRA, and otherwise these weights.

        SFT also carries the optimizer's state over where it can, as upstream does.
        """
        if new_run.lora.rank:
            make_adapter = functools.partial(init_adapter, new_run.model, new_run.lora.rank)
            return plan.new_state(make_adapter, jax.random.key(new_run.description["seed"]))
        optimizer_state = checkpoints.item_path(self.run, self.step, "optimizer")
        involves_rl = "rl" in (self.run.description["stage"], new_run.description["stage"])
        if not involves_rl and not self.run.lora.rank and optimizer_state.exists():
            damaged = checkpoints.damaged_file(optimizer_state)
            if not damaged:
                return restore_state(self.run, self.step, plan.state_layout)
            say(f"Warning: {damaged} is damaged, so the optimizer starts afresh.")
        return plan.new_state(lambda weights: weights, self.weights(plan.placement))


def merge(folder: Path, out: Path, architecture: Path | None = None) -> None:
    """Writes the LoRA run in `folder` as an ordinary run, with the adapter added in."""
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
