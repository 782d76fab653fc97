from dataclasses import dataclass
from pathlib import Path

from nanochat_jax.cli.flags import (
    DebugFlags,
    PresetFlags,
    Switch,
    parse_pretraining,
    print_result,
)


@dataclass(frozen=True, kw_only=True)
class Flags(DebugFlags, PresetFlags):
    """Train a base model on prepared data. The same command again resumes."""

    data: list[str]
    """A folder that `nanochat prepare` wrote, or a mixture of them, each as DIR=WEIGHT."""
    out: Path
    """The folder of the run."""
    json: Switch = False
    """Print the result as JSON."""


def main(arguments: list[str]) -> None:
    flags, config = parse_pretraining(Flags, "pretrain", arguments)

    from nanochat_jax.training.pretrain import pretrain
    from nanochat_jax.training.results import summary

    result = pretrain(flags.data, flags.out, config)
    print_result(result, flags.json, lambda figures: summary(figures, flags.out))
