"""The routes, their OpenAPI description, and the checks of the Host header and the API key."""

import hmac
import ipaddress
import re
import time
from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import FastAPI
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from outrider import __version__
from outrider.server.api_errors import ApiError, as_api_error, is_for_anthropic, json_response
from outrider.server.apis.messages_request import CountTokensRequest, MessagesRequest
from outrider.server.apis.responses_request import ResponsesRequest
from outrider.server.page import add_page
from outrider.server.protocol import Body, ChatRequest, CompletionRequest, DetokenizeRequest, Object, TokenizeRequest
from outrider.server.service import Service

_ERRORS: dict[int | str, Object] = {"4XX": {"description": "An error object, in the shape of the route's API."}}

_HOST = re.compile(r"(?:\[(.+)\]|([^:]+))(?::\d*)?")

Handler = Callable[[Request, Send], Awaitable[None]]


class _HandlerResponse(Response):
    """Gives the connection to a handler, which reads the body and sends the response itself."""

    def __init__(self, handler: Handler) -> None:
        super().__init__()
        self._handler = handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._handler(Request(scope, receive), send)
        except Exception as error:
            await as_api_error(error).response(scope)(scope, receive, send)


def create_app(service: Service, *, on_loopback: bool) -> FastAPI:
    app = FastAPI(title="Outrider", version=__version__, docs_url=None, redoc_url=None, redirect_slashes=False)
    post_routes: list[tuple[str, type[Body], Handler]] = [
        ("/v1/chat/completions", ChatRequest, service.chat),
        ("/v1/chat/completions/render", ChatRequest, service.render),
        ("/v1/completions", CompletionRequest, service.completion),
        ("/v1/responses", ResponsesRequest, service.responses),
        ("/v1/messages", MessagesRequest, service.messages),
        ("/v1/messages/count_tokens", CountTokensRequest, service.count_tokens),
        ("/tokenize", TokenizeRequest, service.tokenize),
        ("/detokenize", DetokenizeRequest, service.detokenize),
    ]
    for path, kind, handler in post_routes:
        _add_post(app, path, kind, handler)
    _add_models(app, service)
    _add_stored_responses(app, service)
    _add_status(app, service)
    add_page(app, service)
    _, schemas = models_json_schema(
        [(kind, "validation") for _, kind, _ in post_routes], ref_template="#/components/schemas/{model}"
    )
    app.openapi().setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])
    app.add_exception_handler(ApiError, _show_error)
    app.add_exception_handler(HTTPException, _show_error)

    options = service.options
    if options.api_keys:
        app.add_middleware(KeyCheck, keys=options.api_keys)
    if options.allowed_origins:  # outside the key check, since a browser's preflight carries no key
        app.add_middleware(
            CORSMiddleware,
            allow_origins=options.allowed_origins,
            allow_methods=("GET", "POST", "DELETE"),
            allow_headers=("*",),
            expose_headers=("X-Request-Id", "Request-Id", "X-Outrider-Ignored-Fields"),
        )
    if on_loopback or options.allowed_hosts:
        app.add_middleware(HostCheck, allowed=options.allowed_hosts)
    return app


def _add_post(app: FastAPI, path: str, kind: type[Body], handler: Handler) -> None:
    """Add a POST route. FastAPI only documents its body, since it would parse one on the event loop, with no limit."""

    async def route() -> Response:
        return _HandlerResponse(handler)

    content = {"application/json": {"schema": {"$ref": f"#/components/schemas/{kind.__name__}"}}}
    extra = {"requestBody": {"required": True, "content": content}}
    app.post(path, name=handler.__name__, responses=_ERRORS, openapi_extra=extra)(route)


