"""Names for the values inside the model. While nobody watches, they leave no trace in a program.

Every module's input and output has a name already, such as `blocks.0.mlp.up.output`, and `probe`
names any other value. The modules' names also label their operations in a profile.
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

ROOT = "model"
USUAL: tuple[Statistic, ...] = ("mean", "rms", "min", "max")
SATURATED = 0.9  # of a cap. Its slope there is under a fifth

_module: ContextVar[str] = ContextVar("module", default=ROOT)
_watcher: ContextVar[Watcher | None] = ContextVar("watcher", default=None)


def probe(name: str, value: Value, *statistics: Statistic) -> Value:
    """Returns `value`, and names it within the module that is running."""
    return show(name, value, statistics or USUAL)


def show(name: str, value: Any, statistics: tuple[Statistic, ...] = ()) -> Any:
    if (watcher := _watcher.get()) is None:
        return value
    return watcher(f"{_module.get()}.{name}".removeprefix(f"{ROOT}."), value, statistics)


def is_watched() -> bool:
    """For a value that is made only to be looked at."""
    return _watcher.get() is not None


@contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    """Goes inside a compiled function. A name that comes again gets #2, #3 and so on."""
    uses: Counter[str] = Counter()

    def numbered(name: str, value: Array, statistics: tuple[Statistic, ...]) -> Array:
        uses[name] += 1
        return watcher(name + f"#{uses[name]}" * (uses[name] > 1), value, statistics)

    token = _watcher.set(numbered)
    try:
        yield
    finally:
        _watcher.reset(token)


def name_modules(model: nnx.Module) -> None:
    """So that no module has to know its own name, and those of a user's architecture get one."""
    for path, part in list(nnx.iter_graph(model)):
        if isinstance(part, nnx.Module) and callable(part):
            part.module_name = ".".join(map(str, path)) or ROOT  # type: ignore[attr-defined]
            object.__setattr__(part, "__class__", _named(type(part)))


@functools.cache
def _named(kind: Any) -> type:
    def call(self: Any, *arguments: Any, **named: Any) -> Any:
        token = _module.set(self.module_name)
        try:
            with jax.named_scope(self.module_name):
                result = kind.__call__(self, *_show_first("input", arguments), **named)
                if type(result) is tuple:
                    return _show_first("output", result)
                return _show_first("output", (result,))[0]
        finally:
            _module.reset(token)

    return type(kind)(kind.__name__, (kind,), {"__call__": call, "__module__": kind.__module__})


def _show_first(name: str, values: tuple[Any, ...]) -> tuple[Any, ...]:
    if (
        values
        and isinstance(values[0], jax.Array)
        and jnp.issubdtype(values[0].dtype, jnp.floating)
    ):
        return show(name, values[0]), *values[1:]
    return values
