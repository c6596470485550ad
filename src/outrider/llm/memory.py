"""How much memory the cache may take: settled before any weights are read, and on a GPU once more after a trial."""

import logging
from dataclasses import astuple, dataclass, replace
from typing import NamedTuple

import torch

from outrider.batch import PAGE_SIZE, Batch, Tree, pages_for
from outrider.config import MAX_TREE_NODES, EngineOptions
from outrider.cuda.verifier import BUCKETS
from outrider.interfaces import Model
from outrider.kv_cache import CacheShape, KvCache
from outrider.models.spec import ModelSpec
from outrider.ops import Ops
from outrider.ops.devices import USE_CPU, GpuError, free_gpu_bytes
from outrider.ops.host import MEMORY_VARIABLE, available_memory

_log = logging.getLogger("outrider")

NULL_PAGES = 1  # A GPU's caches end with a page that padding rows write to.

_WORKING_BYTES = 256 << 20  # the lookup drafter, the tokenizer, and tensors on their way to being packed
_CACHE_SHARE = 0.5  # of what the weights leave free
_STATE_SHARE = 0.4  # likewise, for recurrent state
_SAVED_SHARE = 0.25  # of what the KV cache leaves, for recurrent states that prefix hits start from
_WINDOW_SHARE = 0.25  # of the pages that one pool for all layers would have
_WARM_BYTES = 512 << 20
_LEAST_CONTEXT = 256
_GPU_SHARE = 0.9
_GPU_MARGIN = 512 << 20  # for the driver, which loads kernels and graphs as they are first used

_GRAPH_BYTES = 256 << 20  # a generous guess at what the driver holds for the graphs themselves
_NUM_TAPS = 3  # as most heads have


@dataclass(frozen=True)
class MemoryBudget:
    max_model_len: int
    num_pages: int
    num_warm_pages: int  # see PagePool
    max_num_seqs: int
    num_window_pages: int = 0  # if not 0, the layers with a sliding window have a pool of their own
    num_saved_states: int = 0


class _Room(NamedTuple):
    num_bytes: int
    name: str = "memory"
    why: str = ""
    remedy: str = "free some memory"


@dataclass(frozen=True)
class MemoryNeeds:
    max_positions: int
    weight_bytes: int
    page_bytes: int
    row_bytes: int  # working memory for each row of a pass
    request_bytes: int = 0  # recurrent state
    buffer_bytes: int = 0  # a GPU engine's fixed buffers and graphs
    window: int = 0  # the widest sliding window, if the pages behind it can be freed
    window_page_bytes: int = 0  # the part of `page_bytes` that is freed then
    saved_state_bytes: int = 0  # of a recurrent state that is kept for prefix hits


def checked_max_model_len(options: EngineOptions, max_positions: int) -> int:
    if (length := options.max_model_len or max_positions) > max_positions:
        raise ValueError(f"max_model_len {length} is above the model's {max_positions} positions; lower it")
    return length


