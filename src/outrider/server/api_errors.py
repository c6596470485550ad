"""Errors in the shape of each API, and the JSON responses that carry them and everything else."""

import json
import logging
import traceback
from typing import Any

from starlette.responses import Response
from starlette.types import Scope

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
_ANTHROPIC_TYPES = (
    _TYPES | {408: "timeout_error", 413: "request_too_large"} | dict.fromkeys((500, 503, 507), "api_error")
)
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_LONGEST_MESSAGE = 2000

PROMPT_TOO_LONG = "context_length_exceeded"

to_json = json.JSONEncoder(separators=(",", ":")).encode


class ApiError(Exception):
    """An error to send to the client. `param` is the request's field at fault, and `code` is the Responses API's."""

    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        super().__init__(message[:_LONGEST_MESSAGE])
        self.param, self.status, self.code = param, status, code

    def body(self) -> dict[str, Any]:
        """vLLM's shape, where `code` is the status."""
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.status}}

    def responses_body(self) -> dict[str, Any]:
        return {"error": self.body()["error"] | {"code": self.code}}

    def anthropic_body(self) -> dict[str, Any]:
        kind, message = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error"), str(self)
        if self.code == PROMPT_TOO_LONG:  # Claude Code compacts its conversation when it reads these words.
            message = "prompt is too long: " + message.removeprefix("the prompt is too long: ")
        return {"type": "error", "error": {"type": kind, "message": message}}

    def response(self, scope: Scope) -> Response:
        """The error in the shape of the API that this request is for."""
        if is_for_anthropic(scope):
            body = self.anthropic_body()
        else:
            body = self.responses_body() if "/v1/responses" in scope["path"] else self.body()
        return json_response(body, self.status, _HEADERS.get(self.status))


def is_for_anthropic(scope: Scope) -> bool:
    """Both APIs have /v1/models, so there the header that Anthropic's clients send decides."""
    has_header = any(name == b"anthropic-version" for name, _ in scope["headers"])
    return "/v1/messages" in scope["path"] or (has_header and "/v1/models" in scope["path"])


def json_response(body: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(to_json(body), status, headers, "application/json")


def as_api_error(error: Exception) -> ApiError:
    """What the client is told of an exception. Any but an `ApiError` is a bug, which is logged and becomes a 500."""
    if isinstance(error, ApiError):
        return error.with_traceback(None)  # The traceback would keep the request's memory in a reference cycle.
    frames = "".join(traceback.format_tb(error.__traceback__))  # Not the message, which may quote a prompt.
    _log.error("a request failed with %s:\n%s", type(error).__name__, frames.rstrip())
    return ApiError("the server failed on this request; its log says where", status=500)
