"""The run that SFT or RL starts from."""

import functools
import hashlib
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import jax

from nanochat_jax.config import LoraConfig
from nanochat_jax.inference.trained import restore_frozen, restore_weights
from nanochat_jax.model.architectures import load_run_architecture
from nanochat_jax.model.lora import init_adapter
from nanochat_jax.model.params import Params
from nanochat_jax.runs import checkpoints
from nanochat_jax.runs.folder import DESCRIPTION, FROZEN, Run
from nanochat_jax.runtime import hosts
from nanochat_jax.runtime.console import say
from nanochat_jax.runtime.sharding import Placement
from nanochat_jax.training.parallel import Rig
from nanochat_jax.training.recipe import Recipe
from nanochat_jax.training.setup import TrainState
from nanochat_jax.training.trainer import restore_state


@dataclass(frozen=True)
class Origin:
    run: Run
    step: int

    @classmethod
    def open(cls, folder: Path, architecture: Path | None) -> Self:
        run = Run.open(folder)
        load_run_architecture(run, architecture)
        return cls(run, checkpoints.latest_step(run))

    @property
    def pretraining(self) -> Recipe:
        """Handed down from stage to stage, since each derives its batch and its rates from it."""
        description = self.run.description
        return Recipe(**description.get("pretraining", description["recipe"]))

    @property
    def warnings(self) -> list[str]:
        unfinished = f"The first run is unfinished: using step {self.step:,} of {self.run.steps:,}."
        return [unfinished] * (self.step < self.run.steps)

    def identity(self, lora: LoraConfig) -> dict[str, Any]:
        digest = hashlib.sha256((self.run.folder / DESCRIPTION).read_bytes()).hexdigest()[:16]
        adapter = {"rank": lora.rank, "alpha": lora.scale * lora.rank} if lora.rank else None
        return {"init": {"fingerprint": digest, "step": self.step}, "lora": adapter}

    def recorded(self) -> dict[str, Any]:
        return {"pretraining": asdict(self.pretraining)}

    def weights(self, placement: Placement) -> Params:
        return restore_weights(self.run, self.step, placement)

    def frozen_for(self, run: Run, placement: Placement) -> Params:
        """A LoRA run gets the weights that it adapts, so that it stands alone."""
        path = checkpoints.place(run, FROZEN)
        if run.lora.rank and not hosts.on_first(lambda: checkpoints.is_whole(path)):
            if self.run.lora.rank or self.run.bucket or run.bucket:
                checkpoints.write(path, self.weights(placement))
            else:
                checkpoints.link(checkpoints.item(self.run, self.step, "params"), path)
        return restore_frozen(run, placement)

    def first_state(self, run: Run, rig: Rig) -> TrainState:
        """SFT carries the optimizer's moments over where they were saved, as upstream does."""
        if run.lora.rank:
            make = functools.partial(init_adapter, run.model, run.lora.rank)
            return rig.fresh_state(make, jax.random.key(run.description["seed"]))
        moments = checkpoints.item(self.run, self.step, "optimizer")
        is_plain = all(not r.lora.rank and r.description["stage"] != "rl" for r in (run, self.run))
        if is_plain and moments.exists():
            if not (file := checkpoints.damage(moments)):
                return restore_state(self.run, self.step, rig.state)
            say(f"Warning: {file} is damaged, so the optimizer starts afresh.")
        return rig.fresh_state(lambda weights: weights, self.weights(rig.placement))
