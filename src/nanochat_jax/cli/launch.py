import itertools
import os
import sys
import time
import traceback
from dataclasses import dataclass

from nanochat_jax.cli.flags import parse
from nanochat_jax.cli.main import main as run_command
from nanochat_jax.errors import require
from nanochat_jax.runtime.console import mute, say

JOBS = ("pretrain", "sft", "rl", "eval")
GRACE_SECONDS = 3  # for hosts that fail alike to say why, before the coordinator goes


@dataclass(frozen=True)
class Flags:
    """Run pretrain, sft, rl or eval as one job on many hosts. Start it on each of them:

    nanochat launch [options] COMMAND [the command's options]
    """

    coordinator: str | None = None
    """HOST:PORT, an address of host 0 that all can reach. None: JAX finds the hosts by asking
    Slurm, MPI or the TPU's metadata server."""
    hosts: int | None = None
    """With a coordinator: how many there are."""
    index: int | None = None
    """With a coordinator: which one this is, from 0."""
    timeout: int = 100
    """Seconds of silence after which a host counts as lost, and the others exit."""

    def __post_init__(self) -> None:
        require(
            len({value is None for value in (self.coordinator, self.hosts, self.index)}) == 1,
            "Give all of --coordinator, --hosts and --index, or none of them.",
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


def main(arguments: list[str]) -> None:
    own = list(itertools.takewhile(lambda word: word not in JOBS, arguments))
    command = arguments[len(own) :]
    require(
        bool(command or {"-h", "--help"} & set(own)),
        f"Name the command to launch, after launch's own options: {', '.join(JOBS)}.",
    )
    flags = parse(Flags, "launch", own)
    if {"-h", "--help"} & set(command):
        run_command(command)

    from nanochat_jax.runtime import hosts

    hosts.join(flags.coordinator, flags.hosts, flags.index, flags.timeout)
    # Gloo and NCCL print to the process's standard output, which is for the result alone.
    result = os.dup(1) if hosts.is_first() else os.open(os.devnull, os.O_WRONLY)
    sys.stdout = os.fdopen(result, "w", encoding=sys.stdout.encoding)
    os.dup2(2, 1)
    mute(not hosts.is_first())
    try:
        run_command(command)
    except SystemExit as ended:
        if ended.code not in (1, 2):  # they all end together
            raise
        status = int(ended.code)
    except Exception as error:
        mute(False)
        lost = "Error: Another host has stopped. The same commands resume from the last checkpoint."
        say(lost if hosts.is_lost(error) else traceback.format_exc())
        status = 1
    time.sleep(GRACE_SECONDS)
    os._exit(status)  # at an ordinary exit, JAX would wait for hosts that are waiting for this one
