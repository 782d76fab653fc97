from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import tyro

from nanochat_jax.cli.flags import Inline, parse
from nanochat_jax.scaling.fit.options import FitOptions


@dataclass(frozen=True)
class Flags:
    """Write one HTML page, and its figures as files. A sweep or a CSV takes the flags of fit."""

    sources: tyro.conf.Positional[list[Path]]
    """A sweep, a CSV, or one or more runs."""
    out: Path | None = None
    """The page, or a folder for it. None: in the sweep or the run, and otherwise here."""
    formats: tuple[Literal["png", "svg", "pdf"], ...] = ("png", "svg")
    """The types of the figures' files."""
    options: Inline[FitOptions] = field(default_factory=FitOptions)


def main(arguments: list[str]) -> None:
    flags = parse(Flags, "report", arguments)

    from nanochat_jax.reports.report import report

    print(report(flags.sources, flags.out, flags.formats, flags.options))
