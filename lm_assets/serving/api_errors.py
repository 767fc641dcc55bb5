"""Errors in OpenAI's form, from which its clients raise their usual exceptions."""

from typing import Any

from starlette.responses import JSONResponse

from lm_assets.progress import printable

_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        self.status, kind = status, _TYPES.get(status, "invalid_request_error")
        error = {
            "message": printable(message[:1000]),
            "type": kind,
            "param": param and printable(param[:200]),
        }
        self.body: dict[str, Any] = {"error": error | {"code": code}}

    def response(self) -> JSONResponse:
        return JSONResponse(self.body, self.status, _HEADERS.get(self.status))
