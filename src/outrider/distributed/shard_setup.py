"""Dividing a model and its drafters among tensor and pipeline ranks, and starting those ranks.

The user's process is the leader: rank 0 of the last stage. It runs the ordinary engine and decides everything.
"""

import os
from dataclasses import replace
from typing import cast

import torch

from outrider.config import EngineOptions
from outrider.distributed.launcher import first_gpu, joined, launch
from outrider.distributed.shard_drafters import DrafterSharder
from outrider.distributed.shard_leader import ShardLeader
from outrider.distributed.shard_rank import TARGET, ShardRank, shard_of
from outrider.distributed.shard_worker import ShardOptions, serve
from outrider.distributed.worker_group import WorkerGroup
from outrider.drafters.loader import DrafterLoader
from outrider.interfaces import Model
from outrider.kv_cache import CacheShape
from outrider.models.loader import ModelLoader, Progress
from outrider.models.sources import ModelSource
from outrider.ops import Ops


class ShardSetup:
    """Every split is checked when this is made, before any worker starts.

    Attributes:
        device, cache_shape: The leader's.
        weight_bytes, page_bytes: Those of the rank that needs most.
    """

    def __init__(
        self,
        options: EngineOptions,
        device: torch.device,
        loader: ModelLoader,
        weight_type: str,
        cache_shape: CacheShape,
        drafters: DrafterLoader,
    ) -> None:
        self._options, self._loader, self._weight_type, size = options, loader, weight_type, options.num_ranks
        self.device = torch.device("cuda", first_gpu(options.device, device, size)) if device.type == "cuda" else device
        feeds = loader.takes_images or any(not isinstance(source, ModelSource) for source in drafters.sources)
        stages = [shard_of(options, rank, feeds) for rank in range(0, size, options.tensor_parallel_size)]
        parts = [loader.for_shard(shard) for shard in stages]
        shapes = [replace(part.cache_shape("float32"), dtype=cache_shape.dtype) for part in parts]
        # The engine goes by the leader's shape, so that must show any state of another stage.
        shapes[0] = replace(shapes[0], opaque_bytes=cache_shape.opaque_bytes, state_elsewhere=cache_shape.has_state)
        self._shard, self._part, self.cache_shape = stages[0], parts[0], shapes[0]
        self._sharder = DrafterSharder(options, self._shard, self._part)
        own = self._sharder.divided(drafters)  # The drafters are on the leader's stage.
        weights, pages = [part.weight_bytes(weight_type) for part in parts], [shape.page_bytes for shape in shapes]
        self.weight_bytes = max([weights[0] + own.weight_bytes, *weights[1:]])
        self.page_bytes = max([pages[0] + own.page_bytes, *pages[1:]])
        self._worker_group: WorkerGroup | None = None
        self._leader: ShardLeader | None = None

    @property
    def leader(self) -> ShardLeader:
        assert self._leader is not None, "the ranks are not running"
        return self._leader

    def count_local_processes(self, num_engines: int) -> int:
        """How many processes divide this machine's memory, if so many engines run on it."""
        return int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if joined() else num_engines * self._options.num_ranks

    def load(self, ops: Ops, progress: Progress) -> tuple[Model, Ops]:
        """Start the workers, and load each rank's shard. Returns the leader's, whose methods also tell the workers."""
        options, size = self._options, self._options.num_ranks
        self._loader.check_tensors()
        threads = torch.get_num_threads()  # The engine loads on the leader's share.
        own = replace(options, device=str(self.device), threads=threads if options.threads else None)
        payload = ShardOptions(own, self._weight_type, self._shard.feeds_drafter)
        workers = self._worker_group = launch(serve, payload, size, threads=threads)
        workers.connect()
        workers.stop_all_on_failure()
        workers.barrier()  # Making a process group cannot be interrupted, so wait here for a rank that is downloading.
        rank = ShardRank(workers, options, self._shard, ops, self._loader.spec.num_layers)
        leader = self._leader = ShardLeader(workers, rank)
        with rank.ops.loading(TARGET):
            model = self._part.load(cast(Ops, rank.ops), self._weight_type, progress)
        workers.barrier()
        leader.attach_model(model)
        # Stages read their weights one after another, and that sum is what a drafter's size is compared with.
        model.streamed_bytes = sum(stats.streamed_bytes for stats in leader.rank_stats(model)[:: self._shard.size])
        return model, cast(Ops, rank.ops)

    def on_all_ranks(self, drafters: DrafterLoader) -> DrafterLoader:
        """A loader of the leader's shards of these drafters, which has the workers load theirs too."""
        return self._sharder.divided(drafters, self.leader.load_drafter)

    def failure(self) -> str | None:
        return None if (leader := self._leader) is None else leader.failure()

    def close(self) -> None:
        workers, leader, self._worker_group, self._leader = self._worker_group, self._leader, None, None
        if workers is not None:
            (leader or workers).close()
