"""nanochat's Muon as an optax transform: orthogonalised momentum, evened out per neuron.

Muon isn't symmetric in rows and columns. Flax stores a matrix as [inputs, outputs], and this
file works on its transpose, so `rows` are outputs throughout.
"""

import math
import operator
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

Matrices = Float[Array, "stack rows columns"]

# Polar Express (Amsel et al. 2025): quintics that, in turn, push every singular value towards 1.
POLAR_EXPRESS = (
    (8.156554524902461, -22.48329292557795, 15.878769915207462),
    (4.042929935166739, -2.808917465908714, 0.5000178451051316),
    (3.8916678022926607, -2.772484153217685, 0.5060648178503393),
    (3.285753657755655, -2.3681294933425376, 0.46449024233003106),
    (2.3465413258596377, -1.7097828382687081, 0.42323551169305323),
)
VARIANCE_BETA = 0.9


class MuonState(NamedTuple):
    momentum: Any  # like the weights
    variance: Any  # one value for each line along the longer side


def scale_by_muon(dtype: DTypeLike) -> optax.GradientTransformationExtraArgs:
    """Turns gradients into the direction to subtract, weight decay included.

    `update` takes `momentum` and `weight_decay` as keywords, since both change at each step,
    and `each_whole`, which applies a function to a stack of matrices that may be split.
    """

    def init(params: Any) -> MuonState:
        variance = jax.tree.map(lambda weight: jnp.zeros(max(weight.shape), jnp.float32), params)
        return MuonState(jax.tree.map(jnp.zeros_like, params), variance)

    def update(
        grads: Any,
        state: MuonState,
        params: Any,
        *,
        momentum: Array,
        weight_decay: Array,
        each_whole: Callable[[Callable[[Matrices], Matrices], Matrices], Matrices] = operator.call,
        **_: Any,
    ) -> tuple[Any, MuonState]:
        average = optax.incremental_update(state.momentum, grads, momentum)
        nesterov, structure = jax.tree.flatten(optax.incremental_update(average, grads, momentum))
        weights, variances = jax.tree.leaves(params), jax.tree.leaves(state.variance)
        updates = list(nesterov)
        # Matrices of one shape go through together, which keeps the program short.
        by_shape = defaultdict(list)
        for index, weight in enumerate(weights):
            by_shape[weight.shape].append(index)
        for (columns, rows), indices in by_shape.items():
            stack = jnp.stack([nesterov[i] for i in indices])
            x = each_whole(lambda whole: orthogonalise(whole.mT, dtype).mT, stack).mT
            x, variance = _even_out(x, jnp.stack([variances[i] for i in indices]))
            for place, i in enumerate(indices):
                direction, variances[i] = x[place].T, variance[place]
                # Cautious decay: only where the update shrinks the weight as well.
                decay = jnp.where(direction * weights[i] >= 0, weight_decay * weights[i], 0)
                updates[i] = math.sqrt(max(1, rows / columns)) * (direction + decay)
        new_state = MuonState(average, jax.tree.unflatten(structure, variances))
        return jax.tree.unflatten(structure, updates), new_state

    return optax.GradientTransformationExtraArgs(init, update)


def orthogonalise(x: Matrices, dtype: DTypeLike) -> Matrices:
    """Nearly the closest semi-orthogonal matrices, with exactly their Frobenius norm."""
    rows, columns = x.shape[1:]
    row_lengths = jnp.linalg.norm(x, axis=2, keepdims=True)
    x = x * (_frobenius(x) / math.sqrt(rows) / jnp.maximum(row_lengths, 1e-6))
    x = (x / (1.01 * _frobenius(x) + 1e-6)).astype(dtype)
    wide = x.mT if rows > columns else x  # so that the Gram matrix is the smaller one
    for a, b, c in POLAR_EXPRESS:
        gram = wide @ wide.mT
        wide = a * wide + (b * gram + c * (gram @ gram)) @ wide
    x = (wide.mT if rows > columns else wide).astype(jnp.float32)
    return x * (math.sqrt(min(rows, columns)) / jnp.maximum(_frobenius(x), 1e-6))


def _even_out(
    x: Matrices, variance: Float[Array, "stack lines"]
) -> tuple[Matrices, Float[Array, "stack lines"]]:
    """Divides each line by its running RMS, and keeps the norm of the whole."""
    short_axis = 2 if x.shape[1] >= x.shape[2] else 1
    variance = VARIANCE_BETA * variance + (1 - VARIANCE_BETA) * jnp.mean(x * x, short_axis)
    evened = x * jnp.expand_dims(jax.lax.rsqrt(jnp.maximum(variance, 1e-10)), short_axis)
    return evened * (_frobenius(x) / jnp.maximum(_frobenius(evened), 1e-10)), variance


def _frobenius(x: Matrices) -> Float[Array, "stack 1 1"]:
    return jnp.sqrt(jnp.sum(x * x, axis=(1, 2), keepdims=True))
