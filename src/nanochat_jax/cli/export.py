from dataclasses import dataclass
from pathlib import Path

import tyro

from nanochat_jax.cli.flags import Switch, parse, print_result
from nanochat_jax.interop.options import ExportFormat
from nanochat_jax.runtime.console import say_notes


@dataclass(frozen=True, kw_only=True)
class Flags:
    """Write a run's newest weights for nanochat, for transformers, or as plain safetensors."""

    run: tyro.conf.Positional[Path]
    """The folder of a run."""
    format: ExportFormat
    """nanochat is upstream's own folder layout."""
    out: Path
    """A new folder."""
    architecture: Path | None = None
    """The Python file of a run that has an architecture of its own. It is run."""
    json: Switch = False
    """Print the files and the notes as JSON."""


def main(arguments: list[str]) -> None:
    flags = parse(Flags, "export", arguments)

    from nanochat_jax.interop.exporting import export

    result = export(flags.run, flags.format, flags.out, flags.architecture)
    say_notes(result["warnings"])
    print_result(result, flags.json, lambda _: flags.out)
