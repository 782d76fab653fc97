"""When the trainer saves: every few minutes in the background, at the end, and on a signal."""

import signal
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Bool

from nanochat_jax.config import Monitoring
from nanochat_jax.errors import Diverged, first_line
from nanochat_jax.runs import checkpoints
from nanochat_jax.runs.folder import Run
from nanochat_jax.runtime import hosts
from nanochat_jax.runtime.console import say
from nanochat_jax.runtime.sharding import AXIS
from nanochat_jax.runtime.signals import on_stop_signals
from nanochat_jax.training import nans
from nanochat_jax.training.plan import TrainState
from nanochat_jax.training.schedules import Schedule


class Saver:
    """Writes one checkpoint at a time, while training goes on. No write outlasts its `with`."""

    def __init__(self, run: Run, monitor: Monitoring, saved_step: int, mesh: Mesh) -> None:
        self.step = saved_step  # of the newest checkpoint, which is whole after `wait`
        self._run = run
        self._schedule = Schedule.of(run)
        self._monitor = monitor
        self._mesh = mesh
        self._last_poll: Bool[Array, ""] | bool = False
        self._saved_at = time.monotonic()
        self._blocked_seconds: float | None = None
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._writing: Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._thread.shutdown()
        # Only an exception leaves a save that nobody waited for, and that exception comes first.
        if self._writing and (error := self._writing.exception()):
            say(f"Warning: step {self.step:,} wasn't saved ({first_line(error)}).")

    def is_due(self) -> bool:
        """By this host's clock."""
        return time.monotonic() - self._saved_at >= self._monitor.checkpoint_seconds

    def keeps(self, step: int) -> bool:
        """Whether this step gets a checkpoint that stays. WSD keeps the one before its decay."""
        every, schedule = self._monitor.keep_every, self._schedule
        is_last_steady = schedule.shape == "wsd" and step == schedule.last_steady_step
        return is_last_steady or (bool(every) and step % every == 0)

    def poll_hosts(self, wants_to_save: bool) -> bool:
        """Whether any host wants to save. With several hosts, the answer is that of the last poll.

        The votes travel through the devices, so this poll's arrive only after the step in flight.
        """
        if jax.process_count() == 1:
            return wants_to_save
        answer = bool(self._last_poll)
        own_votes = np.full(len(self._mesh.local_devices), wants_to_save)
        sharding = NamedSharding(self._mesh, P(AXIS))
        self._last_poll = jnp.any(jax.make_array_from_process_local_data(sharding, own_votes))
        return answer

    def start(self, step: int, state: TrainState) -> None:
        """Returns once the state is in the host's memory, so that the next step may have it."""
        started = time.monotonic()
        self.wait()
        if name := nans.first_not_finite(state._asdict()):
            cause = nans.Fault("weights", name).sentence()
            raise Diverged(
                f"Training diverged by step {step:,}. {cause}\n"
                f"That wasn't saved. {nans.LOWER_RATES}"
            )
        keep = self._monitor.keep_checkpoints
        finish = checkpoints.start_save(self._run, step, state._asdict(), keep, self.keeps(step))
        self._writing = self._thread.submit(finish)
        self.step, self._saved_at = step, time.monotonic()
        self._blocked_seconds = self._saved_at - started

    def wait(self) -> None:
        """Returns once the newest checkpoint is whole. Every host calls this."""
        if writing := self._writing:
            self._writing = None
            writing.result()
            hosts.gather(None)  # the first host has the most to do

    def raise_if_failed(self) -> None:
        """Doesn't wait, for the save or for other hosts."""
        if self._writing and self._writing.done() and (error := self._writing.exception()):
            self._writing = None
            raise error

    def take_metrics(self) -> dict[str, float]:
        """How long a save has held up the loop, if there was one since the last call."""
        seconds, self._blocked_seconds = self._blocked_seconds, None
        return {} if seconds is None else {"save_seconds": seconds}


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Collects signals to stop, so that the step can end and be saved. A second Ctrl-C stops."""
    received: list[int] = []

    def collect(number: int) -> None:
        if received and number == signal.SIGINT:
            raise KeyboardInterrupt
        received.append(number)

    with on_stop_signals(collect):
        yield received
