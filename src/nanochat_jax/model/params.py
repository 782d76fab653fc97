"""The model's parameters, as a flat dictionary by dotted name: how they are trained and stored.

`init_params` makes them, and `bind` puts them into a model that can be called. Each has a role,
which is its group in the optimizer. A tied weight stands in the dictionary once, under its first
name, and a buffer stands there too, though no optimizer touches it.
"""

import functools
from collections import Counter
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array

from nanochat_jax.config import ModelConfig
from nanochat_jax.errors import require
from nanochat_jax.files.usercode import blamed_on
from nanochat_jax.model import experiments
from nanochat_jax.model.gpt import GPT
from nanochat_jax.model.kernels import PLAIN, Compute
from nanochat_jax.model.layers import SCALE, attach_adapters
from nanochat_jax.model.probes import name_modules
from nanochat_jax.model.quantization import dequantized
from nanochat_jax.model.training_pass import KeyedDropout

Params = dict[str, Array]
Weights = TypeVar("Weights", bound=nnx.Module | nnx.Param)

# nanochat's groups. A weight that declares no role is in the first whose pattern matches its name.
GROUPS = {
    "matrices": ["blocks.*.kernel"],
    "head": ["head.kernel"],
    "embedding": ["embedding.table"],
    "value_tables": ["*.table", "*.embedding"],
    "resid_scales": ["resid_scales", "*gain", "*bias"],
    "x0_scales": ["x0_scales"],
    "smear_backout": ["smear_gate.kernel", "smear_scale", "backout_scale"],
}
VECTORS, BUFFERS = "vectors", "buffers"  # any other weight, and what isn't trained
LEAST_MATRIX_SIDE = 16  # a thinner array, such as a convolution's taps, is a few vectors
TEACHER = "teachers."  # starts the names of a teacher's weights, among a run's frozen ones


class _Skeleton(NamedTuple):
    """All that is known of a model without its weights."""

    structure: Any
    names: dict[str, str]  # for each leaf in order, its own name and that of its parameter
    shapes: dict[str, jax.ShapeDtypeStruct]
    roles: dict[str, str]


def with_role(weights: Weights, role: str) -> Weights:
    """Declares the role of an `nnx.Param`, or of every one in a module, and returns that."""
    for _, node in nnx.iter_graph([weights]):
        if isinstance(node, nnx.Param):
            node.set_metadata(role=role)
    return weights


def init_params(config: ModelConfig, seed: int | Array) -> Params:
    """Returns the weights of a new model, in float32."""
    return _init(config, jax.random.key(seed))


def param_shapes(config: ModelConfig) -> dict[str, jax.ShapeDtypeStruct]:
    """Returns the shape of every weight, without making any."""
    return dict(_skeleton(config, PLAIN).shapes)


def roles(config: ModelConfig) -> dict[str, str]:
    """Returns the role of every weight."""
    return _skeleton(config, PLAIN).roles


def trained_names(config: ModelConfig) -> list[str]:
    return [name for name, role in roles(config).items() if role != BUFFERS]


def stored_names(config: ModelConfig) -> dict[str, str]:
    """Returns the parameter that each of the model's names stands for. Only ties differ."""
    return _skeleton(config, PLAIN).names


def bind(config: ModelConfig, params: Params, compute: Compute = PLAIN) -> GPT:
    """Returns the model with these weights. Call it in a compiled function, where it is free."""
    skeleton = _skeleton(config, compute)
    leaves = [dequantized(name, params[name]) for name in skeleton.names.values()]
    model = jax.tree.unflatten(skeleton.structure, leaves)
    if SCALE in params:
        attach_adapters(model, params, skeleton.names)
    if teachers := {name: value for name, value in params.items() if name.startswith(TEACHER)}:
        model.teacher_weights = nnx.data(teachers)
    return model


def buffers_of(model: GPT) -> dict[tuple[str, str], Array]:
    """Returns a bound model's buffers as they are now, by their stored name and their place."""
    by_role, stored = roles(model.built_from), stored_names(model.built_from)
    if BUFFERS not in by_role.values():
        return {}
    places = {place: x for place, x in arrays_of(model).items() if place in stored}
    return {(stored[p], p): x for p, x in places.items() if by_role[stored[p]] == BUFFERS}