def _add_models(app: FastAPI, service: Service) -> None:
    shared: dict[str, Any] = {"object": "model", "created": int(time.time()), "owned_by": "outrider"}
    shared |= {"root": service.options.names[0], "parent": None, "max_model_len": service.llm.max_model_len}
    created_at = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(shared["created"]))

    def described(name: str, request: Request) -> Object:
        if not is_for_anthropic(request.scope):
            return {"id": name} | shared
        fields = {"type": "model", "id": name, "display_name": name, "created_at": created_at, "lifecycle": "active"}
        return fields | {"max_input_tokens": service.llm.max_model_len}

    @app.get("/v1/models")
    async def models(request: Request) -> Response:
        names = service.options.names
        page = {"has_more": False, "first_id": names[0], "last_id": names[-1]}
        head = page if is_for_anthropic(request.scope) else {"object": "list"}
        return json_response(head | {"data": [described(name, request) for name in names]})

    @app.get("/v1/models/{name:path}", responses=_ERRORS)
    async def model(name: str, request: Request) -> Response:
        service.check_model(name or "/")
        return json_response(described(name, request))


def _add_stored_responses(app: FastAPI, service: Service) -> None:
    @app.get("/v1/responses/{response_id}", responses=_ERRORS)
    async def stored_response(response_id: str, request: Request, cache_salt: str | None = None) -> Response:
        if request.query_params.get("stream") == "true":
            raise ApiError("a stored response cannot be streamed; leave stream out", "stream")
        return Response(service.stored.get(cache_salt, response_id).response, media_type="application/json")

    @app.delete("/v1/responses/{response_id}", responses=_ERRORS)
    async def delete_response(response_id: str, cache_salt: str | None = None) -> Response:
        service.stored.delete(cache_salt, response_id)
        return json_response({"id": response_id, "object": "response", "deleted": True})


def _add_status(app: FastAPI, service: Service) -> None:
    @app.head("/health", include_in_schema=False)
    @app.get("/health", responses={503: {"description": "The engine has stopped, or is stuck."}})
    async def health() -> Response:
        service.check_health()
        return json_response({"status": "ok"})

    @app.get("/version")
    async def version() -> Response:
        return json_response({"version": __version__})

    @app.get("/metrics", response_class=Response)
    async def metrics() -> Response:
        return Response(service.metrics.render(), media_type="text/plain; version=0.0.4; charset=utf-8")


async def _show_error(request: Request, error: Exception) -> Response:
    if isinstance(error, ApiError):
        return error.response(request.scope)
    assert isinstance(error, HTTPException)
    message = f"{error.detail}; /openapi.json lists the routes"
    response = ApiError(message, status=error.status_code).response(request.scope)
    response.headers.update(error.headers or {})
    return response


class HostCheck:
    """Refuses unknown Host headers. This stops DNS rebinding, where a web page points its domain at this machine."""

    def __init__(self, app: ASGIApp, allowed: tuple[str, ...]) -> None:
        self._app, self._allowed = app, {"localhost", *allowed}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._accepts(_header(scope, b"host").decode("latin-1").lower()):
            return await self._app(scope, receive, send)
        error = ApiError("the Host header does not name this server; add that name to --allowed-hosts", status=403)
        return await error.response(scope)(scope, receive, send)

    def _accepts(self, host: str) -> bool:
        match = _HOST.fullmatch(host)
        name = (match[1] or match[2]) if match else ""
        if self._allowed & {"*", host, name}:
            return True
        try:
            ipaddress.ip_address(name)  # An IP address cannot be rebound.
        except ValueError:
            return False
        return True


class KeyCheck:
    """Requires an API key on every route but /health and the web page."""

    def __init__(self, app: ASGIApp, keys: tuple[str, ...]) -> None:
        self._app, self._keys = app, [key.encode() for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scheme, _, given = _header(scope, b"authorization").partition(b" ")
        offered = (given if scheme.lower() == b"bearer" else b"", _header(scope, b"x-api-key"))
        is_public = scope["path"] in ("/", "/health") or scope["path"].startswith("/static/")
        if is_public or any(hmac.compare_digest(one, key) for one in offered for key in self._keys):
            return await self._app(scope, receive, send)
        message = "the API key is missing or wrong; send the header Authorization: Bearer KEY, or x-api-key: KEY"
        error = ApiError(message, status=401, code="invalid_api_key")
        return await error.response(scope)(scope, receive, send)


def _header(scope: Scope, name: bytes) -> bytes:
    return next((value for key, value in scope["headers"] if key == name), b"")
