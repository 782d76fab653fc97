"""The run that SFT or RL starts from."""

import hashlib
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import jax
import optax

from nanochat_jax import checkpoints
from nanochat_jax.config import LoraConfig
from nanochat_jax.model.architectures import admit_for
from nanochat_jax.model.lora import init_adapter
from nanochat_jax.model.params import Params
from nanochat_jax.model.stored import restore_frozen, restore_weights
from nanochat_jax.runs import DESCRIPTION, FROZEN, Run
from nanochat_jax.training.loop import restore_state
from nanochat_jax.training.recipe import Recipe
from nanochat_jax.training.step import TrainState


@dataclass(frozen=True)
class Origin:
    run: Run
    step: int

    @classmethod
    def open(cls, folder: Path, architecture: Path | None) -> Self:
        run = Run.open(folder)
        admit_for(run, architecture)
        return cls(run, checkpoints.latest_step(folder))

    @property
    def pretraining(self) -> Recipe:
        """Handed down from stage to stage, since each derives its batch and its rates from it."""
        description = self.run.description
        return Recipe(**description.get("pretraining", description["recipe"]))

    @property
    def warnings(self) -> list[str]:
        steps = self.run.description["recipe"]["steps"]
        unfinished = f"The first run is unfinished: using step {self.step:,} of {steps:,}."
        return [unfinished] * (self.step < steps)

    def identity(self, lora: LoraConfig) -> dict[str, Any]:
        digest = hashlib.sha256((self.run.folder / DESCRIPTION).read_bytes()).hexdigest()[:16]
        adapter = {"rank": lora.rank, "alpha": lora.scale * lora.rank} if lora.rank else None
        return {"init": {"fingerprint": digest, "step": self.step}, "lora": adapter}

    def recorded(self) -> dict[str, Any]:
        return {"pretraining": asdict(self.pretraining)}

    def weights(self, device: jax.Device) -> Params:
        return restore_weights(self.run, self.step, device)

    def frozen_for(self, run: Run, device: jax.Device) -> Params:
        """A LoRA run gets the weights that it adapts, so that it stands alone."""
        if run.lora.rank and not (run.folder / FROZEN).exists():
            if self.run.lora.rank:
                checkpoints.write(run.folder / FROZEN, self.weights(device))
            else:
                stored = checkpoints.item(self.run.folder, self.step, "params")
                checkpoints.link(stored, run.folder / FROZEN)
        return restore_frozen(run, device)

    def first_state(
        self, run: Run, optimizer: optax.GradientTransformationExtraArgs, device: jax.Device
    ) -> TrainState:
        """SFT carries the optimizer's moments over where they were saved, as upstream does."""
        has_moments = checkpoints.item(self.run.folder, self.step, "optimizer").exists()
        is_plain = all(not r.lora.rank and r.description["stage"] != "rl" for r in (run, self.run))
        if has_moments and is_plain:
            return restore_state(self.run, self.step, optimizer, device)
        with jax.default_device(device):
            if run.lora.rank:
                key = jax.random.key(run.description["seed"])
                params = init_adapter(run.model, run.lora.rank, key)
            else:
                params = self.weights(device)
            return TrainState(params, jax.jit(optimizer.init)(params))
