"""Reads conversations from records, in the forms that people keep them in.

Those are OpenAI's "messages", ShareGPT's "conversations", Alpaca's "instruction" and "output", and
a plain prompt with its answer. All become the messages of `messages.py`.

A record with a fault raises a `BadRecord`, and a few of those are left out. A record whose meaning
we would lose refuses the whole file, which `unlearnable.py` sees to. `unused.py` names the fields
that neither knows.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

from nanochat_jax.data import tool_records, unlearnable, unused
from nanochat_jax.data.json_records import decode_cell
from nanochat_jax.data.messages import Message, check_messages, text_of
from nanochat_jax.data.readers import read_records
from nanochat_jax.data.tables import Record
from nanochat_jax.data.unlearnable import Fields, is_missing
from nanochat_jax.errors import BadRecord, UserError
from nanochat_jax.runtime.console import say_once

FORMS = (
    '{"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hi"}]}, '
    'or has ShareGPT\'s "conversations", Alpaca\'s "instruction" and "output", or a "prompt" and '
    'an "answer"'
)
TURNS = ("messages", "conversations", "conversation")
REQUESTS = ("instruction", "prompt", "question")
LONE_REQUESTS = ("query", "input")  # these are the request only where there is no other
REPLIES = ("output", "response", "completion", "answer", "ideal")
SYSTEMS = ("system", "system_prompt")
# What a reply depends on. SFT refuses one of these that the conversation doesn't show.
GROUNDS = {
    *("input", "context", "contexts", "passage", "documents"),
    *("history", "chat_history", "conversation_history"),
    *("system_message", "system_instruction", "systeminstruction"),
}
ROLES = {
    "human": "user",
    "developer": "system",
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "chatbot"), "assistant"),
}
TEXT_PARTS = ("input_text", "output_text", "refusal")  # OpenAI's other names for text

_LIST_OF_OBJECTS = re.compile(r"\s*+\[\s*+\{")
_ROLE_AS_TEXT = re.compile(
    r"""["'](role|from)["']\s*:\s*["'](system|user|human|assistant|gpt)["']""", re.IGNORECASE
)


def read_conversations(path: Path) -> Iterator[list[Message]]:
    """Yields each conversation of a file, which must have no faulty record."""
    for place, record in filled_records([path], path, say_once):
        if isinstance(record, BadRecord):
            raise record
        yield messages_of(record, place, for_sft=False)


def filled_records(
    files: Iterable[Path], name: object, note: Callable[[str], object]
) -> Iterator[Record]:
    """Yields the records that aren't empty. At the end, `note` hears how many were."""
    empty, known = 0, (*REQUESTS, *LONE_REQUESTS, *TURNS)
    for file in files:
        for place, record in read_records(file, known=known, lenient=True, note=note):
            if all(value in (None, "") for value in fields_of(record).values()):
                empty += 1
            else:
                yield place, record
    if empty:
        note(f"Left out {empty:,} empty records of {name}.")


