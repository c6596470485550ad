"""Failures in OpenAI's shape."""

import json
import logging
import re
import traceback
from collections.abc import Collection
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


def refusal(error: ValueError, fields: Collection[str], prompt_field: str) -> ApiError:
    """The engine's messages name the field at fault early on. Those that do not are about the prompt."""
    for match in re.finditer(r"([a-z_]+)(?:\[\d+\]|\.[a-z_]+)*", str(error)[:60]):
        if match[1] in ("prompt", "prompt_token_ids", "conversation", "template"):
            break
        if match[1] in fields and match[1] != "model":
            return ApiError(str(error), match[0])
    return ApiError(str(error), prompt_field)


def internal_error(error: BaseException) -> ApiError:
    """Log where a bug lies. Its message may quote a prompt, so that is left out."""
    frames = "".join(traceback.format_tb(error.__traceback__))
    _log.error("a request failed with %s:\n%s", type(error).__name__, frames.rstrip())
    return ApiError("the server failed on this request; its log says where", status=500)
