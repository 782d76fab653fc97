"""The training objective of an experiment: its own `loss`, its teachers, and what its layers add.

Validation never comes here. So an experiment changes what is trained, and not how it is measured.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt32

from nanochat_jax.config import ModelConfig
from nanochat_jax.errors import require
from nanochat_jax.files.usercode import blamed_on
from nanochat_jax.model import experiments
from nanochat_jax.model.gpt import GPT, Ids, Stream
from nanochat_jax.model.kernels import Compute
from nanochat_jax.model.loss import total_nats
from nanochat_jax.model.params import TEACHER, Params, bind, buffers_of, param_shapes
from nanochat_jax.model.training_pass import (
    AUXILIARY,
    LOGGED,
    TrainingPass,
    noting_assignments,
    training_pass,
)

# Sums over a micro-batch's targets. "targets" counts them, and the others are logged as means.
Sums = dict[str, Array]
# A loss takes the model and a micro-batch. It returns the sum over the targets, not their mean.
Loss = Callable[[GPT, Any], tuple[Float[Array, ""], Sums]]


class KeyedBatch(NamedTuple):
    """A batch with a random key for each row: the run's seed, and the row's number in the run."""

    inputs: Ids
    targets: Ids
    keys: UInt32[Array, "batch 2"]


def with_keys(batch: Any, seed: int, first_row: int) -> KeyedBatch:
    rows = first_row + np.arange(len(batch.inputs))
    keys: Any = np.stack([np.full_like(rows, seed), rows], axis=1).astype(np.uint32)
    return KeyedBatch(batch.inputs, batch.targets, keys)


def row_shapes(config: ModelConfig) -> KeyedBatch:
    """Returns the shapes of a batch of one whole row, to trace a loss with."""
    ids: Any = jax.ShapeDtypeStruct((1, config.context), jnp.int32)
    keys: Any = jax.ShapeDtypeStruct((1, 2), jnp.uint32)
    return KeyedBatch(ids, ids, keys)


class Teacher:
    """A frozen model. It is called as a `GPT` is, and always runs as in evaluation."""

    def __init__(self, model: GPT) -> None:
        self._model = model

    def __call__(self, ids: Ids) -> tuple[Stream, Any]:
        with training_pass(None):
            return self._model(ids)

    def logits(self, hidden: Float[Array, "*lead width"]) -> Float[Array, "*lead vocab"]:
        with training_pass(None):
            return self._model.logits(hidden)


def next_token_loss(model: GPT, batch: Any) -> tuple[Float[Array, ""], Sums]:
    """The loss of pretraining and SFT: cross-entropy, unless an experiment has its own."""
    teachers = experiments.teacher_configs(model.built_from)
    return loss_with_teachers(teachers, model, batch)


def loss_with_teachers(
    teachers: dict[str, ModelConfig], model: GPT, batch: Any
) -> tuple[Float[Array, ""], Sums]:
    """A negative target is masked out. The teachers' weights were bound with the model's."""
    batch = jax.tree.map(jnp.asarray, batch)
    experiment = experiments.find(model.built_from)

    def loss(model: GPT, batch: Any) -> tuple[Float[Array, ""], Sums]:
        sums = {"targets": (batch.targets >= 0).sum()}
        if not (experiment and experiment.loss):
            return total_nats(model, batch.inputs, batch.targets), sums
        bound = {name: _teacher(name, config, model) for name, config in teachers.items()}
        value = experiment.loss(model, batch, experiments.options_of(model.built_from), **bound)
        what = f"{experiment.path}: the result of `loss`"
        require(isinstance(value, jax.Array), f"{what} is no array. Return each token's loss.")
        return TrainingPass(batch.targets >= 0, None).over_targets(value, what), sums

    return with_auxiliary_losses(loss, model, batch)


def with_auxiliary_losses(
    loss: Loss, model: GPT, batch: Any, is_random: bool = True
) -> tuple[Float[Array, ""], Sums]:
    """Calls `loss` in a training pass, and adds what an experiment's layers have reported."""
    experiment = experiments.find(model.built_from)
    if experiment is None:
        return loss(model, batch)
    keys = None
    if is_random:  # a batch that is only timed or compiled has no keys
        bits = getattr(batch, "keys", jnp.zeros((len(batch.targets), 2), jnp.uint32))
        keys = jax.random.wrap_key_data(bits, impl="threefry2x32")
    current = TrainingPass(jnp.asarray(batch.targets) >= 0, keys)
    with (
        blamed_on(experiment.path, only_its_lines=True),
        training_pass(current),
        noting_assignments(lambda: buffers_of(model)),
    ):
        total, sums = loss(model, batch)
    for name, value in current.totals.items():
        sums[name] = value / current.calls[name] if name.startswith(LOGGED) else value
    auxiliary = sum(value for name, value in sums.items() if name.startswith(AUXILIARY))
    return total + auxiliary, sums | {"loss": total}


def teacher_shapes(teachers: dict[str, ModelConfig]) -> dict[str, jax.ShapeDtypeStruct]:
    """Returns the shapes of the teachers' weights, named as they are among the frozen ones."""
    shapes: dict[str, jax.ShapeDtypeStruct] = {}
    for name, config in teachers.items():
        shapes |= as_teacher(name, param_shapes(config))
    return shapes


def as_teacher(name: str, weights: dict[str, Any]) -> dict[str, Any]:
    return {f"{TEACHER}{name}.{key}": value for key, value in weights.items()}


def _teacher(name: str, config: ModelConfig, student: GPT) -> Teacher:
    prefix = f"{TEACHER}{name}."
    weights: Params = {key: student.teacher_weights[prefix + key] for key in param_shapes(config)}
    compute = student.compute
    if compute.attention != "counted":  # the student's kernels may not suit its shape
        compute = Compute(compute.dtype, compute.platform)
    return Teacher(bind(config, weights, compute))
