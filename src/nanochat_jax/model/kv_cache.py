"""Keys and values in pages, which any row of a batch can hold, and a walk over those in use."""

from typing import NamedTuple

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from nanochat_jax.config import SCRATCH, ModelConfig

PADDING = -1  # the position of a token that only fills a compiled shape
HIDDEN = -1e30  # a masked score. Finite, so that padding, which sees no key, doesn't turn into NaN


class Pages(NamedTuple):
    keys: Float[Array, "pages kv_heads page_size head_dim"]
    values: Float[Array, "pages kv_heads page_size head_dim"]


class LayerCache(NamedTuple):
    """Position p of a row lives in the page `table[row, p // page_size - dropped_pages[row]]`."""

    pages: Pages
    table: Int[Array, "batch pages_per_row"]
    dropped_pages: Int[Array, "batch"]


class Blocks(NamedTuple):
    """Runs of pages, each from one row's window."""

    rows: Int[Array, "blocks"]
    positions: Int[Array, "blocks keys"]
    keys: Float[Array, "blocks kv_heads keys head_dim"]
    values: Float[Array, "blocks kv_heads keys head_dim"]


def empty_pages(config: ModelConfig, pages: int, page_size: int, dtype: DTypeLike) -> list[Pages]:
    shape = (pages, config.kv_heads, page_size, config.head_dim)
    return [Pages(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype)) for _ in range(config.depth)]


def page_bytes(config: ModelConfig, page_size: int, dtype: DTypeLike) -> int:
    """In all the layers."""
    numbers = 2 * config.depth * config.kv_heads * page_size * config.head_dim
    return numbers * jnp.dtype(dtype).itemsize


def private_cache(config: ModelConfig, rows: int, tokens: int, page_size: int) -> list[LayerCache]:
    """Pages of its own for each row, for checks that need no scheduler."""
    each = -(-tokens // page_size)
    table = jnp.arange(1, rows * each + 1).reshape(rows, each)
    layers = empty_pages(config, rows * each + 1, page_size, jnp.float32)
    return [LayerCache(pages, table, jnp.zeros(rows, jnp.int32)) for pages in layers]


def store(
    cache: LayerCache,
    k: Float[Array, "batch kv_heads seq head_dim"],
    v: Float[Array, "batch kv_heads seq head_dim"],
    positions: Int[Array, "batch seq"],
) -> LayerCache:
    keys, values = cache.pages
    number, slot = jnp.divmod(positions, keys.shape[2])
    page = _look_up(cache, jnp.arange(len(k)), number)
    where = *_by_head(jnp.where(positions == PADDING, SCRATCH, page), keys), slot[:, None]
    return cache._replace(pages=Pages(keys.at[where].set(k), values.at[where].set(v)))


class Walk:
    """Lists the blocks of all the rows end to end, so a long row costs the short ones nothing."""

    def __init__(
        self, cache: LayerCache, positions: Int[Array, "batch seq"], window: int, block_keys: int
    ) -> None:
        self._cache, self._page_size = cache, cache.pages.keys.shape[2]
        self._block_pages = max(1, block_keys // self._page_size)
        self._first = jnp.maximum(positions[:, 0] - window, 0) // self._page_size
        self._last = positions.max(axis=1) // self._page_size  # -1 for a row of padding
        self._counts = (self._last - self._first) // self._block_pages + 1
        self._ends = (jnp.tri(len(positions), dtype=jnp.int32) * self._counts[None]).sum(axis=1)

    @property
    def length(self) -> Int[Array, ""]:
        return self._ends[-1]

    def read(self, indices: Int[Array, "blocks"]) -> Blocks:
        """What lies past a row's last page, or past the walk's end, has later positions."""
        rows = (indices[:, None] >= self._ends[None, :-1]).sum(axis=1)
        place_in_row = indices - (self._ends - self._counts)[rows]
        start = place_in_row * self._block_pages + self._first[rows]
        numbers = start[:, None] + jnp.arange(self._block_pages)[None]
        is_used = numbers <= self._last[rows, None]
        pages = jnp.where(is_used, _look_up(self._cache, rows, numbers), SCRATCH)
        keys, values = (
            pool[_by_head(pages, pool)].reshape(len(rows), pool.shape[1], -1, pool.shape[3])
            for pool in self._cache.pages
        )
        positions = start[:, None] * self._page_size + jnp.arange(keys.shape[2])[None]
        return Blocks(rows, positions, keys, values)


def window_pages(
    cache: LayerCache, positions: Int[Array, "batch"], window: int, count: int
) -> tuple[Int[Array, "batch count"], Int[Array, "batch"]]:
    """The pages that each row's token sees, then the scratch page; and where the first starts."""
    page_size = cache.pages.keys.shape[2]
    first = jnp.maximum(positions - window, 0) // page_size
    numbers = first[:, None] + jnp.arange(count)[None]
    pages = _look_up(cache, jnp.arange(len(positions)), numbers)
    return jnp.where(numbers <= positions[:, None] // page_size, pages, SCRATCH), first * page_size


def _look_up(
    cache: LayerCache, rows: Int[Array, "n"], numbers: Int[Array, "n pages"]
) -> Int[Array, "n pages"]:
    return cache.table[rows[:, None], numbers - cache.dropped_pages[rows, None]]


def _by_head(
    pages: Int[Array, "n pages"], pool: Float[Array, "all kv_heads page_size head_dim"]
) -> tuple[Int[Array, "n 1 pages"], Int[Array, "1 kv_heads 1"]]:
    """An index that puts heads before tokens, which spares attention a transpose."""
    return pages[:, None], jnp.arange(pool.shape[1])[None, :, None]
