"""The demo's small talk. The wording is model-written."""

import random

from nanochat_jax.data.messages import Message
from nanochat_jax.tasks.generated import as_typed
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
        "I can tell a story about a name or a thing, and add and multiply.",
    ),
    (("Thank you", "Thanks", "Thanks a lot", "That was nice"), "You are welcome!"),
    (("Goodbye", "Bye", "Good night", "See you"), "Goodbye! Come back for more stories."),
)


def small_talk(rng: random.Random) -> list[Message]:
    """Draws a greeting or a question about the model, with its reply."""
    openers, reply = rng.choice(SMALL_TALK)
    opener = rng.choice(openers)
    mark = "?" if opener.startswith(("How", "Who", "What", "Can")) else rng.choice("!.")
    return exchange(as_typed(opener + mark, rng), reply)
