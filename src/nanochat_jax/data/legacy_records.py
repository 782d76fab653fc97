"""Reads conversations as the first release did, so that the runs that it began can resume.

That release dropped every field that it didn't know, such as "tool_calls", and decoded no text.
A resumed run needs the very tokens that it started on, so these rules never change.
"""

from collections.abc import Mapping
from math import isnan
from typing import Any

from nanochat_jax.data import records
from nanochat_jax.data.messages import Message, check_messages
from nanochat_jax.data.records import fields_of, scalar_as_text
from nanochat_jax.errors import BadRecord

WARNING = (
    'An earlier release began this run. It goes on ignoring fields such as "tool_calls", which a '
    "run with a new --out would learn or refuse."
)
REQUESTS = ("instruction", "prompt", "question")
SPEAKERS = {"human": "user"} | dict.fromkeys(
    ("gpt", "chatgpt", "bing", "bard", "model"), "assistant"
)


def messages_of(record: Any, place: str) -> list[Message]:
    fields = fields_of(record)
    turns = _first(fields, "messages", "conversations", "conversation")
    if turns is None and (request := _first(fields, *REQUESTS)) is not None:
        turns = request if isinstance(request, list) else _alpaca_turns(fields)
    if not isinstance(turns, list):
        raise BadRecord(f"{place} isn't a conversation. A record looks like {records.FORMS}.")
    messages = [_as_message(turn) for turn in turns]
    system = {"role": "system", "content": _first(fields, "system", "system_prompt")}
    if system["content"] and messages[:1] != [system]:
        messages.insert(0, system)
    check_messages(messages, place)
    if messages[-1]["role"] == "user":
        messages += _reply(_first(fields, "output", "response", "completion", "answer"))
        check_messages(messages, place)
    return messages


def _alpaca_turns(fields: Mapping[str, Any]) -> list[Message]:
    given = [_first(fields, name) for name in (*REQUESTS, "input", "context")]
    pieces = [scalar_as_text(piece) for piece in given if piece not in (None, [])]
    request = pieces[0] if len(pieces) == 1 else "\n\n".join(dict.fromkeys(map(str, pieces)))
    history = [
        {"role": role, "content": text}
        for pair in fields.get("history") or []
        for role, text in zip(("user", "assistant"), pair, strict=False)
    ]
    return [*history, {"role": "user", "content": request}]


def _reply(reply: Any) -> list[Message]:
    content = scalar_as_text(reply)
    items = [_as_message(item) for item in content] if isinstance(content, list) else []
    objects = [item for item in items if isinstance(item, dict)]
    if any("role" in item for item in objects):
        return items
    if objects or isinstance(content, str):
        return [{"role": "assistant", "content": content}]
    return []


def _as_message(turn: Any) -> Any:
    if not isinstance(turn, dict):
        return turn
    fields = fields_of(turn)
    if "from" in fields:
        speaker = str(fields["from"]).lower()
        role = SPEAKERS.get(speaker, speaker)
        return {"role": role, "content": fields.get("value"), "weight": fields.get("weight")}
    if isinstance(fields.get("role"), str):
        fields["role"] = fields["role"].strip().lower()
    fields.pop("tool_calls", None)
    return fields


def _first(fields: Mapping[str, Any], *names: str) -> Any:
    values = (fields.get(name) for name in names)
    present = (v for v in values if v not in (None, "") and not (type(v) is float and isnan(v)))
    return next(present, None)
