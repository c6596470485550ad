"""The one place that builds an engine: it plans the memory, loads the weights, and puts the parts together."""

import gc
import logging
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch

from outrider.batch import pages_for
from outrider.config import EngineOptions
from outrider.cuda import select_device_ops
from outrider.cuda.drafting import GraphDrafting
from outrider.cuda.graph_runner import GraphRunner
from outrider.cuda.graphs import Graphs
from outrider.distributed.pipeline_runner import PipelineRunner
from outrider.distributed.shard_setup import ShardSetup
from outrider.drafters.loader import DrafterLoader, TargetText
from outrider.engine.engine import Engine
from outrider.engine.model_runner import ModelRunner
from outrider.engine.planner import AdaptivePlanner, FixedPlanner
from outrider.engine.saved_costs import SavedCosts
from outrider.engine.saved_states import SavedStates
from outrider.engine.scheduler import Scheduler
from outrider.engine.window_pages import WindowPages
from outrider.errors import InputError
from outrider.interfaces import Model
from outrider.kv_cache import CacheShape, KvCache, PagePool
from outrider.llm.cache_identity import check_disk_cache, open_disk_cache
from outrider.llm.memory import NULL_PAGES, GpuBudget, MemoryBudget, MemoryNeeds, plan_memory, warn_of_limits
from outrider.models.checkpoint import Checkpoint
from outrider.models.loader import ModelLoader, NativeLoader, Progress
from outrider.models.sources import HeadSource, ModelSource, open_model
from outrider.ops import Ops
from outrider.ops.devices import LOADING, STARTING, USE_CPU, choose_device, named_back_end, uses_cpu_ops, using
from outrider.ops.stored import STORED
from outrider.text.tokenizer import Tokenizer
from outrider.text.tokenizer_bridge import TokenizerBridge

_log = logging.getLogger("outrider")

_SHARED_ROWS = 64  # On the CPU, a chunk of this size reads a prompt nearly as fast as a longer one.
_LEAST_TIMED_BYTES = 32 << 20  # A smaller model learns its costs in milliseconds, so they are not saved.
_FIRST_GPU_TOKENS = 2048  # the least that a cache holds which grows on demand


def choose_engine_device(options: EngineOptions) -> torch.device:
    device = choose_device(options.device)
    if device.type == "cuda" and options.device == "auto" and options.kv_cache_dtype == "int8":
        _log.warning("running on the CPU: kv_cache_dtype 'int8' has no GPU kernel")
        device = choose_device("cpu")
    if options.gpu_memory_utilization is not None and device.type == "cpu":
        if options.device == "cpu":
            raise ValueError(
                "gpu_memory_utilization is for a GPU, but device is 'cpu'; leave it out, or use kv_cache_memory_bytes"
            )
        _log.warning("this run is on the CPU, where gpu_memory_utilization does nothing; see kv_cache_memory_bytes")
    return device


def may_fall_back(options: EngineOptions) -> bool:
    """Whether the CPU may take over from a GPU that fails. A parallel layout was sized for its GPUs, so it may not."""
    is_alone = options.num_ranks * options.data_parallel_size == 1
    return options.device == "auto" and is_alone and named_back_end()[0] != "triton"


