"""Reinforcement learning by GRPO (Shao et al. 2024): a chat run and a reward in, a better run out.

In each step the model writes a group of replies to each of a few problems. A reply's advantage is
how much more reward it earned than its group's mean, and the loss makes replies likelier in
proportion to that. `rollouts.py` samples the replies, and `problems.py` loads the problems.
"""

import functools
import statistics
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from nanochat_jax.config import GrpoConfig, RlConfig
from nanochat_jax.inference.trained import tokenizer_of
from nanochat_jax.model.experiments import defined_names
from nanochat_jax.model.flops import flops_per_token
from nanochat_jax.model.gpt import GPT
from nanochat_jax.model.lora import unadapted
from nanochat_jax.model.loss import policy_logprobs
from nanochat_jax.model.objective import Sums, with_auxiliary_losses
from nanochat_jax.model.params import Params
from nanochat_jax.runs.folder import READER_VERSION, has_legacy_reader
from nanochat_jax.runs.start import finished_result
from nanochat_jax.runtime.console import duration, say, say_notes
from nanochat_jax.runtime.devices import compute_dtype, select_devices
from nanochat_jax.training import rollouts
from nanochat_jax.training.finetuning import InitCheckpoint, experiment_file
from nanochat_jax.training.problems import Problems, load_problems
from nanochat_jax.training.recipe import rl_schedule
from nanochat_jax.training.rollouts import Rollouts, Sampler, kl_divergence
from nanochat_jax.training.schedules import Schedule
from nanochat_jax.training.trainer import Stage, set_up, train

EARLY_STEPS = 5  # after which a run that has learned nothing says so
FEW_MIXED_GROUPS = 0.05  # as a share of all groups


def grpo_loss(
    grpo: GrpoConfig, temperature: float, model: GPT, batch: Rollouts
) -> tuple[Float[Array, ""], Sums]:
    """PPO's clipped objective, with a KL penalty for straying from the reference model.

    In the first update on a batch the ratio is 1, and its gradient is that of the log-probability.
    So with no clip, no KL penalty and one update, this is REINFORCE, which upstream uses.
    """
    inputs, targets, advantages, old_logprobs, reference_logprobs = map(jnp.asarray, batch)
    logprobs, _ = policy_logprobs(model, inputs, targets, temperature)
    ratio = jnp.exp(logprobs - old_logprobs)
    unclipped = advantages[:, None] * ratio
    objective = unclipped
    if grpo.clip:
        clipped = advantages[:, None] * jnp.clip(ratio, 1 - grpo.clip, 1 + grpo.clip)
        objective = jnp.where(clipped < unclipped, clipped, unclipped)
    if grpo.kl:
        losses = grpo.kl * kl_divergence(logprobs, reference_logprobs) - objective
    else:
        losses = -objective
    is_target = targets >= 0
    sums = {"targets": is_target.sum(), "clipped": jnp.sum(objective < unclipped, where=is_target)}
    return jnp.sum(losses, where=is_target), sums


def rl(
    init: Path,
    task: str | Path,
    out: Path,
    config: RlConfig,
    val: Path | None = None,
    reward: Path | None = None,
    architecture: Path | None = None,
    task_data: Path | None = None,
    tools: Path | None = None,
) -> dict[str, Any]:
    """Trains the run `init` on a task into the run `out`, or resumes that, and returns its result.

    `task` is a name or a file of prompts. `reward` and `tools` are Python files, which are run.
    """
    checkpoint = InitCheckpoint.open(init, experiment_file(config, architecture), config.options)
    model_config = checkpoint.model
    tokenizer = tokenizer_of(checkpoint.run)
    problems = load_problems(
        task, val, reward, task_data, tokenizer, model_config.context, has_legacy_reader(out), tools
    )
    rows = config.train.prompts * config.train.samples
    row_length = rollouts.row_length(problems, config.train)
    schedule = rl_schedule(
        model_config,
        config.train,
        checkpoint.pretraining,
        problems=len(problems.train),
        batch_tokens=rows * row_length,
        is_lora=config.lora.rank > 0,
    )
    engine = rollouts.engine_config(model_config, row_length, config.engine)
    device = select_devices(config.device, config.system.devices)[0]
    dtype = compute_dtype(device, config.system.dtype)

    warnings = problems.warnings + checkpoint.warnings
    if checkpoint.run.is_base:
        warnings.append("The first run has had no SFT, so it will hardly ever earn a reward.")
    if "loss" in defined_names(model_config):
        warnings.append("The experiment's `loss` is for pretraining and SFT. RL uses GRPO's.")

    settings = {
        "stage": "rl",
        "train": asdict(config.train),
        "grpo": asdict(config.grpo),
        "data_fingerprint": problems.fingerprint,
        "model": asdict(model_config),
        "seed": config.seed,
        **checkpoint.settings(config.lora),
    }
    record = {
        "recipe": schedule.stored(),
        "data": problems.describe(),
        "synthetic": checkpoint.run.is_synthetic,
        "flops_per_token": flops_per_token(model_config, with_own_loss=False),
        "pretraining": checkpoint.pretraining.stored(),
        "parent": checkpoint.parent,
        "lists_tools": tokenizer.lists_tools,
        "reader_version": READER_VERSION,
    }
    with set_up(
        out,
        config,
        tokenizer,
        settings,
        record,
        batch_shape=(rows, row_length),
        reserved_bytes=rollouts.sampler_bytes(model_config, engine, dtype),
        split_cpu=False,  # most of the time goes to sampling, which is faster on a whole CPU
    ) as (run, plan):
        if result := finished_result(run):
            say_notes(learning_notes(run.metrics()))
            return result
        _announce(problems, config, Schedule.of(run))

        # The KL penalty's reference is the model that the run starts from.
        frozen = checkpoint.frozen_weights(run, plan.placement)
        reference = unadapted(frozen) if frozen else checkpoint.weights(plan.placement)
        sampler = Sampler(
            plan,
            plan.inference_model(reference, tokenizer),
            problems,
            config.train,
            engine,
            config.seed,
            config.grpo.divide_by_spread,
        )
        taken = [metrics for metrics in run.metrics() if metrics["kind"] == "train"]
        loss = functools.partial(grpo_loss, config.grpo, config.train.temperature)
        stage = Stage(
            get_batch=_with_early_note(sampler, taken),
            loss=functools.partial(with_auxiliary_losses, loss, is_random=False),
            validate=functools.partial(sampler.validate, config.monitor),
            initial_state=lambda: checkpoint.initial_state(run, plan),
            epochs=lambda steps_done: steps_done * config.train.prompts / len(problems.train),
            progress=(
                "reward {reward:.3f} | "
                f"pass@{config.train.samples} "
                "{pass_at_k:.0%} | KL {kl:.3f} | entropy {entropy:.2f} | {length:.0f} tokens"
            ),
            warnings=warnings,
            starting_weights=lambda: reference,
            frozen=frozen,
            updates_per_batch=config.grpo.updates,
            is_on_policy=True,
        )
        result = train(run, plan, stage, config.monitor, config.system.skip_bad_steps)
        notes = learning_notes(run.metrics())  # the log has the steps before a resume too
        say_notes(notes)
        result["warnings"] += notes
        return run.finish(result)


