"""Greetings and small generated skills. The wording is model-written."""

import random
from collections.abc import Sequence

SMALL_TALK = (
    (
        ("Hello", "Hi", "Hey", "Hello there", "Hi there", "Good morning", "Good evening"),
        "Hello! Ask me for a story.",
    ),
    (
        ("How are you", "How is it going", "How do you do"),
        "I am well, thank you! Shall I tell a story?",
    ),
    (
        ("Who are you", "What are you", "What is your name"),
        "I am nanochat, a tiny language model. I tell little stories.",
    ),
    (
        ("What can you do", "Help", "Can you help me"),
        "I can tell a story about a name or a thing, spell a few words, and count.",
    ),
    (("Thank you", "Thanks", "Thanks a lot", "That was nice"), "You are welcome!"),
    (("Goodbye", "Bye", "Good night", "See you"), "Goodbye! Come back for more stories."),
)
COUNTS_UP_TO = 10


def small_talk(chance: random.Random) -> tuple[str, str]:
    openers, reply = chance.choice(SMALL_TALK)
    opener = chance.choice(openers)
    mark = "?" if opener.startswith(("How", "Who", "What", "Can")) else chance.choice("!.")
    return _as_typed(opener, mark, chance), reply


def spelling(words: Sequence[str], chance: random.Random) -> tuple[str, str]:
    word = chance.choice(words)
    opener, mark = chance.choice(
        (("Spell", "."), ("Spell the word", "."), ("How do you spell", "?"))
    )
    return _as_typed(f"{opener} {word}", mark, chance), " ".join(word)


def counting(chance: random.Random) -> tuple[str, str]:
    last = chance.randint(2, COUNTS_UP_TO)
    opener, mark = chance.choice((("Count to", "."), ("Can you count to", "?")))
    return _as_typed(f"{opener} {last}", mark, chance), ", ".join(
        map(str, range(1, last + 1))
    ) + "."


def _as_typed(text: str, mark: str, chance: random.Random) -> str:
    return chance.choice((text, text, text[0].lower() + text[1:])) + chance.choice((mark, mark, ""))
