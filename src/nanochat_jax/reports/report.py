"""Writes a sweep, a table of runs or some runs as one HTML page, with its figures beside it.

A sweep or a table, which is called a study here, gets its fits. Runs get their curves, scores and
samples.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from nanochat_jax.config.commands import FitOptions
from nanochat_jax.errors import require
from nanochat_jax.files.storage import write_atomically
from nanochat_jax.reports import curves, laws, probes, scaling, series
from nanochat_jax.reports.comparison import write_comparison
from nanochat_jax.reports.listing import parent_name
from nanochat_jax.reports.page import FORMATS, LIVE_NOTICE, PAGE, RELOAD, Page, page_path
from nanochat_jax.reports.snapshots import Snapshot, holds_runs, open_runs
from nanochat_jax.reports.style import styled
from nanochat_jax.runs import forecasts, scores
from nanochat_jax.runs.folder import split_step
from nanochat_jax.scaling.fit.analysis import analyse
from nanochat_jax.scaling.fit.findings import Analysis
from nanochat_jax.scaling.fit.summary import introduction, sections
from nanochat_jax.scaling.fit.table import Row
from nanochat_jax.scaling.folder import PLAN, Sweep, columns_of
from nanochat_jax.scaling.ledger import LEDGER

MOST_IN_DETAIL = 12  # runs whose probes and samples are shown
# For each figure of a study: the section that it belongs to, and its caption.
FIGURES = {
    "ablation": ("ablation", "Dots are means, ticks are seeds, and lines are 95% intervals."),
    "isoflop": ("minima", "Each curve is one budget. Dots are runs, and stars are minima."),
    "frontier": ("frontier", "Bands are 95% intervals, and stars are the IsoFLOP minima."),
    "envelope": ("frontier", "A curve for each run, and the lowest at each amount of compute."),
    "law": ("law", "Each run's final loss."),
    "residuals": ("law", "A trend here means that the law's form doesn't suit these runs."),
    "forecast": (
        "forecast",
        "Left: each form on the way to the target, with the chosen one thick. Darker runs are more "
        "like the target. Right: how each form missed the runs that the back-test hid.",
    ),
    "optima": (
        "optima",
        "A line for each size and horizon, darker for more compute. A cross is a diverged run.",
    ),
    "settings": (
        "settings",
        "Dots are the optima, carried by the law to the target's D on the left, and to its N on "
        "the right. A triangle is at the edge of its grid, and points to the optimum.",
    ),
    "mixture": (
        "mixture",
        "The heaviest sets. Along a line, the others keep their recommended proportions.",
    ),
    "mixture-check": ("mixture-forms", "Each run, as the law predicts it when it is held out."),
    "repeats": (
        "repeats",
        "A trend on the right means that the law's form doesn't suit these runs.",
    ),
    "task": (
        "task",
        "The chosen form is thick. The bar includes the forecast's error in the loss.",
    ),
}
# The columns of a sweep's table that the page shows, each with its format.
POINT_COLUMNS = {
    "point": "", "variant": "", "shape": "", "seed": "", "params": ",", "tokens": ",",
    "flops": ".3g", "epochs": ".2f", "loss": ".4f", "bpb": ".4f", "status": "",
}  # fmt: skip


def report(
    sources: Sequence[Path],
    out: Path | None = None,
    formats: tuple[str, ...] = FORMATS,
    options: FitOptions | None = None,
) -> Path:
    """Writes the page for one sweep, CSV or ledger, or for any runs, and returns its path."""
    if len(sources) == 1 and (sources[0] / LEDGER).exists():
        return write_comparison(sources[0], None, out, formats)
    if study := study_of(sources, options):
        return write_study(analyse(study, options or FitOptions()), study, out, formats)
    return write_runs(sources, out, formats)


def study_of(sources: Sequence[Path], options: FitOptions | None) -> Path | None:
    """Returns the sweep or the CSV that is named, or None if the sources are runs."""
    require(bool(sources), "Name a sweep, a CSV or some runs.")
    studies = [source for source in sources if source.is_file() or (source / PLAN).exists()]
    if not studies:
        require(options in (None, FitOptions()), "The fit's flags are for a sweep or a CSV.")
        return None
    require(len(sources) == 1, f"{studies[0]} isn't a run, so it needs a report to itself.")
    return sources[0]


def write_study(
    analysis: Analysis, source: Path, out: Path | None = None, formats: tuple[str, ...] = FORMATS
) -> Path:
    """Writes the page for a sweep or a CSV that has been analysed, and returns its path."""
    default_out = source if source.is_dir() else Path(f"{source.stem}.html")
    path = page_path(out or default_out)
    page = Page(source.resolve().name)
    page.add("p", introduction(analysis))
    for warning in analysis.warnings:
        page.warn(warning)
    with styled():
        figures = scaling.figures(analysis) | laws.figures(analysis)
        for section in sections(analysis):
            page.add("h2", section.title)
            page.table(section.table)
            if section.text:
                page.add("p", section.text)
            for name, (section_name, caption) in FIGURES.items():
                if section_name == section.name and name in figures:
                    page.figure(name, figures.pop(name), caption)
        for name, figure in figures.items():  # those whose section isn't there
            _, caption = FIGURES[name]
            page.figure(name, figure, caption)
        page.add("h2", "Runs")
        if source.is_dir():
            _add_points(page, Sweep.open(source))
        else:
            _add_rows(page, analysis.table.rows)
        page.write(path, formats)
    return path


def write_runs(
    sources: Sequence[Path], out: Path | None, formats: tuple[str, ...], is_live: bool = False
) -> Path:
    """Writes the page that compares some runs, or those below some folders. Returns its path."""
    runs, damaged = open_runs(sources)
    # RL's runs have no line among the losses. With them last, a run has one colour throughout.
    runs = dict(sorted(runs.items(), key=lambda pair: pair[1].description["stage"] == "rl"))
    title = ", ".join(runs) if len(runs) < 4 else f"{len(runs):,} runs"
    default_out = Path(PAGE)
    if len(sources) == 1:
        default_out, step = split_step(sources[0])
        if step is not None:
            default_out /= f"report-{step}.html"
        elif holds_runs(default_out):
            title = default_out.resolve().name
    path = page_path(out or default_out)
    page = Page(title, is_live)
    for warning in damaged:
        page.warn(warning)
    _add_warnings(page, runs)
    page.add("h2", "Training")
    page.table(curves.score_table(runs))
    for name, run in runs.items():
        if parent := parent_name(run.entry.parent):
            page.add("p", f"{name} started from {parent}.")
    in_detail = runs if len(runs) <= MOST_IN_DETAIL else {}
    with styled():
        _add_curves(page, runs)
        _add_forecasts(page, in_detail)
        _add_probes(page, in_detail)
        if figure := series.score_figure(runs):
            page.add("h2", "Scores over training")
            page.figure("scores", figure, "Bars are standard errors, and a grey line is chance.")
        for name, run in runs.items():
            _add_scores(page, name, run)
        if table := curves.difference_table(runs):
            page.add("h2", "Settings that differ")
            page.table(table)
        for name, run in in_detail.items():
            _add_samples(page, name, run)
        if not in_detail:
            page.add("p", f"Probes and samples are in a report of up to {MOST_IN_DETAIL} runs.")
        page.write(path, formats)
    return path


def stop_reloading(path: Path) -> None:
    """Makes a live page an ordinary one, which tells the reader that it stays as it is."""
    if path.exists():
        text = path.read_text(encoding="utf-8")
        write_atomically(path, text.replace(RELOAD, "").replace(LIVE_NOTICE, ""))


def _add_points(page: Page, sweep: Sweep) -> None:
    """Adds the table of a sweep's points, and a warning for each that failed."""
    rows = sweep.rows()
    columns = dict(POINT_COLUMNS)
    if any(row["search"] for row in rows):
        columns |= {"lr": ".3g", "batch_tokens": ","}
    if any(row["parent"] is not None for row in rows):
        columns |= {"parent": "", "spent_flops": ".3g"}
    columns |= {name: ".3f" for name in columns_of(rows) if name.startswith("w_")}
    columns |= {name: ".4f" for name in columns_of(rows) if name.startswith("bpb_")}
    table = [list(columns)]
    for row in rows:
        cells = []
        for name, style in columns.items():
            cells.append("–" if row.get(name) is None else format(row[name], style))
        table.append(cells)
    page.table(table)
    for point in sweep.points:
        if failure := sweep.failure(point):
            page.warn(f"Point {point.index} ({point.label}): {failure['message']}")


