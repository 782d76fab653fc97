"""A reward of your own: nanochat rl --init RUN --task prompts.jsonl --reward examples/reward.py"""

from typing import Any


def reward(reply: str, record: dict[str, Any]) -> float:
    """Rewards a short reply that has the record's `word`. 1 or more counts as a pass.

    A record looks like {"prompt": "Write a sentence about a frog.", "word": "frog"}.
    """
    has_word = record["word"].lower() in reply.lower()
    return has_word * min(1.0, 60 / max(1, len(reply)))
