"""The one trainer: set up, restore, step, log, validate, save.

Pretraining, SFT and GRPO all go through it. Each calls `set_up` to open its run folder, and then
`train` with a `Stage`, which supplies the batches, the loss and the validation.

Five objects carry everything:

- the `Run` is the folder, with its metrics and checkpoints (`runs/folder.py`);
- the `Stage` says what to learn (below);
- the `Schedule` gives the number of steps, and the learning rates at each (`schedules.py`);
- the `DevicePlan` says how a step is spread over the devices (`plan.py`);
- the `TrainState` is the pair of the weights and the optimizer's state (`plan.py`).

The loop waits as little as it can: `dispatch.py` sends a step before the last one has ended, and
`saving.py` writes checkpoints in the background.
"""

import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import jax

from nanochat_jax.config import (
    ModelConfig,
    Monitoring,
    PretrainConfig,
    RlConfig,
    SftConfig,
    SystemConfig,
)
from nanochat_jax.data.tokenizer import Tokenizer
from nanochat_jax.errors import Interrupted
from nanochat_jax.inference.trained import restore_weights
from nanochat_jax.model.experiments import defined_names
from nanochat_jax.model.objective import Loss
from nanochat_jax.model.params import Params
from nanochat_jax.model.training_pass import LOGGED
from nanochat_jax.runs import buckets, checkpoints
from nanochat_jax.runs.folder import DESCRIPTION, Run
from nanochat_jax.runs.start import open_run
from nanochat_jax.runtime import hosts
from nanochat_jax.runtime.console import Progress, duration, say, say_notes
from nanochat_jax.runtime.eager import is_eager
from nanochat_jax.training import memory, nans, results
from nanochat_jax.training.dispatch import EndedStep, Metrics, StepQueue, are_finite
from nanochat_jax.training.parallel import shard_batch
from nanochat_jax.training.plan import DevicePlan, TrainState, plan_devices
from nanochat_jax.training.probes import Prober
from nanochat_jax.training.saving import Saver, deferred_signals
from nanochat_jax.training.schedules import Schedule
from nanochat_jax.training.step import CompiledStep

RECENT_STEPS = 10  # the progress line averages over this many


@dataclass(frozen=True)
class Stage:
    """What differs between pretraining, SFT and GRPO."""

    # Takes the number of steps done, and returns this host's rows of the next batch, with any
    # metrics about them. It is given the current weights only if the stage is on-policy.
    get_batch: Callable[[int, Params], tuple[Any, Metrics]]
    loss: Loss
    # Takes the number of steps done and the weights, and returns what to log.
    validate: Callable[[int, Params], dict[str, Any]]
    initial_state: Callable[[], TrainState]
    epochs: Callable[[int], float]  # the passes over the data after so many steps
    progress: str  # a format string over the metrics, for the progress line
    warnings: list[str]
    # For fine-tuning: the weights that the run starts from, which are validated first.
    starting_weights: Callable[[], Params] | None = None
    frozen: Params = field(default_factory=dict)  # for LoRA: the weights that don't train
    updates_per_batch: int = 1
    is_on_policy: bool = False  # the model writes its own batches, as in RL


