"""Says when a function is compiled again, and which argument made that necessary."""

import contextlib
import functools
import glob
import inspect
import os
import re
import warnings
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import jax

from nanochat_jax.files.storage import cache_folder
from nanochat_jax.runtime.console import say, say_once
from nanochat_jax.runtime.eager import is_eager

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


# Says when a function is compiled again, and which argument made that necessary.

Function = TypeVar("Function", bound=Callable[..., Any])
Signature = dict[str, str]  # such as {"batch.inputs": "int32[8,64]"}

MOST_CHANGES = 3  # in a message


def reported(what: str, planned: tuple[str, ...] = ()) -> Callable[[Function], Function]:
    """Goes under `jax.jit`, so it runs only while tracing, and a call costs nothing more.

    Other static arguments make another function. The `planned` ones are meant to change shape.
    """

    def decorate(function: Function) -> Function:
        seen: dict[Any, list[Signature]] = defaultdict(list)

        @functools.wraps(function)
        def traced(*arguments: Any) -> Any:
            if not is_eager():
                given = inspect.signature(function).bind(*arguments).arguments
                named = {name: value for name, value in given.items() if name not in planned}
                leaves = jax.tree.leaves(named)
                earlier = seen[tuple(x for x in leaves if not isinstance(x, jax.Array))]
                report(what, earlier, now := signature(**named))
                earlier.append(now)
            return function(*arguments)

        return cast(Function, traced)

    return decorate


def signature(**arguments: Any) -> Signature:
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): (
            f"{x.dtype}[{','.join(map(str, x.shape))}]"
        )
        for path, x in jax.tree.leaves_with_path(arguments)
        if isinstance(x, jax.Array)
    }


def report(what: str, earlier: list[Signature], now: Signature) -> None:
    """Against the most alike of the `earlier` ones."""
    changes = min((_changes(one, now) for one in reversed(earlier)), key=len, default=[])
    if changes:
        more = f"; and {n} more" if (n := len(changes) - MOST_CHANGES) > 0 else ""
        say(f"Compiling {what} again: {'; '.join(changes[:MOST_CHANGES])}{more}.")


def _changes(before: Signature, now: Signature) -> list[str]:
    return [
        f"{name} was {before.get(name, 'absent')} and is now {now.get(name, 'absent')}"
        for name in before | now
        if before.get(name) != now.get(name)
    ]
