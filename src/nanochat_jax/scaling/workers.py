"""Hands a sweep's points to workers, and records how each ends.

A worker is a child process (point.py) with its own cores or GPU, so a point that crashes takes
only itself down. It stays for the next point, which then needs no new start. With `--workers 0`,
points run in the sweep's own process instead. A lock file for each point lets several sweeps share
a folder.
"""

import functools
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from nanochat_jax.config import Device
from nanochat_jax.config.limits import MOST_WORKERS
from nanochat_jax.errors import Diverged, Interrupted, UserError, is_out_of_memory, require
from nanochat_jax.runs.folder import steps_logged
from nanochat_jax.runs.loggers import refuse_one_wandb_id
from nanochat_jax.runtime import nvidia
from nanochat_jax.runtime.compilation import keeping_programs
from nanochat_jax.runtime.console import Progress, duration, say
from nanochat_jax.runtime.eager import is_eager
from nanochat_jax.runtime.hardware import core_count, pinned_cores
from nanochat_jax.runtime.signals import STOP_SIGNALS, on_stop_signals
from nanochat_jax.scaling import trunks
from nanochat_jax.scaling.folder import Point, Sweep
from nanochat_jax.scaling.planner import Planner
from nanochat_jax.scaling.point import outcome_of, run_job

MOST_CPU_WORKERS = 4  # by default. Each holds its own JAX, of about 1 GB.
MOST_JOBS = 50  # of one process, which keeps the programs that it has compiled
POLL_SECONDS = 0.05
STOPPED = "The sweep is stopped and saved. The same command goes on with it."


class Slot(NamedTuple):
    """The part of the machine that one worker gets."""

    cores: list[int]  # empty: any
    environment: dict[str, str]
    in_process: bool = False


class ChildProcess:
    """Runs one job after another in point.py. A job that goes wrong gets the next a new process."""

    def __init__(self, slot: Slot) -> None:
        self._slot = slot
        self._process: subprocess.Popen[bytes] | None = None
        self._jobs = 0
        self._reader = ThreadPoolExecutor(1, "worker")

    def start(self, job: dict[str, Any], log: Path) -> None:
        """The job's output goes to `log`."""
        if not self._process or self._process.poll() is not None:
            with log.open("ab") as file:
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-m", "nanochat_jax.scaling.point"],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=file,
                    env=os.environ | self._slot.environment,
                    start_new_session=True,  # Ctrl-C reaches the sweep, which then closes the input
                    bufsize=0,
                )
        assert self._process.stdin and self._process.stdout
        self._jobs += 1
        line = json.dumps(job | {"cores": self._slot.cores, "log": str(log)}, default=str)
        with suppress(BrokenPipeError):  # it has died already, as `outcome` will say
            self._process.stdin.write(line.encode() + b"\n")
        self._answer = self._reader.submit(self._process.stdout.readline)

    def is_running(self) -> bool:
        return not self._answer.done()

    def stop(self) -> None:
        """Asks the child to save and end, without waiting for it."""
        if self._process and self._process.stdin:
            self._process.stdin.close()

    def close(self) -> int:
        """Ends the child, and returns its exit status."""
        self.stop()
        process, self._process, self._jobs = self._process, None, 0
        return process.wait() if process else 0

    def outcome(self) -> dict[str, Any]:
        """Waits for the job's end. The keys are `status`, and `value` or `message`."""
        if answer := self._answer.result():
            outcome = json.loads(answer)
            if outcome["status"] not in ("finished", "diverged") or self._jobs >= MOST_JOBS:
                self.close()
            return outcome
        code = self.close()
        if -code in STOP_SIGNALS:
            return {"status": "waiting"}
        if hasattr(signal, "SIGKILL") and code == -signal.SIGKILL:  # Windows has none
            return {"status": "out_of_memory", "message": "Killed, most likely for its memory."}
        return {"status": "failed", "message": f"It ended with exit status {code}."}

    def result_of(self, job: dict[str, Any], log: Path) -> Any:
        """Runs a job that has to succeed, and returns its value."""
        self.start(job, log)
        outcome = self.outcome()
        require("value" in outcome, outcome.get("message", "The worker was stopped."))
        return outcome["value"]


class InProcess:
    """Runs each job at once in this process, which may hold the accelerator, or the terminal."""

    def __init__(self) -> None:
        self._programs: dict[Any, Any] = {}

    def start(self, job: dict[str, Any], log: Path) -> None:
        try:
            with keeping_programs(self._programs):
                self._outcome = {"status": "finished", "value": run_job(job)}
        except Exception as error:
            if is_eager() or not (isinstance(error, Diverged) or is_out_of_memory(error)):
                raise
            self._outcome = outcome_of(error)
            log.write_text(f"{error}\n", encoding="utf-8")

    def is_running(self) -> bool:
        return False

    def stop(self) -> None:
        pass

    close = stop

    def outcome(self) -> dict[str, Any]:
        return self._outcome

    def result_of(self, job: dict[str, Any], log: Path) -> Any:
        return run_job(job)


