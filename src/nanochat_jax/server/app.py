"""The routes: OpenAI's two completion endpoints, the model's description, and the chat page."""

import json
import time
import uuid
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, StreamingResponse
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException

from nanochat_jax.data.conversations import chat_prompt
from nanochat_jax.errors import PromptTooLong, UserError
from nanochat_jax.inference.engine import Engine
from nanochat_jax.inference.text import Completion, text_prompt
from nanochat_jax.server.schemas import ChatRequest, Generation, TextRequest
from nanochat_jax.server.worker import EngineFailed, Worker

DROPPED_HEADER = "X-Dropped-Messages"


def create_app(engine: Engine, card: dict[str, Any]) -> FastAPI:
    """`card` describes the model for /v1/models, and holds its `id`."""
    worker, model = Worker(engine), engine.model

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        worker.start()
        yield
        worker.stop()

    # FastAPI's own documentation pages load their scripts from elsewhere.
    app = FastAPI(title="nanochat-jax", lifespan=lifespan, docs_url=None, redoc_url=None)
    for kind in (UserError, RequestValidationError, EngineFailed, HTTPException):
        app.add_exception_handler(kind, _error_response)

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [{"object": "model", "owned_by": "nanochat-jax", **card}]}

    @app.post("/v1/completions")
    async def completions(body: TextRequest, request: Request) -> Response:
        prompt = text_prompt(body.prompt, model.tokenizer)
        return await _Reply(worker, card["id"], body, prompt).respond(request)

    @app.post("/v1/chat/completions")
    async def chat_completions(body: ChatRequest, request: Request) -> Response:
        prompt, dropped = chat_prompt(body.messages, model.tokenizer, model.config.context)
        response = await _Reply(worker, card["id"], body, prompt).respond(request)
        response.headers[DROPPED_HEADER] = str(dropped)
        return response

    page = StaticFiles(directory=Path(__file__).parent / "page", html=True)
    app.mount("/", page)
    return app


class _Reply:
    """One generation in OpenAI's shapes, whole or as server-sent events."""

    def __init__(self, worker: Worker, name: str, body: Generation, prompt: list[int]) -> None:
        worker.engine.check(prompt)
        self._body, self._prompt = body, prompt
        self._is_chat = isinstance(body, ChatRequest)
        self._outputs = worker.generate(prompt, body.sampling())
        self._head = {
            "id": f"{'chatcmpl' if self._is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": name,
        }

    async def respond(self, request: Request) -> Response:
        if self._body.stream:
            return StreamingResponse(self._events(), media_type="text/event-stream")
        completion = Completion()
        async with aclosing(self._outputs):
            async for output in self._outputs:
                completion.add(output)
                if await request.is_disconnected():
                    break
        usage = {"prompt_tokens": len(self._prompt), "completion_tokens": len(completion.ids)}
        usage["total_tokens"] = sum(usage.values())
        whole = self._shape(completion.text, completion.finish_reason, with_role=True)
        return JSONResponse(whole | {"usage": usage})

    async def _events(self) -> AsyncIterator[str]:
        if self._is_chat:
            yield _event(self._shape("", None, with_role=True))
        try:
            async with aclosing(self._outputs):
                async for output in self._outputs:
                    if output.text:
                        yield _event(self._shape(output.text, None))
            yield _event(self._shape("", output.finish_reason))
        except EngineFailed as error:
            yield _event(_error_body(error))
        yield "data: [DONE]\n\n"

    def _shape(self, text: str, finish: str | None, with_role: bool = False) -> dict[str, Any]:
        choice: dict[str, Any] = {"index": 0, "logprobs": None, "finish_reason": finish}
        if not self._is_chat:
            return self._head | {"object": "text_completion", "choices": [choice | {"text": text}]}
        key, kind = ("delta", ".chunk") if self._body.stream else ("message", "")
        choice[key] = ({"role": "assistant"} if with_role else {}) | {"content": text}
        return self._head | {"object": f"chat.completion{kind}", "choices": [choice]}


def _event(value: dict[str, Any]) -> str:
    return f"data: {json.dumps(value)}\n\n"


def _error_body(error: Exception) -> dict[str, Any]:
    message, param = error.detail if isinstance(error, HTTPException) else str(error), None
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        param = ".".join(map(str, first["loc"][1:])) if first["type"] != "json_invalid" else None
        problem = "not supported" if first["type"] == "extra_forbidden" else first["msg"]
        message = f"{param or 'The body'}: {problem}."
    kind = "server_error" if isinstance(error, EngineFailed) else "invalid_request_error"
    code = "context_length_exceeded" if isinstance(error, PromptTooLong) else None
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


async def _error_response(_: Request, error: Exception) -> Response:
    status = getattr(error, "status_code", 500 if isinstance(error, EngineFailed) else 400)
    return Response(json.dumps(_error_body(error)), status, media_type="application/json")
