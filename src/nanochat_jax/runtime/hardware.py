"""Facts about hardware that need no JAX: accelerators' peak figures, and this machine's cores.

The speeds come from the makers' sheets. Training measures its MFU (model FLOPs utilisation)
against them, and `plan` estimates hours and memory. An accelerator that isn't listed gets no MFU.
"""

import math
import os
import re
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from nanochat_jax.errors import UserError, require, suggestion

# The share of a device's memory that a program can use. JAX takes this much of a GPU's, and a TPU's
# runtime keeps a little for itself.
AVAILABLE_SHARE = {"gpu": 0.75, "tpu": 0.96}
GPU_SHARE_VARIABLES = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"  # JAX reads both
CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


class Hardware(NamedTuple):
    """The peak figures of one device as JAX counts them: on a TPU v2, v3 or 7x, half a chip."""

    kind: str  # a pattern for JAX's `device_kind`
    teraflops: float  # dense, in `dtype`
    terabytes_per_second: float
    gigabytes: float  # of 1e9 bytes, as CUDA reports them: an "80 GB" card has 85
    capability: float = 0  # NVIDIA's compute capability
    dtype: str = "bfloat16"  # or float32, for a device that has no bfloat16

    @property
    def platform(self) -> str:
        return "tpu" if self.kind.startswith("TPU") else "gpu"

    @property
    def usable_bytes(self) -> int:
        """The memory that a run will be given, if it starts with this process's variables."""
        share = gpu_share() if self.platform == "gpu" else AVAILABLE_SHARE["tpu"]
        return int(share * self.gigabytes * 1e9)


# The first whose pattern matches a device counts, so a special kind stands before the general one.
HARDWARE = {
    "gb200": Hardware("GB200", 2500, 8.0, 197.9, 10.0),
    "b200": Hardware("B200", 2250, 8.0, 191.5, 10.0),
    "gh200-144gb": Hardware("GH200 144GB?", 989, 4.9, 152.5, 9.0),
    "gh200": Hardware("GH200", 989, 4.0, 102.0, 9.0),
    "h200-nvl": Hardware("H200 NVL", 836, 4.8, 150.1, 9.0),
    "h200": Hardware("H200", 989, 4.8, 150.1, 9.0),
    "h100-nvl": Hardware("H100 NVL", 835, 3.9, 99.9, 9.0),
    "h100-pcie": Hardware("H100 PCIe", 756, 2.0, 84.9, 9.0),
    "h100": Hardware("H100", 989, 3.35, 84.9, 9.0),
    "a100-40gb": Hardware("A100.*40GB", 312, 1.56, 42.3, 8.0),
    "a100": Hardware("A100", 312, 2.0, 85.1, 8.0),
    "l40s": Hardware("L40S", 362, 0.864, 47.7, 8.9),
    "l40": Hardware("L40", 181, 0.864, 47.7, 8.9),
    "l4": Hardware("L4", 121, 0.3, 23.6, 8.9),
    "a40": Hardware("A40", 149.7, 0.696, 47.7, 8.6),
    "a10g": Hardware("A10G", 70, 0.6, 23.7, 8.6),
    "a10": Hardware("A10", 125, 0.6, 23.7, 8.6),
    "t4": Hardware("T4", 8.1, 0.32, 15.8, 7.5, dtype="float32"),
    "rtx5090": Hardware("RTX 5090$", 209.5, 1.79, 33.7, 12.0),
    "rtx4090": Hardware("RTX 4090$", 165.2, 1.01, 25.3, 8.9),
    "rtx3090": Hardware("RTX 3090$", 71, 0.936, 25.4, 8.6),
    "v2": Hardware("TPU v2", 23, 0.358, 8),
    "v3": Hardware("TPU v3", 61.5, 0.45, 17.2),
    "v4": Hardware("TPU v4$", 275, 1.2, 34.4),
    "v5e": Hardware("TPU v5( lite|e)", 197, 0.819, 17.2),
    "v5p": Hardware("TPU v5p?$", 459, 2.765, 102),
    "v6e": Hardware("TPU v6( lite|e)", 918, 1.64, 34.4),
    "tpu7x": Hardware("TPU7x", 1153.5, 3.7, 103),
}


