from dataclasses import dataclass
from pathlib import Path

import tyro

from nanochat_jax.cli.flags import parse


@dataclass(frozen=True)
class Flags:
    """Add a LoRA run's adapter into its weights, which makes an ordinary run."""

    run: tyro.conf.Positional[Path]
    """A run that was trained with --lora.rank."""
    out: Path
    """The folder of the new run."""
    architecture: Path | None = None
    """The Python file of a run that has an architecture of its own. It is run."""


def main(arguments: list[str]) -> None:
    flags = parse(Flags, "merge", arguments)

    from nanochat_jax.training.merge import merge

    merge(flags.run, flags.out, flags.architecture)
    print(flags.out)
