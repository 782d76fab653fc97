"""The commands that train.

pretrain, sft and rl are the three stages, and merge finishes a LoRA run. demo and speedrun do the
stages one after another, and launch runs one of them on many hosts.
"""

import os
import sys
import time
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import tyro

from nanochat_jax.cli.flags import (
    DebugFlags,
    ExperimentFlags,
    PresetFlags,
    ScoringFlags,
    Switch,
    TaskDataFlags,
    ToolFlags,
    parse,
    parse_layered,
    parse_pretraining,
    peek,
    print_json,
    print_result,
)
from nanochat_jax.cli.main import main
from nanochat_jax.config import Device, SftConfig, SpeedrunConfig, settings
from nanochat_jax.errors import require
from nanochat_jax.runtime.console import mute, say

LAUNCHABLE = ("pretrain", "sft", "rl", "eval")
GRACE_SECONDS = 3  # for hosts that fail alike to say why, before the coordinator goes
HOST_LOST = "Error: Another host has stopped. The same commands resume from the last checkpoint."


@dataclass(frozen=True, kw_only=True)
class PretrainFlags(DebugFlags, PresetFlags):
    """Train a base model on prepared data. The same command again resumes."""

    data: list[str]
    """A folder that `nanochat prepare` wrote, or a mixture of them, each as DIR=WEIGHT."""
    out: Path
    """The folder of the run."""
    init: Path | None = None
    """A run to branch from, or one of its kept checkpoints as RUN@STEP. Its settings become the
    defaults, and --train.steps counts the new steps."""
    cooldown: int | None = None
    """With --init: go on from that checkpoint, and decay the learning rate over this many steps."""
    extend: int | None = None
    """With --init: make that run longer by this many steps, going on from before its decay."""
    json: Switch = False
    """Print the result as JSON."""


def run_pretrain(arguments: list[str]) -> None:
    defaults = None
    if init := peek("--init", arguments):
        from nanochat_jax.training.branching import parent_settings

        defaults = parent_settings(Path(init))
    flags, config = parse_pretraining(PretrainFlags, "pretrain", arguments, defaults)

    from nanochat_jax.training.pretrain import pretrain
    from nanochat_jax.training.results import summary

    result = pretrain(flags.data, flags.out, config, flags.init, flags.cooldown, flags.extend)
    print_result(result, flags.json, lambda figures: summary(figures, flags.out))


@dataclass(frozen=True, kw_only=True)
class FinetuneFlags(DebugFlags, TaskDataFlags):
    init: Path
    """The run to start from, or one of its kept checkpoints as RUN@STEP."""
    out: Path
    """The folder of the new run."""
    architecture: Path | None = None
    """Another name for --experiment, which a run with a model of its own needs."""
    config: Path | None = None
    """A TOML file of settings. Flags override it."""
    json: Switch = False
    """Print the result as JSON."""


@dataclass(frozen=True, kw_only=True)
class SftFlags(FinetuneFlags):
    """Fine-tune a run on conversations (supervised fine-tuning). The same command again resumes."""

    data: list[str]
    """Files or folders of conversations.
    Or the tasks smoltalk, mmlu, gsm8k, arc-easy, arc-challenge, arithmetic, spelling and letters.
    Or nanochat, for the original's mixture. NAME=3 takes a set three times an epoch."""
    val: Path | None = None
    """Conversations for validation. None: each task's test split, and 5% of each file."""


def run_sft(arguments: list[str]) -> None:
    flags, config = parse_layered(SftFlags, "sft", arguments, SftConfig())

    from nanochat_jax.training.results import summary
    from nanochat_jax.training.sft import sft

    result = sft(
        flags.init,
        flags.data,
        flags.out,
        config,
        val=flags.val,
        architecture=flags.architecture,
        task_data=flags.task_data,
    )
    print_result(result, flags.json, lambda figures: summary(figures, flags.out))


