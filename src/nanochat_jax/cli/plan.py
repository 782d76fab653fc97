import os
from dataclasses import dataclass

from nanochat_jax.cli.flags import (
    Inline,
    PresetFlags,
    Switch,
    parse_pretraining,
    print_result,
)
from nanochat_jax.runtime.hardware import Rental


@dataclass(frozen=True, kw_only=True)
class Flags(PresetFlags):
    """Say what `pretrain` would take with these settings: memory, hours and cost."""

    rental: Inline[Rental] = Rental()
    json: Switch = False
    """Print the plan as JSON."""


def main(arguments: list[str]) -> None:
    flags, config = parse_pretraining(Flags, "plan", arguments)
    os.environ["JAX_PLATFORMS"] = "cpu"  # a plan takes no accelerator, and looks for none

    from nanochat_jax.debug.plan import describe, plan

    found = plan(config, flags.rental)
    print_result(found, flags.json, describe)
