"""The demo's small skills: greetings, spelling and counting. The wording is model-written."""

import random
from collections.abc import Sequence

from nanochat_jax.data.chat_format import Message
from nanochat_jax.tasks.generated import SPELLING, as_typed
from nanochat_jax.tasks.task import exchange

# Ways to open a conversation, with the one reply to them all.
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


def small_talk(rng: random.Random) -> list[Message]:
    """Draws a greeting or a question about the model, with its reply."""
    openers, reply = rng.choice(SMALL_TALK)
    opener = rng.choice(openers)
    mark = "?" if opener.startswith(("How", "Who", "What", "Can")) else rng.choice("!.")
    return exchange(as_typed(opener + mark, rng), reply)


def spelling(words: Sequence[str], rng: random.Random) -> list[Message]:
    """Draws a request to spell one of the `words`, with its reply."""
    word = rng.choice(words)
    return exchange(as_typed(rng.choice(SPELLING).format(word), rng), " ".join(word))


def counting(rng: random.Random) -> list[Message]:
    """Draws a request to count up to a small number, with its reply."""
    last = rng.randint(2, COUNTS_UP_TO)
    request = rng.choice(("Count to {}.", "Can you count to {}?")).format(last)
    return exchange(as_typed(request, rng), ", ".join(map(str, range(1, last + 1))) + ".")
