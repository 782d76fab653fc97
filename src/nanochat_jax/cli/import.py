from dataclasses import dataclass, field
from pathlib import Path

import tyro

from nanochat_jax.cli.flags import Inline, Switch, parse, print_result
from nanochat_jax.interop.options import ImportOptions
from nanochat_jax.runtime.console import say_notes


@dataclass(frozen=True, kw_only=True)
class Flags:
    """Make a run of a model from nanochat or transformers. No code in its files is run."""

    source: tyro.conf.Positional[str]
    """A folder, or a repository of the hub as OWNER/NAME or OWNER/NAME@REVISION."""
    out: Path
    """The folder of the new run."""
    options: Inline[ImportOptions] = field(default_factory=ImportOptions)
    json: Switch = False
    """Print the result as JSON."""


def main(arguments: list[str]) -> None:
    flags = parse(Flags, "import", arguments)

    from nanochat_jax.interop.importing import import_run

    result = import_run(flags.source, flags.out, flags.options)
    say_notes(result["warnings"])
    print_result(result, flags.json, lambda _: flags.out)
