from dataclasses import dataclass, field
from pathlib import Path

import tyro

from nanochat_jax.cli.flags import Inline, Switch, parse, print_json
from nanochat_jax.scaling.fit.options import FitOptions


@dataclass(frozen=True)
class Flags:
    """Fit scaling laws to a sweep or to any table of runs, and compare its variants."""

    source: tyro.conf.Positional[Path]
    """A sweep's folder, or a CSV with a row for each run."""
    options: Inline[FitOptions] = field(default_factory=FitOptions)
    json: Switch = False
    """Print the result as JSON."""


def main(arguments: list[str]) -> None:
    flags = parse(Flags, "fit", arguments)

    from nanochat_jax.scaling.fit.analysis import analyse, as_result
    from nanochat_jax.scaling.fit.summary import as_text

    found = analyse(flags.source, flags.options)
    if flags.json:
        print_json(as_result(found))
    else:
        print(as_text(found))
