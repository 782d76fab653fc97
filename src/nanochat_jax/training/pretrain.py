"""Pretraining: prepared text in, a base model out."""

import functools
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from nanochat_jax.config import PretrainConfig
from nanochat_jax.data.mixture import MixedRows, Mixture
from nanochat_jax.model.architectures import load_architecture
from nanochat_jax.model.params import init_params
from nanochat_jax.runs.folder import Run
from nanochat_jax.runtime.devices import select_devices
from nanochat_jax.training.parallel import Rig
from nanochat_jax.training.recipe import pretraining_recipe
from nanochat_jax.training.setup import TrainState
from nanochat_jax.training.supervised import EPOCHS_WORTH_A_WARNING, Job, run_job


def pretrain(
    data: Path | Sequence[str | Path], out: Path, config: PretrainConfig
) -> dict[str, Any]:
    """Trains a new model into the run `out`, or resumes it, and returns its result.

    `data` is a folder of prepared data, or a mixture: a list of them, each as "DIR=WEIGHT".
    """
    mixture = Mixture.open([data] if isinstance(data, str | Path) else data)
    tokenizer = mixture.tokenizer
    model = load_architecture(config.model).resolve(tokenizer.vocab_size)
    select_devices(config.device)
    recipe = pretraining_recipe(model, config.train)

    def first_state(_: Run, rig: Rig) -> TrainState:
        return rig.fresh_state(functools.partial(init_params, model), np.uint32(config.seed))

    warnings = []
    passes = mixture.passes(recipe.steps * recipe.batch_tokens)
    if passes > EPOCHS_WORTH_A_WARNING:
        warnings.append(
            f"The horizon takes {passes:,.1f} passes over a set of training tokens, so the data "
            "repeats. Prepare more text, or lower --train.tokens."
        )
    job = Job(
        model=model,
        recipe=recipe,
        tokenizer=tokenizer,
        rows=MixedRows(mixture, model.context, config.seed),
        val={name: part.data.val for name, part in zip(mixture.names, mixture.parts, strict=True)},
        first_state=first_state,
        sample_prompt=[tokenizer.control.bos],
        identity={
            "stage": "pretrain",
            "train": asdict(config.train),
            "data_fingerprint": mixture.fingerprint,
        },
        data=mixture.describe(),
        synthetic=mixture.is_synthetic,
        warnings=warnings,
    )
    return run_job(job, out, config)
