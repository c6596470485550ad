"""The Ray Serve application. Each replica is one engine with its OpenAI API."""

import asyncio
import json
import logging
import os
import sys
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import fields
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayError
from starlette.types import ASGIApp, Receive, Scope, Send

from outrider.cluster.connection import ClusterRequest, Placement
from outrider.cluster.node import NodeOptions
from outrider.config import EngineOptions, checks
from outrider.config.generation_config import DEFAULTED_FIELDS
from outrider.llm.llm_engine import LLMEngine
from outrider.server.app import create_app
from outrider.server.http_server import SWITCH_SECONDS
from outrider.server.options import ServerOptions, vllm_key_warning
from outrider.server.service import Service

_LISTS = ("allowed_media_domains", "allowed_origins", "allowed_hosts")
_TEXTS = ("model", "revision", "api_key", "served_model_name", "chat_template")
_SERVER_FIELDS = {field.name for field in fields(ServerOptions)} - {"names", "api_keys", "sampling", "extraction"}

# Serve reports a replica that failed to start only as text: a traceback inside a message of its own. So the replica
# writes this tag and then the cause as a JSON string. Finding it depends neither on Ray's wording nor on the cause's.
_START_FAILURE_TAG = "outrider-start-failure="


class ServeReplica:
    async def __init__(self, node_options: NodeOptions, options: ServerOptions, on_loopback: bool) -> None:  # type: ignore[misc]
        _keep_on_loopback()
        started: Future[Service] = Future()
        threading.Thread(
            target=_run, args=(node_options, options, started), name="outrider-engine", daemon=True
        ).start()
        self._service = await asyncio.wrap_future(started)
        self._on_loopback = on_loopback

    def __serve_build_asgi_app__(self) -> ASGIApp:
        app = create_app(self._service, on_loopback=self._on_loopback)

        async def answer(scope: Scope, receive: Receive, send: Send) -> None:
            # Serve also sends lifespan events, which have no headers for the guards to check.
            await (app.router if scope["type"] == "lifespan" else app)(scope, receive, send)

        return answer

    async def check_health(self) -> None:
        self._service.check_health()


def _keep_on_loopback() -> None:
    """Bind Serve's gRPC port to loopback on a loopback node. Serve would open it on every interface."""
    if ray.util.get_node_ip_address() == "127.0.0.1":
        from ray.serve._private import replica

        add_port = replica.add_port_to_grpc_server
        replica.add_port_to_grpc_server = lambda server, address: add_port(server, address.replace("[::]", "127.0.0.1"))


def _run(node_options: NodeOptions, options: ServerOptions, started: Future[Service]) -> None:
    try:
        service = Service(_start_engine(node_options), options)
    except BaseException as error:
        started.set_exception(error)
        return
    started.set_result(service)
    sys.setswitchinterval(SWITCH_SECONDS)
    service.run_engine()


def _start_engine(node_options: NodeOptions) -> LLMEngine:
    try:
        return node_options.start()
    except ValueError as error:
        raise ValueError(_START_FAILURE_TAG + json.dumps(str(error), ensure_ascii=False)) from None


def _start_failure(status: str) -> str | None:
    """The cause that a replica tagged, if Serve's status holds one."""
    with suppress(ValueError):
        return json.JSONDecoder().raw_decode(status.partition(_START_FAILURE_TAG)[2])[0]
    return None


