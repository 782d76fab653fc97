"""A run's weights from its folder. A LoRA run's checkpoints hold only the adapter."""

import jax
import numpy as np

from nanochat_jax.config import ModelConfig, require
from nanochat_jax.model import lora
from nanochat_jax.model.layers import SCALE
from nanochat_jax.model.params import Params, param_shapes
from nanochat_jax.runs import checkpoints
from nanochat_jax.runs.folder import FROZEN, Run
from nanochat_jax.runtime.sharding import Placement, shardings


def trained_shapes(model: ModelConfig, rank: int) -> dict[str, jax.ShapeDtypeStruct]:
    return lora.adapter_shapes(model, rank) if rank else param_shapes(model)


def restore_frozen(run: Run, placement: Placement) -> Params:
    """What the trained weights need to make a model: nothing, or all but the adapter."""
    if not run.lora.rank:
        return {}
    step = run.description["init"]["step"]
    cure = f"Copy checkpoints/{step}/params of the run that this one started from to there."
    like, path = placement.weights(param_shapes(run.model)), checkpoints.place(run, FROZEN)
    require(not (file := path.exists() and checkpoints.damage(path)), f"{file} is damaged. {cure}")
    weights = checkpoints.read(path, like, cure)
    scale = np.float32(run.lora.scale)
    return weights | {SCALE: jax.device_put(scale, placement.weights(scale).sharding)}


def restore_weights(run: Run, step: int, placement: Placement) -> Params:
    like = placement.weights(trained_shapes(run.model, run.lora.rank))
    trained = checkpoints.restore(run, step, "params", like)
    weights = lora.merged(restore_frozen(run, placement) | trained)
    return jax.device_put(weights, shardings(placement.weights(weights)))
