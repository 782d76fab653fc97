"""The linear layer, which all of the model's weight matrices go through.

So this is the one place where a matmul picks its kernel, and where a LoRA adapter is applied.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from nanochat_jax.model.kernels import Compute, cpu, fp8

# The names of a LoRA adapter's factors, after their Linear's, and of its one scale.
DOWN, UP, SCALE = ".lora_down", ".lora_up", "lora_scale"


class Linear(nnx.Module):
    """A matmul without a bias. The weights are float32, and are cast to the input's dtype."""

    compute = Compute()  # `bind` sets it

    def __init__(
        self, inputs: int, outputs: int, init: jax.nn.initializers.Initializer, rngs: nnx.Rngs
    ) -> None:
        self.kernel = nnx.Param(init(rngs.params(), (inputs, outputs), jnp.float32))
        self.weights_first = False  # the engine sets it, for a few tokens on a CPU
        # On a GPU the engine sets a wider matrix that holds this kernel, and the kernel's columns.
        self.joined: tuple[Float[Array, "inputs wide"], slice] | None = None
        self.adapter: tuple[Float[Array, "inputs rank"], Float[Array, "rank outputs"]] | None = None

    def __call__(self, x: Float[Array, "*lead inputs"]) -> Float[Array, "*lead outputs"]:
        if not self.adapter:
            return self._matmul(x)
        down, up = (factor.astype(x.dtype) for factor in self.adapter)
        return self._matmul(x) + (x @ down) @ up

    def _matmul(self, x: Float[Array, "*lead inputs"]) -> Float[Array, "*lead outputs"]:
        if self.joined:  # the layers that share it take the same product, which XLA computes once
            matrix, columns = self.joined
            return (x @ matrix.astype(x.dtype))[..., columns]
        kernel = self.kernel[...].astype(x.dtype)
        multiply: Callable[[Array, Array], Array]
        if self.compute.fp8 and fp8.suits(kernel.shape):
            multiply = fp8.matmul
        elif self.compute.bfloat16_matmuls and min(kernel.shape) >= cpu.BFLOAT16_SIDE:
            multiply = cpu.bfloat16_matmul
        elif self.compute.platform == "cpu":
            multiply = cpu.weights_first if self.weights_first else cpu.cpu_matmul
        else:
            return x @ kernel
        return multiply(x.reshape(-1, x.shape[-1]), kernel).reshape(*x.shape[:-1], -1)


def linears(model: nnx.Module) -> dict[str, Linear]:
    """Returns every `Linear` of the model, by its dotted name."""
    layers = {}
    for path, module in nnx.iter_graph(model):
        if isinstance(module, Linear):
            layers[".".join(map(str, path))] = module
    return layers


def attach_adapters(model: nnx.Module, params: dict[str, Array], stored: dict[str, str]) -> None:
    """Gives each `Linear` the LoRA factors that `params` holds for it, with the scale folded in.

    `stored` has the name under which each kernel is stored, so tied layers share their factors.
    """
    for own_name, linear in linears(model).items():
        name = stored[f"{own_name}.kernel"].removesuffix(".kernel")
        if name + UP in params:
            linear.adapter = nnx.data((params[name + DOWN], params[SCALE] * params[name + UP]))
