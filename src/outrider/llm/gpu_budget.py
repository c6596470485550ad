"""A GPU's memory is budgeted twice: from estimates before the weights load, and from measurements after."""

from dataclasses import dataclass, replace

import torch

from outrider.batch import Batch, Tree
from outrider.cache import Cache, CacheShape
from outrider.config import EngineOptions
from outrider.engine.scheduler import pages_for
from outrider.engine.verifier import BUCKETS
from outrider.llm.assembly import NULL_PAGES
from outrider.llm.budget import MemoryBudget, MemoryNeeds, free_gpu_bytes, plan_memory, warn_of_limits
from outrider.models.spec import ModelSpec
from outrider.ops import Ops
from outrider.protocols import Model

_GRAPH_BYTES = 256 << 20  # a generous guess at what the driver holds for the graphs themselves
_NUM_TAPS = 3  # as most heads have


@dataclass
class GpuBudget:
    options: EngineOptions
    device: torch.device
    spec: ModelSpec
    needs: MemoryNeeds  # as estimated
    drafter_bytes: int  # of each engine; they load after the measurement
    num_engines: int = 1  # on the same weights
    free_before: int = 0  # before the weights; 0 until that is known

    def estimated(self) -> MemoryBudget:
        return self._plan(self.needs)

    def before_loading(self) -> None:
        """Refuses a model that cannot fit beside what else is on the GPU."""
        self.free_before = free_gpu_bytes(self.device)
        self.estimated()

    def measured(self, model: Model, ops: Ops, shape: CacheShape, max_model_len: int) -> MemoryBudget:
        max_rows = self.options.max_num_batched_tokens
        torch.cuda.reset_peak_memory_stats(self.device)
        self._try_pass(model, ops, shape, min(max_rows, max_model_len))
        peak = torch.cuda.max_memory_allocated(self.device) - torch.cuda.memory_allocated(self.device)
        budget = self.given_free(free_gpu_bytes(self.device), peak // max_rows)
        warn_of_limits(self.options, self.needs, budget)
        return budget

    def given_free(self, free_bytes: int, row_bytes: int = 0) -> MemoryBudget:
        """For a GPU on which the loaded model leaves so much."""
        weight_bytes = max(self.free_before - free_bytes, 0) + self.drafter_bytes
        row_bytes = max(row_bytes, self.needs.row_bytes)
        return self._plan(replace(self.needs, weight_bytes=weight_bytes, row_bytes=row_bytes))

    def _plan(self, needs: MemoryNeeds) -> MemoryBudget:
        count = self.num_engines
        needs = replace(
            needs,
            weight_bytes=needs.weight_bytes + (count - 1) * self.drafter_bytes,
            buffer_bytes=count * (self._static_bytes() + NULL_PAGES * needs.page_bytes),
        )
        return plan_memory(self.options, needs, self.device, num_engines=count, free_bytes=self.free_before or None)

    def _static_bytes(self) -> int:
        """About what an engine holds beside its weights, its caches and the temporaries of one eager pass."""
        spec, max_rows = self.spec, self.options.max_num_batched_tokens
        row = 3 * spec.vocab_size + 3 * spec.intermediate_size + 12 * spec.hidden_size  # logits, and the graphs' pool
        return 4 * (min(max_rows, BUCKETS[-1]) * row + 3 * max_rows * _NUM_TAPS * spec.hidden_size) + _GRAPH_BYTES

    @torch.inference_mode()
    def _try_pass(self, model: Model, ops: Ops, shape: CacheShape, num_rows: int) -> None:
        """On a cache of its own."""
        pages = list(range(pages_for(num_rows)))
        batch = Batch.build([(Tree.chain([0] * num_rows), 0, pages)], ops.device)
        model.logits(model.forward(batch, Cache(ops, shape, len(pages))))
