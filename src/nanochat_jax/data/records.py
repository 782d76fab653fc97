"""Reads conversations from records, in the forms that people keep them in.

Those are OpenAI's "messages", ShareGPT's "conversations", Alpaca's "instruction" and "output", and
a plain prompt with its answer. All become the messages of `chat_format.py`.
"""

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
SHAREGPT_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bing": "assistant",
    "bard": "assistant",
    "model": "assistant",
}


def read_conversations(path: Path) -> Iterator[list[Message]]:
    """Yields each conversation of a file."""
    return (messages_of(record, place) for place, record in filled_records(path))


def filled_records(path: Path) -> Iterator[Record]:
    """Yields a file's records that aren't empty, and says how many were."""
    empty = 0
    for place, record in read_records(path, known=REQUESTS):
        if all(value in (None, "") for value in _fields(record).values()):
            empty += 1
        else:
            yield place, record
    if empty:
        say_once(f"Left out {empty:,} empty records of {path}.")


def messages_of(record: Any, place: str) -> list[Message]:
    """Returns a record's conversation. A reply that it holds apart from the messages comes last."""
    fields = _fields(record)
    turns = _first_present(fields, "messages", "conversations", "conversation")
    if turns is None:
        request = _first_present(fields, *REQUESTS)
        if isinstance(request, list):
            turns = request
        elif request is not None:
            turns = _alpaca_turns(fields, place)
    if not isinstance(turns, list):
        raise UserError(f"{place}: there is no list of messages. A record looks like {FORMS}.")
    messages = [_as_message(turn) for turn in turns]

    system_text = _first_present(fields, "system", "system_prompt")
    system = {"role": "system", "content": system_text}
    if system_text and messages[:1] != [system]:
        messages.insert(0, system)
    check_messages(messages, place)

    reply = _reply_messages(_first_present(fields, "output", "response", "completion", "answer"))
    if reply and messages[-1]["role"] == "user":
        messages += reply
        check_messages(messages, place)
    return messages


def answer_of(record: Any) -> str | None:
    """Returns a record's "answer" as text, or None if it has none of that kind."""
    answer = _scalar_as_text(_first_present(_fields(record), "answer"))
    return answer if isinstance(answer, str) and answer.strip() else None


def _alpaca_turns(fields: Mapping[str, Any], place: str) -> list[Message]:
    """Returns a record's "history", if any, and then its request and input as one message."""
    history = fields.get("history") or []
    is_pairs = isinstance(history, list) and all(
        type(pair) is list and len(pair) == 2 for pair in history
    )
    if not is_pairs:
        raise UserError(f'{place}: "history" must be a list of [request, reply] pairs.')
    for name in ("choices", "options"):
        if _first_present(fields, name):
            raise UserError(
                f'{place}: the model wouldn\'t see "{name}". Write them into the prompt.'
            )

    pieces = []
    for name in (*REQUESTS, "input", "context"):
        piece = _first_present(fields, name)
        if piece is not None and piece != []:
            pieces.append(_scalar_as_text(piece))
    distinct_texts = dict.fromkeys(map(str, pieces))
    request = pieces[0] if len(pieces) == 1 else "\n\n".join(distinct_texts)

    messages = []
    for earlier_request, earlier_reply in history:
        messages.append({"role": "user", "content": earlier_request})
        messages.append({"role": "assistant", "content": earlier_reply})
    return [*messages, {"role": "user", "content": request}]


def _reply_messages(reply: Any) -> list[Message]:
    """Returns as messages a reply that is given as text, as parts or as turns.

    Anything else, such as a list of right answers, is for a reward function to read.
    """
    content = _scalar_as_text(reply)
    if isinstance(content, str):
        return [{"role": "assistant", "content": content}]
    if isinstance(content, list):
        items = [_as_message(item) for item in content]
        if any(isinstance(item, dict) and "role" in item for item in items):
            return items
        if any(isinstance(item, dict) for item in items):
            return [{"role": "assistant", "content": content}]
    return []


def _as_message(turn: Any) -> Any:
    """Puts a turn into our form, if it can. `check_messages` refuses what is left."""
    if not isinstance(turn, dict):
        return turn
    fields = _fields(turn)
    if "from" in fields:  # ShareGPT's form
        speaker = str(fields["from"]).lower()
        message = {"role": SHAREGPT_ROLES.get(speaker, speaker), "content": fields.get("value")}
        if "weight" in fields:
            message["weight"] = fields["weight"]
        return message
    if isinstance(fields.get("role"), str):
        fields["role"] = fields["role"].strip().lower()
    return fields


def _fields(record: Any) -> dict[str, Any]:
    """Returns a record's fields by their names in lower case. A bare list is its messages."""
    if isinstance(record, dict):
        return {key.strip().lower(): value for key, value in record.items()}
    return {"messages": record}


def _first_present(fields: Mapping[str, Any], *names: str) -> Any:
    """Returns the value of the first of these fields that has one, or None."""
    for name in names:
        value = fields.get(name)
        # Tables write a missing value as an empty text or as NaN.
        is_missing = value in (None, "") or (type(value) is float and isnan(value))
        if not is_missing:
            return value
    return None


def _scalar_as_text(value: Any) -> Any:
    """Spells out a number or a truth value, as JSON and parquet may hold for an answer."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float):
        return format(Decimal(str(value)), "f")
    return value
