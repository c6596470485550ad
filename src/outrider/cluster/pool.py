"""A job's rows as a Ray Data run over a pool of engines."""

import gc
import logging
import warnings
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from itertools import islice
from math import ceil, inf
from time import perf_counter
from typing import Any

import ray
from ray.exceptions import RayError

from outrider.cluster.placement import Placement, live_nodes
from outrider.cluster.recipe import Recipe
from outrider.cluster.worker import Reply, Worker, pack, unpack
from outrider.jobs.engines import Result, Work

_log = logging.getLogger("outrider")

# A block leaves with its slowest row, so about half of the rows in an engine's blocks have finished and only wait.
# Blocks are therefore small, and together hold two and a half batches.
_BLOCKS_PER_BATCH, _BLOCKS_PER_ENGINE = 16, 40
_MANY_BLOCKS = 20_000  # beyond this they grow, since each is an object for Ray to track
_MAX_FRUITLESS_RUNS = 3
_START_SECONDS = 24 * 3600  # as good as no limit: engines may wait for a busy cluster, and then for a download


class Pool:
    """Ray replaces an engine that dies. The rows that it held go into another run, once this one has ended.

    Ray's own retry would hold them until that very actor is back, which is never if its node has gone for good.
    """

    def __init__(self, recipe: Recipe, placement: Placement) -> None:
        self.seconds = 0.0
        self._recipe, self._placement = recipe, placement
        self._started = inf
        self._fault = ""

    def map(self, work: Work[Result], rows: Mapping[int, Any]) -> Generator[dict[int, Result | ValueError], None, None]:
        missing, num_fruitless = dict(rows), 0
        while num_missing := len(missing):
            self._fault = "an engine's process died, as it does when a node is lost or runs out of memory"
            with closing(self._run(work, missing)) as replies:
                for reply in replies:
                    # Ray may run a block twice, to rebuild a result that was lost with its node.
                    if results := {index: result for index, result in self._read(reply).items() if index in missing}:
                        for index in results:
                            del missing[index]
                        yield results
            num_fruitless = num_fruitless + 1 if len(missing) == num_missing else 0
            if num_fruitless == _MAX_FRUITLESS_RUNS:
                raise OSError(f"{num_fruitless} tries in a row finished no row: {self._fault}")
            if missing:
                _log.warning("%s; trying %d of the rows again", self._fault, len(missing))

    def _read(self, reply: Reply) -> dict[int, Any]:
        if reply.refusal:
            raise ValueError(reply.refusal)
        self._fault = f"an engine failed ({reply.fault})" if reply.fault else self._fault
        now = perf_counter()
        self._started = min(self._started, now - reply.seconds)
        self.seconds = now - self._started
        return reply.results

    def _run(self, work: Work[Any], rows: Mapping[int, Any]) -> Generator[Reply, None, None]:
        placement, batch_size = self._placement, self._recipe.options.max_num_seqs
        num_engines = max(min(placement.num_engines, placement.room(live_nodes()), len(rows)), 1)
        num_calls = min(_BLOCKS_PER_ENGINE, 3 * batch_size)
        size = max(ceil(batch_size / _BLOCKS_PER_BATCH), min(len(rows) // _MANY_BLOCKS, batch_size))
        size = min(size, ceil(len(rows) / (num_engines * _BLOCKS_PER_BATCH)))
        _configure(max_lost_blocks=2 * num_engines * num_calls)
        dataset = ray.data.from_blocks([pack(block) for block in _blocks(rows, size)]).map_batches(
            Worker,
            fn_constructor_args=(self._recipe, work),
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
