"""One engine and its OpenAI API, as a Ray Serve replica."""

import asyncio
import sys
import threading
from concurrent.futures import Future

import ray
from starlette.types import ASGIApp, Receive, Scope, Send

from outrider.cluster.recipe import Recipe
from outrider.server.app import create_app
from outrider.server.options import ServerOptions
from outrider.server.process import SWITCH_SECONDS
from outrider.server.service import Service


class Replica:
    async def __init__(self, recipe: Recipe, options: ServerOptions, on_loopback: bool) -> None:  # type: ignore[misc]
        _keep_on_loopback()
        started: Future[Service] = Future()
        threading.Thread(target=_run, args=(recipe, options, started), name="outrider-engine", daemon=True).start()
        self._service = await asyncio.wrap_future(started)
        self._on_loopback = on_loopback

    def __serve_build_asgi_app__(self) -> ASGIApp:
        app = create_app(self._service, on_loopback=self._on_loopback)

        async def answer(scope: Scope, receive: Receive, send: Send) -> None:
            # Serve also sends lifespan events, which have no headers for the guards to check.
            await (app.router if scope["type"] == "lifespan" else app)(scope, receive, send)

        return answer

    async def check_health(self) -> None:
        self._service.driver.check_alive()


def _keep_on_loopback() -> None:
    """Serve is about to open a port for other deployments on every interface, even on a loopback node."""
    if ray.util.get_node_ip_address() == "127.0.0.1":
        from ray.serve._private import replica

        add_port = replica.add_port_to_grpc_server
        replica.add_port_to_grpc_server = lambda server, address: add_port(server, address.replace("[::]", "127.0.0.1"))


def _run(recipe: Recipe, options: ServerOptions, started: Future[Service]) -> None:
    try:
        service = Service(recipe.start(), options)
    except BaseException as error:
        started.set_exception(error)
        return
    started.set_result(service)
    sys.setswitchinterval(SWITCH_SECONDS)
    service.driver.run()
