"""Turns one request's tokens into text as they come, and decides when the request has ended.

Text is passed on in whole characters, and never includes a stop string. With tools, a call is
answered, and the result's tokens are forced into the sequence: at once for our own models, and at
the end of its turn for an imported one, whose template gives results a turn of their own.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from nanochat_jax.config import Sampling
from nanochat_jax.data.tokenizer import Tokenizer
from nanochat_jax.data.tool_calls import named_call
from nanochat_jax.inference.call_readers import reader_for
from nanochat_jax.inference.tools import Toolbox

FinishReason = Literal["stop", "length", "tool_calls"]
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
        """Whether a tool wrote the token, and not the model."""
        return self.kind == "python_output"


class Reply:
    """The state of one request's text."""

    def __init__(
        self,
        request: int,
        tokenizer: Tokenizer,
        sampling: Sampling,
        tools: Toolbox | None,
        prompt: Sequence[int] = (),
    ) -> None:
        self._request = request
        self._tokenizer = tokenizer
        self._tools = tools
        self._reader = reader_for(tokenizer, tools, list(prompt))
        self._stops = StopStrings(sampling.stop)
        self._tokens_left = sampling.max_tokens
        self._calls: list[str] = []  # that haven't been answered

    def add(self, token: int, logprobs: Logprobs | None) -> list[Output]:
        """Returns the output for a sampled token, and then any that a tool's result forces."""
        self._tokens_left -= 1
        is_end = token in self._tokenizer.ends
        is_last = is_end or not self._tokens_left
        prose, call, is_call = self._reader.add(token, is_last)
        text = self._stops.add(prose, is_last or is_call)  # nothing is held back past the prose
        kind: Kind = "end" if is_end else "python" if is_call else "text"
        output = Output(self._request, token, kind, text, call, logprobs)
        if self._stops.has_stopped:
            return [output._replace(finish_reason="stop")]

        if call:
            self._calls.append(call)
        if self._tools and self._calls and (is_end or not self._tokenizer.template):
            calls, self._calls = self._calls, []
            if any(map(self._tools.runs_elsewhere, calls)):
                return [output._replace(finish_reason="tool_calls")]
            may_go_on = self._tokens_left and (self._tokenizer.template or not is_end)
            if may_go_on and (forced := self._answer(self._tools, calls)):
                return [output._replace(kind="python"), *forced]
        if is_last:
            return [output._replace(finish_reason="stop" if is_end else "length")]
        return [output]

    def _answer(self, tools: Toolbox, calls: list[str]) -> list[Output]:
        """Returns the results as forced tokens, or none if no tool takes the calls."""
        answers = [tools.answer(call) for call in calls]
        if not any(answers):
            return []
        results = [answer or "Error" for answer in answers]
        if template := self._tokenizer.template:
            tokens = template.after_calls([named_call(call) for call in calls], results)
        else:
            control = self._tokenizer.control
            tokens = [control.output_start, *self._tokenizer.encode(results[0]), control.output_end]
        tokens = tokens[: self._tokens_left]
        self._tokens_left -= len(tokens)
        # Each result comes whole, even where max_tokens cuts its tokens: half of a number would
        # pass for another.
        texts = ([""] * len(tokens) + results)[-len(tokens) :]
        outputs = [
            Output(self._request, token, "python_output", "", text)
            for token, text in zip(tokens, texts, strict=True)
        ]
        if not self._tokens_left:
            outputs[-1] = outputs[-1]._replace(finish_reason="length")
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
