"""A model with its weights and its tokenizer: all that generation and scoring need."""

from dataclasses import dataclass
from pathlib import Path

import jax
from jax.typing import DTypeLike

from nanochat_jax import checkpoints
from nanochat_jax.config import Device, Dtype, ModelConfig
from nanochat_jax.console import say
from nanochat_jax.data.tokenizer import Tokenizer
from nanochat_jax.devices import compute_dtype, select_device
from nanochat_jax.model.architectures import admit_for
from nanochat_jax.model.params import Params
from nanochat_jax.model.stored import restore_weights
from nanochat_jax.runs import Run

SYNTHETIC_NOTICE = "This model learned from synthetic stories made by a template generator."


@dataclass(frozen=True)
class TrainedModel:
    config: ModelConfig
    params: Params
    tokenizer: Tokenizer
    dtype: DTypeLike = "float32"

    @property
    def device(self) -> jax.Device:
        return next(iter(jax.tree.leaves(self.params)[0].devices()))


def load(
    folder: Path,
    device: Device = "auto",
    dtype: Dtype = "auto",
    architecture: Path | None = None,
    step: int | None = None,
) -> TrainedModel:
    """The model at a run's newest checkpoint. A run with its own architecture needs that named."""
    run = Run.open(folder)
    admit_for(run, architecture)
    step, chosen = step or checkpoints.latest_step(folder), select_device(device)
    if step < (steps := run.description["recipe"]["steps"]):
        say(f"{folder} is unfinished: using step {step:,} of {steps:,}.")
    if run.is_synthetic:
        say(SYNTHETIC_NOTICE)
    params = restore_weights(run, step, chosen)
    return TrainedModel(run.model, params, Tokenizer.load(folder), compute_dtype(chosen, dtype))
