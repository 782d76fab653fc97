"""Sequence packing: turns documents into the rows of a batch, each of the context's length.

The method is BOS-aligned best-fit packing, as in nanochat: a row starts with a document's BOS
(beginning of sequence) token, and takes the longest document that still fits, again and again.
As bin packing that is best-fit decreasing. nanochat crops a document to fill what is left of a
row. Here no token is lost: a small gap is padded, and a long document goes on in the next rows.

A document of n tokens after its BOS gives n + 1 positions. The inputs are the BOS and the text,
and the targets are the text and the next BOS, which is how a model learns to stop:

    inputs   BOS  The  cat  sat  BOS  Hi   0
    targets  The  cat  sat  BOS  Hi   BOS  NO_TARGET

As in nanochat, no mask parts the documents of a row, so a token can attend to earlier ones.

`Rows` is the data loader. Row number i depends only on the seed, so a batch is a function of
(seed, step), and a resumed run needs no saved state from it.
"""

import bisect
import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int, Integer

NO_TARGET = -1  # a position that the loss ignores

# Documents are packed a block at a time, so memory doesn't grow with the data set.
BLOCK_DOCUMENTS = 2**14
BLOCK_TOKENS = 2**24


@dataclass(frozen=True)
class Documents:
    """Documents end to end, each after a BOS token, with one more BOS to close the last.

    The arrays may be on disk: mapped, for pretraining, or read when they are indexed, for SFT.
    """

    tokens: Integer[np.ndarray, "tokens+1"]
    offsets: Integer[np.ndarray, "documents+1"]  # where each BOS is
    supervised: Bool[np.ndarray, "tokens+1"] | None = None  # SFT's loss mask. None: every token

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def half(self, which: int) -> "Documents":
        """Returns every second document from the first (0) or the second (1) on, in memory.

        A single document is cut in two.
        """
        bos = self.tokens[-1:]
        texts = [self.tokens[start + 1 : end] for start, end in itertools.pairwise(self.offsets)]
        if len(texts) == 1:
            texts = np.array_split(texts[0], 2)
        parts = [np.concatenate([bos, text]) for text in texts[which::2]]
        return Documents(np.concatenate([*parts, bos]), np.cumsum([0, *map(len, parts)]))


class Batch(NamedTuple):
    inputs: Int[np.ndarray, "rows context"]
    targets: Int[np.ndarray, "rows context"]


class Span(NamedTuple):
    """A stretch of `Documents.tokens`: a document with its BOS, or a part of one."""

    start: int
    length: int


