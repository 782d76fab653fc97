"""Holds out validation text from a stream of documents, in one pass and without chance."""

from collections.abc import Iterable, Iterator

ONE_IN = 50
MOST_CHARACTERS = 10_000_000


def hold_out(texts: Iterable[str]) -> Iterator[tuple[str, str, bool]]:
    """Yields (split, text, starts_a_document). Validation takes every 50th document.

    It goes by count and not by size, which would favour short documents, but passes over one
    that is more than half of the text so far. If that leaves it empty, it takes the last
    document, or the end of it.
    """
    total = held = 0
    last = None
    for number, text in enumerate(texts, 1):
        total += len(text)
        if last is not None:
            yield "train", last, True
            last = None
        if number % ONE_IN == 0 and held < MOST_CHARACTERS and len(text) <= total / 2:
            held += len(text)
            yield "val", text, True
        else:
            last = text
    if last is None:
        return
    if held or total < 2:
        yield "train", last, True
    elif len(last) <= total / 2:
        yield "val", last, True
    else:
        cut = len(last) - min(max(1, total // ONE_IN), MOST_CHARACTERS)
        line_start = last.rfind("\n", max(0, 2 * cut - len(last)), cut) + 1
        yield "train", last[: line_start or cut], True
        yield "val", last[line_start or cut :], False
