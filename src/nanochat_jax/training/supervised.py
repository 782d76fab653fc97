"""What pretraining and SFT share: next-token training with progress, validation and samples."""

import statistics
from collections import deque
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from nanochat_jax.config import ModelConfig, PretrainConfig, Sampling, SftConfig
from nanochat_jax.data.mixture import MixedRows
from nanochat_jax.data.packing import Documents, Rows
from nanochat_jax.data.tokenizer import Tokenizer
from nanochat_jax.evals.chat import transcript
from nanochat_jax.evals.likelihood import Likelihood, bits_spread, validate_each
from nanochat_jax.inference.engine import Engine
from nanochat_jax.inference.generation import complete
from nanochat_jax.inference.trained import TrainedModel, restore_weights
from nanochat_jax.model.lora import merged
from nanochat_jax.model.params import Params, flops_per_token
from nanochat_jax.runs.folder import Run
from nanochat_jax.runtime import hosts
from nanochat_jax.runtime.console import Progress, duration, say, say_notes
from nanochat_jax.training.finetuning import Origin
from nanochat_jax.training.job import cost_figures, finished_result, furnish, skip_notes, start_job
from nanochat_jax.training.parallel import Rig
from nanochat_jax.training.recipe import Recipe
from nanochat_jax.training.setup import TrainState
from nanochat_jax.training.step import next_token_loss
from nanochat_jax.training.trainer import Feed, Stage, train

SAMPLE_TOKENS = 100
EPOCHS_WORTH_A_WARNING = 2
FEW_VAL_TOKENS = 1000
RECENT_STEPS = 20  # the progress line averages over these


@dataclass(frozen=True)
class Job:
    model: ModelConfig
    recipe: Recipe
    tokenizer: Tokenizer
    rows: Rows | MixedRows
    val: dict[str, Documents]  # by the name of each set
    first_state: Callable[[Run, Rig], TrainState]
    sample_prompt: list[int]
    identity: dict[str, Any]  # the stage, its settings and its inputs: a resume must match them
    data: dict[str, Any]  # what the data was, for the record
    synthetic: bool
    warnings: list[str]
    origin: Origin | None = None  # the run that this one fine-tunes


def run_job(job: Job, out: Path, config: PretrainConfig | SftConfig) -> dict[str, Any]:
    """Trains in `out`, from where it stopped, and returns the run's result."""
    context, rank = job.model.context, config.lora.rank if isinstance(config, SftConfig) else 0

    def assemble(recipe: Recipe) -> Rig:
        batch = recipe.batch_tokens // context, context
        return Rig.assemble(job.model, config, recipe.optimizer, batch, rank)

    rig = assemble(job.recipe)  # refuses before the folder exists
    if sum(len(held_out.tokens) for held_out in job.val.values()) < FEW_VAL_TOKENS:
        few = f"Validation has under {FEW_VAL_TOKENS:,} tokens, so its loss is rough. See --val."
        job = replace(job, warnings=[*job.warnings, few])
    fixed = job.identity | {"model": asdict(job.model), "seed": config.seed}
    recorded = {"recipe": asdict(job.recipe), "data": job.data, "synthetic": job.synthetic}
    recorded["flops_per_token"] = flops_per_token(job.model)
    recorded |= job.origin.recorded() if job.origin else {}
    with start_job(out, fixed, recorded, config) as run:
        if result := finished_result(run):
            return result
        furnish(run, job.tokenizer)
        # The stored recipe, so that a rule that has changed since can't bend a resumed run.
        if (recipe := Recipe(**run.description["recipe"])) != job.recipe:
            rig = assemble(recipe)
        job = replace(job, recipe=recipe, warnings=job.warnings + rig.warnings)
        rows, own = rig.work.rows, rig.placement.own_rows(rig.work.rows)

        def feed(step: int, _: Params) -> Feed:
            return Feed(job.rows.between(step * rows + own.start, step * rows + own.stop), {})

        frozen = job.origin.frozen_for(run, rig.placement) if job.origin else {}
        stage = Stage(recipe, rig, next_token_loss, feed, lambda: job.first_state(run, rig), frozen)
        _introduce(job)
        if job.origin and not any(record["kind"] == "val" for record in run.metrics()):
            # Over all of the held-out text, like the closing validation that it is compared with.
            _evaluate(run, job, rig.model(job.origin.weights(rig.placement), job.tokenizer), 0)
        _train(run, job, stage, config)

        model = rig.model(restore_weights(run, recipe.steps, rig.placement), job.tokenizer)
        val = _evaluate(run, job, model, recipe.steps, None, config.monitor.samples)
        figures = {
            "epochs": _epochs(job, recipe.steps),
            **val,
            "warnings": job.warnings + skip_notes(run),
        }
        if job.origin:
            start = next(record for record in run.metrics() if record["kind"] == "val")
            figures |= {"start": {key: start[key] for key in val}, "data": run.description["data"]}
        return run.finish(rig.describe(rig.setups[0]) | cost_figures(run) | figures)


