"""The CPU cores that this process may use, which under Slurm or taskset aren't all of them."""

import os


def pinned_cores() -> list[int]:
    """Empty on a system that can't pin a process."""
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []


def core_count() -> int:
    return len(pinned_cores()) or os.cpu_count() or 1
