"""Runs the model's code one operation at a time, so that `print` and `breakpoint()` see values."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import jax

_WAYS_TO_LOOK = ("__repr__", "__str__", "__format__", "__float__", "__array__", "tolist")


@contextmanager
def eager() -> Iterator[None]:
    """Turns `jax.jit` off inside the block, as --debug does, and makes tracers show their values.

    It holds for every thread, since the server's engine has its own.
    """
    with ExitStack() as stack:
        stack.callback(jax.config.update, "jax_disable_jit", is_eager())
        jax.config.update("jax_disable_jit", True)
        for name in _WAYS_TO_LOOK:
            stack.enter_context(_seeing_through_tracers(name))
        yield


def is_eager() -> bool:
    """Returns whether `jax.jit` is turned off."""
    return bool(jax.config.jax_disable_jit)  # type: ignore[attr-defined]


@contextmanager
def _seeing_through_tracers(name: str) -> Iterator[None]:
    """Makes the tracers' method of this name act on the value that a tracer wraps, if it has one.

    While JAX takes a gradient, even eagerly, each array is wrapped, and `float(x)` would fail.
    """
    tracer = jax.core.Tracer
    original = getattr(tracer, name)
    defined_on_tracer: Callable[..., Any] | None = vars(tracer).get(name)  # None: it is inherited

    def look(self: Any, *arguments: Any, **named: Any) -> Any:
        value = self.to_concrete_value()
        if value is None:
            return original(self, *arguments, **named)
        return getattr(value, name)(*arguments, **named)

    setattr(tracer, name, look)
    try:
        yield
    finally:
        if defined_on_tracer:
            setattr(tracer, name, defined_on_tracer)
        else:
            delattr(tracer, name)
