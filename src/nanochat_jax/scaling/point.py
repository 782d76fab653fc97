"""A sweep's child process, which trains one point, times a few steps, or lists the devices.

It reads its job as one line of JSON, and prints its outcome as another. When its input closes, it
saves and stops. So however the sweep ends, no training goes on behind it.
"""

import json
import os
import signal
import sys
import threading
import traceback
from pathlib import Path
from typing import Any

import filelock

from nanochat_jax.config import Device, ModelConfig, PretrainConfig, settings
from nanochat_jax.errors import (
    Diverged,
    Interrupted,
    OutOfMemory,
    TooLarge,
    UserError,
    describe_os_error,
    is_out_of_memory,
)
from nanochat_jax.files.storage import LOCK_NAME
from nanochat_jax.runtime.console import say

SAVING_SECONDS = 120


def main() -> None:
    job = json.loads(sys.stdin.readline())
    if job["cores"]:
        os.sched_setaffinity(0, job["cores"])  # before JAX sizes its thread pool
    threading.Thread(target=_stop_with_the_sweep, daemon=True).start()
    try:
        value = run_job(job) if "config" in job else _find_devices(job["device"])
        outcome = {"status": "finished", "value": value}
    except (Exception, Interrupted) as error:
        outcome = outcome_of(error)
    print("\n" + json.dumps(outcome), flush=True)


def run_job(job: dict[str, Any]) -> dict[str, Any] | None:
    """Trains a point in the job's `out`. A job without one is timed, and the timing returned."""
    from nanochat_jax.model.experiments import load_experiment
    from nanochat_jax.scaling.timing import time_steps
    from nanochat_jax.training.pretrain import pretrain

    load_experiment(ModelConfig(architecture=job["architecture"]))
    config = settings.override(PretrainConfig(), job["config"])
    if "out" not in job:
        return time_steps(config)
    out = Path(job["out"])
    if out.exists():  # the child of a sweep that was killed may still be saving
        with filelock.FileLock(out / LOCK_NAME, timeout=SAVING_SECONDS):
            pass
    pretrain(job["data"], out, config)
    return None


def outcome_of(error: BaseException) -> dict[str, Any]:
    """Returns the status and the message for a job that raised `error`."""
    if isinstance(error, Interrupted):
        return {"status": "waiting"}
    if isinstance(error, Diverged):
        say(str(error))
        return {"status": "diverged", "message": str(error).splitlines()[0]}
    if isinstance(error, TooLarge):
        return {"status": "out_of_memory", "message": str(error)}
    if isinstance(error, UserError):
        return {"status": "failed", "message": str(error)}
    if isinstance(error, OSError) and error.errno:
        return {"status": "failed", "message": describe_os_error(error)}
    traceback.print_exception(error)
    if is_out_of_memory(error):
        cure = str(error) if isinstance(error, OutOfMemory) else "Use smaller sizes."
        return {"status": "out_of_memory", "message": cure}
    return {"status": "failed", "message": f"{type(error).__name__}: {error}"[:300]}


def _find_devices(kind: Device) -> dict[str, Any]:
    """Returns the platform that a point would get, and its devices' numbers on this machine."""
    from nanochat_jax.runtime.devices import select_devices

    devices = select_devices(kind)
    return {"platform": devices[0].platform, "ids": [d.local_hardware_id for d in devices]}


def _stop_with_the_sweep() -> None:
    """Waits for the input to close, and then sends the signal on which training saves."""
    os.read(sys.stdin.fileno(), 1)
    signal.raise_signal(signal.SIGTERM)  # on Windows, os.kill would skip the handler


if __name__ == "__main__":
    main()
