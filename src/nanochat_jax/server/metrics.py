"""What /metrics reports. No label holds anything that a client wrote."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from nanochat_jax.inference.engine import Engine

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
