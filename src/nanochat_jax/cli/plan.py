import os
from dataclasses import dataclass
from pathlib import Path

from nanochat_jax import settings
from nanochat_jax.cli.flags import Inline, Switch, parse_layered, peek, print_json
from nanochat_jax.config import PretrainConfig
from nanochat_jax.hardware import Rental


@dataclass(frozen=True)
class Flags:
    """Say what `pretrain` would take with these settings: memory, hours and cost."""

    rental: Inline[Rental] = Rental()
    preset: str | None = None
    """nano, small, medium, large, xlarge or speedrun."""
    config: Path | None = None
    """A TOML file of settings. It overrides the preset, and flags override it."""
    json: Switch = False
    """Print the plan as JSON."""


def main(arguments: list[str]) -> None:
    name = peek("--preset", arguments)
    defaults = settings.preset(name) if name else PretrainConfig()
    flags, config = parse_layered(Flags, "plan", arguments, defaults)
    os.environ["JAX_PLATFORMS"] = "cpu"  # a plan takes no accelerator, and looks for none

    from nanochat_jax.diagnostics.plan import describe, plan

    found = plan(config, flags.rental)
    if flags.json:
        print_json(found)
    else:
        print(describe(found))
