"""The sizes of an engine, which fix its memory and every shape that it compiles."""

from dataclasses import dataclass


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
