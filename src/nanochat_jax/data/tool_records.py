"""Reads tool use from a record: OpenAI's "tools", "tool_calls" and messages of the role "tool".

Its older "functions", "function_call" and the role "function" are read too. Any other form of tool
use is refused by `unlearnable.py`.
"""

from typing import Any

from nanochat_jax.data import unused
from nanochat_jax.data.json_records import decode_cell
from nanochat_jax.data.messages import Message
from nanochat_jax.data.tool_calls import Tool, checked_tools
from nanochat_jax.data.unlearnable import Fields, is_filled

LISTS = ("tools", "functions")


def tools_of(fields: Fields, messages: list[Any], place: str) -> tuple[Tool, ...]:
    """Returns the tools that a record lists, unless its messages spell them out already."""
    for name in LISTS:
        if is_filled(fields.get(name)) and not unused.is_copy(fields[name], messages):
            return checked_tools(decode_cell(fields[name]), place)
    return ()


def with_calls(message: Message) -> Message:
    """Returns a message with its calls as a list in "tool_calls", or without that field."""
    message = dict(message)
    if message.get("role") == "function":
        message["role"] = "tool"
    calls, single = message.pop("tool_calls", None), message.pop("function_call", None)
    if is_filled(calls) and not unused.is_copy(calls, [message]):
        message["tool_calls"] = decode_cell(calls)
    elif is_filled(single) and not unused.is_copy(single, [message]):
        message["tool_calls"] = [{"function": decode_cell(single)}]
    return message


def drop_foreign_arguments(messages: list[Message], tools: tuple[Tool, ...]) -> None:
    """Arrow gives each call the arguments of all other tools, as nulls."""
    parameters = {
        tool["function"]["name"]: tool["function"].get("parameters", {}).get("properties", {})
        for tool in tools
    }
    for call in (call for message in messages for call in message.get("tool_calls", ())):
        function = call.get("function") or call
        known, arguments = parameters.get(function["name"]), function.get("arguments")
        if known is not None and isinstance(arguments, dict):
            function["arguments"] = {
                name: value
                for name, value in arguments.items()
                if value is not None or name in known
            }
