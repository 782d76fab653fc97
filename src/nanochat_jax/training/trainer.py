"""The one training loop. A stage brings batches and a loss; this steps, logs, saves and resumes."""

import functools
import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax

from nanochat_jax.config import Monitoring
from nanochat_jax.errors import Diverged, Interrupted
from nanochat_jax.model.params import Params
from nanochat_jax.runs import checkpoints
from nanochat_jax.runs.folder import Run
from nanochat_jax.runtime import hosts
from nanochat_jax.runtime.console import say
from nanochat_jax.training import nans
from nanochat_jax.training.memory import naming_cures
from nanochat_jax.training.nans import Fault, Replayer, first_not_finite
from nanochat_jax.training.parallel import Rig
from nanochat_jax.training.probes import Prober
from nanochat_jax.training.recipe import Recipe
from nanochat_jax.training.setup import TrainState
from nanochat_jax.training.signals import deferred_signals
from nanochat_jax.training.step import Loss, put_rows
from nanochat_jax.training.stepper import Stepper

LOWER_RATES = "If the rates are at fault, lower --train.lr-scale, with a new --out."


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


def train(run: Run, stage: Stage, monitor: Monitoring, most_skips: int = 0) -> Iterator[Update]:
    """Yields after each step, from the last checkpoint on. It saves the last step before it ends.

    A step's checkpoint follows its yield, so what the caller logs then is never lost or repeated.
    """
    loop, steps = _Loop(run, stage, monitor), stage.recipe.steps
    if loop.done == steps:
        return
    with naming_cures(lambda: loop.stepper.setup, monitor.probes):
        loop.start()
        with deferred_signals() as received:
            while loop.done < steps:
                if metrics := loop.step(most_skips):
                    yield Update(loop.done, stage.frozen | loop.state.params, metrics)
                # A signal may reach just one host, and their clocks differ.
                is_due = time.monotonic() - loop.saved_at >= monitor.checkpoint_seconds
                if any(hosts.gather(is_due or bool(received))) or loop.done == steps:
                    loop.save()
                    if stop := max(hosts.gather(max(received, default=0))):
                        saved = f"Stopped and saved at step {loop.done:,}."
                        raise Interrupted(f"{saved} The same command resumes.", stop)


def restore_state(run: Run, step: int, like: TrainState) -> TrainState:
    return TrainState(*(checkpoints.restore(run, step, *item) for item in like._asdict().items()))


