"""The child process of `sandbox.py`: it limits itself, then runs the program that it is sent.

It is run as a script, and imports nothing of the package.
"""

import contextlib
import ctypes
import json
import os
import resource
import signal
import sys

NEW_USER, NEW_PROCESSES, NEW_NETWORK = 0x10000000, 0x20000000, 0x40000000  # Linux's CLONE_NEW*


def isolate() -> bool:
    """Moves to a namespace with no network, and returns whether the system allowed that."""
    unshare = getattr(ctypes.CDLL(None), "unshare", None)
    if not unshare:
        return False
    # It returns 0 on success. Only root can do without a new user namespace.
    namespaces = NEW_NETWORK | NEW_PROCESSES
    if unshare(NEW_USER | namespaces) != 0 and unshare(namespaces) != 0:
        return False
    # The first child leads the new namespace of processes, and when it ends so do all in there.
    if os.fork():
        os.wait()
        os._exit(0)
    return True


def main() -> None:
    """Runs the job on standard input. If it ends well, reports which limits held."""
    job = json.load(sys.stdin)
    report = {"network": isolate()}
    # The parent keeps the time. These two end the child should the parent be killed.
    signal.alarm(job["seconds"] + 1)
    limits = {
        "time": (resource.RLIMIT_CPU, job["seconds"] + 1),
        "memory": (resource.RLIMIT_AS, job["memory"]),
        "output": (resource.RLIMIT_FSIZE, job["output"]),
        "processes": (resource.RLIMIT_NPROC, 0),
        "core dumps": (resource.RLIMIT_CORE, 0),
    }
    for name, (kind, most) in limits.items():
        report[name] = False
        with contextlib.suppress(ValueError, OSError):  # macOS has no limit on memory
            resource.setrlimit(kind, (most, most))
            report[name] = True
    exec(compile(job["program"], "<program>", "exec"), {"__name__": "__main__"})
    # Only a program that ran to its end gets here. An exit status could not tell that.
    sys.stdout.flush()
    os.write(job["pipe"], json.dumps({job["proof"]: report}).encode())
    os._exit(0)


if __name__ == "__main__":
    main()