@dataclass(frozen=True, kw_only=True)
class RlFlags(ToolFlags, FinetuneFlags):
    """Improve a chat run on a task by its rewards, with GRPO. The same command again resumes."""

    task: str
    """gsm8k, arithmetic, spelling, letters, mmlu, arc-easy or arc-challenge.
    Or a file of your own, whose records have a `prompt` and an `answer`."""
    reward: Path | None = None
    """A Python file whose `reward(reply, record)` replaces the task's own. Its code is run.
    With a third parameter, `calls`, it sees the reply's tool calls."""
    val: Path | None = None
    """Prompts for validation. None: a task's own test split, or 5% of a file."""
    preset: str = "grpo"
    """Settings to start from: grpo, or nanochat for the original's simpler loss."""


def run_rl(arguments: list[str]) -> None:
    defaults = settings.rl_preset(peek("--preset", arguments) or "grpo")
    flags, config = parse_layered(RlFlags, "rl", arguments, defaults)

    from nanochat_jax.training.grpo import rl, summary

    result = rl(
        flags.init,
        flags.task,
        flags.out,
        config,
        val=flags.val,
        reward=flags.reward,
        tools=flags.tools,
        architecture=flags.architecture,
        task_data=flags.task_data,
    )
    print_result(result, flags.json, lambda figures: summary(figures, flags.out))


@dataclass(frozen=True)
class MergeFlags(ExperimentFlags):
    """Add a LoRA run's adapter into its weights, which makes an ordinary run."""

    run: tyro.conf.Positional[Path]
    """A run that was trained with --lora.rank."""
    out: Path
    """The folder of the new run."""


def run_merge(arguments: list[str]) -> None:
    flags = parse(MergeFlags, "merge", arguments)

    from nanochat_jax.training.finetuning import merge

    merge(flags.run, flags.out, flags.experiment_file)
    print(flags.out)


@dataclass(frozen=True)
class DemoFlags(DebugFlags):
    """Prepare text, pretrain, fine-tune and chat, in a few minutes on two cores."""

    data: str | None = None
    """Your own text, as `prepare` takes it. None: TinyStories, or offline, synthetic stories."""
    out: Path = Path("runs/demo")
    """The folder for the data and for the two runs, base and chat."""
    serve: bool = True
    """End by serving the chat page."""
    port: int = 8000
    """The port of the chat page. If it is taken, a free one is chosen."""
    scale: float = 1.0
    """Multiplies the training steps. More gives better stories."""
    device: Device = "auto"
    """The kind of device to compute on. auto: a GPU or TPU if JAX finds one."""
    fast: bool = True
    """Train with --preset fast. --no-fast trains nanochat's model, which other programs load."""


def run_demo(arguments: list[str]) -> None:
    flags = parse(DemoFlags, "demo", arguments)

    from nanochat_jax.pipelines.demo import demo, describe

    result = demo(flags.out, flags.data, flags.scale, flags.device, flags.fast)
    print(describe(result), flush=True)
    chat_run = flags.out / "chat"
    if flags.serve:
        from nanochat_jax.config.commands import ServerConfig
        from nanochat_jax.server.app import serve

        serve(chat_run, ServerConfig(port=flags.port), device=flags.device, any_port=True)
    else:
        print(f"\nTalk to it with: nanochat chat {chat_run}")


@dataclass(frozen=True, kw_only=True)
class SpeedrunFlags(DebugFlags, ScoringFlags):
    """Do nanochat's whole recipe, sized by --model.depth. The same command again resumes."""

    out: Path = Path("runs/speedrun")
    """The folder for the data, the runs and the report."""
    data: tuple[str, ...] = ()
    """Text to pretrain on, as `prepare` takes it. None: as much of ClimbMix as the depth needs."""
    with_rl: Switch = False
    """End with nanochat's RL on GSM8K, which the original's speedrun leaves out."""
    config: Path | None = None
    """A TOML file of settings. Flags override it."""
    json: Switch = False
    """Print every stage's figures as JSON."""


