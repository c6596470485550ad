"""A job's rows as a Ray Data run. Each actor holds one engine, whose batch its many small blocks of rows share."""

import gc
import logging
import os
import pickle
import threading
import warnings
from collections.abc import Generator, Iterator, Mapping
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass, field
from itertools import islice
from math import ceil, inf
from queue import SimpleQueue
from time import perf_counter, sleep
from typing import Any

import pyarrow as pa  # type: ignore[import-untyped, unused-ignore]
import ray
from ray.exceptions import RayError

from outrider.cluster.connection import Placement, live_nodes
from outrider.cluster.node import NodeOptions
from outrider.jobs.rows import Result, RowSteps, RowTask, run_rows
from outrider.llm.llm_engine import LLMEngine

_EXIT_DELAY_SECONDS = 2  # Lets the replies that report a broken engine reach the driver before the process exits.

_log = logging.getLogger("outrider")

# A block is returned only when its slowest row ends, so about half of the rows that an engine holds have finished.
# To keep its batch full, blocks are small, and together hold two and a half batches.
_BLOCKS_PER_BATCH, _BLOCKS_PER_ENGINE = 16, 40
_MANY_BLOCKS = 20_000  # beyond this they grow, since each is an object for Ray to track
_MAX_EMPTY_RUNS = 3
_START_SECONDS = 24 * 3600  # as good as no limit: engines may wait for a busy cluster, and then for a download


def pack(value: object) -> pa.Table:
    """Pickle a value into a block of one cell, so that Ray neither splits it nor converts what it holds."""
    return pa.table({"value": pa.array([pickle.dumps(value, pickle.HIGHEST_PROTOCOL)], pa.large_binary())})


def unpack(block: pa.Table) -> Any:
    [cell] = block["value"]
    return pickle.loads(cell.as_buffer())


@dataclass
class BlockReply:
    results: dict[int, Any] = field(default_factory=dict)
    seconds: float = 0.0  # How long the block was in the actor.
    refusal: str | None = None  # why the engine cannot start
    fault: str | None = None  # why it broke, which leaves some rows without a result


_Row = tuple[Future[Any], RowSteps[Any]]  # A row under way, and where its result goes.


class EngineActor:
    """One engine on a thread of its own. Ray calls the actor with many blocks at once, and their rows share a batch."""

    def __init__(self, node_options: NodeOptions, task: RowTask[Any]) -> None:
        self._task = task
        self._waiting: SimpleQueue[_Row] = SimpleQueue()
        self._active: set[Future[Any]] = set()
        self._llm: Future[LLMEngine] = Future()
        threading.Thread(target=self._run, args=(node_options,), name="outrider-engine", daemon=True).start()
        self._llm.exception()  # Wait for the engine, since Ray sends blocks as soon as the constructors return.

    def __call__(self, block: pa.Table) -> pa.Table:
        started, reply = perf_counter(), BlockReply()
        if error := self._llm.exception():  # Returned, because Ray would wrap a raised error in its own traceback.
            return pack(BlockReply(refusal=str(error) if isinstance(error, ValueError) else _describe(error)))
        llm = self._llm.result()
        rows, futures = unpack(block), dict[int, Future[Any]]()
        for index, row in rows.items():
            futures[index] = Future()
            self._waiting.put((futures[index], self._task.process(llm, index, row)))
        for index, future in futures.items():
            if error := future.exception():
                reply.fault = _describe(error)
                break
            reply.results[index] = future.result()
        reply.seconds = perf_counter() - started
        return pack(reply)

    def _run(self, node_options: NodeOptions) -> None:
        try:
            llm = node_options.start()
        except BaseException as error:
            self._llm.set_exception(error)
            return
        self._llm.set_result(llm)
        try:
            concurrency = self._task.concurrency(llm)
            while True:
                for results in run_rows(llm, self._arrivals(), concurrency):
                    for future, result in results.items():
                        self._active.remove(future)
                        future.set_result(result)
        except BaseException as error:
            _log.exception("the engine has stopped")
            for future in self._active:
                future.set_exception(error)
            sleep(_EXIT_DELAY_SECONDS)
        finally:
            os._exit(1)  # Ray then starts another engine

    def _arrivals(self) -> Iterator[_Row | None]:
        """Give the next row, or None if none is waiting. It blocks only while the engine has nothing to do."""
        while True:
            if self._active and self._waiting.empty():
                yield None
            else:
                row = self._waiting.get()
                self._active.add(row[0])
                yield row


