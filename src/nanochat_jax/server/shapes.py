"""The engine's outputs in OpenAI's shapes, whole or as the chunks of a stream."""

import time
import uuid
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from nanochat_jax.data.tokenizer import StreamDecoder, Tokenizer
from nanochat_jax.inference.generation import Completion

Json = dict[str, Any]


def _head(prefix: str, model: str) -> Json:
    return {"id": f"{prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}


def _spelled(token: int, tokenizer: Tokenizer) -> str:
    spelling = tokenizer.spelling(token)
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


class ChatShapes:
    whole_kind, chunk_kind = "chat.completion", "chat.completion.chunk"

    def __init__(self, model: str, tokenizer: Tokenizer, logprobs: bool) -> None:
        self.head = _head("chatcmpl", model)
        self._tokenizer, self._has_logprobs = tokenizer, logprobs
        self._unlisted: dict[int, Completion] = defaultdict(Completion)  # not yet sent as parts
        self._listed: Counter[int] = Counter()

    def whole(self, index: int, reply: Completion) -> Json:
        message: Json = {"role": "assistant", "content": reply.text, "refusal": None}
        if reply.has_calls:
            message["parts"] = reply.parts
        return _choice(index, {"message": message}, self._logprobs(reply), reply.finish_reason)

    def opening(self, index: int) -> Iterator[Json]:
        yield _choice(index, {"delta": {"role": "assistant", "content": "", "refusal": None}})

    def chunks(self, index: int, new: Completion) -> Iterator[Json]:
        for piece in _pieces(new, self._has_logprobs or new.has_calls):
            delta: Json = {"content": piece.text}
            self._unlisted[index].outputs += piece.outputs
            if piece.has_calls:
                delta |= self._parts(index)
            logprobs = self._logprobs(piece)
            if piece.text or piece.has_calls or (logprobs and logprobs["content"]):
                yield _choice(index, {"delta": delta}, logprobs)
        if new.finish_reason:
            last = self._parts(index) if self._listed[index] else {}
            yield _choice(index, {"delta": last}, None, new.finish_reason)

    def _parts(self, index: int) -> Json:
        """Whole and numbered, which OpenAI's clients join into the message's `parts`."""
        parts = enumerate(self._unlisted.pop(index, Completion()).parts, self._listed[index])
        numbered = [{"index": number, **part} for number, part in parts]
        self._listed[index] += len(numbered)
        return {"parts": numbered} if numbered else {}

    def _logprobs(self, reply: Completion) -> Json | None:
        if not self._has_logprobs:
            return None
        content = [
            self._token(output.token, output.logprobs.chosen)
            | {"top_logprobs": [self._token(*rival) for rival in output.logprobs.top]}
            for output in reply.outputs
            if output.logprobs and output.kind == "text"
        ]
        return {"content": content, "refusal": None}

    def _token(self, token: int, logprob: float) -> Json:
        spelling = list(self._tokenizer.spelling(token))
        return {"token": _spelled(token, self._tokenizer), "logprob": logprob, "bytes": spelling}


class TextShapes:
    whole_kind = chunk_kind = "text_completion"

    def __init__(
        self, model: str, tokenizer: Tokenizer, logprobs: bool, prompts: list[str], echo: bool
    ) -> None:
        """`prompts` has the text that each choice continues."""
        self.head, self._tokenizer, self._has_logprobs = _head("cmpl", model), tokenizer, logprobs
        self._echoes = prompts if echo else [""] * len(prompts)
        self._offsets = [len(prompt) for prompt in prompts]
        self._decoders = [StreamDecoder(tokenizer) for _ in prompts]

    def whole(self, index: int, reply: Completion) -> Json:
        text = self._echoes[index] + reply.text
        return _choice(index, {"text": text}, self._logprobs(index, reply), reply.finish_reason)

    def opening(self, index: int) -> Iterator[Json]:
        if self._echoes[index]:
            yield _choice(index, {"text": self._echoes[index]})

    def chunks(self, index: int, new: Completion) -> Iterator[Json]:
        for piece in _pieces(new, self._has_logprobs):
            logprobs = self._logprobs(index, piece)
            if piece.text or piece.finish_reason or logprobs:
                yield _choice(index, {"text": piece.text}, logprobs, piece.finish_reason)

    def _logprobs(self, index: int, reply: Completion) -> Json | None:
        if not self._has_logprobs:
            return None
        table: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for output in reply.tokens:
            assert output.logprobs
            top = [*output.logprobs.top, (output.token, output.logprobs.chosen)]
            table["tokens"].append(_spelled(output.token, self._tokenizer))
            table["token_logprobs"].append(output.logprobs.chosen)
            table["top_logprobs"].append({_spelled(id, self._tokenizer): p for id, p in top})
            table["text_offset"].append(self._offsets[index])
            self._offsets[index] += len(self._decoders[index].add(output.token))
        return table


def _choice(
    index: int, content: Json, logprobs: Json | None = None, finish: str | None = None
) -> Json:
    return {"index": index, **content, "logprobs": logprobs, "finish_reason": finish}


def _pieces(new: Completion, by_token: bool) -> list[Completion]:
    return [Completion([output]) for output in new.outputs] if by_token else [new]
