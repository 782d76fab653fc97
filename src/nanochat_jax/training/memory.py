"""When a training step doesn't fit: which settings would still help."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from nanochat_jax.errors import OutOfMemory, is_out_of_memory
from nanochat_jax.training.setup import Setup

CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def cures(setup: Setup, is_probed: bool = False) -> str:
    """Those that aren't in use yet, from the cheapest on."""
    rows, placement = setup.micro_batch_rows, setup.placement
    is_cpu = setup.compute.platform == "cpu"
    fewer = max((count for count in range(1, rows) if rows % count == 0), default=1)
    helps = {
        "--monitor.no-probes": is_probed,
        f"--system.micro-batch-rows {fewer}": rows > 1,
        "--system.remat on": not setup.remat,
        "--system.devices 1": is_cpu and placement.count > 1,
        "--system.sharding full": not is_cpu and placement.count > 1 and placement.level != "full",
        "--system.dtype bfloat16": not is_cpu and setup.compute.dtype == "float32",
    }
    resuming = ", ".join(flag for flag in helps if helps[flag])
    anew = "a smaller --model.context or --model.depth" + ", or more devices" * (not is_cpu)
    if not resuming:
        return f"Only {anew} would help."
    return f"These would help, and the run can resume with them: {resuming}. So would {anew}."


@contextmanager
def naming_cures(setup: Callable[[], Setup], is_probed: bool) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, OutOfMemory) or not is_out_of_memory(error):
            raise
        raise OutOfMemory(f"There isn't enough memory. {cures(setup(), is_probed)}") from error


def host_memory() -> int | None:
    """In bytes. Past this the system kills a process, which then can't say why."""
    limits = []
    with suppress(AttributeError, ValueError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with suppress(OSError, ValueError):
        limits.append(int(CONTAINER_LIMIT.read_text()))
    return min(limits, default=None)
