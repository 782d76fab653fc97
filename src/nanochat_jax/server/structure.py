"""Turns a chat request's `response_format`, `tools` and `tool_choice` into a grammar to follow."""

from typing import Any, NamedTuple

from nanochat_jax.data.tokenizer import Tokenizer
from nanochat_jax.data.tool_calls import Tool, checked_tools, names_of
from nanochat_jax.errors import UserError
from nanochat_jax.inference.grammar import ANY_OBJECT, Schema, matcher_for, schema_fault
from nanochat_jax.inference.tools import CALCULATOR, Toolbox
from nanochat_jax.server.middleware import Failure
from nanochat_jax.server.schemas import ChatRequest


class Structure(NamedTuple):
    listed: tuple[Tool, ...]  # in the prompt
    toolbox: Toolbox | None
    matcher: Any  # None: the reply may be any text


def structure_of(body: ChatRequest, tokenizer: Tokenizer) -> Structure:
    """The client runs its own tools, so a call ends the reply. With none, the calculator is on."""
    schema = _schema(body.response_format)
    listed = _checked(body.tools, "tools")
    allowed, must_call = _choice(body.tool_choice, listed)
    if not allowed and schema is None:
        return Structure((), CALCULATOR, None)
    is_named = isinstance(body.tool_choice, dict) and "function" in body.tool_choice
    may_call_many = body.parallel_tool_calls and not is_named
    try:
        matcher = matcher_for(tokenizer, schema, allowed, must_call, may_call_many)
    except UserError as error:
        field = "tools" if allowed and not (schema and schema_fault(schema)) else "response_format"
        raise Failure(400, f"{field}: {error}", param=field) from None
    if not allowed:
        return Structure((), None, matcher)
    return Structure(listed, Toolbox(elsewhere=frozenset(names_of(allowed))), matcher)


def _checked(tools: list[Any], field: str) -> tuple[Tool, ...]:
    try:
        return checked_tools(tools, field)
    except UserError as error:
        raise Failure(400, str(error), param=field) from None


def _schema(response_format: dict[str, Any] | None) -> Schema | None:
    match response_format:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object", "schema": dict(schema)}:  # llama.cpp's form
            return schema
        case {"type": "json_object"}:
            return ANY_OBJECT
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
    raise Failure(
        400,
        'response_format must be {"type": "json_object"}, or {"type": "json_schema", '
        '"json_schema": {"name": NAME, "schema": SCHEMA}}.',
        param="response_format",
    )


def _choice(choice: Any, tools: tuple[Tool, ...]) -> tuple[list[Tool], bool]:
    """Returns the tools that may be called, and whether one must be."""
    names, must_call = names_of(tools), choice != "auto"
    match choice:
        case "none":
            return [], False
        case "auto" | "required":
            pass
        case {"type": "function", "function": {"name": str(name)}}:
            names = [name]
        case {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(allowed)}}:
            names, must_call = names_of(_checked(allowed, "tool_choice")), mode == "required"
        case _:
            message = 'tool_choice must be "none", "auto" or "required", or name a function.'
            raise Failure(400, message, param="tool_choice")
    if not set(names) <= set(names_of(tools)) or (must_call and not names):
        raise Failure(400, "tool_choice asks for a tool that isn't in tools.", param="tool_choice")
    return [tool for tool in tools if tool["function"]["name"] in names], must_call
