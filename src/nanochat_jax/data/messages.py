"""What a message is, and the checks that a conversation must pass before it is rendered.

Tools are used in either of two forms. In OpenAI's, a reply has "tool_calls", and messages of the
role "tool" follow with the results. In nanochat's, calls and results are parts of one reply.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from nanochat_jax.data.tool_calls import Call, as_json, json_object, named_call
from nanochat_jax.errors import BadRecord
from nanochat_jax.files.text import is_unicode

# {"role": ..., "content": text or a list of {"type": ..., "text": ...}}
Message = dict[str, Any]

PART_TYPES = {
    "system": ("text",),
    "user": ("text",),
    "assistant": ("text", "python", "python_output"),
    "tool": ("text",),
}


class Rendered(NamedTuple):
    ids: list[int]
    supervised: list[bool]  # the loss mask: True for each token that the model is to learn


def check_messages(messages: Sequence[Any], place: str, needs_user: bool = True) -> None:
    """Refuses a conversation that can't be rendered. `place` says where it came from."""
    previous, unanswered = None, 0
    for number, message in enumerate(messages, 1):
        where = f"{place}, message {number}"
        check_message(message, where)
        if message["role"] == "system" and previous not in (None, "system"):
            raise BadRecord(f"{where}: a system message can only come first. Move it there.")
        if message["role"] == "tool" and not unanswered:
            raise BadRecord(f'{where}: a tool\'s result must follow a reply with "tool_calls".')
        unanswered = unanswered - 1 if message["role"] == "tool" else len(calls_of(message))
        previous = message["role"]
    if not messages or (needs_user and all(message["role"] != "user" for message in messages)):
        raise BadRecord(f"{place}: a conversation needs a message from the user.")


def check_message(message: Any, where: str) -> None:
    """Refuses a message with an unknown role, or content that its role may not have."""
    role = message.get("role") if isinstance(message, dict) else None
    if not isinstance(role, str) or role not in PART_TYPES:
        raise BadRecord(f"{where}: the role must be system, user, assistant or tool, not {role!r}.")
    try:
        has_calls = bool(calls_of(message))
    except (KeyError, TypeError, ValueError, AttributeError):
        raise BadRecord(
            f'{where}: each of a reply\'s "tool_calls" needs a "function", with a "name" and a '
            'JSON object of "arguments".'
        ) from None
    is_only_calls = has_calls and message.get("content") is None
    if not (isinstance(message.get("content"), str | list) or is_only_calls):
        raise BadRecord(f"{where}: the content must be text or a list of parts.")
    for part in parts_of(message):
        is_known = isinstance(part, dict) and part.get("type") in PART_TYPES[role]
        if not (is_known and isinstance(part.get("text"), str)):
            types = " or ".join(PART_TYPES[role])
            raise BadRecord(f'{where}: each part needs a "text", and the "type" {types}.')
        if not is_unicode(part["text"]):
            raise BadRecord(f"{where}: the text has half a surrogate pair. Remove it.")


def parts_of(message: Message) -> list[dict[str, str]]:
    """Returns a message's content as a list of parts, even if it is plain text."""
    content = message.get("content")
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def text_of(message: Message) -> str:
    """Returns the text of all of a message's parts."""
    return "".join(part["text"] for part in parts_of(message))


def calls_of(message: Message) -> list[Call]:
    """Returns a message's "tool_calls". Their arguments may be JSON text, or decoded already."""
    calls = []
    for item in message.get("tool_calls") or ():
        function = item.get("function") or item
        name, arguments = function["name"], function.get("arguments") or "{}"
        arguments = json_object(arguments if isinstance(arguments, str) else as_json(arguments))
        is_named = isinstance(name, str) and name and is_unicode(name)
        if message["role"] != "assistant" or not is_named or arguments is None:
            raise ValueError("not a call")
        calls.append(Call(name, arguments))
    return calls


def results_of(messages: Sequence[Message], index: int) -> list[Message | None]:
    """Returns the result of each call of a reply: by their ids if all match, or else in order."""
    results: list[Message] = []
    for message in messages[index + 1 :]:
        if message["role"] != "tool":
            break
        results.append(message)
    ids = [str(item.get("id")) for item in messages[index].get("tool_calls") or ()]
    by_id = {str(result.get("tool_call_id")): result for result in results}
    if len(set(ids)) == len(ids) and len(by_id) == len(results) and by_id.keys() <= set(ids):
        return [by_id.get(number) for number in ids]
    return [*results, *[None] * (len(ids) - len(results))]


def with_tool_messages(messages: Sequence[Message]) -> list[Message]:
    """Returns a conversation in OpenAI's form, with plain text as each content."""
    turns: list[Message] = []
    for index, message in enumerate(messages):
        if message["role"] == "tool":  # it has come with its call
            continue
        empty: Message = {key: message[key] for key in ("role", "weight") if key in message}
        empty["content"] = ""
        turns.append(dict(empty))
        for part in parts_of(message):
            if part["type"] == "python_output":
                turns.append({"role": "tool", "content": part["text"]})
                continue
            if turns[-1]["role"] == "tool":
                turns.append(dict(empty))
            if part["type"] == "python":
                turns[-1].setdefault("tool_calls", []).append(named_call(part["text"]).as_openai())
            else:
                turns[-1]["content"] += part["text"]
        if calls := calls_of(message):
            if turns[-1]["role"] == "tool":
                turns.append(dict(empty))
            turns[-1].setdefault("tool_calls", []).extend(call.as_openai() for call in calls)
            results = filter(None, results_of(messages, index))
            turns += [{"role": "tool", "content": text_of(result)} for result in results]
    return turns
