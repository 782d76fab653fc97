"""Starts JAX: the device, the type to compute in, and the persistent compilation cache."""

import os

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from nanochat_jax.config import Device, Dtype
from nanochat_jax.console import say
from nanochat_jax.errors import UserError
from nanochat_jax.files import cache_folder

_EXTRAS = {"gpu": "cuda", "tpu": "tpu"}


def select_device(kind: Device = "auto") -> jax.Device:
    _enable_compilation_cache()
    try:
        return jax.local_devices(backend=None if kind == "auto" else kind)[0]
    except RuntimeError as error:
        if kind not in _EXTRAS:
            raise UserError(f"JAX could not start: {error}") from None
        raise UserError(
            f"JAX finds no {kind.upper()}. If there is one, install its build from the project's "
            f"folder with pip install '.[{_EXTRAS[kind]}]'. Otherwise pass --device cpu."
        ) from None


def compute_dtype(device: jax.Device, wanted: Dtype = "auto") -> DTypeLike:
    if wanted == "auto":
        wanted = "bfloat16" if _has_bfloat16(device) else "float32"
    return jnp.dtype(wanted)


def _has_bfloat16(device: jax.Device) -> bool:
    if device.platform != "gpu":
        return device.platform == "tpu"
    # NVIDIA reports a number, and has bfloat16 from 8.0. AMD reports a name such as gfx942.
    capability = str(getattr(device, "compute_capability", "0"))
    return capability.startswith("gfx") or float(capability) >= 8


def _enable_compilation_cache() -> None:
    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    folder = cache_folder() / "compiled"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        say(f"Compiled programs won't be cached, since {folder} can't be made: {error.strerror}.")
        return
    jax.config.update("jax_compilation_cache_dir", str(folder))
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
