"""Serves a run over HTTP: loads it, listens, routes requests, and shuts down gracefully.

The routes are OpenAI's two completion endpoints, the model's card, the metrics and the chat page.
"""

import asyncio
import os
import signal
import socket
import sys
import threading
import time
import webbrowser
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path
from types import FrameType
from typing import Any

import prometheus_client
import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles

from nanochat_jax.config import Device, Dtype, EngineConfig, Quantize
from nanochat_jax.config.commands import KEY_VARIABLE, ServerConfig
from nanochat_jax.data.chat_format import chat_prompt
from nanochat_jax.errors import UserError
from nanochat_jax.evals.likelihood import prompt_logprobs
from nanochat_jax.inference.engine import Engine
from nanochat_jax.inference.reply import Logprobs
from nanochat_jax.inference.trained import load
from nanochat_jax.runs.folder import DESCRIPTION, Run
from nanochat_jax.runtime.console import say
from nanochat_jax.runtime.signals import on_stop_signals
from nanochat_jax.server.formats import ChatFormat, TextFormat
from nanochat_jax.server.messages import from_openai
from nanochat_jax.server.middleware import (
    HANDLED_ERRORS,
    PAGE_FILES,
    CountResponses,
    Failure,
    Guard,
    error_response,
    is_loopback,
)
from nanochat_jax.server.responses import GenerationResponse
from nanochat_jax.server.schemas import ChatRequest, Prompt, TextRequest
from nanochat_jax.server.structure import structure_of
from nanochat_jax.server.worker import Metrics, Ticket, Worker

DROPPED_HEADER = "X-Dropped-Messages"  # how many old messages didn't fit the context
PAGE = Path(__file__).parent / "page"
PAGE_POLICY = "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'self'"
# A browser asks whether a file has changed, or it could mix the scripts of two versions.
PAGE_HEADERS = {"Content-Security-Policy": PAGE_POLICY, "Cache-Control": "no-cache"}
# The system would buffer megabytes for a client that has stopped reading, and so hide that it has.
SEND_BUFFER_BYTES = 2**16
DISPLAYS = {"DISPLAY", "WAYLAND_DISPLAY", "BROWSER"}  # without any, a text browser would start
LAST_WORDS_SECONDS = 2  # for the errors of requests that didn't finish in time to go out


def serve(
    folder: Path,
    config: ServerConfig = ServerConfig(),
    engine_config: EngineConfig = EngineConfig(),
    device: Device = "auto",
    dtype: Dtype = "auto",
    architecture: Path | None = None,
    any_port: bool = False,
    quantize: Quantize | None = None,
    opens_page: bool = False,
) -> None:
    """Loads a run and serves it until a signal stops it.

    With `any_port`, a port that is taken gives way to a free one. With `opens_page`, a browser
    is pointed at the chat page.
    """
    config = replace(config, api_key=config.api_key or os.environ.get(KEY_VARIABLE))
    with bind(config.host, config.port, any_port) as listener:
        run = Run.open(folder)
        model = load(folder, device, dtype, architecture, quantize=quantize)
        card = {
            "id": run.name,
            "created": int((run.folder / DESCRIPTION).stat().st_mtime),
            "context": model.config.context,
            "base": run.is_base,
            "synthetic": run.is_synthetic,
        }
        serve_engine(Engine(model, engine_config), card, config, listener, opens_page)


def serve_engine(
    engine: Engine,
    card: dict[str, object],
    config: ServerConfig,
    listener: socket.socket,
    opens_page: bool = False,
) -> None:
    """Compiles the engine's steps, and then answers on `listener` until a signal stops it."""
    layout = engine.layout
    address, port = listener.getsockname()[:2]
    say(f"Starting the engine, with {layout.rows} rows and {layout.pages:,} pages.")
    engine.warm_up()
    app = create_app(engine, card, replace(config, host=address))
    server = DrainingServer(app, config)
    if not is_loopback(address) and not config.api_key:
        say(f"Warning: anyone who can reach {address} can use this model. Set {KEY_VARIABLE}.")
    listener.listen()
    host = f"[{config.host}]" if ":" in config.host else config.host
    # A signal is handled as soon as the address is out. uvicorn's own handlers leave out SIGHUP.
    with on_stop_signals(lambda number: server.handle_exit(number, None)):
        say(f"Chat at http://{host}:{port}/ (Ctrl-C stops it)")
        if opens_page and (sys.platform != "linux" or DISPLAYS & os.environ.keys()):
            address = f"http://{host}:{port}/"  # a browser may not return until it is closed
            threading.Thread(target=webbrowser.open, args=(address,), daemon=True).start()
        server.run([listener])


