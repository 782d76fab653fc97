"""A mixture of experts (MoE) in place of each MLP, with a loss that balances the experts' load.

nanochat pretrain --experiment examples/moe.py --options.experts 8 --options.top-k 2 ...
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx

from nanochat_jax.experiment import (
    GPT,
    Linear,
    ModelConfig,
    Stream,
    add_loss,
    fan_in,
    log,
)


@dataclass(frozen=True)
class Options:
    experts: int = 4
    """Experts in each layer, each as large as the dense MLP."""
    top_k: int = 1
    """How many of them each token goes to."""
    balance: float = 0.01
    """The weight of the balancing loss."""


class Experts(nnx.Module):
    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        self.options = config.options
        count, width, hidden = config.options.experts, config.width, config.mlp_ratio * config.width
        self.router = Linear(width, count, fan_in(width), rngs)
        # By its shape, each of these is a stack of matrices, which Muon trains one by one.
        self.up = nnx.Param(fan_in(width, gain=0.4)(rngs.params(), (count, width, hidden)))
        self.down = nnx.Param(jnp.zeros((count, hidden, width)))

    def __call__(self, x: Stream) -> Stream:
        count, top_k = self.options.experts, self.options.top_k
        probabilities = nnx.softmax(self.router(x).astype(jnp.float32))
        gates, chosen = jax.lax.top_k(probabilities, top_k)

        # The Switch Transformer's loss, for each row, so that micro-batches don't change it.
        load = jax.nn.one_hot(chosen, count).mean((1, 2))
        add_loss("balance", count * (load * probabilities.mean(1)).sum(1), self.options.balance)
        log("busiest", load.max(1))

        # Sort the tokens by expert, so that each expert multiplies only its own.
        order = jnp.argsort(chosen.ravel())
        sizes = jnp.bincount(chosen.ravel(), length=count)
        tokens = x.reshape(-1, x.shape[-1])[order // top_k]
        units = jax.lax.ragged_dot(tokens, self.up[...].astype(x.dtype), sizes)
        outputs = jax.lax.ragged_dot(nnx.relu(units) ** 2, self.down[...].astype(x.dtype), sizes)
        outputs = outputs[jnp.argsort(order)].reshape(*gates.shape, -1)
        return (gates[..., None].astype(x.dtype) * outputs).sum(2)


class Model(GPT):
    def __init__(self, config: ModelConfig, dtype: jnp.dtype, rngs: nnx.Rngs) -> None:
        super().__init__(config, dtype, rngs)
        for block in self.blocks:
            block.mlp = Experts(config, rngs)
