"""Starts JAX: the devices, the type to compute in, and the memory that they use."""

import contextlib
import ctypes
import functools
import os

import jax

from nanochat_jax.config import Device, Dtype
from nanochat_jax.errors import UserError, require
from nanochat_jax.runtime import compilation
from nanochat_jax.runtime.eager import is_eager
from nanochat_jax.runtime.hardware import core_count

_EXTRAS = {"gpu": "cuda", "tpu": "tpu"}
BFLOAT16_CAPABILITY = 8.0
MOST_CPU_DEVICES = 8
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # glibc's options
LARGEST_KEPT_BYTES = 2**26  # the size of a thread's heap there


def select_devices(kind: Device = "auto", each: int | None = None) -> list[jax.Device]:
    """Those of all hosts: every one that is visible, or the first `each` of each host's.

    A CPU counts as one, unless `each` asks for more. Programs on one use all of its cores.
    """
    visible = _visible(kind)
    if is_eager():
        require(jax.process_count() == 1, "--debug takes one host. Run the command without launch.")
        each = 1
    elif cpu_devices(kind) > 1:
        each = each or 1
    by_host = [[d for d in visible if d.process_index == n] for n in range(jax.process_count())]
    counts = [len(own) for own in by_host]
    require(
        each is None or each <= min(counts),
        f"system.devices is {each}, and JAX sees {min(counts)} on a host. Lower it.",
    )
    require(
        each is not None or len(set(counts)) == 1,
        f"The hosts have {counts} devices, and need the same number. Set --system.devices.",
    )
    return [device for own in by_host for device in own[:each]]


def cpu_devices(kind: str) -> int:
    """How many devices a job may choose to make of the CPU's cores. 1 if it runs elsewhere."""
    return _split_cpu() if _visible(kind)[0].platform == "cpu" else 1


@functools.cache
def _split_cpu() -> int:
    """Offers a device for each core, unless JAX has started or the number is someone's choice."""
    is_chosen = jax.config.values["jax_num_cpu_devices"] > 0 or jax.distributed.is_initialized()
    if is_chosen or "host_platform_device_count" in os.environ.get("XLA_FLAGS", ""):
        return 1
    try:
        jax.config.update("jax_num_cpu_devices", count := min(core_count(), MOST_CPU_DEVICES))
    except RuntimeError:
        return 1
    return count


def _visible(kind: str) -> list[jax.Device]:
    _split_cpu()
    try:
        devices = jax.devices(None if kind == "auto" else kind)
    except RuntimeError as error:
        if kind not in _EXTRAS:
            raise UserError(f"JAX could not start: {error}") from None
        raise UserError(
            f"JAX finds no {kind.upper()}. If there is one, install its build from the project's "
            f"folder with pip install '.[{_EXTRAS[kind]}]'. Otherwise pass --device cpu."
        ) from None
    # Only the first host fills the cache. GPU hosts share out the tuning of a program, so those
    # that missed it would wait for ever for the first.
    if jax.process_count() == 1 or devices[0].platform != "gpu":
        compilation.enable_cache()
    return devices


def compute_dtype(device: jax.Device, wanted: Dtype = "auto") -> str:
    if wanted != "auto":
        return wanted
    has_bfloat16 = device.platform == "tpu" or capability(device) >= BFLOAT16_CAPABILITY
    return "bfloat16" if has_bfloat16 else "float32"


def capability(device: jax.Device) -> float:
    """NVIDIA's compute capability. AMD reports a name such as gfx942, and counts as bfloat16's."""
    reported = str(getattr(device, "compute_capability", None) or 0)
    return BFLOAT16_CAPABILITY if reported.startswith("gfx") else float(reported)


def memory_limit(device: jax.Device) -> int | None:
    """The bytes that JAX may use on an accelerator."""
    return (device.memory_stats() or {}).get("bytes_limit")


def run_once_options(device: jax.Device) -> dict[str, int]:
    """A CPU compiles such a program for longer than it runs it. Level 0 would round differently."""
    level = "xla_backend_optimization_level"
    is_chosen = level in os.environ.get("XLA_FLAGS", "")
    return {level: 1} if device.platform == "cpu" and not is_chosen else {}


def release_compiler_memory() -> None:
    """Compiling takes hundreds of megabytes, which glibc would keep."""
    with contextlib.suppress(AttributeError, OSError, TypeError):  # another C library
        ctypes.CDLL(None).malloc_trim(0)


def keep_step_buffers() -> None:
    """glibc maps a buffer of over 32 MB afresh for every step, and the page faults are slow."""
    with contextlib.suppress(AttributeError, OSError, TypeError):
        library = ctypes.CDLL(None)
        if library.mallopt(M_MMAP_THRESHOLD, LARGEST_KEPT_BYTES):  # older ones refuse
            library.mallopt(M_TRIM_THRESHOLD, 4 * LARGEST_KEPT_BYTES)
