"""`LLMEngine` joins an input processor to an engine loop. Every entry point goes through it."""

import gc
import logging
import random
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing, nullcontext, suppress
from copy import copy
from functools import cached_property, partial
from queue import SimpleQueue
from time import perf_counter
from typing import Any, NamedTuple, Self

import torch

from outrider.config import EngineOptions, SamplingParams
from outrider.distributed.dp_client import DPClient
from outrider.distributed.launcher import join_torchrun, joined
from outrider.drafters.loader import DrafterLoader
from outrider.engine.engine import Engine
from outrider.errors import InputError
from outrider.llm.build import EngineBuilder, ModelSetup, choose_engine_device, may_fall_back
from outrider.llm.engine_loop import CLOSED, EngineLoop
from outrider.llm.growing_loop import GrowingLoop, pages_wanted
from outrider.llm.info import describe
from outrider.llm.input_processor import InputProcessor, Messages, Prompt
from outrider.llm.memory import checked_max_model_len
from outrider.llm.output_processor import Generation
from outrider.llm.rules import AnswerStart
from outrider.models.loader import NativeLoader, Progress
from outrider.ops.devices import CPU, USE_CPU, GpuError
from outrider.ops.threads import EngineThreads, using_threads, warn_of_threads
from outrider.outputs import Deliver, OutputDelta, Piece
from outrider.text.image_processor import ImageProcessor
from outrider.text.replies import ReplyFormat
from outrider.text.replies.events import Thinking
from outrider.text.tokenizer import Tokenizer

_log = logging.getLogger("outrider")


def _seed_source(seed: int | None) -> random.Random:
    """Without a seed it keeps no state, which forked processes would share."""
    return random.SystemRandom() if seed is None else random.Random(seed)


