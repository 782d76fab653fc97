"""Pretraining: prepared text in, a base model out."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import jax
import optax

from nanochat_jax.config import PretrainConfig
from nanochat_jax.data.packing import Rows
from nanochat_jax.data.store import PreparedData
from nanochat_jax.devices import select_device
from nanochat_jax.model.params import init_params
from nanochat_jax.stages.supervised import EPOCHS_WORTH_A_WARNING, Job, run_job
from nanochat_jax.training.recipe import pretraining_recipe
from nanochat_jax.training.step import TrainState


def pretrain(data: Path, out: Path, config: PretrainConfig) -> dict[str, Any]:
    """Trains a new model into the run `out`, or resumes it, and returns its result."""
    prepared = PreparedData.open(data)
    manifest, tokenizer = prepared.manifest, prepared.tokenizer
    model = config.model.resolve(tokenizer.vocab_size)
    select_device(config.device)
    recipe = pretraining_recipe(model, config.train)

    def first_state(optimizer: optax.GradientTransformation, device: jax.Device) -> TrainState:
        with jax.default_device(device):
            params = init_params(model, config.seed)
            return TrainState(params, jax.jit(optimizer.init)(params))

    warnings = []
    passes = recipe.steps * recipe.batch_tokens / manifest["train"]["tokens"]
    if passes > EPOCHS_WORTH_A_WARNING:
        warnings.append(
            f"The horizon is {passes:,.1f} times the {manifest['train']['tokens']:,} training "
            "tokens, so the data repeats. Prepare more text, or lower --train.tokens."
        )
    job = Job(
        model=model,
        recipe=recipe,
        tokenizer=tokenizer,
        rows=Rows(prepared.train, model.context, config.seed),
        val=prepared.val,
        first_state=first_state,
        sample_prompt=[tokenizer.control.bos],
        identity={
            "stage": "pretrain",
            "train": asdict(config.train),
            "data_fingerprint": manifest["fingerprint"],
        },
        data={key: manifest[key] for key in ("sources", "train", "val")},
        synthetic=manifest["synthetic"],
        warnings=warnings,
    )
    return run_job(job, out, config)