def create_app(engine: Engine, card: dict[str, Any], config: ServerConfig) -> FastAPI:
    """Returns the app with all its routes. `card` is what /v1/models says, and has an `id`."""
    tokenizer = engine.model.tokenizer
    metrics = Metrics(engine)
    worker = Worker(engine, config, metrics)
    card = {"object": "model", "owned_by": "nanochat-jax", **card}

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        worker.start()
        yield
        worker.stop()

    # FastAPI's own documentation pages load their scripts from elsewhere.
    app = FastAPI(title="nanochat-jax", lifespan=lifespan, docs_url=None, redoc_url=None)
    app.state.worker = worker
    for kind in HANDLED_ERRORS:
        app.add_exception_handler(kind, error_response)
    # A request meets these in reverse order: it is counted, gets CORS headers, and is checked.
    app.add_middleware(Guard, config)
    if config.allow_origin:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=config.allow_origin,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=[DROPPED_HEADER],
        )
    app.add_middleware(CountResponses, metrics.responses)

    scorer = asyncio.Lock()  # one prompt at a time, beside the engine

    async def score_prompts(
        prompts: list[Prompt], body: TextRequest, request: Request
    ) -> list[list[Logprobs]]:
        if body.n * sum(len(prompt.ids) for prompt in prompts) > config.max_tokens:
            limit = f"This server scores at most {config.max_tokens:,} tokens for a request."
            raise Failure(400, f"{limit} Send fewer prompts.", param="prompt")
        scores = []
        for ids, _ in prompts:
            async with scorer:
                if await request.is_disconnected():
                    raise Failure(499, "The client left.", "left")
                top = body.logprobs or 0
                scores.append(await asyncio.to_thread(prompt_logprobs, engine.model, ids, top))
        return scores

    @app.post("/v1/completions")
    async def completions(body: TextRequest, request: Request) -> Response:
        sampling, constraints = body.sampling(config.max_tokens), body.constraints(tokenizer)
        worker.check_room(len(body.prompt) * body.n)
        prompts = await asyncio.to_thread(body.prompts, tokenizer)
        for prompt in prompts:
            engine.check(prompt.ids)
        is_scored = body.echo and body.logprobs is not None
        scores = await score_prompts(prompts, body, request) if is_scored else []
        reply_format = TextFormat(card["id"], tokenizer, body, prompts, scores)
        ids = [prompt.ids for prompt in prompts]
        ticket = Ticket(ids, body.n, sampling, None, constraints, body.stream)
        return GenerationResponse(worker, ticket, reply_format, body.stream_options.include_usage)

    @app.post("/v1/chat/completions")
    async def chat_completions(body: ChatRequest) -> Response:
        sampling = body.sampling(config.max_tokens)
        worker.check_room(body.n)
        listed, tools, matcher = await asyncio.to_thread(structure_of, body, tokenizer)
        goes_on = body.continue_final_message and matcher is None  # a grammar is for a whole reply
        prompt, dropped = await asyncio.to_thread(
            lambda: chat_prompt(
                from_openai(body.messages),
                body.with_template_variables(tokenizer),
                engine.layout.context,
                listed,
                goes_on,
            )
        )
        reply_format = ChatFormat(card["id"], tokenizer, body.logprobs, tools)
        constraints = body.constraints(tokenizer, matcher)
        ticket = Ticket([prompt], body.n, sampling, tools, constraints, body.stream)
        headers = {DROPPED_HEADER: str(dropped)}
        return GenerationResponse(
            worker, ticket, reply_format, body.stream_options.include_usage, headers
        )

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{name}")
    async def model(name: str) -> dict[str, Any]:
        if name != card["id"]:
            raise Failure(404, f"The only model here is {card['id']}.", "model_not_found")
        return card

    @app.head("/health", include_in_schema=False)
    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/metrics")
    async def prometheus() -> Response:
        text = prometheus_client.generate_latest(metrics.registry)
        return Response(text, media_type="text/plain; version=0.0.4")

    @app.api_route("/", methods=["GET", "HEAD"], include_in_schema=False)
    async def page() -> Response:
        return FileResponse(PAGE / "index.html", headers=PAGE_HEADERS)

    app.mount(PAGE_FILES.rstrip("/"), PageFiles(directory=PAGE))
    return app


class PageFiles(StaticFiles):
    """The page's scripts and its style sheet."""

    def file_response(self, *args: Any, **kwargs: Any) -> Response:
        response = super().file_response(*args, **kwargs)
        response.headers.update(PAGE_HEADERS)
        return response


class DrainingServer(uvicorn.Server):
    """Stops listening at a signal, and lets open requests finish or tells them that they won't."""

    def __init__(self, app: FastAPI, config: ServerConfig) -> None:
        self._worker: Worker = app.state.worker
        self._seconds = config.drain_seconds
        self._is_hurried = False
        super().__init__(uvicorn.Config(app, log_level="error", ws="none"))

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        # uvicorn's own would cancel the requests with a traceback each, and raise the signal again.
        self._is_hurried = self.should_exit and sig == signal.SIGINT  # Ctrl-C while draining
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if count := len(self.server_state.tasks):
            say(f"Open requests ({count}) get {self._seconds:g} s to finish. Ctrl-C ends them now.")
        deadline = asyncio.create_task(self._end_requests_in_time())
        await super().shutdown(sockets)
        deadline.cancel()

    async def _end_requests_in_time(self) -> None:
        """Waits out the time for draining, fails the requests that remain, and hangs up."""
        end = time.monotonic() + self._seconds
        while time.monotonic() < end and not self._is_hurried:
            await asyncio.sleep(0.05)
        self._worker.close(Failure(503, "The server is shutting down.", "shutting_down"))
        await asyncio.sleep(LAST_WORDS_SECONDS)
        for connection in list(self.server_state.connections):
            connection.transport.abort()


def bind(host: str, port: int, any_port: bool = False) -> socket.socket:
    """Returns a socket that holds the port, and doesn't listen yet.

    It is made before the model loads, so that a port that is taken is reported at once.
    """
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    # With IPPROTO_TCP named, asyncio turns off Nagle's delay, which would hold back tokens.
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SEND_BUFFER_BYTES)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        if any_port and port:
            say(f"Port {port} is taken, so the page gets another.")
            return bind(host, 0)
        raise UserError(
            f"Can't listen on {host}:{port} ({error.strerror}). Choose another --host or --port."
        ) from None
    return listener
