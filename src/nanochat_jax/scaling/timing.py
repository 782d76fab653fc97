"""Estimates how long points will take, by timing the real step of a small and a large one."""

import statistics
from dataclasses import dataclass
from typing import Any

import numpy as np

from nanochat_jax.config import PretrainConfig
from nanochat_jax.model.flops import flops_per_token
from nanochat_jax.scaling.folder import Point
from nanochat_jax.training.dry_run import DryRun

FEWEST_TIMED_STEPS = 3
TIMED_SECONDS = 1.0
FEWEST_TURNS, SECONDS_IN_TURNS = 10, 5.0
# As measured for small models on one core: to compile a new program, and to start and save a point.
COMPILE_SECONDS, START_SECONDS = 18.0, 2.0
FORWARD_SHARE = 0.3  # of a training step's time, for each token


@dataclass(frozen=True)
class Clock:
    """Predicts a point's time from the speeds of the sizes that were timed."""

    timings: list[dict[str, Any]]  # what `time_steps` returned

    @property
    def device(self) -> str:
        return self.timings[0]["device"]

    def seconds(self, point: Point, val_tokens: int) -> float:
        """Returns how long a point should take to start, train and validate.

        Between the timed sizes the speed is interpolated in log-log. Beyond them it stays the same.
        """
        pairs = sorted((t["flops_per_token"], t["flops_per_second"]) for t in self.timings)
        log_costs, log_speeds = np.log(pairs).T
        cost = point.flops / point.tokens
        speed = np.exp(np.interp(np.log(cost), log_costs, log_speeds))
        flops = point.spent_flops + FORWARD_SHARE * val_tokens * cost
        return float(START_SECONDS + flops / speed)


def time_steps(config: PretrainConfig) -> dict[str, Any]:
    """Measures the speed of a few training steps.

    The program that this compiles is cached, so the point itself won't compile it again.
    """
    run = DryRun(config)
    times: list[float] = []
    while len(times) < FEWEST_TIMED_STEPS or sum(times) < TIMED_SECONDS:
        times.append(run.step())
    cost = flops_per_token(config.model)
    speed = run.schedule.batch_tokens * cost / statistics.median(times)
    device = run.plan.placement.device.device_kind
    return {"flops_per_token": cost, "flops_per_second": speed, "device": device}


def seconds_per_token(configs: list[PretrainConfig]) -> list[float]:
    """Times the steps of several models in turns, since a machine's speed drifts."""
    runs = [DryRun(config) for config in configs]
    turns: list[list[float]] = []
    while len(turns) < FEWEST_TURNS or np.sum(turns) < SECONDS_IN_TURNS:
        turns.append([run.step() for run in runs])
    seconds = np.array(turns[1:])  # the first turn warms up
    shares = np.median(seconds / seconds[:, :1], axis=0)
    return (
        np.median(seconds[:, 0]) * shares / [run.schedule.batch_tokens for run in runs]
    ).tolist()
