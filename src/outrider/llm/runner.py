"""Wires the parts of one engine together, for `LLM` and the command line."""

import gc
import logging
import random
from collections.abc import Callable, Generator, Iterable
from copy import copy
from dataclasses import replace
from typing import Any, Self

import torch

from outrider.batch import Batch, Tree
from outrider.cache import Cache, CacheShape
from outrider.config import EngineOptions, SamplingParams
from outrider.drafters import DrafterPlan
from outrider.engine.loop import Engine
from outrider.engine.pages import PagePool
from outrider.engine.planner import AdaptivePlanner, FixedPlanner, Planner
from outrider.engine.scheduler import Scheduler, pages_for
from outrider.llm.assembly import NULL_PAGES, build_engine, runs_on_device, static_bytes
from outrider.llm.budget import MemoryBudget, MemoryNeeds, free_gpu_bytes, plan_memory, warn_of_limits
from outrider.llm.generation import Generation
from outrider.llm.intake import Intake
from outrider.llm.prompts import Messages, Prompt
from outrider.llm.turns import Turns
from outrider.models.blueprint import Blueprint, NativeBlueprint, Progress, open_model
from outrider.models.checkpoint import Checkpoint
from outrider.models.draft_source import HeadSource, ModelSource
from outrider.ops import Ops, select_ops
from outrider.ops.devices import LOADING, choose_device, named_back_end, using
from outrider.protocols import Drafter, Model
from outrider.text.processor import Processor
from outrider.text.tokenizer import Tokenizer

_log = logging.getLogger("outrider")

_CLOSED = "this LLM is closed; create a new one"


