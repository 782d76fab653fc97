"""The arrays of the paged KV cache, and the writes and reads that `attention.py` makes on them.

Each layer keeps its keys and values in one pool of fixed-size pages. A row of a batch finds its own
through a page table (vLLM's block table), so a request holds only the memory that it fills, and
requests that begin alike can share pages.

This file runs on the device, and is told the tables. `inference/kv_cache.py` runs on the host, and
decides which request holds which page.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from nanochat_jax.config import SCRATCH_PAGE, ModelConfig

PADDING = -1  # the position of a token that only fills a compiled shape
MASKED = -1e30  # a masked score. Finite, so that padding, which sees no key, doesn't turn into NaN

Pool = Float[Array, "pages kv_heads page_size head_dim"]
Gathered = Float[Array, "rows kv_heads keys head_dim"]


class Pages(NamedTuple):
    """One layer's pool of pages. The page SCRATCH_PAGE takes the writes of padding."""

    keys: Pool
    values: Pool


class LayerCache(NamedTuple):
    """One layer's KV cache, as a batch sees it.

    Position p of a row lives in the page `table[row, p // page_size - dropped_pages[row]]`.
    """

    pages: Pages
    table: Int[Array, "batch pages_per_row"]  # the page table
    dropped_pages: Int[Array, "batch"]  # that the window has slid past, and the table leaves out


class Blocks(NamedTuple):
    """Keys and values that were read from the cache. A block is a few pages of one row's window."""

    rows: Int[Array, "blocks"]
    positions: Int[Array, "blocks keys"]
    keys: Float[Array, "blocks kv_heads keys head_dim"]
    values: Float[Array, "blocks kv_heads keys head_dim"]


def empty_pages(config: ModelConfig, pages: int, page_size: int, dtype: DTypeLike) -> list[Pages]:
    """Returns a pool of zeroed pages for each layer."""
    shape = (pages, config.kv_heads, page_size, config.head_dim)
    return [Pages(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype)) for _ in range(config.depth)]


def store(
    cache: LayerCache,
    k: Float[Array, "batch kv_heads seq head_dim"],
    v: Float[Array, "batch kv_heads seq head_dim"],
    positions: Int[Array, "batch seq"],
) -> LayerCache:
    """Returns the cache with these keys and values written at their positions."""
    keys, values = cache.pages
    page_size = keys.shape[2]
    numbers, slots = jnp.divmod(positions, page_size)
    pages = look_up(cache, jnp.arange(len(k)), numbers)
    pages = jnp.where(positions == PADDING, SCRATCH_PAGE, pages)
    index = (*_by_head(pages, keys), slots[:, None])
    # Only padding shares a place, and any of its values will do. A GPU then needs no atomics.
    keys = keys.at[index].set(k, unique_indices=True)
    values = values.at[index].set(v, unique_indices=True)
    return cache._replace(pages=Pages(keys, values))


class BlockList:
    """The blocks of pages that a batch attends to, listed row after row.

    No row is padded to the longest, so a long row costs the short ones nothing.
    """

    def __init__(
        self, cache: LayerCache, positions: Int[Array, "batch seq"], window: int, block_keys: int
    ) -> None:
        self._cache = cache
        self._page_size = cache.pages.keys.shape[2]
        self._block_pages = max(1, block_keys // self._page_size)
        self._first_page = jnp.maximum(positions[:, 0] - window, 0) // self._page_size
        self._last_page = positions.max(axis=1) // self._page_size  # -1 for a row of padding
        # How many blocks each row has, and by their cumulative sum where it ends in the list.
        self._counts = (self._last_page - self._first_page) // self._block_pages + 1
        self._ends = (jnp.tri(len(positions), dtype=jnp.int32) * self._counts[None]).sum(axis=1)

    @property
    def length(self) -> Int[Array, ""]:
        return self._ends[-1]

    def read(self, indices: Int[Array, "blocks"]) -> Blocks:
        """Gathers the blocks at these indices of the list.

        What lies past a row's last page, or past the list's end, gets later positions than any
        query has, so the causal mask hides it.
        """
        rows = (indices[:, None] >= self._ends[None, :-1]).sum(axis=1)
        index_in_row = indices - (self._ends - self._counts)[rows]
        first_page = index_in_row * self._block_pages + self._first_page[rows]
        numbers = first_page[:, None] + jnp.arange(self._block_pages)[None]
        is_used = numbers <= self._last_page[rows, None]
        pages = jnp.where(is_used, look_up(self._cache, rows, numbers), SCRATCH_PAGE)
        keys, values = (_gather_flat(pool, pages) for pool in self._cache.pages)
        positions = first_page[:, None] * self._page_size + jnp.arange(keys.shape[2])[None]
        return Blocks(rows, positions, keys, values)


def read_window(
    cache: LayerCache, positions: Int[Array, "batch seq"], window: int
) -> tuple[Int[Array, "batch keys"], Gathered, Gathered]:
    """Gathers all that each row's tokens can see. Returns the positions, keys and values."""
    page_size = cache.pages.keys.shape[2]
    spanned = -(-(window + positions.shape[1] - 1) // page_size) + 1
    pages, starts = window_pages(cache, positions, window, min(spanned, cache.table.shape[1]))
    keys, values = (_gather(pool, pages) for pool in cache.pages)
    return starts[:, None] + jnp.arange(keys.shape[2])[None], keys, values


def window_pages(
    cache: LayerCache, positions: Int[Array, "batch seq"], window: int, count: int
) -> tuple[Int[Array, "batch count"], Int[Array, "batch"]]:
    """Returns the pages that each row's tokens see, and the position at which they start.

    Each row is filled up to `count` with the scratch page.
    """
    page_size = cache.pages.keys.shape[2]
    first_page = jnp.maximum(positions[:, 0] - window, 0) // page_size
    numbers = first_page[:, None] + jnp.arange(count)[None]
    pages = look_up(cache, jnp.arange(len(positions)), numbers)
    is_used = numbers <= positions.max(axis=1, keepdims=True) // page_size
    return jnp.where(is_used, pages, SCRATCH_PAGE), first_page * page_size


def look_up(
    cache: LayerCache, rows: Int[Array, "n"], numbers: Int[Array, "n pages"]
) -> Int[Array, "n pages"]:
    """Translates page numbers, which count from a sequence's start, into pages of the pool."""
    return cache.table[rows[:, None], numbers - cache.dropped_pages[rows, None]]


def _gather(pool: Pool, pages: Int[Array, "n pages"]) -> Gathered:
    return pool[_by_head(pages, pool)].reshape(len(pages), pool.shape[1], -1, pool.shape[3])


def _gather_flat(pool: Pool, pages: Int[Array, "n pages"]) -> Gathered:
    """The same by one index, which a CPU is faster at."""
    count, kv_heads, _, head_dim = pool.shape
    page, head = _by_head(pages, pool)
    index = jax.lax.optimization_barrier((page * kv_heads + head).ravel())
    by_head = pool.reshape(count * kv_heads, -1).at[index]
    gathered = by_head.get(mode="clip", wrap_negative_indices=False)
    return jax.lax.optimization_barrier(gathered).reshape(len(pages), kv_heads, -1, head_dim)


def _by_head(
    pages: Int[Array, "n pages"], pool: Pool
) -> tuple[Int[Array, "n 1 pages"], Int[Array, "1 kv_heads 1"]]:
    """Returns an index that puts heads before tokens, which spares attention a transpose."""
    return pages[:, None], jnp.arange(pool.shape[1])[None, :, None]
