"""An imported model's own chat template, which is Jinja code, and so runs in Jinja's sandbox.

A template only writes text. Where its replies end, and how it writes a tool call, is found by
giving it small conversations. One that knows no tools gets them as text, in Hermes' format.
"""

import copy
import functools
import json
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any, NoReturn

from nanochat_jax.data.messages import Message, Rendered, calls_of, text_of, with_tool_messages
from nanochat_jax.data.tool_calls import HERMES, LLAMA_3, Call, CallSyntax, Tool, as_json
from nanochat_jax.errors import BadRecord, first_line

if TYPE_CHECKING:
    from nanochat_jax.data.imported_tokenizer import ImportedTokenizer

HERE = "\ud802"  # marks a place in a message. No valid text has it
QUESTION = {"role": "user", "content": "Hello."}
TOOLS_AS_TEXT = """You can call these functions:
<tools>
{tools}
</tools>

To call one, write its name and its arguments as JSON, in this form:
<tool_call>
{{"name": "NAME", "arguments": {{"ARGUMENT": "VALUE"}}}}
</tool_call>"""


class ChatTemplate:
    def __init__(self, tokenizer: "ImportedTokenizer") -> None:
        self._tokenizer = tokenizer
        self._template = _compiled(tokenizer.source.template, tokenizer.source.date)
        self._variables: dict[str, Any] = dict(tokenizer.source.names)

    def with_variables(self, variables: Mapping[str, bool]) -> "ChatTemplate":
        """Returns a copy whose template is also given these switches."""
        changed = copy.copy(self)
        changed._variables = dict(variables) | self._variables
        return changed

    def render(self, messages: Sequence[Message], tools: Sequence[Tool]) -> Rendered:
        """Encodes a conversation. Each reply is supervised up to the token that ends its turn."""
        messages, tools = self._prepared(messages, tools)
        ids = self._tokenizer.encode_marked(self.text(messages, tools))
        end_id = self._tokenizer.special[self.turn_end]
        turn_starts = [0] + [place + 1 for place, token in enumerate(ids) if token == end_id]
        supervised = [False] * len(ids)
        for index, message in enumerate(messages):
            if not index or message["role"] != "assistant" or message.get("weight") == 0:
                continue
            # Turns are counted, since a template may write an earlier one differently later on.
            *earlier, opening = self.text(messages[:index], tools, True).split(self.turn_end)
            if len(earlier) + 1 >= len(turn_starts):
                raise BadRecord("The model's chat template leaves a reply out, or doesn't end it.")
            start, end = turn_starts[len(earlier) : len(earlier) + 2]
            start -= bool(earlier)
            for token in self._tokenizer.encode_marked(self.turn_end * bool(earlier) + opening):
                if start == end - 1 or ids[start] != token:
                    break
                start += 1
            supervised[start:end] = [True] * (end - start)
        return Rendered(ids, supervised)

    def prompt(
        self, messages: Sequence[Message], tools: Sequence[Tool], goes_on: bool
    ) -> list[int]:
        """Returns the ids that ask for a reply, or with `goes_on`, for more of the last one."""
        messages, tools = self._prepared(messages, tools)
        last, begun = messages[-1], ""
        if goes_on and last["role"] == "assistant" and "tool_calls" not in last:
            messages, begun = messages[:-1], last["content"] and self.gap + last["content"]
        text = self.text(messages, tools, True)
        if [message["role"] for message in messages] == ["system"] and not text:
            # This template puts system text only into a user's turn, as our own format does.
            text = self.text([messages[0] | {"role": "user"}], tools, True)
        return self._tokenizer.encode_marked(text + begun)

    def opens_reply(self, prompt: list[int]) -> bool:
        """Says whether a prompt ends where a reply starts, and not within one."""
        return prompt[-1:] == self.prompt([QUESTION], (), False)[-1:]

    @functools.cached_property
    def gap(self) -> str:
        """Any space that the template puts between its request for a reply and that reply."""
        before = self.text([QUESTION, {"role": "assistant", "content": HERE}]).partition(HERE)[0]
        return " " if before == self.text([QUESTION], (), True) + " " else ""

    def after_calls(self, calls: Sequence[Call], results: Sequence[str]) -> list[int]:
        """Returns the ids from the end of a turn with these calls to the start of the next."""
        turn = {"role": "assistant", "content": "", "tool_calls": [c.as_openai() for c in calls]}
        answers = [{"role": "tool", "content": result} for result in results]
        messages, _ = self._prepared([QUESTION, turn, *answers], ())
        turns = self.text(messages[:1], (), True).count(self.turn_end)
        rest = self.text(messages, (), True).split(self.turn_end, turns + 1)[-1]
        return self._tokenizer.encode_marked(self.turn_end + rest)[1:]

    @functools.cached_property
    def turn_end(self) -> str:
        """The name of the control token that follows a reply, or "" if none does."""
        after = self.text([QUESTION, {"role": "assistant", "content": HERE}]).partition(HERE)[2]
        places = [(after.index(name), name) for name in self._tokenizer.special if name in after]
        return min(places)[1] if places else ""

    @functools.cached_property
    def own_syntax(self) -> CallSyntax | None:
        """The form of the template's tool calls, if it has one that we can read."""
        call = Call("some_function", {"some_argument": 1})
        tool = {"type": "function", "function": {"name": "listed_function", "parameters": {}}}
        turn = {"role": "assistant", "content": "", "tool_calls": [call.as_openai()]}
        try:
            text = self.text([QUESTION, turn, {"role": "tool", "content": "Result"}], [tool])
        except BadRecord:
            return None
        if "listed_function" not in text or "Result" not in text:
            return None
        return next((syntax for syntax in (HERMES, LLAMA_3) if syntax.write(call) in text), None)

    @property
    def syntax(self) -> CallSyntax:
        return self.own_syntax or HERMES

    def text(
        self, messages: Sequence[Message], tools: Sequence[Tool] = (), asks: bool = False
    ) -> str:
        """Runs the template. With `asks`, it ends by opening the assistant's turn."""
        try:
            given = {"messages": messages, "tools": list(tools) or None, "documents": None}
            return self._template.render(self._variables | given, add_generation_prompt=asks)
        except Exception as error:  # its code may raise anything
            raise BadRecord(f"The model's chat template failed: {first_line(error)}") from None

    def _prepared(
        self, messages: Sequence[Message], tools: Sequence[Tool]
    ) -> tuple[list[Message], list[Tool]]:
        """Returns both as the template takes them, with all their text escaped."""
        turns = with_tool_messages(messages)
        while len(turns) > 1 and turns[1]["role"] == "system":  # many templates take only one
            turns[0]["content"] += "\n\n" + turns.pop(1)["content"]
        uses_tools = bool(tools) or any(map(calls_of, turns))
        if uses_tools and not self.own_syntax:
            turns, tools = _tools_as_text(turns, tools), ()
        return _each_text(self._tokenizer.escape, [turns, list(tools)])


