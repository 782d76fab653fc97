"""Loads the frozen runs that an experiment's `teachers` names, for a loss such as distillation."""

import hashlib
from typing import Any

from nanochat_jax.config import ModelConfig
from nanochat_jax.data.tokenizer import Tokenizer
from nanochat_jax.errors import require
from nanochat_jax.inference.trained import restore_weights
from nanochat_jax.model.experiments import teacher_runs
from nanochat_jax.model.objective import as_teacher
from nanochat_jax.model.params import Params
from nanochat_jax.runs import checkpoints
from nanochat_jax.runs.folder import DESCRIPTION, Run
from nanochat_jax.runtime.sharding import Placement


def identity(run: Run, step: int) -> dict[str, Any]:
    """Tells a checkpoint from any other, wherever its run is moved."""
    digest = hashlib.sha256((run.folder / DESCRIPTION).read_bytes()).hexdigest()[:16]
    return {"fingerprint": digest, "step": step}


def teacher_settings(model: ModelConfig, tokenizer: Tokenizer) -> dict[str, Any]:
    """Identifies the teachers among a run's settings, so that a resumed run can't get others."""
    identities = {}
    for name, run in teacher_runs(model).items():
        require(
            Tokenizer.load(run.folder).fingerprint == tokenizer.fingerprint,
            f"The teacher {run.folder} has another tokenizer. "
            f"Prepare the data with --tokenizer {run.folder}.",
        )
        identities[name] = identity(run, checkpoints.latest_step(run))
    return {"teachers": identities} if identities else {}


def teacher_weights(model: ModelConfig, placement: Placement) -> Params:
    """Returns their weights, named and sharded to be among the frozen ones of a step."""
    weights: Params = {}
    for name, run in teacher_runs(model).items():
        weights |= as_teacher(name, restore_weights(run, checkpoints.latest_step(run), placement))
    return weights
