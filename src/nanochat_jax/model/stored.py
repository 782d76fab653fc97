"""A run's weights from its folder. A LoRA run's checkpoints hold only the adapter."""

import jax
import numpy as np

from nanochat_jax import checkpoints
from nanochat_jax.model import lora
from nanochat_jax.model.linear import SCALE
from nanochat_jax.model.params import Params, param_shapes
from nanochat_jax.runs import FROZEN, Run


def trained_shapes(run: Run) -> dict[str, jax.ShapeDtypeStruct]:
    return (
        lora.adapter_shapes(run.model, run.lora.rank) if run.lora.rank else param_shapes(run.model)
    )


def restore_frozen(run: Run, device: jax.Device) -> Params:
    """What the trained weights need to make a model: nothing, or all but the adapter."""
    if not run.lora.rank:
        return {}
    step = run.description["init"]["step"]
    cure = f"Copy checkpoints/{step}/params of the run that this one started from to there."
    weights = checkpoints.read(run.folder / FROZEN, param_shapes(run.model), device, cure)
    return weights | {SCALE: jax.device_put(np.float32(run.lora.scale), device)}


def restore_weights(run: Run, step: int, device: jax.Device) -> Params:
    trained = checkpoints.restore(run.folder, step, "params", trained_shapes(run), device)
    return lora.merged(restore_frozen(run, device) | trained)