@dataclass(frozen=True)
class Rental:
    """What the run is planned for."""

    hardware: str | None = None
    """The kind of device, such as a100, l4 or v6e. None: h100."""
    devices: int | None = None
    """How many, over all hosts. None: 8."""
    topology: str | None = None
    """GPUs or a TPU slice instead, such as h100-8 or v6e-8. The real step is compiled for them, on
    this machine's CPU, and the memory is the compiler's count. Needs the cuda or tpu extra."""
    mfu: float = 0.4
    """The share of the devices' peak that the hours assume."""
    price: float = 3.0
    """Dollars for an hour of one device."""

    def __post_init__(self) -> None:
        if self.hardware is not None and self.hardware.lower() not in HARDWARE:
            hint = suggestion(self.hardware.lower(), HARDWARE)
            raise UserError(f"There are no figures for --hardware {self.hardware}. {hint}")
        require(
            self.topology is None or (self.hardware is None and self.devices is None),
            "--topology says what the devices are. Leave out --hardware and --devices.",
        )
        require(self.devices is None or self.devices > 0, "--devices must be at least 1.")
        require(0 < self.mfu <= 1, f"--mfu is a share such as 0.4, not {self.mfu:g}.")
        require(0 <= self.price < math.inf, "--price must be 0 or more.")


def gpu_share() -> float:
    """Returns the share of a GPU's memory that JAX takes, which a variable may set."""
    names = [name for name in GPU_SHARE_VARIABLES if os.environ.get(name)]
    if not names:
        return AVAILABLE_SHARE["gpu"]
    require(len(names) == 1, f"JAX refuses {' together with '.join(names)}. Unset the second.")
    text = os.environ[names[0]]
    try:
        share = float(text)
    except ValueError:
        share = math.nan
    require(0 < share <= 1, f"{names[0]} is a share such as 0.9, not {text!r}.")
    return share


def identify(device_kind: str) -> Hardware | None:
    """Returns the figures for JAX's `device_kind`, or None if they aren't known."""
    if "MIG" in device_kind:  # an unknown share of a GPU
        return None
    for hardware in HARDWARE.values():
        if re.search(rf"\b{hardware.kind}\b", device_kind):
            return hardware
    return None


def peak_flops(device_kind: str, dtype: str) -> float | None:
    """Returns a device's peak FLOPs a second in its fastest type, or None for any other.

    FP8 is held to the peak of bfloat16 too, so that the two compare.
    """
    hardware = identify(device_kind)
    return hardware.teraflops * 1e12 if hardware and dtype == hardware.dtype else None


def core_count() -> int:
    """Returns how many cores this process may use, which under Slurm or taskset isn't all."""
    return len(pinned_cores()) or os.cpu_count() or 1


def pinned_cores() -> list[int]:
    """Returns the cores that this process may use, or none on a system that can't pin one."""
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []


def cpu_has_bfloat16() -> bool:
    """Says whether Linux lists bfloat16 instructions: AMX's, AVX-512's or Arm's."""
    with suppress(OSError):
        return bool(re.search(r"\b(amx_|avx512_)?bf16\b", Path("/proc/cpuinfo").read_text()))
    return False


def host_memory() -> int | None:
    """The machine's memory in bytes, or the container's if that is less."""
    limits = []
    with suppress(AttributeError, ValueError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with suppress(OSError, ValueError):
        limits.append(int(CONTAINER_LIMIT.read_text()))
    return min(limits, default=None)


def maxrss_bytes(maxrss: int) -> int:
    """Converts the `ru_maxrss` of a resource usage, which is in bytes on macOS and else in KiB."""
    return maxrss if sys.platform == "darwin" else 1024 * maxrss
