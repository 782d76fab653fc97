"""Ways to tell whether a reply gives the answer. Numbers are compared by value."""

import re
from decimal import Decimal

from nanochat_jax.tasks.task import Problem

MARKER = "#### "
# A minus straight after a digit is a subtraction.
_WHOLE = r"(?:[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]+)"
_NUMBER = re.compile(rf"(?:(?<![0-9])[-−])?(?:{_WHOLE}(?:\.[0-9]+)?|\.[0-9]+)")
_MARKED = re.compile(f"{MARKER}({_NUMBER.pattern})")


def marked_number(text: str) -> str | None:
    """The first number that follows `#### `."""
    return found[1] if (found := _MARKED.search(text)) else None


def by_marked_number(reply: str, problem: Problem) -> float:
    return _same_number(marked_number(reply), problem.answer)


def by_last_number(reply: str, problem: Problem) -> float:
    return _same_number(next(reversed(_NUMBER.findall(reply)), None), problem.answer)


def by_text(reply: str, problem: Problem) -> float:
    """Ignores case, the amount of white space and a closing full stop."""
    return float(_plain(reply) == _plain(problem.answer or ""))


def by_answer(reply: str, problem: Problem) -> float:
    """For answers of any kind. What follows `#### ` counts, or else the whole reply."""
    if not _NUMBER.fullmatch(problem.answer or ""):
        return by_text(final_answer(reply), problem)
    if MARKER not in reply:
        return by_last_number(reply, problem)
    return _same_number(next(iter(_NUMBER.findall(final_answer(reply))), None), problem.answer)


def final_answer(text: str) -> str:
    return (text.partition(MARKER)[2].partition("\n")[0] or text).strip()


def _same_number(first: str | None, second: str | None) -> float:
    if first is None or second is None or not _NUMBER.fullmatch(second):
        return 0.0
    return float(len({Decimal(n.replace(",", "").replace("−", "-")) for n in (first, second)}) == 1)


def _plain(text: str) -> list[str]:
    return text.strip().removesuffix(".").casefold().replace(",", " , ").split()
