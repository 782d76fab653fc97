"""Finds a loss that an experiment computes or defines, and that training would never read."""

import ast
import functools
import re
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.extend.core import Literal

from nanochat_jax.config import ModelConfig
from nanochat_jax.model import experiments
from nanochat_jax.model.flops import COUNTED, live_equations
from nanochat_jax.model.gpt import GPT
from nanochat_jax.model.objective import KeyedBatch, loss_with_teachers, row_shapes, teacher_shapes
from nanochat_jax.model.params import Params, arrays_of, bind, param_shapes
from nanochat_jax.runtime.eager import is_eager

LIKE_A_HOOK = re.compile("loss|optimi[sz]er|schedule|^model$|^options$", re.IGNORECASE)
LIKE_A_LOSS = re.compile("loss|aux|balanc|penalt", re.IGNORECASE)


def unread_losses(config: ModelConfig, teachers: dict[str, ModelConfig]) -> list[str]:
    """Returns a sentence for each, with its cure."""
    experiment = experiments.find(config)
    if experiment is None:
        return []
    sentences = [
        f"{experiment.path} defines `{name}`, which nothing calls. The trainer reads only "
        "`Options`, `Model`, `optimizer`, `schedule`, `loss` and `teachers`, outside any class."
        for name in _unused_definitions(experiment.source)
    ]
    if experiment.model and not is_eager():  # a trace would stop at a breakpoint
        sentences += [
            f"{experiment.path} stores {name} as it runs, and nothing reads it. Hand a loss to "
            "`add_loss`, and any other value to `log`."
            for name in _unused_values(config, teachers)
        ]
    return sentences


@functools.cache
def _unused_definitions(source: bytes) -> list[str]:
    tree = ast.parse(source)
    nodes = list(ast.walk(tree))
    used = {node.id for node in nodes if isinstance(node, ast.Name)}
    used |= {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    unused = []
    for node in nodes:
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name not in used:
            is_hook = node in tree.body and node.name in (
                "Options",
                "Model",
                *experiments.FUNCTIONS,
            )
            if LIKE_A_HOOK.search(node.name) and not is_hook:
                unused.append(node.name)
    return unused


def _unused_values(config: ModelConfig, teachers: dict[str, ModelConfig]) -> list[str]:
    """Traces a step, for what layers leave on themselves (as `sow` does) to no effect on it."""
    names: list[str] = []

    def traced(params: Params, batch: KeyedBatch) -> Any:
        model = bind(config, params, COUNTED)
        before = _held_by(model)
        objective, _ = loss_with_teachers(teachers, model, batch)
        stored = []
        for name, value in _held_by(model).items():
            for array in jax.tree.leaves(value) if value is not before.get(name) else ():
                is_like_a_loss = LIKE_A_LOSS.search(name) or jnp.ndim(array) == 0
                if "loss" in name or (name not in before and is_like_a_loss):  # or else a buffer
                    names.append(name)
                    stored.append(array)
        return objective, stored

    shapes = param_shapes(config) | teacher_shapes(teachers)
    jaxpr = jax.make_jaxpr(traced)(shapes, row_shapes(config)).jaxpr
    objective, *stored = jaxpr.outvars
    read = {
        value
        for step in live_equations(jaxpr, [objective])
        for value in step.invars
        if not isinstance(value, Literal)
    }
    pairs = zip(names, stored, strict=True)
    unread = (name for name, value in pairs if isinstance(value, Literal) or value not in read)
    return list(dict.fromkeys(unread))


def _held_by(model: GPT) -> dict[str, Any]:
    """Flax takes a traced array in an attribute for a setting, which is no leaf of the model."""
    held = arrays_of(model)
    for path, module in nnx.iter_graph(model):
        for name, value in vars(module).items() if isinstance(module, nnx.Module) else ():
            if isinstance(value, jax.Array):
                held[".".join(map(str, (*path, name)))] = value
    return held
