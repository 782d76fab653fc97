"""What stands around every route: the checks of a request, and the errors in OpenAI's form."""

import hmac
import ipaddress
import json
from typing import Any
from urllib.parse import urlsplit

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from prometheus_client import Counter
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from nanochat_jax.config.commands import ServerConfig
from nanochat_jax.errors import PromptTooLong, UserError

# Any other path needs the API key. The page has to load before it can ask for one.
OPEN_PATHS = ("/", "/health")
PAGE_FILES = "/page/"
HANDLED_ERRORS = (UserError, RequestValidationError, HTTPException)  # by `error_response`
HEADERS_BY_STATUS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class Failure(HTTPException):
    """An error as OpenAI's API reports it. `param` names the field of the request at fault."""

    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(status, message, HEADERS_BY_STATUS.get(status))
        self.code = code
        self.param = param

    @property
    def body(self) -> dict[str, Any]:
        if self.status_code == 429:
            kind = "rate_limit_error"
        elif self.status_code >= 500:
            kind = "server_error"
        else:
            kind = "invalid_request_error"
        return {
            "error": {"message": self.detail, "type": kind, "param": self.param, "code": self.code}
        }

    @property
    def response(self) -> Response:
        # json.dumps escapes half a surrogate pair, which a message may quote and UTF-8 can't hold.
        return Response(json.dumps(self.body), self.status_code, self.headers, "application/json")


class Guard:
    """Middleware that refuses a request from another site, without the API key, or too large."""

    def __init__(self, app: ASGIApp, config: ServerConfig) -> None:
        self._app = app
        self._config = config

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        if failure := self._refusal(scope["path"], Headers(scope=scope)):
            return await failure.response(scope, receive, send)
        size = 0

        async def receive_within_limit() -> Message:  # a chunked body states no length
            nonlocal size
            message = await receive()
            size += len(message.get("body", b""))
            if size > self._config.max_body_bytes:
                raise self._too_large()
            return message

        await self._app(scope, receive_within_limit, send)

    def _refusal(self, path: str, headers: Headers) -> Failure | None:
        """Returns the reason to refuse a request for its headers, or None if there is none."""
        if path in OPEN_PATHS or path.startswith(PAGE_FILES):
            return None
        origin = headers.get("origin")
        if origin and not self._allows_origin(origin, headers.get("host", "")):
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

    def _allows_origin(self, origin: str, host: str) -> bool:
        """Says whether a page from the site `origin` may call the server, known to it as `host`.

        CORS alone only hides the answer from another site. Refusing spares the work too.
        """
        if origin in self._config.allow_origin or "*" in self._config.allow_origin:
            return True
        if origin.partition("://")[2] != host:
            return False
        if not is_loopback(self._config.host):
            return True
        # A site can point its own name at 127.0.0.1 (DNS rebinding), and would then pass for the
        # server's page.
        try:
            return is_loopback(urlsplit(origin).hostname or "")
        except ValueError:
            return False

    def _too_large(self) -> Failure:
        limit = self._config.max_body_bytes
        return Failure(413, f"The body is over {limit:,} bytes. Send less.", "request_too_large")


class CountResponses:
    """Middleware that counts the responses by their status, for the metrics."""

    def __init__(self, app: ASGIApp, responses: Counter) -> None:
        self._app = app
        self._responses = responses

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def count_and_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._responses.labels(message["status"]).inc()
            await send(message)

        await self._app(scope, receive, count_and_send)


async def error_response(request: Request, error: Exception) -> Response:
    """Turns any of HANDLED_ERRORS into a response in OpenAI's form."""
    if isinstance(error, Failure):
        return error.response
    if isinstance(error, HTTPException):
        failure = Failure(error.status_code, f"{error.detail}.")
        failure.headers = error.headers
        return failure.response
    if isinstance(error, RequestValidationError):
        return _invalid_body(error).response
    # What remains is a UserError, from the tokenizer or the engine, about the prompt.
    code = "context_length_exceeded" if isinstance(error, PromptTooLong) else None
    param = "messages" if "/chat/" in request.url.path else "prompt"
    return Failure(400, str(error), code, param).response


def _invalid_body(error: RequestValidationError) -> Failure:
    """Describes the first fault in a request's body."""
    first = error.errors()[0]
    field_path = first["loc"][1:]  # it starts with "body"
    if first["type"] == "json_invalid" or not field_path:
        return Failure(400, "The body must be a JSON object, sent as application/json.")
    param = str(field_path[0])
    if first["type"] == "extra_forbidden":
        name = ".".join(map(str, field_path))
        return Failure(400, f"{name} isn't supported. Remove it.", "unsupported_parameter", param)
    return Failure(400, f"{param}: {first['msg'].removeprefix('Value error, ')}.", param=param)


def is_loopback(host: str) -> bool:
    """Says whether an address or a host's name means this machine only."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
