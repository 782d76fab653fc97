"""Runs the engine on a thread of its own, and hands its outputs to the event loop.

The event loop sends the thread commands through a queue. The thread carries them out between the
engine's steps, so that a new request joins the running batch (continuous batching). It puts each
new token on its request's `Ticket`, and keeps the figures that /metrics shows.
"""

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

from nanochat_jax.config import Sampling
from nanochat_jax.config.commands import ServerConfig
from nanochat_jax.inference.engine import Engine
from nanochat_jax.inference.reply import Output
from nanochat_jax.inference.steering import Constraints
from nanochat_jax.inference.tools import Toolbox
from nanochat_jax.server.middleware import Failure

# A write to a socket costs as much as a small model's token, so a fast stream goes out in batches.
# Its first and last tokens never wait.
BATCH_SECONDS = 0.04
LATENCY_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)  # in seconds


class Ticket:
    """What one HTTP request asks of the engine, and the tokens that have come of it so far.

    It has `n` choices for each prompt, and each choice is one request of the engine's. The worker
    appends tokens to it, and never waits for its reader.
    """

    def __init__(
        self,
        prompts: list[list[int]],
        n: int,
        sampling: Sampling | None,
        tools: Toolbox | None,
        constraints: Constraints,
        is_streamed: bool,
    ) -> None:
        self.prompts = prompts
        self.n = n
        self.sampling = sampling  # None if no token is wanted
        self.tools = tools
        self.constraints = constraints
        self.is_streamed = is_streamed
        self.choices = len(prompts) * n
        self.prompt_tokens = sum(len(prompt) for prompt in prompts)

        self.unfinished: dict[int, int] = {}  # from the engine's request id to the choice's index
        self.unread: deque[tuple[int, Output]] = deque()  # each with the index of its choice
        self.has_news = asyncio.Event()
        self.failure: Failure | None = None
        self.is_over = False

        self.asked_at = time.monotonic()
        self.woken_at: float | None = None  # when the reader was last told of new tokens
        self.unread_since: float | None = None  # when it was first told of those that still wait

    async def batches(self) -> AsyncIterator[list[tuple[int, Output]]]:
        """Yields the new tokens as they come, and raises the failure if there was one."""
        is_over = False
        while not is_over:
            await self.has_news.wait()
            self.has_news.clear()
            is_over = self.is_over  # before the tokens are taken, or the last could be lost
            self.unread_since = None
            yield [self.unread.popleft() for _ in range(len(self.unread))]
        if self.failure:
            raise self.failure


