"""Joining a Ray cluster or starting a private one, and deciding how many engines it gets."""

import logging
import os
import secrets
import socket
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any
from urllib.parse import urlsplit

from outrider.config import EngineOptions, checks

LOCAL = "local"

# Ray reads these as it is imported, and the processes that it starts inherit them.
ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name this works on any system. A new node binds to loopback, and does not probe 8.8.8.8 for its IP.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # Without this, any call after a shutdown would start a cluster with Ray's defaults.
    "RAY_ENABLE_AUTO_CONNECT": "0",
}
# A node that finds TPUs asks the cloud's metadata service about them.
NODE_OPTIONS: dict[str, Any] = {"include_dashboard": False, "resources": {"TPU": 0}}
# Nothing would read the metrics, and Ray's workers would by default give way to every other process.
SETTINGS = {"enable_metrics_collection": False, "worker_niceness": 0}

_CONNECT_SECONDS = 10

Nodes = Sequence[Mapping[str, float]]  # each node's resources, under Ray's names


def check_address(address: str) -> None:
    """Check the value of --ray at once. Ray itself would retry a wrong address for minutes."""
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
    """Connect to Ray for the block. Leaving it ends this process's actors, and a local cluster."""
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


@dataclass(frozen=True)
class Placement:
    """How many engines to start, and the resources of each. An engine's ranks share one node."""

    num_engines: int
    num_cpus: int  # of each engine, and so its threads
    num_gpus: int

    def __str__(self) -> str:
        counts = [(self.num_engines, "engine"), (self.num_cpus, "CPU"), (self.num_gpus, "GPU")]
        engines, *each = (f"{count} {noun}{'s' * (count > 1)}" for count, noun in counts if count)
        return f"{engines} with {' and '.join(each)}{' each' * (self.num_engines > 1)}"

    def capacity(self, nodes: Nodes) -> int:
        """How many such engines the nodes hold."""
        needs = {name: count for name, count in (("CPU", self.num_cpus), ("GPU", self.num_gpus)) if count}
        return sum(min(int(node.get(name, 0)) // count for name, count in needs.items()) for node in nodes)


@dataclass(frozen=True)
class ClusterRequest:
    """What the user asked for. A count that is None follows the cluster."""

    address: str
    num_engines: int | None = None
    num_cpus: int | None = None

    def __post_init__(self) -> None:
        checks.optional_integer("--ray-cpus", self.num_cpus, 1)

    def num_local_cpus(self, options: EngineOptions, num_threads: int) -> int:
        return max(num_threads, (self.num_engines or 1) * (self.num_cpus or options.num_ranks))

    def check(self, options: EngineOptions) -> None:
        if options.device.startswith("cuda:"):
            raise ValueError(f"Ray assigns the GPUs, so device cannot be {options.device!r}; use cuda")
        if self.num_cpus is not None and self.num_cpus < (ranks := options.num_ranks):
            raise ValueError(f"an engine of {ranks} ranks needs as many CPUs, not {self.num_cpus}; raise --ray-cpus")

    def place(self, options: EngineOptions, nodes: Nodes) -> Placement:
        """Start as many engines as fit on GPUs. On CPUs start one a node, as a batch shares one read of the weights."""
        ranks = options.num_ranks
        on_gpus = options.device == "cuda" or (options.device == "auto" and any(node.get("GPU") for node in nodes))
        least = Placement(self.num_engines or 1, self.num_cpus or ranks, ranks * on_gpus)
        if (capacity := least.capacity(nodes)) < least.num_engines:
            cpus, gpus = (int(sum(node.get(name, 0) for node in nodes)) for name in ("CPU", "GPU"))
            raise ValueError(
                f"the cluster has room for {capacity} of the {least} "
                f"(nodes: {len(nodes)}, CPUs: {cpus}, GPUs: {gpus}), "
                "and an engine stays on one node; lower the parallel sizes or --ray-cpus, or add nodes"
            )
        if on_gpus or self.num_cpus:
            return Placement(self.num_engines or capacity, least.num_cpus, least.num_gpus)
        num_engines = self.num_engines or sum(least.capacity([node]) > 0 for node in nodes)
        largest = int(max(node.get("CPU", 0) for node in nodes))
        choices = (Placement(num_engines, cpus, 0) for cpus in range(largest, ranks - 1, -1))
        return next(choice for choice in choices if choice.capacity(nodes) >= num_engines)


def live_nodes() -> Nodes:
    import ray

    return [node["Resources"] for node in ray.nodes() if node["Alive"]]
