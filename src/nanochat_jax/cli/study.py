"""The commands that study finished runs: fit and report.

`sweep`, which trains those runs, is in sweep.py, so that it starts without waiting for NumPy.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import tyro

from nanochat_jax.cli.flags import Inline, Switch, parse, print_json
from nanochat_jax.scaling.fit.options import FitOptions


@dataclass(frozen=True)
class FitFlags:
    """Fit scaling laws to a sweep or to any table of runs, and compare its variants."""

    source: tyro.conf.Positional[Path]
    """A sweep's folder, or a CSV with a row for each run."""
    options: Inline[FitOptions] = field(default_factory=FitOptions)
    json: Switch = False
    """Print the result as JSON."""


def run_fit(arguments: list[str]) -> None:
    flags = parse(FitFlags, "fit", arguments)

    from nanochat_jax.scaling.fit.analysis import analyse, as_result
    from nanochat_jax.scaling.fit.summary import as_text

    analysis = analyse(flags.source, flags.options)
    if flags.json:
        print_json(as_result(analysis))
    else:
        print(as_text(analysis))


@dataclass(frozen=True)
class ReportFlags:
    """Write one HTML page, and its figures as files. A sweep or a CSV takes the flags of fit."""

    sources: tyro.conf.Positional[list[Path]]
    """A sweep, a CSV, or one or more runs."""
    out: Path | None = None
    """The page, or a folder for it. None: in the sweep or the run, and otherwise here."""
    formats: tuple[Literal["png", "svg", "pdf"], ...] = ("png", "svg")
    """The file formats of the figures."""
    options: Inline[FitOptions] = field(default_factory=FitOptions)


def run_report(arguments: list[str]) -> None:
    flags = parse(ReportFlags, "report", arguments)

    from nanochat_jax.reports.report import report

    print(report(flags.sources, flags.out, flags.formats, flags.options))
