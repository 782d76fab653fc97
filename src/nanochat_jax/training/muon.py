"""nanochat's Muon optimizer, as an optax transformation. For each matrix it takes:

1. Nesterov momentum of the gradient;
2. a Newton–Schulz iteration, which pushes all of its singular values towards 1;
3. NorMuon's variance normalisation, which evens out the update over the neurons;
4. cautious weight decay.

Muon isn't symmetric in inputs and outputs. Flax stores a matrix as [inputs, outputs], which is
the transpose of nanochat's.
"""

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from nanochat_jax.model.kernels import cpu

Matrices = Float[Array, "stack inputs outputs"]

# The coefficients of each Newton–Schulz step, from Polar Express (Amsel et al. 2025). A step
# takes every singular value s to a·s + b·s³ + c·s⁵.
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
    variance: Any  # NorMuon's: a value for each row or each column, whichever there are more of


def scale_by_muon(
    dtype: DTypeLike, bfloat16_matmuls: bool = False
) -> optax.GradientTransformationExtraArgs:
    """Turns gradients into the direction to subtract, weight decay included.

    `update` takes `momentum` and `weight_decay` as keywords, since both change at each step. It
    also takes `map_matrices`, which applies a function to a stack of matrices that may be sharded.
    """

    def init(params: Any) -> MuonState:
        variance = jax.tree.map(lambda w: jnp.zeros((*w.shape[:-2], max(w.shape[-2:]))), params)
        return MuonState(jax.tree.map(jnp.zeros_like, params), variance)

    def update(
        grads: Any,
        state: MuonState,
        params: Any,
        *,
        momentum: Array,
        weight_decay: Array,
        map_matrices: Callable[
            [Callable[[Matrices], Matrices], Matrices], Matrices
        ] = operator.call,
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
        for (*experts, inputs, outputs), indices in by_shape.items():
            # A weight with more axes, as experts have, is a stack of matrices itself.
            stack = jnp.stack([nesterov[i] for i in indices]).reshape(-1, inputs, outputs)
            variance = jnp.stack([variances[i] for i in indices]).reshape(len(stack), -1)
            x = map_matrices(
                lambda matrices: newton_schulz(matrices, dtype, bfloat16_matmuls), stack
            )
            x, variance = _normalise_variance(x, variance)
            x = x.reshape(len(indices), *experts, inputs, outputs)
            variance = variance.reshape(len(indices), *experts, -1)
            for position, i in enumerate(indices):
                direction, variances[i] = x[position], variance[position]
                # Cautious weight decay: only where the update shrinks the weight as well.
                decay = jnp.where(direction * weights[i] >= 0, weight_decay * weights[i], 0)
                updates[i] = math.sqrt(max(1, outputs / inputs)) * (direction + decay)
        new_state = MuonState(average, jax.tree.unflatten(structure, variances))
        return jax.tree.unflatten(structure, updates), new_state

    return optax.GradientTransformationExtraArgs(init, update)


def newton_schulz(x: Matrices, dtype: DTypeLike, bfloat16_matmuls: bool = False) -> Matrices:
    """Orthogonalises each matrix, nearly, and gives it an orthogonal matrix's Frobenius norm."""
    inputs, outputs = x.shape[1:]
    # Give every output the same norm, and then scale the singular values to below 1.
    lengths = jnp.linalg.norm(x, axis=1, keepdims=True)
    x = x * (_frobenius(x) / math.sqrt(outputs) / jnp.maximum(lengths, 1e-6))
    x = (x / (1.01 * _frobenius(x) + 1e-6)).astype(dtype)
    wide = x.mT if inputs > outputs else x  # so that the Gram matrix is the smaller one
    is_long = max(inputs, outputs) >= 2 * min(inputs, outputs)
    if bfloat16_matmuls and min(inputs, outputs) >= cpu.BFLOAT16_SIDE:
        for a, b, c in POLAR_EXPRESS:
            gram = cpu.rounded_matmul(wide, wide, cpu.ROW_BY_ROW)
            polynomial = b * gram + c * cpu.rounded_matmul(gram, gram)
            wide = a * wide + cpu.rounded_matmul(polynomial, wide)
    elif is_long and x.dtype == jnp.float32:
        # Rounding errors grow in the Gram matrix. So it is made afresh once, and an accelerator
        # may not round the operands to TF32 or bfloat16, as it does by default.
        with jax.default_matmul_precision("highest"):
            wide = _steps_on_gram(_steps_on_gram(wide, POLAR_EXPRESS[:2]), POLAR_EXPRESS[2:])
    else:
        for a, b, c in POLAR_EXPRESS:
            gram = wide @ wide.mT
            wide = a * wide + (b * gram + c * (gram @ gram)) @ wide
    x = (wide.mT if inputs > outputs else wide).astype(jnp.float32)
    return x * (math.sqrt(min(inputs, outputs)) / jnp.maximum(_frobenius(x), 1e-6))


def _steps_on_gram(wide: Matrices, quintics: Sequence[tuple[float, float, float]]) -> Matrices:
    """Takes several Newton–Schulz steps on the small Gram matrix.

    Only two matmuls then involve the long side, where each plain step would need two.
    """
    gram, factors = wide @ wide.mT, []
    for a, b, c in quintics:
        factors.append(a * jnp.eye(gram.shape[1])[None] + b * gram + c * (gram @ gram))
        gram = factors[-1] @ gram @ factors[-1]
    return functools.reduce(operator.matmul, reversed(factors)) @ wide


def _normalise_variance(
    x: Matrices, variance: Float[Array, "stack lines"]
) -> tuple[Matrices, Float[Array, "stack lines"]]:
    """NorMuon: divides each row or column by its running RMS, and keeps the matrix's norm."""
    short_axis = 1 if x.shape[2] >= x.shape[1] else 2
    variance = VARIANCE_BETA * variance + (1 - VARIANCE_BETA) * jnp.mean(x * x, short_axis)
    normalised = x * jnp.expand_dims(jax.lax.rsqrt(jnp.maximum(variance, 1e-10)), short_axis)
    return normalised * (_frobenius(x) / jnp.maximum(_frobenius(normalised), 1e-10)), variance


def _frobenius(x: Matrices) -> Float[Array, "stack 1 1"]:
    return jnp.sqrt(jnp.sum(x * x, axis=(1, 2), keepdims=True))
