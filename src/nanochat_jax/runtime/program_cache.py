"""JAX's persistent cache of compiled programs, in a folder of ours."""

import contextlib
import glob
import os
import re
import warnings
from pathlib import Path
from typing import Any

import jax

from nanochat_jax.files.storage import cache_folder
from nanochat_jax.runtime.console import say, say_once

_FAULT = re.compile(r"Error (reading|writing) persistent compilation cache entry for '(.+?)'")


def enable() -> None:
    """Unless the user has chosen a cache."""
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
    _drop_faulty_entries(folder)


def _drop_faulty_entries(folder: Path) -> None:
    """JAX never replaces an entry that a kill or a full disk cut, and so compiles at every start.

    Its warning is the only sign of one, and names the function but not the file.
    """
    show_others = warnings.showwarning

    def show(message: Warning | str, *details: Any, **named: Any) -> None:
        if not (fault := _FAULT.match(str(message))):
            return show_others(message, *details, **named)
        for entry in folder.glob(f"{glob.escape(fault[2])}-*"):
            with contextlib.suppress(OSError):
                entry.unlink()
        done = "read" if fault[1] == "reading" else "written"
        say_once(
            f"Note: A program in the cache {folder} could not be {done}. That only costs time."
        )

    warnings.showwarning = show
