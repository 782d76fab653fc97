"""How long points will take, from timing the real step of a small one and a large one."""

import statistics
import time
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from nanochat_jax.config import PretrainConfig
from nanochat_jax.data.packing import Batch
from nanochat_jax.devices import compute_dtype, select_device
from nanochat_jax.model.counts import flops_per_token
from nanochat_jax.model.params import init_params
from nanochat_jax.sweeps import Point
from nanochat_jax.training.optimizer import build_optimizer
from nanochat_jax.training.recipe import pretraining_recipe
from nanochat_jax.training.step import (
    TrainState,
    into_micro_batches,
    make_step,
    micro_batch_rows,
    next_token_loss,
)

TIMED_SECONDS = 1.0
# Starting Python and JAX, compiling and saving, as measured for small models on one core.
SETUP_SECONDS = 20.0
FORWARD_SHARE = 0.3  # of a training step's time, for each token


@dataclass(frozen=True)
class Clock:
    timed: list[dict[str, Any]]  # what `time_steps` returned

    def seconds(self, point: Point, val_tokens: int) -> float:
        """Between the timed sizes the speed is interpolated, and beyond them it stays the same."""
        timed = sorted((t["flops_per_token"], t["flops_per_second"]) for t in self.timed)
        cost = point.flops / point.tokens
        speed = np.exp(np.interp(np.log(cost), *np.log(timed).T))
        return float(SETUP_SECONDS + (point.tokens + FORWARD_SHARE * val_tokens) * cost / speed)


def time_steps(config: PretrainConfig) -> dict[str, Any]:
    """The program that this compiles is cached, so the point itself won't compile it again."""
    device, model = select_device(config.device), config.model
    dtype, recipe = (
        compute_dtype(device, config.system.dtype),
        pretraining_recipe(model, config.train),
    )
    optimizer, rows = build_optimizer(recipe.optimizer, dtype), recipe.batch_tokens // model.context
    ids = np.random.default_rng(0).integers(
        model.vocab_size, size=(rows, model.context), dtype="i4"
    )
    at_once = micro_batch_rows(model, rows, config.system.micro_batch_rows, device)
    batch = into_micro_batches(Batch(ids, ids), at_once)
    with jax.default_device(device):
        params = init_params(model, 0)
        state = jax.device_put(TrainState(params, jax.jit(optimizer.init)(params)), device)
    step = make_step(next_token_loss(model, dtype), optimizer)
    compiled = step.lower(state, batch, recipe.at(0), {}).compile()
    times: list[float] = []
    while len(times) < 3 or sum(times) < TIMED_SECONDS:
        started = time.perf_counter()
        state, _ = jax.block_until_ready(compiled(state, batch, recipe.at(0), {}))
        times.append(time.perf_counter() - started)
    cost = flops_per_token(model)
    speed = recipe.batch_tokens * cost / statistics.median(times)
    return {"flops_per_token": cost, "flops_per_second": speed, "device": device.device_kind}
