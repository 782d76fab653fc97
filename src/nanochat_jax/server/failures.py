"""Every failure as OpenAI's error body."""

import json
from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from nanochat_jax.errors import PromptTooLong, UserError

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
