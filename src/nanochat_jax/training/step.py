"""One training step, compiled as a single program. In outline:

    on every device, with its own rows of the batch:     # parallel.on_each_device
        for each micro-batch of those rows:              # _accumulate_gradients
            model = GPT with the current weights         # build_model, from parallel.py
            total = the sum of its cross-entropies       # next_token_loss, in model/objective.py
            grads += the gradient of total               # gradient accumulation
        sum grads over the devices                       # parallel.reduce_gradient
    grads /= the number of targets in the whole batch    # loss_and_grads
    weights += optimizer.update(grads)                   # make_step, with optim.py

JAX has no `loss.backward()`: `jax.grad` turns a function of the weights into one that returns their
gradient. That is why each line above is a function, which is handed to the line that encloses it.
"""

import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.lax import with_sharding_constraint
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float

from nanochat_jax.errors import is_out_of_memory
from nanochat_jax.model.objective import Loss, Sums
from nanochat_jax.model.params import Params
from nanochat_jax.model.training_pass import AUXILIARY, BUFFER
from nanochat_jax.runs.folder import Run
from nanochat_jax.runtime import compilation, hosts
from nanochat_jax.runtime.console import say
from nanochat_jax.runtime.devices import keep_step_buffers, release_freed_memory
from nanochat_jax.runtime.eager import is_eager
from nanochat_jax.runtime.sharding import AXIS, shardings, specs
from nanochat_jax.training import memory
from nanochat_jax.training.parallel import (
    BuildModel,
    gradient_handles,
    on_each_device,
    reduce_gradient,
)
from nanochat_jax.training.plan import DevicePlan, TrainState
from nanochat_jax.training.schedules import Schedule

