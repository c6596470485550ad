"""Drafts with Gemma 4's assistant. It reads the target's cache and has none of its own, so it is never behind."""

from collections.abc import Sequence

import torch
from torch import Tensor

from outrider.batch import Batch, Segment, Tree
from outrider.drafters.draft_probs import DraftPath, DraftProbs, DraftProbsReader
from outrider.drafters.grower import LARGEST
from outrider.drafters.learned import ExpandRequest, LearnedDrafter
from outrider.interfaces import RequestView, TargetStates
from outrider.kv_cache import KvCache
from outrider.models.heads.assistant import Assistant


class AssistantDrafter(LearnedDrafter):
    expands = "level"
    uses_target_pages = False

    def __init__(self, name: str, assistant: Assistant, cache: KvCache, reader: DraftProbsReader) -> None:
        super().__init__(name, assistant.streamed_bytes, cache)
        self.taps, self._assistant, self._reader = assistant.taps, assistant, reader
        self._last: dict[int, tuple[int, Tensor]] = {}  # by request: the tokens that the target has run, and its state
        self._outputs: dict[int, dict[DraftPath, Tensor]] = {}  # by request: each expanded node's state

    def attach(self, target_cache: KvCache) -> None:
        self.cache = target_cache

    def add_target_states(self, target_states: Sequence[TargetStates]) -> None:
        for request, start, states, _ in target_states:
            self._last[request.id] = start + len(states), states[-1, 0].clone()

    def max_nodes(self, request: RequestView) -> int:
        return LARGEST if request.id in self._last and self._last[request.id][0] == len(request.tokens) - 1 else 0

    def backlog(self, request: RequestView) -> int:
        return 0

    def catch_up(self, request: RequestView) -> None:
        pass

    def expand(self, work: Sequence[ExpandRequest], count: int) -> list[list[DraftProbs]]:
        rows = [(request, path) for request, paths in work for path in paths]
        if all(path for _, path in rows):
            states = torch.stack([self._outputs[request.id][path[:-1]] for request, path in rows])
        else:  # A step's first pass runs every root, and nothing else.
            states = self._assistant.features(torch.stack([self._last[request.id][1] for request, _ in rows]))
            self._outputs.update({request.id: {} for request, _ in rows})
        segments = [
            Segment(Tree.chain([(path or r.tokens)[-1]]), len(r.tokens) - 2, r.pages, window_pages=r.window_pages)
            for r, path in rows
        ]
        hidden, outputs = self._assistant.forward(Batch.build(segments, self.cache.device), states, self.cache)
        probs: dict[int, list[DraftProbs]] = {request.id: [] for request, _ in work}
        for (request, path), output, (logits, tokens) in zip(
            rows, outputs, self._assistant.logits(hidden), strict=True
        ):
            self._outputs[request.id][path] = output
            probs[request.id] += self._reader.read(logits, tokens, request, [path], count)
        return list(probs.values())

    def release(self, request: RequestView) -> None:
        self._last.pop(request.id, None)
        self._outputs.pop(request.id, None)
