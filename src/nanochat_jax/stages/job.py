"""What every training stage does with its run folder, at the start and at the end."""

import math
import statistics
from typing import Any

from nanochat_jax import checkpoints
from nanochat_jax.console import say
from nanochat_jax.data.tokenizer import Tokenizer
from nanochat_jax.files import TOKENIZER_NAME, write_atomically
from nanochat_jax.model import architectures
from nanochat_jax.model.counts import flops_per_token, parameter_counts
from nanochat_jax.model.stored import trained_shapes
from nanochat_jax.runs import ARCHITECTURE, RESULT, Run


def finished_result(run: Run) -> dict[str, Any] | None:
    if result := run.result():
        say(f"{run.folder} has already finished.")
        if result["steps"] not in checkpoints.saved_steps(run.folder):
            say(f"Its last checkpoint is gone. Remove {run.folder / RESULT} to train it again.")
    return result


def furnish(run: Run, tokenizer: Tokenizer) -> None:
    """Stores what the run needs to stand alone, and says what the model is."""
    model = run.model
    if not (run.folder / TOKENIZER_NAME).exists():
        tokenizer.save(run.folder)
    if own := architectures.find(model):
        write_atomically(run.folder / ARCHITECTURE, own.source)
    say(
        f"Model: {parameter_counts(model).total():,} parameters; depth {model.depth}, width "
        f"{model.width}, context {model.context:,}, vocabulary {model.vocab_size:,}."
    )
    if run.lora.rank:
        say(f"Only an adapter of rank {run.lora.rank} trains: {_trained(run):,} parameters.")


def cost_figures(run: Run, passes: int = 1) -> dict[str, Any]:
    """The size, the work and the time of a run that has taken its last step."""
    records, recipe = run.metrics(), run.description["recipe"]
    steps = [record for record in records if record["kind"] == "train"]
    tokens = recipe["steps"] * recipe["batch_tokens"]
    return {
        "parameters": parameter_counts(run.model).total(),
        "trained_parameters": _trained(run),
        "steps": recipe["steps"],
        "batch_tokens": recipe["batch_tokens"],
        "tokens": tokens,
        "targets": sum(record["targets"] for record in steps),
        "flops": passes * tokens * flops_per_token(run.model),
        "compile_seconds": next((r["seconds"] for r in records if r["kind"] == "compile"), None),
        "step_seconds": statistics.median(record["seconds"] for record in steps) if steps else None,
        "train_seconds": sum(record["seconds"] for record in steps),
        "synthetic": run.is_synthetic,
    }


def _trained(run: Run) -> int:
    return sum(math.prod(like.shape) for like in trained_shapes(run).values())
