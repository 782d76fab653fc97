"""The routes: OpenAI's two completion endpoints, the model, the metrics and the chat page."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any

import prometheus_client
from fastapi import FastAPI, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles

from nanochat_jax.data.chat_format import chat_prompt
from nanochat_jax.inference.engine import Engine
from nanochat_jax.server import failures
from nanochat_jax.server.metrics import CountResponses, Metrics
from nanochat_jax.server.middleware import PAGE_FILES, Guard
from nanochat_jax.server.options import ServerConfig
from nanochat_jax.server.responses import Answer
from nanochat_jax.server.schemas import ChatRequest, TextRequest
from nanochat_jax.server.shapes import ChatShapes, TextShapes
from nanochat_jax.server.worker import Worker

DROPPED_HEADER = "X-Dropped-Messages"
PAGE = Path(__file__).parent / "page"
PAGE_POLICY = "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'self'"


def create_app(engine: Engine, card: dict[str, Any], config: ServerConfig) -> FastAPI:
    """`card` describes the model for /v1/models, and holds its `id`."""
    metrics, tokenizer = Metrics(engine), engine.model.tokenizer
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
    for kind in failures.HANDLED:
        app.add_exception_handler(kind, failures.respond_to)
    app.add_middleware(Guard, config)
    if config.allow_origin:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=config.allow_origin,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=[DROPPED_HEADER],
        )
    app.add_middleware(CountResponses, metrics)

    @app.post("/v1/completions")
    async def completions(body: TextRequest) -> Response:
        sampling = body.sampling(config.max_tokens)
        worker.check_room(len(body.prompt) * body.n)
        prompts = await asyncio.to_thread(body.prompts, tokenizer)
        for prompt in prompts:
            engine.check(prompt)
        texts = [tokenizer.decode(prompt[1:]) for prompt in prompts]
        each = [text for text in texts for _ in range(body.n)]
        shapes = TextShapes(card["id"], tokenizer, body.logprobs is not None, each, body.echo)
        submit = partial(worker.submit, prompts, body.n, sampling, False, body.stream)
        return Answer(worker, submit, body, shapes, sum(map(len, prompts)), {})

    @app.post("/v1/chat/completions")
    async def chat_completions(body: ChatRequest) -> Response:
        sampling = body.sampling(config.max_tokens)
        worker.check_room(body.n)
        prompt, dropped = await asyncio.to_thread(
            lambda: chat_prompt(body.conversation(), tokenizer, engine.layout.context)
        )
        shapes = ChatShapes(card["id"], tokenizer, body.logprobs)
        submit = partial(worker.submit, [prompt], body.n, sampling, True, body.stream)
        return Answer(worker, submit, body, shapes, len(prompt), {DROPPED_HEADER: str(dropped)})

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{name}")
    async def model(name: str) -> dict[str, Any]:
        if name != card["id"]:
            raise failures.Failure(404, f"The only model here is {card['id']}.", "model_not_found")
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
        return FileResponse(PAGE / "index.html", headers={"Content-Security-Policy": PAGE_POLICY})

    app.mount(PAGE_FILES.rstrip("/"), StaticFiles(directory=PAGE))
    return app
