"""`report`: a sweep, a table or some runs, as one page and its figures."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nanochat_jax.config import require
from nanochat_jax.reports import curves, probes, rewards, scaling
from nanochat_jax.reports.page import Page, is_ours
from nanochat_jax.reports.style import styled
from nanochat_jax.runs import scores
from nanochat_jax.runs.folder import Run
from nanochat_jax.scaling.fit.analysis import Analysis, analyse
from nanochat_jax.scaling.fit.options import FitOptions
from nanochat_jax.scaling.fit.summary import introduction, sections
from nanochat_jax.scaling.folder import PLAN, Sweep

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
        if figure := rewards.reward_figure(by_reward):
            page.add("h2", "Reinforcement learning")
            page.table(rewards.reward_table(by_reward))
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
