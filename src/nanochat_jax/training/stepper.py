"""A run's step, compiled to fit its devices, and again should a batch change its shape."""

import time
from typing import Any

import jax

from nanochat_jax.model.params import Params
from nanochat_jax.runs.folder import Run
from nanochat_jax.runtime import compilation
from nanochat_jax.runtime.console import say
from nanochat_jax.runtime.eager import is_eager
from nanochat_jax.training import memory
from nanochat_jax.training.parallel import Rig
from nanochat_jax.training.recipe import Recipe
from nanochat_jax.training.setup import Setup, TrainState
from nanochat_jax.training.step import Loss, compile_fitting, make_step, peak_bytes


class Stepper:
    def __init__(self, run: Run, rig: Rig, recipe: Recipe, loss: Loss, frozen: Params) -> None:
        self._run, self._rig, self._recipe = run, rig, recipe
        self._loss, self._frozen = loss, frozen
        self._signatures: list[compilation.Signature] = []  # the present one, once there is one
        self.setup = rig.setups[0]

    def __call__(self, state: TrainState, batch: Any, step: int) -> tuple[TrainState, Any]:
        self.prepare(batch, step)
        return self._function(state, batch, self._recipe.at(step), self._frozen)

    def prepare(self, batch: Any, step: int) -> None:
        rig, started, signature = self._rig, time.perf_counter(), compilation.signature(batch=batch)
        if self._signatures == [signature]:
            return
        compilation.report("the training step", self._signatures, signature)
        self._signatures = [signature]

        def function(setup: Setup) -> Any:
            return make_step(rig.work.model, self._loss, rig.optimizer, setup)

        def lower(setup: Setup) -> jax.stages.Lowered:
            return function(setup).lower(rig.state, batch, self._recipe.at(step), self._frozen)

        if is_eager():
            self._function = function(self.setup)
            say(f"Running the step one operation at a time: {rig.sentence(self.setup)}")
        else:
            self.setup, self._function = compile_fitting(lower, rig.setups, rig.memory)
            seconds = time.perf_counter() - started
            say(f"Compiled the training step in {seconds:.1f} s: {rig.sentence(self.setup)}")
            self._warn_of_memory()
        seconds = time.perf_counter() - started
        self._run.log("compile", step, seconds=seconds, system=rig.describe(self.setup))

    def _warn_of_memory(self) -> None:
        if self.setup.compute.platform != "cpu" or not (limit := memory.host_memory()):
            return
        needed = peak_bytes(self._function) * len(self.setup.placement.mesh.local_devices)
        if needed > limit:
            say(
                f"Warning: a step needs {needed / 1e9:,.1f} GB and the machine has "
                f"{limit / 1e9:,.1f}, so the system may kill it. {memory.cures(self.setup)}"
            )
