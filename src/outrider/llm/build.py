"""Puts an engine together on a loaded model: for the host, or for a device that runs ahead of it."""

from dataclasses import dataclass

from outrider.config import EngineOptions
from outrider.cuda.drafting import GraphLimits
from outrider.cuda.graph_runner import DeviceEngine
from outrider.cuda.graphs import Graphs
from outrider.distributed.pipeline_runner import PipelineEngine, Stages
from outrider.drafters.loader import DrafterLoader
from outrider.drafters.prior import Encoder
from outrider.engine.engine import Engine
from outrider.engine.planner import AdaptivePlanner, FixedPlanner, Planner
from outrider.engine.scheduler import PagePool, Scheduler
from outrider.interfaces import Model
from outrider.kv_cache import CacheShape, KvCache
from outrider.llm.memory import NULL_PAGES, MemoryBudget
from outrider.ops import Ops


def runs_on_device(ops: Ops) -> bool:
    """Whether ops are only queued, or are the kernels of a device where they would be."""
    return ops.device.type == "cuda" or ops.name.startswith("triton")


@dataclass(frozen=True)
class Assembly:
    options: EngineOptions
    memory: MemoryBudget
    shape: CacheShape
    drafters: DrafterLoader
    encoder: Encoder

    def engine(self, model: Model, ops: Ops) -> Engine:
        return self._device_engine(model, ops) if runs_on_device(ops) else self.host_engine(model, ops)

    def host_engine(self, model: Model, ops: Ops, stages: Stages | None = None) -> Engine:
        """Passes run eagerly and the host accepts. With `stages`, it is the engine of a pipeline's last one."""
        num_pages = self.memory.num_pages
        drafter = self.drafters.build(ops, model, self.encoder, num_pages)
        parts = model, ops, KvCache(ops, self.shape, num_pages), self._scheduler(), drafter
        if stages is None:
            return Engine(*parts, self._planner())
        return PipelineEngine(*parts, [self._planner() for _ in range(self.options.pipeline_parallel_size)], stages)

    def _device_engine(self, model: Model, ops: Ops) -> DeviceEngine:
        """On a GPU it is warmed up."""
        memory, graphs = self.memory, Graphs.on(ops, enforce_eager=self.options.enforce_eager)
        num_pages, most = memory.num_pages + NULL_PAGES, min(memory.max_num_seqs, self.options.max_num_batched_tokens)
        room = GraphLimits(graphs, most, memory.max_model_len, sees_trees=self.shape.stateful)
        drafter = self.drafters.build(ops, model, self.encoder, num_pages, room)
        parts = model, ops, KvCache(ops, self.shape, num_pages), self._scheduler(), drafter, self._planner(), graphs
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
