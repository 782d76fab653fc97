"""How the model's arithmetic is done: the dtype, and the kernels for attention and for matmuls.

None of it changes what the weights mean. `selection.py` makes the choice for a device.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Compute:
    """A choice of dtype and kernels. It is a static argument of the compiled functions."""

    dtype: str = "float32"
    platform: str = "cpu"  # or gpu or tpu. On a CPU, Pallas kernels are interpreted
    attention: str = "xla"  # over whole rows: xla, cudnn or splash. counted is only traced
    decoding: str = "xla"  # of one token over the KV cache: xla or paged
    fp8: bool = False
    bfloat16_matmuls: bool = False  # on a CPU: bfloat16 operands, with float32 results


PLAIN = Compute()
