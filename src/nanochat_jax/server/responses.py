"""Sends a request's tokens to its client in OpenAI's JSON, whole or as server-sent events.

`formats.py` words each choice.
"""

import asyncio
import json
from collections import defaultdict
from collections.abc import Iterable

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from nanochat_jax.inference.generation import Completion
from nanochat_jax.server.formats import ChatFormat, Json, TextFormat
from nanochat_jax.server.middleware import Failure
from nanochat_jax.server.worker import Ticket, Worker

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
        reply_format: ChatFormat | TextFormat,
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


def _compact(value: Json) -> str:
    return json.dumps(value, separators=(",", ":"))


def _event(value: Json) -> str:
    """Returns a value as one server-sent event."""
    return f"data: {_compact(value)}\n\n"