def messages_of(record: Any, place: str, for_sft: bool = True) -> list[Message]:
    """Returns a record's conversation. A reply that it holds apart from the messages comes last.

    RL and evaluation use only the prompt, so it is only `for_sft` that the rest must be learnable.
    """
    fields = fields_of(record)
    turns = _listed_turns(fields, place)
    is_listed = turns is not None
    has_a_prompt = is_listed or _request_name(fields) is not None
    if for_sft or not has_a_prompt:
        _refuse_preferences(fields, turns, place)
    messages = [_as_message(turn) for turn in turns or _alpaca_turns(fields, place)]

    system_text = _first_present(fields, *SYSTEMS)
    system = _as_message({"role": "system", "content": system_text})
    if system_text and messages[:1] != [system]:
        messages.insert(0, system)
    if _role(messages[-1]) in ("user", "tool"):
        messages += _reply_messages(_first_present(fields, *REPLIES), messages, is_listed, place)
    elif for_sft and _first_present(fields, *TURNS) is None:
        completion = _reply_messages(_first_present(fields, "completion"), messages, True, place)
        if completion not in ([], messages[-1:]):
            raise UserError(
                f"{place}: the prompt doesn't end with the user's message, so \"completion\" "
                "wouldn't be learned. Move what follows that message into it."
            )

    # Refusals come before faults: a tool call has no content, and isn't to be left out for that.
    tools = tool_records.tools_of(fields, messages, place)
    fields = unused.without_copies(fields, messages)
    fields = {name: value for name, value in fields.items() if name not in tool_records.LISTS}
    unlearnable.refuse_tools_and_media(fields, place)
    for number, message in enumerate(messages, 1):
        if isinstance(message, dict) and not _is_plain(message):
            where = f"{place}, message {number}"
            message = messages[number - 1] = tool_records.with_calls(message)
            apart = unused.without_copies(message | {"tool_calls": None}, [message])
            unlearnable.refuse_tools_and_media(apart, where)
            if for_sft:
                unlearnable.refuse_reasoning(apart, where)
                if not unlearnable.is_message_learned(message, where):
                    message["weight"] = 0
    check_messages(messages, place)
    tool_records.drop_foreign_arguments(messages, tools)
    if not any(text_of(message).strip() for message in messages):
        raise BadRecord(f"{place}: the conversation has no text.")
    unused.refuse_lettered_choices(fields, messages, place)

    if for_sft:
        unlearnable.refuse_reasoning(fields, place)
        _refuse_unseen(fields, messages, is_listed, place)
        if not unlearnable.is_record_learned(fields, place):
            messages = [message | {"weight": 0} for message in messages]
    return messages


def answer_of(record: Any) -> str | None:
    """Returns a record's "answer" as text, or None if it has none of that kind."""
    answer = scalar_as_text(_first_present(fields_of(record), "answer"))
    return answer if isinstance(answer, str) and answer.strip() else None


def used_names(fields: Fields) -> set[str | None]:
    """Returns the fields that are honoured though they aren't copied into the conversation."""
    turns = _first_name(fields, *TURNS)
    names = {turns or _request_name(fields), "history", *unlearnable.WEIGHTS}
    names |= {*tool_records.LISTS, "parallel_tool_calls"}
    if not turns and (name := _first_name(fields, *REPLIES)):
        reply = decode_cell(fields[name])
        if any(map(_role, map(_as_message, reply if isinstance(reply, list) else [reply]))):
            names.add(name)
    return names


def fields_of(record: Any) -> dict[str, Any]:
    """Returns a record's fields by their names in lower case. A bare list is its messages."""
    if isinstance(record, dict):
        return {str(key).strip().lower(): value for key, value in record.items()}
    return {"messages": record}


def _listed_turns(fields: Fields, place: str) -> list[Any] | None:
    """Returns the record's list of messages, or None if it has none."""
    turns = _first_present(fields, *TURNS)
    if turns is not None:
        turns = decode_cell(turns)
        if not isinstance(turns, list) or not turns:
            raise _no_messages(fields, place)
        return turns
    request = fields[name] if (name := _request_name(fields)) else None
    if isinstance(request, list):
        return request
    stored = _stored_messages(request, place)
    if not any(_role(message) == "user" for message in stored):
        return None
    # A finished conversation with a reply beside it is a text to be judged or summarised.
    reply = _first_present(fields, *REPLIES)
    is_text = reply is not None and not _stored_messages(reply, None)
    return None if is_text and _role(stored[-1]) == "assistant" else stored


