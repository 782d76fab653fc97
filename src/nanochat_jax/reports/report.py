"""`report`: a sweep, a table or some runs, as one page and its figures."""

import base64
import html
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from nanochat_jax.errors import require
from nanochat_jax.files.storage import write_atomically
from nanochat_jax.reports import curves, probes, scaling
from nanochat_jax.reports.style import render, styled
from nanochat_jax.runs import scores
from nanochat_jax.runs.folder import Run
from nanochat_jax.runtime.console import numeric_columns, printable
from nanochat_jax.scaling.fit.analysis import Analysis, analyse
from nanochat_jax.scaling.fit.options import FitOptions
from nanochat_jax.scaling.fit.summary import introduction, sections
from nanochat_jax.scaling.folder import PLAN, Sweep

HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="generator" content="nanochat-jax">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body { font: 16px/1.5 system-ui, sans-serif; color: #1c1c1c; background: white;
  max-width: 60rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: break-word; }
h2 { font-size: 1.15rem; margin: 2.2rem 0 .6rem; }
figure { margin: 1.2rem 0; }
img { max-width: 100%; }
figcaption { color: #555; font-size: .9rem; }
.table { overflow-x: auto; }
table { border-collapse: collapse; font-size: .9rem; font-variant-numeric: tabular-nums; }
th, td { padding: .25rem .7rem; text-align: left; border-bottom: 1px solid #e4e4e4; }
th { border-color: #888; }
.number { text-align: right; }
td.number { white-space: nowrap; }
.warning { background: #fff6df; border-left: 4px solid #e69f00; padding: .4rem .8rem; }
pre { white-space: pre-wrap; background: #f5f5f5; padding: .6rem .8rem; margin-top: 0; }
</style>
"""
PIXELS_PER_INCH = 108


class Page:
    """Every method takes plain text, and escapes it."""

    def __init__(self, title: str) -> None:
        self._parts = [HEAD, f"<title>{_escape(title)}</title>\n<h1>{_escape(title)}</h1>"]
        self._figures: dict[str, Figure] = {}

    def add(self, tag: str, text: str) -> None:
        self._parts.append(f"<{tag}>{_escape(text)}</{tag}>")

    def warn(self, text: str) -> None:
        self._parts.append(f'<p class="warning">{_escape(text)}</p>')

    def table(self, rows: list[list[str]]) -> None:
        kinds = [' class="number"' * is_numeric for is_numeric in numeric_columns(rows)]
        self._parts.append('<div class="table"><table>')
        for place, row in enumerate(rows):
            tag = "td" if place else "th"
            cells = (f"<{tag}{k}>{_escape(c)}</{tag}>" for c, k in zip(row, kinds, strict=True))
            self._parts.append(f"<tr>{''.join(cells)}</tr>")
        self._parts.append("</table></div>")

    def figure(self, name: str, figure: Figure, caption: str) -> None:
        self._figures[name] = figure
        image = "data:image/svg+xml;base64," + base64.b64encode(render(figure, "svg")).decode()
        self._parts.append(
            f'<figure><img src="{image}" alt="Figure: {_escape(name)}" '
            f'width="{figure.get_figwidth() * PIXELS_PER_INCH:.0f}">'
            f"<figcaption>{_escape(caption)}</figcaption></figure>"
        )

    def write(self, path: Path, formats: tuple[str, ...]) -> None:
        """The figures also go beside the page, in a folder named after it."""
        folder = path.with_name(f"{path.stem}-figures")
        path.parent.mkdir(parents=True, exist_ok=True)
        for name, figure in self._figures.items():
            for kind in formats:
                folder.mkdir(exist_ok=True)
                write_atomically(folder / f"{name}.{kind}", render(figure, kind))
        write_atomically(path, "\n".join(self._parts) + "\n</html>\n")


def is_ours(path: Path) -> bool:
    with path.open("rb") as file:
        return b'name="generator" content="nanochat-jax"' in file.read(len(HEAD))


def _escape(text: str) -> str:
    return html.escape(printable(text).encode(errors="backslashreplace").decode())


# `report`: a sweep, a table or some runs, as one page and its figures.

PAGE = "report.html"
FORMATS = ("png", "svg")
# Each figure's caption, and the section that it belongs to.
FIGURES = {
    "ablation": ("ablation", "Dots are means, ticks are seeds, and lines are 95% intervals."),
    "isoflop": ("minima", "Each curve is one budget. Dots are runs, and stars are minima."),
    "frontier": ("frontier", "Bands are 95% intervals, and stars are the IsoFLOP minima."),
    "envelope": ("frontier", "A curve for each run, and the lowest at each amount of compute."),
    "law": ("law", "Each run's final loss."),
    "residuals": ("law", "A trend here means that the law's form doesn't suit these runs."),
}
POINT_COLUMNS = {
    "point": "{}", "variant": "{}", "shape": "{}", "seed": "{}", "params": "{:,}", "tokens": "{:,}",
    "flops": "{:.3g}", "epochs": "{:.2f}", "loss": "{:.4f}", "bpb": "{:.4f}", "status": "{}",
}  # fmt: skip


def report(
    sources: Sequence[Path],
    out: Path | None = None,
    formats: tuple[str, ...] = FORMATS,
    options: FitOptions | None = None,
) -> Path:
    """Returns the page's path. `sources` is one sweep, one CSV, or any number of runs."""
    require(bool(sources), "Name a sweep, a CSV or some runs.")
    studies = [source for source in sources if source.is_file() or (source / PLAN).exists()]
    if not studies:
        require(options in (None, FitOptions()), "The fit's flags are for a sweep or a CSV.")
        return write_runs(sources, out, formats)
    require(len(sources) == 1, f"{studies[0]} isn't a run, so it needs a report to itself.")
    return write_study(analyse(sources[0], options or FitOptions()), sources[0], out, formats)


def write_study(
    found: Analysis, source: Path, out: Path | None = None, formats: tuple[str, ...] = FORMATS
) -> Path:
    path = _page_path(out or (source if source.is_dir() else Path(f"{source.stem}.html")))
    page = Page(source.resolve().name)
    page.add("p", introduction(found))
    for warning in found.warnings:
        page.warn(warning)
    with styled():
        figures = scaling.figures(found)

        def draw(section: str | None) -> None:
            for name in [name for name in figures if section in (None, FIGURES[name][0])]:
                page.figure(name, figures.pop(name), FIGURES[name][1])

        for section in sections(found):
            page.add("h2", section.title)
            page.table(section.table)
            if section.text:
                page.add("p", section.text)
            draw(section.name)
        draw(None)
        page.add("h2", "Runs")
        _list_runs(page, found, source)
        page.write(path, formats)
    return path


def _list_runs(page: Page, found: Analysis, source: Path) -> None:
    if not source.is_dir():
        names = ["params", "tokens", "flops", "loss"]
        cells = [[f"{getattr(row, name):.5g}" for name in names] for row in found.table.rows]
        page.table([names, *cells])
        return
    sweep = Sweep.open(source)
    rows: list[dict[str, Any]] = sweep.rows()
    per_set = {name: "{:.4f}" for row in rows for name in row if name.startswith("bpb_")}
    columns = POINT_COLUMNS | per_set
    cells = [
        ["–" if r.get(k) is None else f.format(r[k]) for k, f in columns.items()] for r in rows
    ]
    page.table([list(columns), *cells])
    for point in sweep.points:
        if failure := sweep.failure(point):
            page.warn(f"Point {point.index} ({point.label}): {failure['message']}")


def write_runs(folders: Sequence[Path], out: Path | None, formats: tuple[str, ...]) -> Path:
    runs = {str(folder): Run.open(folder) for folder in folders}
    if len({folder.resolve().name for folder in folders}) == len(runs):
        runs = {run.folder.resolve().name: run for run in runs.values()}
    path = _page_path(out or (folders[0] if len(runs) == 1 else Path(PAGE)))
    page = Page(", ".join(runs) if len(runs) < 4 else f"{len(runs)} runs")
    if len({run.description["data_fingerprint"] for run in runs.values()}) > 1:
        page.warn("These runs have different data, so their losses may not compare.")
    if synthetic := [name for name, run in runs.items() if run.is_synthetic]:
        page.warn(f"{', '.join(synthetic)}: learned from synthetic stories.")
    for name, run in runs.items():
        for note in (run.result() or {"warnings": ["It is unfinished."]})["warnings"]:
            page.warn(f"{name}: {note}")
    page.add("h2", "Training")
    page.table(curves.score_table(runs))
    by_reward = {name: run for name, run in runs.items() if run.description["stage"] == "rl"}
    with styled():
        if figure := curves.loss_figure({n: run for n, run in runs.items() if n not in by_reward}):
            page.figure("loss", figure, "Lines are the training loss, and dots are validations.")
        if figure := curves.reward_figure(by_reward):
            page.add("h2", "Reinforcement learning")
            page.table(curves.reward_table(by_reward))
            caption = "Dots are held-out problems, and thin lines each step's own replies."
            page.figure("rewards", figure, f"{caption} For those, k is the size of a group.")
        for place, (name, run) in enumerate(runs.items(), 1):
            if figure := probes.probe_figure(run):
                page.add("h2", f"Inside {name}")
                caption = "A line for each layer. Gradients and updates are of all its weights."
                page.figure("probes" + f"-{place}" * (len(runs) > 1), figure, caption)
        for name, run in runs.items():
            _list_scores(page, name, run)
        if table := curves.difference_table(runs):
            page.add("h2", "Settings that differ")
            page.table(table)
        for name, run in runs.items():
            _list_samples(page, name, run)
        page.write(path, formats)
    return path


def _list_scores(page: Page, name: str, run: Run) -> None:
    step, found = scores.saved(run.folder)
    if found:
        page.add("h2", f"Scores of {name} at step {step:,}")
        page.table(scores.table(found + scores.means(found)))
    for score in found:
        for note in score.warnings:
            page.warn(f"{score.name}: {note}")


def _list_samples(page: Page, name: str, run: Run) -> None:
    if sampled := [r for r in run.metrics() if "sample" in r or r.get("samples")]:
        page.add("h2", f"Samples from {name}")
    for record in sampled:
        if "sample" in record:
            page.add("small", f"Step {record['step']:,}, loss {record['val_loss']:.4f}")
            page.add("pre", record["sample"])
        else:
            page.add("small", f"Step {record['step']:,}, reward {record['val_reward']:.3f}")
            form = "{prompt}\n→ {reply}  (reward {reward:g})"
            page.add("pre", "\n\n".join(form.format(**one) for one in record["samples"]))


def _page_path(out: Path) -> Path:
    is_page = out.suffix.lower() in (".html", ".htm") and not out.is_dir()
    require(is_page or not out.is_file(), f"{out} is a file. Give --out a folder or a .html name.")
    path = out if is_page else out / PAGE
    require(not path.exists() or is_ours(path), f"{path} isn't a report. Choose another --out.")
    return path
