"""Wires the parts together, and drives the engine for `LLM` and the command line."""

import random
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Mapping
from copy import copy
from hashlib import sha256
from time import perf_counter, sleep
from typing import Any, Self

from outrider.cache import Cache, CacheShape
from outrider.config import EngineOptions, SamplingParams, checks
from outrider.drafters import DrafterPlan
from outrider.engine.loop import Engine
from outrider.engine.pages import PagePool
from outrider.engine.planner import AdaptivePlanner, FixedPlanner
from outrider.engine.request import Request
from outrider.engine.scheduler import Scheduler
from outrider.llm.budget import plan_memory
from outrider.llm.generation import Answer, Generation
from outrider.llm.prompts import Messages, Prompt, check_request, check_text_length, encode_prompt
from outrider.models.checkpoint import Checkpoint
from outrider.models.decoder import Decoder, cache_shape, weight_bytes
from outrider.models.spec import DecoderSpec
from outrider.ops import Ops, select_ops
from outrider.text.messages import check_text
from outrider.text.tokenizer import Tokenizer

_CLOSED = "this LLM is closed; create a new one"
_HANDOVER_SECONDS = 2e-4  # for a waiting thread to wake and take the lock


class Runner:
    """Starts in two stages, so that bad options and prompts fail before the wait for the weights."""

    def __init__(self, options: EngineOptions) -> None:
        self.options = options
        self.checkpoint = Checkpoint.open(options.model, revision=options.revision)
        spec = self.spec = DecoderSpec.from_config(self.checkpoint.config)
        dtype = options.dtype
        if dtype == "auto":
            dtype = spec.dtype if spec.dtype in ("bfloat16", "float16") else "float32"
        self.weight_type = options.quantization or dtype
        self._cache_shape = cache_shape(spec, dtype if options.dtype != "auto" else self.weight_type)
        self.drafters = DrafterPlan(
            options.speculation, self.checkpoint, spec, self.weight_type, self._cache_shape.dtype
        )
        self._memory = plan_memory(
            options,
            max_positions=spec.max_positions,
            weight_bytes=weight_bytes(spec, self.weight_type) + self.drafters.weight_bytes,
            page_bytes=self._cache_shape.page_bytes + self.drafters.page_bytes,
            row_bytes=4 * (spec.vocab_size + spec.intermediate_size + 6 * spec.hidden_size),
        )
        self.max_model_len = self._memory.max_model_len
        self.tokenizer = Tokenizer.load(self.checkpoint.folder, trust_remote_code=options.trust_remote_code)
        ends = {*self.checkpoint.stop_token_ids, self.tokenizer.eos_token_id}
        self._end_tokens = frozenset(token for token in ends if token is not None and token < spec.vocab_size)
        self._reset()

    def _reset(self) -> None:
        self._seeds = random.Random(self.options.seed)
        self._lock = threading.Lock()
        self._blocked: set[int] = set()  # threads that wait for the lock
        self._abandoned: deque[Request] = deque()
        self._engine: Engine | None = None

    def load(self, progress: Callable[[int, int], None] = lambda done, total: None) -> None:
        """Read the weights, downloading them if need be. `progress` hears of each layer."""
        ops = select_ops(self.weight_type)
        self.checkpoint.fetch_weights()
        self._start(Decoder(self.checkpoint, self.spec, ops, self.weight_type, progress), ops)

    def with_drafters(self, drafters: DrafterPlan) -> Self:
        """A runner with its own engine, caches and drafter, on the same weights. It is loaded if this one is."""
        other = copy(self)
        other.drafters = drafters
        other._reset()
        if (engine := self._engine) is not None:
            assert isinstance(engine.model, Decoder)
            other._start(engine.model, engine.ops)
        return other

    def _start(self, model: Decoder, ops: Ops) -> None:
        options, memory = self.options, self._memory
        drafter = self.drafters.build(ops, model, self.tokenizer, memory.num_pages)
        pool = PagePool(memory.num_pages, memory.num_warm_pages)
        scheduler = Scheduler(pool, options.max_num_seqs, options.max_num_batched_tokens, options.enable_prefix_caching)
        shape = self.drafters.speculation.shape
        planner = AdaptivePlanner() if shape is None else FixedPlanner(shape)
        self._engine = Engine(model, ops, Cache(ops, self._cache_shape, memory.num_pages), scheduler, drafter, planner)

    @property
    def cache_shape(self) -> CacheShape:
        return self._cache_shape

    @property
    def engine(self) -> Engine:
        if (engine := self._engine) is None:
            raise ValueError(_CLOSED)
        return engine

    def check_open(self) -> None:
        if self._engine is None:
            raise ValueError(_CLOSED)

    def close(self) -> None:
        self._engine = None  # a step in another thread keeps it alive until that step ends

    def prepare(self, prompt: Prompt, params: SamplingParams) -> Generation:
        """Check a prompt that needs no chat template."""
        return self._checked(*encode_prompt(self.tokenizer, prompt, self.max_model_len), params)

    def prepare_chat(self, messages: Messages, params: SamplingParams, **template_options: Any) -> Generation:
        variables = template_options.get("chat_template_kwargs")
        if not isinstance(variables, dict | None):
            raise checks.invalid("chat_template_kwargs", "a dict of the template's variables", variables)
        if isinstance(messages, list | tuple):
            contents = [message.get("content") for message in messages if isinstance(message, Mapping)]
            length = sum(len(content) for content in contents if isinstance(content, str))
            check_text_length("the conversation", length, self.max_model_len)
        return self._checked(None, self.tokenizer.encode_chat(messages, **template_options), params)

    def run(
        self, generations: Iterable[Generation], *, concurrency: int | None = None, arrival: float | None = None
    ) -> Generator[list[Generation], None, None]:
        """Step the engine, yielding after each step the generations that have just finished.

        At most `concurrency` are in the engine at once. First-token times count from `arrival`, or else from when
        each one enters. Closing the generator aborts the rest. Several runs may share the engine, from any threads.
        """
        queue, active = deque(generations), set[Generation]()
        ended: list[Generation] = []
        try:
            while queue or active:
                if self._blocked:  # locks are not fair: without a pause, this thread may keep it for many steps
                    sleep(_HANDOVER_SECONDS)
                self._blocked.add(threading.get_ident())
                with self._lock:
                    self._blocked.discard(threading.get_ident())
                    self._abort_abandoned()
                    while queue and len(active) < (concurrency or 2 * self.options.max_num_seqs):
                        active.add(generation := queue.popleft())
                        self._submit(generation, ended, arrival or perf_counter())
                    if not ended:  # another run's steps may have done the work
                        self.engine.step()
                    finished = [g for g in dict.fromkeys(ended) if g.finished and g in active]
                    ended.clear()
                    active.difference_update(finished)
                yield finished
        finally:
            # The garbage collector can close a generator in the middle of a step, even on the stepping thread.
            # So never wait for the lock here: if it is taken, the next step does the aborting.
            self._blocked.discard(threading.get_ident())
            self._abandoned.extend([request for generation in active for request in generation.requests])
            if self._lock.acquire(blocking=False):
                try:
                    self._abort_abandoned()
                finally:
                    self._lock.release()

    def _abort_abandoned(self) -> None:
        while self._abandoned and (engine := self._engine):
            engine.abort(self._abandoned[0])
            self._abandoned.popleft()

    def _checked(self, text: str | None, tokens: list[int], params: SamplingParams) -> Generation:
        check_request(tokens, params, self._stop_tokens(params), self.spec.vocab_size, self.max_model_len)
        if params.prediction is not None:
            check_text(params.prediction, "prediction")
            if "lookup" not in self.drafters.speculation.drafters:
                raise ValueError("prediction needs the 'lookup' drafter; add it to drafter, or leave prediction out")
        return Generation(self.tokenizer, text, tokens, params)

    def _stop_tokens(self, params: SamplingParams) -> frozenset[int]:
        return frozenset(params.stop_token_ids).union(() if params.ignore_eos else self._end_tokens)

    def _submit(self, generation: Generation, ended: list[Generation], arrival: float) -> None:
        assert not generation.requests, "a generation runs once"
        params, prompt = generation.params, generation.prompt_token_ids
        seed = self._seeds.getrandbits(128) if params.seed is None else params.seed
        prediction = self.tokenizer.encode(params.prediction, add_special_tokens=False) if params.prediction else []
        for choice in range(params.n):
            answer = Answer(self.tokenizer, prompt, params, lambda: ended.append(generation))
            request = Request(
                tokens=prompt.copy(),
                params=params,
                max_length=min(len(prompt) + (params.max_tokens or self.max_model_len), self.max_model_len),
                stop_tokens=self._stop_tokens(params),
                noise_key=int.from_bytes(sha256(f"{seed:x} {choice}".encode()).digest()[:8], "little"),
                salt=sha256(ascii(params.cache_salt).encode()).digest(),
                prediction=[token for token in prediction if token < self.spec.vocab_size],
                listener=answer,
                arrival=arrival,
                prompt_logprobs=[None] if params.prompt_logprobs is not None and choice == 0 else None,
            )
            generation.requests.append(request)
            generation.answers.append(answer)
            self.engine.add(request)
