"""Reads conversations from records, in the forms that people keep them in.

Those are OpenAI's "messages", ShareGPT's "conversations", Alpaca's "instruction" and "output", and
a plain prompt with its answer. All become the messages of `chat_format.py`.

A record with a fault raises a `BadRecord`, and a few of those are left out. A record whose meaning
we would lose refuses the whole file, which `unlearnable.py` sees to.
"""

import ast
import json
import re
from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

from nanochat_jax.data import unlearnable
from nanochat_jax.data.chat_format import Message, check_messages, text_of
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
REPLIES = ("output", "response", "completion", "answer")
# What a reply depends on. SFT refuses one of these that the conversation doesn't show.
GROUNDS = {"input", "context", "contexts", "passage", "documents", "history", "system_message"}
ROLES = {
    "human": "user",
    "developer": "system",
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model"), "assistant"),
}
TEXT_PARTS = ("input_text", "output_text", "refusal")  # OpenAI's other names for text
PROSE_CHARACTERS = 100  # a shorter field is taken for metadata

_LIST_OF_OBJECTS = re.compile(r"\s*+\[\s*+\{")
_ROLE_AS_TEXT = re.compile(
    r"""["'](role|from)["']\s*:\s*["'](system|user|human|assistant|gpt)["']""", re.IGNORECASE
)
_STRING_OR_GAP = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")|(?<=\})\s+(?=\{)""")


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
    empty = 0
    for file in files:
        for place, record in read_records(file, known=(*REQUESTS, *TURNS), lenient=True, note=note):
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
    unlearnable.refuse_tools_and_media(fields, place)
    turns = _listed_turns(fields, place)
    is_listed = turns is not None
    has_a_prompt = is_listed or _first_present(fields, *REQUESTS) is not None
    if for_sft or not has_a_prompt:
        _refuse_preferences(fields, turns, place)
    messages = [_as_message(turn) for turn in turns or _alpaca_turns(fields, place)]

    system_text = _first_present(fields, "system", "system_prompt")
    system = {"role": "system", "content": system_text}
    if system_text and messages[:1] != [system]:
        messages.insert(0, system)
    if _role(messages[-1]) == "user":
        messages += _reply_messages(_first_present(fields, *REPLIES), messages, is_listed, place)
    elif for_sft and _first_present(fields, *TURNS) is None:
        completion = _reply_messages(_first_present(fields, "completion"), messages, True, place)
        if completion not in ([], messages[-1:]):
            raise UserError(
                f"{place}: the prompt doesn't end with the user's message, so \"completion\" "
                "wouldn't be learned. Move what follows that message into it."
            )

    # Refusals come before faults: a tool call has no content, and isn't to be left out for that.
    for number, message in enumerate(messages, 1):
        if isinstance(message, dict) and not _is_plain(message):
            where = f"{place}, message {number}"
            unlearnable.refuse_tools_and_media(message, where)
            if for_sft:
                unlearnable.refuse_reasoning(message, where)
                if not unlearnable.is_message_learned(message, where):
                    message["weight"] = 0
    check_messages(messages, place)
    if not any(text_of(message).strip() for message in messages):
        raise BadRecord(f"{place}: the conversation has no text.")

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


def unused_prose(record: Any, messages: list[Message]) -> Iterator[str]:
    """Yields the names of fields that we don't know, whose text is too long to be metadata."""
    for name, value in fields_of(record).items():
        is_long = isinstance(value, str) and len(value) >= PROSE_CHARACTERS
        is_prose = is_long and " " in value and value[0] not in "[{"
        is_unused = is_prose and name not in (*TURNS, *REQUESTS) and not _is_shown(value, messages)
        if is_unused or (name in unlearnable.PAIRS and unlearnable.is_filled(value)):
            yield name


def fields_of(record: Any) -> dict[str, Any]:
    """Returns a record's fields by their names in lower case. A bare list is its messages."""
    if isinstance(record, dict):
        return {str(key).strip().lower(): value for key, value in record.items()}
    return {"messages": record}


