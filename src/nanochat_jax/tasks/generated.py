"""Tasks that a tiny model can learn, made from a seed. The wording is model-written.

A hash of a problem's content decides its split, so no wording or count lets a held-out problem
into training: not 7 + 12 for 12 + 7, and not a word to spell among the words to count letters in.
"""

import itertools
import random
import string
import zlib
from collections.abc import Callable, Iterator

from nanochat_jax.data.synthetic import WORDS
from nanochat_jax.tasks import rewards
from nanochat_jax.tasks.task import Problem, Reward, Task, calculator_call, exchange

TRAIN_PROBLEMS = 8000
TEST_PROBLEMS = 500
HOLD_OUT_ONE_IN = 10
MOST_DIGITS = 3

# A wording that is listed twice is drawn twice as often.
SIGNS = {"+": ("+", "+", "plus"), "*": ("*", "*", "times", "x")}
QUESTIONS = ("What is {}?", "What is {}?", "What's {}?", "How much is {}?", "Calculate {}.", "{}")
SPELLING = ("Spell {}.", "Spell the word {}.", "How do you spell {}?")
COUNTING = (
    "How many {letter} are in {word}?",
    "How many times is {letter} in {word}?",
    "Count the letter {letter} in {word}.",
)
REAL_WORDS = sorted({word for words in WORDS.values() for word in words.split()})
CONSONANTS = "bcdfghjklmnpqrstvwxyz"
VOWELS = "aeiou"

# Draws a problem, and the content that decides its split.
Maker = Callable[[random.Random], tuple[str, Problem]]


def arithmetic(rng: random.Random) -> tuple[str, Problem]:
    """Draws a request for the sum or the product of two numbers, answered by the calculator."""
    a = _number(rng)
    b = _number(rng)
    operator = rng.choice("+*")
    sign = rng.choice(SIGNS[operator])
    result = str(a + b if operator == "+" else a * b)
    gap = " " if sign.isalpha() else rng.choice((" ", " ", ""))
    request = as_typed(rng.choice(QUESTIONS).format(f"{a}{gap}{sign}{gap}{b}"), rng)
    key = f"{min(a, b)}{operator}{max(a, b)}"
    return key, _calculated(request, f"{a}{operator}{b}", result)


def spelling(rng: random.Random) -> tuple[str, Problem]:
    """Draws a request to spell a word."""
    word = _word(rng)
    request = as_typed(rng.choice(SPELLING).format(word), rng)
    return word, Problem(exchange(request, " ".join(word)), " ".join(word))


def letters(rng: random.Random) -> tuple[str, Problem]:
    """Draws a request to count a letter in a word, answered by the calculator."""
    word = _word(rng)
    letter = rng.choice(word if rng.random() < 0.9 else string.ascii_lowercase)
    request = as_typed(rng.choice(COUNTING).format(letter=letter, word=word), rng)
    return word, _calculated(request, f'"{word}".count("{letter}")', str(word.count(letter)))


# Each task's maker, its reward, and the tokens of its longest right reply if each byte is one.
GENERATED: dict[str, tuple[Maker, Reward, int]] = {
    "arithmetic": (arithmetic, rewards.by_last_number, 33),
    "spelling": (spelling, rewards.by_text, 20),
    "letters": (letters, rewards.by_last_number, 39),
}


def generated_task(name: str, count: int = TRAIN_PROBLEMS) -> Task:
    """Returns the task of this name, with `count` problems to train on."""
    make, reward, longest_reply = GENERATED[name]

    def train() -> Iterator[Problem]:
        for _, problem in itertools.islice(draw(make, is_held_out=False), count):
            yield problem

    return Task(
        name,
        train=train,
        test=lambda: held_out(make, TEST_PROBLEMS),
        reward=reward,
        longest_reply=longest_reply,
    )


def draw(make: Maker, is_held_out: bool) -> Iterator[tuple[str, Problem]]:
    """Yields the problems of one split without end, always in the same order."""
    rng = random.Random(int(is_held_out))
    while True:
        key, problem = make(rng)
        if (zlib.crc32(key.encode()) % HOLD_OUT_ONE_IN == 0) == is_held_out:
            yield key, problem


def held_out(make: Maker, count: int) -> list[Problem]:
    """Returns `count` test problems, no two of which have the same content."""
    problems: dict[str, Problem] = {}
    draws = draw(make, is_held_out=True)
    while len(problems) < count:
        key, problem = next(draws)
        problems.setdefault(key, problem)
    return list(problems.values())


def as_typed(request: str, rng: random.Random) -> str:
    """Sometimes leaves out the capital or the closing mark, as people do."""
    request = rng.choice((request, request, request[0].lower() + request[1:]))
    return rng.choice((request, request, request.rstrip(".?!")))


def _calculated(request: str, expression: str, result: str) -> Problem:
    reply = [*calculator_call(expression, result), {"type": "text", "text": f"That is {result}."}]
    return Problem(exchange(request, reply), result)


def _number(rng: random.Random) -> int:
    digits = rng.choices(range(1, MOST_DIGITS + 1), weights=(1, 2, 4))[0]
    lowest = 0 if digits == 1 else 10 ** (digits - 1)
    return rng.randrange(lowest, 10**digits)


def _word(rng: random.Random) -> str:
    """Draws a word, which is mostly a made-up one.

    A model can't spell a token that it never saw spelled, but it can learn a word's pieces.
    """
    if rng.random() < 0.2:
        return rng.choice(REAL_WORDS)
    length = rng.randint(3, 8)
    return "".join(rng.choice(VOWELS if place % 2 else CONSONANTS) for place in range(length))
