"""Child processes, each with its own cores or GPU. A point that crashes takes only its own down."""

import contextlib
import importlib.util
import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

from nanochat_jax.config import Device, require
from nanochat_jax.errors import Diverged, is_out_of_memory
from nanochat_jax.runtime.cores import core_count, pinned_cores
from nanochat_jax.runtime.eager import is_eager
from nanochat_jax.scaling import point

MOST_CPU_WORKERS = 4  # by default. Each holds its own JAX, of about 1 GB.


class Slot(NamedTuple):
    cores: list[int]  # empty: any
    environment: dict[str, str]
    is_here: bool = False  # in this process


def is_cpu(device: Device) -> bool:
    """Told without starting JAX, which would take the accelerator from the children."""
    if device == "auto" and (named := os.environ.get("JAX_PLATFORMS")):
        return named == "cpu"
    has_plugin = any(importlib.util.find_spec(name) for name in ("jax_plugins", "libtpu"))
    return device == "cpu" or (device == "auto" and not has_plugin)


def slots(workers: int | None, device: Device) -> list[Slot]:
    require(workers is None or workers >= 0, "--workers must be 0 or more.")
    if workers == 0:
        return [Slot([], {}, is_here=True)]
    if is_cpu(device):
        # Small models train faster side by side, a core each, than in turn on all the cores.
        cores, count = pinned_cores(), workers or min(core_count(), MOST_CPU_WORKERS)
        share = len(cores) // count if count > 1 else 0
        return [Slot(cores[i * share : (i + 1) * share], {}) for i in range(count)]
    if (workers or 1) == 1:
        return [Slot([], {})]
    assert workers is not None
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = visible.split(",") if visible else [str(i) for i in range(workers)]
    require(workers <= len(gpus), f"--workers {workers} takes a GPU each, and {len(gpus)} show.")
    return [Slot([], {"CUDA_VISIBLE_DEVICES": gpu}) for gpu in gpus[:workers]]


class Here:
    """Runs a point at once in this process, which may hold the accelerator, or the terminal."""

    def __init__(self, task: dict[str, Any], log: Path) -> None:
        self.log, self._outcome = log, {"status": "finished"}
        try:
            point.work(task)
        except Exception as error:
            if is_eager() or not (isinstance(error, Diverged) or is_out_of_memory(error)):
                raise
            self._outcome = point.outcome_of(error)
            log.write_text(f"{error}\n", encoding="utf-8")

    def is_running(self) -> bool:
        return False

    def stop(self) -> None:
        pass

    def outcome(self) -> dict[str, Any]:
        return self._outcome


class Child:
    """Runs scaling/point.py. Its output goes to `log`, and the last line is its outcome."""

    def __init__(self, task: dict[str, Any], slot: Slot, log: Path) -> None:
        self.log = log
        with log.open("ab") as file:
            self._start = file.tell()
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "nanochat_jax.scaling.point"],
                stdin=subprocess.PIPE,
                stdout=file,
                stderr=file,
                env=os.environ | slot.environment,
                start_new_session=True,  # Ctrl-C reaches the sweep, which then closes the input
                bufsize=0,
            )
        assert self._process.stdin
        self._input = self._process.stdin
        with contextlib.suppress(BrokenPipeError):  # it has died already, as `outcome` will say
            self._input.write(json.dumps(task | {"cores": slot.cores}).encode() + b"\n")

    def is_running(self) -> bool:
        return self._process.poll() is None

    def stop(self) -> None:
        self._input.close()

    def outcome(self) -> dict[str, Any]:
        """Waits for the end. The keys are `status`, and `value` or `message`."""
        code = self._process.wait()
        self.stop()
        if code == -signal.SIGTERM:
            return {"status": "waiting"}
        if code == -signal.SIGKILL:
            return {"status": "out_of_memory", "message": "Killed, most likely for its memory."}
        lines = self.log.read_bytes()[self._start :].decode(errors="replace").strip().splitlines()
        for line in reversed(lines):
            if line.startswith('{"status"'):
                return json.loads(line)
        return {"status": "failed", "message": f"It ended with exit status {code}."}
