"""Puts an engine together on a loaded model: for the host, or for a device that runs ahead of it."""

from dataclasses import dataclass

from outrider.cache import Cache, CacheShape
from outrider.config import EngineOptions
from outrider.drafters import DrafterPlan
from outrider.drafters.prior import Encoder
from outrider.engine.device import DeviceEngine
from outrider.engine.loop import Engine
from outrider.engine.pages import PagePool
from outrider.engine.pipeline import PipelineEngine, Stages
from outrider.engine.planner import AdaptivePlanner, FixedPlanner, Planner
from outrider.engine.scheduler import Scheduler
from outrider.graphs import DeviceRoom, Graphs
from outrider.llm.budget import MemoryBudget
from outrider.ops import Ops
from outrider.protocols import Model

NULL_PAGES = 1  # after the pool's, in every cache on a device


def runs_on_device(ops: Ops) -> bool:
    """Whether ops are only queued, or are the kernels of a device where they would be."""
    return ops.device.type == "cuda" or ops.name.startswith("triton")


@dataclass(frozen=True)
class Assembly:
    options: EngineOptions
    memory: MemoryBudget
    shape: CacheShape
    drafters: DrafterPlan
    encoder: Encoder

    def engine(self, model: Model, ops: Ops) -> Engine:
        return self._device_engine(model, ops) if runs_on_device(ops) else self.host_engine(model, ops)

    def host_engine(self, model: Model, ops: Ops, stages: Stages | None = None) -> Engine:
        """Passes run eagerly and the host accepts. With `stages`, it is the engine of a pipeline's last one."""
        num_pages = self.memory.num_pages
        drafter = self.drafters.build(ops, model, self.encoder, num_pages)
        parts = model, ops, Cache(ops, self.shape, num_pages), self._scheduler(), drafter
        if stages is None:
            return Engine(*parts, self._planner())
        return PipelineEngine(*parts, [self._planner() for _ in range(self.options.pipeline_parallel_size)], stages)

    def _device_engine(self, model: Model, ops: Ops) -> DeviceEngine:
        """On a GPU it is warmed up."""
        memory, graphs = self.memory, Graphs.on(ops, enforce_eager=self.options.enforce_eager)
        num_pages, most = memory.num_pages + NULL_PAGES, min(memory.max_num_seqs, self.options.max_num_batched_tokens)
        room = DeviceRoom(graphs, most, memory.max_model_len, sees_trees=self.shape.stateful)
        drafter = self.drafters.build(ops, model, self.encoder, num_pages, room)
        parts = model, ops, Cache(ops, self.shape, num_pages), self._scheduler(), drafter, self._planner(), graphs
        engine = DeviceEngine(*parts, max_sequences=most, max_length=memory.max_model_len)
        if ops.device.type == "cuda":
            engine.warm_up()
        return engine

    def _scheduler(self) -> Scheduler:
        options, memory = self.options, self.memory
        pool = PagePool(memory.num_pages, memory.num_warm_pages)
        shares_prefixes = options.enable_prefix_caching and not self.shape.stateful
        return Scheduler(pool, memory.max_num_seqs, options.max_num_batched_tokens, shares_prefixes)

    def _planner(self) -> Planner:
        shape = self.drafters.speculation.shape
        return AdaptivePlanner() if shape is None else FixedPlanner(shape)
