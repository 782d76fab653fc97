"""Reinforcement learning: a chat run and a task with a reward in, a better chat run out."""

import functools
import statistics
from collections import deque
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from nanochat_jax.config import RlConfig
from nanochat_jax.data.tokenizer import Tokenizer
from nanochat_jax.inference.trained import restore_weights
from nanochat_jax.model.lora import unadapted
from nanochat_jax.model.params import Params, flops_per_token
from nanochat_jax.runs.folder import Run
from nanochat_jax.runtime.console import Progress, duration, say, say_notes
from nanochat_jax.training.finetuning import Origin
from nanochat_jax.training.grpo import grpo_loss
from nanochat_jax.training.job import cost_figures, finished_result, furnish, skip_notes, start_job
from nanochat_jax.training.parallel import Rig
from nanochat_jax.training.recipe import Recipe, rl_recipe
from nanochat_jax.training.rollouts import (
    Problems,
    Sampler,
    engine_for,
    load_problems,
    row_length,
    sampler_bytes,
    sampling_for,
)
from nanochat_jax.training.trainer import Stage, train

RECENT_STEPS = 5  # the progress line averages over these
SHOWN = ("reward", "pass_at_k", "kl", "entropy", "length", "seconds")


def rl(
    init: Path,
    task: str | Path,
    out: Path,
    config: RlConfig,
    val: Path | None = None,
    reward: Path | None = None,
    architecture: Path | None = None,
    task_data: Path | None = None,
) -> dict[str, Any]:
    """Trains the run `init` on a task into the run `out`, or resumes that. Returns its result.

    `task` is a name or a file of prompts. `reward` is a Python file, which is run.
    """
    origin = Origin.open(init, architecture)
    model, tokenizer = origin.run.model, Tokenizer.load(init)
    problems = load_problems(task, val, reward, task_data, tokenizer, model.context)
    length, rows = row_length(problems, config), config.train.prompts * config.train.samples
    recipe = rl_recipe(model, config, origin.pretraining, len(problems.train), rows * length)
    config = replace(config, engine=engine_for(model, length, config.engine))
    reserved = functools.partial(sampler_bytes, model, config.engine)
    batch, rank = (rows, length), config.lora.rank
    # Most of the time goes to sampling, which is faster on a CPU that is left whole.
    rig = Rig.assemble(model, config, recipe.optimizer, batch, rank, reserved, splits_cpu=False)
    fixed = {
        "stage": "rl",
        "train": asdict(config.train),
        "grpo": asdict(config.grpo),
        "data_fingerprint": problems.fingerprint,
        "model": asdict(model),
        "seed": config.seed,
    }
    counts = {"problems": len(problems.train), "held_out": len(problems.val)}
    recorded = {
        "recipe": asdict(recipe),
        "data": {"task": problems.task.name, "dropped": problems.dropped} | counts,
        "synthetic": origin.run.is_synthetic,
        "flops_per_token": flops_per_token(model),
    }
    fixed, recorded = fixed | origin.identity(config.lora), recorded | origin.recorded()
    with start_job(out, fixed, recorded, config) as run:
        if result := finished_result(run):
            return result
        furnish(run, tokenizer)
        recipe, frozen = Recipe(**run.description["recipe"]), origin.frozen_for(run, rig.placement)
        warnings = problems.warnings + origin.warnings + rig.warnings
        if origin.run.is_base:
            warnings.append("The first run has had no SFT, so it will hardly ever earn a reward.")
        _introduce(problems, config, recipe, warnings)
        reference = unadapted(frozen) or origin.weights(rig.placement)
        sampler = Sampler(rig.model(reference, tokenizer), problems, config, rig.setups[0])
        stage = Stage(
            recipe=recipe,
            rig=rig,
            loss=grpo_loss(config.grpo, config.train.temperature),
            feed=sampler.feed,
            first_state=lambda: origin.first_state(run, rig),
            frozen=frozen,
            updates=config.grpo.updates,
            is_on_policy=True,
        )
        if not _start(run):
            _validate(run, sampler, reference, 0)
        _train(run, stage, sampler, config)
        weights = restore_weights(run, recipe.steps, rig.placement)
        figures = _validate(run, sampler, weights, recipe.steps, "final")
        if not any(record.get("mixed_groups") for record in run.metrics()):
            warnings.append(
                "No prompt ever got replies with different rewards, so there was nothing to learn "
                "from. Teach the task with sft first, or check the reward."
            )
            say(f"Note: {warnings[-1]}")
        figures |= {
            "start": {key: value for key, value in _start(run).items() if key in figures},
            "epochs": recipe.steps * config.train.prompts / len(problems.train),
            "warnings": warnings + skip_notes(run),
        }
        return run.finish(cost_figures(run, config.grpo.updates) | figures)