COMPILER_OPTIONS: dict[str, dict[str, Any]] = {
    # By default XLA orders a CPU's operations so that many can run at once, which keeps more
    # buffers alive. A step has the cores busy anyway, and pays for every page that it touches.
    "cpu": {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"},
    "gpu": {
        **compilation.CUBLAS_MATMULS,  # and only cuBLASLt's FP8 calls can accumulate precisely
        # To merge the matmuls that share an input, XLA would copy their other operands together.
        "xla_gpu_dot_merger_threshold_mb": 0,
        # Moves computation between the start and the end of each collective.
        "xla_gpu_enable_latency_hiding_scheduler": True,
    },
}


def make_step(plan: DevicePlan, loss: Loss) -> Any:
    """Returns `step(state, batch, hyperparameters, frozen) -> (state, metrics)`.

    The hyperparameters come from `Schedule.at`, and `frozen` holds weights that don't train. The
    step reuses the old state's memory, so the old state can't be read afterwards.
    """
    placement = plan.placement

    @functools.partial(jax.jit, donate_argnums=0)
    def step(
        state: TrainState, batch: Any, hyperparameters: dict[str, Any], frozen: Params
    ) -> tuple[TrainState, dict[str, Array]]:
        metrics, grads = loss_and_grads(plan, loss, state.params, frozen, batch)
        with jax.named_scope("optimizer"):
            squares = jnp.stack([jnp.sum(grad * grad) for grad in jax.tree.leaves(grads)])
            metrics["grad_norm"] = jnp.sqrt(squares.sum())
            metrics["grad_norms"] = jnp.sqrt(squares)  # of each weight, sorted by name
            is_finite = jnp.isfinite(metrics["loss"] + metrics["grad_norm"])
            metrics["is_finite"] = is_finite
            if "clip" in hyperparameters:  # gradient clipping, by the global norm
                shrink = jnp.minimum(1, hyperparameters["clip"] / metrics["grad_norm"])
                grads = optax.tree.scale(shrink, grads)

            # Each device updates the shard of the weights whose gradient it has. A sharding
            # constraint tells the compiler where an array must lie, and changes no value.
            grad_shardings = shardings(placement.state_layout(state.params))
            old = TrainState(
                with_sharding_constraint(state.params, grad_shardings), state.optimizer
            )
            trained = {name: old.params[name] for name in grads}
            updates, optimizer_state = plan.optimizer.update(
                grads,
                old.optimizer,
                trained,
                **hyperparameters,
                loss=metrics["loss"],
                map_matrices=placement.map_matrices,  # gets Muon whole matrices from the shards
            )
            buffers = _with_buffers_changed(old.params, metrics)
            new = TrainState(buffers | optax.apply_updates(trained, updates), optimizer_state)
            # A NaN must not reach the weights, so such a step changes nothing. Nor does one that
            # was sent behind it, before the host could know (dispatch.py).
            is_taken = is_finite & hyperparameters.get("may_update", True)
            params, optimizer_state = optax.tree.where(is_taken, new, old)

            # Under ZeRO-2, the second constraint all-gathers the updated shards.
            params = with_sharding_constraint(params, grad_shardings)
            params = with_sharding_constraint(params, shardings(placement.weight_layout(params)))
            optimizer_state = with_sharding_constraint(
                optimizer_state, shardings(placement.state_layout(optimizer_state))
            )
        return TrainState(params, optimizer_state), metrics

    return step


def _with_buffers_changed(params: Params, metrics: dict[str, Array]) -> Params:
    """Takes out of the metrics the mean change that an experiment's layers made to each buffer."""
    changed = dict(params)
    for name, old in params.items():
        if (change := metrics.pop(BUFFER + name, None)) is not None:
            is_float = jnp.issubdtype(old.dtype, jnp.floating)
            changed[name] = old + (change if is_float else jnp.round(change)).astype(old.dtype)
    return changed


def loss_and_grads(
    plan: DevicePlan, loss: Loss, params: Params, frozen: Params, batch: Any
) -> tuple[dict[str, Array], Params]:
    """The mean loss of a whole batch, with the loss's other metrics, and its gradient."""
    placement = plan.placement

    def on_device(
        build_model: BuildModel, shards: Params, micro_batches: Any
    ) -> tuple[Sums, Params]:
        """`shards` is what this device holds of `params`, which is all of them without FSDP."""

        def micro_batch_loss(weights: Params, micro_batch: Any) -> tuple[Float[Array, ""], Sums]:
            model = build_model(weights)
            with jax.named_scope("loss"):
                total, sums = loss(model, micro_batch)
            logged = {name: x for name, x in sums.items() if not name.startswith(AUXILIARY)}
            return total, {"loss": total} | logged

        weights = gradient_handles(plan, plan.trained(shards))
        gradient = functools.partial(jax.grad(micro_batch_loss, has_aux=True), weights)
        grads, sums = _accumulate_gradients(gradient, micro_batches)
        if placement.count == 1:
            return sums, grads  # a CPU would copy them, even to reduce over one device
        grads = {
            name: reduce_gradient(grad, params[name].shape, placement)
            for name, grad in grads.items()
        }
        return jax.lax.psum(sums, AXIS), grads

    out_specs = P(), specs(placement.state_layout(plan.trained(params)))
    sums, grads = on_each_device(plan, on_device, out_specs, params, frozen, batch)
    # Dividing once, at the end, gives every target the same weight, whichever micro-batch it is in.
    targets = jnp.maximum(sums["targets"], 1).astype(jnp.float32)
    means, grads = jax.tree.map(lambda total: total / targets, (sums, grads))
    return means | {"targets": sums["targets"]}, grads


def _accumulate_gradients(
    gradient: Callable[[Any], tuple[Params, Sums]], micro_batches: Any
) -> tuple[Params, Sums]:
    """Gradient accumulation: adds up `gradient(micro_batch)` over all the micro-batches."""

    def micro_batch(index: int) -> Any:
        return jax.tree.map(lambda array: array[index], micro_batches)

    count = len(jax.tree.leaves(micro_batches)[0])
    if count == 1 or is_eager():
        total = gradient(micro_batch(0))
        for index in range(1, count):
            total = optax.tree.add(total, gradient(micro_batch(index)))
        return total

    traced_once = jax.jit(gradient)  # for its shapes and for the loop
    shapes = traced_once.eval_shape(micro_batch(0))
    zeros = jax.tree.map(lambda array: jnp.zeros(array.shape, array.dtype), shapes)
    total, _ = jax.lax.scan(
        lambda total, rows: (optax.tree.add(total, traced_once(rows)), None), zeros, micro_batches
    )
    return total


def compile_step(
    plan: DevicePlan,
    loss: Loss,
    batch: Any,
    hyperparameters: dict[str, Any],
    frozen: Params,
    is_profiled: bool = False,
) -> tuple[DevicePlan, jax.stages.Compiled]:
    """Compiles the step, and returns it with the plan that it follows. Shapes will do for `batch`.

    The compiler counts memory exactly. If the step doesn't fit after all, a smaller one is tried,
    and if the estimate proves far too high, a faster one.
    """
    options = COMPILER_OPTIONS.get(plan.compute.platform)
    if is_profiled and plan.compute.platform == "gpu":
        # A trace would name every kernel after the CUDA graph that holds it.
        options = COMPILER_OPTIONS["gpu"] | {"xla_gpu_enable_command_buffer": ""}

    def compile_for(plan: DevicePlan) -> jax.stages.Compiled:
        lowered = make_step(plan, loss).lower(plan.state_layout, batch, hyperparameters, frozen)
        release_freed_memory()
        compiled = lowered.compile(options)
        release_freed_memory()
        keep_step_buffers()
        return compiled

    while plan.fallbacks or plan.ruled_out:
        try:
            compiled = compile_for(plan)
            needed = memory.peak_bytes(compiled) if plan.memory_limit else 0
        except Exception as error:  # a TPU's compiler refuses what doesn't fit
            if not (is_out_of_memory(error) and plan.fallbacks):
                raise
            needed = None
        counts = hosts.gather(needed)
        if None not in counts and memory.fits(max(counts), plan.memory_limit):
            other, news = plan.faster(max(counts)), "leave room. Compiling a faster step"
        else:
            other, news = plan.smaller(), "don't fit. Compiling a smaller step"
        if not other:
            return plan, compiled
        say(f"{plan.micro_batch_rows} rows at a time {news}.")
        plan = other
    return plan, compile_for(plan)


class CompiledStep:
    """The step as the trainer calls it. It compiles again should a batch change its shape."""

    def __init__(
        self, run: Run, plan: DevicePlan, schedule: Schedule, loss: Loss, frozen: Params
    ) -> None:
        self.plan = plan  # compiling may replace it with a smaller one
        self._run = run
        self._schedule = schedule
        self._loss = loss
        self._frozen = frozen
        self._batch_signature: compilation.Signature | None = None

    def __call__(
        self, state: TrainState, batch: Any, steps_done: int, may_update: Array | bool = True
    ) -> tuple[TrainState, dict[str, Array]]:
        if compilation.signature(batch=batch) != self._batch_signature:
            self.compile(batch, steps_done)
        hyperparameters = self._schedule.at(steps_done) | {"may_update": may_update}
        return self._step(state, batch, hyperparameters, self._frozen)

    def compile(self, batch: Any, steps_done: int) -> None:
        started = time.perf_counter()
        signature = compilation.signature(batch=batch)
        if self._batch_signature:
            compilation.report("the training step", [self._batch_signature], signature)
        self._batch_signature = signature

        if is_eager():
            self._step = make_step(self.plan, self._loss)
            say(f"Running the step one operation at a time: {self.plan.sentence()}")
        else:
            hyperparameters = self._schedule.at(steps_done)
            inputs = compilation.signature(batch=batch, frozen=self._frozen)
            self.plan, self._step = compilation.kept(
                (self.plan.key, self._loss, str(inputs), jax.tree.structure(hyperparameters)),
                lambda: compile_step(self.plan, self._loss, batch, hyperparameters, self._frozen),
            )
            seconds = time.perf_counter() - started
            say(f"Compiled the training step in {seconds:.1f} s: {self.plan.sentence()}")
            memory.warn_if_too_large_for_the_host(self.plan, self._step)
        seconds = time.perf_counter() - started
        self._run.log("compile", steps_done, seconds=seconds, system=self.plan.describe())
