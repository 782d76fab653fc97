"""Tells a reply's prose from its tool calls, token by token.

Our own models open and close a call with control tokens. An imported model writes it as text.
"""

import re
from typing import NamedTuple

from nanochat_jax.data.tokenizer import StreamDecoder, Tokenizer
from nanochat_jax.data.tool_calls import CALCULATOR_NAME, CallSyntax
from nanochat_jax.inference.tools import Toolbox

PYTHON_TAG = b"<|python_tag|>"  # Llama 3 may put it before a call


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

    def __init__(
        self, tokenizer: Tokenizer, syntax: CallSyntax, tools: Toolbox, starts_text: bool
    ) -> None:
        self._tokenizer, self._syntax, self._tools = tokenizer, syntax, tools
        # How a call goes on after its opening mark. With the calculator alone, little can be one.
        has_tools = tools.functions or tools.elsewhere
        self._opening = "{" if has_tools else syntax.around(CALCULATOR_NAME)[0].lstrip()
        self._begin_turn(starts_text)

    def _begin_turn(self, starts_text: bool = True) -> None:
        self._decoder = StreamDecoder(self._tokenizer, starts_text)
        self._held = ""
        self._has_prose = self._has_calls = False

    def add(self, token: int, is_last: bool) -> Read:
        is_first = not (self._held or self._has_prose)
        if is_first and not is_last and self._tokenizer.spelling(token) == PYTHON_TAG:
            return Read(is_call=True)
        self._held += super().add(token, is_last).prose
        read = self._between_marks(is_last) if self._syntax.start else self._whole_reply(is_last)
        self._has_prose |= bool(read.prose)
        self._has_calls |= bool(read.call)
        if is_last:  # another turn follows the tools' results
            self._begin_turn()
        return read

    def _between_marks(self, is_last: bool) -> Read:
        start, end, _ = self._syntax
        held = self._held
        marks = [match.span() for match in re.finditer(re.escape(start), held)]
        openings = [(first, last) for first, last in marks if self._may_be_call(held[last:])]
        for first, last in openings:
            # A string among the arguments may spell the closing mark, so the latest one counts.
            body, is_closed, after = held[last:].rpartition(end)
            if not is_closed and is_last:
                body, after = held[last:], ""
            if call := self._call_in(body):
                self._held = after
                prose = held[:first].rstrip() + (after.rstrip() if is_last else "")
                return Read(prose, call, is_call=True)

        # The white space before a call is no part of the prose.
        begun = next(n for n in range(len(start), -1, -1) if held.endswith(start[:n]))
        safe = openings[0][0] if openings else len(held) - begun
        shown = held if is_last else held[:safe].rstrip()
        self._held = held[len(shown) :]
        prose = "" if self._has_calls and shown.isspace() else shown
        return Read(prose, is_call=bool(openings) and not is_last)

    def _whole_reply(self, is_last: bool) -> Read:
        held = self._held
        if held and not self._has_prose and self._may_be_call(held):
            if not is_last:
                return Read(is_call=True)
            if call := self._call_in(held):
                return Read(call=call, is_call=True)
        self._held = ""
        return Read(held)

    def _may_be_call(self, text: str) -> bool:
        return self._opening.startswith(text.lstrip()[: len(self._opening)])

    def _call_in(self, text: str) -> str:
        call = self._syntax.read(text)
        return str(call) if call and self._tools.knows(call.name) else ""


def reader_for(tokenizer: Tokenizer, tools: Toolbox | None, prompt: list[int]) -> Reader:
    if tools is None:
        return Reader(tokenizer)
    if template := tokenizer.template:
        starts_text = tokenizer.adds_space and template.opens_reply(prompt)
        return TextReader(tokenizer, template.syntax, tools, starts_text)
    return ControlReader(tokenizer)
