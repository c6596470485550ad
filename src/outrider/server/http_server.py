"""Starts and stops the server's threads: the engine loop on the main one, uvicorn, and a watcher of signals."""

import asyncio
import gc
import logging
import os
import select
import signal
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from time import monotonic

import psutil
import uvicorn

from outrider.llm.llm_engine import LLMEngine
from outrider.server.app import create_app
from outrider.server.options import BACKLOG, ServerOptions, is_loopback
from outrider.server.service import Service

SWITCH_SECONDS = 1e-3  # Python's switch interval: the longest that the engine waits for the GIL after a kernel.
_GRACE_SECONDS = 2  # Time for clients to read their 503 after --shutdown-timeout has passed.
_EXIT_SECONDS = 4  # Time from --shutdown-timeout until the process ends, whatever its threads are doing.
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)

_log = logging.getLogger("outrider")


class _UvicornServer(uvicorn.Server):
    """A uvicorn server whose main loop sleeps until `drain`. Uvicorn's own wakes ten times a second."""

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

    def drain(self) -> None:
        """Close the port, and let running requests finish."""
        self.should_exit = True
        self._call(self._stopping.set)

    def give_up(self) -> None:
        self._call(self._give_up)

    def _call(self, action: Callable[[], None]) -> None:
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
        self._http = _UvicornServer(config, options.shutdown_timeout, service.give_up)
        self.failed = False

    def run(self, announce: Callable[[], None]) -> None:
        """Serve until SIGTERM or SIGINT, and then close the engine.

        The engine stays on the thread that loaded the weights. OpenMP gives each thread a team of its own, and
        once the teams outnumber the cores their workers sleep between kernels.
        """
        self._http.announce = announce
        sys.setswitchinterval(SWITCH_SECONDS)
        gc.freeze()
        reader, writer = socket.socketpair()
        writer.setblocking(False)
        threading.Thread(target=self._watch, args=(reader,), name="outrider-signals", daemon=True).start()
        previous = signal.set_wakeup_fd(writer.fileno())
        try:
            for number in _STOP_SIGNALS:
                signal.signal(number, lambda *_: self._http.drain())
            thread = threading.Thread(target=self._serve_http, name="outrider-http", daemon=True)
            thread.start()
            self._service.run_engine()
            thread.join()
            self.failed = self._service.is_dead or not self._http.should_exit
            self._service.close()
        finally:
            signal.set_wakeup_fd(previous)
            writer.close()
            gc.unfreeze()  # Extension modules report what is still frozen at exit as leaks.

    def _watch(self, signals: socket.socket) -> None:
        """Act on the signals whose numbers arrive at this socket, until `run` closes its other end.

        Python runs a signal's handler on the main thread alone, and never while that is inside a stuck step.
        """
        deadline: float | None = None
        with signals:
            while select.select([signals], [], [], deadline and max(deadline - monotonic(), 0))[0]:
                if not (number := signals.recv(1)):
                    return
                if number[0] not in _STOP_SIGNALS:
                    continue
                if deadline is None:
                    deadline = monotonic() + self._service.options.shutdown_timeout + _EXIT_SECONDS
                    self._http.drain()
                else:
                    deadline = min(deadline, monotonic() + _EXIT_SECONDS)
                    self._http.give_up()
        _log.error("the engine or a request was still busy after --shutdown-timeout; exiting without it")
        for child in psutil.Process().children(recursive=True):  # A stuck replica would not notice that it is alone.
            with suppress(psutil.Error):
                child.kill()
        os._exit(1)

    def _serve_http(self) -> None:
        try:
            self._http.run([self._listener])
        finally:
            self._service.llm.loop.stop()