def _alpaca_turns(fields: Fields, place: str) -> list[Message]:
    """Returns a record's "history", if any, and then its request and input as one message."""
    if (request_name := _request_name(fields)) is None:
        if any(fields.get(name) == [] for name in TURNS):
            raise BadRecord(f"{place}: a conversation needs a message from the user.")
        raise _no_messages(fields, place)
    for name in ("choices", "options"):
        if _first_present(fields, name):
            raise unused.unseen(name, place)
    history = decode_cell(_first_present(fields, "history") or [])
    is_pairs = isinstance(history, list) and all(
        isinstance(pair, list | tuple) and len(pair) == 2 for pair in history
    )
    if not is_pairs:
        raise UserError(f'{place}: "history" must be a list of [request, reply] pairs.')

    pieces = []
    for name in dict.fromkeys((request_name, *REQUESTS, "input", "context")):
        piece = _first_present(fields, name)
        if piece is not None:
            pieces.append(scalar_as_text(piece))
    distinct_texts = dict.fromkeys(map(str, pieces))
    request = pieces[0] if len(pieces) == 1 else "\n\n".join(distinct_texts)

    messages = []
    for earlier_request, earlier_reply in history:
        messages.append({"role": "user", "content": earlier_request})
        messages.append({"role": "assistant", "content": earlier_reply})
    return [*messages, {"role": "user", "content": request}]


def _request_name(fields: Fields) -> str | None:
    lone = [name for name in LONE_REQUESTS if not isinstance(fields.get(name), dict)]
    return _first_name(fields, *REQUESTS, *lone)


def _reply_messages(reply: Any, prompt: list[Any], is_listed: bool, place: str) -> list[Any]:
    """Returns as messages a reply that is given as text, as parts or as turns.

    Anything else, such as a list of right answers, is for a reward function to read.
    """
    content = scalar_as_text(reply)
    if isinstance(content, str):
        # After a prompt in plain text, JSON may be just what was asked for. So only a whole list
        # of messages is decoded there, and only if it opens with the assistant's.
        is_one_message = is_listed and content.startswith("{")
        text = f"[{content}]" if is_one_message else content
        stored = _stored_messages(text, place if is_listed and not is_one_message else None)
        turns = _after(prompt, stored)
        if turns and _role(turns[0]) in {"assistant", "tool", "function", *unlearnable.TOOL_ROLES}:
            if not is_listed and _ROLE_AS_TEXT.search(str(prompt[-1]["content"])):
                raise _undecodable(place)  # or else the model would be shown raw JSON
            return turns
        return [{"role": "assistant", "content": content}]
    if isinstance(content, list):
        turns = [_as_message(item) for item in content]
        if any(map(_role, turns)):
            return _after(prompt, turns)
        if any(isinstance(item, dict) for item in content):
            return [_as_message({"role": "assistant", "content": content})]
    message = _as_message(content)
    return [message] if _role(message) == "assistant" else []


def _after(prompt: list[Any], turns: list[Any]) -> list[Any]:
    """Returns a reply's turns without the prompt, which some sets repeat there."""
    return turns[len(prompt) :] if turns[: len(prompt)] == prompt else turns


def _stored_messages(text: Any, place: str | None) -> list[Message]:
    """Returns the messages that a table's cell spells out, or none if it is any other text.

    Given a `place`, it is a fault if the text looks like messages and can't be decoded.
    """
    if not (isinstance(text, str) and _LIST_OF_OBJECTS.match(text) and _ROLE_AS_TEXT.search(text)):
        return []
    value = decode_cell(text)
    if place and value is text and not _has_prose_after_it(text):
        raise _undecodable(place)
    messages = [_as_message(turn) for turn in value] if isinstance(value, list) else []
    is_messages = all(
        _role(message) and ("content" in message or "tool_calls" in message) for message in messages
    )
    return messages if is_messages else []


def _has_prose_after_it(text: str) -> bool:
    """Tells a list that a request begins by quoting from one that is broken."""
    return bool(re.search(r"\}\s*\]\s+\w", text))


