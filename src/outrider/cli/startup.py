"""Starting a command's engines, in this process or with `--ray` on a cluster.

An engine starts in two stages, and commands check their prompts between them.
"""

import gc
import os
import signal
import sys
import threading
from collections.abc import Callable, Generator, Iterator, Sized
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

from outrider.cli import terminal
from outrider.cli.flags import Flags
from outrider.cluster.connection import ClusterRequest, Placement, live_nodes
from outrider.config import EngineOptions
from outrider.interrupts import deferred_interrupt, exit_on_interrupt
from outrider.jobs.prompts import Template
from outrider.server.options import ServerOptions, address_of, is_loopback, listen

if TYPE_CHECKING:
    from outrider.jobs.rows import RemoteEngines
    from outrider.llm.llm_engine import LLMEngine
    from outrider.text.replies import ReplyFormat

Ray = Annotated[
    str | None,
    typer.Option(
        metavar="ADDRESS",
        help="Run the engines on Ray: local, auto or HOST:PORT. --data-parallel-size sets how many.",
        rich_help_panel="Ray",
    ),
]
RayCpus = Annotated[
    int | None, typer.Option(metavar="N", help="CPUs, and so threads, for each engine.", rich_help_panel="Ray")
]


def open_llm_engine(options: EngineOptions) -> "LLMEngine":
    """Import the engine, and read everything but the weights."""
    if "torch" not in sys.modules:
        # Imports create many objects that live for ever. Collecting them slows start-up, and later stalls a step.
        gc.disable()
        try:
            with exit_on_interrupt():
                import outrider.llm.llm_engine  # noqa: F401
        finally:
            gc.freeze()
            gc.enable()
    import torch

    from outrider.llm.llm_engine import LLMEngine

    llm = LLMEngine(options)
    if llm.threads.share != torch.get_num_threads():  # The process is the command's, so all its work keeps to them.
        torch.set_num_threads(llm.threads.share)
    return llm


def load_weights(llm: "LLMEngine", reply_format: "ReplyFormat | None" = None) -> None:
    """Load the engine, and say in one line how it runs."""
    from outrider.llm import progress_bar
    from outrider.llm.info import one_line

    with progress_bar("Loading") as progress:
        llm.load(progress)
    terminal.note(one_line(llm.info(reply_format)), terminal.DIM)


def note_missing_template(llm: "LLMEngine", template: Template) -> None:
    if not template.raw and not template.applies_to(llm):
        terminal.note("This model has no chat template, so it continues the text.", terminal.DIM)


def ray_request(address: str | None, num_cpus: int | None, flags: Flags) -> ClusterRequest | None:
    if address is None:
        if num_cpus is not None:
            raise ValueError("--ray-cpus applies to the engines of --ray; add that, or leave --ray-cpus out")
        return None
    from outrider.cluster.connection import check_address

    if "TORCHELASTIC_RUN_ID" in os.environ:
        raise ValueError("--ray starts its own engines; run the command without torchrun")
    num_cpus = flags.given.get("threads") if num_cpus is None else num_cpus
    request = ClusterRequest(address, flags.given.get("data_parallel_size"), num_cpus)
    check_address(address)
    return request


def open_for(request: ClusterRequest | None, options: EngineOptions) -> "LLMEngine":
    """Open the `LLMEngine` that checks a job's rows. Without Ray, it also runs them."""
    return open_llm_engine(options) if request is None else _open_for_checks(request, options)


def run_job(
    request: ClusterRequest | None,
    llm: "LLMEngine",
    run: Callable[["RemoteEngines | None"], Generator[None, None, None]],
    done: Sized,
    total: int,
    description: str,
    *,
    show_bar: bool = True,
) -> None:
    """Step a job here or on Ray, showing how `done` grows. Ctrl-C ends it between two steps."""
    from outrider.llm import progress_bar

    with (
        _started(request, llm) as (engines, interrupted),
        progress_bar(description, enabled=show_bar) as progress,
        closing(run(engines)) as steps,
    ):
        progress(shown := len(done), total)
        for _ in steps:
            if interrupted.is_set():
                raise KeyboardInterrupt
            if len(done) > shown:
                progress(shown := len(done), total)


@contextmanager
def _started(
    request: ClusterRequest | None, llm: "LLMEngine"
) -> Iterator[tuple["RemoteEngines | None", threading.Event]]:
    """Start Ray's engines, or else load `llm` and yield None for them. The event is set by Ctrl-C."""
    if request is None:
        llm.grow_cache_on_demand()
        load_weights(llm)
        with deferred_interrupt() as interrupted:
            yield None, interrupted
        return
    with _connected(request, llm.options) as placement:
        from outrider.cluster.node import NodeOptions
        from outrider.cluster.ray_data import RayEngines

        # Ctrl-C is not deferred: no step runs in this process, and the next results may be long in coming.
        yield RayEngines(NodeOptions.matching(llm, placement), placement), threading.Event()


def serve_on_ray(request: ClusterRequest, engine: EngineOptions, options: ServerOptions, host: str, port: int) -> None:
    with listen(host, port) as listener:  # Serve opens its own socket, but is slow to report a taken port.
        url, on_loopback, (host, port) = address_of(listener), is_loopback(listener), listener.getsockname()[:2]
    checker = _open_for_checks(request, engine)
    from outrider.server.service import Service

    Service(checker, options)  # checks the options against the model
    with _connected(request, engine) as placement:
        from outrider.cluster.node import NodeOptions
        from outrider.cluster.serving import bind, running

        application = bind(NodeOptions.matching(checker, placement), placement, options, on_loopback=on_loopback)
        with running(application, host, port):
            stop = threading.Event()
            for number in (signal.SIGTERM, signal.SIGINT):
                signal.signal(number, lambda *_: stop.set())
            if not options.api_keys and not on_loopback:
                terminal.note("outrider: warning: anyone who can reach this address can use the model; set --api-key")
            terminal.note(f"Serving {options.names[0]} at {url}")
            stop.wait()


def _open_for_checks(request: ClusterRequest, options: EngineOptions) -> "LLMEngine":
    request.check(options)
    with exit_on_interrupt():
        from outrider.llm.llm_engine import LLMEngine
    return LLMEngine(options, check_only=True)


@contextmanager
def _connected(request: ClusterRequest, options: EngineOptions) -> Iterator[Placement]:
    from outrider.cluster.connection import connect
    from outrider.ops.threads import default_threads

    with connect(request.address, request.num_local_cpus(options, default_threads())):
        import ray

        placement = request.place(options, live_nodes())
        terminal.note(f"Starting {placement} on Ray.", terminal.DIM)
        if placement.capacity([ray.available_resources()]) < placement.num_engines:
            terminal.note("Other work holds part of the cluster, so the engines wait for it.")
        yield placement