Worker = ChildProcess | InProcess


@contextmanager
def hired(count: int | None, device: Device) -> Iterator[list[Worker]]:
    """Yields a worker for each slot, and ends them afterwards. None starts before its first job."""
    require(
        count is None or count <= MOST_WORKERS,
        f"--workers must be {MOST_WORKERS:,} or less, not {count}.",
    )
    slots = worker_slots(0 if is_eager() else count, device)  # a debugger needs this process
    workers = [InProcess() if slot.in_process else ChildProcess(slot) for slot in slots]
    try:
        yield workers
    finally:
        for worker in workers:
            worker.stop()
        for worker in workers:
            worker.close()


class Attempt(NamedTuple):
    """A point that a worker has begun."""

    point: Point
    worker: Worker
    lock: filelock.BaseFileLock  # keeps other sweeps off the point
    started: float


@contextmanager
def _signals_interrupt() -> Iterator[None]:
    """Raises at a signal to stop. While the points then save, only Ctrl-C ends the wait."""
    received: list[int] = []

    def interrupt(number: int) -> None:
        received.append(number)
        if len(received) == 1:  # a terminal that closes may send two
            raise Interrupted(STOPPED, number)
        if number == signal.SIGINT:
            raise KeyboardInterrupt

    with on_stop_signals(interrupt):
        yield


@_signals_interrupt()
def run_points(
    sweep: Sweep, planner: Planner, estimates: dict[int, float], workers: list[Worker]
) -> None:
    """Runs the points in `estimates`, which has the seconds that each should take, or 0."""
    if len(estimates) > 1:
        refuse_one_wandb_id(planner.spec.base.monitor.log)
    queue = deque(sweep.points[index] for index in estimates)
    running: dict[int, Attempt] = {}  # by worker
    # How long the finished points were expected to take, and took, corrects the other estimates.
    expected_seconds = actual_seconds = 0.0
    try:
        with Progress() as progress:
            while queue or running:
                for number, worker in enumerate(workers):
                    if number not in running and (point := _next_point(queue, running)):
                        attempt = _start(sweep, planner, point, worker)
                        if attempt:
                            running[number] = attempt

                for number, attempt in list(running.items()):
                    if attempt.worker.is_running():
                        continue
                    del running[number]
                    if _finish(sweep, attempt) == "finished":
                        expected_seconds += estimates[attempt.point.index]
                        actual_seconds += time.monotonic() - attempt.started

                correction = actual_seconds / expected_seconds if expected_seconds else 1.0
                begun = [attempt.point for attempt in running.values()]
                progress.show(
                    _status_line(sweep, estimates, queue, begun, correction / len(workers))
                )
                time.sleep(POLL_SECONDS)
    finally:
        # All are told to stop before any is waited for, so that they save side by side.
        for attempt in running.values():
            attempt.worker.stop()
        for attempt in running.values():
            attempt.worker.outcome()
            attempt.lock.release()


def _next_point(queue: deque[Point], running: dict[int, Attempt]) -> Point | None:
    """Takes the first point off the queue that needn't wait for its parent."""
    unfinished = {point.index for point in queue}
    unfinished.update(attempt.point.index for attempt in running.values())
    point = next((point for point in queue if point.parent not in unfinished), None)
    if point:
        queue.remove(point)
    return point


def worker_slots(workers: int | None, device: Device) -> list[Slot]:
    """Divides the cores or the GPUs among the workers. None leaves their number to the machine."""
    require(workers is None or workers >= 0, "--workers must be 0 or more.")
    if workers == 0:
        return [Slot([], {}, in_process=True)]
    if is_cpu(device):
        if device == "auto":
            nvidia.warn_of_unused_card()  # a child's warning goes only to its log
        # Small models train faster side by side, a core each, than in turn on all the cores.
        cores = pinned_cores()
        count = workers or min(core_count(), MOST_CPU_WORKERS)
        share = len(cores) // count if count > 1 else 0
        return [Slot(cores[i * share : (i + 1) * share], {}) for i in range(count)]
    if workers is None or workers == 1:
        return [Slot([], {})]

    platform, ids = _ask_a_child(device)
    require(
        platform == "gpu",
        f"--workers {workers} needs a CPU or GPUs. One process holds all of a {platform.upper()}'s "
        "chips, so leave the flag out, and each point will train on them all.",
    )
    require(
        workers <= len(ids),
        f"--workers {workers} takes a GPU each, and JAX sees {len(ids)}. Lower it.",
    )
    # JAX numbers the GPUs by their places in this list, and may have a list of its own as well.
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = [visible.split(",")[i] if visible else str(i) for i in ids[:workers]]
    return [
        Slot([], {"CUDA_VISIBLE_DEVICES": gpu, "JAX_CUDA_VISIBLE_DEVICES": "all"}) for gpu in gpus
    ]


