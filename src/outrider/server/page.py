"""The routes of the web page: its files, and the private route that parses its answers' Markdown."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from fastapi import FastAPI
from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response
from starlette.staticfiles import StaticFiles
from starlette.types import Scope

from outrider.server.api_errors import ApiError, json_response
from outrider.server.bodies import parse_body, read_body
from outrider.server.markdown import parse_markdown
from outrider.server.protocol import Body
from outrider.server.service import Service

STATIC = Path(__file__).parent / "static"

MAX_MARKDOWN_LENGTH = 200_000  # characters
_MAX_BODY_BYTES = 6 * MAX_MARKDOWN_LENGTH + 1024  # JSON spells a control character in six bytes.
_MAX_WAITING = 32
_REST_RATIO = 4

_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "X-DNS-Prefetch-Control": "off",  # A browser would otherwise look up the host of each link in an answer.
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


class _Page(StaticFiles):
    async def get_response(self, path: str, scope: Scope) -> Response:
        response = await super().get_response(path, scope)
        response.headers.update(_PAGE_HEADERS)
        return response


class _MarkdownRequest(Body):
    text: str = Field(max_length=MAX_MARKDOWN_LENGTH)


class _MarkdownWorker:
    """Parsing holds the GIL, which the engine needs. So one thread does it, and rests four times as long as it ran."""

    def __init__(self, max_body_bytes: int) -> None:
        self._max_body_bytes = min(max_body_bytes, _MAX_BODY_BYTES)
        self._thread = ThreadPoolExecutor(1, "outrider-markdown")
        self._num_waiting = 0
        self._turn = asyncio.Lock()
        self._rests_until = 0.0

    async def answer(self, request: Request) -> Response:
        if self._num_waiting >= _MAX_WAITING:
            raise ApiError(f"{_MAX_WAITING} texts are waiting to be formatted; try again shortly", status=429)
        self._num_waiting += 1
        try:
            data = await read_body(request, self._max_body_bytes)
            async with self._turn:
                await asyncio.sleep(max(0, self._rests_until - time.monotonic()))
                return await asyncio.get_running_loop().run_in_executor(self._thread, self._parse, data)
        finally:
            self._num_waiting -= 1

    def _parse(self, data: bytearray) -> Response:
        start = time.thread_time()
        try:
            return json_response({"blocks": parse_markdown(parse_body(data, _MarkdownRequest).text)})
        finally:
            self._rests_until = time.monotonic() + _REST_RATIO * (time.thread_time() - start)


def add_page(app: FastAPI, service: Service) -> None:
    page = _Page(directory=STATIC)
    app.mount("/static", page)
    app.post("/page/markdown", include_in_schema=False)(_MarkdownWorker(service.options.max_body_bytes).answer)

    @app.get("/", include_in_schema=False)
    async def index(request: Request) -> Response:
        return await page.get_response("index.html", request.scope)
