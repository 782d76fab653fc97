"""A conversation that keeps its history, and leaves out old turns when they no longer fit."""

import json
from collections.abc import Generator
from contextlib import closing
from pathlib import Path

from nanochat_jax.config import Sampling
from nanochat_jax.data.chat_format import Message, chat_prompt
from nanochat_jax.data.records import read_conversations
from nanochat_jax.errors import require
from nanochat_jax.inference.engine import Engine
from nanochat_jax.inference.generation import Completion, stream
from nanochat_jax.inference.reply import Output
from nanochat_jax.inference.trained import TrainedModel


class Chat:
    """A conversation with one model, in which the calculator answers the model's calls."""

    def __init__(self, model: TrainedModel, sampling: Sampling, system: str | None = None) -> None:
        self.engine = Engine(model)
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
            [*self.messages, question], model.tokenizer, model.config.context
        )
        reply = Completion()
        try:
            with closing(stream(self.engine, prompt, self._sampling, tools=True)) as outputs:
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
        line = json.dumps({"messages": self.messages}, ensure_ascii=False) + "\n"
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
