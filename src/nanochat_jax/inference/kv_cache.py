"""The allocator of the paged KV cache, with prefix caching. vLLM calls this the block manager.

It knows which pages are held, and which tokens' keys and values each page has in it, so that a
request can start from the pages of an earlier one that began with the same tokens.

This file runs on the host, and deals in page numbers alone. The arrays of keys and values, and how
attention reads them through a page table, are in `model/kv_cache.py`.
"""

import array
import hashlib
from collections import OrderedDict
from dataclasses import dataclass

from nanochat_jax.config import SCRATCH_PAGE


@dataclass(frozen=True)
class Layout:
    """An engine's sizes: those of its KV cache, and those of its compiled steps."""

    context: int
    rows: int  # requests decoded together
    pages: int  # in the KV cache, without the scratch page
    page_size: int  # tokens
    chunk: int  # tokens in a row of a prefill
    chunks: int  # such rows in a step, of one prompt or of several
    # Whether prefill leaves a prompt's last token to decoding. After a hit in the prefix cache that
    # token is decoded anyway, so a prompt then rounds in the same way with a hit and without.
    decodes_last: bool = False
    # Whether a layer carries a recurrence's state, of which a page holds only the latest. A request
    # then takes one row of a prefill, and prefix caching only full pages.
    is_recurrent: bool = False

    @property
    def pages_per_request(self) -> int:
        """The most pages that a token and its window can touch."""
        return -(-self.context // self.page_size) + 1

    def first_page_seen(self, position: int) -> int:
        """Returns the number of the earliest page that a token at this position attends to."""
        return max(0, position - self.context) // self.page_size

    @property
    def decode_rows(self) -> list[int]:
        """The sizes that a decoding batch is padded to: 1, 4, 16, 32, 64 and so on, and `rows`.

        The small ones are far apart, since a few rows cost about as much as reading the weights.
        """
        sizes = [1, 4] + [2**power for power in range(4, self.rows.bit_length())]
        return [size for size in sizes if size < self.rows] + [self.rows]

    @property
    def prefill_rows(self) -> list[int]:
        """The sizes that a prefill batch is padded to."""
        return sorted({1, self.chunks})

    @property
    def table_widths(self) -> list[int]:
        """The widths that a page table is padded to, where attention reads every page in it.

        The narrow one is a power of two, and at most a quarter of the whole.
        """
        narrow = 2 ** self.pages_per_request.bit_length() // 8
        return [narrow, self.pages_per_request] if narrow > 1 else [self.pages_per_request]


class PagePool:
    """Hands out pages, and counts how many requests hold each.

    A page that nobody holds keeps its tokens, for prefix caching, until it is taken anew. Pages are
    evicted in the order of least recently used (LRU).
    """

    def __init__(self, pages: int) -> None:
        self.size = pages
        self._holders: dict[int, int] = {}  # the reference count of each page that is held
        self._free = OrderedDict.fromkeys(range(SCRATCH_PAGE + 1, pages + 1))  # next to go first
        # The prefix cache. A prefix is the hash of all the tokens before a page.
        self._prefix_of: dict[int, bytes] = {}
        self._pages_after: dict[bytes, dict[int, list[int]]] = {}  # each with its tokens

    @property
    def free(self) -> int:
        """The number of pages that nobody holds."""
        return len(self._free)

    def is_held(self, page: int) -> bool:
        return page in self._holders

    def take(self) -> int:
        """Returns a page to write to: a blank one, or else the one released the longest ago."""
        page = next(iter(self._free))
        self.hold(page)
        prefix = self._prefix_of.pop(page, None)
        if prefix is not None:  # evict it from the prefix cache
            del self._pages_after[prefix][page]
            if not self._pages_after[prefix]:
                del self._pages_after[prefix]
        return page

    def hold(self, page: int) -> None:
        """Adds a holder to a page, whose contents stay."""
        self._free.pop(page, None)
        self._holders[page] = self._holders.get(page, 0) + 1

    def release(self, page: int) -> None:
        """Takes a holder from a page. It is free once it has none."""
        self._holders[page] -= 1
        if not self._holders[page]:
            del self._holders[page]
            self._free[page] = None
            # A blank page goes to the front of the queue, and a cached one to the back.
            self._free.move_to_end(page, last=page in self._prefix_of)

    def remember(self, page: int, prefix: bytes, tokens: list[int]) -> None:
        """Notes that the page holds these tokens, which came after that prefix."""
        self._prefix_of[page] = prefix
        self._pages_after.setdefault(prefix, {})[page] = tokens

    def find(self, prefix: bytes, tokens: list[int]) -> tuple[int, int]:
        """Returns the page after `prefix` that starts with the most of `tokens`, and how many."""
        best, length = SCRATCH_PAGE, 0
        for page, cached in self._pages_after.get(prefix, {}).items():
            if length == len(tokens):
                break
            if cached[: length + 1] == tokens[: length + 1]:  # it beats the best so far
                best, length = page, _matching_length(cached, tokens)
        return best, length


def extend_prefix(prefix: bytes, tokens: list[int]) -> bytes:
    """Returns a hash of all the tokens so far, since a key or a value depends on every one."""
    return hashlib.sha256(prefix + array.array("i", tokens).tobytes()).digest()


def _matching_length(first: list[int], second: list[int]) -> int:
    for index, (a, b) in enumerate(zip(first, second, strict=False)):
        if a != b:
            return index
    return min(len(first), len(second))
