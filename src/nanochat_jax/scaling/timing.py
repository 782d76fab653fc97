"""How long points will take, from timing the real step of a small one and a large one."""

import statistics
from dataclasses import dataclass
from typing import Any

import numpy as np

from nanochat_jax.config import PretrainConfig
from nanochat_jax.model.params import flops_per_token
from nanochat_jax.scaling.folder import Point
from nanochat_jax.training.dry_run import DryRun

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
    run = DryRun(config)
    times: list[float] = []
    while len(times) < 3 or sum(times) < TIMED_SECONDS:
        times.append(run.step())
    cost = flops_per_token(config.model)
    speed = run.schedule.batch_tokens * cost / statistics.median(times)
    device = run.plan.placement.device.device_kind
    return {"flops_per_token": cost, "flops_per_second": speed, "device": device}