class ModelSetup:
    """A model and its drafters, opened and checked against the options. No weights have been read.

    Attributes:
        dtype: The weights' type before any quantisation.
        weight_type: What they are packed in: one of `WEIGHT_TYPES`, or `STORED`.
        why_inexact: Why drafts and batches may change a row's bits, or None if they cannot.
    """

    def __init__(self, options: EngineOptions, device: torch.device) -> None:
        self.options, self.device = options, device
        self.checkpoint = Checkpoint.of(options)
        self.loader = open_model(
            self.checkpoint,
            options.model_impl,
            trust_remote_code=options.trust_remote_code,
            max_model_len=options.max_model_len,
            on_cpu=uses_cpu_ops(device),
        )
        self.spec = self.loader.spec
        stated = self.spec.dtype if options.dtype == "auto" else options.dtype
        self.dtype = stated if stated in ("bfloat16", "float16") else "float32"
        self.weight_type = self._choose_weight_type()
        self.cache_shape = self.loader.cache_shape(self.weight_type if options.dtype == "auto" else self.dtype)
        if not self.cache_shape.branches and any(any(path) for path in options.speculation.shape or ()):
            raise ValueError(
                "speculative_token_tree branches, but this model's state cannot, so it verifies chains only; "
                "use num_speculative_tokens, or leave the shape to the planner"
            )
        parts = self.loader, self.weight_type, self.cache_shape.dtype
        self.drafters = DrafterLoader(options, *parts, on_cpu=uses_cpu_ops(device))
        if options.kv_cache_dtype == "int8":
            if not uses_cpu_ops(device):
                raise InputError(
                    f"kv_cache_dtype 'int8' has no GPU kernel; leave it out, or {USE_CPU}", "kv_cache_dtype"
                )
            self.cache_shape = replace(self.cache_shape, dtype=torch.int8)
        self.why_inexact = self._check_exactness()
        if options.enable_prefix_caching and not self.cache_shape.shares:
            _log.warning("this model's state cannot be shared between requests, so the prefix cache is off")

    @property
    def weights_name(self) -> str:
        """The weight type as users know it."""
        return str(self.checkpoint.stored_type) if self.weight_type == STORED else self.weight_type

    def _choose_weight_type(self) -> str:
        """A quantised checkpoint keeps its own types, unless an option or the device rules that out."""
        options, checkpoint = self.options, self.checkpoint
        if options.quantization and checkpoint.is_quantized:
            _log.warning(
                "this model is already quantised (%s), and quantization %r rounds it a second time; "
                "leave that out to run the weights as they are stored",
                checkpoint.stored_type,
                options.quantization,
            )
        if options.quantization or options.dtype != "auto" or checkpoint.stored_type is None:
            return options.quantization or self.dtype
        if not uses_cpu_ops(self.device):
            converted = (
                "int8" if checkpoint.is_quantized else "float16" if checkpoint.stored_type == "F16" else "bfloat16"
            )
            _log.warning(
                "a GPU has no kernel for %s, so the weights become %s as they load", checkpoint.stored_type, converted
            )
            return converted
        if checkpoint.gguf is not None:
            checkpoint.gguf.warn_of_widening()
        elif checkpoint.quantization is not None and checkpoint.quantization.is_widened:
            _log.warning("there is no kernel for this model's FP8 or NVFP4 weights, so they become int8 as they load")
        return STORED

    def _check_exactness(self) -> str | None:
        """Return why the run is not bit-identical. That is also a warning, unless the user's own options say so."""
        asked, own_reason = self.options.batch_invariant, self.loader.why_inexact
        if named_back_end()[0] == "reference":
            if asked:
                raise ValueError("batch_invariant needs our kernels, but OUTRIDER_OPS is 'reference'; unset it")
            return "OUTRIDER_OPS is 'reference'"
        if not uses_cpu_ops(self.device):
            if not asked:
                return "a GPU needs batch_invariant"
            own_reason = (
                None
                if isinstance(self.loader, NativeLoader)
                else "runs ops of torch's, which batch_invariant does not cover"
            )
        if own_reason is not None:
            _log.warning("this model %s, so drafts and batches may tip a near tie between two tokens", own_reason)
        return own_reason and f"the model {own_reason}"


