"""Fits any optax transformation from an experiment's `optimizer` into the trainer."""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from nanochat_jax.config import ModelConfig
from nanochat_jax.errors import require
from nanochat_jax.files.usercode import blamed_on
from nanochat_jax.model import experiments

ALL = "*"  # stands for every group, where the file gives one optimizer for all the weights


def own_optimizers(model: ModelConfig) -> dict[str, optax.GradientTransformationExtraArgs]:
    """Returns the experiment's optimizers by group. Their updates already have their own rates."""
    experiment = experiments.find(model)
    if not (experiment and experiment.optimizer):
        return {}
    with blamed_on(experiment.path):
        given = experiment.optimizer(experiments.options_of(model))
    by_group = given if isinstance(given, dict) else {ALL: given}
    for optimizer in by_group.values():
        require(
            hasattr(optimizer, "init") and hasattr(optimizer, "update"),
            f"{experiment.path}: `optimizer` must return an optax transformation, such as "
            f"optax.lion(3e-4), or a dictionary of them by group. It gave {optimizer!r:.60}.",
        )
    return {group: _storable(given, experiment.path) for group, given in by_group.items()}


def _storable(optimizer: Any, path: Path) -> optax.GradientTransformationExtraArgs:
    """Keeps the optimizer's state as plain arrays by name, which a checkpoint can hold.

    Stock states also have random keys and empty arrays in them, or nothing at all. Their types may
    change at the first update, which a compiled step doesn't allow.
    """
    takes_loss = isinstance(optimizer, optax.GradientTransformationExtraArgs)

    def init(params: Any) -> dict[str, Array]:
        with blamed_on(path):
            return _as_arrays(optimizer.init(params))

    def update(grads: Any, arrays: dict[str, Array], params: Any, *, loss: Any, **_: Any) -> Any:
        def restored(place: Any, like: jax.ShapeDtypeStruct) -> Array:
            if jax.dtypes.issubdtype(like.dtype, jax.dtypes.prng_key):
                return jax.random.wrap_key_data(arrays[_name(place)])
            return arrays[_name(place)] if like.size else jnp.zeros(like.shape, like.dtype)

        with blamed_on(path):
            state = jax.tree.map_with_path(restored, jax.eval_shape(optimizer.init, params))
            extra = {"value": loss} if takes_loss else {}
            updates, state = optimizer.update(grads, state, params, **extra)
        new = _as_arrays(state)
        return updates, {name: new[name].astype(old.dtype) for name, old in arrays.items()}

    return optax.GradientTransformationExtraArgs(init, update)


def _as_arrays(state: Any) -> dict[str, Array]:
    arrays = {"own": jnp.zeros((), jnp.int32)}  # Orbax can't save an empty dictionary
    for place, leaf in jax.tree.leaves_with_path(state):
        array = jnp.asarray(leaf)
        if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
            array = jax.random.key_data(array)
        if array.size:
            arrays[_name(place)] = array.astype(array.dtype)  # which drops a weak type
    return arrays


def _name(place: Any) -> str:
    return "own." + jax.tree_util.keystr(place, simple=True, separator=".")