class LLMEngine(ModelSetup):
    """It starts in two stages, so that bad options and prompts fail before the wait for the weights.

    The constructor reads the model's settings, after which prompts can be checked. `load` reads the weights.

    Attributes:
        builder: Builds the engine in this process. None if the engines are elsewhere.
        replicas: With data parallelism, the client of the engines in other processes.
        threads: The CPU threads of all its processes together.
    """

    def __init__(self, options: EngineOptions, num_sharing: int = 1, *, check_only: bool = False) -> None:
        """`num_sharing` engines like this one divide the machine's memory.

        With `check_only` it is never loaded, so this machine needs neither the engine's device nor its memory.
        """
        self.options, self.device = options, CPU
        self.builder: EngineBuilder | None = None
        self.replicas: DPClient | None = None
        self._loop: EngineLoop | DPClient | None = None
        self._seeds = _seed_source(options.seed)
        self._owns_workers, self._num_sharing = True, num_sharing
        self._origin: Self | None = None  # The engine that `with_drafters` made this one from.
        self._expected: list[int] | None = None  # If a GPU's cache grows on demand, the first requests' lengths.
        num_processes = options.data_parallel_size * options.num_ranks
        if not check_only:
            join_torchrun(num_processes)
            self.device = choose_engine_device(options)
            if options.threads:
                warn_of_threads(options.threads, num_processes, on_one_machine=joined() is None)
        # Torchrun has given each of its ranks a count of its own.
        asked = options.threads or (torch.get_num_threads() * num_processes if num_processes > 1 and joined() else None)
        self.threads = EngineThreads(asked, num_processes)
        if options.data_parallel_size > 1 and not check_only:
            with using_threads(self.threads.total):  # They start while this process reads the model's settings.
                self.replicas = DPClient(options, self.device, LLMEngine)
        with self.replicas.starting() if self.replicas else nullcontext():
            super().__init__(options, self.device)
            self.tokenizer = Tokenizer.load(
                self.checkpoint.tokenizer_folder, trust_remote_code=options.trust_remote_code
            )
            self.max_model_len = 0
            if self.replicas is not None:
                self._set_max_model_len(self.replicas.connect())
            elif check_only:
                self._set_max_model_len(checked_max_model_len(options, self.spec.max_positions))
            else:
                self._or_on_cpu(self._plan)

    def grow_cache_on_demand(self, first: Sequence[Generation] = ()) -> None:
        """Before `load`: size a GPU's cache for these generations, and let it grow when later ones need more."""
        self._expected = [self._max_length(generation) for generation in first for _ in range(generation.params.n)]

    def load(self, progress: Progress = lambda done, total: None) -> None:
        """Read the weights, downloading them if need be. `progress` hears of each layer."""
        if self.replicas is not None:
            with self.replicas.starting():
                self.checkpoint.fetch_weights()  # Once, and not by each replica.
                self._set_max_model_len(self.replicas.load(progress))
            self._loop = self.replicas
            return
        try:
            with using_threads(self.threads.share):
                if self._or_on_cpu(partial(self._start, progress)):
                    self._start(progress)
        except BaseException:
            self.close()
            raise

    def share_gpu(self, num_engines: int) -> None:
        """Before `load`: leave room for so many engines at once, this one and those that `with_drafters` makes."""
        if self.builder is not None:
            self._or_on_cpu(partial(self.builder.share_gpu, num_engines))
            self._set_max_model_len(self.builder.memory.max_model_len)

    def _plan(self) -> None:
        parts = self.device, self.loader, self.weight_type, self.cache_shape, self.drafters
        builder = self.builder = EngineBuilder(self.options, *parts, self._num_sharing)
        self.device, self.cache_shape = builder.device, builder.cache_shape
        self._set_max_model_len(builder.memory.max_model_len)

    def _start(self, progress: Progress) -> None:
        builder = self.builder
        assert builder is not None
        model, ops = builder.load_model(progress)
        self._set_max_model_len(builder.memory.max_model_len)
        parts, expected, memory = (model, ops, self.drafters, self.tokenizer), self._expected, builder.memory
        if expected is not None and (num_pages := builder.first_pages(pages_wanted(expected, memory.max_num_seqs))):
            sizes = {"num_pages": num_pages, "most_pages": memory.num_pages}
            self._loop = GrowingLoop(partial(builder.build_engine, *parts), self.input_processor, self.threads, **sizes)
        else:
            self._loop = EngineLoop(builder.build_engine(*parts), self.input_processor, self.threads)

    def _or_on_cpu(self, stage: Callable[[], None]) -> bool:
        """Run a stage of the start. If the GPU fails it and the device is "auto", plan for the CPU and return True."""
        try:
            stage()
            return False
        except GpuError as error:
            if not may_fall_back(self.options):
                raise GpuError(f"{error}; or {USE_CPU}") from error.__cause__
            reason = str(error)
        self._free_gpu_memory()  # The error's traceback held the weights until here.
        try:
            self._plan_on_cpu()
        except ValueError as error:
            raise ValueError(f"{reason}. The CPU cannot take over: {error}") from None
        _log.warning("running on the CPU: %s", reason)
        return True

    def _plan_on_cpu(self) -> None:
        """The device decides the weights' type and the default drafters, so the model is opened again."""
        speculation = self.drafters.speculation
        ModelSetup.__init__(self, self.options, CPU)
        self._plan()
        if self._origin is not None:
            self._origin._plan_on_cpu()
            self.drafters = self.drafters.select(speculation.drafters)
            self.drafters.speculation = speculation

    def _free_gpu_memory(self) -> None:
        if self.device.type == "cuda" and torch.cuda.is_initialized():
            gc.collect()
            with suppress(RuntimeError):  # After a kernel's fault, every call to the driver fails.
                torch.cuda.empty_cache()

    def _max_length(self, generation: Generation) -> int:
        limit = self.max_model_len
        return min(len(generation.prompt_token_ids) + (generation.params.max_tokens or limit), limit)

    def with_drafters(self, drafters: DrafterLoader) -> Self:
        """Another engine on the same weights, with its own caches and drafter. It is loaded if this one is."""
        other = copy(self)
        other.drafters, other._seeds = drafters, _seed_source(self.options.seed)
        if self._loop is None:
            other._origin = self
        else:
            assert self.builder is not None
            with using_threads(self.threads.share):
                engine = self.builder.build_engine(self.engine.model, self.engine.ops, drafters, self.tokenizer)
            other._loop, other._owns_workers = EngineLoop(engine, self.input_processor, self.threads), False
        return other

    @property
    def loop(self) -> EngineLoop | DPClient:
        """What runs the submitted generations: the engine loop here, or the client of the replicas' loops."""
        if (loop := self._loop) is None:
            raise ValueError(CLOSED)
        return loop

    @property
    def engine(self) -> Engine:
        """The engine in this process, for jobs that run its model directly."""
        if not isinstance(loop := self.loop, EngineLoop):
            raise ValueError("this works on one engine, and data_parallel_size starts several; leave it out")
        return loop.engine

    @cached_property
    def transformers_tokenizer(self) -> Any:
        """Built on request, since the engine itself needs only the pipeline."""
        from outrider.text.tokenizer_files import load_with_transformers

        return load_with_transformers(self.checkpoint.tokenizer_folder, self.options.trust_remote_code)

    def info(self, reply_format: ReplyFormat | None = None) -> dict[str, Any]:
        """`reply_format` replaces the one that the model's files imply."""
        caches = (
            self.builder.caches_prefixes
            if self.builder
            else self.options.enable_prefix_caching and self.cache_shape.shares
        )
        return describe(self, self.max_model_len, caches, self.threads.total, reply_format)

    def failure(self) -> str | None:
        """Why its worker processes have stopped, if they have. Any thread may ask."""
        workers = self.replicas or (self.builder and self.builder.shards)
        return workers.failure() if workers else None

    def stalled_seconds(self) -> float:
        """How long the engine, or the slowest replica, has been at one step. Any thread may ask."""
        return 0.0 if (loop := self._loop) is None else loop.stalled_seconds()

    def check_open(self) -> None:
        if isinstance(loop := self.loop, DPClient):
            loop.check()

    def close(self) -> None:
        loop, self._loop = self._loop or self.replicas, None
        if self._owns_workers and self.builder is not None and self.builder.shards is not None:
            self.builder.shards.close()
        if loop is not None:
            loop.close()
        if self._owns_workers:
            self.input_processor.rules.constraints.close()
        if not isinstance(self.loader, NativeLoader):
            gc.collect()  # Transformers' modules refer to each other in cycles.
        self._free_gpu_memory()

    def prepare(
        self,
        prompt: Prompt,
        params: SamplingParams,
        grammar_prefix: str = "",
        is_reply: bool = False,
        thinking: Thinking | None = None,
        may_escape: bool = False,
    ) -> Generation:
        """Check a prompt that needs no chat template. The last four arguments are those of `AnswerStart`."""
        start = AnswerStart(grammar_prefix, is_reply, thinking, may_escape)
        return self.input_processor.prepare(prompt, params, self.drafters.speculation.drafters, start)

    def prepare_chat(self, messages: Messages, params: SamplingParams, **template_options: Any) -> Generation:
        return self.input_processor.prepare_chat(
            messages, params, self.drafters.speculation.drafters, **template_options
        )

    def submit(self, generation: Generation, deliver: Deliver, *, streams: bool, arrival: float | None = None) -> None:
        """Queue a generation, from any thread. Unless it `streams`, each answer comes as one delta at its end.

        Seeds are drawn here, in the order of submission, so that the text does not depend on which replica answers.
        """
        assert not generation.arrival, "a generation runs once"
        params, length, limit = generation.params, len(generation.prompt_token_ids), self.max_model_len
        if length >= limit:  # It was checked before a GPU's cache was sized.
            raise InputError(
                f"a prompt has {length} tokens, but the KV cache that fits this GPU holds {limit}; "
                "shorten it, raise gpu_memory_utilization, or stop what else is using the GPU"
            )
        if not generation.max_length:  # A replica gets both from the process that routes to it.
            generation.seed = self._seeds.getrandbits(128) if params.seed is None else params.seed
            generation.max_length = self._max_length(generation)
        generation.streams, generation.arrival = streams, arrival or perf_counter()
        self.loop.submit(generation, deliver)

    def abort(self, generation: Generation) -> None:
        """End a generation's open answers where they are. Call it on the thread that applies their deltas."""
        if not generation.finished:
            generation.mark_aborted()
            if (loop := self._loop) is not None:
                loop.abort(generation)

    def run(
        self, generations: Iterable[Generation], *, concurrency: int | None = None, arrival: float | None = None
    ) -> Generator[list[Generation], None, None]:
        """Yield after each step the generations that have just finished. Closing the generator aborts the rest.

        At most `concurrency` are in the engine at once. First-token times count from `arrival`, or else from when
        each one enters.
        """
        queue = deque(generations)
        concurrency = concurrency or 2 * self.options.max_num_seqs * self.options.data_parallel_size
        with closing(SyncClient(self)) as client:
            while queue or client.active:
                while queue and len(client.active) < concurrency:
                    client.submit(queue.popleft(), arrival=arrival)
                yield client.poll().finished

    def stream(self, generation: Generation) -> Generator[list[Piece], None, None]:
        """Yield after each step the text that a generation has gained. Closing the generator aborts it."""
        with closing(SyncClient(self)) as client:
            client.submit(generation, streams=True)
            while client.active:
                yield [piece for delta in client.poll().deltas for piece in delta.pieces]

    def _set_max_model_len(self, length: int) -> None:
        if length == self.max_model_len:
            return
        spec, trusted, self.max_model_len = self.spec, self.options.trust_remote_code, length
        self.input_processor = InputProcessor(
            self.tokenizer,
            ImageProcessor(self.checkpoint.folder, trusted) if self.loader.takes_images else None,
            vocab_size=spec.vocab_size,
            max_model_len=length,
            end_tokens=(*self.checkpoint.stop_token_ids, self.tokenizer.eos_token_id),
            num_tapped_layers=spec.num_layers if spec.has_taps else None,
            split_special_tokens=bool(self.options.split_special_tokens),
            own_format=partial(ReplyFormat.detect, self.checkpoint.tokenizer_folder),
        )


class Polled(NamedTuple):
    deltas: list[OutputDelta]
    finished: list[Generation]


class SyncClient:
    """A client of the engine loop that lends its own thread to the loop while it waits. Several may share an engine."""

    def __init__(self, llm: LLMEngine) -> None:
        self.active: dict[int, Generation] = {}
        self._llm, self._mailbox = llm, SimpleQueue[list[OutputDelta]]()

    def submit(self, generation: Generation, *, streams: bool = False, arrival: float | None = None) -> None:
        self.active[generation.id], generation.client = generation, id(self)
        self._llm.submit(generation, self._mailbox.put, streams=streams, arrival=arrival)

    def poll(self) -> Polled:
        """Wait for one step, and apply its deltas to their generations."""
        polled = Polled([], [])
        for delta in self._llm.loop.poll(self._mailbox):
            if (generation := self.active.get(delta.generation_id)) and (new := generation.apply(delta)):
                polled.deltas.append(new)
                if generation.finished:
                    polled.finished.append(self.active.pop(generation.id))
        return polled

    def abort(self, generation: Generation) -> None:
        self._llm.abort(self.active.pop(generation.id))

    def close(self) -> None:
        for generation in list(self.active.values()):
            self.abort(generation)
