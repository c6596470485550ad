"""One HTTP exchange: noticing that its client has left, and turning its failures into the API's errors."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from outrider.server.errors import ApiError, internal_error, refusal
from outrider.server.protocol import (
    ModelRequest,
)


class Exchange(Response):
    """Hands the connection to a function that answers in its own time."""

    def __init__(self, answer: Callable[[Request, Send], Awaitable[None]]) -> None:
        super().__init__()
        self._answer = answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._answer(Request(scope, receive), send)
        except Exception as error:
            await as_api_error(error).response()(scope, receive, send)


@asynccontextmanager
async def while_connected(receive: Receive) -> AsyncIterator[None]:
    """Cancel the block when the client leaves, and with it any work that still waits for a thread."""

    async def watch(scope: asyncio.Timeout) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        scope.reschedule(0)

    try:
        async with asyncio.timeout(None) as scope:
            watcher = asyncio.create_task(watch(scope))
            try:
                yield
            finally:
                watcher.cancel()
    except TimeoutError:
        raise ApiError("the client has left") from None


@contextmanager
def naming_fields(body: ModelRequest, prompt_field: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise refusal(error, type(body).model_fields, prompt_field) from None
    except RecursionError:
        raise ApiError(f"{prompt_field} hold JSON text that is nested too deeply; flatten it", prompt_field) from None


def as_api_error(error: Exception) -> ApiError:
    """Its traceback would keep the request's memory in a reference cycle."""
    return error.with_traceback(None) if isinstance(error, ApiError) else internal_error(error)
