"""Says when a function is compiled again, and which argument made that necessary."""

import functools
import inspect
from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax

from nanochat_jax.runtime.console import say
from nanochat_jax.runtime.eager import is_eager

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
