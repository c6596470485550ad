"""Joining a cluster, or starting one that contacts nothing beyond this machine."""

import logging
import os
import secrets
import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from typing import Any
from urllib.parse import urlsplit

LOCAL = "local"

# Ray reads these as it is imported, and the processes that it starts inherit them.
ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite the name, on any system: a new node is on loopback, and asks for no route to 8.8.8.8 to learn its address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # Or else any call after a shutdown would start a cluster with Ray's defaults.
    "RAY_ENABLE_AUTO_CONNECT": "0",
}
# A node that finds TPUs asks the cloud's metadata service about them.
NODE_OPTIONS: dict[str, Any] = {"include_dashboard": False, "resources": {"TPU": 0}}
# Nothing would read the metrics, and Ray's workers would by default give way to every other process.
SETTINGS = {"enable_metrics_collection": False, "worker_niceness": 0}

_CONNECT_SECONDS = 10


def check_address(address: str) -> None:
    """Quick, where Ray itself would try a wrong address for minutes."""
    if find_spec("ray") is None:
        raise ValueError("--ray needs Ray; install the extra: pip install 'outrider[ray]'")
    if address in (LOCAL, "auto"):
        return
    try:
        parts = urlsplit(f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not host or not port or parts.netloc != address:
        raise ValueError(
            f"--ray takes local, auto or the head node's HOST:PORT, not {address!r}; "
            "run the command on a node of the cluster, or send it there with ray job submit"
        )
    try:
        socket.create_connection((host, port), _CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ValueError(f"no Ray cluster answers at {address} ({cause}); check --ray, or use --ray local") from None


@contextmanager
def connect(address: str, num_local_cpus: int) -> Iterator[None]:
    """Leaving ends this process's actors, and a local cluster."""
    os.environ.update(ENVIRONMENT)
    if address == LOCAL and "ray" not in sys.modules and "RAY_AUTH_MODE" not in os.environ:
        # Loopback is open to every user of this machine, and Ray runs whatever it is sent.
        os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
    import ray

    # Workers' output, and notices of lost nodes, would land among the answers on standard output.
    ray._private.worker._worker_logs_enabled = False
    quiet = {"log_to_driver": False, "logging_level": logging.ERROR}
    try:
        with private_start():
            if address == LOCAL:
                _start(num_local_cpus, quiet)
            else:
                _join(address, quiet)
        yield
    finally:
        ray.shutdown()


@contextmanager
def private_start() -> Iterator[None]:
    """A node that starts in this block is on loopback, and has no API server and no monitors.

    Ray has no settings for this. If it renames what is replaced here, this fails and nothing starts.
    """
    from ray._private import node, ray_constants

    def skip(started: Any, **options: object) -> None:
        started._webui_url = ""

    changes = (
        (ray_constants, "ENABLE_RAY_CLUSTER", False),  # in case Ray was imported before ENVIRONMENT was set
        # It runs even without the dashboard, and probes the clouds' metadata addresses even with usage reporting off.
        (node.Node, "start_api_server", skip),
        # These would poll on the engines' cores, for an autoscaler and for output that nobody reads.
        (node.Node, "start_monitor", skip),
        (node.Node, "start_log_monitor", skip),
    )
    with ExitStack() as stack:
        for owner, name, value in changes:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield


def _start(num_cpus: int, options: dict[str, Any]) -> None:
    import ray

    try:
        ray.init(LOCAL, num_cpus=num_cpus, _system_config=dict(SETTINGS), **NODE_OPTIONS, **options)
    except Exception as error:  # Ray's time-outs have no narrower type
        raise OSError(f"a local Ray cluster did not start, as can happen on a very busy machine: {error}") from None


def _join(address: str, options: dict[str, Any]) -> None:
    import ray

    try:
        ray.init(address, **options)
    except (ConnectionError, RuntimeError) as error:
        raise ValueError(
            f"cannot join the Ray cluster at {address} ({str(error).splitlines()[0]}); "
            "run the command on one of its nodes, with the same Ray and Python, or use --ray local"
        ) from None
