"""Dropout after each MLP, and one table for both the embedding and the output head.

nanochat pretrain --experiment examples/tied_dropout.py --options.dropout 0.2 ...
"""

from dataclasses import dataclass

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from nanochat_jax.experiment import (
    GPT,
    MLP,
    ModelConfig,
    Stream,
    Table,
    dropout,
    soft_cap,
    with_role,
)


@dataclass(frozen=True)
class Options:
    dropout: float = 0.1
    """The share of each MLP's outputs that training zeroes."""


class DroppingMLP(MLP):
    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs)
        self.rate = config.options.dropout

    def __call__(self, x: Stream) -> Stream:
        return dropout(super().__call__(x), self.rate)  # only in training


class Model(GPT):
    def __init__(self, config: ModelConfig, dtype: jnp.dtype, rngs: nnx.Rngs) -> None:
        super().__init__(config, dtype, rngs)
        for block in self.blocks:
            block.mlp = DroppingMLP(config, rngs)
        # The embedding is normalised, so the table can have the scale and the rate of a head.
        table = Table(config.padded_vocab_size, config.width, nnx.initializers.normal(0.02), rngs)
        self.embedding = with_role(table, "head")
        self.head = self.embedding  # one weight under two names

    def logits(self, hidden: Float[Array, "*lead width"]) -> Float[Array, "*lead vocab"]:
        logits = hidden @ self.head.table[...].T.astype(hidden.dtype)
        logits = logits[..., : self.config.vocab_size].astype(jnp.float32)
        return soft_cap(logits, self.config.logit_cap)
