"""Runs the engine on a thread of its own, and hands its outputs to the event loop."""

import asyncio
import queue
import threading
import time
import traceback
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from nanochat_jax.config import Sampling
from nanochat_jax.inference.engine import Engine
from nanochat_jax.inference.reply import Output
from nanochat_jax.server.middleware import Failure
from nanochat_jax.server.options import ServerConfig

SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class Metrics(Collector):
    def __init__(self, engine: Engine) -> None:
        self._scheduler, self.registry = engine.scheduler, CollectorRegistry()

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, labels, "nanochat", registry=self.registry)

        self.responses = counter("http_responses", "Responses, by their status.", "status")
        self.choices = counter("choices", "Choices that have ended, by the reason.", "reason")
        self.prompt_tokens = counter("prompt_tokens", "Tokens in the prompts that were accepted.")
        self.generated_tokens = counter("generated_tokens", "Tokens generated.")
        self.first_token_seconds = Histogram(
            "nanochat_time_to_first_token_seconds",
            "From a request's acceptance to its first token.",
            buckets=SECONDS,
            registry=self.registry,
        )
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

    def collect(self) -> Iterator[Metric]:
        scheduler = self._scheduler
        pool, totals = scheduler.pool, scheduler.totals
        for name, meaning, value in (
            ("requests_running", "Choices that hold a row.", len(scheduler.running)),
            ("requests_waiting", "Choices that wait for one.", len(scheduler.waiting)),
            ("pages", "Pages in the cache.", pool.size),
            ("pages_used", "Pages that a request holds.", pool.size - pool.free),
        ):
            yield GaugeMetricFamily(f"nanochat_{name}", meaning, value)
        for name, meaning, value in (
            ("fed_tokens", "Tokens that went through the model.", totals.fed_tokens),
            ("reused_tokens", "Tokens that were found in the cache.", totals.reused_tokens),
            ("preemptions", "Times that a request gave up its pages.", totals.preemptions),
        ):
            yield CounterMetricFamily(f"nanochat_{name}", meaning, value)


