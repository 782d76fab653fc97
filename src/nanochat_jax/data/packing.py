"""Documents into rows of the context's length. A batch is a function of (seed, step).

A document of n tokens after its bos gives n + 1 positions: the inputs are bos and the text, and
the targets are the text and the next bos, which is how a model learns to stop.
"""

import bisect
import functools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int, Integer

NO_TARGET = -1

# Documents are packed a block at a time, so memory doesn't grow with the data set.
BLOCK_DOCUMENTS = 2**14
BLOCK_TOKENS = 2**24


@dataclass(frozen=True)
class Documents:
    """Documents end to end, each after a bos, with one more bos to close the last."""

    tokens: Integer[np.ndarray, "tokens+1"]
    offsets: Integer[np.ndarray, "documents+1"]  # where each bos is
    supervised: Bool[np.ndarray, "tokens+1"] | None = None  # None: every token is a target

    def __len__(self) -> int:
        return len(self.offsets) - 1


class Batch(NamedTuple):
    inputs: Int[np.ndarray, "rows context"]
    targets: Int[np.ndarray, "rows context"]


class Piece(NamedTuple):
    start: int
    length: int


class Tape:
    """Documents laid end to end, with some gaps, and cut into rows every `context` positions."""

    def __init__(self, context: int) -> None:
        self.context, self.end = context, 0
        self._places: list[int] = []
        self._documents: list[Piece] = []

    def add(self, document: Piece) -> None:
        self._places.append(self.end)
        self._documents.append(document)
        self.end += document.length

    def __len__(self) -> int:
        return -(-self.end // self.context)

    def row(self, index: int) -> Iterator[Piece]:
        first, end = index * self.context, (index + 1) * self.context
        places = self._places
        for i in range(bisect.bisect_right(places, first) - 1, bisect.bisect_left(places, end)):
            (start, length), before = self._documents[i], max(0, first - places[i])
            yield Piece(start + before, min(length, end - places[i]) - before)


def pack(documents: Iterable[Piece], context: int) -> Tape:
    """Rows that hold every position once. Only a document longer than a row is ever cut.

    Each row takes the longest waiting document that fits, until none does. A sizeable gap is
    then filled with the start of a long document, whose rest opens the following rows.
    """
    long: list[Piece] = []
    short: list[Piece] = []
    for piece in documents:
        (long if piece.length > context else short).append(piece)
    short.sort(key=lambda piece: piece.length)
    lengths = [piece.length for piece in short]

    tape = Tape(context)
    while long or short:
        gap = context - tape.end % context
        fitting = bisect.bisect_right(lengths, gap)
        # Long documents go first: their last rows leave gaps for the short ones.
        if long and (gap == context or (not fitting and gap > context // 8)):
            tape.add(long.pop())
        elif fitting:
            tape.add(short.pop(fitting - 1))
            del lengths[fitting - 1]
        else:
            tape.end += gap
    return tape


class Rows:
    """The endless sequence of training rows: epoch after epoch, each in its own order."""

    def __init__(self, documents: Documents, context: int, seed: int) -> None:
        self.documents, self.context, self.seed = documents, context, seed
        self._blocks_per_epoch = min(
            len(documents),
            max(-(-len(documents) // BLOCK_DOCUMENTS), -(-len(documents.tokens) // BLOCK_TOKENS)),
        )
        self._first_rows = [0]  # of each block packed so far, and of the next one
        self._block = functools.lru_cache(maxsize=2)(self._pack_block)

    def between(self, first: int, end: int) -> Batch:
        inputs = np.zeros((end - first, self.context), np.int32)
        targets = np.full_like(inputs, NO_TARGET)
        tokens, supervised = self.documents.tokens, self.documents.supervised
        for row in range(end - first):
            block, index = self._locate(first + row)
            (tape, order), column = self._block(block), 0
            for start, length in tape.row(int(order[index])):
                place, following = (
                    slice(column, column + length),
                    slice(start + 1, start + length + 1),
                )
                inputs[row, place] = tokens[start : start + length]
                targets[row, place] = tokens[following]
                if supervised is not None:
                    targets[row, place][~supervised[following]] = NO_TARGET
                column += length
        return Batch(inputs, targets)

    def epochs(self, rows: int) -> float:
        """How many passes over the data the first `rows` rows make."""
        block, index = self._locate(rows - 1)
        size = self._first_rows[block + 1] - self._first_rows[block]
        return (block + (index + 1) / size) / self._blocks_per_epoch

    def rows_in_first_epoch(self) -> int:
        while len(self._first_rows) <= self._blocks_per_epoch:
            self._locate(self._first_rows[-1])
        return self._first_rows[self._blocks_per_epoch]

    def _locate(self, row: int) -> tuple[int, int]:
        while row >= self._first_rows[-1]:
            size = len(self._block(len(self._first_rows) - 1)[0])
            self._first_rows.append(self._first_rows[-1] + size)
        block = bisect.bisect_right(self._first_rows, row) - 1
        return block, row - self._first_rows[block]

    def _pack_block(self, block: int) -> tuple[Tape, Int[np.ndarray, "rows"]]:
        """With the order of its rows."""
        epoch, part = divmod(block, self._blocks_per_epoch)
        count, parts = len(self.documents), self._blocks_per_epoch
        # i -> (stride · i + shift) mod count visits every document once and stores no order,
        # so each block is a sample from the whole data set.
        stride, shift = map(int, _generator(self.seed, epoch, 0).randint(count, size=2, dtype="i8"))
        while math.gcd(stride, count) != 1:
            stride += 1
        chosen = (stride * np.arange(part, count, parts, dtype=np.int64) + shift) % count
        shuffler = _generator(self.seed, epoch, 1 + part)
        shuffler.shuffle(chosen)
        starts, ends = self.documents.offsets[chosen], self.documents.offsets[chosen + 1]
        tape = pack(map(Piece, starts.tolist(), (ends - starts).tolist()), self.context)
        return tape, shuffler.permutation(len(tape))


def _generator(*keys: int) -> np.random.RandomState:
    # NumPy freezes RandomState's streams, but not Generator's, and a resumed run needs the same.
    return np.random.RandomState(list(keys))
