from dataclasses import dataclass
from pathlib import Path

from nanochat_jax.cli.flags import RunFlags, ScoringFlags, Switch, parse, print_result


@dataclass(frozen=True, kw_only=True)
class Flags(ScoringFlags, RunFlags):
    """Score a run, and save the scores with it. The same command again resumes."""

    tasks: tuple[str, ...] = ()
    """bpb; core, or tasks of it such as copa; chatcore, or arc-easy, arc-challenge, mmlu, gsm8k and
    humaneval; arithmetic, spelling or letters; or a file of prompts with answers. None: bpb, and
    core for a base run or chatcore for any other."""
    data: Path | None = None
    """Text or prepared data for bpb. None: the figure of the run's own closing validation."""
    reward: Path | None = None
    """A Python file that defines `reward(reply, record)`, for tasks outside chatcore. It is run."""
    json: Switch = False
    """Print the scores as JSON."""


def main(arguments: list[str]) -> None:
    flags = parse(Flags, "eval", arguments)

    from nanochat_jax.evals.evaluate import EvalOptions, describe, evaluate

    options = EvalOptions(flags.task_data, flags.data, flags.limit, flags.run_code, flags.reward)
    found = evaluate(flags.run, flags.tasks, options, flags.device, flags.dtype, flags.architecture)
    print_result(found, flags.json, describe)
