from dataclasses import dataclass
from pathlib import Path

from nanochat_jax.cli.flags import FinetuneFlags, parse_layered, print_result
from nanochat_jax.config import SftConfig


@dataclass(frozen=True, kw_only=True)
class Flags(FinetuneFlags):
    """Fine-tune a run on conversations. The same command again resumes."""

    data: list[str]
    """Files or folders of conversations; the tasks smoltalk, mmlu, gsm8k, arc-easy, arc-challenge,
    arithmetic, spelling and letters; or nanochat, for upstream's mixture. NAME=3 takes a set three
    times an epoch."""
    val: Path | None = None
    """Conversations for validation. None: each task's test split, and 5% of each file."""


def main(arguments: list[str]) -> None:
    flags, config = parse_layered(Flags, "sft", arguments, SftConfig())

    from nanochat_jax.training.results import summary
    from nanochat_jax.training.sft import sft

    files = flags.val, flags.architecture, flags.task_data
    result = sft(flags.init, flags.data, flags.out, config, *files)
    print_result(result, flags.json, lambda figures: summary(figures, flags.out))
