"""A terminal that closes sends SIGHUP, and every later write to it fails."""

import os
import pty
import select
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest
from helpers import COMMAND, TINY_FLAGS, at_batch, curve, saved_steps, tiny

from nanochat_jax.runs.folder import steps_logged
from nanochat_jax.scaling.workers import ChildProcess, Slot
from nanochat_jax.training.pretrain import pretrain

# Becomes the command, with standard input as its controlling terminal, and not under nohup.
LOGIN = (
    "import os, signal, sys; signal.signal(signal.SIGHUP, signal.SIG_DFL); os.login_tty(0); "
    "os.execv(sys.argv[1], sys.argv[1:])"
)


@contextmanager
def hangup_set_to(handler):
    previous = signal.signal(signal.SIGHUP, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGHUP, previous)


@pytest.mark.processes
@pytest.mark.parametrize(("name", "place"), [("pretrain", "."), ("sweep", "runs/000")])
def test_a_terminal_that_closes_loses_no_step(data, tmp_path, name, place):
    command = [*COMMAND, name, "--data", data, "--out", tmp_path, *TINY_FLAGS]
    command += ["--train.steps", "99999", *(["--point", "0"] if name == "sweep" else [])]
    window, terminal = pty.openpty()
    process = subprocess.Popen([sys.executable, "-c", LOGIN, *command], stdin=terminal)
    try:
        os.close(terminal)
        while steps_logged(tmp_path / place) < 3:
            if select.select([window], [], [], 0.02)[0]:
                os.read(window, 4096)  # fails if the command has ended
        os.close(window)
        if name == "sweep":  # the shell passes its own on, while the point is saving
            time.sleep(0.05)
            process.send_signal(signal.SIGHUP)
        assert process.wait(120) == 128 + signal.SIGHUP
    finally:
        process.kill()
    assert saved_steps(tmp_path / place) == [len(curve(tmp_path / place))]


def test_under_nohup_training_goes_on(data, tmp_path, monkeypatch):
    at_batch(monkeypatch, 2, lambda: signal.raise_signal(signal.SIGHUP))
    with hangup_set_to(signal.SIG_IGN):
        assert pretrain(data, tmp_path, tiny(steps=5))["steps"] == 5
        assert signal.getsignal(signal.SIGHUP) == signal.SIG_IGN


@pytest.mark.processes
def test_a_worker_that_is_hung_up_on_before_it_trains_has_not_failed(tmp_path):
    with hangup_set_to(signal.SIG_DFL):
        worker = ChildProcess(Slot([], {}))
        worker.start({"device": "auto"}, tmp_path / "log")
    worker._process.send_signal(signal.SIGHUP)
    assert worker.outcome() == {"status": "waiting"}
