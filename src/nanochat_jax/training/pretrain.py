"""Pretraining: prepared text in, a base model out."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from nanochat_jax.config import LLAMA, PretrainConfig
from nanochat_jax.data.mixture import MixedRows, Mixture, Position
from nanochat_jax.data.packing import Batch, Rows
from nanochat_jax.data.tokenizer import LONG_NUMBERS
from nanochat_jax.model.experiments import load_experiment, teacher_configs
from nanochat_jax.model.flops import flops_per_token
from nanochat_jax.model.objective import KeyedBatch, next_token_loss, with_keys
from nanochat_jax.model.params import Params, init_params
from nanochat_jax.model.unread import unread_losses
from nanochat_jax.runs import forecasts
from nanochat_jax.runs.folder import Run
from nanochat_jax.runs.start import finished_result
from nanochat_jax.runtime import compilation
from nanochat_jax.runtime.console import say, say_once
from nanochat_jax.runtime.devices import select_devices
from nanochat_jax.training.branching import Branch
from nanochat_jax.training.memory import require_room_for_layers
from nanochat_jax.training.plan import DevicePlan, TrainState
from nanochat_jax.training.recipe import EPOCHS_WORTH_A_WARNING, pretraining_schedule
from nanochat_jax.training.schedules import Schedule
from nanochat_jax.training.teachers import teacher_settings, teacher_weights
from nanochat_jax.training.trainer import Metrics, Stage, as_begun, set_up, train
from nanochat_jax.training.validation import TextValidation


def pretrain(
    data: Path | Sequence[str | Path],
    out: Path,
    config: PretrainConfig,
    init: Path | None = None,
    cooldown: int | None = None,
    extend: int | None = None,
) -> dict[str, Any]:
    """Trains a model into the run `out`, or resumes it, and returns its result.

    `data` is a folder of prepared data, or a mixture: a list of them, each as "DIR=WEIGHT".
    The model is new, unless it branches from the checkpoint `init` (see `branching.py`).
    """
    mixture = Mixture.open([data] if isinstance(data, str | Path) else data)
    tokenizer = mixture.tokenizer
    devices = select_devices(config.device)  # starts JAX, which must come before any other use
    branch = Branch.open(init, config, mixture, cooldown, extend)
    if branch:
        model_config, schedule, position = branch.parent.model, branch.schedule, branch.position
    else:
        model_config = load_experiment(config.model).resolve(tokenizer.vocab_size)
        model_config = as_begun(model_config, out, config.system.bucket)
        require_room_for_layers(model_config, devices)
        schedule, position = pretraining_schedule(model_config, config.train), Position()
    # Each data set is packed into `Rows` (data/packing.py), and this draws from them by weight.
    rows = MixedRows(mixture, model_config.context, config.seed, position)
    held_out = {
        name: part.data.val for name, part in zip(mixture.names, mixture.parts, strict=True)
    }
    if (half := config.monitor.val_half) != "both":
        held_out = {name: text.half(half == "second") for name, text in held_out.items()}

    warnings = list(branch.parent.warnings) if branch else []
    passes = mixture.passes(
        position.rows * model_config.context + schedule.steps * schedule.batch_tokens
    )
    if passes > EPOCHS_WORTH_A_WARNING:
        warnings.append(
            f"The horizon takes {passes:,.1f} passes over a set of training tokens, so the data "
            "repeats. Prepare more text, or lower --train.tokens."
        )

    if model_config.architecture == LLAMA and tokenizer.cuts_numbers_short:
        say_once(f"Note: {LONG_NUMBERS}")

    settings = {
        "stage": "pretrain",
        "train": asdict(config.train),
        "data_fingerprint": mixture.fingerprint,
        "model": asdict(model_config),
        "seed": config.seed,
        **teacher_settings(model_config, tokenizer),
        **(branch.settings if branch else {"init": None}),
    }
    actual = forecasts.made_for(config, model_config, schedule.stored(), mixture.fingerprint)
    record = {
        "forecast": forecasts.registered(config, actual, is_branch=bool(branch)),
        "recipe": schedule.stored(),  # the stored name of a `Schedule`
        "data": mixture.describe(),
        "shares": {part.fingerprint: float(part.share) for part in mixture.parts},
        "position": asdict(position),
        "parent": branch.parent.parent if branch else None,
        "synthetic": mixture.is_synthetic or bool(branch and branch.parent.run.is_synthetic),
        "flops_per_token": flops_per_token(model_config),
    }
    with set_up(out, config, tokenizer, settings, record) as (run, plan):
        if result := finished_result(run):
            return result
        announce(run)
        warnings += forecasts.warnings(run.description.get("forecast"))

        new_weights = functools.partial(init_params, model_config)
        new_state = compilation.kept(("new state", plan.key), lambda: plan.state_maker(new_weights))

        def initial_state() -> TrainState:
            if branch:
                return branch.parent.initial_state(run, plan)
            return new_state(np.uint32(config.seed))

        prompt = [tokenizer.bos]
        validation = TextValidation(run, plan, tokenizer, held_out, prompt, config.monitor)
        stage = next_token_stage(run, plan, rows, validation, initial_state, warnings)
        return run.finish(train(run, plan, stage, config.monitor, config.system.skip_bad_steps))


def next_token_stage(
    run: Run,
    plan: DevicePlan,
    rows: Rows | MixedRows,
    validation: TextValidation,
    initial_state: Callable[[], TrainState],
    warnings: list[str],
) -> Stage:
    """Next-token prediction on an endless sequence of packed rows. SFT uses this too."""
    own_rows = plan.placement.own_rows(plan.rows)
    rows_before = Position(**run.description.get("position", {})).rows
    unread = unread_losses(plan.model, teacher_configs(plan.model))

    def get_batch(steps_done: int, _: Params) -> tuple[Batch | KeyedBatch, Metrics]:
        # A batch depends on the seed and the step alone, so a checkpoint needs no loader state.
        first = steps_done * plan.rows
        batch = rows.between(first + own_rows.start, first + own_rows.stop)
        if plan.model.architecture is None:
            return batch, {}
        return with_keys(batch, run.description["seed"], rows_before + first + own_rows.start), {}

    return Stage(
        get_batch=get_batch,
        loss=next_token_loss,
        validate=validation.validate,
        initial_state=initial_state,
        epochs=lambda steps_done: rows.epochs(steps_done * plan.rows),
        progress="loss {loss:.3f} | {tokens_per_second:,.0f} tokens/s | epoch {epoch:.2f}",
        warnings=warnings + validation.warnings + unread,
        frozen=teacher_weights(plan.model, plan.placement),
    )


def announce(run: Run) -> None:
    schedule = Schedule.of(run)
    tokens = "tokens of synthetic text" if run.is_synthetic else "tokens"
    optimizer = (
        f"{schedule.optimizer} by the {schedule.rule} rule; "
        f"rates × {schedule.lr_scale:.3g}, decay {schedule.weight_decay:.3g}"
    )
    if own := ", ".join(schedule.own_groups):
        optimizer = f"the experiment's own for {own}"
    if parent := run.description.get("parent"):
        after = f", after {parent['tokens']:,} tokens" if parent["tokens"] else ""
        say(f"Starting from {parent['run']}@{parent['step']}{after}.")
    say(
        f"Plan: {schedule.steps:,} steps of {schedule.batch_tokens:,} {tokens}.\n"
        f"Optimizer: {optimizer}."
    )
    if forecast := run.description.get("forecast"):
        say(forecasts.describe(forecast))