class Worker:
    """Owns the engine's thread, which alone touches the engine.

    The public methods are for the event loop, and the private ones run on the thread.
    """

    def __init__(self, engine: Engine, config: ServerConfig, metrics: "Metrics") -> None:
        self._engine = engine
        self._config = config
        self._metrics = metrics
        self._commands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._tickets: dict[int, Ticket] = {}  # by the engine's request id
        self._to_wake: set[Ticket] = set()
        # Each count of choices is written by one thread only, and so needs no lock.
        self._accepted = 0
        self._ended = 0
        self._closed_by: Failure | None = None
        self._thread = threading.Thread(target=self._run, daemon=True)

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._thread.start()

    def stop(self) -> None:
        self._commands.put(None)
        self._thread.join()

    def check_room(self, choices: int) -> None:
        """Raises a Failure unless the engine's rows and the queue can take this many more."""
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

    def submit(self, ticket: Ticket) -> None:
        """Starts a ticket. `cancel` must follow in the end."""
        for prompt in ticket.prompts:  # here, since a refusal on the engine's thread would end that
            self._engine.check(prompt)
        self.check_room(ticket.choices)
        self._accepted += ticket.choices
        self._commands.put(lambda: self._add(ticket))
        self._metrics.prompt_tokens.inc(ticket.prompt_tokens)

    def cancel(self, ticket: Ticket) -> None:
        """Takes the ticket's unfinished choices, if it has any, out of the engine."""
        # 499 is nginx's status for a client that left. Only the metrics ever see it.
        self._commands.put(lambda: self._fail(ticket, Failure(499, "The client left.", "left")))

    def close(self, failure: Failure) -> None:
        """Fails every request, and every later one."""
        self._closed_by = failure
        self._commands.put(lambda: self._fail_all(failure))

    def _run(self) -> None:
        """Steps the engine while it has work, and carries out the commands between steps."""
        while True:
            while not self._engine.busy or not self._commands.empty():
                self._wake_readers()
                command = self._commands.get()  # an idle engine waits here
                if command is None:
                    return
                command()
            try:
                self._deliver(self._engine.step())
            except Exception:
                traceback.print_exc()
                message = "The model failed on this request. The server's log says why."
                for request, ticket in list(self._tickets.items()):
                    if request not in self._engine:  # it dropped those of the failed step
                        self._fail(ticket, Failure(500, message, "step_failed"))
            self._wake_readers()

    def _add(self, ticket: Ticket) -> None:
        if ticket.sampling is None:
            nothing = Output(request=-1, token=-1, kind="end", text="", finish_reason="length")
            ticket.unread.extend((index, nothing) for index in range(ticket.choices))
            ticket.is_over = True
            self._ended += ticket.choices
            self._to_wake.add(ticket)
            return
        for index in range(ticket.choices):
            prompt = ticket.prompts[index // ticket.n]
            sampling = ticket.sampling.for_sample(index % ticket.n)
            request = self._engine.add(prompt, sampling, ticket.tools, ticket.constraints)
            self._tickets[request] = ticket
            ticket.unfinished[request] = index

    def _deliver(self, outputs: list[Output]) -> None:
        """Puts the outputs of one step on their tickets."""
        for output in outputs:
            ticket = self._tickets[output.request]
            ticket.unread.append((ticket.unfinished[output.request], output))
            if ticket.is_streamed or ticket.woken_at is None:
                self._to_wake.add(ticket)
            if output.finish_reason:
                self._end_choice(ticket, output.request, output.finish_reason)
        self._metrics.generated_tokens.inc(sum(output.kind != "end" for output in outputs))

    def _end_choice(self, ticket: Ticket, request: int, reason: str) -> None:
        self._engine.cancel(request)
        del self._tickets[request]
        del ticket.unfinished[request]
        self._ended += 1
        self._metrics.choices.labels(reason).inc()
        if not ticket.unfinished:
            ticket.is_over = True
            self._to_wake.add(ticket)

    def _fail(self, ticket: Ticket, failure: Failure) -> None:
        """Ends the ticket's unfinished choices. A ticket that is already over is left as it is."""
        for request in list(ticket.unfinished):
            ticket.failure = failure
            self._end_choice(ticket, request, str(failure.code))

    def _fail_all(self, failure: Failure) -> None:
        for ticket in set(self._tickets.values()):
            self._fail(ticket, failure)

    def _wake_readers(self) -> None:
        """Tells the event loop which tickets are due to be read, and fails those that stalled."""
        now = time.monotonic()
        due = []
        for ticket in list(self._to_wake):
            waited = now - (ticket.unread_since or now)
            if waited > self._config.stall_seconds:
                self._fail(ticket, Failure(408, "The stream wasn't being read.", "stalled"))
            if ticket.woken_at is None and ticket.unread:
                self._metrics.first_token_seconds.observe(now - ticket.asked_at)
            if ticket.is_over or ticket.woken_at is None or now - ticket.woken_at > BATCH_SECONDS:
                ticket.woken_at = now
                ticket.unread_since = ticket.unread_since or now
                due.append(ticket)
        if due:
            self._to_wake.difference_update(due)
            self._loop.call_soon_threadsafe(_announce, due)


def _announce(tickets: list[Ticket]) -> None:
    """Wakes the tickets' readers. It runs on the event loop, as an Event isn't thread-safe."""
    for ticket in tickets:
        ticket.has_news.set()


class Metrics(Collector):
    """The figures that /metrics shows to Prometheus."""

    def __init__(self, engine: Engine) -> None:
        self._scheduler = engine.scheduler
        self.registry = CollectorRegistry()

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, labels, namespace="nanochat", registry=self.registry)

        self.responses = counter("http_responses", "Responses, by their status.", "status")
        self.choices = counter("choices", "Choices that have ended, by the reason.", "reason")
        self.prompt_tokens = counter("prompt_tokens", "Tokens in the prompts that were accepted.")
        self.generated_tokens = counter("generated_tokens", "Tokens generated.")
        self.first_token_seconds = Histogram(
            "nanochat_time_to_first_token_seconds",
            "From a request's acceptance to its first token.",
            buckets=LATENCY_BUCKETS,
            registry=self.registry,
        )
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

    def collect(self) -> Iterator[Metric]:
        """Yields the scheduler's own figures, as they are at the moment of asking."""
        scheduler = self._scheduler
        pool, totals = scheduler.pool, scheduler.totals
        for name, meaning, value in (
            ("requests_running", "Choices that hold a row.", len(scheduler.running)),
            ("requests_waiting", "Choices that wait for one.", len(scheduler.waiting)),
            ("pages", "Pages in the KV cache.", pool.size),
            ("pages_used", "Pages that a request holds.", pool.size - pool.free),
        ):
            yield GaugeMetricFamily(f"nanochat_{name}", meaning, value)
        for name, meaning, value in (
            ("fed_tokens", "Tokens that went through the model.", totals.fed_tokens),
            ("reused_tokens", "Tokens that were found in the prefix cache.", totals.reused_tokens),
            ("preemptions", "Times that a request gave up its pages.", totals.preemptions),
        ):
            yield CounterMetricFamily(f"nanochat_{name}", meaning, value)