def summary(result: dict[str, Any], out: Path) -> str:
    changes = (
        f"{label} {result['start'][key]:{form}} → {result[key]:{form}}"
        for key, label, form in (
            ("val_reward", "reward", ".3f"),
            ("val_pass_at_1", "pass@1", ".1%"),
            ("val_greedy", "greedy", ".1%"),
        )
    )
    return (
        f"{out}: {result['steps']:,} steps in {duration(result['train_seconds'])}; "
        f"held-out {', '.join(changes)}."
    )


def _introduce(problems: Problems, config: RlConfig, recipe: Recipe, warnings: list[str]) -> None:
    rollouts, grpo = config.train, config.grpo
    say(
        f"Plan: {recipe.steps:,} steps of {rollouts.prompts} × {rollouts.samples} replies of up to "
        f"{sampling_for(problems, config).max_tokens} tokens, on {len(problems.train):,} problems "
        f"of {problems.task.name}.\n"
        f"Loss: advantages {'over their spread' if grpo.divide_by_spread else 'as they are'}, clip "
        f"{grpo.clip:g}, KL × {grpo.kl:g}, updates a step {grpo.updates}; "
        f"rates × {recipe.lr_scale:.3g}."
    )
    say_notes(warnings)


def _train(run: Run, stage: Stage, sampler: Sampler, config: RlConfig) -> None:
    steps = stage.recipe.steps
    every = config.monitor.validation_interval(steps)
    recent: deque[dict[str, float]] = deque(maxlen=RECENT_STEPS)
    with Progress() as progress:
        for step, params, metrics in train(
            run, stage, config.monitor, config.system.skip_bad_steps
        ):
            recent.append(metrics)
            reward, passed, kl, entropy, length, seconds = (
                statistics.fmean(one[key] for one in recent) for key in SHOWN
            )
            progress.show(
                f"step {step:,}/{steps:,} | reward {reward:.3f} | pass@{config.train.samples} "
                f"{passed:.0%} | KL {kl:.3f} | entropy {entropy:.2f} | {length:.0f} tokens | "
                f"{duration(seconds * (steps - step))} left"
            )
            if every and step % every == 0 and step < steps:
                _validate(run, sampler, params, step)


def _validate(
    run: Run, sampler: Sampler, params: Params, step: int, kind: str = "val"
) -> dict[str, Any]:
    val = sampler.validate(params)
    run.log(kind, step, **val)
    say(
        f"Step {step:,}, validation on {val['val_problems']:,} problems: reward "
        f"{val['val_reward']:.3f}, pass@1 {val['val_pass_at_1']:.1%}, pass@{val['val_k']} "
        f"{val['val_pass_at_k']:.1%}, greedy {val['val_greedy']:.1%}"
    )
    for sample in val.pop("samples"):
        say(f"  {sample['prompt']!r} → {sample['reply']!r}, reward {sample['reward']:g}")
    return val


def _start(run: Run) -> dict[str, Any]:
    """The validation of the first run's weights, once there is one."""
    return next((r for r in run.metrics() if (r["kind"], r["step"]) == ("val", 0)), {})
