"""Child processes, each with its own cores or GPU. A point that crashes takes only its own down."""

import contextlib
import importlib.util
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from nanochat_jax.config import Device
from nanochat_jax.errors import Diverged, Interrupted, is_out_of_memory, require
from nanochat_jax.runs.folder import steps_logged
from nanochat_jax.runtime.console import Progress, duration, say
from nanochat_jax.runtime.eager import is_eager
from nanochat_jax.runtime.hardware import core_count, pinned_cores
from nanochat_jax.scaling import point
from nanochat_jax.scaling.folder import Point, Sweep
from nanochat_jax.scaling.planner import Planner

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


# Hands points to the workers, and records how each ends.

POLL_SECONDS = 0.1
STOPPED = "The sweep is stopped and saved. The same command goes on with it."


class Running(NamedTuple):
    point: Point
    child: Child | Here
    claim: filelock.BaseFileLock
    started: float


def run_points(
    sweep: Sweep, planner: Planner, estimates: dict[int, float], slots: list[Slot]
) -> None:
    """Runs the points in `estimates`, which has the seconds that each should take, or 0."""
    queue, running = deque(sweep.points[index] for index in estimates), dict[int, Running]()
    expected = taken = 0.0
    try:
        with Progress() as progress, _sigterm_interrupts():
            while queue or running:
                for place in set(range(len(slots))) - set(running):
                    if queue and (work := _start(sweep, planner, queue.popleft(), slots[place])):
                        running[place] = work
                for place in [place for place, w in running.items() if not w.child.is_running()]:
                    if _record(sweep, work := running.pop(place)) == "finished":
                        expected += estimates[work.point.index]
                        taken += time.monotonic() - work.started
                shares = {
                    w.point.index: steps_logged(sweep.run_folder(w.point)) / w.point.steps
                    for w in running.values()
                }
                left = sum(estimates[point.index] for point in queue)
                left += sum(estimates[index] * (1 - share) for index, share in shares.items())
                left *= (taken / expected if expected else 1) / len(slots)
                status = [f"{len(estimates) - len(queue) - len(running)}/{len(estimates)} points"]
                status += [f"point {index} at {share:.0%}" for index, share in shares.items()]
                progress.show(" | ".join(status + [f"{duration(left)} left"] * bool(left)))
                time.sleep(POLL_SECONDS)
    except KeyboardInterrupt:
        raise Interrupted(STOPPED, signal.SIGINT) from None
    finally:
        for work in running.values():
            work.child.stop()
        for work in running.values():
            work.child.outcome()
            work.claim.release()


def _start(sweep: Sweep, planner: Planner, point: Point, slot: Slot) -> Running | None:
    log = sweep.log_path(point)
    log.parent.mkdir(exist_ok=True)
    claim = filelock.FileLock(log.with_suffix(".lock"))
    try:
        claim.acquire(blocking=False)
    except filelock.Timeout:
        say(f"Point {point.index} is running elsewhere.")
        return None
    if not is_eager():  # --debug runs a diverged point too, which stays so however that ends
        if sweep.is_settled(point):  # by another process, since this one made its list
            claim.release()
            return None
        sweep.failure_path(point).unlink(missing_ok=True)
    task = planner.job(point) | {"out": str(sweep.run_folder(point))}
    started = time.monotonic()
    try:
        return Running(
            point, Here(task, log) if slot.is_here else Child(task, slot, log), claim, started
        )
    except BaseException:
        claim.release()
        raise


def _record(sweep: Sweep, work: Running) -> str:
    point, outcome = work.point, work.child.outcome()
    name = f"Point {point.index} ({point.label})"
    if outcome["status"] == "waiting":
        say(f"{name} was stopped from outside, and goes on with the next start.")
    elif outcome["status"] != "finished":
        sweep.record_failure(point, outcome["status"], outcome["message"])
        status = outcome["status"].replace("_", " ")
        say(f"{name}: {status}. {outcome['message']} Its log is {work.child.log}.")
        if status == "diverged":
            say(f"To step through it, repeat the command with --point {point.index} --debug.")
    elif result := sweep.result(point):
        seconds = duration(time.monotonic() - work.started)
        verdict = (
            "" if sweep.status(point) == "finished" else " That is worse than guessing: diverged."
        )
        say(f"{name}: loss {result['val_loss']:.4f} after {seconds}.{verdict}")
    with Sweep.locked(sweep.folder):
        Sweep.open(sweep.folder).write_table()
    work.claim.release()
    return outcome["status"]


@contextmanager
def _sigterm_interrupts() -> Iterator[None]:
    """A scheduler's SIGTERM then waits for the points to save, as Ctrl-C does."""

    def interrupt(number: int, frame: object) -> None:
        raise Interrupted(STOPPED, number)

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