class EngineBuilder:
    """It plans the memory when it is made, so that a model that cannot fit is refused before its weights are read.

    Attributes:
        shards: The other ranks, with tensor or pipeline parallelism. `device` and `cache_shape` are then the leader's.
    """

    def __init__(
        self,
        options: EngineOptions,
        device: torch.device,
        loader: ModelLoader,
        weight_type: str,
        cache_shape: CacheShape,
        drafters: DrafterLoader,
        num_sharing: int,
    ) -> None:
        """`num_sharing` engines like this one divide the machine's memory."""
        self._options, self._loader, self._weight_type = options, loader, weight_type
        self.device, self.cache_shape, self._whole_shape = device, cache_shape, cache_shape
        self.shards: ShardSetup | None = None
        needs = memory_needs(options, device, loader, weight_type, cache_shape, drafters)
        if options.num_ranks > 1:
            shards = self.shards = ShardSetup(options, device, loader, weight_type, cache_shape, drafters)
            self.device, self.cache_shape = shards.device, shards.cache_shape
            needs = replace(needs, weight_bytes=shards.weight_bytes, page_bytes=shards.page_bytes)
            num_sharing = shards.count_local_processes(num_sharing)
        self.needs, self.memory = plan_with_default(options, needs, self.device, drafters, num_sharing)
        self._gpu: GpuBudget | None = None
        if device.type == "cuda":
            self._gpu = GpuBudget(options, self.device, loader.spec, needs, drafters.weight_bytes)
        else:
            warn_of_limits(options, needs, self.memory)
        if options.kv_cache_dir is not None:
            check_disk_cache(options, cache_shape, self.caches_prefixes)

    def share_gpu(self, num_engines: int) -> None:
        if self._gpu is not None:
            self._gpu.num_engines = num_engines
            self.memory = self._gpu.estimated()

    def first_pages(self, wanted: int) -> int | None:
        """The size of a cache that may grow later, given the pages wanted now. None if it has its planned size."""
        options, num_pages = self._options, max(wanted, pages_for(_FIRST_GPU_TOKENS))
        is_given = options.gpu_memory_utilization or options.kv_cache_memory_bytes
        may_grow = self._gpu is not None and self.shards is None and not is_given
        return num_pages if may_grow and num_pages < self.memory.num_pages else None

    def load_model(self, progress: Progress) -> tuple[Model, Ops]:
        """Read the weights, downloading them if need be. On a GPU, `memory` is then planned again from a trial pass."""
        with using(self.device, LOADING):
            options, uses_graphs = self._options, self.shards is None and not self._options.enforce_eager
            ops = select_device_ops(self._weight_type, self.device, options.batch_invariant, uses_graphs=uses_graphs)
            if self._gpu is not None:
                self._gpu.before_loading()
            self._loader.checkpoint.fetch_weights()
            if self.shards is None:
                model = self._loader.load(ops, self._weight_type, progress)
            else:
                model, ops = self.shards.load(ops, progress)
        if self._gpu is not None:
            with using(self.device, STARTING):
                budgets = [self._gpu.measured(model, ops, self.cache_shape, self.memory.max_model_len)]
                if self.shards is not None:
                    stats = self.shards.leader.rank_stats(model)
                    budgets.append(self._gpu.given_free(min(rank.free_gpu_bytes for rank in stats)))
                self.memory = min(budgets, key=lambda budget: budget.num_pages)
        return model, ops

    def build_engine(
        self, model: Model, ops: Ops, drafters: DrafterLoader, tokenizer: Tokenizer, num_pages: int | None = None
    ) -> Engine:
        """An engine with its own caches and drafter. Several can share one loaded model."""
        memory = replace(self.memory, num_pages=num_pages or self.memory.num_pages)
        engine = self._assemble(model, ops, drafters, tokenizer, memory)
        if self._options.kv_cache_dir is not None:
            engine.scheduler.disk = open_disk_cache(self._options, self._loader, self._weight_type, ops, engine.cache)
        return engine

    def _assemble(
        self, model: Model, ops: Ops, drafters: DrafterLoader, tokenizer: Tokenizer, memory: MemoryBudget
    ) -> Engine:
        options, shape = self._options, self.cache_shape
        scheduler, max_rows = self._build_scheduler(memory), options.max_num_batched_tokens
        tree = drafters.speculation.shape
        planner = AdaptivePlanner(model.experts) if tree is None else FixedPlanner(tree)
        text = TargetText(tokenizer, partial(TokenizerBridge, tokenizer, trust_remote_code=options.trust_remote_code))
        num_states = memory.max_num_seqs + memory.num_saved_states
        if self.device.type == "cuda":
            gc.collect()  # Frees the caches of earlier engines.
        with using(self.device, STARTING):
            # Several ranks run eagerly on GPUs too, because the host tells the other ranks of each pass.
            if self.shards is None and (self.device.type == "cuda" or ops.name.startswith("triton")):
                graphs, length = Graphs.on(ops, enforce_eager=options.enforce_eager), memory.max_model_len
                num_pages, most = memory.num_pages + NULL_PAGES, min(memory.max_num_seqs, max_rows)
                gpu = GraphDrafting(graphs, most, length, sees_trees=shape.has_state)
                drafter = drafters.build(ops, model, text, num_pages, gpu)
                cache = KvCache(ops, shape, num_pages, 0, num_states)
                runner = GraphRunner(
                    model, ops, cache, scheduler, drafter, graphs, max_sequences=most, max_length=length
                )
                if self.device.type == "cuda":
                    runner.warm_up(planner)
                return Engine(runner, scheduler, drafter, planner)
            if self.shards is None:
                drafter = drafters.build(ops, model, text, memory.num_pages)
            else:
                drafter = self.shards.on_all_ranks(drafters).build(ops, model, text, memory.num_pages)
                self.shards.leader.check()  # A worker may have died over MTP layers that `build` went on without.
            cache = KvCache(ops, shape, memory.num_pages, memory.num_window_pages, num_states)
            parts = model, ops, cache, max_rows, drafter.taps if drafter else ()
            if self.shards is not None and options.pipeline_parallel_size > 1:
                return Engine(PipelineRunner(*parts, self.shards.leader), scheduler, drafter, planner)
            engine = Engine(ModelRunner(*parts), scheduler, drafter, planner)
        if isinstance(planner, AdaptivePlanner) and drafter is not None and model.streamed_bytes >= _LEAST_TIMED_BYTES:
            sizes = model.streamed_bytes, model.hidden_size, model.vocab_size, self._weight_type, options.num_ranks
            settings = ops.name, str(ops.device), torch.get_num_threads(), sizes, drafters.names, drafters.weight_bytes
            engine.saved_costs = SavedCosts(settings, planner=planner, drafter=drafter)
        return engine

    @property
    def caches_prefixes(self) -> bool:
        shape = self._whole_shape
        return (
            self._options.enable_prefix_caching
            and shape.shares
            and (self.memory.num_saved_states > 0 or not shape.recurrent)
        )

    def _build_scheduler(self, memory: MemoryBudget) -> Scheduler:
        windows, saved_states = None, None
        if memory.num_window_pages:
            windows = WindowPages(PagePool(memory.num_window_pages, memory.num_warm_pages), self.needs.window)
        if self.caches_prefixes and self._whole_shape.recurrent:
            saved_states = SavedStates(PagePool(memory.num_saved_states, memory.num_saved_states))
        pool, max_rows = PagePool(memory.num_pages, memory.num_warm_pages), self._options.max_num_batched_tokens
        shared_rows = _SHARED_ROWS if self.device.type == "cpu" else None
        return Scheduler(pool, memory.max_num_seqs, max_rows, self.caches_prefixes, windows, saved_states, shared_rows)