def _describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


class RayEngines:
    """Runs rows as Ray Data runs. If an engine dies, the rows that it held go into another run after this one.

    Ray's own retry would hold them until the same actor is back, which never happens if its node is gone.
    """

    def __init__(self, node_options: NodeOptions, placement: Placement) -> None:
        self.seconds = 0.0
        self._node_options, self._placement = node_options, placement
        self._started = inf
        self._fault = ""

    def map(
        self, task: RowTask[Result], rows: Mapping[int, Any]
    ) -> Generator[dict[int, Result | ValueError], None, None]:
        missing, num_empty_runs = dict(rows), 0
        while num_missing := len(missing):
            self._fault = "an engine's process died, as it does when a node is lost or runs out of memory"
            with closing(self._run(task, missing)) as replies:
                for reply in replies:
                    # Ray may run a block twice, to rebuild a result that was lost with its node.
                    if results := {index: result for index, result in self._read(reply).items() if index in missing}:
                        for index in results:
                            del missing[index]
                        yield results
            num_empty_runs = num_empty_runs + 1 if len(missing) == num_missing else 0
            if num_empty_runs == _MAX_EMPTY_RUNS:
                raise OSError(f"{num_empty_runs} tries in a row finished no row: {self._fault}")
            if missing:
                _log.warning("%s; trying %d of the rows again", self._fault, len(missing))

    def _read(self, reply: BlockReply) -> dict[int, Any]:
        if reply.refusal:
            raise ValueError(reply.refusal)
        self._fault = f"an engine failed ({reply.fault})" if reply.fault else self._fault
        now = perf_counter()
        self._started = min(self._started, now - reply.seconds)
        self.seconds = now - self._started
        return reply.results

    def _run(self, task: RowTask[Any], rows: Mapping[int, Any]) -> Generator[BlockReply, None, None]:
        placement, batch_size = self._placement, self._node_options.options.max_num_seqs
        num_engines = max(min(placement.num_engines, placement.capacity(live_nodes()), len(rows)), 1)
        num_calls = min(_BLOCKS_PER_ENGINE, 3 * batch_size)
        size = max(ceil(batch_size / _BLOCKS_PER_BATCH), min(len(rows) // _MANY_BLOCKS, batch_size))
        size = min(size, ceil(len(rows) / (num_engines * _BLOCKS_PER_BATCH)))
        _configure(max_lost_blocks=2 * num_engines * num_calls)
        dataset = ray.data.from_blocks([pack(block) for block in _blocks(rows, size)]).map_batches(
            EngineActor,
            fn_constructor_args=(self._node_options, task),
            batch_size=None,
            batch_format="pyarrow",
            compute=ray.data.ActorPoolStrategy(
                size=num_engines,
                max_tasks_in_flight_per_actor=num_calls,
                max_concurrent_calls_per_actor=num_calls,
                enable_true_multi_threading=True,
            ),
            num_cpus=placement.num_cpus,
            num_gpus=placement.num_gpus,
            max_restarts=0,
        )
        bundles = None
        try:
            # Not iter_batches: its threads outlive an early exit, and end the process if Ray has shut down by then.
            bundles = dataset.iter_internal_ref_bundles()
            for bundle in bundles:
                yield from map(unpack, ray.get(list(bundle.block_refs)))
        except RayError as error:
            self._fault = f"Ray gave up ({str(error).strip().splitlines()[-1]})"
        finally:
            # The run goes on, and its engines keep their CPUs and GPUs, for as long as anything refers to them.
            dataset = bundles = bundle = None
            gc.collect()


def _blocks(rows: Mapping[int, Any], size: int) -> Iterator[dict[int, Any]]:
    remaining = iter(rows.items())
    while block := dict(islice(remaining, size)):
        yield block


def _configure(max_lost_blocks: int) -> None:
    import ray.data

    context = ray.data.DataContext.get_current()
    context.max_errored_blocks = max_lost_blocks
    context.wait_for_min_actors_s = _START_SECONDS  # or the first engine to load would take all of a small job
    # Ray's budget for a new run is zero for the first ten seconds or so, which allows one block at a time.
    context.op_resource_reservation_enabled = False
    context.execution_no_progress_timeout_s = -1  # long answers on a slow engine are no fault
    context.memory_usage_poll_interval_s = None  # a polling thread for each block
    context.enable_progress_bars = context.print_on_execution_start = False
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)  # it prints a traceback for each lost block
    warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")  # there is no other way to set max_restarts
