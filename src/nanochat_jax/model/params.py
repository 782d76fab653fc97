"""Weights as a flat dictionary by dotted name, which is how they are trained and stored."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array

from nanochat_jax.config import ModelConfig, require
from nanochat_jax.model import architectures
from nanochat_jax.model.gpt import GPT

Params = dict[str, Array]


def init_params(config: ModelConfig, seed: int) -> Params:
    return _init(config, jax.random.key(seed))


def param_shapes(config: ModelConfig) -> dict[str, jax.ShapeDtypeStruct]:
    """The shape of every weight, without making any."""
    _, names, shapes = _skeleton(config, jnp.dtype("float32"))
    return dict(zip(names, shapes, strict=True))


def bind(config: ModelConfig, params: Params, dtype: DTypeLike = "float32") -> GPT:
    """The model with these weights. Call it inside a compiled function, where it costs nothing."""
    structure, names, _ = _skeleton(config, jnp.dtype(dtype))
    return jax.tree.unflatten(structure, [params[name] for name in names])


@functools.partial(jax.jit, static_argnums=0)
def _init(config: ModelConfig, key: Array) -> Params:
    return _by_name(_build(config, jnp.dtype("float32"), nnx.Rngs(params=key)))


@functools.cache
def _skeleton(config: ModelConfig, dtype: DTypeLike) -> tuple[Any, list[str], list[Any]]:
    model = jax.eval_shape(lambda: _build(config, dtype, nnx.Rngs(params=0)))
    shapes = _by_name(model)
    return jax.tree.structure(model), list(shapes), list(shapes.values())


def _build(config: ModelConfig, dtype: DTypeLike, rngs: nnx.Rngs) -> GPT:
    if own := architectures.find(config):
        with architectures.blamed_on(own.path):
            return own.model(config, dtype, rngs)
    return GPT(config, dtype, rngs)


def _by_name(model: GPT) -> dict[str, Any]:
    weights = {}
    for path, held in jax.tree.leaves_with_path(model, lambda x: isinstance(x, nnx.Variable)):
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        require(
            isinstance(held, nnx.Param),
            f"The model holds {name}, which is no nnx.Param, and every array in it is trained. "
            "Make it one, or compute it in __call__.",
        )
        weights[name] = jax.tree.leaves(held)[0]
    return weights
