"""A sweep's child process, which trains one point or times a few steps.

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

from nanochat_jax.config import ModelConfig, PretrainConfig, settings
from nanochat_jax.errors import (
    Diverged,
    Interrupted,
    OutOfMemory,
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
        outcome = {"status": "finished", "value": run_job(job)}
    except (Exception, Interrupted) as error:
        outcome = outcome_of(error)
    print("\n" + json.dumps(outcome), flush=True)


def run_job(job: dict[str, Any]) -> dict[str, Any] | None:
    """Trains a point in the job's `out`. A job without one is timed, and the timing returned."""
    from nanochat_jax.model.architectures import load_architecture
    from nanochat_jax.scaling.timing import time_steps
    from nanochat_jax.training.pretrain import pretrain

    load_architecture(ModelConfig(architecture=job["architecture"]))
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
    if isinstance(error, UserError):
        return {"status": "failed", "message": str(error)}
    if isinstance(error, OSError) and error.errno:
        return {"status": "failed", "message": describe_os_error(error)}
    traceback.print_exception(error)
    if is_out_of_memory(error):
        cure = str(error) if isinstance(error, OutOfMemory) else "Use smaller sizes."
        return {"status": "out_of_memory", "message": cure}
    return {"status": "failed", "message": f"{type(error).__name__}: {error}"[:300]}


def _stop_with_the_sweep() -> None:
    """Waits for the input to close, and then sends the signal on which training saves."""
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    main()