def _add_rows(page: Page, rows: list[Row]) -> None:
    """Adds the table of the runs that were read from a CSV."""
    names = ["params", "tokens", "flops", "loss"]
    names = [name for name in names if math.isfinite(getattr(rows[0], name))]
    cells = [[*(getattr(row, name) for name in names), *row.extra.values()] for row in rows]
    page.table([[*names, *rows[0].extra], *([f"{value:.5g}" for value in row] for row in cells)])


def _add_warnings(page: Page, runs: dict[str, Snapshot]) -> None:
    if len({run.description["data_fingerprint"] for run in runs.values()}) > 1:
        page.warn("These runs have different data, so their losses may not compare.")
    if synthetic := [name for name, run in runs.items() if run.is_synthetic]:
        page.warn(f"{_some(synthetic)}: learned from synthetic stories.")
    names_by_warning = defaultdict(list)
    for name, run in runs.items():
        warnings = list((run.result() or {}).get("warnings", []))
        if run.step is None and run.entry.message:
            warnings.append(run.entry.message)
        elif run.step is None and not run.result():
            is_training = run.entry.status == "running"
            warnings.append("It is training." if is_training else "It is unfinished.")
        for warning in warnings:
            names_by_warning[warning].append(name)
    for warning, names in names_by_warning.items():
        page.warn(f"{_some(names)}: {warning}")


