"""The fields of a record that change what should be learned, but that we can't learn from.

To drop one would teach the wrong thing, such as an empty reply in place of a tool call. So each
refuses its file by name, however few records have it. `records.py` calls these checks, with the
names of the fields in lower case.
"""

import re
from collections.abc import Iterable, Mapping
from math import isnan
from typing import Any

from nanochat_jax.data.messages import PART_TYPES, Message
from nanochat_jax.errors import UserError

Fields = Mapping[str, Any]

# These are refused for RL and evaluation too, since a prompt means something else without them.
TOOL_FIELDS = {
    *("tools", "functions", "tool_calls", "tool_call", "function_call", "function_calls"),
    *("toolcalls", "functioncall", "toolconfig", "tooluse", "toolresult"),  # from camelCase
}
TOOL_ROLES = {
    *("tool_call", "tool_calls", "tool_response", "tool_result", "observation", "ipython"),
    *("function_call", "function_response", "environment"),
}
MEDIA_FIELDS = {
    f"{medium}{ending}"
    for medium in ("image", "audio", "video")
    for ending in ("", "s", "_path", "_paths", "_url", "_urls", "_file", "_files")
}

# The rest matter only to SFT. In RL and evaluation a reward function may read them.
REASONING_FIELDS = {
    *("reasoning", "reasoning_content", "reasoning_details", "thinking", "thinking_blocks"),
    *("thought", "thoughts", "chain_of_thought", "cot", "complex_cot"),
}
# The second reply of a preference pair, and the first.
PAIRS = {
    "rejected": "chosen",
    "rejected_response": "chosen_response",
    "rejected_messages": "messages",
    "response_rejected": "response_chosen",
    "non_preferred_output": "preferred_output",
    "dispreferred": "preferred",
    "response_k": "response_j",
    "response_b": "response_a",
    "response_2": "response_1",
    "response2": "response1",
    "response_0": "response_1",
    "conversation_b": "conversation_a",
}
WEIGHTS = {"weight", "loss_weight", "sample_weight", "loss_scale", "loss_mask", "train"}
# Beside a whole conversation, "loss" is usually a measurement, and "training" a topic.
MESSAGE_WEIGHTS = WEIGHTS | {"loss", "training", "trainable", "learn", "train_on", "step_loss_mask"}
# For these 1 is the default, which exports write on every message.
ON_BY_DEFAULT = {"weight", "step_loss_mask"}
BAD_LABELS = {"-1", "-1.0", "bad", "undesirable", "rejected"}
# A true "mask" hides a message in some trainers, and selects it in others.
MASKS = {"mask", "train_detail", "training_detail"}

_SPELLED_NOTHING = ("", "[]", "{}", "null", "none", "nan", "false")


def refuse_tools_and_media(fields: Fields, place: str) -> None:
    """Refuses a record or a message that has pictures or sound, or tools in an unknown form."""
    role = fields.get("role")
    if isinstance(role, str) and role.replace("-", "_") in TOOL_ROLES:
        raise _tool_use(f'the role "{role}"', place)
    if name := _first_filled(fields, TOOL_FIELDS):
        raise _tool_use(f'"{name}"', place)
    for group in fields.values() if role else ():  # such as LangChain's "additional_kwargs"
        if isinstance(group, dict):
            calls = {key: value for key, value in group.items() if isinstance(value, dict | list)}
            if name := _first_filled(calls, TOOL_FIELDS):
                raise _tool_use(f'"{name}"', place)
    if name := _first_filled(fields, MEDIA_FIELDS):
        raise UserError(
            f'{place}: the model reads only text, so it wouldn\'t see "{name}". '
            "Remove such records, or that field if the text stands without it."
        )
    content = fields.get("content")
    for part in content if isinstance(content, list) else ():
        kind = part.get("type") if isinstance(part, dict) else None
        if isinstance(kind, str) and kind not in PART_TYPES["assistant"]:
            raise UserError(
                f'{place}: a part of the type "{kind}" isn\'t supported. '
                'Remove such records, or write those parts as "text".'
            )
        if isinstance(part, dict):
            named = {str(key).lower(): value for key, value in part.items()}
            refuse_tools_and_media(named | {"content": None}, place)


def refuse_preferences(fields: Fields, place: str) -> None:
    """Refuses a record that says which reply is better, or that its reply is a bad one."""
    if second := _first_filled(fields, PAIRS):
        raise UserError(
            f'{place}: this is a preference pair ("{PAIRS[second]}" and "{second}"), as for DPO, '
            "which isn't supported. To learn the better replies, keep only those, in "
            '"messages" or as the "completion" of a "prompt".'
        )
    for name in ("label", "kto_tag"):
        label = str(fields.get(name)).lower()
        # Outside KTO's own form, a label of 0 is as likely to be the number of a class.
        is_kto = name == "kto_tag" or "completion" in fields
        if label == "false" or (is_kto and (_truth(label) is False or label in BAD_LABELS)):
            raise UserError(
                f'{place}: "{name}" is {label}, which marks a bad reply, as for KTO. SFT would '
                "learn it. Keep only the good records, or remove the field if it means "
                "something else."
            )


