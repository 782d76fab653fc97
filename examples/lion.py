"""The Lion optimizer (Chen et al. 2023) for every weight, with a warmup and a cosine schedule.

nanochat pretrain --experiment examples/lion.py --options.rate 1e-3 ...
"""

import math
from dataclasses import dataclass

import optax


@dataclass(frozen=True)
class Options:
    rate: float = 1e-3
    """The peak learning rate."""
    warmup: float = 0.05
    """The share of the run over which the rate rises."""


def optimizer(options: Options) -> optax.GradientTransformation:
    # {"matrices": optax.lion(...)} would leave the other weights to nanochat's AdamW.
    return optax.lion(options.rate, weight_decay=0.1)


def schedule(progress: float, options: Options) -> float:
    if progress < options.warmup:
        return progress / options.warmup
    return (1 + math.cos(math.pi * (progress - options.warmup) / (1 - options.warmup))) / 2
