"""Turns one request's tokens into text: whole characters, stop strings and calculator calls."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from nanochat_jax.config import Sampling
from nanochat_jax.data.tokenizer import StreamDecoder, Tokenizer
from nanochat_jax.inference.tools import calculate

FinishReason = Literal["stop", "length"]
# The first three are the types of a message's parts.
Kind = Literal["text", "python", "python_output", "end"]


class Logprobs(NamedTuple):
    """By the model itself, before temperature, penalties and cut-offs."""

    chosen: float
    top: list[tuple[int, float]]


class Output(NamedTuple):
    """One token of a request."""

    request: int
    token: int
    kind: Kind
    text: str  # the prose that can now be shown, which may include that of earlier tokens
    tool_text: str = ""  # a whole call or a whole result, on the last of its tokens
    logprobs: Logprobs | None = None
    finish_reason: FinishReason | None = None

    @property
    def forced(self) -> bool:
        """Whether the calculator wrote the token, and not the model."""
        return self.kind == "python_output"


class StopStrings:
    """Passes text on, except for an end that could still become a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._held = stops, ""
        self.found = False

    def add(self, text: str, is_last: bool) -> str:
        if not self._stops:
            return text
        text = self._held + text
        # The one that ends first, so that the result doesn't depend on how tokens cut the text.
        spans = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if spans:
            self.found, self._held = True, ""
            return text[: min(spans)[1]]
        unsure = (
            place
            for place in range(len(text))
            if not is_last and any(stop.startswith(text[place:]) for stop in self._stops)
        )
        cut = next(unsure, len(text))
        self._held = text[cut:]
        return text[:cut]


class Reply:
    def __init__(self, request: int, tokenizer: Tokenizer, sampling: Sampling, tools: bool) -> None:
        self._request, self._tokenizer, self._tools = request, tokenizer, tools
        self._decoder, self._stops = StreamDecoder(tokenizer), StopStrings(sampling.stop)
        self._left = sampling.max_tokens
        self._call: list[int] | None = None  # the tokens of a call that is still open

    def add(self, token: int, logprobs: Logprobs | None) -> list[Output]:
        """The sampled token, and then those that the calculator forces."""
        control = self._tokenizer.control
        self._left -= 1
        is_end = token in (control.bos, control.assistant_end)
        is_last = is_end or not self._left
        kind: Kind = "end" if is_end else "python"
        text = call = ""
        if self._call is not None:
            if not is_end and token != control.python_end:
                self._call.append(token)
            if is_last or token == control.python_end:
                call, self._call = self._tokenizer.decode(self._call), None
        elif is_end or (self._tools and token == control.python_start):
            text, self._call = self._prose("", is_last=True), []
        else:
            kind, text = "text", self._prose(self._decoder.add(token), is_last)
        stopped = is_end or self._stops.found
        finish: FinishReason | None = "stop" if stopped else "length" if is_last else None
        output = Output(self._request, token, kind, text, call, logprobs, finish)
        return [output, *self._answer(call)] if call and not finish else [output]

    def _prose(self, text: str, is_last: bool) -> str:
        return self._stops.add(text + self._decoder.finish() if is_last else text, is_last)

    def _answer(self, call: str) -> list[Output]:
        if (result := calculate(call)) is None:
            return []
        control, ids = self._tokenizer.control, self._tokenizer.encode(result)
        tokens = [control.output_start, *ids, control.output_end][: self._left]
        self._left -= len(tokens)
        outputs = [Output(self._request, token, "python_output", "") for token in tokens]
        # Even where max_tokens cuts its tokens: half of a number would pass for another.
        outputs[-1] = outputs[-1]._replace(
            tool_text=result, finish_reason=None if self._left else "length"
        )
        return outputs
