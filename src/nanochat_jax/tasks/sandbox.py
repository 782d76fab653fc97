"""Runs model-written Python in a child process, with limits. It guards against accidents only.

docs/evaluation.md says what it doesn't protect.
"""

import contextlib
import functools
import json
import os
import secrets
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from nanochat_jax.errors import UserError, require

SECONDS = 5
MEMORY_BYTES = 256 * 2**20
OUTPUT_BYTES = 2**20  # of what it prints, and of each file that it writes
CHILD = Path(__file__).with_name("confined.py")


def runs_to_its_end(program: str) -> bool:
    return _run(program) is not None


@functools.cache
def missing_limits() -> list[str]:
    """What this system can't limit, such as "network"."""
    require(os.name == "posix", "Model-written code can be run only on Linux or macOS.")
    if (report := _run("")) is None:
        raise UserError("Even an empty program fails in the child process. Leave out humaneval.")
    return [name for name, is_limited in report.items() if not is_limited]


def _run(program: str) -> dict[str, bool] | None:
    """Which limits held, or None if the program didn't reach its end."""
    proof, (reading, writing) = secrets.token_hex(), os.pipe()
    job = {"seconds": SECONDS, "memory": MEMORY_BYTES, "output": OUTPUT_BYTES}
    with (
        os.fdopen(reading, "rb", 0) as verdict,
        os.fdopen(writing, "wb"),
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        tempfile.TemporaryFile() as output,
        tempfile.TemporaryFile("w+") as sent,
    ):
        json.dump(job | {"program": program, "proof": proof, "pipe": writing}, sent)
        sent.seek(0)
        child = subprocess.Popen(
            [sys.executable, "-I", "-B", CHILD],
            stdin=sent,
            stdout=output,
            stderr=output,
            cwd=folder,
            env={key: os.environ[key] for key in ("LD_LIBRARY_PATH",) if key in os.environ},
            pass_fds=[writing],
            start_new_session=True,
        )
        try:
            child.wait(SECONDS)
        except subprocess.TimeoutExpired:
            return None
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()
        os.set_blocking(reading, False)
        try:
            return json.loads(verdict.read(4096) or b"")[proof]
        except (ValueError, LookupError, TypeError):
            return None