class Runner:
    """Starts in two stages, so that bad options and prompts fail before the wait for the weights."""

    def __init__(self, options: EngineOptions) -> None:
        self.options, trusted = options, options.trust_remote_code
        self.device = self._choose_device()
        self.checkpoint = Checkpoint.open(options.model, revision=options.revision)
        blueprint = self.blueprint = self._open_blueprint()
        spec = self.spec = blueprint.spec
        dtype = options.dtype
        if dtype == "auto":
            dtype = spec.dtype if spec.dtype in ("bfloat16", "float16") else "float32"
        self.weight_type = options.quantization or dtype
        shape = self._cache_shape = blueprint.cache_shape(dtype if options.dtype != "auto" else self.weight_type)
        if shape.stateful:
            _check_options_for_chains(options)
        self.drafters = self._plan_drafters()
        _check_batch_invariance(options, blueprint)
        self._num_engines, self._drafter_bytes, self._free_before = 1, self.drafters.weight_bytes, 0
        self._needs, self._memory = self._memory_needs(), self._plan_memory()
        if self.device.type != "cuda":
            warn_of_limits(options, self._needs, self._memory)
        self.max_model_len = self._memory.max_model_len
        self.tokenizer = Tokenizer.load(self.checkpoint.folder, trust_remote_code=trusted)
        self.intake = self._make_intake()
        self._reset()

    def _reset(self) -> None:
        self._seeds = random.Random(self.options.seed)
        self._turns = Turns()
        self._engine: Engine | None = None

    def load(self, progress: Progress = lambda done, total: None) -> None:
        """Read the weights, downloading them if need be. `progress` hears of each layer."""
        with using(self.device, LOADING):
            ops = self._select_ops()
            if self.device.type == "cuda":
                self._free_before = free_gpu_bytes(self.device)
                self._plan_gpu_memory(self._needs)
            self.checkpoint.fetch_weights()
            model = self._load_model(ops, progress)
        with using(self.device, "while the engine started"):
            self._adopt(self._settle_memory(model, ops))
            self._start(model, ops)

    def share_gpu(self, num_engines: int) -> None:
        """Before `load`: leave room for so many engines at once, this one and those that `with_drafters` makes."""
        if self.device.type == "cuda":
            self._num_engines = num_engines
            self._adopt(self._plan_gpu_memory(self._needs))

    def with_drafters(self, drafters: DrafterPlan) -> Self:
        """A runner with its own engine, caches and drafter, on the same weights. It is loaded if this one is."""
        other = copy(self)
        other.drafters = drafters
        other._reset()
        if (engine := self._engine) is not None:
            if self.device.type == "cuda":
                gc.collect()  # the caches of earlier ones
            with using(self.device, "while another engine started"):
                other._start(engine.model, engine.ops)
        return other

    def _choose_device(self) -> torch.device:
        options, device = self.options, choose_device(self.options.device)
        if options.gpu_memory_utilization is not None and device.type == "cpu":
            if options.device == "cpu":
                raise ValueError(
                    "gpu_memory_utilization is for a GPU, but device is 'cpu'; "
                    "leave it out, or use kv_cache_memory_bytes"
                )
            _log.warning("this run is on the CPU, where gpu_memory_utilization does nothing; see kv_cache_memory_bytes")
        return device

    def _open_blueprint(self) -> Blueprint:
        options, trusted = self.options, self.options.trust_remote_code
        return open_model(
            self.checkpoint, options.model_impl, trust_remote_code=trusted, max_model_len=options.max_model_len
        )

    def _plan_drafters(self) -> DrafterPlan:
        return DrafterPlan(self.options, self.blueprint, self.weight_type, self._cache_shape.dtype)

    def _memory_needs(self) -> MemoryNeeds:
        spec, shape, kept_state_bytes = self.spec, self._cache_shape, 0
        if self.device.type == "cuda":  # a head keeps the target's states at each page's last token; MTP reads one
            heads = [source for source in self.drafters.sources if not isinstance(source, ModelSource)]
            kept_state_bytes = (
                4 * spec.hidden_size * sum(len(h.taps) if isinstance(h, HeadSource) else 1 for h in heads)
            )
        return MemoryNeeds(
            max_positions=spec.max_positions,
            weight_bytes=self.blueprint.weight_bytes(self.weight_type) + self.drafters.weight_bytes,
            page_bytes=shape.page_bytes + self.drafters.page_bytes + kept_state_bytes,
            row_bytes=4 * (spec.vocab_size + spec.intermediate_size + 6 * spec.hidden_size),
            request_bytes=shape.request_bytes + self.drafters.request_bytes,
        )

    def _plan_memory(self) -> MemoryBudget:
        return plan_memory(self.options, self._memory_needs(), self.device)

    def _select_ops(self) -> Ops:
        return select_ops(self.weight_type, self.device, self.options.batch_invariant)

    def _load_model(self, ops: Ops, progress: Progress) -> Model:
        return self.blueprint.load(ops, self.weight_type, progress)

    def _settle_memory(self, model: Model, ops: Ops) -> MemoryBudget:
        """The final budget, now that the model can be tried."""
        if self.device.type != "cuda":
            return self._memory
        torch.cuda.reset_peak_memory_stats(self.device)
        self._warm_up(model, ops)
        peak = torch.cuda.max_memory_allocated(self.device) - torch.cuda.memory_allocated(self.device)
        weight_bytes = max(self._free_before - free_gpu_bytes(self.device), 0) + self._drafter_bytes
        row_bytes = max(peak // self.options.max_num_batched_tokens, self._needs.row_bytes)
        budget = self._plan_gpu_memory(replace(self._needs, weight_bytes=weight_bytes, row_bytes=row_bytes))
        warn_of_limits(self.options, self._needs, budget)
        return budget

    def _plan_gpu_memory(self, needs: MemoryNeeds) -> MemoryBudget:
        spec, options, count = self.spec, self.options, self._num_engines
        static = static_bytes(spec.vocab_size, spec.hidden_size, spec.intermediate_size, options.max_num_batched_tokens)
        needs = replace(
            needs,
            weight_bytes=needs.weight_bytes + (count - 1) * self._drafter_bytes,
            buffer_bytes=count * (static + NULL_PAGES * needs.page_bytes),
        )
        return plan_memory(options, needs, self.device, num_engines=count, free_bytes=self._free_before or None)

    @torch.inference_mode()
    def _warm_up(self, model: Model, ops: Ops) -> None:
        """The largest pass, on a cache of its own."""
        num_rows = min(self.options.max_num_batched_tokens, self.max_model_len)
        pages = list(range(pages_for(num_rows)))
        batch = Batch.build([(Tree.chain([0] * num_rows), 0, pages)], ops.device)
        model.logits(model.forward(batch, Cache(ops, self._cache_shape, len(pages))))

    def _adopt(self, memory: MemoryBudget) -> None:
        self._memory = memory
        if memory.max_model_len != self.max_model_len:
            self.max_model_len = memory.max_model_len
            self.intake = self._make_intake()

    def _make_intake(self) -> Intake:
        spec, trusted = self.spec, self.options.trust_remote_code
        return Intake(
            self.tokenizer,
            Processor(self.checkpoint.folder, self.tokenizer, trusted) if self.blueprint.takes_images else None,
            vocab_size=spec.vocab_size,
            max_model_len=self.max_model_len,
            end_tokens=(*self.checkpoint.stop_token_ids, self.tokenizer.eos_token_id),
            num_tapped_layers=spec.num_layers if spec.has_taps else None,
        )

    def _start(self, model: Model, ops: Ops) -> None:
        scheduler = self._make_scheduler()
        if self._queues_steps(ops):
            parts = model, ops, self._cache_shape, scheduler, self._make_planner(), self.drafters, self.tokenizer
            self._engine = build_engine(
                *parts,
                max_model_len=self.max_model_len,
                max_num_seqs=self._memory.max_num_seqs,
                enforce_eager=self.options.enforce_eager,
            )
        else:
            drafter = self._make_drafter(model, ops)
            self._engine = self._make_engine(model, ops, self._make_cache(ops), scheduler, drafter)

    def _queues_steps(self, ops: Ops) -> bool:
        """Whether to use the device's own engine. It cannot span ranks, which are told of each pass by the host."""
        return self.options.num_ranks == 1 and runs_on_device(ops)

    def _make_drafter(self, model: Model, ops: Ops) -> Drafter | None:
        return self.drafters.build(ops, model, self.tokenizer, self._memory.num_pages)

    def _make_cache(self, ops: Ops) -> Cache:
        return Cache(ops, self._cache_shape, self._memory.num_pages)

    def _make_scheduler(self) -> Scheduler:
        options, memory = self.options, self._memory
        pool = PagePool(memory.num_pages, memory.num_warm_pages)
        shares_prefixes = options.enable_prefix_caching and not self._cache_shape.stateful
        return Scheduler(pool, memory.max_num_seqs, options.max_num_batched_tokens, shares_prefixes)

    def _make_planner(self) -> Planner:
        shape = self.drafters.speculation.shape
        return AdaptivePlanner() if shape is None else FixedPlanner(shape)

    def _make_engine(
        self, model: Model, ops: Ops, cache: Cache, scheduler: Scheduler, drafter: Drafter | None
    ) -> Engine:
        return Engine(model, ops, cache, scheduler, drafter, self._make_planner())

    @property
    def cache_shape(self) -> CacheShape:
        return self._cache_shape

    @property
    def engine(self) -> Engine:
        if (engine := self._engine) is None:
            raise ValueError(_CLOSED)
        return engine

    @property
    def open_engine(self) -> Engine | None:
        return self._engine

    def check_open(self) -> None:
        if self._engine is None:
            raise ValueError(_CLOSED)

    def close(self) -> None:
        self._engine = None  # a step in another thread keeps it alive until that step ends
        if not isinstance(self.blueprint, NativeBlueprint):
            gc.collect()  # Transformers' modules refer to each other in cycles
        if self.device.type == "cuda" and torch.cuda.is_initialized():
            gc.collect()
            torch.cuda.empty_cache()

    def prepare(self, prompt: Prompt, params: SamplingParams) -> Generation:
        """Check a prompt that needs no chat template."""
        return self.intake.prepare(prompt, params, self.drafters.speculation.drafters)

    def prepare_chat(self, messages: Messages, params: SamplingParams, **template_options: Any) -> Generation:
        return self.intake.prepare_chat(messages, params, self.drafters.speculation.drafters, **template_options)

    def run(
        self, generations: Iterable[Generation], *, concurrency: int | None = None, arrival: float | None = None
    ) -> Generator[list[Generation], None, None]:
        """Step the engine, yielding after each step the generations that have just finished.

        At most `concurrency` are in the engine at once. First-token times count from `arrival`, or else from when
        each one enters. Closing the generator aborts the rest. Several runs may share the engine, from any threads.
        """
        return self._turns.run(self, generations, concurrency or 2 * self.options.max_num_seqs, arrival)

    def submit(self, generation: Generation, ended: Callable[[], None], arrival: float) -> None:
        """Queue a generation, between steps. `ended` is called at least once for each of its answers."""
        engine = self.engine
        if len(generation.prompt_token_ids) >= self.max_model_len:  # it was checked before a GPU's pool was sized
            raise ValueError(
                f"a prompt has {len(generation.prompt_token_ids)} tokens, but the KV cache that fits this GPU holds "
                f"{self.max_model_len}; shorten it, raise gpu_memory_utilization, or stop what else is using the GPU"
            )
        with using(self.device, "while images were encoded"):
            requests = self.intake.requests(generation, engine.model, self._seeds, ended, arrival)
        for request in requests:
            engine.add(request)


def _check_batch_invariance(options: EngineOptions, blueprint: Blueprint) -> None:
    if options.batch_invariant and named_back_end()[0] == "reference":
        raise ValueError("batch_invariant needs our kernels, but OUTRIDER_OPS is 'reference'; unset it")
    if options.batch_invariant and not isinstance(blueprint, NativeBlueprint):
        _log.warning(
            "batch_invariant covers our kernels, but not what this model's Transformers modules compute themselves, "
            "so a near tie between two tokens may still depend on the batch"
        )


def _check_options_for_chains(options: EngineOptions) -> None:
    if any(any(path) for path in options.speculation.shape or ()):
        raise ValueError(
            "speculative_token_tree branches, but this model's state cannot, so it verifies chains only; "
            "use num_speculative_tokens, or leave the shape to the planner"
        )
    if options.enable_prefix_caching:
        _log.warning("this model's state cannot be shared between requests, so the prefix cache is off")