def application(args: Mapping[str, Any]) -> Any:
    """Build the OpenAI API over `data_parallel_size` replicas, for `serve run` or `serve.run`.

    The keys are the flags of `outrider serve` with underscores, and `ray_cpus`. Values may be text, as `serve run`
    gives them. No cluster is known yet, so `model` and `device` are needed, and on CPUs `ray_cpus`.
    """
    given = {name: value if name in _TEXTS else _parse(value) for name, value in args.items()}
    if "model" not in given or given.get("device", "auto") == "auto":
        raise ValueError("the application needs model and device, as in: model=Qwen/Qwen3-8B device=cuda")
    server = {name: given.pop(name) for name in _SERVER_FIELDS & given.keys()}
    for name in server.keys() & _LISTS:
        server[name] = tuple(item.strip().lower() for text in _texts(name, server[name]) for item in text.split(","))
    variables = server.get("default_chat_template_kwargs", {})
    if checks.flag("no_think", given.pop("no_think", False)) and isinstance(variables, dict):
        server["default_chat_template_kwargs"] = {"enable_thinking": False} | variables
    options = ServerOptions(
        names=_texts("served_model_name", given.pop("served_model_name", str(given["model"]))),
        api_keys=_texts("api_key", given.pop("api_key", os.environ.get("OUTRIDER_API_KEY", "").split())),
        sampling={name: given.pop(name) for name in DEFAULTED_FIELDS if name in given},
        **server,
    )
    if warning := vllm_key_warning(options):
        logging.getLogger("outrider").warning(warning)
    if options.chat_template is not None and "{" not in options.chat_template:
        raise checks.invalid("chat_template", "the template's text, not a file", options.chat_template)
    num_cpus = given.pop("ray_cpus", None)
    engine = EngineOptions(**given)
    ClusterRequest("auto", engine.data_parallel_size, num_cpus).check(engine)
    if num_cpus is None and engine.device == "cpu":
        raise ValueError("on CPUs the application needs each replica's threads, as in: ray_cpus=8")
    ranks = engine.num_ranks
    placement = Placement(engine.data_parallel_size, num_cpus or ranks, ranks * (engine.device == "cuda"))
    return bind(NodeOptions.of(engine, placement), placement, options, on_loopback=True)


def bind(node_options: NodeOptions, placement: Placement, options: ServerOptions, *, on_loopback: bool) -> Any:
    if node_options.options.seed is not None and placement.num_engines > 1:
        raise ValueError("seed would give every replica the same stream of seeds; put a seed in each request instead")
    deployment = serve.deployment(
        serve.ingress()(ServeReplica),
        name="Engine",
        num_replicas=placement.num_engines,
        ray_actor_options={"num_cpus": placement.num_cpus, "num_gpus": placement.num_gpus},
        # Above the replica's own limit, so that an overload gets its 429 and does not queue unseen in the proxy.
        max_ongoing_requests=2 * options.max_pending,
        graceful_shutdown_timeout_s=options.shutdown_timeout,
        max_constructor_retry_count=1,
        logging_config={"enable_access_log": False},
    )
    return deployment.bind(node_options, options, on_loopback)


@contextmanager
def running(application: Any, host: str, port: int) -> Iterator[None]:
    """Start Serve on the head node, and afterwards drain and stop it."""
    if serve.status().proxies:
        raise ValueError(
            "Ray Serve already runs on this cluster, with a host and port of its own; "
            "deploy outrider.cluster.serving:application there instead"
        )
    logging.getLogger("ray.serve").disabled = True
    try:
        try:
            serve.start(proxy_location="HeadOnly", http_options={"host": host, "port": port})
            serve.run(application, name="outrider")
        except RayError as error:
            raise OSError(f"Ray Serve cannot start; is the port free on the head node? {error}") from None
        except RuntimeError as error:
            states = [one for app in serve.status().applications.values() for one in app.deployments.values()]
            cause = "\n".join(state.message for state in states).strip() or str(error)
            if refusal := _start_failure(cause):
                raise ValueError(refusal) from None
            raise OSError(f"Ray Serve cannot start: {cause}") from None
        yield
    finally:
        serve.shutdown()


def _parse(value: Any) -> Any:
    if isinstance(value, str):
        with suppress(ValueError):
            return json.loads(value.lower() if value in ("True", "False") else value)
    return value


def _texts(name: str, value: Any) -> tuple[str, ...]:
    values = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(item, str) for item in values):
        raise ValueError(f"{name} must be text or a list of texts; put it in quotes")
    return tuple(values)
