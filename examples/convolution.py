"""A short causal convolution before each MLP, which mixes every channel with its recent past.

nanochat pretrain --experiment examples/convolution.py --options.taps 3 ...
"""

from dataclasses import dataclass

import jax.numpy as jnp
from flax import nnx

from nanochat_jax.experiment import GPT, MLP, ModelConfig, Stream, with_previous


@dataclass(frozen=True)
class Options:
    taps: int = 3
    """How many earlier tokens the convolution sees."""


class ConvolvedMLP(MLP):
    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs)
        self.taps = nnx.Param(jnp.zeros((config.options.taps, config.width)))

    def __call__(self, x: Stream) -> Stream:
        taps, length = self.taps[...].astype(x.dtype), x.shape[1]
        past = with_previous(x, len(taps))  # in decoding, the earlier tokens come from the cache
        for index, tap in enumerate(taps):
            x = x + tap[None, None] * past[:, index : index + length]
        return super().__call__(x)


class Model(GPT):
    def __init__(self, config: ModelConfig, dtype: jnp.dtype, rngs: nnx.Rngs) -> None:
        super().__init__(config, dtype, rngs)
        for block in self.blocks:
            block.mlp = ConvolvedMLP(config, rngs)
