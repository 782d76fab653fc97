"""The one training loop. A stage brings batches and a loss; this steps, logs, saves and resumes."""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import optax

from nanochat_jax import checkpoints
from nanochat_jax.config import MonitorConfig
from nanochat_jax.console import say
from nanochat_jax.errors import Diverged, Interrupted
from nanochat_jax.model.params import Params, param_shapes
from nanochat_jax.runs import Run
from nanochat_jax.training.recipe import Recipe
from nanochat_jax.training.step import Loss, TrainState, into_micro_batches, make_step


@dataclass(frozen=True)
class Stage:
    recipe: Recipe
    optimizer: optax.GradientTransformationExtraArgs
    loss: Loss
    batch: Callable[[int], Any]  # arrays of rows for a step, counted from 0
    first_state: Callable[[], TrainState]
    micro_batch_rows: int


class Update(NamedTuple):
    step: int  # how many are done
    params: Params  # valid until the next step, which consumes them
    metrics: dict[str, float]


def train(run: Run, stage: Stage, monitor: MonitorConfig, device: jax.Device) -> Iterator[Update]:
    """Yields after each step, from the last checkpoint on. It saves the last step before it ends.

    A step's checkpoint follows its yield, so what the caller logs then is never lost or repeated.
    """
    recipe = stage.recipe
    done = max(checkpoints.saved_steps(run.folder), default=0)
    run.keep_metrics(lambda record: record["step"] <= done and record["kind"] != "final")
    if done == recipe.steps:
        return
    if done:
        say(f"Resuming from step {done:,} of {recipe.steps:,}.")
        state = restore_state(run, done, stage.optimizer, device)
    else:
        state = jax.device_put(stage.first_state(), device)

    def micro_batches(step: int) -> Any:
        return into_micro_batches(stage.batch(step), stage.micro_batch_rows)

    batch = micro_batches(done)
    started = time.perf_counter()
    step_function = make_step(stage.loss, stage.optimizer)
    compiled = step_function.lower(state, batch, recipe.at(done)).compile()
    compile_seconds = time.perf_counter() - started
    say(f"Compiled the training step in {compile_seconds:.1f} s.")
    run.log("compile", done, seconds=compile_seconds)

    saved_at = time.monotonic()
    with _deferred_signals() as received:
        while done < recipe.steps:
            started = time.perf_counter()
            state, on_device = compiled(state, batch, recipe.at(done))
            done += 1
            if done < recipe.steps:
                batch = micro_batches(done)  # while the device works
            metrics = {name: value.item() for name, value in jax.device_get(on_device).items()}
            if not math.isfinite(metrics["loss"] + metrics["grad_norm"]):
                raise Diverged(
                    f"Training diverged at step {done:,}: loss {metrics['loss']}, gradient norm "
                    f"{metrics['grad_norm']}. That step wasn't saved. "
                    "Try a lower --train.lr-scale, with a new --out."
                )
            metrics["lr_multiplier"] = recipe.lr_multiplier(done - 1)
            metrics["seconds"] = time.perf_counter() - started
            run.log("train", done, tokens=done * recipe.batch_tokens, **metrics)
            yield Update(done, state.params, metrics)

            is_stopping = bool(received)
            is_due = time.monotonic() - saved_at >= monitor.checkpoint_seconds
            if is_stopping or is_due or done == recipe.steps:
                checkpoints.save(run.folder, done, state._asdict(), monitor.keep_checkpoints)
                saved_at = time.monotonic()
                if received:
                    message = f"Stopped and saved at step {done:,}. The same command resumes."
                    raise Interrupted(message, received[0])


def restore_state(
    run: Run, step: int, optimizer: optax.GradientTransformationExtraArgs, device: jax.Device
) -> TrainState:
    shapes = param_shapes(run.model)
    moments = jax.eval_shape(optimizer.init, shapes)
    return TrainState(
        checkpoints.restore(run.folder, step, "params", shapes, device),
        checkpoints.restore(run.folder, step, "optimizer", moments, device),
    )


@contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Notes Ctrl-C and SIGTERM, so that the step can end and be saved. Ctrl-C twice won't wait."""
    received: list[int] = []

    def note(number: int, frame: object) -> None:
        if received and number == signal.SIGINT:
            raise KeyboardInterrupt
        received.append(number)

    on_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if on_main_thread else ()
    previous = {number: signal.signal(number, note) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
