"""nanochat with a SwiGLU MLP (Shazeer 2020) of about as many weights.

nanochat check examples/swiglu.py
nanochat pretrain --experiment examples/swiglu.py ...
"""

from flax import nnx
from jax.typing import DTypeLike

from nanochat_jax.config import ModelConfig
from nanochat_jax.model.gpt import GPT, Linear, Stream, fan_in, probe


class SwiGLU(nnx.Module):
    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        width = config.width
        hidden = 2 * config.mlp_ratio * width // 3  # three matrices in place of two
        self.gate = Linear(width, hidden, fan_in(width), rngs)
        self.up = Linear(width, hidden, fan_in(width, gain=0.4), rngs)
        self.down = Linear(hidden, width, nnx.initializers.zeros, rngs)

    def __call__(self, x: Stream) -> Stream:
        gate = probe("units", nnx.silu(self.gate(x)), "dead")
        return self.down(gate * self.up(x))


class Model(GPT):
    def __init__(self, config: ModelConfig, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        super().__init__(config, dtype, rngs)
        for block in self.blocks:
            block.mlp = SwiGLU(config, rngs)