class Rows:
    """The endless sequence of training rows: epoch after epoch, each in its own order.

    An epoch is dealt into blocks of documents. A block is packed when a row of it is first
    needed, and its rows are shuffled. Blocks are numbered on from one epoch to the next.
    """

    def __init__(self, documents: Documents, context: int, seed: int) -> None:
        self.documents = documents
        self.context = context
        self.seed = seed
        blocks_for_documents = math.ceil(len(documents) / BLOCK_DOCUMENTS)
        blocks_for_tokens = math.ceil(len(documents.tokens) / BLOCK_TOKENS)
        self._blocks_per_epoch = min(len(documents), max(blocks_for_documents, blocks_for_tokens))
        self._first_rows = [0]  # of each block packed so far, and of the next one
        self._packed_block = functools.lru_cache(maxsize=2)(self._pack_block)

    def between(self, first: int, end: int) -> Batch:
        """Returns the rows from number `first` up to `end`, which is left out."""
        inputs = np.zeros((end - first, self.context), np.int32)
        targets = np.full_like(inputs, NO_TARGET)
        tokens, supervised = self.documents.tokens, self.documents.supervised
        for row in range(end - first):
            block, index = self._locate(first + row)
            packed, row_order = self._packed_block(block)
            column = 0
            for start, length in packed.row(int(row_order[index])):
                columns = slice(column, column + length)
                ids = tokens[start : start + length + 1]
                inputs[row, columns] = ids[:-1]
                targets[row, columns] = ids[1:]
                if supervised is not None:
                    is_target = supervised[start + 1 : start + length + 1]
                    targets[row, columns][~is_target] = NO_TARGET
                column += length
        return Batch(inputs, targets)

    def epochs(self, rows: int) -> float:
        """Returns how many passes over the data the first `rows` rows make."""
        block, index = self._locate(rows - 1)
        rows_in_block = self._first_rows[block + 1] - self._first_rows[block]
        return (block + (index + 1) / rows_in_block) / self._blocks_per_epoch

    def rows_in_first_epoch(self) -> int:
        """Counts the rows of the first epoch, which takes packing all of it."""
        while len(self._first_rows) <= self._blocks_per_epoch:
            self._count_next_block()
        return self._first_rows[self._blocks_per_epoch]

    def _locate(self, row: int) -> tuple[int, int]:
        """Returns the block that holds a row, and the row's index in that block."""
        while row >= self._first_rows[-1]:
            self._count_next_block()
        block = bisect.bisect_right(self._first_rows, row) - 1
        return block, row - self._first_rows[block]

    def _count_next_block(self) -> None:
        packed, _ = self._packed_block(len(self._first_rows) - 1)
        self._first_rows.append(self._first_rows[-1] + len(packed))

    def _pack_block(self, block: int) -> tuple["PackedRows", Int[np.ndarray, "rows"]]:
        """Packs the documents of a block, and returns its rows and the order to take them in."""
        epoch, block_in_epoch = divmod(block, self._blocks_per_epoch)
        count = len(self.documents)
        # The epoch's shuffle is i -> (stride · i + shift) mod count. It visits every document
        # once and stores no order, and it makes each block a sample from the whole data set.
        stride, shift = _rng(self.seed, epoch, 0).randint(count, size=2, dtype="i8").tolist()
        while math.gcd(stride, count) != 1:
            stride += 1
        places = np.arange(block_in_epoch, count, self._blocks_per_epoch, dtype=np.int64)
        chosen = (stride * places + shift) % count

        rng = _rng(self.seed, epoch, 1 + block_in_epoch)
        rng.shuffle(chosen)
        starts = self.documents.offsets[chosen]
        lengths = self.documents.offsets[chosen + 1] - starts
        packed = pack(map(Span, starts.tolist(), lengths.tolist()), self.context)
        return packed, rng.permutation(len(packed))


def pack(documents: Iterable[Span], context: int) -> "PackedRows":
    """Packs documents, best fit first, into rows that hold every position once.

    Each row takes the longest waiting document that fits, until none does. A gap of more than an
    eighth of the row is then filled with the start of a long document, whose rest opens the
    following rows. Only a document that is longer than a row is ever cut.
    """
    long: list[Span] = []
    short: list[Span] = []
    for document in documents:
        if document.length > context:
            long.append(document)
        else:
            short.append(document)
    short.sort(key=lambda document: document.length)
    short_lengths = [document.length for document in short]

    packed = PackedRows(context)
    while long or short:
        gap = context - packed.end % context  # what is left of the current row
        fitting = bisect.bisect_right(short_lengths, gap)  # how many short documents fit in it
        # Long documents go first: their last rows leave gaps for the short ones.
        is_new_row = gap == context
        would_waste_much = not fitting and gap > context // 8
        if long and (is_new_row or would_waste_much):
            packed.add(long.pop())
        elif fitting:
            packed.add(short.pop(fitting - 1))
            del short_lengths[fitting - 1]
        else:
            packed.pad(gap)
    return packed


class PackedRows:
    """Documents laid along one line, with some padding, which is cut into rows of `context`."""

    def __init__(self, context: int) -> None:
        self.context = context
        self.end = 0  # the length of the line so far
        self._documents: list[Span] = []
        self._positions: list[int] = []  # where on the line each document begins

    def add(self, document: Span) -> None:
        self._documents.append(document)
        self._positions.append(self.end)
        self.end += document.length

    def pad(self, length: int) -> None:
        self.end += length

    def __len__(self) -> int:
        return math.ceil(self.end / self.context)

    def row(self, index: int) -> Iterator[Span]:
        """Yields the documents, or parts of documents, that make up a row, from left to right."""
        row_start, row_end = index * self.context, (index + 1) * self.context
        first = bisect.bisect_right(self._positions, row_start) - 1
        end = bisect.bisect_left(self._positions, row_end)
        for number in range(first, end):
            start, length = self._documents[number]
            position = self._positions[number]
            in_earlier_rows = max(0, row_start - position)
            up_to_row_end = min(length, row_end - position)
            yield Span(start + in_earlier_rows, up_to_row_end - in_earlier_rows)


def _rng(*keys: int) -> np.random.RandomState:
    # NumPy freezes RandomState's streams, but not Generator's, and a resumed run needs the same.
    return np.random.RandomState(list(keys))
