"""A model's weights, in the type and the layout that a step of the engine reads fastest."""

from typing import NamedTuple, Self

from nanochat_jax.config import ModelConfig
from nanochat_jax.inference.trained import TrainedModel
from nanochat_jax.model.gpt import GPT
from nanochat_jax.model.kernels import Compute
from nanochat_jax.model.params import Params, bind

FEW_TOKENS = 64


class Weights(NamedTuple):
    plain: Params
    transposed: Params  # on a CPU, for `Linear.weights_first`

    @classmethod
    def of(cls, model: TrainedModel) -> Self:
        weights = cls({}, {})
        for name, value in model.params.items():
            if name.endswith((".kernel", ".table")):
                value = value.astype(model.compute.dtype)
            if name.endswith(".kernel") and model.device.platform == "cpu":
                weights.transposed[name] = value.T
            else:
                weights.plain[name] = value
        return weights

    def bound(self, config: ModelConfig, compute: Compute, tokens: int) -> GPT:
        """Inside a compiled step, where the transposes fold into the products."""
        kernels = {name: kernel.T for name, kernel in self.transposed.items()}
        model = bind(config, self.plain | kernels, compute)
        if kernels and 1 < tokens <= FEW_TOKENS:  # one token's product repacks nothing
            model.set_attributes(weights_first=True)
        return model
