"""The one training loop. A stage brings batches and a loss; this steps, logs, saves and resumes."""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax

from nanochat_jax import checkpoints, hosts
from nanochat_jax.config import Monitoring
from nanochat_jax.console import say
from nanochat_jax.errors import Diverged, Interrupted
from nanochat_jax.model.params import Params
from nanochat_jax.runs import Run
from nanochat_jax.training.recipe import Recipe
from nanochat_jax.training.rig import Rig
from nanochat_jax.training.setup import Setup, TrainState
from nanochat_jax.training.step import Loss, compile_fitting, make_step, put_rows


class Feed(NamedTuple):
    batch: Any  # arrays of this host's own rows
    facts: dict[str, float]  # logged with the step


@dataclass(frozen=True)
class Stage:
    recipe: Recipe
    rig: Rig
    loss: Loss
    feed: Callable[[int, Params], Feed]  # for a step, counted from 0, and if on policy the weights
    first_state: Callable[[], TrainState]
    frozen: Params = field(default_factory=dict)
    updates: int = 1  # on each batch
    is_on_policy: bool = False  # a batch needs the weights, so it can't be fetched ahead


class Update(NamedTuple):
    step: int  # how many are done
    params: Params  # with the frozen ones. Valid until the next step, which consumes them
    metrics: dict[str, float]


def train(run: Run, stage: Stage, monitor: Monitoring) -> Iterator[Update]:
    """Yields after each step, from the last checkpoint on. It saves the last step before it ends.

    A step's checkpoint follows its yield, so what the caller logs then is never lost or repeated.
    """
    recipe, rig = stage.recipe, stage.rig
    done = hosts.on_first(lambda: max(checkpoints.saved_steps(run), default=0))
    run.keep_metrics(lambda record: record["step"] <= done and record["kind"] != "final")
    if done == recipe.steps:
        return
    if done:
        say(f"Resuming from step {done:,} of {recipe.steps:,}.")

    def fetch(step: int) -> Feed:
        batch, facts = stage.feed(step, stage.frozen | state.params if stage.is_on_policy else {})
        return Feed(put_rows(batch, rig.work.rows, rig.placement), facts)

    def warm_up() -> tuple[Feed | None, Any]:
        first = fetch(done)  # not timed, since sampling compiles too
        return first, _compile(run, stage, done, first.batch)

    if done or stage.is_on_policy or jax.process_count() > 1:
        state = restore_state(run, done, rig.state) if done else stage.first_state()
        ahead, compiled = warm_up()
    else:  # making new weights is mostly compiling, which can go on beside the step's
        with ThreadPoolExecutor(1) as pool:
            made = pool.submit(stage.first_state)
            ahead, compiled = warm_up()
        state = made.result()

    saved_at = time.monotonic()
    with _deferred_signals() as received:
        while done < recipe.steps:
            started = time.perf_counter()
            batch, facts = ahead or fetch(done)
            measured: list[dict[str, Any]] = []
            for _ in range(stage.updates):
                jax.block_until_ready(measured)  # CPU devices deadlock with many steps in flight
                state, on_device = compiled(state, batch, recipe.at(done), stage.frozen)
                measured.append(on_device)
            done += 1
            # While the device works.
            ahead = fetch(done) if done < recipe.steps and not stage.is_on_policy else None
            metrics = _means(jax.device_get(measured)) | facts
            if not math.isfinite(metrics["loss"] + metrics["grad_norm"]):
                raise Diverged(
                    f"Training diverged at step {done:,}: loss {metrics['loss']}, gradient norm "
                    f"{metrics['grad_norm']}. That step wasn't saved. "
                    "Try a lower --train.lr-scale, with a new --out."
                )
            metrics["lr_multiplier"] = recipe.lr_multiplier(done - 1)
            metrics["seconds"] = time.perf_counter() - started
            if mfu := rig.mfu(metrics["seconds"] / stage.updates):
                metrics["mfu"] = mfu
            run.log("train", done, tokens=done * recipe.batch_tokens, **metrics)
            yield Update(done, stage.frozen | state.params, metrics)

            # A signal may reach just one host, and their clocks differ.
            is_due = time.monotonic() - saved_at >= monitor.checkpoint_seconds
            if any(hosts.gather(is_due or bool(received))) or done == recipe.steps:
                checkpoints.save(run, done, state._asdict(), monitor.keep_checkpoints)
                saved_at = time.monotonic()
                if stop := max(hosts.gather(max(received, default=0))):
                    message = f"Stopped and saved at step {done:,}. The same command resumes."
                    raise Interrupted(message, stop)


def restore_state(run: Run, step: int, like: TrainState) -> TrainState:
    return TrainState(*(checkpoints.restore(run, step, *item) for item in like._asdict().items()))


def _compile(run: Run, stage: Stage, step: int, batch: Any) -> Any:
    rig, started = stage.rig, time.perf_counter()

    def lower(setup: Setup) -> jax.stages.Lowered:
        function = make_step(rig.work.model, stage.loss, rig.optimizer, setup)
        return function.lower(rig.state, batch, stage.recipe.at(step), stage.frozen)

    setup, compiled = compile_fitting(lower, rig.setups, rig.memory)
    seconds, facts = time.perf_counter() - started, rig.describe(setup)
    say(f"Compiled the training step in {seconds:.1f} s: {rig.sentence(setup)}")
    run.log("compile", step, seconds=seconds, system=facts)
    return compiled


def _means(updates: list[dict[str, Any]]) -> dict[str, float]:
    means = {name: sum(one[name].item() for one in updates) / len(updates) for name in updates[0]}
    return means | {"targets": int(means["targets"])}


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