def _some(names: list[str]) -> str:
    more = len(names) - MOST_IN_DETAIL
    return ", ".join(names[:MOST_IN_DETAIL]) + (f" and {more:,} more" if more > 0 else "")


def _add_curves(page: Page, runs: dict[str, Snapshot]) -> None:
    """Adds the rewards of the RL runs, after the losses of the others."""
    rl_runs = {name: run for name, run in runs.items() if run.description["stage"] == "rl"}
    other_runs = {name: run for name, run in runs.items() if name not in rl_runs}
    if figure := curves.loss_figure(other_runs):
        caption = "Lines are the training loss, and dots are validations."
        if any(run.inherited("tokens") for run in other_runs.values()):
            caption += " A branch's tokens and FLOPs include its parent's, and its seconds don't."
        if len(other_runs) > curves.LOOKS:
            caption += f" Only a report of up to {curves.LOOKS} runs has a legend."
        page.figure("loss", figure, caption)
    if figure := curves.reward_figure(rl_runs):
        page.add("h2", "Reinforcement learning")
        page.table(curves.reward_table(rl_runs))
        caption = (
            "Dots are held-out problems, and thin lines each step's own replies. "
            "For those, k is the size of a group."
        )
        page.figure("rewards", figure, caption)
    if figure := series.experiment_figure(runs):
        page.add("h2", "The experiment's values")
        page.figure(
            "experiment", figure, "The values and the losses that were logged at each step."
        )


def _add_forecasts(page: Page, runs: dict[str, Snapshot]) -> None:
    """Adds each forecast that was registered, beside what was measured once the run has ended."""
    for number, (name, run) in enumerate(runs.items(), 1):
        if forecast := (run.result() or {}).get("forecast") or run.description.get("forecast"):
            page.add("h2", f"The forecast for {name}")
            page.add("p", forecasts.describe(forecast))
            caption = "The forecast is of the last validation, which reads all the held-out text."
            figure_name = f"forecast-{number}" if len(runs) > 1 else "forecast"
            page.figure(figure_name, series.forecast_figure(run, forecast), caption)


def _add_probes(page: Page, runs: dict[str, Snapshot]) -> None:
    caption = "A line for each layer. Gradients and updates are of all its weights."
    for number, (name, run) in enumerate(runs.items(), 1):
        if figure := probes.probe_figure(run):
            page.add("h2", f"Inside {name}")
            page.figure(f"probes-{number}" if len(runs) > 1 else "probes", figure, caption)


def _add_scores(page: Page, name: str, run: Snapshot) -> None:
    """Adds the scores that `eval` has saved with the run."""
    over_steps = {task: by_step for task, by_step in run.history.items() if len(by_step) > 1}
    if over_steps:
        page.add("h2", f"Scores of {name} by step")
        page.table(scores.table_by_step(over_steps))
    step, saved = scores.saved(run.folder, run.step)
    if saved:
        page.add("h2", f"Scores of {name} at step {step:,}")
        page.table(scores.table(saved + scores.means(saved)))
    for score in saved:
        for warning in score.warnings:
            page.warn(f"{score.name}: {warning}")


def _add_samples(page: Page, name: str, run: Snapshot) -> None:
    """Adds the text that the run wrote at each validation. An RL run has several replies."""
    records = [record for record in run.metrics() if "sample" in record or record.get("samples")]
    if records:
        page.add("h2", f"Samples from {name}")
    for record in records:
        if "sample" in record:
            page.add("small", f"Step {record['step']:,}, loss {record['val_loss']:.4f}")
            page.add("pre", record["sample"])
        else:
            page.add("small", f"Step {record['step']:,}, reward {record['val_reward']:.3f}")
            replies = [
                f"{sample['prompt']}\n→ {sample['reply']}  (reward {sample['reward']:g})"
                for sample in record["samples"]
            ]
            page.add("pre", "\n\n".join(replies))
