"""The one layer that all of the model's matrices go through."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from nanochat_jax.model.kernels import Compute, cpu, fp8

# The names of a LoRA adapter's factors, after their Linear's, and of its one scale.
DOWN, UP, SCALE = ".lora_down", ".lora_up", "lora_scale"


class Linear(nnx.Module):
    """A product with float32 weights, done in the type of its input."""

    compute = Compute()

    def __init__(
        self, inputs: int, outputs: int, init: jax.nn.initializers.Initializer, rngs: nnx.Rngs
    ) -> None:
        self.kernel = nnx.Param(init(rngs.params(), (inputs, outputs), jnp.float32))
        self.weights_first = False  # the engine sets it
        self.adapter: tuple[Float[Array, "inputs rank"], Float[Array, "rank outputs"]] | None = None

    def __call__(self, x: Float[Array, "*lead inputs"]) -> Float[Array, "*lead outputs"]:
        if not self.adapter:
            return self._product(x)
        down, up = (factor.astype(x.dtype) for factor in self.adapter)
        return self._product(x) + (x @ down) @ up

    def _product(self, x: Float[Array, "*lead inputs"]) -> Float[Array, "*lead outputs"]:
        kernel = self.kernel[...].astype(x.dtype)
        multiply: Callable[[Array, Array], Array]
        if self.compute.fp8 and fp8.suits(kernel.shape):
            multiply = fp8.matmul
        elif self.compute.platform == "cpu":
            multiply = cpu.weights_first if self.weights_first else cpu.cpu_matmul
        else:
            return x @ kernel
        return multiply(x.reshape(-1, x.shape[-1]), kernel).reshape(*x.shape[:-1], -1)


def linears(model: nnx.Module) -> dict[str, Linear]:
    found = ((".".join(map(str, path)), part) for path, part in nnx.iter_graph(model))
    return {name: part for name, part in found if isinstance(part, Linear)}


def attach_adapters(model: nnx.Module, params: dict[str, Array]) -> None:
    for name, linear in linears(model).items():
        if name + UP in params:
            linear.adapter = nnx.data((params[name + DOWN], params[SCALE] * params[name + UP]))
