"""The model sizes that a sweep chooses among: one family, from 10,000 parameters up."""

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
from nanochat_jax.model.counts import parameter_counts

WIDTHS = [*range(16, 128, 8), *range(128, 256, 16), *range(256, 512, 64), *range(512, 8193, 128)]
TWO_HEADS_UP_TO = 256


class Shape(NamedTuple):
    depth: int
    width: int

    def __str__(self) -> str:
        return f"{self.depth}x{self.width}"

    def of(self, model: ModelConfig) -> ModelConfig:
        two = 2 if self.width <= TWO_HEADS_UP_TO and self.width % 4 == 0 else 0
        return replace(model, depth=self.depth, width=self.width, heads=model.heads or two)

    def rough_size(self, model: ModelConfig) -> int:
        """Near enough to choose a rung by, and unlike a count, instant."""
        return (
            4 + 2 * model.mlp_ratio
        ) * self.depth * self.width**2 + model.vocab_size * self.width


# nanochat's 64 channels a layer from width 384 up. Below, that would leave too few layers.
RUNGS = [Shape(max(2, round(math.sqrt(w / 12)), w // WIDTH_PER_LAYER), w) for w in WIDTHS]


def count_all_ways(model: ModelConfig) -> dict[str, int]:
    counts = parameter_counts(model)
    tables = counts["embedding"] + counts["value_tables"]
    total = counts.total()
    return {"without_tables": total - tables, "all": total, "layers": counts["matrices"]}


def nearest(target: float, measure: Callable[[Shape], float]) -> Shape:
    """The rung whose measure, which rises with size, is closest to the target as a ratio."""
    above = bisect.bisect(RUNGS, target, key=measure)
    return min(
        RUNGS[max(0, above - 1) : above + 1], key=lambda s: abs(math.log(measure(s) / target))
    )


def parse_size(text: str) -> Shape | float:
    plain = text.strip().lower().replace("_", "")
    if match := re.fullmatch(r"([1-9]\d*)[x×]([1-9]\d*)", plain):
        return Shape(int(match[1]), int(match[2]))
    with contextlib.suppress(ValueError):
        if (count := whole_number(plain)) > 0:
            return float(count)
    raise UserError(f"{text!r} is not a size. Write parameters, as in 50k or 2e6, or 4x128.")
