"""Tools and their calls as data: OpenAI's form of them, and the forms in which models write them.

Inside a reply, a call is a part of the type "python" that reads `name({"a": 1})`, or else a sum for
the calculator. That is also what our own models write. An imported model writes a `CallSyntax`.
"""

import ast
import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from nanochat_jax.errors import UserError
from nanochat_jax.files.text import is_unicode

# {"type": "function", "function": {"name": ..., "description": ..., "parameters": a JSON schema}}
Tool = dict[str, Any]

CALCULATOR_NAME = "calculator"  # where a call must have a name. Its one argument is "expression"
NAME = re.compile(r"[A-Za-z0-9_.-]+")
_CALL = re.compile(rf"\s*({NAME.pattern})\((.*)\)\s*", re.DOTALL)


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]
    positional: tuple[Any, ...] = ()  # only in a call that is written as Python

    def __str__(self) -> str:
        return f"{self.name}({as_json(self.arguments)})"

    def as_openai(self) -> dict[str, Any]:
        """Returns an item of "tool_calls", with decoded arguments, as templates take it."""
        return {"type": "function", "function": {"name": self.name, "arguments": self.arguments}}


class CallSyntax(NamedTuple):
    """How a model writes a call in its text: as a JSON object between two marks."""

    start: str
    end: str  # without marks, the object is the whole reply
    key: str  # of the arguments

    def around(self, name: str) -> tuple[str, str]:
        """Returns what follows the opening mark up to the arguments, and what follows those."""
        gap = "\n" if self.start else ""
        return f'{gap}{{"name": {as_json(name)}, "{self.key}": ', f"}}{gap}{self.end}"

    def write(self, call: Call) -> str:
        before, after = self.around(call.name)
        return self.start + before + as_json(call.arguments) + after

    def read(self, text: str) -> Call | None:
        """Returns the call in the text between the marks, if it is one."""
        fields = json_object(text) or {}
        name, arguments = fields.get("name"), fields.get(self.key, {})
        return Call(name, arguments) if type(name) is str and type(arguments) is dict else None


HERMES = CallSyntax("<tool_call>", "</tool_call>", "arguments")  # Qwen's too
LLAMA_3 = CallSyntax("", "", "parameters")


def parse_call(text: str) -> Call | None:
    """Reads `name({"a": 1})`, or `name(1, b=2)` with constants. Nothing is run."""
    if not (match := _CALL.fullmatch(text)):
        return None
    if (arguments := json_object(match[2])) is not None:
        return Call(match[1], arguments)
    try:
        node = ast.parse(f"f({match[2]})", mode="eval").body
        if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Name)):
            return None
        named = {str(word.arg): ast.literal_eval(word.value) for word in node.keywords}
        call = Call(match[1], named, tuple(map(ast.literal_eval, node.args)))
        return call if is_unicode(as_json(call)) else None
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return None


def named_call(text: str) -> Call:
    """Returns any part of the type "python" as a call with a name and named arguments."""
    call = parse_call(text)
    return call if call and not call.positional else Call(CALCULATOR_NAME, {"expression": text})


def checked_tools(tools: Any, place: str) -> tuple[Tool, ...]:
    """Checks a list of tools. Each may also be its "function" alone, as in OpenAI's older form."""
    if not isinstance(tools, list):
        raise UserError(f"{place}: the tools must be a list.")
    checked: dict[str, Tool] = {}
    for number, tool in enumerate(tools, 1):
        where = f"{place}, tool {number}"
        if not isinstance(tool, dict) or tool.get("type") not in (None, "function"):
            raise UserError(f'{where}: only tools of the type "function" are supported.')
        function = tool.get("function") or {k: v for k, v in tool.items() if k != "type"}
        name = function.get("name") if isinstance(function, dict) else None
        if not (isinstance(name, str) and NAME.fullmatch(name)) or name in checked:
            raise UserError(f'{where}: give it a "name" of its own, of letters, digits and _ . -')
        try:
            function = _without_nulls(function)
        except RecursionError:
            raise UserError(f"{where}: it is nested too deeply. Flatten it.") from None
        parameters = function.get("parameters", {})
        is_sound = (
            isinstance(function.get("description", ""), str)
            and isinstance(parameters, dict)
            and isinstance(parameters.get("properties", {}), dict)
            and isinstance(parameters.get("required", []), list)
            and is_unicode(as_json(function))
        )
        if not is_sound:
            raise UserError(f'{where}: "description" must be text, and "parameters" a JSON schema.')
        checked[name] = {"type": "function", "function": function}
    return tuple(checked.values())


def names_of(tools: Sequence[Tool]) -> list[str]:
    return [tool["function"]["name"] for tool in tools]


def signature(tool: Tool) -> str:
    """Describes a tool in few tokens, for our own models: `add(a: integer, b?: number): Adds.`"""
    function = tool["function"]
    parameters = function.get("parameters", {})
    listed = []
    for name, schema in parameters.get("properties", {}).items():
        is_plain = isinstance(schema, dict) and list(schema) == ["type"]
        kind = schema["type"] if is_plain and isinstance(schema["type"], str) else as_json(schema)
        listed.append(f"{name}{'' if name in parameters.get('required', ()) else '?'}: {kind}")
    text = f"{function['name']}({', '.join(listed)})"
    if parameters.get("$defs"):
        text += " with $defs " + as_json(parameters["$defs"])
    return f"{text}: {function['description']}" if function.get("description") else text


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def json_object(text: str) -> dict[str, Any] | None:
    """Returns the object that a text spells, or None if it spells anything else."""
    try:
        value = json.loads(text)
        return value if isinstance(value, dict) and is_unicode(as_json(value)) else None
    except (ValueError, RecursionError):
        return None


def _without_nulls(value: Any) -> Any:
    """Arrow gives each tool the keys of all others, as nulls. A schema's own null values stay."""
    if not isinstance(value, dict):
        return value
    return {
        key: inner if key in ("const", "default") else _without_nulls(inner)
        for key, inner in value.items()
        if inner is not None or key in ("const", "default")
    }
