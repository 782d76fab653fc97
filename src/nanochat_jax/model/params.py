"""Weights as a flat dictionary by dotted name, which is how they are trained and stored."""

import functools
from collections import Counter
from fnmatch import fnmatchcase
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array

from nanochat_jax.config import ModelConfig
from nanochat_jax.errors import UserError, require
from nanochat_jax.files.usercode import blamed_on
from nanochat_jax.model import architectures
from nanochat_jax.model.gpt import GPT
from nanochat_jax.model.kernels import PLAIN, Compute
from nanochat_jax.model.layers import SCALE, attach_adapters
from nanochat_jax.model.probes import name_modules

Params = dict[str, Array]


def init_params(config: ModelConfig, seed: int | Array) -> Params:
    return _init(config, jax.random.key(seed))


def param_shapes(config: ModelConfig) -> dict[str, jax.ShapeDtypeStruct]:
    """The shape of every weight, without making any."""
    _, names, shapes = _skeleton(config, PLAIN)
    return dict(zip(names, shapes, strict=True))


def bind(config: ModelConfig, params: Params, compute: Compute = PLAIN) -> GPT:
    """The model with these weights. Call it inside a compiled function, where it costs nothing."""
    structure, names, _ = _skeleton(config, compute)
    model = jax.tree.unflatten(structure, [params[name] for name in names])
    if SCALE in params:
        attach_adapters(model, params)
    return model


@functools.partial(jax.jit, static_argnums=0)
def _init(config: ModelConfig, key: Array) -> Params:
    return _by_name(_build(config, jnp.dtype("float32"), nnx.Rngs(params=key)))


@functools.cache
def _skeleton(config: ModelConfig, compute: Compute) -> tuple[Any, list[str], list[Any]]:
    model = jax.eval_shape(lambda: _build(config, jnp.dtype(compute.dtype), nnx.Rngs(params=0)))
    model.set_attributes(compute=compute)
    name_modules(model)
    shapes = _by_name(model)
    return jax.tree.structure(model), list(shapes), list(shapes.values())


def _build(config: ModelConfig, dtype: DTypeLike, rngs: nnx.Rngs) -> GPT:
    if not (own := architectures.find(config)):
        return GPT(config, dtype, rngs)
    with blamed_on(own.path):
        model = own.model(config, dtype, rngs)
    for path, held in nnx.iter_graph(model):
        require(
            isinstance(held, nnx.Param) or not isinstance(held, nnx.Variable | jax.Array),
            f"{own.path}: the model holds {'.'.join(map(str, path))}, which is no nnx.Param. "
            "It can keep only weights, so make it one, or compute it in __call__.",
        )
    return model


def _by_name(model: GPT) -> dict[str, Any]:
    # The last part of each path is the `.value` inside an nnx.Param.
    return {
        jax.tree_util.keystr(path[:-1], simple=True, separator="."): leaf
        for path, leaf in jax.tree.leaves_with_path(model)
    }


# Parameter groups, counts and FLOPs, all read off the parameter tree.

GROUPS = {
    "matrices": ["blocks.*.kernel"],
    "head": ["head.kernel"],
    "embedding": ["embedding.table"],
    "value_tables": ["*.table"],
    "resid_scales": ["resid_scales", "*gain", "*bias"],
    "x0_scales": ["x0_scales"],
    "smear_backout": ["smear_gate.kernel", "smear_scale", "backout_scale"],
}


def group_of(name: str) -> str:
    for group, patterns in GROUPS.items():
        if any(fnmatchcase(name, pattern) for pattern in patterns):
            return group
    raise UserError(
        f"The parameter {name} fits no optimizer group. Make it a Linear inside a block or a "
        f"Table, end its name in gain or bias, or add it to GROUPS in {__name__}."
    )


def parameter_counts(config: ModelConfig) -> Counter[str]:
    """The number of weights in each group, padding included."""
    counts: Counter[str] = Counter()
    for name, shape in param_shapes(config).items():
        require(
            group_of(name) != "matrices" or shape.ndim == 2,
            f"{name} has the shape {shape.shape}, and Muon takes matrices. Split it into Linears.",
        )
        counts[group_of(name)] += shape.size
    return counts


def scaling_parameters(config: ModelConfig) -> int:
    """The weights that nanochat sets the horizon by: the layers' matrices and the head."""
    counts = parameter_counts(config)
    return counts["matrices"] + counts["head"]


def flops_per_token(config: ModelConfig) -> int:
    """Forward and backward: 6 for each weight in a product, and attention over each window."""
    weights = sum(s.size for name, s in param_shapes(config).items() if name.endswith(".kernel"))
    keys = sum(config.window(layer) for layer in range(config.depth))
    return 6 * weights + 12 * config.heads * config.head_dim * keys
