"""What every request passes first: its origin, its key and its size."""

import hmac
import json
from typing import Any
from urllib.parse import urlsplit

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from nanochat_jax.errors import PromptTooLong, UserError
from nanochat_jax.server.options import ServerConfig, is_loopback

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class Failure(HTTPException):
    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(status, message, _HEADERS.get(status))
        self.code, self.param = code, param

    @property
    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status_code >= 500 else "invalid_request_error"
        kind = "rate_limit_error" if self.status_code == 429 else kind
        return {
            "error": {"message": self.detail, "type": kind, "param": self.param, "code": self.code}
        }

    @property
    def response(self) -> Response:
        # json.dumps escapes half a surrogate pair, which a message may quote and UTF-8 can't hold.
        return Response(json.dumps(self.body), self.status_code, self.headers, "application/json")


async def respond_to(request: Request, error: Exception) -> Response:
    if isinstance(error, Failure):
        return error.response
    if isinstance(error, HTTPException):
        failure = Failure(error.status_code, f"{error.detail}.")
        failure.headers = error.headers
        return failure.response
    if isinstance(error, RequestValidationError):
        return _invalid(error).response
    code = "context_length_exceeded" if isinstance(error, PromptTooLong) else None
    param = "messages" if "/chat/" in request.url.path else "prompt"
    return Failure(400, str(error), code, param).response


def _invalid(error: RequestValidationError) -> Failure:
    first = error.errors()[0]
    if first["type"] == "json_invalid" or len(first["loc"]) < 2:
        return Failure(400, "The body must be a JSON object, sent as application/json.")
    param = str(first["loc"][1])
    if first["type"] == "extra_forbidden":
        name = ".".join(map(str, first["loc"][1:]))
        return Failure(400, f"{name} isn't supported. Remove it.", "unsupported_parameter", param)
    return Failure(400, f"{param}: {first['msg'].removeprefix('Value error, ')}.", param=param)


HANDLED = (UserError, RequestValidationError, HTTPException)


# What every request passes first: its origin, its key and its size.

# Anything that isn't listed here needs the key. The page has to load before it can ask for one.
OPEN_PATHS = ("/", "/health")
PAGE_FILES = "/page/"


class Guard:
    def __init__(self, app: ASGIApp, config: ServerConfig) -> None:
        self._app, self._config = app, config

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        if failure := self._refusal(scope["path"], Headers(scope=scope)):
            return await failure.response(scope, receive, send)
        size = 0

        async def counted() -> Message:  # a chunked body states no length
            nonlocal size
            message = await receive()
            size += len(message.get("body", b""))
            if size > self._config.max_body_bytes:
                raise self._too_large()
            return message

        await self._app(scope, counted, send)

    def _refusal(self, path: str, headers: Headers) -> Failure | None:
        if path in OPEN_PATHS or path.startswith(PAGE_FILES):
            return None
        if (origin := headers.get("origin")) and not self._allows(origin, headers.get("host", "")):
            return Failure(
                403,
                f"Pages from {origin} may not call this server. "
                f"To let them, start it with --allow-origin {origin}.",
                "origin_not_allowed",
            )
        if key := self._config.api_key:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            is_right = hmac.compare_digest(given.strip().encode(), key.encode())
            if scheme.lower() != "bearer" or not is_right:
                message = "The API key is missing or wrong. Send `Authorization: Bearer KEY`."
                return Failure(401, message, "invalid_api_key")
        if int(headers.get("content-length", 0)) > self._config.max_body_bytes:
            return self._too_large()
        return None

    def _allows(self, origin: str, host: str) -> bool:
        """CORS alone only hides the answer from another site. This spares the work too."""
        if {origin, "*"} & set(self._config.allow_origin):
            return True
        if origin.partition("://")[2] != host:
            return False
        # A site can point its own name at 127.0.0.1, and would then pass for the server's page.
        try:
            return not is_loopback(self._config.host) or is_loopback(
                urlsplit(origin).hostname or ""
            )
        except ValueError:
            return False

    def _too_large(self) -> Failure:
        limit = self._config.max_body_bytes
        return Failure(413, f"The body is over {limit:,} bytes. Send less.", "request_too_large")
