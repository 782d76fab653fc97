from dataclasses import dataclass
from pathlib import Path

from nanochat_jax.cli.flags import FinetuneFlags, parse_layered, peek, print_result
from nanochat_jax.config import settings


@dataclass(frozen=True, kw_only=True)
class Flags(FinetuneFlags):
    """Improve a chat run on a task by its rewards, with GRPO. The same command again resumes."""

    task: str
    """gsm8k, arithmetic, spelling, letters, mmlu, arc-easy or arc-challenge. Or a file of your own,
    whose records have a `prompt` and an `answer`."""
    reward: Path | None = None
    """A Python file that defines `reward(reply, record)`, in place of the task's own. It is run."""
    val: Path | None = None
    """Prompts for validation. None: a task's own test split, or 5% of a file."""
    preset: str = "grpo"
    """grpo, or nanochat for upstream's simpler loss."""


def main(arguments: list[str]) -> None:
    defaults = settings.rl_preset(peek("--preset", arguments) or "grpo")
    flags, config = parse_layered(Flags, "rl", arguments, defaults)

    from nanochat_jax.training.grpo import rl, summary

    files = flags.val, flags.reward, flags.architecture, flags.task_data
    result = rl(flags.init, flags.task, flags.out, config, *files)
    print_result(result, flags.json, lambda figures: summary(figures, flags.out))
