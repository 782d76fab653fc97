"""Draws the data mixtures of a mixture study, evenly over all possible weights."""

import math

from nanochat_jax.data.mixture import split_weight
from nanochat_jax.errors import require

DRAWN = "drawn mixture"  # begins the name of each one's variant


def drawn_mixtures(data: tuple[str, ...], count: int) -> dict[str, tuple[str, ...]]:
    """Returns `count` mixtures of the sets in `data`, by name. A larger count begins with the same.

    They follow the flat Dirichlet distribution. Roberts's low-discrepancy sequence takes the place
    of random numbers, so that few draws leave no gap, and no library's version can change them.
    """
    folders = [split_weight(spec)[0] for spec in data]
    require(len(folders) > 1 or not count, "--mixtures needs two or more sets under --data.")
    ratio = 2.0
    for _ in range(60):  # towards the root of x^(sets + 1) = x + 1
        ratio = (1 + ratio) ** (1 / (len(folders) + 1))
    strides = [ratio**-power for power in range(1, len(folders) + 1)]
    mixtures = {}
    for number in range(1, count + 1):
        amounts = [-math.log((0.5 + number * stride) % 1) for stride in strides]
        pairs = zip(folders, (amount / sum(amounts) for amount in amounts), strict=True)
        mixtures[f"{DRAWN} {number}"] = tuple(f"{folder}={share:.3f}" for folder, share in pairs)
    return mixtures
