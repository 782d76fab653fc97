from dataclasses import dataclass
from pathlib import Path

from nanochat_jax.cli.flags import Switch, parse_layered, print_json
from nanochat_jax.config import SftConfig


@dataclass(frozen=True)
class Flags:
    """Fine-tune a run on conversations. The same command again resumes."""

    init: Path
    """The run to start from."""
    data: list[Path]
    """Files or folders of conversations, as JSON Lines, JSON or parquet with `messages`."""
    out: Path
    """The folder of the new run."""
    val: Path | None = None
    """Conversations for validation. None: 2% of the data."""
    architecture: Path | None = None
    """The Python file of a first run that has an architecture of its own. It is run."""
    config: Path | None = None
    """A TOML file of settings. Flags override it."""
    json: Switch = False
    """Print the result as JSON."""


def main(arguments: list[str]) -> None:
    flags, config = parse_layered(Flags, "sft", arguments, SftConfig())

    from nanochat_jax.stages.sft import sft
    from nanochat_jax.stages.supervised import summary

    result = sft(flags.init, flags.data, flags.out, config, flags.val, flags.architecture)
    if flags.json:
        print_json(result)
    else:
        print(summary(result, flags.out))
