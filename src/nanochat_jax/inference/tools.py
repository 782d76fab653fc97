"""The tools that answer a model's calls: the calculator, and the functions in a user's file.

A model only ever chooses a function and its arguments. Nothing that it writes is executed.
"""

import functools
import inspect
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nanochat_jax.data.tool_calls import CALCULATOR_NAME, Call, Tool, parse_call
from nanochat_jax.errors import UserError, first_line, require
from nanochat_jax.files.usercode import blamed_on, run_source
from nanochat_jax.inference.calculator import calculate
from nanochat_jax.runtime.console import printable, say_once


@dataclass(frozen=True)
class Toolbox:
    """The calculator is always in it."""

    functions: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    listed: tuple[Tool, ...] = ()  # the functions, as the model is told of them
    source: bytes = b""  # of their file
    # The names of tools that someone else runs, such as an API's client. A call ends the reply.
    elsewhere: frozenset[str] = frozenset()

    def knows(self, name: str) -> bool:
        return name in (CALCULATOR_NAME, *self.functions, *self.elsewhere)

    def runs_elsewhere(self, text: str) -> bool:
        call = parse_call(text)
        return call is not None and call.name in self.elsewhere

    def read(self, text: str) -> Call:
        """Returns a call with every argument by its name. All else is meant for the calculator."""
        call = parse_call(text)
        if call is None:
            return Call(CALCULATOR_NAME, {"expression": text})
        if call.name in self.functions:
            names = inspect.signature(self.functions[call.name]).parameters
            return Call(call.name, dict(zip(names, call.positional, strict=False)) | call.arguments)
        return call

    def answer(self, text: str) -> str | None:
        """Returns the result of a call, or None if no tool takes it."""
        call = parse_call(text)
        if call and call.name in self.functions:
            return self._run(call)
        if call and call.name == CALCULATOR_NAME:
            return self.answer(str(call.arguments.get("expression")))
        return calculate(text)

    def _run(self, call: Call) -> str:
        """A failure is the model's to read, since its arguments may be to blame."""
        from pydantic import ValidationError

        try:
            value = self.functions[call.name](*call.positional, **call.arguments)
            value = list(value) if inspect.isgenerator(value) else value
            if isinstance(value, str) and value:
                result = value
            else:
                result = json.dumps(value, ensure_ascii=False, default=str)
        except ValidationError as error:
            fault = error.errors()[0]
            result = f"Error: {'.'.join(map(str, fault['loc']))}: {fault['msg']}"
        except (Exception, SystemExit) as error:
            kind = type(error).__name__
            say_once(printable(f"Note: The tool {call.name} raised {kind}. The model is told so."))
            result = f"Error: {kind}: {first_line(error)}"
        return result.encode(errors="replace").decode()


CALCULATOR = Toolbox()


def load_tools(path: Path | None) -> Toolbox:
    """Runs a user's file. Each function that it defines is a tool, unless its name starts with _.

    The model is told a function's name, its docstring and the types of its parameters.
    """
    if path is None:
        return CALCULATOR
    from pydantic import TypeAdapter, validate_call

    require(path.is_file(), f"{path} is not a file. --tools takes one Python file.")
    source = path.read_bytes()
    names = run_source(source, path)
    functions, listed = {}, []
    for name, value in names.items():
        plain = inspect.unwrap(value) if callable(value) else value  # under any decorator
        is_own = inspect.isfunction(plain) and plain.__module__ == names["__name__"]
        if not is_own or name.startswith("_") or name in ("main", "reward"):
            continue
        kinds = {parameter.kind.name for parameter in inspect.signature(plain).parameters.values()}
        if inspect.iscoroutinefunction(plain) or kinds - {"POSITIONAL_OR_KEYWORD", "KEYWORD_ONLY"}:
            raise UserError(
                f"{path}, line {plain.__code__.co_firstlineno}: a tool must be a plain function "
                f"with named parameters. Change {name}, or start its name with _."
            )
        with blamed_on(path):
            functions[name] = validate_call(_as_plain(value))
            parameters = TypeAdapter(_as_plain(value)).json_schema()  # type: ignore[arg-type]
        for schema in parameters["properties"].values():
            schema.pop("title", None)
        parameters.pop("additionalProperties", None)
        function = {"name": name, "description": inspect.getdoc(plain) or ""}
        listed.append({"type": "function", "function": function | {"parameters": parameters}})
    require(bool(functions), f"{path} defines no function. See examples/tools.py.")
    return Toolbox(functions, tuple(listed), source)


def _as_plain(function: Callable[..., Any]) -> Callable[..., Any]:
    """pydantic takes only true functions, which a decorator such as `cache` doesn't return."""

    @functools.wraps(function)
    def call(*arguments: Any, **named: Any) -> Any:
        return function(*arguments, **named)

    return call
