"""Figures of what goes on inside a model: its probes over training, and attention maps."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import BoundaryNorm, ListedColormap, PowerNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from nanochat_jax.errors import require
from nanochat_jax.files.storage import write_atomically
from nanochat_jax.reports import style
from nanochat_jax.runs.folder import Run, by_layer

COLUMNS = 3
TITLES = {
    "residual/rms": "RMS of the residual stream",
    "attention.entropy/mean": "attention entropy, in nats",
    "attention.score/max": "largest attention score",
    "attention.saturated/mean": "share of scores at their cap",
    "mlp.units/dead": "share of MLP units that are dead",
    "attention.gate/mean": "value gate",
    "resid_scales/value": "scale of the stream",
    "x0_scales/value": "scale of the embedding",
    "grad_norm": "gradient norm",
    "update_ratio": "update-to-weight ratio",
    "logits/max": "largest logit",
    "logits/rms": "RMS of the logits",
    "logits_saturated/mean": "share of logits at their cap",
    "smear/mean": "smear gate",
    "smear_scale/value": "scale of the smear",
    "backout_scale/value": "scale of the backout",
}
OF_WEIGHTS = ("grad_norm", "update_ratio")
MOST_LABELLED = 40  # tokens
PICTURE_TYPES = (".png", ".svg", ".pdf")


def probe_figure(run: Run) -> Figure | None:
    """A panel for each probe. The log also has gradients and updates for each array."""
    if not (records := [record for record in run.metrics() if record["kind"] == "probes"]):
        return None
    keys = dict.fromkeys(key for record in records for key in record["values"])
    series = {key: np.array([r["values"].get(key) for r in records], float) for key in keys}
    (inside, outside), steps = by_layer(series), [record["step"] for record in records]
    panels: dict[str, dict[Any, Any]] = {k: v for k, v in inside.items() if not _is_of_array(k)}
    panels |= {key: {None: values} for key, values in outside.items() if not _is_of_array(key)}
    for kind in OF_WEIGHTS:
        tables = (
            key for key in outside if key in (f"head.kernel/{kind}", f"embedding.table/{kind}")
        )
        panels.setdefault(kind, {}).update({key.split(".")[0]: outside[key] for key in tables})
    order = [key for key in dict.fromkeys([*TITLES, *panels]) if panels.get(key)]

    rows, shades = math.ceil(len(order) / COLUMNS), style.shades(run.model.depth)
    figure = Figure((9.6, 0.7 + 2.1 * rows), layout="constrained")
    for place, key in enumerate(order, 1):
        axes = figure.add_subplot(rows, COLUMNS, place)
        _draw(axes, steps, panels[key], shades, is_log=key in OF_WEIGHTS)
        axes.set_title(TITLES.get(key) or style.label(key), fontsize=9)
        axes.set_xlabel("steps" if place > len(order) - COLUMNS else "")
    edges = BoundaryNorm(np.arange(len(shades) + 1) - 0.5, len(shades))
    figure.colorbar(
        ScalarMappable(edges, ListedColormap(shades)), ax=figure.axes, location="top", shrink=0.4,
        aspect=30, pad=0.01, label="layer", ticks=range(0, len(shades), -(-len(shades) // 12)),
    ).minorticks_off()  # fmt: skip
    return figure


def draw_attention(
    maps: dict[str, Float[np.ndarray, "heads seq seq"]], tokens: list[str], path: Path
) -> None:
    """A row for each layer, and a column for each head."""
    require(path.suffix.lower() in PICTURE_TYPES, f"{path}: end its name in .png, .svg or .pdf.")
    heads, is_labelled = max(map(len, maps.values())), len(tokens) <= MOST_LABELLED
    side = min(max(1.6, 0.1 * len(tokens) * is_labelled), 24 / max(heads, len(maps)))
    with style.styled():
        figure = Figure((max(5, 2 + side * heads), 1.3 + side * len(maps)), layout="constrained")
        grid = figure.subplots(len(maps), heads, squeeze=False)
        for row, (name, layer) in zip(grid, maps.items(), strict=True):
            for head, (axes, weights) in enumerate(zip(row, layer, strict=False)):
                image = axes.imshow(
                    weights, cmap="Blues", norm=PowerNorm(0.5, 0, 1), interpolation="none"
                )
                axes.grid(False)
                axes.set_title(f"head {head}" if axes in grid[0] else "", fontsize=9)
                if is_labelled:
                    size = min(8, 60 * side / len(tokens))
                    axes.set_xticks(range(len(tokens)), tokens, rotation=90, fontsize=size)
                    axes.set_yticks(range(len(tokens)), tokens, fontsize=size)
                axes.label_outer(remove_inner_ticks=True)
            row[0].set_ylabel(name.removesuffix(".attention.map").replace("blocks.", "layer "))
        figure.suptitle("Each row is a token, and shows what it reads", fontsize=10)
        figure.colorbar(image, ax=grid, shrink=min(1, 3 / (side * len(maps))), label="weight")
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, style.render(figure, path.suffix[1:].lower()))


def _is_of_array(key: str) -> bool:
    return key.endswith(tuple(f"/{kind}" for kind in OF_WEIGHTS))


def _draw(
    axes: Axes, steps: list[int], lines: dict[Any, Any], shades: list[Any], is_log: bool
) -> None:
    dashes = iter(["--", ":"])
    for name, values in lines.items():
        shown = np.where(values > 0, values, np.nan) if is_log else values
        look: Any = {"color": shades[name] if isinstance(name, int) else style.COLOURS[-1]}
        if isinstance(name, str):
            look |= {"label": name, "linestyle": next(dashes), "linewidth": 1}
        axes.plot(steps, shown, marker="o" if len(steps) < 4 else None, **look)
    if is_log and any((values > 0).any() for values in lines.values()):
        style.log_axis(axes, "y", "")
    else:
        style.keep_above_zero(axes)
    if any(isinstance(name, str) for name in lines):
        axes.legend()
    axes.xaxis.set_major_locator(MaxNLocator(4, integer=True, steps=[1, 2, 5, 10]))
