"""The ladder of model shapes from which a sweep picks its sizes.

A size such as `50k` becomes the nearest rung, a depth and a width that go well together. A size
such as `4x128` is taken as it is.
"""

import bisect
import contextlib
import math
import re
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from nanochat_jax.config import WIDTH_PER_LAYER, ModelConfig
from nanochat_jax.config.numerals import whole_number
from nanochat_jax.errors import UserError

WIDTHS = [*range(16, 128, 8), *range(128, 256, 16), *range(256, 512, 64), *range(512, 8193, 128)]
TWO_HEADS_UP_TO = 256  # in width


class Shape(NamedTuple):
    depth: int
    width: int

    def __str__(self) -> str:
        return f"{self.depth}x{self.width}"

    def of(self, model: ModelConfig) -> ModelConfig:
        """Returns `model` in this shape. A narrow one gets two heads, unless it names a number."""
        heads = model.heads
        if not heads and self.width <= TWO_HEADS_UP_TO and self.width % 4 == 0:
            heads = 2
        return replace(model, depth=self.depth, width=self.width, heads=heads)

    def rough_size(self, model: ModelConfig) -> int:
        """Estimates the parameters without lookup tables. Unlike a count, this is instant."""
        per_layer = (4 + 2 * model.mlp_ratio) * self.width**2
        return self.depth * per_layer + model.vocab_size * self.width


# nanochat's 64 channels a layer from width 384 up. Below, that would leave too few layers.
RUNGS = [
    Shape(depth=max(2, round(math.sqrt(width / 12)), width // WIDTH_PER_LAYER), width=width)
    for width in WIDTHS
]


def nearest_rung(
    target: float, measure: Callable[[Shape], float], rungs: list[Shape] = RUNGS
) -> Shape:
    """Returns the rung whose measure, which rises with size, is nearest the target as a ratio."""
    above = bisect.bisect(rungs, target, key=measure)
    neighbours = rungs[max(0, above - 1) : above + 1]
    return min(neighbours, key=lambda shape: abs(math.log(measure(shape) / target)))


def parse_size(text: str) -> Shape | float:
    """Reads DEPTHxWIDTH as a shape, and anything else as a count of parameters."""
    plain = text.strip().lower().replace("_", "")
    if match := re.fullmatch(r"([1-9]\d*)[x×]([1-9]\d*)", plain):
        return Shape(int(match[1]), int(match[2]))
    with contextlib.suppress(ValueError):
        count = whole_number(plain)
        if count > 0:
            return float(count)
    raise UserError(f"{text!r} is not a size. Write parameters, as in 50k or 2e6, or 4x128.")
