"""How a fit's findings are written, for the terminal and the report alike."""

from typing import Any, NamedTuple

import numpy as np

from nanochat_jax.scaling.fit.bootstrap import Samples, interval


class Section(NamedTuple):
    name: str  # by which a report puts its figures in place
    title: str
    text: str  # goes under the table
    table: list[list[str]]  # the first row is the header


def short(count: float) -> str:
    """Writes a count with three digits, as in 47.2k and 1.3B."""
    count = float(f"{count:.3g}")
    if not 1e3 <= count < 1e15:
        return f"{count:.3g}"
    thousands = int(np.log10(count) // 3)
    return f"{count / 1000**thousands:.3g}{' kMBT'[thousands]}"


def cell(estimates: dict[str, Any] | None, name: str, style: str = "") -> str:
    """Writes one of the estimates that `bootstrap.summarise` returned."""
    if not estimates:
        return "–"
    return with_interval(estimates[name], estimates["intervals"].get(name), style)


def written(samples: Samples, style: str = "") -> str:
    """Writes an estimate with the interval of its draws."""
    return with_interval(samples[0], interval(samples), style)


def with_interval(value: float | None, ends: list[float] | None, style: str) -> str:
    """Writes `value [low, high]` in a format such as .3f, or without one, as `short` does."""

    def write(number: float) -> str:
        if not style:
            return short(number)
        text = format(number, style)
        return text.replace("-", "+" if "+" in style else "") if float(text) == 0 else text

    if value is None:
        return "–"
    if not ends:
        return write(value)
    return f"{write(value)} [{write(ends[0])}, {write(ends[1])}]"
