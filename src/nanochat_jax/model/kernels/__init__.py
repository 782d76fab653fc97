"""How the model's arithmetic is done. None of it changes the weights' meaning."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Compute:
    dtype: str = "float32"
    platform: str = "cpu"  # where Pallas kernels are interpreted
    attention: str = "xla"  # over whole rows: xla, cudnn or splash
    decoding: str = "xla"  # of one token over the cache: xla or paged
    fp8: bool = False


PLAIN = Compute()
