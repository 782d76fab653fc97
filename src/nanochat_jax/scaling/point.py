"""A sweep's child process, which trains a point, times some steps, checks or lists the devices.

It reads each job as one line of JSON, and answers with its outcome as another. When its input
closes, it saves and stops. So however the sweep ends, no training goes on behind it.
"""

import gc
import json
import os
import queue
import signal
import sys
import threading
import traceback
from dataclasses import replace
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
    answers = os.fdopen(os.dup(1), "w", encoding="utf-8")
    jobs: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
    threading.Thread(target=_read_jobs, args=(jobs,), daemon=True).start()
    job = jobs.get()
    if job["cores"]:
        os.sched_setaffinity(0, job["cores"])  # before JAX sizes its thread pool
    gc.set_threshold(20_000)  # as the command does
    programs: dict[Any, Any] = {}
    while True:
        with Path(job["log"]).open("ab") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        try:
            from nanochat_jax.runtime.compilation import keeping_programs

            with keeping_programs(programs):
                outcome = {"status": "finished", "value": run_job(job)}
        except (Exception, Interrupted) as error:
            outcome = outcome_of(error)
        sys.stdout.flush()
        print(json.dumps(outcome), file=answers, flush=True)
        if outcome["status"] == "waiting":  # it has had the signal to stop
            return
        job = jobs.get()


def run_job(job: dict[str, Any]) -> Any:
    """Trains a point in the job's `out`. The other kinds of job return what they have found."""
    if "device" in job:
        return _find_devices(job["device"])

    from nanochat_jax.model.experiments import load_file
    from nanochat_jax.scaling.timing import seconds_per_token, time_steps
    from nanochat_jax.training.checking import check_narrow
    from nanochat_jax.training.pretrain import pretrain

    for file in job["files"]:
        load_file(ModelConfig(architecture=file))
    if "check" in job:
        return check_narrow(settings.override(ModelConfig(), job["check"]))
    if "time" in job:
        return seconds_per_token([settings.override(PretrainConfig(), c) for c in job["time"]])
    config = settings.override(PretrainConfig(), job["config"])
    if "out" not in job:
        return time_steps(config)
    out = Path(job["out"])
    if out.exists():  # the child of a sweep that was killed may still be saving
        with filelock.FileLock(out / LOCK_NAME, timeout=SAVING_SECONDS):
            pass
    if "init" in job:  # a branch checks its experiment's file against its parent's
        config = replace(config, model=replace(config.model, architecture=job["files"][0]))
        pretrain(job["data"], out, config, Path(job["init"]), extend=job["extend"])
    else:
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


def _read_jobs(jobs: "queue.SimpleQueue[dict[str, Any]]") -> None:
    """Reads until the input closes, and then sends the signal on which training saves."""
    with os.fdopen(os.dup(0), "rb", buffering=0) as lines:
        for line in lines:
            jobs.put(json.loads(line))
    signal.raise_signal(signal.SIGTERM)  # on Windows, os.kill would skip the handler


if __name__ == "__main__":
    main()
