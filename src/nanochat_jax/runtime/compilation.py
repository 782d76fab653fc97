"""Keeps compiling rare: JAX's compilation cache on disk, and a message on each recompilation.

The cache lets a later start skip compiling. The message names the argument whose shape or type
changed, since a silent recompilation looks only like a slow step.
"""

import functools
import inspect
import os
import zlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeVar, cast

import jax

from nanochat_jax.files.storage import cache_folder
from nanochat_jax.runtime.console import say, say_once
from nanochat_jax.runtime.eager import is_eager

Function = TypeVar("Function", bound=Callable[..., Any])
Program = TypeVar("Program")
Signature = dict[str, str]  # such as {"batch.inputs": "int32[8,64]"}

CHECKED = "checked.txt"  # in the cache: the name and size of each entry that is known to be whole
ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
MOST_CHANGES = 3  # in a message
MOST_KEPT = 16  # programs

# Leaves a GPU's matmuls to cuBLASLt. XLA would build and time many Triton kernels for each shape,
# which can take ten times as long as the rest of compiling. Only a few rows gain by them.
CUBLAS_MATMULS = {"xla_gpu_enable_triton_gemm": False}

_kept: ContextVar[dict[Any, Any] | None] = ContextVar("kept", default=None)


def enable_cache() -> None:
    """Turns JAX's persistent compilation cache on, unless the user has chosen a cache."""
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
    drop_cut_entries(folder)


def drop_cut_entries(folder: Path) -> None:
    """Removes the cache's entries that a kill or a full disk cut short.

    JAX never replaces such an entry, and would compile that program at every start. An entry is
    read here only once, at the first start after it was written.
    """
    checked = set()
    with suppress(OSError, ValueError):
        checked = set((folder / CHECKED).read_text().splitlines())
    whole = set()
    for entry in folder.glob("*-cache"):
        with suppress(OSError):  # the cache may be read-only, or another process may tidy it too
            line = f"{entry.name} {entry.stat().st_size}"
            if line in checked or _decompresses(entry.read_bytes()):
                whole.add(line)
            else:
                entry.unlink()
                say_once(
                    f"Note: A program in the cache {folder} could not be read. "
                    "That only costs time."
                )
    if whole != checked:
        with suppress(OSError):
            (folder / CHECKED).write_text("\n".join(sorted(whole)))


def _decompresses(content: bytes) -> bool:
    """JAX compresses an entry with Zstandard where that is installed, and else with zlib."""
    try:
        if content.startswith(ZSTD_MAGIC):
            import pyarrow

            pyarrow.CompressedInputStream(pyarrow.BufferReader(content), "zstd").read()
        else:
            zlib.decompress(content)
    except (OSError, zlib.error):
        return False
    return True


@contextmanager
def keeping_programs(programs: dict[Any, Any]) -> Iterator[None]:
    """Lets the runs of one process share `programs`, which spares a sweep's points the tracing."""
    token = _kept.set(programs)
    try:
        yield
    finally:
        _kept.reset(token)


def kept(key: Hashable, make: Callable[[], Program]) -> Program:
    """Returns what `make` made for this key before, if programs are being kept."""
    programs = _kept.get()
    if programs is None:
        return make()
    programs[key] = programs.pop(key) if key in programs else make()
    if len(programs) > MOST_KEPT:
        del programs[next(iter(programs))]  # the least recently used
    return programs[key]


def model_program(static_argnums: tuple[int, ...] = (0, 1)) -> Callable[[Any], Callable[..., Any]]:
    """Returns `jax.jit` for a function of (config, compute, ...) that runs a model on whole rows.

    It differs only on a GPU, where it compiles with CUBLAS_MATMULS.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        plain = jax.jit(function, static_argnums=static_argnums)
        on_gpu = jax.jit(function, static_argnums=static_argnums, compiler_options=CUBLAS_MATMULS)

        @functools.wraps(function)
        def call(config: Any, compute: Any, *rest: Any) -> Any:
            return (on_gpu if compute.platform == "gpu" else plain)(config, compute, *rest)

        return call

    return decorate


def reported(what: str, planned: tuple[str, ...] = ()) -> Callable[[Function], Function]:
    """Returns a decorator that says when a function is compiled again, and for which argument.

    It goes under `jax.jit`, so it runs only while tracing, and a call costs nothing more. Other
    static arguments count as another function. The `planned` arguments are meant to change shape.
    """

    def decorate(function: Function) -> Function:
        signatures_by_statics: dict[tuple[Any, ...], list[Signature]] = defaultdict(list)

        @functools.wraps(function)
        def traced(*arguments: Any) -> Any:
            if not is_eager():
                given = inspect.signature(function).bind(*arguments).arguments
                watched = {name: value for name, value in given.items() if name not in planned}
                leaves = jax.tree.leaves(watched)
                statics = tuple(leaf for leaf in leaves if not isinstance(leaf, jax.Array))
                earlier = signatures_by_statics[statics]
                current = signature(**watched)
                report(what, earlier, current)
                earlier.append(current)
            return function(*arguments)

        return cast(Function, traced)

    return decorate


def signature(**arguments: Any) -> Signature:
    """Returns the type and shape of each array in the arguments, by its path."""
    types = {}
    for path, leaf in jax.tree.leaves_with_path(arguments):
        if isinstance(leaf, jax.Array):
            name = jax.tree_util.keystr(path, simple=True, separator=".")
            types[name] = f"{leaf.dtype}[{','.join(map(str, leaf.shape))}]"
    return types


def report(what: str, earlier: list[Signature], current: Signature) -> None:
    """Says how the current signature differs from the most alike of the earlier ones."""
    candidates = [_changes(before, current) for before in reversed(earlier)]
    changes = min(candidates, key=len, default=[])
    if not changes:
        return
    listed = "; ".join(changes[:MOST_CHANGES])
    if len(changes) > MOST_CHANGES:
        listed += f"; and {len(changes) - MOST_CHANGES} more"
    say(f"Compiling {what} again: {listed}.")


def _changes(before: Signature, current: Signature) -> list[str]:
    return [
        f"{name} was {before.get(name, 'absent')} and is now {current.get(name, 'absent')}"
        for name in before | current
        if before.get(name) != current.get(name)
    ]
