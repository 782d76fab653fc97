"""Sends a request's tokens to its client in OpenAI's JSON, whole or as server-sent events.

`GenerationResponse` does the sending. `ChatFormat` and `TextFormat` word one choice for the two
routes: `whole` as a finished reply, and `opening` and `chunks` as the pieces of a stream.
"""

import asyncio
import json
import time
import uuid
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from nanochat_jax.data.tokenizer import StreamDecoder, Tokenizer
from nanochat_jax.inference.generation import Completion
from nanochat_jax.server.middleware import Failure
from nanochat_jax.server.worker import Ticket, Worker

Json = dict[str, Any]

STREAM_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",  # or nginx would hold the stream back
}


class GenerationResponse(Response):
    """Submits a ticket and sends its tokens. However that ends, the ticket leaves the engine."""

    def __init__(
        self,
        worker: Worker,
        ticket: Ticket,
        reply_format: "ChatFormat | TextFormat",
        stream_usage: bool,
        headers: dict[str, str] | None = None,
    ) -> None:
        super().__init__()
        self._worker = worker
        self._ticket = ticket
        self._format = reply_format
        self._stream_usage = stream_usage  # whether a stream ends with the counts of its tokens
        self._extra_headers = headers or {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._worker.submit(self._ticket)
        watcher = asyncio.create_task(self._cancel_on_disconnect(receive))
        try:
            if self._ticket.is_streamed:
                await self._stream(send)
            else:
                response = await self._whole()
                await response(scope, receive, send)
        finally:
            watcher.cancel()
            self._worker.cancel(self._ticket)

    async def _cancel_on_disconnect(self, receive: Receive) -> None:
        """Notices a client that leaves, even while it is queued and no write could fail."""
        while (await receive())["type"] != "http.disconnect":
            pass
        self._worker.cancel(self._ticket)

    async def _whole(self) -> Response:
        """Waits for every choice to finish, and returns them as one JSON response."""
        replies = [Completion() for _ in range(self._ticket.choices)]
        async for batch in self._ticket.batches():
            for index, output in batch:
                replies[index].outputs.append(output)
        # Many tokens with log-probabilities make megabytes, so they are encoded on a thread, and
        # the other clients' streams go on.
        text = await asyncio.to_thread(self._encode_whole, replies)
        return Response(text, headers=self._extra_headers, media_type="application/json")

    def _encode_whole(self, replies: list[Completion]) -> str:
        """Encodes a choice at a time, since one long call of json.dumps would hold the GIL."""
        choices = [_compact(self._format.whole(i, reply)) for i, reply in enumerate(replies)]
        usage = self._usage(sum(len(reply.tokens) for reply in replies))
        head = self._format.head | {"object": self._format.whole_kind, "usage": usage}
        unclosed = _compact(head).removesuffix("}")
        return unclosed + ',"choices":[' + ",".join(choices) + "]}"

    async def _stream(self, send: Send) -> None:
        """Sends the tokens as they come. A failure on the way becomes the last event."""
        head = self._format.head | {"object": self._format.chunk_kind}
        if self._stream_usage:
            head["usage"] = None

        def events(choices: Iterable[Json]) -> str:
            return "".join(_event(head | {"choices": [choice]}) for choice in choices)

        async def write(text: str, is_last: bool = False) -> None:
            await send(
                {"type": "http.response.body", "body": text.encode(), "more_body": not is_last}
            )

        headers = self._extra_headers | STREAM_HEADERS
        raw_headers = [(name.lower().encode(), value.encode()) for name, value in headers.items()]
        await send({"type": "http.response.start", "status": 200, "headers": raw_headers})
        await write("".join(events(self._format.opening(i)) for i in range(self._ticket.choices)))
        tokens = 0
        ending = ""
        try:
            async for batch in self._ticket.batches():
                new_by_choice: dict[int, Completion] = defaultdict(Completion)
                for index, output in batch:
                    new_by_choice[index].outputs.append(output)
                text = ""
                for index, new in new_by_choice.items():
                    tokens += len(new.tokens)
                    text += events(self._format.chunks(index, new))
                await write(text)
            if self._stream_usage:
                ending = _event(head | {"choices": [], "usage": self._usage(tokens)})
        except Failure as failure:
            ending = _event(failure.body)
        await write(ending + "data: [DONE]\n\n", is_last=True)

    def _usage(self, completion_tokens: int) -> Json:
        return {
            "prompt_tokens": self._ticket.prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": self._ticket.prompt_tokens + completion_tokens,
        }


class ChatFormat:
    """Words the choices of /v1/chat/completions.

    A reply that called the calculator also gets `parts`, which is our addition to OpenAI's format.
    """

    whole_kind = "chat.completion"
    chunk_kind = "chat.completion.chunk"

    def __init__(self, model: str, tokenizer: Tokenizer, logprobs: bool) -> None:
        self.head = _head("chatcmpl", model)
        self._tokenizer = tokenizer
        self._has_logprobs = logprobs
        # By choice: the tokens that no part has covered yet, and how many parts have been sent.
        self._unsent_parts: dict[int, Completion] = defaultdict(Completion)
        self._parts_sent: Counter[int] = Counter()

    def whole(self, index: int, reply: Completion) -> Json:
        message: Json = {"role": "assistant", "content": reply.text, "refusal": None}
        if reply.has_calls:
            message["parts"] = reply.parts
        return _choice(index, {"message": message}, self._logprobs(reply), reply.finish_reason)

    def opening(self, index: int) -> Iterator[Json]:
        yield _choice(index, {"delta": {"role": "assistant", "content": "", "refusal": None}})

    def chunks(self, index: int, new: Completion) -> Iterator[Json]:
        for piece in _pieces(new, by_token=self._has_logprobs or new.has_calls):
            delta: Json = {"content": piece.text}
            self._unsent_parts[index].outputs += piece.outputs
            if piece.has_calls:
                delta |= self._take_parts(index)
            logprobs = self._logprobs(piece)
            if piece.text or piece.has_calls or (logprobs and logprobs["content"]):
                yield _choice(index, {"delta": delta}, logprobs)
        if new.finish_reason:
            delta = self._take_parts(index) if self._parts_sent[index] else {}
            yield _choice(index, {"delta": delta}, finish_reason=new.finish_reason)

    def _take_parts(self, index: int) -> Json:
        """Returns the unsent parts, whole and numbered, so that OpenAI's clients can join them."""
        parts = self._unsent_parts.pop(index, Completion()).parts
        first = self._parts_sent[index]
        numbered = [{"index": number, **part} for number, part in enumerate(parts, first)]
        self._parts_sent[index] += len(numbered)
        return {"parts": numbered} if numbered else {}

    def _logprobs(self, reply: Completion) -> Json | None:
        if not self._has_logprobs:
            return None
        content = []
        for output in reply.outputs:
            if output.logprobs and output.kind == "text":
                entry = self._token(output.token, output.logprobs.chosen)
                entry["top_logprobs"] = [
                    self._token(token, logprob) for token, logprob in output.logprobs.top
                ]
                content.append(entry)
        return {"content": content, "refusal": None}

    def _token(self, token: int, logprob: float) -> Json:
        spelling = list(self._tokenizer.spelling(token))
        return {"token": _token_text(token, self._tokenizer), "logprob": logprob, "bytes": spelling}


class TextFormat:
    """Words the choices of /v1/completions. `prompts` has the text that each choice continues."""

    whole_kind = "text_completion"
    chunk_kind = "text_completion"

    def __init__(
        self, model: str, tokenizer: Tokenizer, logprobs: bool, prompts: list[str], echo: bool
    ) -> None:
        self.head = _head("cmpl", model)
        self._tokenizer = tokenizer
        self._has_logprobs = logprobs
        # By choice: the text that goes before it, and where in the whole text its next token is.
        self._prefixes = [prompt if echo else "" for prompt in prompts]
        self._offsets = [len(prompt) for prompt in prompts]
        self._decoders = [StreamDecoder(tokenizer) for _ in prompts]

    def whole(self, index: int, reply: Completion) -> Json:
        text = self._prefixes[index] + reply.text
        return _choice(index, {"text": text}, self._logprobs(index, reply), reply.finish_reason)

    def opening(self, index: int) -> Iterator[Json]:
        if self._prefixes[index]:
            yield _choice(index, {"text": self._prefixes[index]})

    def chunks(self, index: int, new: Completion) -> Iterator[Json]:
        for piece in _pieces(new, by_token=self._has_logprobs):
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
            table["tokens"].append(_token_text(output.token, self._tokenizer))
            table["token_logprobs"].append(output.logprobs.chosen)
            table["top_logprobs"].append(
                {_token_text(token, self._tokenizer): logprob for token, logprob in top}
            )
            table["text_offset"].append(self._offsets[index])
            self._offsets[index] += len(self._decoders[index].add(output.token))
        return table


def _head(id_prefix: str, model: str) -> Json:
    """Returns the fields that open a response, and every chunk of a stream."""
    return {"id": f"{id_prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}


def _choice(
    index: int, content: Json, logprobs: Json | None = None, finish_reason: str | None = None
) -> Json:
    return {"index": index, **content, "logprobs": logprobs, "finish_reason": finish_reason}


def _pieces(new: Completion, by_token: bool) -> list[Completion]:
    """Splits new tokens into what goes in each chunk: one token each, or else all in one."""
    if by_token:
        return [Completion([output]) for output in new.outputs]
    return [new]


def _token_text(token: int, tokenizer: Tokenizer) -> str:
    """Returns a token's text, or OpenAI's spelling of its bytes if they aren't whole characters."""
    spelling = tokenizer.spelling(token)
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


def _compact(value: Json) -> str:
    return json.dumps(value, separators=(",", ":"))


def _event(value: Json) -> str:
    """Returns a value as one server-sent event."""
    return f"data: {_compact(value)}\n\n"
