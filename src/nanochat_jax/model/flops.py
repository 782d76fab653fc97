"""Counts the FLOPs of training on one token, forward and backward.

nanochat's model has a formula. An experiment's is traced, and every product of matrices in its
loss is counted, so that a shared layer counts at each use and an expert only for its own tokens.
As in the formula, work on single numbers (norms, activations, lookups) counts for nothing.
"""

import functools
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params

from nanochat_jax.config import ModelConfig
from nanochat_jax.errors import require
from nanochat_jax.model import experiments
from nanochat_jax.model.kernels import Compute
from nanochat_jax.model.loss import total_nats
from nanochat_jax.model.objective import (
    KeyedBatch,
    next_token_loss,
    row_shapes,
    teacher_shapes,
    with_auxiliary_losses,
)
from nanochat_jax.model.params import Params, bind, param_shapes, trained_names
from nanochat_jax.runtime.eager import is_eager

COUNTED = Compute(platform="tpu", attention="counted")  # plain matmuls, and whole windows


def flops_per_token(config: ModelConfig, with_own_loss: bool = True) -> int:
    """Without `with_own_loss`, an experiment's `loss` and its teachers are left out, as in RL."""
    experiment = experiments.find(config)
    is_own = experiment and (experiment.model or (experiment.loss and with_own_loss))
    if is_own and not is_eager():  # a trace would stop at a breakpoint, with no values to show
        return round(_traced_flops(config, with_own_loss) / config.context)
    return _by_formula(config)


@functools.cache
def _by_formula(config: ModelConfig) -> int:
    """6 for each weight in a matmul, and the attention over each layer's window."""
    shapes = param_shapes(config)
    weights = sum(shape.size for name, shape in shapes.items() if name.endswith(".kernel"))
    keys = sum(config.window(layer) for layer in range(config.depth))
    return 6 * weights + 12 * config.heads * config.head_dim * keys


@contextmanager
def flops_share(share: float) -> Iterator[None]:
    """Counts only this share of the block's FLOPs, for code that masks what a kernel would skip."""
    require(0 <= share <= 1, f"flops_share takes a number from 0 to 1, not {share}.")
    with jax.named_scope(f"flops_share_{share:.12f}"):
        yield


def live_equations(jaxpr: Jaxpr, results: list[Any], up_to: str = "") -> list[JaxprEqn]:
    """Returns in order the operations that these values depend on, back to any named `up_to`."""
    needed = {value for value in results if not isinstance(value, Literal)}
    live = []
    for equation in reversed(jaxpr.eqns):
        if needed.intersection(equation.outvars) and equation.primitive.name != up_to:
            needed.update(value for value in equation.invars if not isinstance(value, Literal))
            live.append(equation)
    return live[::-1]


@functools.cache
def _traced_flops(config: ModelConfig, with_own_loss: bool) -> float:
    def cross_entropy(model: Any, batch: KeyedBatch) -> Any:
        return total_nats(model, batch.inputs, batch.targets), {}

    def objective(trained: Params, frozen: Params, batch: KeyedBatch) -> Any:
        model = bind(config, trained | frozen, COUNTED)
        if with_own_loss:
            return next_token_loss(model, batch)[0]
        return with_auxiliary_losses(cross_entropy, model, batch, is_random=False)[0]

    frozen = param_shapes(config)
    trained = {name: frozen.pop(name) for name in trained_names(config)}
    if with_own_loss:
        frozen |= teacher_shapes(experiments.teacher_configs(config))
    jaxpr = jax.make_jaxpr(objective)(trained, frozen, row_shapes(config)).jaxpr
    return _count(jaxpr, [index < len(trained) for index in range(len(jaxpr.invars))])


def _count(jaxpr: Jaxpr, inputs_learn: list[bool]) -> float:
    """A product counts once for the forward pass, and once for each operand with a gradient."""
    learning = {value for value, learns in zip(jaxpr.invars, inputs_learn, strict=True) if learns}
    reached = set(map(id, live_equations(jaxpr, list(jaxpr.outvars), up_to="stop_gradient")))
    total = 0.0
    for equation in live_equations(jaxpr, list(jaxpr.outvars)):
        learns = [not isinstance(value, Literal) and value in learning for value in equation.invars]
        if id(equation) not in reached:  # by the backward pass
            learns = [False] * len(learns)
        if any(learns):
            floats = (v for v in equation.outvars if jnp.issubdtype(v.aval.dtype, jnp.inexact))  # type: ignore[attr-defined]
            learning.update(floats)
        flops = _product_flops(equation) * (1 + sum(learns)) + _inner_flops(equation, learns)
        shares = re.findall(r"flops_share_([\d.]+)", str(equation.source_info.name_stack))
        total += flops * math.prod(map(float, shares))
    return total


def _inner_flops(equation: JaxprEqn, learns: list[bool]) -> float:
    """Counts the programs inside a call, a scan or a choice. A `while` loop counts one turn."""
    name = equation.primitive.name
    if name == "scan":  # a state that starts from zeros has a gradient from the second turn on
        learns = [any(learns)] * len(learns)
    counts = []
    for inner in jaxprs_in_params(equation.params):
        count = len(inner.invars)
        counts.append(_count(inner, learns if count == len(learns) else [any(learns)] * count))
    if name == "cond":
        return max(counts)
    return sum(counts) * (equation.params["length"] if name == "scan" else 1)


def _product_flops(equation: JaxprEqn) -> int:
    """Two for each term of each sum: a multiplication and an addition."""
    name, params = equation.primitive.name, equation.params
    if name not in ("dot_general", "ragged_dot_general", "conv_general_dilated"):
        return 0
    left, right, result = (v.aval.shape for v in (*equation.invars[:2], equation.outvars[0]))  # type: ignore[attr-defined]
    if name == "conv_general_dilated":
        terms = math.prod(right) // right[params["dimension_numbers"].rhs_spec[0]]
    else:
        ragged = params.get("ragged_dot_dimension_numbers")
        (summed, _), _ = ragged.dot_dimension_numbers if ragged else params["dimension_numbers"]
        terms = math.prod(left[axis] for axis in summed)
    return 2 * math.prod(result) * terms
