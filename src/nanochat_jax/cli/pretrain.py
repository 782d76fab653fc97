from dataclasses import dataclass
from pathlib import Path

from nanochat_jax import settings
from nanochat_jax.cli.flags import Switch, parse_layered, peek, print_json
from nanochat_jax.config import PretrainConfig


@dataclass(frozen=True)
class Flags:
    """Train a base model on prepared data. The same command again resumes."""

    data: list[str]
    """A folder that `nanochat prepare` wrote, or a mixture of them, each as DIR=WEIGHT."""
    out: Path
    """The folder of the run."""
    preset: str | None = None
    """nano, small, medium, large, xlarge or speedrun."""
    config: Path | None = None
    """A TOML file of settings. It overrides the preset, and flags override it."""
    json: Switch = False
    """Print the result as JSON."""


def main(arguments: list[str]) -> None:
    name = peek("--preset", arguments)
    defaults = settings.preset(name) if name else PretrainConfig()
    flags, config = parse_layered(Flags, "pretrain", arguments, defaults)

    from nanochat_jax.stages.pretrain import pretrain
    from nanochat_jax.stages.supervised import summary

    result = pretrain(flags.data, flags.out, config)
    if flags.json:
        print_json(result)
    else:
        print(summary(result, flags.out))
