"""Supervised fine-tuning (SFT): a run and conversations in, a chat model out.

It is next-token prediction, as in pretraining, but only the assistant's tokens are targets.
"""

from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from nanochat_jax.config import SftConfig
from nanochat_jax.data.packing import Documents, Rows
from nanochat_jax.inference.trained import tokenizer_of
from nanochat_jax.model.flops import flops_per_token
from nanochat_jax.runs.folder import READER_VERSION, has_legacy_reader
from nanochat_jax.runs.start import finished_result
from nanochat_jax.runtime.console import say
from nanochat_jax.tasks.chat_data import describe, load_chat_data
from nanochat_jax.training.finetuning import InitCheckpoint, experiment_file
from nanochat_jax.training.pretrain import announce, next_token_stage
from nanochat_jax.training.recipe import EPOCHS_WORTH_A_WARNING, sft_row_length, sft_schedule
from nanochat_jax.training.teachers import teacher_settings
from nanochat_jax.training.trainer import set_up, train
from nanochat_jax.training.validation import TextValidation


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
    checkpoint = InitCheckpoint.open(init, experiment_file(config, architecture), config.options)
    model_config = checkpoint.model
    tokenizer = tokenizer_of(checkpoint.run)
    length = sft_row_length(model_config, config.train, checkpoint.pretraining)
    conversations = load_chat_data(data, val, tokenizer, length, task_data, has_legacy_reader(out))
    say(describe(conversations.counts))
    rows = Rows(conversations.train, length, config.seed)
    rows_per_epoch = rows.rows_in_first_epoch()
    schedule = sft_schedule(
        model_config,
        config.train,
        checkpoint.pretraining,
        rows_per_epoch,
        is_lora=config.lora.rank > 0,
    )

    warnings = conversations.warnings + checkpoint.warnings
    if length < model_config.context and (
        conversations.counts["cut"] or conversations.counts["dropped"]
    ):
        warnings.append(
            f"A training row has {length:,} tokens, of the model's {model_config.context:,}. "
            "--train.row-length makes it longer, which takes more memory."
        )
    passes = schedule.steps * schedule.batch_tokens / (rows_per_epoch * length)
    if passes > EPOCHS_WORTH_A_WARNING:
        warnings.append(
            f"The conversations repeat {passes:,.1f} times. Bring more, or lower --train.steps."
        )

    settings = {
        "stage": "sft",
        "train": asdict(config.train),
        "data_fingerprint": conversations.fingerprint,
        **checkpoint.settings(config.lora),
        "model": asdict(model_config),
        "seed": config.seed,
        **teacher_settings(model_config, tokenizer),
    }
    record = {
        "recipe": schedule.stored(),
        "data": conversations.counts,
        "synthetic": checkpoint.run.is_synthetic,
        "flops_per_token": flops_per_token(model_config),
        "pretraining": checkpoint.pretraining.stored(),
        "parent": checkpoint.parent,
        "row_length": length,
        "lists_tools": tokenizer.lists_tools or conversations.lists_tools,
        "reader_version": READER_VERSION,
    }
    with set_up(out, config, tokenizer, settings, record) as (run, plan):
        if result := finished_result(run):
            return result
        announce(run)

        prompt = _first_prompt(next(iter(conversations.val.values())))
        validation = TextValidation(run, plan, tokenizer, conversations.val, prompt, config.monitor)
        stage = next_token_stage(
            run, plan, rows, validation, lambda: checkpoint.initial_state(run, plan), warnings
        )
        stage = replace(
            stage,
            starting_weights=lambda: checkpoint.weights(plan.placement),
            frozen=stage.frozen | checkpoint.frozen_weights(run, plan.placement),
        )
        result = train(run, plan, stage, config.monitor, config.system.skip_bad_steps)
        return run.finish(result | {"data": run.description["data"]})


def _first_prompt(conversations: Documents) -> list[int]:
    """The tokens of the first conversation, up to the assistant's first reply."""
    assert conversations.supervised is not None
    return conversations.tokens[: conversations.supervised.argmax()].tolist()
