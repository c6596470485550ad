"""Dividing a model and its drafters among tensor and pipeline ranks, and starting those ranks."""

import os
import weakref
from dataclasses import replace
from typing import ClassVar, Self, cast

import torch

from outrider.config import EngineOptions
from outrider.distributed import WorkerGroup, first_gpu, launch, launcher
from outrider.distributed.shard_drafters import DrafterSharder
from outrider.distributed.shard_leader import ShardLeader
from outrider.distributed.shard_rank import TARGET, RankStats, ShardRank, shard_of
from outrider.distributed.shard_worker import ShardOptions, serve
from outrider.drafters.loader import DrafterLoader
from outrider.engine.engine import Engine
from outrider.interfaces import Model
from outrider.llm.build import Assembly
from outrider.llm.llm_engine import LLMEngine
from outrider.llm.memory import GpuBudget, MemoryBudget, MemoryNeeds
from outrider.models.loader import Progress
from outrider.models.sources import ModelSource
from outrider.ops import Ops


class ShardedRunner(LLMEngine):
    """`loader` and `drafters` describe the whole; `cache_shape` and the engine are the leader's."""

    def __init__(self, options: EngineOptions, sharers: int = 1) -> None:
        """`sharers` engines like this one divide the machine's memory."""
        self._size = options.num_ranks
        processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if launcher.joined() else sharers * self._size
        self._worker_group: WorkerGroup | None = (
            None  # on the runner that started it, and not on those that share its weights
        )
        self._link: ShardLeader | None = None
        super().__init__(options, processes)

    def load(self, progress: Progress = lambda done, total: None) -> None:
        self.checkpoint.fetch_weights()
        self.loader.check_tensors()
        orders = ShardOptions(
            replace(self.options, device=str(self.device)), self.weight_type, self._shard.feeds_drafter
        )
        try:
            self._worker_group = launch(serve, orders, self._size, threads=_Threads.share(self._size))
            self._give_back = weakref.finalize(self._worker_group, _Threads.give_back)
            _Threads.take(self._worker_group.threads)
            super().load(progress)
        except BaseException:
            self.close()
            raise

    def with_drafters(self, drafters: DrafterLoader) -> Self:
        other = super().with_drafters(drafters)
        other._worker_group = None
        return other

    def failure(self) -> str | None:
        return None if (link := self._link) is None else link.failure()

    def reports(self) -> list[RankStats]:
        assert self._link is not None
        return self._link.reports(self.engine.model)

    def close(self) -> None:
        worker_group, link, self._worker_group, self._link = self._worker_group, self._link, None, None
        if worker_group is not None:
            (link or worker_group).close()
            self._give_back()
        super().close()

    def _choose_device(self) -> torch.device:
        device = super()._choose_device()
        if device.type != "cuda":
            return device
        return torch.device("cuda", first_gpu(self.options.device, device, self._size))

    def _plan_drafters(self) -> DrafterLoader:
        """Every split is checked here, before any worker starts."""
        options, plan, whole = self.options, super()._plan_drafters(), self.cache_shape
        feeds = self.loader.takes_images or any(not isinstance(source, ModelSource) for source in plan.sources)
        shards = [shard_of(options, rank, feeds) for rank in range(0, self._size, options.tensor_parallel_size)]
        self._shard, self._parts = shards[0], [self.loader.part(shard) for shard in shards]
        self._shapes = [replace(whole, layers=part.cache_shape("float32").layers) for part in self._parts]
        self.cache_shape = self._shapes[0]
        self._divider = DrafterSharder(options, self._shard, self._parts[0])
        return plan

    def _memory_needs(self) -> MemoryNeeds:
        """Those of the rank that needs most. The drafters are on the last stage."""
        drafters = self._divider.divided(self.drafters)
        weights = [part.weight_bytes(self.weight_type) for part in self._parts]
        pages = [shape.page_bytes for shape in self._shapes]
        return replace(
            super()._memory_needs(),
            weight_bytes=max([weights[0] + drafters.weight_bytes, *weights[1:]]),
            page_bytes=max([pages[0] + drafters.page_bytes, *pages[1:]]),
        )

    def _select_ops(self) -> Ops:
        ops, worker_group = super()._select_ops(), self._worker_group
        assert worker_group is not None
        worker_group.connect()
        worker_group.end_together()
        worker_group.meet()  # making a group cannot be interrupted, so wait here for a rank that is still downloading
        self._link = ShardLeader(
            worker_group, ShardRank(worker_group, self.options, self._shard, ops, self.spec.num_layers)
        )
        return cast(Ops, self._link.rank.ops)

    def _load_model(self, ops: Ops, progress: Progress) -> Model:
        link = self._link
        assert link is not None
        with link.rank.ops.loading(TARGET):
            model = self._parts[0].load(ops, self.weight_type, progress)
        link.worker_group.meet()
        link.adopt_model(model)
        # What a pass reads one part after another, which is what a drafter's size is compared with.
        model.streamed_bytes = sum(report.streamed_bytes for report in link.reports(model)[:: self._shard.size])
        return model

    def _measure_memory(self, gpu: GpuBudget, model: Model, ops: Ops) -> MemoryBudget:
        assert self._link is not None
        own = super()._measure_memory(gpu, model, ops)
        tightest = gpu.given_free(min(report.free_gpu_bytes for report in self._link.reports(model)))
        return min(own, tightest, key=lambda budget: budget.num_pages)

    def _make_engine(self, model: Model, ops: Ops) -> Engine:
        """The host's, on GPUs too, since it is the host that tells the other ranks of each pass."""
        link = self._link
        assert link is not None
        drafters = self._divider.divided(self.drafters, link.load_drafter)
        assembly = Assembly(self.options, self._memory, self.cache_shape, drafters, self.tokenizer)
        engine = assembly.host_engine(model, ops, link if self._shard.num_stages > 1 else None)
        link.check()  # doing without MTP layers that cannot be loaded is no remedy if a worker fell over them
        return engine


class _Threads:
    """The leader keeps to its share of the threads while any such runner is open."""

    _before: ClassVar[list[int]] = []  # the process's own count, once for each

    @classmethod
    def share(cls, size: int) -> int:
        return max(cls._total() // size, 1)

    @classmethod
    def take(cls, share: int) -> None:
        cls._before.append(cls._total())
        torch.set_num_threads(share)

    @classmethod
    def give_back(cls) -> None:
        total = cls._before.pop()
        if not cls._before:
            torch.set_num_threads(total)

    @classmethod
    def _total(cls) -> int:
        return cls._before[0] if cls._before else torch.get_num_threads()
