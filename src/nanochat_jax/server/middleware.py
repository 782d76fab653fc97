"""What every request passes first: its origin, its key and its size."""

import hmac
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from nanochat_jax.server.failures import Failure
from nanochat_jax.server.options import ServerConfig, is_loopback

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