def refuse_reasoning(fields: Fields, place: str) -> None:
    """Refuses a record or a message that keeps its reasoning apart from the reply."""
    name = _first_filled(fields, REASONING_FIELDS)
    if name and re.fullmatch(r"true|on|off|[\d.]+", str(fields[name]).lower()):
        name = None  # a setting or a score
    if fields.get("channel") == "analysis":  # OpenAI's Harmony format
        name = "channel"
    if name:
        raise UserError(
            f'{place}: the chat format has no place for the reasoning in "{name}". '
            "Write it into the reply to have it learned, or else remove it."
        )


def is_record_learned(fields: Fields, place: str) -> bool:
    """Returns what a record's own flags say. NeMo's "mask": "User" says what we do anyway."""
    if str(fields.get("mask")).lower() != "user":
        _refuse_masks(fields, MASKS, place)
    is_off = fields.get("loss") is False or fields.get("masked") is True
    return all(_flags(fields, WEIGHTS, place).values()) and not is_off


def is_message_learned(message: Message, place: str) -> bool:
    """Returns what a message's flags say. Only a whole reply can be turned on or off."""
    flags = _flags(message, MESSAGE_WEIGHTS, place)
    flags |= {name: not is_on for name, is_on in _flags(message, {"masked"}, place).items()}
    if message.get("role") != "assistant":
        if name := min((name for name in flags.keys() - ON_BY_DEFAULT if flags[name]), default=""):
            raise UserError(
                f"{place}: \"{name}\" asks to learn a message that isn't the assistant's, "
                "which SFT never does. Remove the field."
            )
        return True
    _refuse_masks(message, MASKS, place)
    is_learned = all(flags.values()) and message.get("label") is not False
    for part in message["content"] if isinstance(message.get("content"), list) else ():
        if isinstance(part, dict):
            part_flags = _flags(part, MESSAGE_WEIGHTS, place)
            _refuse_masks(part, [n for n in part_flags if part_flags[n] != is_learned], place)
    return is_learned


def is_missing(value: Any) -> bool:
    """Tables write a missing value as a null, an empty text, an empty list or NaN."""
    return value in (None, "", []) or (type(value) is float and isnan(value))


def is_filled(value: Any) -> bool:
    """Tells a real value from the nulls that Arrow fills a struct with, or that CSV spells out."""
    if isinstance(value, dict | list):
        return any(map(is_filled, value.values() if isinstance(value, dict) else value))
    return value is not None and str(value).strip().lower() not in _SPELLED_NOTHING


def _first_filled(fields: Fields, names: Iterable[str]) -> str | None:
    """Returns the name of one of these fields that holds anything."""
    return min((name for name in fields.keys() & names if is_filled(fields[name])), default=None)


def _flags(fields: Fields, names: set[str], place: str) -> dict[str, bool]:
    """Returns the truth of each of these fields that is given. A weight must be 0 or 1."""
    flags = {}
    for name in sorted(fields.keys() & names):
        value = fields[name]
        if is_missing(value) or str(value).lower() in ("nan", "null", "none"):
            continue
        truth = _truth(value)
        if truth is None:
            raise UserError(
                f'{place}: "{name}" is {value!r:.40}, but a reply is either learned (1) or not '
                "(0). Remove the field. To weigh a whole file, write --data FILE=WEIGHT."
            )
        flags[name] = truth
    return flags


def _truth(value: Any) -> bool | None:
    """Reads true, false, 1 or 0, however a table spells them. Anything else gives None."""
    text = str(value).strip().lower()
    try:
        return {0.0: False, 1.0: True}.get(float(text))
    except ValueError:
        return {"false": False, "true": True}.get(text)


def _refuse_masks(fields: Fields, names: Iterable[str], place: str) -> None:
    for name in sorted(fields.keys() & names):
        if not is_missing(fields[name]):
            raise UserError(
                f'{place}: the loss mask in "{name}" isn\'t supported. Remove it, '
                'and give "weight": 0 to each reply that isn\'t to be learned.'
            )


def _tool_use(subject: str, place: str) -> UserError:
    return UserError(
        f"{place}: {subject} is tool calling in a form that isn't supported. Write it as OpenAI "
        'does: with "tools", a reply\'s "tool_calls", and messages of the role "tool".'
    )
