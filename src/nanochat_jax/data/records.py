"""Conversations from records in the forms that people keep them in."""

from collections.abc import Iterator, Mapping
from decimal import Decimal
from math import isnan
from pathlib import Path
from typing import Any

from nanochat_jax.data.chat_format import Message, check_messages
from nanochat_jax.data.readers import read_records
from nanochat_jax.data.tables import Record
from nanochat_jax.errors import UserError
from nanochat_jax.runtime.console import say_once

FORMS = (
    '{"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hi"}]}, '
    'or has ShareGPT\'s "conversations", Alpaca\'s "instruction" and "output", or a "prompt" and '
    'an "answer"'
)
REQUESTS = ("instruction", "prompt", "question")
SHAREGPT_ROLES = {"human": "user"} | dict.fromkeys(
    ("gpt", "chatgpt", "bing", "bard", "model"), "assistant"
)


def read_conversations(path: Path) -> Iterator[list[Message]]:
    return (messages_of(record, place) for place, record in filled_records(path))


def filled_records(path: Path) -> Iterator[Record]:
    empty = 0
    for place, record in read_records(path, known=REQUESTS):
        if all(value in (None, "") for value in _fields(record).values()):
            empty += 1
        else:
            yield place, record
    if empty:
        say_once(f"Left out {empty:,} empty records of {path}.")


def messages_of(record: Any, place: str) -> list[Message]:
    """A reply that the record holds apart from the messages ends the conversation."""
    fields = _fields(record)
    turns = _first(fields, "messages", "conversations", "conversation")
    if turns is None and (request := _first(fields, *REQUESTS)) is not None:
        turns = request if isinstance(request, list) else _single_turn(fields, place)
    if not isinstance(turns, list):
        raise UserError(f"{place}: there is no list of messages. A record looks like {FORMS}.")
    messages = [_as_message(turn) for turn in turns]
    if system := _first(fields, "system", "system_prompt"):
        first = {"role": "system", "content": system}
        messages = messages if messages[:1] == [first] else [first, *messages]
    check_messages(messages, place)
    reply = _first(fields, "output", "response", "completion", "answer")
    parts = list(map(_as_message, reply)) if isinstance(reply, list) else []
    # Anything else, such as a list of right answers, is for a reward function to read.
    is_reply = isinstance(_spelled(reply), str) or any(isinstance(part, dict) for part in parts)
    if is_reply and messages[-1]["role"] == "user":
        is_turns = any(isinstance(part, dict) and "role" in part for part in parts)
        messages += parts if is_turns else [{"role": "assistant", "content": _spelled(reply)}]
        check_messages(messages, place)
    return messages


def answer_of(record: Any) -> str | None:
    answer = _spelled(_first(_fields(record), "answer"))
    return answer if isinstance(answer, str) and answer.strip() else None


def _single_turn(fields: Mapping[str, Any], place: str) -> list[Message]:
    history = fields.get("history") or []
    if not isinstance(history, list) or any(type(p) is not list or len(p) != 2 for p in history):
        raise UserError(f'{place}: "history" must be a list of [request, reply] pairs.')
    if name := next((name for name in ("choices", "options") if _first(fields, name)), None):
        raise UserError(f'{place}: the model wouldn\'t see "{name}". Write them into the prompt.')
    given = [_first(fields, name) for name in (*REQUESTS, "input", "context")]
    pieces = [_spelled(piece) for piece in given if piece is not None and piece != []]
    request = pieces[0] if len(pieces) == 1 else "\n\n".join(dict.fromkeys(map(str, pieces)))
    texts = [*(text for pair in history for text in pair), request]
    return [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]


def _as_message(turn: Any) -> Any:
    if not isinstance(turn, dict):
        return turn
    if "from" not in (turn := _fields(turn)):
        role = turn.get("role")
        return turn | {"role": role.strip().lower()} if isinstance(role, str) else turn
    speaker = str(turn["from"]).lower()
    weight = {"weight": turn["weight"]} if "weight" in turn else {}
    return {"role": SHAREGPT_ROLES.get(speaker, speaker), "content": turn.get("value")} | weight


def _fields(record: Any) -> dict[str, Any]:
    if isinstance(record, dict):
        return {key.strip().lower(): value for key, value in record.items()}
    return {"messages": record}


def _first(fields: Mapping[str, Any], *names: str) -> Any:
    """Tables write a missing value as an empty text or as NaN."""
    values = (fields.get(name) for name in names)
    present = (v for v in values if v not in (None, "") and not (type(v) is float and isnan(v)))
    return next(present, None)


def _spelled(value: Any) -> Any:
    """JSON and parquet may hold an answer as a number or a truth value."""
    if isinstance(value, bool):
        return str(value).lower()
    return format(Decimal(str(value)), "f") if isinstance(value, int | float) else value
