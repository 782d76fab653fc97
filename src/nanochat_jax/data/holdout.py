"""Holds out validation text from a stream of documents, in one pass and without chance."""

from collections.abc import Iterable, Iterator

FRACTION = 0.02
MOST_CHARACTERS = 10_000_000


def hold_out(texts: Iterable[str]) -> Iterator[tuple[str, str, bool]]:
    """Yields (split, text, starts_a_document). Validation takes what keeps it within its share.

    If no document was small enough for that, it takes the last one, or else its end.
    """
    total = held = 0
    last = None
    for text in texts:
        total += len(text)
        if last is not None:
            yield "train", last, True
            last = None
        if held + len(text) <= min(FRACTION * total, MOST_CHARACTERS):
            held += len(text)
            yield "val", text, True
        else:
            last = text
    if last is None:
        return
    if held or len(last) < 2:
        yield "train" if held or total == len(last) else "val", last, True
    elif len(last) <= total / 2:
        yield "val", last, True
    else:
        cut = len(last) - min(max(1, int(FRACTION * total)), MOST_CHARACTERS)
        line_start = last.rfind("\n", max(0, 2 * cut - len(last)), cut) + 1
        yield "train", last[: line_start or cut], True
        yield "val", last[line_start or cut :], False
