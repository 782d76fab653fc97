"""Drives the engine for callers that wait for their replies.

`generate` continues a text, `stream` yields one request's tokens, and `complete` runs a batch of
prompts to their ends. `Engines` shares such a batch among all devices, for evaluation and RL.
`Chat` keeps a conversation's history, and leaves out old turns when they no longer fit.
"""

import itertools
import json
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nanochat_jax.config import EngineConfig, Sampling
from nanochat_jax.data.chat_format import chat_prompt
from nanochat_jax.data.messages import Message
from nanochat_jax.data.records import read_conversations
from nanochat_jax.data.tokenizer import Tokenizer
from nanochat_jax.errors import require
from nanochat_jax.inference.engine import Engine
from nanochat_jax.inference.reply import FinishReason, Output
from nanochat_jax.inference.tools import CALCULATOR, Toolbox
from nanochat_jax.inference.trained import TrainedModel
from nanochat_jax.runtime import hosts
from nanochat_jax.runtime.console import Progress


@dataclass
class Completion:
    """What was generated for one prompt. Only `outputs` has the token that ended it."""

    outputs: list[Output] = field(default_factory=list)

    @property
    def tokens(self) -> list[Output]:
        return [output for output in self.outputs if output.kind != "end"]

    @property
    def ids(self) -> list[int]:
        return [output.token for output in self.tokens]

    @property
    def text(self) -> str:
        """The prose, without tool calls or their results."""
        return "".join(output.text for output in self.outputs)

    @property
    def finish_reason(self) -> FinishReason | None:
        return self.outputs[-1].finish_reason if self.outputs else None

    @property
    def logprobs(self) -> list[dict[str, Any]]:
        return [output.logprobs._asdict() for output in self.tokens if output.logprobs]

    @property
    def parts(self) -> list[dict[str, str]]:
        """Prose, calls and results in their order, as the parts of a message."""
        parts: list[dict[str, str]] = []
        for output in self.outputs:
            if output.text and parts and parts[-1]["type"] == "text":
                parts[-1]["text"] += output.text
            elif output.text:
                parts.append({"type": "text", "text": output.text})
            if output.tool_text:
                kind = "python_output" if output.forced else "python"
                parts.append({"type": kind, "text": output.tool_text})
        return parts

    @property
    def has_calls(self) -> bool:
        return any(output.tool_text for output in self.outputs)

    def calls(self, tools: Toolbox) -> list[dict[str, Any]]:
        """Each call's name, arguments and result, as a reward sees them. None: no answer."""
        calls: list[dict[str, Any]] = []
        by_kind = itertools.groupby(self.parts, lambda part: part["type"])
        for kind, group in by_kind:
            texts = [part["text"] for part in group]
            if kind == "python":
                for name, arguments, _ in map(tools.read, texts):
                    calls.append({"name": name, "arguments": arguments, "result": None})
            elif kind == "python_output":  # they answer the latest calls
                for call, result in zip(calls[-len(texts) :], texts, strict=True):
                    call["result"] = result
        return calls

    @property
    def message(self) -> Message:
        return {"role": "assistant", "content": self.parts if self.has_calls else self.text}


def generate(model: TrainedModel, prompt: str, sampling: Sampling) -> Completion:
    """Continues plain text."""
    [completion] = complete(Engine(model), [text_prompt(prompt, model.tokenizer)], sampling)
    return completion


def text_prompt(text: str, tokenizer: Tokenizer) -> list[int]:
    """Returns the ids of plain text, after any BOS token. An empty text always gets one."""
    ids = tokenizer.encode(text)
    return [tokenizer.bos, *ids] if tokenizer.adds_bos or not ids else ids


def stream(
    engine: Engine, prompt: list[int], sampling: Sampling, tools: Toolbox | None = None
) -> Generator[Output, None, None]:
    """Yields the tokens of one request, on an engine that has no other."""
    request = engine.add(prompt, sampling, tools)
    try:
        while engine.busy:
            yield from engine.step()
    finally:
        engine.cancel(request)


