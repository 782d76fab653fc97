"""The real pretraining step on random tokens, with no run folder, for timing and profiling it."""

import functools
import time
from typing import Any

import jax
import numpy as np

from nanochat_jax.config import PretrainConfig
from nanochat_jax.data.packing import Batch
from nanochat_jax.model.objective import next_token_loss
from nanochat_jax.model.params import init_params
from nanochat_jax.runtime.devices import select_devices
from nanochat_jax.training.memory import require_room_for_layers
from nanochat_jax.training.parallel import shard_batch
from nanochat_jax.training.plan import plan_devices
from nanochat_jax.training.recipe import pretraining_schedule
from nanochat_jax.training.step import compile_step
from nanochat_jax.training.teachers import teacher_weights


class DryRun:
    def __init__(self, config: PretrainConfig, is_profiled: bool = False) -> None:
        """Makes new weights and compiles the step. `config.model` must have all its sizes."""
        model = config.model
        require_room_for_layers(model, select_devices(config.device))
        self.schedule = pretraining_schedule(model, config.train)
        self._first_hyperparameters = self.schedule.at(0)
        batch_shape = self.schedule.batch_tokens // model.context, model.context
        plan = plan_devices(
            model, self.schedule.optimizer, batch_shape, config.system, config.device
        )
        shape = 2, len(plan.placement.own_rows(plan.rows)), model.context
        ids = np.random.default_rng(0).integers(model.vocab_size, size=shape, dtype=np.int32)
        self.random_rows = Batch(*ids)
        self._random_batch = shard_batch(plan, self.random_rows)
        self._frozen = teacher_weights(model, plan.placement)
        self.state = plan.new_state(functools.partial(init_params, model), np.uint32(config.seed))

        started = time.perf_counter()
        self.plan, self.compiled = compile_step(
            plan,
            next_token_loss,
            self._random_batch,
            self._first_hyperparameters,
            self._frozen,
            is_profiled,
        )
        self.compile_seconds = time.perf_counter() - started

    def step(
        self, rows: Batch | None = None, hyperparameters: dict[str, Any] | None = None
    ) -> float:
        """Takes one step, by default on the random rows, and returns its seconds."""
        started = time.perf_counter()
        batch = shard_batch(self.plan, rows) if rows else self._random_batch
        self.step_on(batch, hyperparameters)
        return time.perf_counter() - started

    def step_on(self, batch: Batch, hyperparameters: dict[str, Any] | None = None) -> None:
        """Takes one step on a batch that is already on the devices, and waits for it."""
        hyperparameters = hyperparameters or self._first_hyperparameters
        outputs = self.compiled(self.state, batch, hyperparameters, self._frozen)
        self.state, self.metrics = jax.block_until_ready(outputs)
