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
    """Tells whether a program finishes within the limits, without an error or an early exit."""
    return _run(program) is not None


@functools.cache
def missing_limits() -> list[str]:
    """Returns what this system can't limit, such as "network"."""
    require(os.name == "posix", "Model-written code can be run only on Linux or macOS.")
    report = _run("")
    if report is None:
        raise UserError("Even an empty program fails in the child process. Leave out humaneval.")
    return [name for name, is_limited in report.items() if not is_limited]


def _run(program: str) -> dict[str, bool] | None:
    """Runs a program, and returns which limits held, or None if it didn't reach its end."""
    # The child sends this back after the program's last line, which an early exit can't do.
    proof = secrets.token_hex()
    read_end, write_end = os.pipe()
    job = {
        "seconds": SECONDS,
        "memory": MEMORY_BYTES,
        "output": OUTPUT_BYTES,
        "program": program,
        "proof": proof,
        "pipe": write_end,
    }
    with (
        os.fdopen(read_end, "rb", 0) as verdict,
        os.fdopen(write_end, "wb"),
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        tempfile.TemporaryFile() as output,
        tempfile.TemporaryFile("w+") as job_file,
    ):
        json.dump(job, job_file)
        job_file.seek(0)
        child = subprocess.Popen(
            [sys.executable, "-I", "-B", CHILD],
            stdin=job_file,
            stdout=output,
            stderr=output,
            cwd=folder,
            env={key: os.environ[key] for key in ("LD_LIBRARY_PATH",) if key in os.environ},
            pass_fds=[write_end],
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
        os.set_blocking(read_end, False)
        try:
            return json.loads(verdict.read(4096) or b"")[proof]
        except (ValueError, LookupError, TypeError):
            return None