def plan_with_default(
    options: EngineOptions, needs: MemoryNeeds, device: torch.device, drafters: DrafterLoader, num_sharing: int = 1
) -> tuple[MemoryNeeds, MemoryBudget]:
    """The default's universal drafter is dropped if it would take more than a tenth of the cache's room."""
    budget = plan_memory(options, needs, device, num_sharing)
    if drafters.default_bytes:
        larger = replace(needs, weight_bytes=needs.weight_bytes + drafters.default_bytes)
        with suppress(ValueError):
            smaller = plan_memory(options, larger, device, num_sharing)
            if smaller.max_model_len >= 0.9 * budget.max_model_len:
                return larger, smaller
        drafters.drop_default()
    return needs, budget


def memory_needs(
    options: EngineOptions,
    device: torch.device,
    loader: ModelLoader,
    weight_type: str,
    shape: CacheShape,
    drafters: DrafterLoader,
) -> MemoryNeeds:
    spec, kept_state_bytes = loader.spec, 0
    if device.type == "cuda":  # A head keeps the target's states at each page's last token. MTP reads one layer.
        heads = [source for source in drafters.sources if not isinstance(source, ModelSource)]
        kept_state_bytes = 4 * spec.hidden_size * sum(len(h.taps) if isinstance(h, HeadSource) else 1 for h in heads)
    # On a GPU the logits of drafts count among `GpuBudget`'s buffers, and a pass scores only the last row of a prompt.
    scored = min(options.max_num_seqs / options.max_num_batched_tokens, 1) if device.type == "cuda" else 1
    # A GPU's graphs and the commands to other ranks carry one block table, so there all layers share it.
    frees_pages = options.num_ranks == 1 and uses_cpu_ops(device)
    return MemoryNeeds(
        max_positions=spec.max_positions,
        weight_bytes=loader.weight_bytes(weight_type) + drafters.weight_bytes,
        page_bytes=shape.page_bytes + drafters.page_bytes + kept_state_bytes,
        row_bytes=4 * (int(scored * spec.vocab_size) + spec.intermediate_size + 6 * spec.hidden_size),
        request_bytes=shape.request_bytes + drafters.request_bytes,
        window=max(shape.windows, default=0) if frees_pages else 0,
        window_page_bytes=shape.window_page_bytes,
        saved_state_bytes=shape.state_bytes,
    )