def plan_memory(
    options: EngineOptions,
    needs: MemoryNeeds,
    device: torch.device,
    num_sharing: int = 1,
    *,
    num_engines: int = 1,
    free_bytes: int | None = None,
) -> MemoryBudget:
    """Fit the weights, one pass and at least one request of full length, or say what does not fit.

    On the CPU, `num_sharing` such processes divide the available memory. On a GPU, `num_engines` divide what the
    weights leave, and `free_bytes` is what was free before them: without it, the whole GPU is taken to be free.
    """
    max_positions, weight_bytes, page_bytes, _, request_bytes = astuple(needs)[:5]
    length, on_gpu = checked_max_model_len(options, max_positions), device.type == "cuda"
    room = _gpu_room(options, device, free_bytes) if on_gpu else _Room(available_memory() // num_sharing)
    available, num_engines = room.num_bytes, num_engines if on_gpu else 1
    fixed = _fixed_bytes(options, needs)
    num_seqs = min(options.max_num_seqs, max(int((available - fixed) * _STATE_SHARE) // max(request_bytes, 1), 1))
    fixed += num_seqs * request_bytes
    least = pages_for(min(length, _LEAST_CONTEXT)) * page_bytes * num_engines
    if fixed + least > available:
        remedy = {None: "use quantization 'int8', ", "int8": "use quantization 'int4', "}.get(options.quantization, "")
        override = f". If there is more, say so with {MEMORY_VARIABLE}, as in {MEMORY_VARIABLE}=16G" * (not on_gpu)
        raise (GpuError if on_gpu else ValueError)(
            f"the model needs {_size(fixed + least)} of {room.name}, {_size(weight_bytes)} of it for weights, but "
            f"{_size(available)} is available{room.why}; {remedy}{room.remedy}, lower max_num_batched_tokens, "
            f"or pick a smaller model{override}"
        )
    left, asked = (available - fixed) // num_engines, options.kv_cache_memory_bytes
    or_cpu = f", or {USE_CPU}" * on_gpu
    if asked is not None and asked > left:
        raise ValueError(
            f"kv_cache_memory_bytes is {_size(asked)}, but the model leaves {_size(left)} of {room.name}; lower it"
            + or_cpu
        )
    pages = _PageDemand.of(needs, length, options.max_num_batched_tokens)
    if asked is None:
        one_request = pages.num_bytes
        useful = options.max_num_seqs * pages_for(length + MAX_TREE_NODES) * page_bytes
        allowed = min(
            left if on_gpu else max(int(left * _CACHE_SHARE), min(one_request, left)), max(useful, _WARM_BYTES)
        )
        warm = allowed if on_gpu else max(_WARM_BYTES, weight_bytes // 4)
    else:
        allowed = warm = asked
    num_saved = 0
    if needs.saved_state_bytes and options.enable_prefix_caching:
        # A default context gives way to saved states, but not a length or a cache size that the user has asked for.
        kept = allowed if asked else pages.num_bytes if options.max_model_len else 0
        spare = max(left - allowed, min(left // 2, left - kept))
        num_saved = min(int(spare * _SAVED_SHARE), max(_WARM_BYTES, weight_bytes // 4)) // needs.saved_state_bytes
        allowed = min(allowed, left - num_saved * needs.saved_state_bytes)
    num_pages, num_window_pages = pages.divide(allowed, options.max_model_len is not None)
    length = _fitting_length(options, length, num_pages, pages.num_bytes, or_cpu)
    num_seqs = num_seqs if request_bytes else options.max_num_seqs
    return MemoryBudget(length, num_pages, warm // page_bytes, num_seqs, num_window_pages, num_saved)


def _fixed_bytes(options: EngineOptions, needs: MemoryNeeds) -> int:
    return needs.weight_bytes + needs.buffer_bytes + _WORKING_BYTES + options.max_num_batched_tokens * needs.row_bytes


def memory_report(options: EngineOptions, needs: MemoryNeeds, device: torch.device, length: int) -> dict[str, int]:
    """The bytes that an engine needs with one short request, and with one of `length` tokens."""
    fixed, rows = _fixed_bytes(options, needs) + needs.request_bytes, options.max_num_batched_tokens
    return {
        "weight_bytes": needs.weight_bytes,
        "least_bytes": fixed + pages_for(min(length, _LEAST_CONTEXT)) * needs.page_bytes,
        "full_context_bytes": fixed + _PageDemand.of(needs, length, rows).num_bytes,
        "available_bytes": _gpu_room(options, device, None).num_bytes if device.type == "cuda" else available_memory(),
    }


@dataclass(frozen=True)
class _PageDemand:
    """The pages that one request of full length holds in each pool, and their sizes."""

    count: int
    size: int
    window_count: int = 0
    window_size: int = 0

    @classmethod
    def of(cls, needs: MemoryNeeds, length: int, max_rows: int) -> "_PageDemand":
        count, window_count = pages_for(length), pages_for(needs.window + max_rows) + 1
        if not needs.window or count <= window_count:
            return cls(count, needs.page_bytes)
        return cls(count, max(needs.page_bytes - needs.window_page_bytes, 1), window_count, needs.window_page_bytes)

    @property
    def num_bytes(self) -> int:
        return self.count * self.size + self.window_count * self.window_size

    def divide(self, num_bytes: int, keeps_length: bool) -> tuple[int, int]:
        """The pages of each pool. What one request leaves goes to both in equal numbers.

        Unless it `keeps_length`, the longest request gives way until the window pool has room for several others.
        """
        both = self.size + self.window_size
        if not self.window_count or num_bytes <= self.window_count * both:
            return num_bytes // both, 0
        more = max(num_bytes - self.num_bytes, 0) // both
        num_window_pages = max(self.window_count + more, 0 if keeps_length else int(num_bytes // both * _WINDOW_SHARE))
        return min(self.count + more, (num_bytes - num_window_pages * self.window_size) // self.size), num_window_pages


def warn_of_limits(options: EngineOptions, needs: MemoryNeeds, budget: MemoryBudget) -> None:
    if budget.max_num_seqs < options.max_num_seqs:
        _log.warning(
            "there is memory for the recurrent state of %d requests, so no more run at once", budget.max_num_seqs
        )
    if needs.saved_state_bytes and options.enable_prefix_caching and not budget.num_saved_states:
        _log.warning("there is no memory to save a recurrent state in, so the prefix cache is off")
    if budget.max_model_len < (wanted := options.max_model_len or needs.max_positions):
        _log.warning(
            "the KV cache has room for %d tokens, so max_model_len is that and not %d", budget.max_model_len, wanted
        )


def _gpu_room(options: EngineOptions, device: torch.device, free_bytes: int | None) -> _Room:
    share, name = options.gpu_memory_utilization or _GPU_SHARE, f"GPU {device.index}'s memory"
    total = torch.cuda.get_device_properties(device).total_memory
    if free_bytes is not None and free_bytes - _GPU_MARGIN < total * share:
        why = f" ({_size(total - free_bytes)} of its {_size(total)} is in use)"
        return _Room(max(free_bytes - _GPU_MARGIN, 0), name, why, "stop what else is using it")
    return _Room(int(total * share), name, f" ({share:g} of {_size(total)})", "raise gpu_memory_utilization")


def _fitting_length(options: EngineOptions, length: int, num_pages: int, request_bytes: int, or_cpu: str) -> int:
    capacity = num_pages * PAGE_SIZE
    if length <= capacity:
        return length
    if options.max_model_len is not None or num_pages == 0:
        raise ValueError(
            f"a request of {length} tokens needs {_size(request_bytes)} of KV cache, but there is room for "
            f"{capacity} tokens; lower max_model_len, or raise kv_cache_memory_bytes or the free memory{or_cpu}"
        )
    return capacity


def _size(num_bytes: int) -> str:
    return f"{num_bytes / 1e9:.1f} GB" if num_bytes >= 1e9 else f"{num_bytes / 1e6:.1f} MB"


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
        """The budget if the loaded model leaves this many bytes of the GPU free."""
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
        # The verifier keeps one buffer of logits. A pass makes them once more, in the graphs' pool or outside it.
        row = 2 * spec.vocab_size + 3 * spec.intermediate_size + 12 * spec.hidden_size
        logits = max(max_rows - BUCKETS[-1], 0) * spec.vocab_size  # of the rows beyond the largest graph
        return (
            4 * (min(max_rows, BUCKETS[-1]) * row + logits + 3 * max_rows * _NUM_TAPS * spec.hidden_size) + _GRAPH_BYTES
        )

    @torch.inference_mode()
    def _try_pass(self, model: Model, ops: Ops, shape: CacheShape, num_rows: int) -> None:
        """Run one pass of so many rows, on a temporary cache. Like prompts, it scores a row for each request."""
        pages = list(range(pages_for(num_rows)))
        batch = Batch.build([(Tree.chain([0] * num_rows), 0, pages)], ops.device)
        model.logits(model.forward(batch, KvCache(ops, shape, len(pages)))[: self.options.max_num_seqs])
