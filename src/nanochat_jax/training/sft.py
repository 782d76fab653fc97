"""Supervised fine-tuning: a run and conversations in, a chat model out."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from nanochat_jax.config import SftConfig
from nanochat_jax.data.packing import Documents, Rows
from nanochat_jax.data.tokenizer import Tokenizer
from nanochat_jax.runtime.console import say
from nanochat_jax.tasks.chat_data import describe, load_chat_data
from nanochat_jax.training.finetuning import Origin
from nanochat_jax.training.recipe import finetuning_recipe
from nanochat_jax.training.supervised import EPOCHS_WORTH_A_WARNING, Job, run_job


def sft(
    init: Path,
    data: Sequence[str | Path],
    out: Path,
    config: SftConfig,
    val: Path | None = None,
    architecture: Path | None = None,
    task_data: Path | None = None,
) -> dict[str, Any]:
    """Fine-tunes the run `init` into the run `out`, or resumes that, and returns its result.

    Each of `data` is a task, a file, a folder or the preset "nanochat", with "=WEIGHT" or without.
    """
    origin = Origin.open(init, architecture)
    model, tokenizer = origin.run.model, Tokenizer.load(init)
    conversations = load_chat_data(data, val, tokenizer, model.context, task_data)
    say(describe(conversations.counts))
    rows = Rows(conversations.train, model.context, config.seed)
    warnings = conversations.warnings + origin.warnings
    epoch_rows = rows.rows_in_first_epoch()
    recipe = finetuning_recipe(model, config, origin.pretraining, epoch_rows)
    passes = recipe.steps * recipe.batch_tokens / (epoch_rows * model.context)
    if passes > EPOCHS_WORTH_A_WARNING:
        warnings.append(
            f"The conversations repeat {passes:,.1f} times. Bring more, or lower --train.steps."
        )
    job = Job(
        model=model,
        recipe=recipe,
        tokenizer=tokenizer,
        rows=rows,
        val=conversations.val,
        first_state=origin.first_state,
        origin=origin,
        sample_prompt=_first_prompt(next(iter(conversations.val.values()))),
        identity={
            "stage": "sft",
            "train": asdict(config.train),
            "data_fingerprint": conversations.fingerprint,
            **origin.identity(config.lora),
        },
        data=conversations.counts,
        synthetic=origin.run.is_synthetic,
        warnings=warnings,
    )
    return run_job(job, out, config)


def _first_prompt(conversations: Documents) -> list[int]:
    assert conversations.supervised is not None
    return conversations.tokens[: conversations.supervised.argmax()].tolist()
