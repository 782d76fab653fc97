"""The demo's greetings and small skills. The wording is model-written."""

import random
from collections.abc import Sequence

from nanochat_jax.data.conversations import Message
from nanochat_jax.tasks.generated import SPELLING, as_typed
from nanochat_jax.tasks.task import exchange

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
        "I can tell a story about a name or a thing, spell a few words, add and multiply.",
    ),
    (("Thank you", "Thanks", "Thanks a lot", "That was nice"), "You are welcome!"),
    (("Goodbye", "Bye", "Good night", "See you"), "Goodbye! Come back for more stories."),
)
COUNTS_UP_TO = 10


def small_talk(chance: random.Random) -> list[Message]:
    openers, reply = chance.choice(SMALL_TALK)
    opener = chance.choice(openers)
    mark = "?" if opener.startswith(("How", "Who", "What", "Can")) else chance.choice("!.")
    return exchange(as_typed(opener + mark, chance), reply)


def spelling(words: Sequence[str], chance: random.Random) -> list[Message]:
    word = chance.choice(words)
    return exchange(as_typed(chance.choice(SPELLING).format(word), chance), " ".join(word))


def counting(chance: random.Random) -> list[Message]:
    last = chance.randint(2, COUNTS_UP_TO)
    request = chance.choice(("Count to {}.", "Can you count to {}?")).format(last)
    return exchange(as_typed(request, chance), ", ".join(map(str, range(1, last + 1))) + ".")
