from dataclasses import dataclass
from pathlib import Path

from nanochat_jax.cli.flags import DebugFlags, ScoringFlags, Switch, parse_layered, print_json
from nanochat_jax.config import SpeedrunConfig, settings


@dataclass(frozen=True, kw_only=True)
class Flags(DebugFlags, ScoringFlags):
    """Do nanochat's whole recipe, sized by --model.depth. The same command again resumes."""

    out: Path = Path("runs/speedrun")
    """The folder for the data, the runs and the report."""
    data: tuple[str, ...] = ()
    """Text to pretrain on, as `prepare` takes it. None: as much of ClimbMix as the depth needs."""
    with_rl: Switch = False
    """End with upstream's RL on GSM8K, which its own speedrun leaves out."""
    config: Path | None = None
    """A TOML file of settings. Flags override it."""
    json: Switch = False
    """Print every stage's figures as JSON."""


def main(arguments: list[str]) -> None:
    defaults = settings.override(SpeedrunConfig(), settings.PRESETS["speedrun"])
    flags, config = parse_layered(Flags, "speedrun", arguments, defaults)

    from nanochat_jax.evals.evaluate import EvalOptions, describe
    from nanochat_jax.pipelines.speedrun import speedrun
    from nanochat_jax.reports.report import report

    options = EvalOptions(flags.task_data, limit=flags.limit, run_code=flags.run_code)
    figures = speedrun(flags.out, config, flags.data, options, flags.with_rl)
    page = report([flags.out / name for name in figures], flags.out)
    if flags.json:
        print_json(figures | {"report": str(page)})
        return
    for name, stage in figures.items():
        print(f"{flags.out / name}\n{describe(stage['eval'])}\n")
    print(f"The report is {page}. Talk to the model with: nanochat chat {flags.out / name}")