class _Loop:
    def __init__(self, run: Run, stage: Stage, monitor: Monitoring) -> None:
        self._run, self._stage, self._monitor = run, stage, monitor
        self.done = self._saved = hosts.on_first(lambda: checkpoints.resuming_step(run))
        # A compilation at the checkpoint's step came after it, and is about to be repeated.
        run.keep_metrics(
            lambda r: r["kind"] != "final" and r["step"] + (r["kind"] == "compile") <= self.done
        )
        self.stepper = Stepper(run, stage.rig, stage.recipe, stage.loss, stage.frozen)

    def start(self) -> None:
        stage = self._stage

        def warm_up() -> None:
            self._ahead: Feed | None = self._fetch(self.done)  # not timed: sampling compiles too
            self.stepper.prepare(self._ahead.batch, self.done)

        if self.done:
            say(f"Resuming from step {self.done:,} of {stage.recipe.steps:,}.")
            self.state = restore_state(self._run, self.done, stage.rig.state)
            warm_up()
        elif stage.is_on_policy or jax.process_count() > 1:
            self.state = stage.first_state()
            warm_up()
        else:  # making new weights is mostly compiling, which can go on beside the step's
            with ThreadPoolExecutor(1) as pool:
                made = pool.submit(stage.first_state)
                warm_up()
            self.state = made.result()
        self.saved_at = time.monotonic()

    def step(self, most_skips: int) -> dict[str, float] | None:
        """Its metrics, or None if it was left out."""
        stage, recipe, step = self._stage, self._stage.recipe, self.done + 1
        started = time.perf_counter()
        batch, facts = self._ahead or self._fetch(self.done)
        is_probed = self._monitor.is_probed(step, recipe.steps)
        before = self._prober.before(self.state.params, stage.frozen, batch) if is_probed else None
        measured: list[dict[str, Any]] = []
        for _ in range(stage.updates):
            jax.block_until_ready(measured)  # CPU devices deadlock with many steps in flight
            self.state, on_device = self.stepper(self.state, batch, self.done)
            grad_norms = on_device.pop("grad_norms")
            measured.append(on_device)
        # While the device works.
        self._ahead = self._fetch(step) if step < recipe.steps and not stage.is_on_policy else None
        metrics = _means(measured := jax.device_get(measured)) | facts
        if not _is_finite(metrics):
            self._leave_out(batch, metrics, most_skips, is_untouched=not _is_finite(measured[0]))
            return None

        self.done = step
        metrics["lr_multiplier"] = recipe.lr_multiplier(step - 1)
        metrics["seconds"] = time.perf_counter() - started - (before.seconds if before else 0)
        if mfu := stage.rig.mfu(metrics["seconds"] / stage.updates):
            metrics["mfu"] = mfu
        self._run.log("train", step, tokens=step * recipe.batch_tokens, **metrics)
        if before:
            self._run.log(
                "probes", step, **self._prober.after(before, self.state.params, grad_norms)
            )
        return metrics

    def save(self) -> None:
        if name := first_not_finite(self.state._asdict()):
            raise Diverged(
                f"Training diverged by step {self.done:,}. {Fault('weights', name).sentence()}\n"
                f"That wasn't saved. {LOWER_RATES}"
            )
        checkpoints.save(self._run, self.done, self.state._asdict(), self._monitor.keep_checkpoints)
        self._saved, self.saved_at = self.done, time.monotonic()

    def _fetch(self, step: int) -> Feed:
        stage, rig = self._stage, self._stage.rig
        params = stage.frozen | self.state.params if stage.is_on_policy else {}
        batch, facts = stage.feed(step, params)
        return Feed(put_rows(batch, rig.work.rows, rig.placement), facts)

    def _leave_out(
        self, batch: Any, metrics: dict[str, float], most_skips: int, is_untouched: bool
    ) -> None:
        """Or ends the run. `is_untouched`: no earlier update on this batch has been made."""
        run, step = self._run, self.done + 1
        skips = sum(record["kind"] == "skipped" for record in run.metrics())
        is_usable = not first_not_finite(self.state._asdict())
        is_end = skips >= most_skips or not is_usable
        if is_end and is_usable and is_untouched and self.done > self._saved:
            self.save()  # before the replay, which may run out of memory
        weights = self.state.params, self._stage.frozen
        cause = nans.explain(run, step, self._replayer, *weights, batch)
        if is_end:
            saved = f"Step {self._saved:,} is saved" if self._saved else "Nothing is saved yet"
            onward = f" To go on without this batch, add --system.skip-bad-steps {skips + 1}."
            raise Diverged(
                f"Training diverged at step {step:,}: loss {metrics['loss']:.4g}, gradient norm "
                f"{metrics['grad_norm']:.4g}. {cause}\n{saved}.{onward * is_usable} {LOWER_RATES}"
            )
        say(f"{cause}\nLeaving step {step:,} out: {skips + 1} of the {most_skips} that may be.")
        run.log("skipped", step)
        self.done = step

    @functools.cached_property
    def _prober(self) -> Prober:
        return Prober(self._stage.rig.work.model, self.stepper.setup)

    @functools.cached_property
    def _replayer(self) -> Replayer:
        return Replayer(self._stage.rig.work.model, self._stage.loss, self.stepper.setup)


def _is_finite(metrics: dict[str, Any]) -> bool:
    return math.isfinite(metrics["loss"] + metrics["grad_norm"])


def _means(updates: list[dict[str, Any]]) -> dict[str, float]:
    means = {name: sum(one[name].item() for one in updates) / len(updates) for name in updates[0]}
    return means | {"targets": int(means["targets"])}
