"""An engine loop whose KV cache on a GPU starts small, and grows when the generations that arrive need more.

Graphs hold the cache's addresses, so a larger cache means a new engine on the same weights. Arrivals that need one
wait until the running requests have ended.
"""

import logging
from collections.abc import Callable, Iterable
from heapq import nlargest

from outrider.batch import pages_for
from outrider.config import MAX_TREE_NODES
from outrider.engine.engine import Engine
from outrider.llm.engine_loop import CLOSED, EngineLoop
from outrider.llm.input_processor import InputProcessor
from outrider.llm.output_processor import Generation
from outrider.ops.devices import GpuError
from outrider.ops.threads import EngineThreads
from outrider.outputs import Deliver, EngineStats, OutputDelta

_log = logging.getLogger("outrider")


def pages_wanted(lengths: Iterable[int], max_running: int) -> int:
    """The pages with which requests of these full lengths run, with their drafts, and none is preempted."""
    return sum(pages_for(length + MAX_TREE_NODES) for length in nlargest(max_running, lengths))


class GrowingLoop(EngineLoop):
    def __init__(
        self,
        build: Callable[[int], Engine],
        input_processor: InputProcessor,
        threads: EngineThreads,
        *,
        num_pages: int,
        most_pages: int,
    ) -> None:
        """`build` makes an engine with a cache of so many pages."""
        super().__init__(build(num_pages), input_processor, threads)
        self._build: Callable[[int], Engine] | None = build
        self._num_pages, self._most_pages = num_pages, most_pages
        self._max_running, self._last_stats = self.engine.scheduler.max_running, self.engine.stats()
        self._held: dict[int, tuple[Generation, Deliver]] = {}

    def stats(self) -> EngineStats:
        return self._last_stats if (engine := self._engine) is None else engine.stats()

    def close(self) -> None:
        self._build, self._held = None, {}
        super().close()

    def _receive(self, generation: Generation, deliver: Deliver) -> None:
        self._held[generation.id] = generation, deliver

    def _withdraw(self, generation_id: int, count: int) -> None:
        self._held.pop(generation_id, None)
        super()._withdraw(generation_id, count)

    def _step(self, only_inbox: bool = False, encodes: bool = True) -> None:
        if self._engine is None:  # Ctrl-C or an error stopped the last growth.
            self._rebuild(self._num_pages)
        super()._step(only_inbox=True)
        if not only_inbox:
            if self._held:
                self._admit()
            super()._step(encodes=encodes)

    def _admit(self) -> None:
        while (size := self._size_wanted()) > self._num_pages:
            if self._open or self._to_encode:
                return
            try:
                self._rebuild(size)
            except GpuError as error:  # Something else has taken the memory since the engine started.
                self._settle_for_less(size, str(error))
        if self._engine is None:
            self._rebuild(self._num_pages)
        for generation, deliver in list(self._held.values()):
            super()._receive(generation, deliver)
            self._held.pop(generation.id, None)

    def _size_wanted(self) -> int:
        """It at least doubles, so that a run of ever larger calls makes few engines."""
        lengths = [request.max_length for request, _ in self._open.values()]
        for generation, _ in self._held.values():
            lengths += [generation.max_length] * min(generation.params.n, self._max_running)
        if (wanted := pages_wanted(lengths, self._max_running)) <= self._num_pages:
            return self._num_pages
        return max(min(max(wanted, 2 * self._num_pages), self._most_pages), pages_for(max(lengths)))

    def _settle_for_less(self, size: int, reason: str) -> None:
        """Requests can take turns in a smaller cache. Only one that needs this size by itself has to fail."""
        _log.warning("the KV cache could not grow to %d pages: %s", size, reason)
        self._most_pages = size // 2
        for generation, deliver in list(self._held.values()):
            if pages_for(generation.max_length) >= size:
                error = ValueError(f"no KV cache for {generation.max_length} tokens fits: {reason}")
                deliver(OutputDelta.failures(generation.id, generation.params.n, error))
                self._held.pop(generation.id, None)

    def _rebuild(self, num_pages: int) -> None:
        if (build := self._build) is None:
            raise ValueError(CLOSED)
        self._last_stats, self._engine = self.stats(), None  # The old cache goes first, since both may not fit.
        engine = build(num_pages)
        engine.scheduler.num_preemptions = self._last_stats.num_preemptions
        if self._build is not None:  # Another thread may have closed it meanwhile.
            self._engine, self._num_pages = engine, num_pages
