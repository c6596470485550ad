"""Errors in the shape of OpenAI's API, and the JSON responses that carry them and everything else."""

import json
import logging
import traceback
from typing import Any

from starlette.responses import Response

_log = logging.getLogger("outrider")

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "server_error",
    507: "server_error",
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_LONGEST_MESSAGE = 2000

to_json = json.JSONEncoder(separators=(",", ":")).encode


class ApiError(Exception):
    """An error to send to the client. `param` is the request's field at fault."""

    def __init__(self, message: str, param: str | None = None, status: int = 400) -> None:
        super().__init__(message[:_LONGEST_MESSAGE])
        self.param, self.status = param, status

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.status}}

    def response(self) -> Response:
        return json_response(self.body(), self.status, _HEADERS.get(self.status))


def json_response(body: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(to_json(body), status, headers, "application/json")


def as_api_error(error: Exception) -> ApiError:
    """What the client is told of an exception. Any but an `ApiError` is a bug, which is logged and becomes a 500."""
    if isinstance(error, ApiError):
        return error.with_traceback(None)  # The traceback would keep the request's memory in a reference cycle.
    frames = "".join(traceback.format_tb(error.__traceback__))  # Not the message, which may quote a prompt.
    _log.error("a request failed with %s:\n%s", type(error).__name__, frames.rstrip())
    return ApiError("the server failed on this request; its log says where", status=500)
