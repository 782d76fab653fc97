"""Tells a reply's prose from its tool calls, token by token.

Our own models open and close a call with control tokens. An imported model writes it as text.
"""

from typing import NamedTuple

from nanochat_jax.data.tokenizer import StreamDecoder, Tokenizer
from nanochat_jax.data.tool_calls import CallSyntax
from nanochat_jax.inference.tools import Toolbox

BARE_CALL = '{"name":'  # how a call without marks begins


class Read(NamedTuple):
    prose: str = ""
    call: str = ""  # one that has just been closed
    is_call: bool = False  # whether the token belongs to a call


class Reader:
    """Without tools, all is prose."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._decoder = StreamDecoder(tokenizer)

    def add(self, token: int, is_last: bool) -> Read:
        text = "" if token in self._tokenizer.ends else self._decoder.add(token)
        return Read(text + self._decoder.finish() if is_last else text)


class ControlReader(Reader):
    _open_call: list[int] | None = None  # the tokens of a call that hasn't been closed

    def add(self, token: int, is_last: bool) -> Read:
        control = self._tokenizer.control
        if self._open_call is None:
            if token != control.python_start:
                return super().add(token, is_last)
            self._open_call = []
            return Read(self._decoder.finish(), is_call=True)
        if token != control.python_end and token not in self._tokenizer.ends:
            self._open_call.append(token)
        if not is_last and token != control.python_end:
            return Read(is_call=True)
        call, self._open_call = self._tokenizer.decode(self._open_call), None
        return Read(call=call, is_call=True)


class TextReader(Reader):
    """Holds back what may become a call. If it doesn't name a known tool, it was prose."""

    def __init__(self, tokenizer: Tokenizer, syntax: CallSyntax, tools: Toolbox) -> None:
        super().__init__(tokenizer)
        self._syntax, self._tools = syntax, tools
        self._begin_turn()

    def _begin_turn(self) -> None:
        self._decoder = StreamDecoder(self._tokenizer, starts_text=True)
        self._held = ""
        self._has_prose = self._has_calls = False

    def add(self, token: int, is_last: bool) -> Read:
        self._held += super().add(token, is_last).prose
        read = self._between_marks(is_last) if self._syntax.start else self._whole_reply(is_last)
        self._has_prose |= bool(read.prose)
        self._has_calls |= bool(read.call)
        if is_last:  # another turn follows the tools' results
            self._begin_turn()
        return read

    def _between_marks(self, is_last: bool) -> Read:
        start, end, _ = self._syntax
        prose, is_open, rest = self._held.partition(start)
        if not is_open:
            begun = next(n for n in range(len(start), -1, -1) if prose.endswith(start[:n]))
            # The white space before a call is no part of the prose.
            shown = prose if is_last else prose[: len(prose) - begun].rstrip()
            self._held = prose[len(shown) :]
            return Read("" if self._has_calls and shown.isspace() else shown)
        # A string among the arguments may spell the closing mark, so the latest one counts.
        body, is_closed, after = rest.rpartition(end)
        if not is_closed and is_last:
            body, after = rest, ""
        if call := self._call_in(body):
            self._held = after
            return Read(prose.rstrip() + (after.rstrip() if is_last else ""), call, is_call=True)
        if is_last or (is_closed and self._syntax.read(body)):  # cut short, or an unknown tool's
            held, self._held = self._held, ""
            return Read(held)
        return Read(is_call=True)

    def _whole_reply(self, is_last: bool) -> Read:
        held = self._held
        if not self._has_prose and BARE_CALL.startswith(held[: len(BARE_CALL)]):
            if not is_last:
                return Read(is_call=True)
            if call := self._call_in(held):
                return Read(call=call, is_call=True)
        self._held = ""
        return Read(held)

    def _call_in(self, text: str) -> str:
        call = self._syntax.read(text)
        return str(call) if call and self._tools.knows(call.name) else ""


def reader_for(tokenizer: Tokenizer, tools: Toolbox | None) -> Reader:
    if tools is None:
        return Reader(tokenizer)
    if tokenizer.template:
        return TextReader(tokenizer, tokenizer.template.syntax, tools)
    return ControlReader(tokenizer)
