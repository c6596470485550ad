"""One request's connection: the memory that it holds, its work on threads, and the sending of its response."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from time import perf_counter
from typing import Any, TypeVar

from starlette.requests import Request
from starlette.types import Message, Send

from outrider.server.api_errors import ApiError
from outrider.server.capacity import SMALL_BYTES, Capacity

T = TypeVar("T")

_log = logging.getLogger("outrider")

_CHUNK_BYTES = 1 << 16
_STREAM_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}


class Exchange:
    """Follow the constructor with `close`, however the request ends.

    Attributes:
        has_started: Whether the status has been sent.
        last_sent: When something was last sent, or else when the request arrived.
        is_submitted: Whether the engine has the request. From then on, its failures arrive with its deltas.
    """

    def __init__(self, request: Request, send: Send, capacity: Capacity, send_seconds: float) -> None:
        self.request, self._send, self._capacity, self._send_seconds = request, send, capacity, send_seconds
        self.arrival = self.last_sent = perf_counter()
        self.has_started = self.is_submitted = False
        self._num_bytes = 0
        self._scope: asyncio.Timeout | None = None
        self._interruption: ApiError | None = None

    @property
    def is_small(self) -> bool:
        return self._num_bytes <= SMALL_BYTES

    def hold(self, num_bytes: int) -> None:
        """Count so much more memory as this request's, until it ends."""
        self._num_bytes += num_bytes
        self._capacity.num_bytes += num_bytes
        self._capacity.check_memory(self._num_bytes)

    def close(self) -> None:
        self._capacity.num_bytes -= self._num_bytes

    async def run(self, function: Callable[..., T], *arguments: Any, pool: ThreadPoolExecutor | None = None) -> T:
        """Call a function on a thread, by default one for requests of this size."""
        pool = pool or (self._capacity.small if self.is_small else self._capacity.large)
        return await asyncio.get_running_loop().run_in_executor(pool, function, *arguments)

    def check_wanted(self) -> None:
        """End work on a thread if nobody waits for it any more."""
        if self._interruption is not None:
            raise ApiError("the request has ended")

    def interrupt(self, error: ApiError) -> None:
        """Cancel the block of `while_connected`, and with it any work that still waits for a thread."""
        if self._scope is not None and self._interruption is None:
            self._interruption = error
            self._scope.reschedule(0)

    @asynccontextmanager
    async def while_connected(self) -> AsyncIterator[None]:
        """A block that ends when the client leaves or stops reading. The body must have been read."""

        async def watch() -> None:
            while (await self.request.receive())["type"] != "http.disconnect":
                pass
            self.interrupt(ApiError("the client has left"))

        try:
            async with asyncio.timeout(None) as self._scope:
                watcher = asyncio.create_task(watch())
                try:
                    yield
                finally:
                    self._scope = None
                    watcher.cancel()
        except TimeoutError:
            if not self.has_started:
                if self._interruption is None:
                    raise
                raise self._interruption from None
            if self._interruption is None:
                _log.warning("a client read nothing for %g seconds, so its request was ended", self._send_seconds)

    async def send_json(self, data: bytes, headers: Mapping[str, str]) -> None:
        await self._start({"Content-Type": "application/json", "Content-Length": str(len(data)), **headers})
        await self._write(data, is_last=True)

    async def send_events(self, data: bytes, headers: Mapping[str, str], *, is_last: bool) -> None:
        if not self.has_started:
            await self._start({**_STREAM_HEADERS, **headers})
        if data or is_last:
            await self._write(data, is_last=is_last)

    async def _start(self, headers: Mapping[str, str]) -> None:
        self.has_started = True
        raw = [(key.lower().encode(), value.encode()) for key, value in headers.items()]
        await self._send_in_time({"type": "http.response.start", "status": 200, "headers": raw})

    async def _write(self, data: bytes, *, is_last: bool) -> None:
        """In chunks, since the server would buffer all of one message for as long as the client likes."""
        for start in range(0, len(data) or 1, _CHUNK_BYTES):
            end = start + _CHUNK_BYTES
            has_more = not is_last or end < len(data)
            await self._send_in_time({"type": "http.response.body", "body": data[start:end], "more_body": has_more})

    async def _send_in_time(self, message: Message) -> None:
        async with asyncio.timeout(self._send_seconds):
            await self._send(message)
        self.last_sent = perf_counter()
