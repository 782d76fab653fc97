"""Supervised fine-tuning: a run and conversations in, a chat model out."""

import hashlib
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from nanochat_jax import checkpoints
from nanochat_jax.config import SftConfig, require
from nanochat_jax.data.chat_data import load_chat_data
from nanochat_jax.data.packing import Documents, Rows
from nanochat_jax.data.tokenizer import Tokenizer
from nanochat_jax.model.architectures import admit_for
from nanochat_jax.runs import DESCRIPTION, Run
from nanochat_jax.stages.supervised import EPOCHS_WORTH_A_WARNING, Job, run_job
from nanochat_jax.training.loop import restore_state
from nanochat_jax.training.recipe import Recipe, finetuning_recipe


def sft(
    init: Path,
    data: Sequence[Path],
    out: Path,
    config: SftConfig,
    val: Path | None = None,
    architecture: Path | None = None,
) -> dict[str, Any]:
    """Fine-tunes the run `init` into the run `out`, or resumes that, and returns its result."""
    require(bool(data), "Name at least one file of conversations with --data.")
    base = Run.open(init)
    admit_for(base, architecture)
    step, earlier = checkpoints.latest_step(init), Recipe(**base.description["recipe"])
    model, tokenizer = base.model, Tokenizer.load(init)
    conversations = load_chat_data(data, val, tokenizer, model.context)
    rows = Rows(conversations.train, model.context, config.seed)
    warnings = list(conversations.warnings)
    if step < earlier.steps:
        warnings.append(f"The first run is unfinished: using step {step:,} of {earlier.steps:,}.")
    epoch_rows = rows.rows_in_first_epoch()
    recipe = finetuning_recipe(model, config.train, earlier, epoch_rows)
    passes = recipe.steps * recipe.batch_tokens / (epoch_rows * model.context)
    if passes > EPOCHS_WORTH_A_WARNING:
        warnings.append(
            f"The conversations repeat {passes:,.1f} times. Bring more, or lower --train.steps."
        )
    fingerprint = hashlib.sha256((init / DESCRIPTION).read_bytes()).hexdigest()[:16]
    job = Job(
        model=model,
        recipe=recipe,
        tokenizer=tokenizer,
        rows=rows,
        val={"conversations": conversations.val},
        # The optimizer's moments carry over, as upstream's do.
        first_state=lambda optimizer, device: restore_state(base, step, optimizer, device),
        sample_prompt=_first_prompt(conversations.val),
        identity={
            "stage": "sft",
            "train": asdict(config.train),
            "data_fingerprint": conversations.fingerprint,
            "init": {"fingerprint": fingerprint, "step": step},
        },
        data={"sources": [path.name for path in data], **conversations.counts},
        synthetic=base.is_synthetic,
        warnings=warnings,
    )
    return run_job(job, out, config)


def _first_prompt(conversations: Documents) -> list[int]:
    assert conversations.supervised is not None
    return conversations.tokens[: conversations.supervised.argmax()].tolist()
