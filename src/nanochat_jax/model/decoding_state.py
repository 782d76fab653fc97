"""What a layer can remember between decoding steps, besides attention's keys and values.

- `with_previous` gives a convolution the tokens before these. It stores a value for each token.
- `recurrence` carries the state of linear attention or a state-space model. It stores one state
  for each page: that after the page's last token so far.

Both lie in pools with the same pages as the KV cache, and are found through the same page table.
So a request's state is shared, evicted and computed again together with its keys and values.
"""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, Shaped

from nanochat_jax.config import SCRATCH_PAGE, ModelConfig
from nanochat_jax.errors import require
from nanochat_jax.model.gpt import GPT, Ids, Stream
from nanochat_jax.model.kernels import Compute
from nanochat_jax.model.kv_cache import LayerCache, Pages, empty_pages, look_up
from nanochat_jax.model.params import Params, bind, param_shapes
from nanochat_jax.runtime.eager import is_eager


class Pools(NamedTuple):
    """All that decoding keeps. Every array has the pages on its first axis."""

    layers: list[Pages]
    previous: list[Shaped[Array, "pages page_size ..."]]  # for each call of `with_previous`
    recurrent: list[Any]  # for each call of `recurrence`, a tree of arrays


@dataclass(frozen=True)
class _Decoding:
    context: int
    cache: LayerCache  # for its page table
    positions: Ids
    old: Pools
    new: Pools  # which each call appends to

    def place_of(self, positions: Int[Array, "batch n"]) -> tuple[Array, Array]:
        """Returns each position's page and slot. Those before the start get the scratch page."""
        numbers, slots = jnp.divmod(positions, self.cache.pages.keys.shape[2])
        pages = look_up(self.cache, jnp.arange(len(positions)), numbers)
        return jnp.where(positions < 0, SCRATCH_PAGE, pages), slots


_current: ContextVar[_Decoding | None] = ContextVar("decoding", default=None)


def is_decoding() -> bool:
    """Returns whether the rows may continue earlier tokens. Otherwise each is a whole sequence."""
    return _current.get() is not None


def with_previous(
    x: Shaped[Array, "batch seq *rest"], count: int
) -> Shaped[Array, "batch count+seq *rest"]:
    """Returns `x` behind its values at the `count` earlier tokens, which are 0 before the first."""
    current = _current.get()
    if current is None:
        return jnp.pad(x, [(0, 0), (count, 0)] + [(0, 0)] * (x.ndim - 2))
    require(count <= current.context, "`with_previous` reaches no further back than the context.")
    pages, _, page_size, _ = current.cache.pages.keys.shape
    empty = jnp.zeros((pages, page_size, *x.shape[2:]), x.dtype)
    pool = _next(current.old.previous, current.new.previous, empty)
    # It is written before it is read, since one row may continue another.
    pool = pool.at[current.place_of(current.positions)].set(x.astype(pool.dtype))
    current.new.previous.append(pool)
    earlier = current.positions[:, :1] + jnp.arange(-count, 0)[None]
    past = _where(earlier >= 0, pool[current.place_of(earlier)], jnp.zeros((), x.dtype))
    return jnp.concatenate([past, x], axis=1)


