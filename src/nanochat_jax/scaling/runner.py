"""Hands points to the workers, and records how each ends."""

import signal
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import filelock

from nanochat_jax.errors import Interrupted
from nanochat_jax.runs.folder import steps_logged
from nanochat_jax.runtime.console import Progress, duration, say
from nanochat_jax.runtime.eager import is_eager
from nanochat_jax.scaling.folder import Point, Sweep
from nanochat_jax.scaling.planner import Planner
from nanochat_jax.scaling.workers import Child, Here, Slot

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