@contextmanager
def set_up(
    out: Path,
    config: PretrainConfig | SftConfig | RlConfig,
    tokenizer: Tokenizer,
    settings: dict[str, Any],
    record: dict[str, Any],
    batch_shape: tuple[int, int] | None = None,
    reserved_bytes: int = 0,
    split_cpu: bool = True,
) -> Iterator[tuple[Run, DevicePlan]]:
    """Plans the devices, and creates the run folder `out` or reopens it.

    `settings` and `record` are stored in run.json. A resumed run must have the same `settings`,
    and it keeps the `record` that it began with. The last three arguments go to `plan_devices`.
    """

    def plan_for(run: Run, system: SystemConfig = config.system) -> DevicePlan:
        schedule, context = Schedule.of(run), run.row_length
        return plan_devices(
            run.model,
            schedule.optimizer,
            batch_shape or (schedule.batch_tokens // context, context),
            system,
            config.device,
            lora_rank=run.lora.rank,
            reserved_bytes=reserved_bytes,
            split_cpu=split_cpu,
        )

    # Planning comes first, so that settings that can't work are refused before there is a folder.
    plan = plan_for(Run(out, settings | record))
    record = record | {"defines": defined_names(plan.model)}
    with open_run(out, settings, record, config.system.bucket, config.monitor.log) as run:
        if not run.result():
            results.store_model_files(run, tokenizer)
            system = _with_earlier_matmuls(config.system, run, plan)
            # Another release may have begun the run, with another schedule.
            if run.description["recipe"] != record["recipe"] or system != config.system:
                plan = plan_for(run, system)
        yield run, plan


def _with_earlier_matmuls(system: SystemConfig, run: Run, plan: DevicePlan) -> SystemConfig:
    """The choice of a CPU's matmuls rests on a timing. A resumed run must round as it began."""
    if system.matmuls != "auto" or system.dtype == "float32" or plan.compute.platform != "cpu":
        return system

    compiled = (record for record in run.metrics() if record["kind"] == "compile")
    earlier = [record.get("system", {}).get("bfloat16_matmuls", False) for record in compiled]
    if not earlier or earlier[-1] == plan.compute.bfloat16_matmuls:
        return system
    return replace(system, matmuls="bfloat16" if earlier[-1] else "float32")


def train(
    run: Run, plan: DevicePlan, stage: Stage, monitor: Monitoring, most_skips: int
) -> dict[str, Any]:
    """Trains from the run's last checkpoint to its last step, and returns its result.

    Up to `most_skips` steps whose loss or gradient isn't finite are left out.
    """
    schedule = Schedule.of(run)
    warnings = stage.warnings + plan.warnings
    say_notes(warnings)
    if stage.starting_weights and not results.first_validation(run.metrics()):
        run.log("val", 0, **stage.validate(0, stage.starting_weights()))

    saved_step = hosts.on_first(lambda: checkpoints.resuming_step(run))
    _forget_metrics_after(run, saved_step)
    if saved_step < schedule.steps:
        train_step = CompiledStep(run, plan, schedule, stage.loss, stage.frozen)
        with memory.explain_out_of_memory(lambda: train_step.plan, monitor.probes):
            _loop(run, stage, schedule, train_step, monitor, saved_step, most_skips)

    # The closing validation reads the last checkpoint, so it measures what users will load.
    weights = restore_weights(run, schedule.steps, plan.placement, stage.frozen)
    validation = stage.validate(schedule.steps, weights)
    run.log("final", schedule.steps, **validation)
    epochs = stage.epochs(schedule.steps)
    return results.collect(run, plan, validation, epochs, stage.updates_per_batch, warnings)


def _loop(
    run: Run,
    stage: Stage,
    schedule: Schedule,
    train_step: CompiledStep,
    monitor: Monitoring,
    saved_step: int,
    most_skips: int,
) -> None:
    """Takes the steps after `saved_step`. Steps count from 1: after step 5, five are done."""
    # Restore the state or make a new one, and compile the step.
    state, next_batch = _start(run, stage, train_step, saved_step)
    plan = train_step.plan
    prober = Prober(plan)
    replayer = nans.Replayer(plan, stage.loss)
    in_flight = StepQueue(train_step, stage.updates_per_batch)
    saver = Saver(run, monitor, saved_step, plan.placement.mesh)
    validate_every = monitor.validation_interval(schedule.steps)
    recent: deque[Metrics] = deque(maxlen=RECENT_STEPS)

    with Progress() as progress, deferred_signals() as signals, saver:
        for step in range(saved_step + 1, schedule.steps + 1):
            is_last = step == schedule.steps
            # The last step's validation follows its checkpoint, in `train`.
            is_validated = validate_every > 0 and step % validate_every == 0 and not is_last
            saver.raise_if_failed()
            started = time.perf_counter()
            batch, batch_metrics = next_batch or _fetch_batch(stage, plan, step - 1, state)
            batch_seconds = time.perf_counter() - started  # in RL, the time of the rollouts
            probes = None
            if monitor.is_probed(step, schedule.steps):
                probes = prober.before_step(state.params, stage.frozen, batch)

            # Step, unless it was sent ahead. JAX returns at once, so the host goes on.
            if not in_flight:
                state = in_flight.send(state, batch, step - 1)

            # Send the next step ahead. It overwrites the state, so not if anything will read that.
            next_batch = None
            if not is_last and not stage.is_on_policy:
                next_batch = _fetch_batch(stage, plan, step)
                is_probed = bool(probes) or monitor.is_probed(step + 1, schedule.steps)
                is_saved = saver.poll_hosts(saver.is_due() or bool(signals)) or saver.keeps(step)
                if not (is_validated or is_probed or is_saved or is_eager()):
                    state = in_flight.send(state, next_batch[0], step)

            ended = in_flight.wait_for_oldest()
            metrics = ended.metrics() | batch_metrics
            if not are_finite(metrics):
                in_flight.discard()
                # Raises `Diverged`, unless the user allows this step to be left out.
                _skip_or_stop(
                    run, replayer, saver, step, ended, state, stage.frozen, batch, most_skips
                )
            else:
                # Log.
                metrics["lr_multiplier"] = schedule.lr_multiplier(step - 1)
                metrics["seconds"] = batch_seconds + ended.seconds
                if mfu := plan.mfu(metrics["seconds"] / stage.updates_per_batch):
                    metrics["mfu"] = mfu
                tokens = run.inherited("tokens") + step * schedule.batch_tokens
                run.log("train", step, tokens=tokens, **metrics, **saver.take_metrics())
                if probes:
                    record = prober.after_step(probes, state.params, ended.grad_norms)
                    run.log("probes", step, **record)
                recent.append(metrics)
                progress.show(_progress_line(stage, schedule, step, recent))
            probes = None  # frees its copy of the weights
            if in_flight:
                continue  # `state` is already that of the next step

            # Validate.
            if is_validated and are_finite(metrics):
                run.log("val", step, **stage.validate(step, stage.frozen | state.params))

            # Save. The hosts decide together: their clocks differ, and a signal may reach just one.
            if any(hosts.gather(saver.is_due() or bool(signals))) or saver.keeps(step) or is_last:
                saver.start(step, state)
                if is_last:
                    saver.wait()
                if signal_number := max(hosts.gather(max(signals, default=0))):
                    saver.wait()
                    message = f"Stopped and saved at step {step:,}. The same command resumes."
                    raise Interrupted(message, signal_number)


def as_begun(model: ModelConfig, out: Path, bucket: str | None) -> ModelConfig:
    """The first release trained tied weights apart, and a run that it began goes on so."""

    def is_from_then() -> bool:
        if address := buckets.address(bucket, out):
            buckets.recover(address, out)
        stored = Run.open(out).description if (out / DESCRIPTION).exists() else {"defines": []}
        file = None if "defines" in stored else stored["model"]["architecture"]
        return file == model.architecture or (file is not None and is_eager())  # it may be edited

    return (
        replace(model, untied=True)
        if model.architecture and hosts.on_first(is_from_then)
        else model
    )


def _start(
    run: Run, stage: Stage, train_step: CompiledStep, saved_step: int
) -> tuple[TrainState, tuple[Any, Metrics] | None]:
    """Returns the state and the batch to begin with, and compiles the step for that batch."""
    plan = train_step.plan
    if saved_step:
        say(f"Resuming from step {saved_step:,} of {run.steps:,}.")
        state = restore_state(run, saved_step, plan.state_layout)
    elif stage.is_on_policy or jax.process_count() > 1:
        state = stage.initial_state()
    else:
        # Making new weights is mostly compiling, which can go on while the step compiles.
        with ThreadPoolExecutor(1) as pool:
            new_state = pool.submit(stage.initial_state)
            batch, metrics = _fetch_batch(stage, plan, 0)
            train_step.compile(batch, 0)
        return new_state.result(), (batch, metrics)
    batch, metrics = _fetch_batch(stage, plan, saved_step, state)
    train_step.compile(batch, saved_step)
    return state, (batch, metrics)


def restore_state(run: Run, step: int, shapes: TrainState) -> TrainState:
    """Reads a checkpoint into arrays that are sharded as `shapes` says."""
    return TrainState(
        params=checkpoints.restore(run, step, "params", shapes.params),
        optimizer=checkpoints.restore(run, step, "optimizer", shapes.optimizer),
    )


def _skip_or_stop(
    run: Run,
    replayer: nans.Replayer,
    saver: Saver,
    step: int,
    ended: EndedStep,
    state: TrainState,
    frozen: Params,
    batch: Any,
    most_skips: int,
) -> None:
    """Explains a step whose loss or gradient wasn't finite, and leaves it out or ends the run.

    The bad update itself has left the state as it was, and so has any step sent after it.
    """
    skips = len(results.skipped_steps(run.metrics()))
    is_state_finite = not nans.first_not_finite(state._asdict())
    must_stop = skips >= most_skips or not is_state_finite
    # RL makes several updates on a batch. If the first was good, the state is in mid-step.
    is_previous_steps_state = is_state_finite and not are_finite(ended.updates[0])
    if must_stop and is_previous_steps_state and step - 1 > saver.step:
        saver.start(step - 1, state)
    saver.wait()  # first: the replay may run out of memory
    cause = replayer.explain(run, step, state.params, frozen, batch)
    if must_stop:
        metrics = ended.metrics()
        raise nans.diverged(step, metrics, cause, saver.step, skips, can_skip=is_state_finite)
    say(f"{cause}\nLeaving step {step:,} out: {skips + 1} of the {most_skips} that may be.")
    run.log("skipped", step)


def _fetch_batch(
    stage: Stage, plan: DevicePlan, steps_done: int, state: TrainState | None = None
) -> tuple[Any, Metrics]:
    """Gets a batch from the stage, and puts it on the devices."""
    weights = stage.frozen | state.params if state and stage.is_on_policy else {}
    rows, metrics = stage.get_batch(steps_done, weights)
    return shard_batch(plan, rows), metrics


def _forget_metrics_after(run: Run, saved_step: int) -> None:
    """Drops what was logged after the checkpoint, since that work is about to be repeated."""

    def is_kept(record: dict[str, Any]) -> bool:
        if record["kind"] == "compile":  # logged before the next step, so after the checkpoint
            return record["step"] < saved_step
        return record["kind"] != "final" and record["step"] <= saved_step

    run.keep_metrics(is_kept)


def _progress_line(stage: Stage, schedule: Schedule, step: int, recent: Sequence[Metrics]) -> str:
    means = {name: statistics.fmean(metrics[name] for metrics in recent) for name in recent[-1]}
    speed = schedule.batch_tokens / means["seconds"]
    parts = [
        f"step {step:,}/{schedule.steps:,}",
        stage.progress.format(**means, tokens_per_second=speed, epoch=stage.epochs(step)),
    ]
    logged = [name for name in means if name.startswith(LOGGED)]
    parts += [f"{name.removeprefix(LOGGED)} {means[name]:.3g}" for name in logged]
    if "mfu" in means:
        parts.append(f"MFU {means['mfu']:.1%}")
    parts.append(f"{duration(means['seconds'] * (schedule.steps - step))} left")
    return " | ".join(parts)
