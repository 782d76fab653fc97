from dataclasses import dataclass
from pathlib import Path

from nanochat_jax.cli.flags import (
    PresetFlags,
    Switch,
    parse_layered,
    parse_pretraining,
    peek,
    print_result,
)
from nanochat_jax.config import PretrainConfig, settings
from nanochat_jax.errors import require
from nanochat_jax.runs.folder import ARCHITECTURE, Run


@dataclass(frozen=True, kw_only=True)
class Flags(PresetFlags):
    """Say where a training step's time goes, and what bounds it. It takes pretrain's settings."""

    run: Path | None = None
    """A run whose model and batch to start from, in place of a preset. `profile RUN` does too."""
    data: tuple[str, ...] = ()
    """Prepared data, as pretrain takes it. None: random tokens."""
    trace: Path = Path("trace.json")
    """Where the trace for Perfetto goes."""
    operations: int = 12
    """How many of the costliest operations to list."""
    json: Switch = False
    """Print the profile as JSON."""


def main(arguments: list[str]) -> None:
    if arguments and not arguments[0].startswith("-"):
        arguments = ["--run", *arguments]
    if folder := peek("--run", arguments):
        flags, config = parse_layered(Flags, "profile", arguments, _settings_of(Path(folder)))
        require(not flags.preset, "A run has its own settings. Leave out --preset.")
        own = config.model.architecture
        require(
            not own or Path(own).exists(),
            f"{folder} has an architecture of its own, which is Python code. Read it, and if you "
            f"trust it, pass --model.architecture {Path(folder, ARCHITECTURE)}.",
        )
    else:
        flags, config = parse_pretraining(Flags, "profile", arguments)

    from nanochat_jax.debug.profile import describe, profile

    found = profile(config, flags.data, flags.trace, flags.operations)
    print_result(found, flags.json, describe)


def _settings_of(folder: Path) -> PretrainConfig:
    run = Run.open(folder)
    recipe, context = run.description["recipe"], run.model.context
    batch = -(-recipe["batch_tokens"] // context) * context  # RL's rows are shorter
    train = {"steps": recipe["steps"], "batch_tokens": batch, "optimizer": recipe["optimizer"]}
    return settings.override(PretrainConfig(model=run.model), {"train": train})
