"""Finds the fields of a record whose content doesn't stand in its conversation.

No list of names covers what people call a schema, a choice or a mask. So whatever `records.py`
neither reads nor refuses is named to the user, who knows what it means.
"""

import re
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

from nanochat_jax.data import unlearnable
from nanochat_jax.data.json_records import decode_cell
from nanochat_jax.data.messages import Message, text_of
from nanochat_jax.data.unlearnable import Fields, is_filled, is_missing
from nanochat_jax.errors import UserError
from nanochat_jax.runtime.console import say_once

# A field whose name ends in one of these words is mentioned, but isn't worth a warning.
METADATA = re.compile(
    r"(.*[ _.])?(u?u?id|idx|index|source|dataset|split|category|topic|domain|subject|language|lang"
    r"|licen[cs]e|url|author|model|score|date|timestamp)"
)
OF_A_MESSAGE = {
    "role",
    "content",
    "masked",
    "tool_calls",
    "tool_call_id",
    *unlearnable.MESSAGE_WEIGHTS,
}
MOST_NAMES = 100  # since a file may have other names in every record


class UnusedFields:
    """Gathers the names of a source's unused fields, as its records go by."""

    def __init__(self) -> None:
        self._names: set[str] = set()

    def add(self, fields: Fields, used: Container[str | None], messages: Sequence[Message]) -> None:
        """`fields` are a record's own, of which the `used` ones have made the `messages`."""
        others = [item for item in fields.items() if item[0] not in used]
        others += [
            (name, value)
            for turn in messages
            for name, value in turn.items()
            if name not in OF_A_MESSAGE and (turn["role"], name) != ("tool", "name")
        ]
        for name, value in others:
            is_new = name not in self._names and len(self._names) < MOST_NAMES
            # A false may be a mask or a verdict, so it counts as filled here.
            if is_new and (value is False or is_filled(value)) and not is_copy(value, messages):
                self._names.add(name)

    def report(self, source: object, warn: Callable[[str], object]) -> None:
        metadata = set(filter(METADATA.fullmatch, self._names))
        if metadata:
            say_once(f"{source} has metadata that is ignored: {_listed(metadata)}.")
        if others := self._names - metadata:
            warn(
                f"{source} has fields that aren't trained on: {_listed(others)}. If a reply "
                "depends on one, write it into the conversation. If one marks bad replies, "
                "remove those."
            )


def refuse_lettered_choices(fields: Fields, messages: list[Message], place: str) -> None:
    """Refuses an answer such as B, if it points to a field such as "option_b" that isn't shown."""
    letter = text_of(messages[-1]).strip("(). ").lower()
    if letter in ("a", "b", "c", "d", "e"):
        for stem in sorted(name[:-1] for name in fields if name.endswith(letter)):
            choices = [fields.get(stem + "a"), fields.get(stem + "b")]
            if not any(map(is_missing, choices)) and not _is_shown(choices, messages[:-1]):
                raise unseen(f'{stem}a" and "{stem}b', place)


def without_copies(fields: Fields, messages: list[Any]) -> dict[str, Any]:
    """Drops tools and reasoning that are written into the text too, since nothing is lost then."""
    names = fields.keys() & (unlearnable.TOOL_FIELDS | unlearnable.REASONING_FIELDS)
    copies = {name for name in names if is_copy(fields[name], messages)}
    return {name: value for name, value in fields.items() if name not in copies}


def is_copy(value: Any, messages: Sequence[Any]) -> bool:
    """Tells whether a value stands in the messages, as it is or as the JSON that it spells."""
    return _is_shown(value, messages) or _is_shown(decode_cell(value), messages)


def unseen(name: str, place: str) -> UserError:
    return UserError(
        f'{place}: the model wouldn\'t see "{name}". Write it into the prompt, or remove it.'
    )


def _is_shown(value: Any, messages: Sequence[Any]) -> bool:
    """Tells whether each text in a value stands in the messages, whatever its spacing."""
    contents = [message.get("content") for message in messages if isinstance(message, dict)]
    shown = " ".join(" ".join(_texts(contents)).split())
    return all(" ".join(text.split()) in shown for text in _texts(value))


def _texts(value: Any) -> Iterator[str]:
    """Yields a value's keys, texts and numbers, but not what labels a message or a part."""
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, dict) and item.keys() & {"content", "text", "value"}:
            item = [item[key] for key in item if key not in ("role", "from", "type")]
        elif isinstance(item, dict):
            item = [[key, inner] for key, inner in item.items() if inner is not None]
        if isinstance(item, list):
            pending += reversed(item)
        elif item is not None:
            yield str(item).lower()


def _listed(names: set[str]) -> str:
    return ", ".join(f'"{name:.60}"' for name in sorted(names))
