"""Wires the parts of one engine together, for `LLM` and the command line."""

import gc
import logging
import random
from collections.abc import Callable, Generator, Iterable
from copy import copy
from typing import Any, Self

import torch

from outrider.config import EngineOptions, SamplingParams
from outrider.cuda import select_device_ops
from outrider.drafters.loader import DrafterLoader
from outrider.engine.engine import Engine
from outrider.interfaces import Model
from outrider.llm.build import Assembly
from outrider.llm.engine_loop import Turns
from outrider.llm.input_processor import InputProcessor, Messages, Prompt
from outrider.llm.memory import GpuBudget, MemoryBudget, MemoryNeeds, plan_memory, warn_of_limits
from outrider.llm.output_processor import Generation
from outrider.models.checkpoint import Checkpoint
from outrider.models.loader import ModelLoader, NativeLoader, Progress
from outrider.models.sources import HeadSource, ModelSource, open_model
from outrider.ops import Ops
from outrider.ops.devices import LOADING, choose_device, named_back_end, using
from outrider.text.image_processor import ImageProcessor
from outrider.text.tokenizer import Tokenizer

_log = logging.getLogger("outrider")

_CLOSED = "this LLM is closed; create a new one"


class LLMEngine:
    """Starts in two stages, so that bad options and prompts fail before the wait for the weights."""

    def __init__(self, options: EngineOptions, sharers: int = 1) -> None:
        """`sharers` processes like this one divide the machine's memory."""
        self.options, self._sharers, trusted = options, sharers, options.trust_remote_code
        self.device = self._choose_device()
        self.checkpoint = Checkpoint.open(options.model, revision=options.revision)
        loader = self.loader = open_model(
            self.checkpoint, options.model_impl, trust_remote_code=trusted, max_model_len=options.max_model_len
        )
        spec = self.spec = loader.spec
        stated = spec.dtype if options.dtype == "auto" else options.dtype
        self.dtype = stated if stated in ("bfloat16", "float16") else "float32"  # before any quantisation
        self.weight_type = options.quantization or self.dtype
        shape = self.cache_shape = loader.cache_shape(self.weight_type if options.dtype == "auto" else self.dtype)
        if shape.stateful:
            _check_options_for_chains(options)
        self.drafters = self._plan_drafters()
        _check_batch_invariance(options, loader)
        needs, self._memory = self._memory_needs(), self._plan_memory()
        self._gpu: GpuBudget | None = None
        if self.device.type == "cuda":
            self._gpu = GpuBudget(options, self.device, spec, needs, self.drafters.weight_bytes)
        else:
            warn_of_limits(options, needs, self._memory)
        self.max_model_len = self._memory.max_model_len
        self.tokenizer = Tokenizer.load(self.checkpoint.folder, trust_remote_code=trusted)
        self.input_processor = self._make_input_processor()
        self._reset()

    def _reset(self) -> None:
        self._seeds = random.Random(self.options.seed)
        self._turns = Turns()
        self._engine: Engine | None = None

    def load(self, progress: Progress = lambda done, total: None) -> None:
        """Read the weights, downloading them if need be. `progress` hears of each layer."""
        with using(self.device, LOADING):
            ops = self._select_ops()
            if self._gpu is not None:
                self._gpu.before_loading()
            self.checkpoint.fetch_weights()
            model = self._load_model(ops, progress)
        with using(self.device, "while the engine started"):
            if self._gpu is not None:
                self._adopt(self._measure_memory(self._gpu, model, ops))
            self._engine = self._make_engine(model, ops)

    def share_gpu(self, num_engines: int) -> None:
        """Before `load`: leave room for so many engines at once, this one and those that `with_drafters` makes."""
        if self._gpu is not None:
            self._gpu.num_engines = num_engines
            self._adopt(self._gpu.estimated())

    def with_drafters(self, drafters: DrafterLoader) -> Self:
        """A runner with its own engine, caches and drafter, on the same weights. It is loaded if this one is."""
        other = copy(self)
        other.drafters = drafters
        other._reset()
        if (engine := self._engine) is not None:
            if self.device.type == "cuda":
                gc.collect()  # the caches of earlier ones
            with using(self.device, "while another engine started"):
                other._engine = other._make_engine(engine.model, engine.ops)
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

    def _plan_drafters(self) -> DrafterLoader:
        return DrafterLoader(self.options, self.loader, self.weight_type, self.cache_shape.dtype)

    def _memory_needs(self) -> MemoryNeeds:
        spec, shape, kept_state_bytes = self.spec, self.cache_shape, 0
        if self.device.type == "cuda":  # a head keeps the target's states at each page's last token; MTP reads one
            heads = [source for source in self.drafters.sources if not isinstance(source, ModelSource)]
            kept_state_bytes = (
                4 * spec.hidden_size * sum(len(h.taps) if isinstance(h, HeadSource) else 1 for h in heads)
            )
        return MemoryNeeds(
            max_positions=spec.max_positions,
            weight_bytes=self.loader.weight_bytes(self.weight_type) + self.drafters.weight_bytes,
            page_bytes=shape.page_bytes + self.drafters.page_bytes + kept_state_bytes,
            row_bytes=4 * (spec.vocab_size + spec.intermediate_size + 6 * spec.hidden_size),
            request_bytes=shape.request_bytes + self.drafters.request_bytes,
        )

    def _plan_memory(self) -> MemoryBudget:
        return plan_memory(self.options, self._memory_needs(), self.device, self._sharers)

    def _select_ops(self) -> Ops:
        return select_device_ops(self.weight_type, self.device, self.options.batch_invariant)

    def _load_model(self, ops: Ops, progress: Progress) -> Model:
        return self.loader.load(ops, self.weight_type, progress)

    def _measure_memory(self, gpu: GpuBudget, model: Model, ops: Ops) -> MemoryBudget:
        return gpu.measured(model, ops, self.cache_shape, self.max_model_len)

    def _adopt(self, memory: MemoryBudget) -> None:
        self._memory = memory
        if memory.max_model_len != self.max_model_len:
            self.max_model_len = memory.max_model_len
            self.input_processor = self._make_input_processor()

    def _make_input_processor(self) -> InputProcessor:
        spec, trusted = self.spec, self.options.trust_remote_code
        return InputProcessor(
            self.tokenizer,
            ImageProcessor(self.checkpoint.folder, self.tokenizer, trusted) if self.loader.takes_images else None,
            vocab_size=spec.vocab_size,
            max_model_len=self.max_model_len,
            end_tokens=(*self.checkpoint.stop_token_ids, self.tokenizer.eos_token_id),
            num_tapped_layers=spec.num_layers if spec.has_taps else None,
        )

    def _make_engine(self, model: Model, ops: Ops) -> Engine:
        return Assembly(self.options, self._memory, self.cache_shape, self.drafters, self.tokenizer).engine(model, ops)

    @property
    def engine(self) -> Engine:
        if (engine := self._engine) is None:
            raise ValueError(_CLOSED)
        return engine

    @property
    def open_engine(self) -> Engine | None:
        return self._engine

    def failure(self) -> str | None:
        """Why its worker processes have stopped, if it has any. Any thread may ask."""
        return None

    def check_open(self) -> None:
        if self._engine is None:
            raise ValueError(_CLOSED)

    def close(self) -> None:
        self._engine = None  # a step in another thread keeps it alive until that step ends
        if not isinstance(self.loader, NativeLoader):
            gc.collect()  # Transformers' modules refer to each other in cycles
        if self.device.type == "cuda" and torch.cuda.is_initialized():
            gc.collect()
            torch.cuda.empty_cache()

    def prepare(self, prompt: Prompt, params: SamplingParams) -> Generation:
        """Check a prompt that needs no chat template."""
        return self.input_processor.prepare(prompt, params, self.drafters.speculation.drafters)

    def prepare_chat(self, messages: Messages, params: SamplingParams, **template_options: Any) -> Generation:
        return self.input_processor.prepare_chat(
            messages, params, self.drafters.speculation.drafters, **template_options
        )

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
            requests = self.input_processor.requests(generation, engine.model, self._seeds, ended, arrival)
        for request in requests:
            engine.add(request)


def _check_batch_invariance(options: EngineOptions, loader: ModelLoader) -> None:
    if options.batch_invariant and named_back_end()[0] == "reference":
        raise ValueError("batch_invariant needs our kernels, but OUTRIDER_OPS is 'reference'; unset it")
    if options.batch_invariant and not isinstance(loader, NativeLoader):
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


def open_llm_engine(options: EngineOptions) -> LLMEngine:
    size = options.data_parallel_size * options.num_ranks
    if size > 1:
        from outrider.distributed import join_torchrun

        join_torchrun(size)
    if options.data_parallel_size > 1:
        from outrider.distributed.dp_client import DPClient

        return DPClient(options)
    return open_engine(options)


def open_engine(options: EngineOptions, sharers: int = 1) -> LLMEngine:
    """One engine, of so many that divide this machine's memory."""
    if options.num_ranks > 1:
        from outrider.distributed.shard_setup import ShardedRunner

        return ShardedRunner(options, sharers)
    return LLMEngine(options, sharers)