def arrays_of(model: GPT) -> dict[str, Any]:
    """Returns everything that a model holds, by dotted name."""
    return {
        name: leaf.get_value() if isinstance(leaf, nnx.Variable) else leaf
        for name, leaf in _leaves(model).items()
    }


def group_of(name: str) -> str | None:
    """Returns the group that a weight's name puts it in, if any."""
    for group, patterns in GROUPS.items():
        if any(fnmatchcase(name, pattern) for pattern in patterns):
            return group
    return None


def parameter_counts(config: ModelConfig) -> Counter[str]:
    """Returns the number of trained weights in each group, padding included."""
    skeleton = _skeleton(config, PLAIN)
    counts: Counter[str] = Counter()
    for name in trained_names(config):
        counts[skeleton.roles[name]] += skeleton.shapes[name].size
    return counts


def scaling_parameters(config: ModelConfig) -> int:
    """Counts the weights that nanochat sets the horizon by: the layers' matrices and the head.

    A group of an experiment's own counts too.
    """
    counts = parameter_counts(config)
    left_out = {*GROUPS, VECTORS} - {"matrices", "head"}
    return sum(count for group, count in counts.items() if group not in left_out)


@functools.partial(jax.jit, static_argnums=0)
def _init(config: ModelConfig, key: Array) -> Params:
    arrays = arrays_of(_build(config, jnp.dtype("float32"), key))
    return {name: arrays[name] for name in param_shapes(config)}


@functools.cache
def _skeleton(config: ModelConfig, compute: Compute) -> _Skeleton:
    names: dict[str, str] = {}
    by_role: dict[str, str] = {}

    def build() -> GPT:  # what `eval_shape` returns is a copy, in which nothing is shared
        model = _build(config, jnp.dtype(compute.dtype), jax.random.key(0))
        first_names: dict[int, str] = {}
        for name, leaf in _leaves(model).items():
            may_be_tied = isinstance(leaf, nnx.Variable) and not config.untied
            names[name] = first_names.setdefault(id(leaf), name) if may_be_tied else name
            if names[name] == name:
                by_role[name] = _role(name, leaf)
        return model

    model = jax.eval_shape(build)
    model.set_attributes(compute=compute)
    model.built_from = config
    name_modules(model)
    shapes = {name: shape for name, shape in arrays_of(model).items() if name in by_role}
    return _Skeleton(jax.tree.structure(model), names, shapes, by_role)


def _role(name: str, leaf: Any) -> str:
    """A declared role comes first, then the name, and then the shape."""
    if not isinstance(leaf, nnx.Param):
        return BUFFERS
    if role := leaf.get_metadata().get("role"):
        require(
            role != "matrices" or leaf.ndim >= 2,
            f"{name} has the shape {leaf.shape}, and Muon takes matrices. Give it another role.",
        )
        return str(role)
    group = group_of(name)
    if group and (group != "matrices" or leaf.ndim == 2):
        return group
    is_matrix = leaf.ndim >= 2 and min(leaf.shape[-2:]) >= LEAST_MATRIX_SIDE
    return "matrices" if is_matrix else VECTORS


def _build(config: ModelConfig, dtype: DTypeLike, key: Array) -> GPT:
    """Constructs nanochat's model, or the experiment's."""
    experiment = experiments.find(config)
    if experiment is None or experiment.model is None:
        require(not config.head_size, "model.head_size is for --preset llama, or your own model.")
        return GPT(config, dtype, nnx.Rngs(params=key))
    with_options = replace(config, options=experiments.options_of(config))
    rngs = nnx.Rngs(jax.random.fold_in(key, 2**31 - 1), params=key)
    with blamed_on(experiment.path):
        model = experiment.model(with_options, dtype, rngs)
    for _, node in list(nnx.iter_graph(model)):
        if type(node) is nnx.Dropout:
            node.rngs = None
            object.__setattr__(node, "__class__", KeyedDropout)
        for name, value in list(vars(node).items()) if isinstance(node, nnx.Module) else ():
            if isinstance(value, jax.Array):  # Flax takes a traced one for a constant setting
                setattr(node, name, nnx.data(value))
    for name, leaf in _leaves(model).items():
        require(
            not isinstance(leaf, nnx.RngState),
            f"{experiment.path}: the model keeps random state in {name}, which would give the "
            "same numbers at every step. Call `random_keys()` or `dropout` in __call__.",
        )
    return model


def _leaves(model: GPT) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(model, lambda node: isinstance(node, nnx.Variable))
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}
