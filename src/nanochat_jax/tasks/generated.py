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
from nanochat_jax.tasks.task import Problem, Reward, Task, call, exchange

TRAIN_PROBLEMS = 8000
TEST_PROBLEMS = 500
HELD_OUT_SHARE = 10  # one in this many
MOST_DIGITS = 3

SIGNS = {"+": ("+", "+", "plus"), "*": ("*", "*", "times", "x")}
QUESTIONS = ("What is {}?", "What is {}?", "What's {}?", "How much is {}?", "Calculate {}.", "{}")
SPELLING = ("Spell {}.", "Spell the word {}.", "How do you spell {}?")
COUNTING = (
    "How many {letter} are in {word}?",
    "How many times is {letter} in {word}?",
    "Count the letter {letter} in {word}.",
)
REAL_WORDS = sorted({word for words in WORDS.values() for word in words.split()})

# Draws a problem, and the content that decides its split.
Maker = Callable[[random.Random], tuple[str, Problem]]


def arithmetic(rng: random.Random) -> tuple[str, Problem]:
    """The sum or the product of two numbers, by the calculator."""
    a, b, operator = _number(rng), _number(rng), rng.choice("+*")
    sign, result = rng.choice(SIGNS[operator]), str(a + b if operator == "+" else a * b)
    gap = " " if sign.isalpha() else rng.choice((" ", " ", ""))
    request = as_typed(rng.choice(QUESTIONS).format(f"{a}{gap}{sign}{gap}{b}"), rng)
    key = f"{min(a, b)}{operator}{max(a, b)}"
    return key, _calculated(request, f"{a}{operator}{b}", result)


def spelling(rng: random.Random) -> tuple[str, Problem]:
    word = _word(rng)
    request = as_typed(rng.choice(SPELLING).format(word), rng)
    return word, Problem(exchange(request, " ".join(word)), " ".join(word))


def letters(rng: random.Random) -> tuple[str, Problem]:
    """How often a letter is in a word, by the calculator."""
    word = _word(rng)
    letter = rng.choice(word if rng.random() < 0.9 else string.ascii_lowercase)
    request = as_typed(rng.choice(COUNTING).format(letter=letter, word=word), rng)
    return word, _calculated(request, f'"{word}".count("{letter}")', str(word.count(letter)))


# With the reward, and the tokens of the longest right reply if each byte is one.
GENERATED: dict[str, tuple[Maker, Reward, int]] = {
    "arithmetic": (arithmetic, rewards.by_last_number, 33),
    "spelling": (spelling, rewards.by_text, 20),
    "letters": (letters, rewards.by_last_number, 39),
}


def generated_task(name: str, count: int = TRAIN_PROBLEMS) -> Task:
    make, reward, longest_reply = GENERATED[name]
    return Task(
        name,
        train=lambda: (problem for _, problem in itertools.islice(draw(make, False), count)),
        test=lambda: held_out(make, TEST_PROBLEMS),
        reward=reward,
        longest_reply=longest_reply,
    )


def draw(make: Maker, is_held_out: bool) -> Iterator[tuple[str, Problem]]:
    rng = random.Random(int(is_held_out))
    while True:
        key, problem = make(rng)
        if (zlib.crc32(key.encode()) % HELD_OUT_SHARE == 0) == is_held_out:
            yield key, problem


def as_typed(request: str, rng: random.Random) -> str:
    """People often leave out the capital or the closing mark."""
    request = rng.choice((request, request, request[0].lower() + request[1:]))
    return rng.choice((request, request, request.rstrip(".?!")))


def held_out(make: Maker, count: int) -> list[Problem]:
    """No two have the same content."""
    found: dict[str, Problem] = {}
    drawn = draw(make, True)
    while len(found) < count:
        found.setdefault(*next(drawn))
    return list(found.values())


def _calculated(request: str, expression: str, result: str) -> Problem:
    reply = [*call(expression, result), {"type": "text", "text": f"That is {result}."}]
    return Problem(exchange(request, reply), result)


def _number(rng: random.Random) -> int:
    digits = rng.choices(range(1, MOST_DIGITS + 1), weights=(1, 2, 4))[0]
    return rng.randrange(10 ** (digits - 1) * (digits > 1), 10**digits)


def _word(rng: random.Random) -> str:
    """Mostly made up. A model can't spell a token that it never saw spelled, but it can a piece."""
    if rng.random() < 0.2:
        return rng.choice(REAL_WORDS)
    sounds = itertools.cycle(("bcdfghjklmnpqrstvwxyz", "aeiou"))
    return "".join(map(rng.choice, itertools.islice(sounds, rng.randint(3, 8))))
