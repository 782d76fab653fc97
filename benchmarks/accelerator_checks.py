"""Does the arithmetic come out right on this device? Each check gives an error and its limit.

These are the checks of `nanochat doctor`, after two that need the tests' numbers from upstream.
"""

import sys
from pathlib import Path

import jax
import numpy as np

from nanochat_jax.config import ModelConfig
from nanochat_jax.data.packing import Batch
from nanochat_jax.debug import self_test
from nanochat_jax.debug.self_test import Check, Outcome
from nanochat_jax.model.kernels import Compute
from nanochat_jax.model.objective import next_token_loss
from nanochat_jax.model.params import Params, bind
from nanochat_jax.runtime.sharding import Placement, shardings
from nanochat_jax.training.optim import build_optimizer
from nanochat_jax.training.parallel import shard_batch
from nanochat_jax.training.plan import DevicePlan, TrainState, state_shapes
from nanochat_jax.training.step import make_step

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import reference


@jax.jit(static_argnums=(0, 1))
def _logits(config: ModelConfig, compute: Compute, params: Params, ids: np.ndarray) -> jax.Array:
    model = bind(config, params, compute)
    return model.logits(model(ids)[0])


def upstreams_logits(devices: list[jax.Device]) -> Outcome:
    with jax.default_matmul_precision("highest"):
        compute, ids = Compute(platform=devices[0].platform), reference.FORWARD["inputs"]
        logits = _logits(reference.CONFIG, compute, reference.weights(), ids)
    return Outcome(float(np.abs(logits - reference.FORWARD["logits"]).max()), 1e-4)


def upstreams_twenty_losses(devices: list[jax.Device]) -> Outcome:
    """On all the devices, with the optimizer's state split between them."""
    placement, optimizer = Placement.over(devices, "zero2"), build_optimizer("muon", "float32")
    params = reference.weights()
    plan = DevicePlan(
        model=reference.CONFIG,
        optimizer=optimizer,
        state_shapes=state_shapes(params, optimizer),
        rows=len(reference.TRAINING["batches"][0]),
        row_length=reference.CONFIG.context,
        placement=placement,
        compute=Compute(platform=devices[0].platform),
        micro_batch_rows=1,
    )
    step = make_step(plan, next_token_loss)
    state = jax.device_put(TrainState(params, optimizer.init(params)), shardings(plan.state_layout))
    errors = []
    for rows, expected in zip(reference.TRAINING["batches"], reference.CASE["steps"], strict=True):
        batch = shard_batch(plan, Batch(rows[:, :-1], rows[:, 1:]))
        with jax.default_matmul_precision("highest"):
            state, metrics = step(state, batch, reference.schedule(expected), {})
        errors.append(abs(float(metrics["loss"]) - expected["loss"]))
    return Outcome(float(np.max(errors)), 1e-4)


CHECKS: list[Check] = [upstreams_logits, upstreams_twenty_losses, *self_test.CHECKS]