def recurrence(step: Callable[[Any, Any], tuple[Any, Any]], initial: Any, inputs: Any) -> Any:
    """Runs `state, output = step(state, input)` token by token, and returns the outputs.

    `initial` is the state before a sequence's first token, as [batch, ...]. The inputs and the
    outputs are [batch, seq, ...]. Each of the three may be a tuple or a dictionary of arrays.
    """
    by_token = jax.tree.map(lambda x: x.swapaxes(0, 1), inputs)
    current = _current.get()
    if current is None:
        _, outputs = jax.lax.scan(step, initial, by_token)
        return jax.tree.map(lambda y: y.swapaxes(0, 1), outputs)

    pages = len(current.cache.pages.keys)
    empty = jax.tree.map(lambda x: jnp.zeros((pages, *x.shape[1:]), x.dtype), initial)
    pool = _next(current.old.recurrent, current.new.recurrent, empty)
    before = current.positions[:, :1] - 1
    page = current.place_of(before)[0][:, 0]
    state = jax.tree.map(lambda kept, x: _where(before[:, 0] >= 0, kept[page], x), pool, initial)

    def step_and_store(carry: tuple[Any, Any], token: tuple[Any, Int[Array, "batch"]]) -> Any:
        (state, pool), (x, page) = carry, token
        state, y = step(state, x)
        pool = jax.tree.map(
            lambda kept, new: kept.at[page].set(new.astype(kept.dtype)), pool, state
        )
        return (state, pool), y

    tokens = by_token, current.place_of(current.positions)[0].T
    (_, pool), outputs = jax.lax.scan(step_and_store, (state, pool), tokens)
    current.new.recurrent.append(pool)
    return jax.tree.map(lambda y: y.swapaxes(0, 1), outputs)


def decode(
    model: GPT,
    ids: Ids,
    previous_ids: Ids,
    positions: Ids,
    pools: Pools,
    table: Int[Array, "batch pages_per_row"],
    dropped_pages: Int[Array, "batch"],
) -> tuple[Stream, Pools]:
    """Runs the model on tokens that continue those in the pools, and adds them there."""
    cache = [LayerCache(layer, table, dropped_pages) for layer in pools.layers]
    current = _Decoding(model.config.context, cache[0], positions, pools, Pools([], [], []))
    token = _current.set(current)
    try:
        hidden, cache = model(ids, previous_ids, positions, cache)
    finally:
        _current.reset(token)
    return hidden, current.new._replace(layers=[layer.pages for layer in cache])


def pool_shapes(config: ModelConfig, compute: Compute, pages: int, page_size: int) -> Pools:
    """Returns the shapes of the pools. An experiment's are found by tracing a step of decoding.

    Under --debug, a trace would stop at a breakpoint. The first real step then makes those pools.
    """
    return _pool_shapes(
        config, compute, pages, page_size, bool(config.architecture) and not is_eager()
    )


@functools.cache
def _pool_shapes(
    config: ModelConfig, compute: Compute, pages: int, page_size: int, is_traced: bool
) -> Pools:
    def first_step(params: Params) -> Pools:
        pools = Pools(empty_pages(config, pages, page_size, compute.dtype), [], [])
        if not is_traced:
            return pools
        ids = jnp.zeros((1, 1), jnp.int32)
        model = bind(config, params, Compute(compute.dtype))
        return decode(model, ids, ids, ids, pools, ids, ids[0])[1]._replace(layers=pools.layers)

    return jax.eval_shape(first_step, param_shapes(config))


def empty_pools(config: ModelConfig, compute: Compute, pages: int, page_size: int) -> Pools:
    shapes = pool_shapes(config, compute, pages, page_size)
    return jax.tree.map(lambda pool: jnp.zeros(pool.shape, pool.dtype), shapes)


def page_bytes(config: ModelConfig, compute: Compute, page_size: int) -> int:
    """Returns the memory that one page takes, in all the pools."""
    pools = jax.tree.leaves(pool_shapes(config, compute, 1, page_size))
    return sum(pool.size * pool.dtype.itemsize for pool in pools)


def _next(old: list[Any], new: list[Any], empty: Any) -> Any:
    """Calls are told apart by their order. Only the very first step finds no pool."""
    return old[len(new)] if len(new) < len(old) else empty


def _where(condition: Array, x: Array, otherwise: Array) -> Array:
    """`jnp.where`, with a condition for the leading axes."""
    condition = condition.reshape(condition.shape + (1,) * (x.ndim - condition.ndim))
    return jnp.where(condition, x.astype(otherwise.dtype), otherwise)
