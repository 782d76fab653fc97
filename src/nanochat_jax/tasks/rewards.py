"""Reward functions: each gives 1.0 if a reply has the problem's answer, and 0.0 if not.

Numbers are compared by value, so 1,000 equals 1000.0.
"""

import re
from decimal import Decimal

from nanochat_jax.tasks.task import Problem

MARKER = "#### "  # GSM8K puts it before the final answer
_INTEGER = r"(?:[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]+)"
# A minus straight after a digit is a subtraction.
_NUMBER = re.compile(rf"(?:(?<![0-9])[-−])?(?:{_INTEGER}(?:\.[0-9]+)?|\.[0-9]+)")
_MARKED = re.compile(f"{MARKER}({_NUMBER.pattern})")


def by_marked_number(reply: str, problem: Problem) -> float:
    """Rewards a reply whose number after `#### ` is the answer."""
    return _same_number(marked_number(reply), problem.answer)


def by_last_number(reply: str, problem: Problem) -> float:
    """Rewards a reply whose last number is the answer."""
    numbers = _NUMBER.findall(reply)
    return _same_number(numbers[-1] if numbers else None, problem.answer)


def by_text(reply: str, problem: Problem) -> float:
    """Rewards a reply that is the answer, but for case, white space and a closing full stop."""
    return float(_words(reply) == _words(problem.answer or ""))


def by_answer(reply: str, problem: Problem) -> float:
    """Rewards an answer of any kind. What follows `#### ` counts, or else the whole reply."""
    if not _NUMBER.fullmatch(problem.answer or ""):
        return by_text(final_answer(reply), problem)
    if MARKER not in reply:
        return by_last_number(reply, problem)
    numbers = _NUMBER.findall(final_answer(reply))
    return _same_number(numbers[0] if numbers else None, problem.answer)


def marked_number(text: str) -> str | None:
    """Returns the first number that follows `#### `, if any."""
    match = _MARKED.search(text)
    return match[1] if match else None


def final_answer(text: str) -> str:
    """Returns the rest of the line after `#### `, or else the whole text."""
    after_marker = text.partition(MARKER)[2]
    rest_of_line = after_marker.partition("\n")[0]
    return (rest_of_line or text).strip()


def _same_number(number: str | None, answer: str | None) -> float:
    if number is None or answer is None or not _NUMBER.fullmatch(answer):
        return 0.0
    return float(_value(number) == _value(answer))


def _value(number: str) -> Decimal:
    return Decimal(number.replace(",", "").replace("−", "-"))


def _words(text: str) -> list[str]:
    return text.strip().removesuffix(".").casefold().replace(",", " , ").split()
