"""The linear layer, which all of the model's weight matrices go through.

So this is the one place where a matmul picks its kernel, and where a LoRA adapter is applied.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from nanochat_jax.model.kernels import Compute, cpu, fp8
from nanochat_jax.model.quantization import Quantized

# The names of a LoRA adapter's factors, after their Linear's, and of its one scale.
DOWN, UP, SCALE = ".lora_down", ".lora_up", "lora_scale"


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Prepared:
    """A layer's matrix as the engine keeps it (see `inference/weights.py`).

    Layers with the same input may share a taller matrix, whose product XLA computes only once.
    """

    matrix: Float[Array, "outputs inputs"] | Quantized
    outputs: tuple[int, int] = field(metadata={"static": True})  # the start and end of its own
    weight: Array | None = None  # that it stands for

    def stands_for(self, param: nnx.Param) -> bool:
        """An experiment may have given the layer another weight since."""
        return param.get_value() is self.weight

    def rows(self, ids: Int[Array, "*lead"]) -> Float[Array, "*lead inputs"]:
        """Looks rows up, and widens no others."""
        if isinstance(self.matrix, Quantized):
            return self.matrix.values[ids] * self.matrix.scales[ids][..., None]
        return self.matrix[ids]

    def multiply(
        self, x: Float[Array, "*lead inputs"], platform: str
    ) -> Float[Array, "*lead outputs"]:
        rows, matrix = x.reshape(-1, x.shape[-1]), self.matrix
        if platform == "cpu":
            product = cpu.inference_matmul(rows, matrix)
        elif isinstance(matrix, Quantized):
            product = (rows @ matrix.values.T.astype(x.dtype)) * matrix.scales[None]
        else:
            product = rows @ matrix.T.astype(x.dtype)
        return product[:, slice(*self.outputs)].astype(x.dtype).reshape(*x.shape[:-1], -1)


class Linear(nnx.Module):
    """A matmul without a bias. The weights are float32, and are cast to the input's dtype."""

    compute = Compute()  # `bind` sets it

    def __init__(
        self, inputs: int, outputs: int, init: jax.nn.initializers.Initializer, rngs: nnx.Rngs
    ) -> None:
        self.kernel = nnx.Param(init(rngs.params(), (inputs, outputs), jnp.float32))
        self.prepared: Prepared | None = None  # the engine sets it
        self.adapter: tuple[Float[Array, "inputs rank"], Float[Array, "rank outputs"]] | None = None

    def __call__(self, x: Float[Array, "*lead inputs"]) -> Float[Array, "*lead outputs"]:
        if self.prepared and self.prepared.stands_for(self.kernel):
            product = self.prepared.multiply(x, self.compute.platform)
        else:
            product = matmul(x, self.kernel[...], self.compute)
        if not self.adapter:
            return product
        down, up = (factor.astype(x.dtype) for factor in self.adapter)
        return product + (x @ down) @ up


def matmul(
    x: Float[Array, "*lead inputs"], kernel: Float[Array, "inputs outputs"], compute: Compute
) -> Float[Array, "*lead outputs"]:
    """Returns `x @ kernel`, as training and scoring compute it."""
    kernel = kernel.astype(x.dtype)
    multiply: Callable[[Array, Array], Array]
    if compute.fp8 and fp8.suits(kernel.shape):
        multiply = fp8.matmul
    elif compute.bfloat16_matmuls and min(kernel.shape) >= cpu.BFLOAT16_SIDE:
        multiply = cpu.bfloat16_matmul
    elif compute.platform == "cpu":
        multiply = cpu.cpu_matmul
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