class CountResponses:
    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app, self._metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def counted(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._metrics.responses.labels(message["status"]).inc()
            await send(message)

        await self._app(scope, receive, counted)


# Runs the engine on a thread of its own, and hands its outputs to the event loop.

# A write to a socket costs as much as a small model's token, so a fast stream goes out in batches.
# Its first and last tokens never wait.
BATCH_SECONDS = 0.04


class Ticket:
    """One HTTP request's choices. The worker appends to it, and never waits for its reader."""

    def __init__(self, choices: int, is_streamed: bool) -> None:
        self.choices, self.is_streamed = choices, is_streamed
        self.unread: deque[tuple[int, Output]] = deque()  # each with the index of its choice
        self.news = asyncio.Event()
        self.requests: dict[int, int] = {}  # from the engine's id to the index, while unfinished
        self.failure: Failure | None = None
        self.is_over = False
        self.asked_at = time.monotonic()
        self.woken_at: float | None = None
        self.unread_since: float | None = None

    async def batches(self) -> AsyncIterator[list[tuple[int, Output]]]:
        is_over = False
        while not is_over:
            await self.news.wait()
            self.news.clear()
            is_over = self.is_over  # before the tokens are taken, or the last could be lost
            self.unread_since = None
            yield [self.unread.popleft() for _ in range(len(self.unread))]
        if self.failure:
            raise self.failure


class Worker:
    """Only its thread touches the engine. The public methods are for the event loop."""

    def __init__(self, engine: Engine, config: ServerConfig, metrics: Metrics) -> None:
        self._engine, self._config, self._metrics = engine, config, metrics
        self._commands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._tickets: dict[int, Ticket] = {}
        self._to_wake: set[Ticket] = set()
        # Each count has one thread that writes it.
        self._accepted = self._ended = 0
        self._closed_by: Failure | None = None
        self._thread = threading.Thread(target=self._run, daemon=True)

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._thread.start()

    def stop(self) -> None:
        self._commands.put(None)
        self._thread.join()

    def check_room(self, choices: int) -> None:
        if self._closed_by:
            raise self._closed_by
        room = self._engine.layout.rows + self._config.max_queue
        if choices > room:
            message = (
                f"That makes {choices:,} choices, and the server holds {room:,}. Ask for fewer."
            )
            raise Failure(400, message, param="n")
        if self._accepted - self._ended + choices > room:
            raise Failure(429, "The server's queue is full. Try again soon.", "rate_limit_exceeded")

    def submit(
        self, prompts: list[list[int]], n: int, sampling: Sampling, tools: bool, is_streamed: bool
    ) -> Ticket:
        """Takes prompts that the engine has checked. Every ticket must be given to `cancel`."""
        ticket = Ticket(len(prompts) * n, is_streamed)
        self.check_room(ticket.choices)
        self._accepted += ticket.choices

        def add() -> None:
            for index in range(ticket.choices):
                request = self._engine.add(
                    prompts[index // n], sampling.for_sample(index % n), tools
                )
                self._tickets[request], ticket.requests[request] = ticket, index

        self._commands.put(add)
        self._metrics.prompt_tokens.inc(sum(map(len, prompts)))
        return ticket

    def cancel(self, ticket: Ticket) -> None:
        # 499 is nginx's status for a client that left. Only the metrics ever see it.
        self._commands.put(lambda: self._fail(ticket, Failure(499, "The client left.", "left")))

    def close(self, failure: Failure) -> None:
        """Fails every request, and every later one."""
        self._closed_by = failure

        def fail() -> None:
            for ticket in set(self._tickets.values()):
                self._fail(ticket, failure)

        self._commands.put(fail)

    def _run(self) -> None:
        while True:
            while not (self._engine.busy and self._commands.empty()):
                self._wake()
                if (command := self._commands.get()) is None:
                    return
                command()
            try:
                self._deliver(self._engine.step())
            except Exception:
                traceback.print_exc()
                message = "The model failed on this request. The server's log says why."
                for request, ticket in list(self._tickets.items()):
                    if request not in self._engine:
                        self._fail(ticket, Failure(500, message, "step_failed"))
            self._wake()

    def _deliver(self, outputs: list[Output]) -> None:
        for output in outputs:
            ticket = self._tickets[output.request]
            ticket.unread.append((ticket.requests[output.request], output))
            if ticket.is_streamed or ticket.woken_at is None:
                self._to_wake.add(ticket)
            if output.finish_reason:
                self._end(ticket, output.request, output.finish_reason)
        self._metrics.generated_tokens.inc(sum(output.kind != "end" for output in outputs))

    def _end(self, ticket: Ticket, request: int, reason: str) -> None:
        self._engine.cancel(request)
        del self._tickets[request], ticket.requests[request]
        self._ended += 1
        self._metrics.choices.labels(reason).inc()
        if not ticket.requests:
            ticket.is_over = True
            self._to_wake.add(ticket)

    def _fail(self, ticket: Ticket, failure: Failure) -> None:
        for request in list(ticket.requests):
            ticket.failure = failure
            self._end(ticket, request, str(failure.code))

    def _wake(self) -> None:
        now, due = time.monotonic(), []
        for ticket in list(self._to_wake):
            if now - (ticket.unread_since or now) > self._config.stall_seconds:
                self._fail(ticket, Failure(408, "The stream wasn't being read.", "stalled"))
            if ticket.woken_at is None and ticket.unread:
                self._metrics.first_token_seconds.observe(now - ticket.asked_at)
            if ticket.is_over or ticket.woken_at is None or now - ticket.woken_at > BATCH_SECONDS:
                ticket.woken_at, ticket.unread_since = now, ticket.unread_since or now
                due.append(ticket)
        if due:
            self._to_wake.difference_update(due)
            self._loop.call_soon_threadsafe(_announce, due)


def _announce(tickets: list[Ticket]) -> None:
    for ticket in tickets:
        ticket.news.set()
