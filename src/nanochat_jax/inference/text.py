"""Whole replies from the engine, for callers that wait for them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from nanochat_jax.config import Sampling
from nanochat_jax.data.conversations import Message, chat_prompt
from nanochat_jax.data.tokenizer import Tokenizer
from nanochat_jax.inference.engine import Engine, FinishReason, Output
from nanochat_jax.inference.trained import TrainedModel


@dataclass
class Completion:
    """What was generated, without the prompt or the ending token."""

    ids: list[int] = field(default_factory=list)
    text: str = ""
    finish_reason: FinishReason | None = None

    def add(self, output: Output) -> None:
        if output.token is not None:
            self.ids.append(output.token)
        self.text += output.text
        self.finish_reason = output.finish_reason


def text_prompt(text: str, tokenizer: Tokenizer) -> list[int]:
    return [tokenizer.control.bos, *tokenizer.encode(text)]


def stream(engine: Engine, prompt: list[int], sampling: Sampling) -> Iterator[Output]:
    """The tokens of one request, on an engine that has no other."""
    request = engine.add(prompt, sampling)
    try:
        while engine.busy:
            yield from engine.step()
    finally:
        engine.cancel(request)


def complete(engine: Engine, prompts: Sequence[list[int]], sampling: Sampling) -> list[Completion]:
    """Prompt i takes the seed plus i, so that equal prompts get independent samples."""
    seed = sampling.draw_seed()
    completions = {
        engine.add(prompt, replace(sampling, seed=seed + index)): Completion()
        for index, prompt in enumerate(prompts)
    }
    while engine.busy:
        for output in engine.step():
            completions[output.request].add(output)
    return list(completions.values())


def generate(model: TrainedModel, prompt: str, sampling: Sampling) -> Completion:
    """Continues plain text, after a bos."""
    return complete(Engine(model), [text_prompt(prompt, model.tokenizer)], sampling)[0]


class Chat:
    """A conversation that keeps its history, and drops old turns when they no longer fit."""

    def __init__(self, model: TrainedModel, sampling: Sampling, system: str | None = None) -> None:
        self._engine, self._sampling = Engine(model), sampling
        self._opening: list[Message] = [{"role": "system", "content": system}] if system else []
        self.reset()

    def reset(self) -> None:
        self.messages = list(self._opening)
        self.dropped = 0  # old messages that the last prompt left out

    def send(self, text: str) -> Iterator[Output]:
        """Streams the reply. A refused message leaves the history as it was."""
        model, asked = self._engine.model, {"role": "user", "content": text}
        prompt, self.dropped = chat_prompt(
            [*self.messages, asked], model.tokenizer, model.config.context
        )
        reply = {"role": "assistant", "content": ""}
        self.messages += [asked, reply]
        for output in stream(self._engine, prompt, self._sampling):
            reply["content"] += output.text
            yield output