def is_cpu(device: Device) -> bool:
    """Returns whether points will train on the CPU."""
    if device != "auto":
        return device == "cpu"
    platforms = os.environ.get("JAX_PLATFORMS")
    has_plugin = any(importlib.util.find_spec(name) for name in ("jax_plugins", "libtpu"))
    if platforms == "cpu" or not (platforms or has_plugin):
        return True
    try:
        return _ask_a_child(device)[0] == "cpu"  # a build for GPUs may find none
    except UserError:  # as on a busy TPU. A plan can still be shown, and a point will say why.
        return False


@functools.cache
def _ask_a_child(device: Device) -> tuple[str, list[int]]:
    """Returns the platform and the devices' numbers. Here, JAX would keep them from the workers."""
    child = ChildProcess(Slot([], {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}))
    with tempfile.TemporaryDirectory() as folder, closing(child):
        child.start({"device": device}, Path(folder, "devices.log"))
        outcome = child.outcome()
    reason = outcome.get("message", "It was stopped.")
    require("value" in outcome, f"A worker couldn't list the devices. {reason}")
    return outcome["value"]["platform"], outcome["value"]["ids"]


def _start(sweep: Sweep, planner: Planner, point: Point, worker: Worker) -> Attempt | None:
    """Locks a point and starts it. Returns None if another process has it, or has done it."""
    if not _has_its_parent(sweep, point):
        return None
    log = sweep.log_path(point)
    log.parent.mkdir(exist_ok=True)
    lock = filelock.FileLock(log.with_suffix(".lock"))
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        say(f"Point {point.index} is running elsewhere.")
        return None
    if not is_eager():  # --debug runs a diverged point too, which stays so however that ends
        if sweep.is_settled(point):  # by another process, since this one made its list
            lock.release()
            return None
        sweep.failure_path(point).unlink(missing_ok=True)
    job = planner.job(trunks.first_of_trunk(sweep, point)) | trunks.branching(sweep, point)
    job["out"] = str(sweep.run_folder(point))
    started = time.monotonic()
    try:
        worker.start(job, log)
    except BaseException:
        lock.release()
        raise
    return Attempt(point, worker, lock, started)


def _has_its_parent(sweep: Sweep, point: Point) -> bool:
    """Returns whether a point can start, and says why not. It diverges with its trunk."""
    if point.parent is None:
        return True
    status = sweep.status(sweep.points[point.parent])
    if status == "diverged":
        message = f"It goes on from point {point.parent}, which diverged."
        sweep.record_failure(point, status, message)
        say(f"Point {point.index}: diverged. {message}")
    elif status != "finished":
        say(f"Point {point.index} is left to whichever command finishes point {point.parent}.")
    return status == "finished"


def _finish(sweep: Sweep, attempt: Attempt) -> str:
    """Records and announces how a point ended, unlocks it, and returns its worker's status."""
    point = attempt.point
    outcome = attempt.worker.outcome()
    status = outcome["status"]
    name = f"Point {point.index} ({point.label})"
    if status == "waiting":
        say(f"{name} was stopped from outside, and goes on with the next start.")
    elif status != "finished":
        message = outcome["message"]
        sweep.record_failure(point, status, message)
        say(f"{name}: {status.replace('_', ' ')}. {message} Its log is {sweep.log_path(point)}.")
        if status == "diverged":
            say(f"To step through it, repeat the command with --point {point.index} --debug.")
    elif result := sweep.result(point):
        took = duration(time.monotonic() - attempt.started)
        message = f"{name}: loss {result['val_loss']:.4f} after {took}."
        if sweep.status(point) != "finished":
            message += " That is worse than guessing: diverged."
        say(message)
    with Sweep.locked(sweep.folder):
        Sweep.open(sweep.folder).write_table()
    attempt.lock.release()
    return status


def _status_line(
    sweep: Sweep, estimates: dict[int, float], queue: deque[Point], begun: list[Point], pace: float
) -> str:
    """Describes the progress. `pace` is the real seconds that an estimated second of work takes."""
    parts = [f"{len(estimates) - len(queue) - len(begun)}/{len(estimates)} points"]
    work_left = sum(estimates[point.index] for point in queue)
    for point in begun:
        share_done = steps_logged(sweep.run_folder(point)) / (point.steps - point.shared_steps)
        work_left += estimates[point.index] * (1 - share_done)
        parts.append(f"point {point.index} at {share_done:.0%}")
    if work_left:
        parts.append(f"{duration(work_left * pace)} left")
    return " | ".join(parts)
