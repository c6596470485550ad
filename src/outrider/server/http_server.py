"""Starts and stops the server's two threads: the engine loop on the main one, and uvicorn on another."""

import asyncio
import gc
import signal
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import uvicorn

from outrider.llm.llm_engine import LLMEngine
from outrider.server.api_errors import ApiError
from outrider.server.app import create_app
from outrider.server.options import BACKLOG, ServerOptions, is_loopback
from outrider.server.service import Service

SWITCH_SECONDS = 1e-3  # Python's switch interval: the longest that the engine waits for the GIL after a kernel.
_GRACE_SECONDS = 2  # Time for clients to read their 503 after --shutdown-timeout has passed.


class _UvicornServer(uvicorn.Server):
    """A uvicorn server whose main loop sleeps until `stop`. Uvicorn's own wakes ten times a second."""

    def __init__(self, config: uvicorn.Config, drain_seconds: float, give_up: Callable[[], None]) -> None:
        super().__init__(config)
        self.announce: Callable[[], None] = lambda: None
        self._drain_seconds, self._give_up = drain_seconds, give_up
        self._loop: asyncio.AbstractEventLoop | None = None
        self._stopping = asyncio.Event()

    async def main_loop(self) -> None:
        self._loop = asyncio.get_running_loop()
        if not self.should_exit:
            self.announce()
            await self._stopping.wait()
        self._loop.call_later(self._drain_seconds, self._give_up)

    def stop(self) -> None:
        """The first call lets running requests finish, and a second one fails them."""
        action = self._give_up if self.should_exit else self._stopping.set
        self.should_exit = True
        if self._loop is not None:
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(action)


class Server:
    """The whole server. The constructor checks the options against the model, and needs no weights."""

    def __init__(self, llm: LLMEngine, options: ServerOptions, listener: socket.socket) -> None:
        service = Service(llm, options)
        self._service, self._listener = service, listener
        config = uvicorn.Config(
            create_app(service, on_loopback=is_loopback(listener)),
            lifespan="off",
            ws="none",
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=BACKLOG,
            timeout_keep_alive=75,  # longer than clients keep a connection, so that they close it first
            timeout_graceful_shutdown=int(options.shutdown_timeout) + _GRACE_SECONDS,
        )
        stopping = ApiError("the server is stopping", status=503)
        self._http = _UvicornServer(config, options.shutdown_timeout, partial(service.client.fail_all, stopping))

    @property
    def failed(self) -> bool:
        return self._service.is_dead or not self._http.should_exit

    def run(self, announce: Callable[[], None]) -> None:
        """Serve until SIGTERM or SIGINT.

        The engine stays on the thread that loaded the weights. OpenMP gives each thread a team of its own, and
        once the teams outnumber the cores their workers sleep between kernels.
        """
        self._http.announce = announce
        sys.setswitchinterval(SWITCH_SECONDS)
        gc.freeze()
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: self._http.stop())
        thread = threading.Thread(target=self._serve_http, name="outrider-http", daemon=True)
        thread.start()
        self._service.run_engine()
        thread.join()

    def _serve_http(self) -> None:
        try:
            self._http.run([self._listener])
        finally:
            self._service.llm.loop.stop()
