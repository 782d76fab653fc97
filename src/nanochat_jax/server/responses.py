"""The response to a generation. However it ends, its request leaves the engine."""

import asyncio
import json
from collections import defaultdict
from collections.abc import Callable, Iterable

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from nanochat_jax.inference.generation import Completion
from nanochat_jax.server.failures import Failure
from nanochat_jax.server.schemas import Generation
from nanochat_jax.server.shapes import ChatShapes, Json, TextShapes
from nanochat_jax.server.worker import Ticket, Worker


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
