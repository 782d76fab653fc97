"""Runs the model's code one operation at a time, so that `print` and `breakpoint()` see values."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import jax

_WAYS_TO_LOOK = ("__repr__", "__str__", "__format__", "__float__", "__array__", "tolist")


@contextmanager
def eager() -> Iterator[None]:
    """What --debug does. It holds for every thread, since the server's engine has its own."""
    with ExitStack() as stack:
        stack.callback(jax.config.update, "jax_disable_jit", is_eager())
        jax.config.update("jax_disable_jit", True)
        for name in _WAYS_TO_LOOK:
            stack.enter_context(_seeing_through_tracers(name))
        yield


def is_eager() -> bool:
    return bool(jax.config.jax_disable_jit)  # type: ignore[attr-defined]


@contextmanager
def _seeing_through_tracers(name: str) -> Iterator[None]:
    """While JAX takes a gradient, even eagerly, each array is wrapped, and `float(x)` fails."""
    tracer = jax.core.Tracer
    own: Callable[..., Any] | None = vars(tracer).get(name)
    wrapped = getattr(tracer, name)

    def look(self: Any, *arguments: Any, **named: Any) -> Any:
        if (value := self.to_concrete_value()) is None:
            return wrapped(self, *arguments, **named)
        return getattr(value, name)(*arguments, **named)

    setattr(tracer, name, look)
    try:
        yield
    finally:
        setattr(tracer, name, own) if own else delattr(tracer, name)
