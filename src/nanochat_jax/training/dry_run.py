"""The real pretraining step on random tokens, for timing it."""

import functools
import time
from typing import Any

import jax
import numpy as np

from nanochat_jax.config import PretrainConfig
from nanochat_jax.data.packing import Batch
from nanochat_jax.model.params import init_params
from nanochat_jax.training.parallel import Rig
from nanochat_jax.training.recipe import pretraining_recipe
from nanochat_jax.training.setup import Setup
from nanochat_jax.training.step import compile_fitting, make_step, next_token_loss, put_rows


class DryRun:
    def __init__(self, config: PretrainConfig) -> None:
        """`config.model` is resolved."""
        model = config.model
        self.recipe = pretraining_recipe(model, config.train)
        rows = self.recipe.batch_tokens // model.context
        self.rig = rig = Rig.assemble(model, config, self.recipe.optimizer, (rows, model.context))
        shape = 2, len(rig.placement.own_rows(rows)), model.context
        ids = np.random.default_rng(0).integers(model.vocab_size, size=shape, dtype=np.int32)
        self.random_rows, self._schedule = Batch(*ids), self.recipe.at(0)
        self._placed = put_rows(self.random_rows, rows, rig.placement)
        self.state = rig.fresh_state(functools.partial(init_params, model), np.uint32(config.seed))

        def lower(setup: Setup) -> jax.stages.Lowered:
            step = make_step(model, next_token_loss, rig.optimizer, setup)
            return step.lower(self.state, self._placed, self._schedule, {})

        started = time.perf_counter()
        self.setup, self.compiled = compile_fitting(lower, rig.setups, rig.memory)
        self.compile_seconds = time.perf_counter() - started

    def step(self, batch: Batch | None = None, schedule: dict[str, Any] | None = None) -> float:
        """Takes one, and returns its seconds."""
        started = time.perf_counter()
        rig = self.rig
        self.step_on(
            put_rows(batch, rig.work.rows, rig.placement) if batch else self._placed, schedule
        )
        return time.perf_counter() - started

    def step_on(self, placed: Batch, schedule: dict[str, Any] | None = None) -> None:
        outcome = self.compiled(self.state, placed, schedule or self._schedule, {})
        self.state, self.metrics = jax.block_until_ready(outcome)
