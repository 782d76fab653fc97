"""Which prompts of a file are held out. SFT and RL agree, so neither trains on the other's."""

import zlib
from array import array
from collections.abc import Iterable, Sequence

ONE_IN = 20
MOST_HELD_OUT = 500


def key(ids: Sequence[int]) -> int:
    """A hash, so that copies land on the same side."""
    return zlib.crc32(array("i", ids))


def held_out(keys: Iterable[int]) -> set[int]:
    """Never all of them."""
    distinct = sorted(set(keys))
    return set(distinct[: min(max(1, len(distinct) // ONE_IN), MOST_HELD_OUT, len(distinct) - 1)])


def overlap_notes(train: Iterable[int], val: Iterable[int]) -> list[str]:
    shared = len(set(train) & set(val))
    return [f"{shared:,} of the examples in --val are trained on too."] * bool(shared)
