import sys
from dataclasses import dataclass, replace
from pathlib import Path

import tyro

from nanochat_jax.cli.flags import DebugFlags, Switch, parse, print_json
from nanochat_jax.config import ModelConfig
from nanochat_jax.runtime.console import printable

# Small, but with shared key heads, both kinds of window, and layers with and without values.
SMALL = ModelConfig(depth=3, width=48, heads=4, kv_heads=2, context=32, short_window=8)


@dataclass(frozen=True)
class Flags(DebugFlags):
    """Check that an architecture is causal, decodes as it trains, and trains every weight."""

    file: tyro.conf.Positional[Path]
    """A Python file with a `class Model(GPT)`. It is run."""
    model: ModelConfig = SMALL
    json: Switch = False
    """Print the findings as JSON."""


def main(arguments: list[str]) -> None:
    flags = parse(Flags, "check", arguments)

    from nanochat_jax.debug.check import check

    findings = check(replace(flags.model, architecture=str(flags.file)))
    if flags.json:
        print_json({name: finding._asdict() for name, finding in findings.items()})
    else:
        for name, (passed, detail) in findings.items():
            print(printable(f"{'ok    ' if passed else 'FAILED'}  {name}: {detail}"))
    if not all(finding.passed for finding in findings.values()):
        sys.exit(1)
