"""What a layer can do in a training step: draw random numbers, add a loss, log a value.

A layer just calls `dropout`, `add_loss` or `log`, and its signature stays as it is. The trainer
opens a `training_pass` around the model, and reads the totals afterwards. Outside one, as in
validation and decoding, these functions do nothing.

Each row of a batch has a random key of its own, and every total is a sum over targets. So no result
depends on how the rows are split among devices and micro-batches.
"""

import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.extend.core import get_opaque_trace_state
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Key

from nanochat_jax.errors import UserError, require
from nanochat_jax.model.probes import running_module

# The names of the totals. Each is followed by a name of the experiment's.
AUXILIARY, LOGGED, BUFFER = "auxiliary/", "experiment/", "buffer/"


@dataclass(frozen=True)
class TrainingPass:
    is_target: Bool[Array, "batch seq"]
    keys: Key[Array, "batch"] | None  # None in RL, which must train the very model that sampled
    totals: dict[str, Array] = field(default_factory=dict)
    calls: Counter[str] = field(default_factory=Counter)  # for each total, and each drawing module
    trace: Any = field(default_factory=get_opaque_trace_state)

    def add(self, name: str, total: Array) -> None:
        require(
            get_opaque_trace_state() == self.trace,
            f"{running_module()} adds a loss or logs a value inside a jit, vmap or scan, which "
            "the value can't leave. Return it, and do that outside.",
        )
        self.totals[name] = self.totals.get(name, 0) + total
        self.calls[name] += 1

    def over_targets(self, value: ArrayLike, what: str) -> Float[Array, ""]:
        """Sums a value that is given for each token, for each row, or once for them all."""
        array, shape = jnp.asarray(value, jnp.float32), self.is_target.shape
        if array.shape != shape[: array.ndim]:
            raise UserError(
                f"{what} has the shape {array.shape}. Give one number for each token, as "
                "[batch, seq], or one for each row, or a single mean."
            )
        by_token = array.reshape(array.shape + (1,) * (2 - array.ndim))
        return jnp.where(self.is_target, by_token, 0).sum()


_current: ContextVar[TrainingPass | None] = ContextVar("training_pass", default=None)


def is_training() -> bool:
    """Returns whether this is a step of pretraining or SFT, where dropout is on."""
    current = _current.get()
    return current is not None and current.keys is not None


def random_keys() -> Key[Array, "batch"] | None:
    """Returns a fresh random key for each row, or None unless `is_training()`."""
    current = _current.get()
    if current is None or current.keys is None:
        return None
    module = running_module()
    current.calls[module] += 1
    draw = zlib.crc32(f"{module}#{current.calls[module]}".encode())
    return jax.vmap(lambda key: jax.random.fold_in(key, jnp.uint32(draw)))(current.keys)


def dropout(
    x: Float[Array, "batch *rest"], rate: float, broadcast_dims: Sequence[int] = ()
) -> Float[Array, "batch *rest"]:
    """In training, zeroes a share `rate` of the entries, and scales the others up to match."""
    require(0 <= rate < 1, f"A dropout rate must be at least 0 and below 1, not {rate}.")
    keys = random_keys()
    if keys is None or not rate:
        return x
    require(
        x.shape[:1] == keys.shape,
        f"{running_module()}: dropout needs the batch's rows on the first axis. Reshape its input.",
    )
    shared = {axis % x.ndim for axis in broadcast_dims}
    shape = [1 if axis in shared else x.shape[axis] for axis in range(1, x.ndim)]
    is_kept = jax.vmap(lambda key: jax.random.bernoulli(key, 1 - rate, shape))(keys)
    return jnp.where(is_kept, x / (1 - rate), 0)


def add_loss(name: str, value: ArrayLike, weight: float = 1.0) -> None:
    """Adds `weight` times the mean of `value` to the training loss, and logs that mean."""
    if current := _current.get():
        total = current.over_targets(value, f"The loss {name}")
        current.add(AUXILIARY + name, weight * total)
        current.add(LOGGED + name, total)


def log(name: str, value: ArrayLike) -> None:
    """Logs the mean of `value` at every step. Layers that use the same name are averaged."""
    if current := _current.get():
        current.add(LOGGED + name, current.over_targets(value, f"The value {name}"))


class KeyedDropout(nnx.Dropout):
    """What an `nnx.Dropout` in a model becomes, so that it draws from the rows' keys."""

    def __call__(self, inputs: Array, *, deterministic: bool | None = None, **_: Any) -> Array:
        is_off = self.deterministic if deterministic is None else deterministic
        return inputs if is_off else dropout(inputs, self.rate, self.broadcast_dims)


@contextmanager
def training_pass(current: TrainingPass | None) -> Iterator[None]:
    """Makes this the pass that layers report to. With None, they run as in evaluation."""
    token = _current.set(current)
    try:
        yield
    finally:
        _current.reset(token)


@contextmanager
def noting_assignments(buffers: Callable[[], dict[tuple[str, str], Array]]) -> Iterator[None]:
    """Adds to the totals how much the block has changed each of the `buffers()`.

    A shared layer has a copy of its buffer in each place, and their changes add up.
    """
    before = buffers()
    yield
    current = _current.get()
    if current and is_training():
        for (name, place), value in buffers().items():
            if value is not (old := before[name, place]):
                require(
                    jnp.shape(value) == old.shape,
                    f"{name} has the shape {old.shape}, and was given {jnp.shape(value)}.",
                )
                change = jnp.asarray(value, jnp.float32) - old.astype(jnp.float32)
                current.add(BUFFER + name, change * current.is_target.sum())


def checkpointed(function: Callable[..., Any]) -> Callable[..., Any]:
    """`jax.checkpoint` for a function that may add to the totals, which must be returned."""

    def call(*arguments: Any, **keywords: Any) -> Any:
        outer = _current.get()
        if outer is None:
            return jax.checkpoint(function)(*arguments, **keywords)

        def with_totals(*arguments: Any, **keywords: Any) -> Any:
            inner = replace(outer, totals={}, trace=get_opaque_trace_state())
            with training_pass(inner):
                return function(*arguments, **keywords), inner.totals

        result, totals = jax.checkpoint(with_totals)(*arguments, **keywords)
        for name, total in totals.items():
            outer.totals[name] = outer.totals.get(name, 0) + total
        return result

    return call
