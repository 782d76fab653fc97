"""Converts OpenAI's messages to our chat format."""

from typing import Any

from nanochat_jax.data.messages import Message, check_message
from nanochat_jax.data.tool_calls import json_object
from nanochat_jax.server.middleware import Failure

ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}


def from_openai(messages: list[dict[str, Any]]) -> list[Message]:
    """Returns a checked conversation. System messages come first, where a model knows them."""
    converted = []
    unanswered = 0
    for number, message in enumerate(messages, 1):
        where = f"messages, message {number}"
        converted.append(_convert(message, where))
        if converted[-1]["role"] == "tool":
            if not unanswered:
                problem = f"{where}: a tool's result must follow a call."
                raise Failure(400, problem, param="messages")
            unanswered -= 1
        elif converted[-1]["role"] != "system":
            unanswered = len(converted[-1].get("tool_calls", ()))
    return sorted(converted, key=lambda message: message["role"] != "system")


def _convert(message: dict[str, Any], where: str) -> Message:
    role = message.get("role")
    if not isinstance(role, str) or role not in ROLES:
        raise Failure(
            400, f"{where}: the role must be one of {', '.join(ROLES)}.", param="messages"
        )
    if message.get("audio"):
        raise _unsupported("audio", where)
    content = _content(message)
    if isinstance(content, str):
        content = [content]
    if not isinstance(content, list):
        problem = f"{where}: the content must be text or a list of parts."
        raise Failure(400, problem, param="messages")
    converted: Message = {"role": ROLES[role], "content": [_part(part, where) for part in content]}
    if calls := _calls(message, where):
        converted["tool_calls"] = calls
    if "tool_call_id" in message:
        converted["tool_call_id"] = message["tool_call_id"]
    check_message(converted, where)
    return converted


def _content(message: dict[str, Any]) -> Any:
    content = message.get("content")
    if ROLES[message["role"]] in ("assistant", "tool") and content in (None, ""):
        content = message.get("refusal") or ""
    # A reply of ours that comes back keeps its calculator calls, unless its text was edited.
    parts = message.get("parts")
    if isinstance(parts, list) and all(isinstance(part, dict) for part in parts):
        prose = "".join(str(part.get("text")) for part in parts if part.get("type") == "text")
        if prose == content:
            return parts
    return content


def _part(part: Any, where: str) -> dict[str, Any]:
    if not isinstance(part, dict):
        return {"type": "text", "text": part}
    kind = part.get("type")
    if kind == "refusal":
        return {"type": "text", "text": part.get("refusal")}
    if kind in ("image_url", "input_audio", "file"):
        raise _unsupported(f"a part of type {kind}", where)
    return part


def _calls(message: dict[str, Any], where: str) -> list[dict[str, Any]]:
    """Returns an earlier reply's calls. What isn't a JSON object becomes the argument "input"."""
    calls = message.get("tool_calls") or []
    if message.get("function_call"):
        calls = [{"function": message["function_call"]}]
    converted = []
    try:
        for call in calls:
            function = call["function"] if "function" in call else call["custom"]
            arguments = function["arguments"] if "function" in call else function["input"]
            if isinstance(arguments, str) and arguments and json_object(arguments) is None:
                arguments = {"input": arguments}
            function = {"name": function["name"], "arguments": arguments}
            converted.append({"id": call.get("id"), "function": function})
    except (KeyError, TypeError):
        problem = f"{where}: each of tool_calls needs a function, with a name and arguments."
        raise Failure(400, problem, param="messages") from None
    return converted


def _unsupported(what: str, where: str) -> Failure:
    problem = f"{where}: {what} isn't supported. Remove it."
    return Failure(400, problem, "unsupported_parameter", "messages")