def _as_message(turn: Any) -> Any:
    """Puts a turn into our form, if it can. `check_messages` refuses what is left."""
    turn = decode_cell(turn)
    if not isinstance(turn, dict):
        return turn
    message = fields_of(turn)
    if message.get("from") is not None:  # ShareGPT's form
        message["role"] = str(message.pop("from"))
        if "value" in message:
            message["content"] = message.pop("value")
    if isinstance(message.get("role"), str):
        role = message["role"].strip().lower()
        message["role"] = ROLES.get(role, role)
    if isinstance(parts := message.get("content"), list):
        if len(parts) == 1 and isinstance(parts[0], dict) and parts[0].keys() == {"text"}:
            parts = [{"type": "text"} | parts[0]]  # Bedrock's form
        message["content"] = [_as_part(part) for part in parts]
    if isinstance(refusal := message.get("refusal"), str) and refusal:
        # OpenAI's API puts the words with which a model declines here, in place of the content.
        content = message.get("content") or []
        parts = content if isinstance(content, list) else [{"type": "text", "text": content}]
        if refusal != content:
            message["content"] = [*parts, {"type": "text", "text": refusal}]
        del message["refusal"]
    return message


def _as_part(part: Any) -> Any:
    if isinstance(part, dict) and part.get("type") in TEXT_PARTS:
        return part | {"type": "text", "text": part.get("refusal") or part.get("text")}
    return part


def _refuse_preferences(fields: Fields, turns: list[Any] | None, place: str) -> None:
    """Lets only a set like UltraFeedback by, whose "messages" repeat "chosen" for SFT to learn."""
    if not (turns and turns == decode_cell(fields.get("chosen"))):
        unlearnable.refuse_preferences(fields, place)


def _refuse_unseen(fields: Fields, messages: list[Message], is_listed: bool, place: str) -> None:
    """Refuses a field that belongs in the conversation, and that its form has no place for."""
    names = GROUNDS if is_listed else GROUNDS - {"input", "context", "history"}
    if not _first_name(fields, *TURNS):
        names = names - {_request_name(fields)}
    for name in sorted(fields.keys() & names):
        if unlearnable.is_filled(fields[name]) and not unused.is_copy(fields[name], messages):
            raise unused.unseen(name, place)


def _is_plain(message: Message) -> bool:
    """Most messages are a user's or an assistant's text alone, and need no closer look."""
    is_text = len(message) == 2 and isinstance(message.get("content"), str)
    return is_text and _role(message) in ("user", "assistant")


def _role(message: Any) -> str | None:
    role = message.get("role") if isinstance(message, dict) else None
    return role if isinstance(role, str) else None


def _first_present(fields: Fields, *names: str) -> Any:
    """Returns the value of the first of these fields that has one, or None."""
    name = _first_name(fields, *names)
    return fields[name] if name else None


def _first_name(fields: Fields, *names: str) -> str | None:
    return next((name for name in names if name in fields and not is_missing(fields[name])), None)


def scalar_as_text(value: Any) -> Any:
    """Spells out a number or a truth value, as JSON and parquet may hold for an answer."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float):
        return format(Decimal(str(value)), "f")
    return value


def _no_messages(fields: Fields, place: str) -> BadRecord:
    """Says why no conversation was found in a record, by the fields that it does have."""
    requests = [name for name in (*REQUESTS, *LONE_REQUESTS) if name in fields]
    if _first_name(fields, *TURNS):
        why = "there is no list of messages"
    elif requests and is_missing(fields[requests[0]]):
        return BadRecord(f'{place}: "{requests[0]}" is empty. Fill it in, or remove the record.')
    elif isinstance(fields.get("contents"), list):
        why = 'this is Gemini\'s form ("contents" with "parts"), which isn\'t supported'
    else:
        why = f'there is no "messages", "instruction" or "prompt" among {str(list(fields))[:200]}'
    return BadRecord(f"{place}: {why}. A record looks like {FORMS}.")


def _undecodable(place: str) -> BadRecord:
    return BadRecord(
        f"{place}: a list of messages is stored as text, which is cut short or isn't valid "
        "JSON. Save the records as JSON Lines."
    )
