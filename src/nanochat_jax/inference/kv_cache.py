"""Who holds which page of the cache, and which tokens each page still remembers."""

import array
import hashlib
from collections import OrderedDict
from dataclasses import dataclass

from nanochat_jax.config import SCRATCH


@dataclass(frozen=True)
class Layout:
    context: int
    rows: int  # requests decoded together
    pages: int
    page_size: int
    chunk: int  # tokens in a row of a prefill
    chunks: int  # such rows in a step, of one prompt or of several

    @property
    def pages_per_request(self) -> int:
        """The most that a token and its window can touch."""
        return -(-self.context // self.page_size) + 1

    def first_page_seen(self, position: int) -> int:
        return max(0, position - self.context) // self.page_size

    @property
    def decode_rows(self) -> list[int]:
        """A batch is padded to one of these. Few rows cost about as much as reading the weights."""
        sizes = (1, 4, *(2**power for power in range(4, self.rows.bit_length())))
        return [*(size for size in sizes if size < self.rows), self.rows]

    @property
    def prefill_rows(self) -> list[int]:
        return sorted({1, self.chunks})


# Who holds which page of the cache, and which tokens each page still remembers.


def extend_prefix(prefix: bytes, tokens: list[int]) -> bytes:
    """A digest of all the tokens so far, since a key or a value depends on every one of them."""
    return hashlib.sha256(prefix + array.array("i", tokens).tobytes()).digest()


def shared_length(first: list[int], second: list[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((place for place, (a, b) in pairs if a != b), min(len(first), len(second)))


class PagePool:
    """A page that nobody holds keeps its tokens, for a later request, until it is taken anew."""

    def __init__(self, pages: int) -> None:
        self.size = pages
        self._holders: dict[int, int] = {}
        self._free = OrderedDict.fromkeys(range(SCRATCH + 1, pages + 1))  # next to go first
        self._prefix_of: dict[int, bytes] = {}
        self._pages_after: dict[bytes, dict[int, list[int]]] = {}

    @property
    def free(self) -> int:
        return len(self._free)

    def is_held(self, page: int) -> bool:
        return page in self._holders

    def take(self) -> int:
        """A page to write to: a blank one, or else the one that was let go the longest ago."""
        page = next(iter(self._free))
        self.hold(page)
        if (prefix := self._prefix_of.pop(page, None)) is not None:
            del self._pages_after[prefix][page]
            if not self._pages_after[prefix]:
                del self._pages_after[prefix]
        return page

    def hold(self, page: int) -> None:
        self._free.pop(page, None)
        self._holders[page] = self._holders.get(page, 0) + 1

    def release(self, page: int) -> None:
        self._holders[page] -= 1
        if not self._holders[page]:
            del self._holders[page]
            self._free[page] = None
            self._free.move_to_end(page, last=page in self._prefix_of)

    def remember(self, page: int, prefix: bytes, tokens: list[int]) -> None:
        """Notes that the page now has these tokens, which came after that prefix."""
        self._prefix_of[page] = prefix
        self._pages_after.setdefault(prefix, {})[page] = tokens

    def find(self, prefix: bytes, tokens: list[int]) -> tuple[int, int]:
        """The page after the prefix that starts with the most of these tokens, and how many."""
        best, length = SCRATCH, 0
        for page, known in self._pages_after.get(prefix, {}).items():
            if length == len(tokens):
                break
            if known[: length + 1] == tokens[: length + 1]:
                best, length = page, shared_length(known, tokens)
        return best, length