def _introduce(job: Job) -> None:
    recipe = job.recipe
    say(
        f"Plan: {recipe.steps:,} steps of {recipe.batch_tokens:,} tokens"
        f"{' of synthetic text' * job.synthetic}.\n"
        f"Optimizer: {recipe.optimizer} by the {recipe.rule} rule; rates × {recipe.lr_scale:.3g}, "
        f"decay {recipe.weight_decay:.3g}."
    )
    say_notes(job.warnings)


def _train(run: Run, job: Job, stage: Stage, config: PretrainConfig | SftConfig) -> None:
    steps, batch, monitor = job.recipe.steps, job.recipe.batch_tokens, config.monitor
    every = monitor.validation_interval(steps)
    recent: deque[dict[str, float]] = deque(maxlen=RECENT_STEPS)
    with Progress() as progress:
        for step, params, metrics in train(run, stage, monitor, config.system.skip_bad_steps):
            recent.append(metrics)
            loss, seconds = (statistics.fmean(m[k] for m in recent) for k in ("loss", "seconds"))
            mfu = f"MFU {share:.1%} | " if (share := stage.rig.mfu(seconds)) else ""
            progress.show(
                f"step {step:,}/{steps:,} | loss {loss:.3f} | {batch / seconds:,.0f} tokens/s | "
                f"{mfu}epoch {_epochs(job, step):.2f} | {duration(seconds * (steps - step))} left"
            )
            if every and step % every == 0 and step < steps:
                tokens = monitor.val_tokens or 16 * batch
                model = stage.rig.model(merged(params), job.tokenizer)
                _evaluate(run, job, model, step, tokens, monitor.samples)
                del model  # a whole copy of split weights must go before the next step


def _evaluate(
    run: Run,
    job: Job,
    model: TrainedModel,
    step: int,
    most_tokens: int | None = None,
    sample: bool = False,
) -> dict[str, Any]:
    each = {name: validate_each(model, held_out, most_tokens) for name, held_out in job.val.items()}
    by_set = {name: sum(documents, Likelihood()) for name, documents in each.items()}
    # Pooled without the mixture's weights, so that runs on different mixtures compare.
    val = sum(by_set.values(), Likelihood())
    figures = _val_figures(val)
    documents = [document for documents in each.values() for document in documents]
    figures["val_bpb_error"], figures["val_bpb_chance"] = bits_spread(documents, model.config)
    figures["val_documents"] = len(documents)
    figures["val_sets"] = {name: _val_figures(part) for name, part in by_set.items()}
    record = dict(figures)
    bits = "" if val.bits_per_byte is None else f", {val.bits_per_byte:.4f} bits per byte"
    say(
        f"Step {step:,}, validation on {val.tokens:,} tokens: loss {val.loss:.4f}, "
        f"perplexity {val.perplexity:.2f}{bits}"
    )
    if len(by_set) > 1:
        say("  " + "; ".join(f"{name}: loss {part.loss:.4f}" for name, part in by_set.items()))
    if sample and hosts.is_first():
        sampling = Sampling(max_tokens=SAMPLE_TOKENS, seed=step)
        reply = complete(Engine(model), [job.sample_prompt], sampling, tools=bool(job.origin))[0]
        record["sample"] = job.tokenizer.decode(job.sample_prompt[1:]) + transcript(reply)
        say(f"  {'Synthetic-text sample' if job.synthetic else 'Sample'}: {record['sample']!r}")
    run.log("final" if step == job.recipe.steps else "val", step, **record)
    return figures


def _val_figures(val: Likelihood) -> dict[str, Any]:
    return {
        "val_loss": val.loss,
        "val_perplexity": val.perplexity,
        "val_bpb": val.bits_per_byte,
        "val_tokens": val.tokens,
    }


def _epochs(job: Job, step: int) -> float:
    return job.rows.epochs(step * job.recipe.batch_tokens // job.model.context)


def summary(result: dict[str, Any], out: Path) -> str:
    before = f"{result['start']['val_loss']:.4f} → " if "start" in result else ""
    return (
        f"{out}: {result['tokens']:,} tokens ({result['epochs']:.2f} epochs, "
        f"{result['targets'] / result['tokens']:.0%} of them targets) in "
        f"{duration(result['train_seconds'])}; validation loss {before}{result['val_loss']:.4f}."
    )
