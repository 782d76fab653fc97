"""Turns one request's tokens into text as they come, and decides when the request has ended.

Text is passed on in whole characters, and never includes a stop string. With tools, what the model
writes between the tokens that open and close a call goes to the calculator, and the result's tokens
are forced into the sequence.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from nanochat_jax.config import Sampling
from nanochat_jax.data.tokenizer import StreamDecoder, Tokenizer
from nanochat_jax.inference.tools import calculate

FinishReason = Literal["stop", "length"]
# The first three are the types of a message's parts.
Kind = Literal["text", "python", "python_output", "end"]


class Logprobs(NamedTuple):
    """Log-probabilities by the model itself, before temperature, penalties, top-k and top-p."""

    chosen: float  # of the token that was sampled
    top: list[tuple[int, float]]  # the likeliest tokens, each with its own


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


class Reply:
    """The state of one request's text."""

    def __init__(self, request: int, tokenizer: Tokenizer, sampling: Sampling, tools: bool) -> None:
        self._request = request
        self._tokenizer = tokenizer
        self._tools = tools
        self._decoder = StreamDecoder(tokenizer)
        self._stops = StopStrings(sampling.stop)
        self._tokens_left = sampling.max_tokens
        self._open_call: list[int] | None = None  # the tokens of a call that hasn't been closed

    def add(self, token: int, logprobs: Logprobs | None) -> list[Output]:
        """Returns the output for a sampled token, and then any that the calculator forces."""
        control = self._tokenizer.control
        self._tokens_left -= 1
        is_end = token in (control.bos, control.assistant_end)
        is_last = is_end or not self._tokens_left

        kind: Kind = "end" if is_end else "python"
        text = call = ""
        if self._open_call is not None:
            if not is_end and token != control.python_end:
                self._open_call.append(token)
            if is_last or token == control.python_end:
                call = self._tokenizer.decode(self._open_call)
                self._open_call = None
        elif is_end or (self._tools and token == control.python_start):
            text = self._prose("", is_last=True)  # the prose ends here, so nothing is held back
            self._open_call = []
        else:
            kind = "text"
            text = self._prose(self._decoder.add(token), is_last)

        finish_reason: FinishReason | None = None
        if is_end or self._stops.has_stopped:
            finish_reason = "stop"
        elif is_last:
            finish_reason = "length"
        output = Output(self._request, token, kind, text, call, logprobs, finish_reason)
        if call and not finish_reason:
            return [output, *self._answer(call)]
        return [output]

    def _prose(self, text: str, is_last: bool) -> str:
        """Returns what can be shown once this text is added."""
        if is_last:
            text += self._decoder.finish()
        return self._stops.add(text, is_last)

    def _answer(self, call: str) -> list[Output]:
        """Returns the calculator's result as forced tokens, or none if it refuses the call."""
        result = calculate(call)
        if result is None:
            return []
        control = self._tokenizer.control
        tokens = [control.output_start, *self._tokenizer.encode(result), control.output_end]
        tokens = tokens[: self._tokens_left]
        self._tokens_left -= len(tokens)
        outputs = [Output(self._request, token, "python_output", "") for token in tokens]
        # The whole result, even where max_tokens cuts its tokens: half of a number would pass for
        # another.
        outputs[-1] = outputs[-1]._replace(
            tool_text=result, finish_reason=None if self._tokens_left else "length"
        )
        return outputs


class StopStrings:
    """Passes text on, except for an end that could still become a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.has_stopped = False

    def add(self, text: str, is_last: bool) -> str:
        """Returns the text that is now certain to come before any stop string."""
        if not self._stops:
            return text
        text = self._held + text
        self._held = ""
        matches = []
        for stop in self._stops:
            start = text.find(stop)
            if start >= 0:
                matches.append((start + len(stop), start))
        if matches:
            self.has_stopped = True
            # The one that ends first, so that the result doesn't depend on how tokens cut the text.
            _, start = min(matches)
            return text[:start]
        if not is_last:
            for start in range(len(text)):
                if any(stop.startswith(text[start:]) for stop in self._stops):
                    self._held = text[start:]
                    return text[:start]
        return text
