"""LoRA, low-rank adaptation (Hu et al. 2021): a frozen matrix W acts as W + scale · down · up.

An adapted model is still one flat dictionary: the frozen weights, SCALE, and the two factors under
the name of each `Linear`. `bind` takes it as it is, and `merge_adapter` turns it into plain
weights.
"""

import math

import jax
import jax.numpy as jnp

from nanochat_jax.config import ModelConfig
from nanochat_jax.model.layers import DOWN, SCALE, UP, linears
from nanochat_jax.model.params import Params, bind, param_shapes


def adapter_shapes(config: ModelConfig, rank: int) -> dict[str, jax.ShapeDtypeStruct]:
    """Returns the shapes of the factors, for every `Linear` but the tiny gates.

    That includes the head. Without it, a base model couldn't learn to write the control tokens,
    which it has never seen and so can't tell apart.
    """
    weights = param_shapes(config)
    shapes = {}
    for name in linears(bind(config, weights)):  # type: ignore[arg-type]
        is_stored = f"{name}.kernel" in weights  # a tied layer shares another's factors
        if is_stored and not name.endswith(("value_gate", "smear_gate")):
            inputs, outputs = weights[f"{name}.kernel"].shape
            shapes[name + DOWN] = jax.ShapeDtypeStruct((inputs, rank), jnp.float32)
            shapes[name + UP] = jax.ShapeDtypeStruct((rank, outputs), jnp.float32)
    return shapes


@jax.jit(static_argnums=(0, 1))
def init_adapter(config: ModelConfig, rank: int, key: jax.Array) -> Params:
    """Returns new factors. `up` is 0, so the adapted model starts as the frozen one."""
    adapter = {}
    for index, (name, factor) in enumerate(adapter_shapes(config, rank).items()):
        if name.endswith(UP):
            adapter[name] = jnp.zeros(factor.shape)
        else:
            noise = jax.random.normal(jax.random.fold_in(key, index), factor.shape)
            adapter[name] = noise / math.sqrt(factor.shape[0])
    return adapter


def unadapted(params: Params) -> Params:
    """Returns the frozen weights alone, without the adapter."""
    return {name: value for name, value in params.items() if not name.endswith((DOWN, UP, SCALE))}


def merge_adapter(params: Params) -> Params:
    """Returns plain weights that compute the same. Those without an adapter stay as they are."""
    weights = unadapted(params)
    adapted = [name.removesuffix(UP) for name in params if name.endswith(UP)]
    for name in adapted:
        change = jnp.matmul(params[name + DOWN], params[name + UP], precision="highest")
        weights[f"{name}.kernel"] += params[SCALE] * change
    return weights
