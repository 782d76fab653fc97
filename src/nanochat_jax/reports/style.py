"""The look that all figures share, and how they are saved."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import Any
from unicodedata import east_asian_width

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.text import Text
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter, NullLocator

from nanochat_jax.reports import glyphs
from nanochat_jax.runtime.console import printable
from nanochat_jax.scaling.fit.cells import short

PANEL_INCHES = (4.4, 3.4)
LONGEST_LABEL = 60
# A logarithmic axis whose ends are within this ratio gets evenly spaced ticks, and about so many.
NARROW_SPAN = {"x": 4, "y": 10}
NARROW_TICKS = {"x": 5, "y": 8}
# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#333333"]
STYLE: Any = {
    "font.size": 9,
    "legend.fontsize": 8,
    "legend.frameon": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#eeeeee",
    "lines.linewidth": 1.4,
    "lines.markersize": 4,
    "savefig.dpi": 200,
    "pdf.fonttype": 42,  # journals refuse the default, Type 3
    "svg.hashsalt": "",  # the same figure gives the same file
    "text.parse_math": False,  # a $ in a variant's name is a $
}


@contextmanager
def styled() -> Iterator[None]:
    """Applies the style to the figures that are drawn and rendered inside it."""
    with mpl.rc_context(STYLE):
        yield


def panels(count: int, height: float = PANEL_INCHES[1]) -> tuple[Figure, list[Axes]]:
    """Returns a new figure with `count` panels side by side."""
    figure = Figure((max(5.6, PANEL_INCHES[0] * count), height), layout="constrained")
    return figure, list(figure.subplots(1, count, squeeze=False)[0])


def shades(count: int) -> list[Any]:
    """Returns colours from light to dark, for things in order, such as budgets."""
    return list(mpl.colormaps["viridis"](np.linspace(0.88, 0, count)))


def label(text: str) -> str:
    """Returns a user's text as one line that can be drawn. If it is long, its middle is cut out."""
    pieces = [glyphs.drawable(character) for character in " ".join(printable(text).split())]
    widths = [label_width(piece) for piece in pieces]
    if sum(widths) <= LONGEST_LABEL:
        return "".join(pieces)
    half = LONGEST_LABEL // 2
    head = sum(width <= half for width in accumulate(widths))
    tail = sum(width <= half for width in accumulate(reversed(widths)))
    return "".join([*pieces[:head], "…", *pieces[-tail:]])


def label_width(text: str) -> int:
    """Counts characters, and those of Chinese and the like twice."""
    return sum(2 if east_asian_width(character) in "WF" else 1 for character in text)


def log_axis(axes: Axes, which: str, name: str, is_flops: bool = False) -> None:
    """Names the "x" or "y" axis and makes it logarithmic. Draw first: ticks depend on the range."""
    axes.set(**{f"{which}scale": "log", f"{which}label": name})
    axis: Axis = getattr(axes, f"{which}axis")
    low, high = axis.get_view_interval()
    span = high / low
    if span < NARROW_SPAN[which]:
        axis.set_major_locator(MaxNLocator(NARROW_TICKS[which], steps=[1, 2, 5, 10]))
        axis.set_minor_locator(NullLocator())
    elif span < 60:
        axis.set_major_locator(LogLocator(subs=(1, 2, 5), numticks=8))
    elif span < 1000:
        axis.set_major_locator(LogLocator(subs=(1, 3), numticks=8))
    else:
        axis.set_major_locator(LogLocator(subs=(1,), numticks=8))
    write = flops if is_flops else short
    axis.set_major_formatter(FuncFormatter(lambda value, _: write(value)))
    axis.set_minor_formatter(NullFormatter())


def keep_above_zero(axes: Axes) -> None:
    """Keeps the y axis from going below 0 if the data doesn't. Call it after drawing.

    A flat line at 0 would otherwise get negative shares on its axis.
    """
    if axes.dataLim.y0 >= 0:
        axes.set_ylim(bottom=max(0, axes.get_ylim()[0]))


def flops(count: float) -> str:
    """Writes a count as in 3e9 and 1.5e18."""
    return f"{count:.3g}".replace("e+0", "e").replace("e+", "e")


def render(figure: Figure, kind: str) -> bytes:
    """Returns a figure as a png, svg or pdf file. It has no date, so it is reproducible."""
    file = io.BytesIO()
    undated = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}
    texts = figure.findobj(Text)
    for text in texts:
        text.set_fontfamily(glyphs.families_for(text.get_text()))
    # An SVG can leave its text to the viewer, which has fonts that this machine lacks.
    is_left_to_viewer = kind == "svg" and any(glyphs.CODE.search(t.get_text()) for t in texts)
    with mpl.rc_context({"svg.fonttype": "none" if is_left_to_viewer else "path"}):
        figure.savefig(file, format=kind, metadata=undated.get(kind))
    if is_left_to_viewer:
        return glyphs.restored(file.getvalue().decode()).encode()
    return file.getvalue()
