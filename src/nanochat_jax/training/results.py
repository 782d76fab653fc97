"""What a run stores beside its checkpoints: the model's files at its start, a result at its end."""

import math
import statistics
from pathlib import Path
from typing import Any

from nanochat_jax.data.tokenizer import Tokenizer
from nanochat_jax.files.storage import TOKENIZER_NAME, write_atomically
from nanochat_jax.inference.trained import trained_shapes
from nanochat_jax.model import experiments
from nanochat_jax.model.flops import flops_per_token
from nanochat_jax.model.params import parameter_counts
from nanochat_jax.runs import forecasts
from nanochat_jax.runs.folder import ARCHITECTURE, Run
from nanochat_jax.runtime import hosts
from nanochat_jax.runtime.console import duration, say
from nanochat_jax.training.plan import DevicePlan
from nanochat_jax.training.schedules import Schedule


def store_model_files(run: Run, tokenizer: Tokenizer) -> None:
    """Stores the tokenizer and any architecture file, so that the run stands alone."""
    model = run.model
    if hosts.is_first():
        if not (run.folder / TOKENIZER_NAME).exists():
            tokenizer.save(run.folder)
        if architecture := experiments.find(model):
            write_atomically(run.folder / ARCHITECTURE, architecture.source)
    say(
        f"Model: {parameter_counts(model).total():,} parameters; depth {model.depth}, width "
        f"{model.width}, context {model.context:,}, vocabulary {model.vocab_size:,}."
    )
    if rank := run.lora.rank:
        say(f"Only an adapter of rank {rank} trains: {_trained_parameters(run):,} parameters.")


def collect(
    run: Run,
    plan: DevicePlan,
    validation: dict[str, Any],
    epochs: float,
    updates_per_batch: int,
    warnings: list[str],
) -> dict[str, Any]:
    """The content of result.json, for a run that has taken its last step."""
    schedule = Schedule.of(run)
    tokens = schedule.steps * schedule.batch_tokens
    cost = flops_per_token(run.model, with_own_loss=run.description["stage"] != "rl")
    flops, parent = updates_per_batch * tokens * cost, run.description.get("parent")
    records = run.metrics()
    steps = [record for record in records if record["kind"] == "train"]
    compilations = [record for record in records if record["kind"] == "compile"]
    seconds = [record["seconds"] for record in steps]
    mfus = [record["mfu"] for record in steps if "mfu" in record]

    result = plan.describe()
    if compilations:  # the compiler may have needed a smaller micro-batch than was planned
        result |= compilations[-1].get("system", {})
    result |= {
        "parameters": parameter_counts(run.model).total(),
        "trained_parameters": _trained_parameters(run),
        "steps": schedule.steps,
        "batch_tokens": schedule.batch_tokens,
        "tokens": run.inherited("tokens") + tokens,
        "targets": sum(record["targets"] for record in steps),
        "flops": run.inherited("flops") + flops,
        "parent": parent,
        "total_tokens": tokens + (parent["tokens"] if parent else 0),
        "total_flops": flops + (parent["flops"] if parent else 0),
        "compile_seconds": compilations[0]["seconds"] if compilations else None,
        "step_seconds": statistics.median(seconds) if seconds else None,
        "train_seconds": sum(seconds),
        "mfu": statistics.median(mfus) if mfus else None,
        "synthetic": run.is_synthetic,
        "epochs": epochs,
        **_scores(validation),
        "forecast": forecasts.checked(run.description.get("forecast"), validation),
        "warnings": list(warnings),
    }
    if start := first_validation(records):
        result["start"] = _scores(start)
    if skipped := skipped_steps(records):
        listed = ", ".join(map(str, skipped))
        result["warnings"].append(f"These steps weren't finite, and were left out: {listed}.")
    return result


def summary(result: dict[str, Any], out: Path) -> str:
    """The result of pretraining or SFT in a sentence, and how any forecast of it turned out."""
    before = f"{result['start']['val_loss']:.4f} → " if "start" in result else ""
    tokens = result["steps"] * result["batch_tokens"]
    in_all = f", {result['tokens']:,} with its parent's" if result["tokens"] > tokens else ""
    forecast = f" {forecasts.describe(result['forecast'])}" if result.get("forecast") else ""
    return (
        f"{out}: {tokens:,} tokens{in_all} ({result['epochs']:.2f} epochs, "
        f"{result['targets'] / tokens:.0%} of them targets) in "
        f"{duration(result['train_seconds'])}; validation loss {before}{result['val_loss']:.4f}."
        f"{forecast}"
    )


def first_validation(records: list[dict[str, Any]]) -> dict[str, Any] | None:
    """The validation of the weights that fine-tuning started from, once that is logged."""
    for record in records:
        if record["kind"] == "val" and record["step"] == 0:
            return record
    return None


def skipped_steps(records: list[dict[str, Any]]) -> list[int]:
    return [record["step"] for record in records if record["kind"] == "skipped"]


def _scores(validation: dict[str, Any]) -> dict[str, Any]:
    """A validation's figures, without its samples of text."""
    return {key: value for key, value in validation.items() if key.startswith("val_")}


def _trained_parameters(run: Run) -> int:
    shapes = trained_shapes(run.model, run.lora.rank)
    return sum(math.prod(weight.shape) for weight in shapes.values())
