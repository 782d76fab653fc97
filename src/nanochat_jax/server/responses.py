"""The response to a generation. However it ends, its request leaves the engine."""

import asyncio
import json
import time
import uuid
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from nanochat_jax.data.tokenizer import StreamDecoder, Tokenizer
from nanochat_jax.inference.generation import Completion
from nanochat_jax.server.middleware import Failure
from nanochat_jax.server.schemas import Generation
from nanochat_jax.server.worker import Ticket, Worker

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


# The response to a generation. However it ends, its request leaves the engine.


class Answer(Response):
    def __init__(
        self,
        worker: Worker,
        submit: Callable[[], Ticket],
        body: Generation,
        shapes: ChatShapes | TextShapes,
        prompt_tokens: int,
        headers: dict[str, str],
    ) -> None:
        super().__init__()
        self._worker, self._submit, self._body, self._shapes = worker, submit, body, shapes
        self._prompt_tokens, self._extra_headers = prompt_tokens, headers

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        ticket = self._submit()
        watcher = asyncio.create_task(self._cancel_on_disconnect(ticket, receive))
        try:
            if self._body.stream:
                await self._stream(ticket, send)
            else:
                await (await self._whole(ticket))(scope, receive, send)
        finally:
            watcher.cancel()
            self._worker.cancel(ticket)

    async def _cancel_on_disconnect(self, ticket: Ticket, receive: Receive) -> None:
        """Also while it waits in the queue, when there is no write that could fail."""
        while (await receive())["type"] != "http.disconnect":
            pass
        self._worker.cancel(ticket)

    async def _whole(self, ticket: Ticket) -> Response:
        replies = [Completion() for _ in range(ticket.choices)]
        async for batch in ticket.batches():
            for index, output in batch:
                replies[index].outputs.append(output)

        def encoded() -> str:
            choices = ",".join(_compact(self._shapes.whole(*reply)) for reply in enumerate(replies))
            usage = self._usage(sum(len(reply.tokens) for reply in replies))
            rest = self._shapes.head | {"object": self._shapes.whole_kind, "usage": usage}
            return f'{_compact(rest)[:-1]},"choices":[{choices}]}}'

        # Many tokens with log-probabilities make megabytes, so this goes a choice at a time, on a
        # thread, and the other clients' streams go on.
        text = await asyncio.to_thread(encoded)
        return Response(text, headers=self._extra_headers, media_type="application/json")

    async def _stream(self, ticket: Ticket, send: Send) -> None:
        shapes, with_usage = self._shapes, self._body.stream_options.include_usage
        head = shapes.head | {"object": shapes.chunk_kind} | ({"usage": None} if with_usage else {})

        async def write(text: str, is_last: bool = False) -> None:
            await send(
                {"type": "http.response.body", "body": text.encode(), "more_body": not is_last}
            )

        def events(choices: Iterable[Json]) -> str:
            return "".join(_event(head | {"choices": [choice]}) for choice in choices)

        headers = self._extra_headers | {
            "Content-Type": "text/event-stream; charset=utf-8",
            "Cache-Control": "no-cache",
            "X-Accel-Buffering": "no",  # or nginx would hold the stream back
        }
        raw = [(name.lower().encode(), value.encode()) for name, value in headers.items()]
        await send({"type": "http.response.start", "status": 200, "headers": raw})
        await write("".join(events(shapes.opening(index)) for index in range(ticket.choices)))
        tokens = 0
        try:
            async for batch in ticket.batches():
                news: dict[int, Completion] = defaultdict(Completion)
                for index, output in batch:
                    news[index].outputs.append(output)
                tokens += sum(len(new.tokens) for new in news.values())
                await write("".join(events(shapes.chunks(*new)) for new in news.items()))
            last = _event(head | {"choices": [], "usage": self._usage(tokens)}) * with_usage
        except Failure as failure:
            last = _event(failure.body)
        await write(last + "data: [DONE]\n\n", is_last=True)

    def _usage(self, tokens: int) -> Json:
        usage = {"prompt_tokens": self._prompt_tokens, "completion_tokens": tokens}
        return usage | {"total_tokens": sum(usage.values())}


def _compact(value: Json) -> str:
    return json.dumps(value, separators=(",", ":"))


def _event(value: Json) -> str:
    return f"data: {_compact(value)}\n\n"
