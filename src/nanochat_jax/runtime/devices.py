"""Starts JAX, and chooses the devices and the type to compute in.

Every command that computes calls `select_devices` first, which also turns the compilation cache on.
The last functions tune the compiler and the C library's allocator for a CPU.
"""

import contextlib
import ctypes
import functools
import os

import jax

from nanochat_jax.config import Device, Dtype
from nanochat_jax.errors import UserError, require
from nanochat_jax.runtime import compilation, nvidia
from nanochat_jax.runtime.eager import is_eager
from nanochat_jax.runtime.hardware import core_count, identify

BFLOAT16_CAPABILITY = 8.0  # NVIDIA's first compute capability with bfloat16
MOST_CPU_DEVICES = 8
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # glibc's options
LARGEST_KEPT_BYTES = 2**26  # the size of a thread's heap there


def select_devices(kind: Device = "auto", per_host: int | None = None) -> list[jax.Device]:
    """Returns the devices of all hosts: all that are visible, or the first `per_host` of each.

    A CPU counts as one device, unless `per_host` asks for more. Programs on one use all its cores.
    """
    visible = _visible(kind)
    if is_eager():
        require(jax.process_count() == 1, "--debug takes one host. Run the command without launch.")
        per_host = 1
    elif cpu_devices(kind) > 1:
        per_host = per_host or 1
    by_host = [
        [device for device in visible if device.process_index == host]
        for host in range(jax.process_count())
    ]
    counts = [len(devices) for devices in by_host]
    if per_host is None:
        require(
            len(set(counts)) == 1,
            f"The hosts have {counts} devices, and need the same number. Set --system.devices.",
        )
    else:
        require(
            per_host <= min(counts),
            f"system.devices is {per_host}, and JAX sees {min(counts)} on a host. Lower it.",
        )
    return [device for devices in by_host for device in devices[:per_host]]


def cpu_devices(kind: str) -> int:
    """Returns how many devices a job may make of the CPU's cores, or 1 if it runs elsewhere."""
    return _split_cpu() if _visible(kind)[0].platform == "cpu" else 1


@functools.cache
def _split_cpu() -> int:
    """Offers a device for each core, unless JAX has started or the number is someone's choice."""
    is_chosen = jax.config.values["jax_num_cpu_devices"] > 0 or jax.distributed.is_initialized()
    if is_chosen or "host_platform_device_count" in os.environ.get("XLA_FLAGS", ""):
        return 1
    count = min(core_count(), MOST_CPU_DEVICES)
    try:
        jax.config.update("jax_num_cpu_devices", count)
    except RuntimeError:  # JAX has started
        return 1
    return count


def _visible(kind: str) -> list[jax.Device]:
    """Starts JAX if need be, and returns all its devices of this kind."""
    _split_cpu()
    try:
        devices = jax.devices(None if kind == "auto" else kind)
    except RuntimeError as error:
        if kind not in ("gpu", "tpu"):
            raise UserError(f"JAX could not start: {error}") from None
        advice = "In the project's folder: pip install '.[tpu]'"
        if kind == "gpu":
            advice = nvidia.install_advice(nvidia.find_cards())
        raise UserError(
            f"JAX finds no {kind.upper()}. If there is none, pass --device cpu. "
            f"Otherwise JAX needs its build for it. {advice}"
        ) from None
    if kind == "auto" and devices[0].platform == "cpu":
        nvidia.warn_of_unused_card()
    # Only the first host fills the cache. GPU hosts share out the tuning of a program, so those
    # that missed it would wait for ever for the first.
    if jax.process_count() == 1 or devices[0].platform != "gpu":
        compilation.enable_cache()
    return devices


def compute_dtype(device: jax.Device, dtype: Dtype = "auto") -> str:
    """Returns the type to compute in. "auto" means bfloat16 on a device that has it."""
    if dtype != "auto":
        return dtype
    has_bfloat16 = device.platform == "tpu" or capability(device) >= BFLOAT16_CAPABILITY
    return "bfloat16" if has_bfloat16 else "float32"


def capability(device: jax.Device) -> float:
    """Returns NVIDIA's compute capability, or 0 for a device that is no GPU.

    AMD reports a name such as gfx942, and counts as the first capability with bfloat16.
    """
    reported = str(getattr(device, "compute_capability", None) or 0)
    return BFLOAT16_CAPABILITY if reported.startswith("gfx") else float(reported)


def memory_limit(device: jax.Device) -> int | None:
    """Returns the bytes that JAX may use on an accelerator.

    Only JAX's default allocator reports them. With another, a known device's usual share counts.
    """
    if limit := (device.memory_stats() or {}).get("bytes_limit"):
        return limit
    known = identify(device.device_kind)
    return known.usable_bytes if known else None


def run_once_options(device: jax.Device) -> dict[str, int]:
    """Returns the compiler's options for a program that runs only once.

    A CPU would compile such a program for longer than it runs it. Level 0 would round differently.
    """
    level = "xla_backend_optimization_level"
    is_chosen = level in os.environ.get("XLA_FLAGS", "")
    return {level: 1} if device.platform == "cpu" and not is_chosen else {}


def release_freed_memory() -> None:
    """Gives back what compiling or a copy of the weights took, which glibc would keep."""
    with contextlib.suppress(AttributeError, OSError, TypeError):  # another C library
        ctypes.CDLL(None).malloc_trim(0)


def keep_step_buffers() -> None:
    """Makes glibc reuse large buffers from one step to the next.

    It would map a buffer of over 32 MB afresh for every step, and the page faults are slow.
    """
    with contextlib.suppress(AttributeError, OSError, TypeError):
        library = ctypes.CDLL(None)
        if library.mallopt(M_MMAP_THRESHOLD, LARGEST_KEPT_BYTES):  # older ones refuse
            library.mallopt(M_TRIM_THRESHOLD, 4 * LARGEST_KEPT_BYTES)
