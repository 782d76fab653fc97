"""Probes: names for the values inside the model, through which a debugging tool can read them.

Every module's input and output has a name already, such as `blocks.0.mlp.up.output`, and `probe`
names any other value. The modules' names also label their operations in a profile.
While nobody watches, the names leave no trace in a compiled program.
"""

import functools
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Shaped

# dead: the share of channels, on the last axis, that no token took above 0.
Statistic = Literal["mean", "rms", "min", "max", "dead"]
# It gets each value with its name and the statistics asked for, and returns it.
Watcher = Callable[[str, Array, tuple[Statistic, ...]], Array]
Value = TypeVar("Value", bound=Shaped[Array, "..."])

ROOT = "model"  # the name of the outermost module
DEFAULT_STATISTICS: tuple[Statistic, ...] = ("mean", "rms", "min", "max")
SATURATED = 0.9  # of a soft cap, whose slope there is under a fifth

_module: ContextVar[str] = ContextVar("module", default=ROOT)
_watcher: ContextVar[Watcher | None] = ContextVar("watcher", default=None)


def probe(name: str, value: Value, *statistics: Statistic) -> Value:
    """Returns `value`, and names it within the module that is running."""
    return show(name, value, statistics or DEFAULT_STATISTICS)


def show(name: str, value: Any, statistics: tuple[Statistic, ...] = ()) -> Any:
    """Names a value as `probe` does, but by default asks for no statistics of it."""
    watcher = _watcher.get()
    if watcher is None:
        return value
    return watcher(f"{_module.get()}.{name}".removeprefix(f"{ROOT}."), value, statistics)


def running_module() -> str:
    """Returns the dotted name of the module that is being called."""
    return _module.get()


def is_watched() -> bool:
    """Returns whether anybody watches, so that a value made only for them can be skipped."""
    return _watcher.get() is not None


@contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    """Hands `watcher` every value that is named in the block. Use it inside a compiled function.

    A name that comes again gets #2, #3 and so on.
    """
    uses: Counter[str] = Counter()

    def numbered(name: str, value: Array, statistics: tuple[Statistic, ...]) -> Array:
        uses[name] += 1
        if uses[name] > 1:
            name = f"{name}#{uses[name]}"
        return watcher(name, value, statistics)

    token = _watcher.set(numbered)
    try:
        yield
    finally:
        _watcher.reset(token)


def name_modules(model: nnx.Module) -> None:
    """Makes every callable module of `model` run under its dotted path as its name.

    It is done from outside, by swapping each module's class for a subclass, so that no module has
    to know its own name, and those of a user's architecture get one too.
    """
    for path, module in list(nnx.iter_graph(model)):
        if isinstance(module, nnx.Module) and callable(module):
            module.module_name = ".".join(map(str, path)) or ROOT  # type: ignore[attr-defined]
            object.__setattr__(module, "__class__", _named_subclass(type(module)))


@functools.cache
def _named_subclass(base: Any) -> type:
    """Returns a subclass whose calls run under the module's name, and show its input and output."""

    def call(self: Any, *arguments: Any, **keywords: Any) -> Any:
        token = _module.set(self.module_name)
        try:
            with jax.named_scope(self.module_name):
                result = base.__call__(self, *_show_first("input", arguments), **keywords)
                if type(result) is tuple:
                    return _show_first("output", result)
                return _show_first("output", (result,))[0]
        finally:
            _module.reset(token)

    metaclass = type(base)
    return metaclass(base.__name__, (base,), {"__call__": call, "__module__": base.__module__})


def _show_first(name: str, values: tuple[Any, ...]) -> tuple[Any, ...]:
    """Shows the first of the values, if that is an array of floats, and returns them all."""
    first = values[0] if values else None
    if isinstance(first, jax.Array) and jnp.issubdtype(first.dtype, jnp.floating):
        return show(name, first), *values[1:]
    return values