def _listed_turns(fields: Fields, place: str) -> list[Any] | None:
    """Returns the record's list of messages, or None if it has none."""
    turns = _first_present(fields, *TURNS)
    if turns is not None:
        turns = _decoded(turns)
        if not isinstance(turns, list) or not turns:
            raise _no_messages(place)
        return turns
    request = _first_present(fields, *REQUESTS)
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
    if _first_present(fields, *REQUESTS) is None:
        if any(fields.get(name) == [] for name in TURNS):
            raise BadRecord(f"{place}: a conversation needs a message from the user.")
        raise _no_messages(place)
    for name in ("choices", "options"):
        if _first_present(fields, name):
            raise _unseen(name, place)
    history = _decoded(_first_present(fields, "history") or [])
    is_pairs = isinstance(history, list) and all(
        isinstance(pair, list | tuple) and len(pair) == 2 for pair in history
    )
    if not is_pairs:
        raise UserError(f'{place}: "history" must be a list of [request, reply] pairs.')

    pieces = []
    for name in (*REQUESTS, "input", "context"):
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
        if turns and _role(turns[0]) in {"assistant", *unlearnable.TOOL_ROLES}:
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
    value = _decoded(text)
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


def _decoded(value: Any) -> Any:
    """Returns what a text spells in JSON or as a Python literal, and anything else as it is."""
    if not (isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
        return value
    try:
        return json.loads(value, strict=False)
    except (ValueError, RecursionError):
        pass
    # pandas writes a list to CSV as Python or NumPy prints it, and NumPy leaves out the commas.
    literal = _STRING_OR_GAP.sub(lambda match: match[1] or ", ", value.strip())
    try:
        return ast.literal_eval(literal)  # it reads constants, and runs nothing
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return value


def _as_message(turn: Any) -> Any:
    """Puts a turn into our form, if it can. `check_messages` refuses what is left."""
    turn = _decoded(turn)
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
    if isinstance(message.get("content"), list):
        message["content"] = [_as_part(part) for part in message["content"]]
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
    if not (turns and turns == _decoded(fields.get("chosen"))):
        unlearnable.refuse_preferences(fields, place)


def _refuse_unseen(fields: Fields, messages: list[Message], is_listed: bool, place: str) -> None:
    """Refuses a field that belongs in the conversation, and that its form has no place for."""
    names = GROUNDS if is_listed else GROUNDS - {"input", "context", "history"}
    for name in sorted(fields.keys() & names):
        if unlearnable.is_filled(fields[name]) and not _is_shown(fields[name], messages):
            raise _unseen(name, place)


def _is_shown(value: Any, messages: list[Message]) -> bool:
    """Tells whether a text stands in the conversation, whatever its spacing."""
    shown = " ".join(" ".join(map(text_of, messages)).split())
    texts = value if isinstance(value, list) else [value]
    return all(" ".join(str(text).split()) in shown for text in texts)


def _is_plain(message: Message) -> bool:
    """Most messages are a user's or an assistant's text alone, and need no closer look."""
    is_text = len(message) == 2 and isinstance(message.get("content"), str)
    return is_text and _role(message) in ("user", "assistant")


def _role(message: Any) -> str | None:
    role = message.get("role") if isinstance(message, dict) else None
    return role if isinstance(role, str) else None


def _first_present(fields: Fields, *names: str) -> Any:
    """Returns the value of the first of these fields that has one, or None."""
    for name in names:
        if name in fields and not is_missing(fields[name]):
            return fields[name]
    return None


def scalar_as_text(value: Any) -> Any:
    """Spells out a number or a truth value, as JSON and parquet may hold for an answer."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float):
        return format(Decimal(str(value)), "f")
    return value


def _no_messages(place: str) -> BadRecord:
    return BadRecord(f"{place}: there is no list of messages. A record looks like {FORMS}.")


def _undecodable(place: str) -> BadRecord:
    return BadRecord(
        f"{place}: a list of messages is stored as text, which is cut short or isn't valid "
        "JSON. Save the records as JSON Lines."
    )


def _unseen(name: str, place: str) -> UserError:
    return UserError(
        f'{place}: the model wouldn\'t see "{name}". Write it into the prompt, or remove it.'
    )
