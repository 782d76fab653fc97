"""Starts a command as two real processes, which meet on loopback."""

import socket
import subprocess
from contextlib import ExitStack, contextmanager

from helpers import COMMAND, TINY_FLAGS

TIMEOUT = 30


@contextmanager
def launched(*command, second=(), folders=(None, None), timeout=TIMEOUT):
    """`second` are flags that only the second host gets."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with ExitStack() as stack:
        processes = []
        for index, more in enumerate(((), second)):
            own = ["--coordinator", address, "--hosts", 2, "--index", index, "--timeout", timeout]
            words = [*COMMAND, "launch", *map(str, (*own, *command, *more))]
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "cwd": folders[index]}
            processes.append(stack.enter_context(subprocess.Popen(words, text=True, **pipes)))
            stack.callback(processes[-1].kill)
        yield processes


def outcomes(processes):
    streams = [process.communicate(timeout=300) for process in processes]
    return [(process.returncode, *both) for process, both in zip(processes, streams, strict=True)]


def pretraining(data, out, steps=10):
    command = ["pretrain", "--data", data, "--out", out, *TINY_FLAGS, "--model.depth", 3]
    return [
        *command,
        "--train.steps",
        steps,
        "--train.batch-tokens",
        5 * 64,
        "--monitor.no-samples",
    ]