def _tools_as_text(messages: list[Message], tools: Sequence[Tool]) -> list[Message]:
    """Writes the tools into the system message, and their results into the user's messages."""
    written: list[Message] = []
    for previous, message in zip([{}, *messages], messages, strict=False):
        if message["role"] == "tool":
            text = f"<tool_response>\n{text_of(message)}\n</tool_response>"
            if previous.get("role") == "tool":
                text = written.pop()["content"] + "\n" + text
            written.append({"role": "user", "content": text})
        else:
            pieces = [text_of(message), *map(HERMES.write, calls_of(message))]
            content = "\n".join(filter(None, pieces))
            written.append(message | {"content": content, "tool_calls": None})
    if tools:
        text = TOOLS_AS_TEXT.format(tools="\n".join(map(as_json, tools)))
        if written[0]["role"] == "system":
            text = written.pop(0)["content"] + "\n\n" + text
        written.insert(0, {"role": "system", "content": text})
    return [{k: v for k, v in message.items() if v is not None} for message in written]


def _each_text(change: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, dict):
        return {_each_text(change, key): _each_text(change, inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_each_text(change, inner) for inner in value]
    return change(value) if isinstance(value, str) else value


def _compiled(source: str, date: str) -> Any:
    """Sets Jinja up as transformers does, since templates are written for that."""
    from jinja2 import TemplateError, ext, sandbox

    class Generation(ext.Extension):
        """`{% generation %}` marks the assistant's text for trainers, and writes nothing."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    def fail(message: str) -> NoReturn:
        raise TemplateError(message)

    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, ext.loopcontrols]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    environment.globals["raise_exception"] = fail
    environment.globals["strftime_now"] = lambda form: datetime.fromisoformat(date).strftime(form)
    try:
        return environment.from_string(source)
    except (TemplateError, RecursionError) as error:
        raise BadRecord(f"The model's chat template isn't valid: {first_line(error)}") from None