def complete(
    engine: Engine,
    prompts: Sequence[list[int]],
    sampling: Sampling,
    tools: Toolbox | None = None,
    first: int = 0,
) -> list[Completion]:
    """Generates a reply to each prompt, and returns them in the prompts' order.

    Equal prompts get independent samples, and with prefix caching are prefilled only once.
    `first` is the index of the first prompt in a longer list, and decides the random numbers.
    """
    for prompt in prompts:
        engine.check(prompt)
    completions = {
        engine.add(prompt, sampling.for_sample(index), tools): Completion()
        for index, prompt in enumerate(prompts, first)
    }
    done = 0
    with Progress() as progress:
        while engine.busy:
            for output in engine.step():
                completions[output.request].outputs.append(output)
                if output.finish_reason:
                    done += 1
            progress.show(f"Generating: {done:,} of {len(prompts):,} done")
    return list(completions.values())


class Engines:
    """An engine on each of a model's devices. They share out the prompts."""

    def __init__(self, model: TrainedModel, config: EngineConfig) -> None:
        self._engines = [Engine(replica, config) for replica in model.replicas]
        self._is_shared = bool(model.copies)

    def warm_up(self) -> None:
        """Compiles every engine's shapes, side by side."""

        def warm_up(engine: Engine, _: slice) -> list[Any]:
            engine.warm_up()
            return []

        hosts.share_out(self._engines, warm_up, 0, _completion_from_json)

    def set_weights(self, model: TrainedModel) -> None:
        for engine, replica in zip(self._engines, model.replicas, strict=True):
            engine.set_weights(replica.params)

    def complete(
        self, prompts: Sequence[list[int]], sampling: Sampling, tools: Toolbox = CALCULATOR
    ) -> list[Completion]:
        """Generates with tools. Every host gets every reply, whichever device wrote it."""

        def complete_share(engine: Engine, share: slice) -> list[Completion]:
            return complete(engine, prompts[share], sampling, tools, first=share.start)

        if not self._is_shared:
            return complete_share(self._engines[0], slice(0, None))
        return hosts.share_out(self._engines, complete_share, len(prompts), _completion_from_json)


def _completion_from_json(fields: dict[str, Any]) -> Completion:
    return Completion([Output(*output) for output in fields["outputs"]])


class Chat:
    """A conversation with one model, in which tools answer the model's calls."""

    def __init__(
        self,
        model: TrainedModel,
        sampling: Sampling,
        system: str | None = None,
        tools: Toolbox = CALCULATOR,
    ) -> None:
        self.engine = Engine(model)
        self._tools = tools
        self._sampling = sampling
        self._opening: list[Message] = [{"role": "system", "content": system}] if system else []
        self.reset()

    def reset(self) -> None:
        """Forgets all but the system message."""
        self.messages = list(self._opening)
        self.dropped = 0  # old messages that the last prompt left out

    def send(self, text: str) -> Generator[Output, None, None]:
        """Streams the reply. A refused message leaves the history as it was."""
        model = self.engine.model
        question = {"role": "user", "content": text}
        prompt, self.dropped = chat_prompt(
            [*self.messages, question], model.tokenizer, model.config.context, self._tools.listed
        )
        reply = Completion()
        try:
            with closing(stream(self.engine, prompt, self._sampling, self._tools)) as outputs:
                for output in outputs:
                    reply.outputs.append(output)
                    yield output
        finally:  # a reply that was interrupted is kept as far as it got
            if reply.outputs:
                self.messages += [question, reply.message]

    def save(self, path: Path) -> None:
        """Adds the conversation to a file as one line, which `sft` can train on."""
        require(len(self.messages) > len(self._opening), "There is nothing to save yet.")
        require(path.suffix == ".jsonl", f"{path}: give the file a name that ends in .jsonl.")
        record: dict[str, Any] = {"messages": self.messages}
        if self._tools.listed and self.engine.model.tokenizer.lists_tools:
            record["tools"] = self._tools.listed
        line = json.dumps(record, ensure_ascii=False) + "\n"
        with path.open("a+b") as file:
            file.seek(max(0, file.tell() - 1))
            if file.read(1) not in (b"", b"\n"):  # the file ends in mid-line
                line = "\n" + line
            file.write(line.encode())

    def load(self, path: Path) -> None:
        """Goes on from the last conversation in a file."""
        conversations = list(read_conversations(path))
        require(bool(conversations), f"{path} has no conversation.")
        self.messages = conversations[-1]
