import sys
from dataclasses import dataclass

from nanochat_jax.cli.flags import PresetFlags, Switch, parse_pretraining, print_result
from nanochat_jax.debug.doctor import describe, doctor


@dataclass(frozen=True, kw_only=True)
class Flags(PresetFlags):
    """List versions, devices and the kernels for pretrain's settings. A fault gives status 1."""

    json: Switch = False
    """Print the findings as JSON."""


def main(arguments: list[str]) -> None:
    flags, config = parse_pretraining(Flags, "doctor", arguments)
    found = doctor(config)
    print_result(found, flags.json, describe)
    if found["faults"]:
        sys.exit(1)