def learning_notes(records: list[dict[str, Any]]) -> list[str]:
    """Warns of a run whose rewards taught it nothing. Only a group with a spread teaches."""
    steps = [record for record in records if record["kind"] == "train"]
    if not steps:
        return []
    share = statistics.fmean(step["mixed_groups"] for step in steps)
    if not share:
        finding = "No prompt ever got replies with different rewards, so there was nothing"
    elif share < FEW_MIXED_GROUPS:  # a few lucky replies leave the run as useless as it was
        finding = (
            f"Only {share:.2%} of the prompts got replies with different rewards, "
            "so there was almost nothing"
        )
    elif not any(record.get("val_reward") for record in records):
        finding = "The held-out reward was 0 throughout, so there may have been too little"
    else:
        return []
    return [f"{finding} to learn from. {_advice(steps)}"]


def _advice(steps: list[dict[str, Any]]) -> str:
    mean = f"The mean reward was {statistics.fmean(step['reward'] for step in steps):.3g}."
    if statistics.fmean(step["pass_at_1"] for step in steps) > 0.5:
        return f"{mean} Bring harder problems, or check the reward."
    return f"{mean} Teach the task with sft first, or check the reward."


def _with_early_note(
    sampler: Sampler, taken: list[dict[str, Any]]
) -> Callable[[int, Params], tuple[Rollouts, dict[str, float]]]:
    """Returns the sampler's `get_batch`, which also says early if the run is learning nothing."""
    is_settled = any(step["mixed_groups"] for step in taken)

    def get_batch(steps_done: int, weights: Params) -> tuple[Rollouts, dict[str, float]]:
        nonlocal is_settled
        batch, metrics = sampler.get_batch(steps_done, weights)
        is_settled = is_settled or metrics["mixed_groups"] > 0
        if not is_settled and steps_done + 1 >= EARLY_STEPS:
            is_settled = True
            say(
                f"Note: In {steps_done + 1:,} steps no prompt has got replies with different "
                f"rewards, so nothing is being learned. {_advice([metrics])}"
            )
        return batch, metrics

    return get_batch


def summary(result: dict[str, Any], out: Path) -> str:
    """The result of RL, in one line."""
    start = result["start"]
    return (
        f"{out}: {result['steps']:,} steps in {duration(result['train_seconds'])}; held-out "
        f"reward {start['val_reward']:.3f} → {result['val_reward']:.3f}, "
        f"pass@1 {start['val_pass_at_1']:.1%} → {result['val_pass_at_1']:.1%}, "
        f"greedy {start['val_greedy']:.1%} → {result['val_greedy']:.1%}."
    )


def _announce(problems: Problems, config: RlConfig, schedule: Schedule) -> None:
    train, grpo = config.train, config.grpo
    max_tokens = rollouts.sampling_for(problems, train).max_tokens
    advantages = "over their spread" if grpo.divide_by_spread else "as they are"
    say(
        f"Plan: {schedule.steps:,} steps of {train.prompts} × {train.samples} replies of up to "
        f"{max_tokens} tokens, on {len(problems.train):,} problems of {problems.task.name}.\n"
        f"Loss: advantages {advantages}, clip {grpo.clip:g}, KL × {grpo.kl:g}, "
        f"updates a step {grpo.updates}; rates × {schedule.lr_scale:.3g}."
    )