def run_speedrun(arguments: list[str]) -> None:
    defaults = settings.override(SpeedrunConfig(), settings.PRESETS["speedrun"])
    flags, config = parse_layered(SpeedrunFlags, "speedrun", arguments, defaults)

    from nanochat_jax.evals.evaluate import EvalOptions, describe
    from nanochat_jax.pipelines.speedrun import speedrun
    from nanochat_jax.reports.report import report

    options = EvalOptions(task_data=flags.task_data, limit=flags.limit, run_code=flags.run_code)
    stages = speedrun(flags.out, config, flags.data, options, flags.with_rl)
    runs = [flags.out / name for name in stages]
    page = report(runs, flags.out)
    if flags.json:
        print_json(stages | {"report": str(page)})
        return
    for name, figures in stages.items():
        print(f"{flags.out / name}\n{describe(figures['eval'])}\n")
    print(f"The report is {page}. Talk to the model with: nanochat chat {runs[-1]}")


@dataclass(frozen=True)
class LaunchFlags:
    """Run pretrain, sft, rl or eval as one job on many hosts. Start it on each of them:

    nanochat launch [options] COMMAND [the command's options]
    """

    coordinator: str | None = None
    """HOST:PORT, an address of host 0 that all hosts can reach.
    None: JAX finds the hosts by asking Slurm, MPI or the TPU's metadata server."""
    hosts: int | None = None
    """With a coordinator: how many hosts there are."""
    index: int | None = None
    """With a coordinator: which host this is, counted from 0."""
    timeout: int = 100
    """Seconds of silence after which a host counts as lost, and the others exit."""

    def __post_init__(self) -> None:
        missing = [self.coordinator, self.hosts, self.index].count(None)
        require(
            missing in (0, 3), "Give all of --coordinator, --hosts and --index, or none of them."
        )
        require(
            self.coordinator is None or self.coordinator.rpartition(":")[2].isdecimal(),
            f"--coordinator needs a port, as in {self.coordinator}:1234.",
        )
        require(
            self.hosts is None or self.index in range(self.hosts),
            f"--index counts from 0 and must be below --hosts ({self.hosts}).",
        )
        require(self.timeout > 0, "--timeout must be at least 1.")


def run_launch(arguments: list[str]) -> None:
    launch_arguments, command = _split_at_command(arguments)
    require(
        bool(command) or _asks_for_help(launch_arguments),
        f"Name the command to launch, after launch's own options: {', '.join(LAUNCHABLE)}.",
    )
    flags = parse(LaunchFlags, "launch", launch_arguments)
    if _asks_for_help(command):
        main(command)  # exits, without waiting for other hosts

    from nanochat_jax.runtime import hosts

    hosts.join(flags.coordinator, flags.hosts, flags.index, flags.timeout)
    _run_on_this_host(command)


def _split_at_command(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Returns launch's own arguments, and the command line that follows them."""
    for position, word in enumerate(arguments):
        if word in LAUNCHABLE:
            return arguments[:position], arguments[position:]
    return arguments, []


def _asks_for_help(arguments: list[str]) -> bool:
    return "-h" in arguments or "--help" in arguments


def _run_on_this_host(command: list[str]) -> NoReturn:
    """Runs this host's part of the job and exits. Only host 0 prints progress and the result."""
    from nanochat_jax.runtime import hosts

    # Gloo and NCCL print to the process's standard output, which is for the result alone.
    descriptor = os.dup(1) if hosts.is_first() else os.open(os.devnull, os.O_WRONLY)
    sys.stdout = os.fdopen(descriptor, "w", encoding=sys.stdout.encoding)
    os.dup2(2, 1)
    mute(not hosts.is_first())
    try:
        main(command)
    except SystemExit as ended:
        if ended.code not in (1, 2):  # after success or a signal, the hosts all end together
            raise
        status = int(ended.code)
    except Exception as error:
        mute(False)
        say(HOST_LOST if hosts.is_lost(error) else traceback.format_exc())
        status = 1
    time.sleep(GRACE_SECONDS)
    os._exit(status)  # at an ordinary exit, JAX would wait for hosts that are waiting for this one
