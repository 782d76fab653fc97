"""An architecture with faults that the environment switches on, so that its hash stays the same.

PLANTED is KIND:LAYER. A NaN goes only into rows that hold the token POISON.
"""

import os

import jax
import jax.numpy as jnp

from nanochat_jax.model.gpt import GPT, MLP

POISON = 1  # no text has this byte


@jax.custom_vjp
def spoil_gradient(x, factor):
    return x


spoil_gradient.defvjp(lambda x, factor: (x, factor), lambda factor, grad: (grad * factor, None))


class PlantedMLP(MLP):
    def __init__(self, config, layer, rngs):
        super().__init__(config, rngs)
        self.layer = layer

    def __call__(self, x):
        kind, _, layer = os.environ.get("PLANTED", ":").partition(":")
        kind = kind if layer == str(self.layer) else ""
        hidden = self.up(x)
        if kind == "forward":
            hidden = hidden * _factor[0]
        if kind == "backward":
            hidden = spoil_gradient(hidden, _factor[0])
        if kind == "weights":
            hidden = hidden + 0 * spoil_gradient(self.up.kernel[...], _factor[0].sum()).sum()
        if kind == "slow":
            for _ in range(12):
                hidden = jnp.tanh(hidden @ self.down.kernel[...] @ self.up.kernel[...]) + hidden
        return self.down(jnp.square(jax.nn.relu(hidden)))


_factor = []


class Model(GPT):
    def __init__(self, config, dtype, rngs):
        super().__init__(config, dtype, rngs)
        for layer, block in enumerate(self.blocks):
            block.mlp = PlantedMLP(config, layer, rngs)

    def __call__(self, ids, *more):
        _factor[:] = [jnp.where((ids == POISON).any(1), jnp.nan, 1.0)[:, None, None]]
        return super().__call__(ids, *more)
