"""What the drafters that match text share: each request's native state, and the text of earlier requests."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from outrider.batch import Tree
from outrider.cache import Cache
from outrider.config import MAX_TREE_NODES, Shape
from outrider.drafters.guesses import Guesses, Panel, num_candidates
from outrider.drafters.nodes import Opinion
from outrider.drafters.pool import Pool
from outrider.ops.native import core
from outrider.protocols import Budget, Committed, Drafter, RequestView

_CANDIDATES = 6  # at each node of a constrained request
_LEAST_OPINION = 0.005
_LARGEST = 2**30  # any length or rank above this acts like it, and it fits the native code's integers


class MatchingDrafter(Drafter):
    calibrated = False

    def __init__(self, corpus_tokens: int) -> None:
        self.corpus = core.Corpus(min(corpus_tokens, _LARGEST))
        self._sequences: dict[int, Any] = {}
        self._trees: dict[int, tuple[int, Tree]] = {}  # for opinions: the text's length, and the tree after it
        self._constrained_pool = Pool()
        self._guesses: dict[int, Guesses] = {}  # by constrained request, until its pass is observed

    def propose(self, requests: Sequence[RequestView], budget: Budget, cache: Cache) -> list[Tree]:
        limits = core.Budget(budget.min_probs, _parents_and_ranks(budget.shape or ()))
        return [
            Tree(*self._draft(self._sequence(request, len(request.tokens)), limits))
            if request.params.structured_outputs is None
            else self._draft_within_grammar(request, budget)
            for request in requests
        ]

    def observe(self, done: Committed, cache: Cache) -> None:
        for request, count in zip(done.requests, done.num_new_tokens, strict=True):
            if (guesses := self._guesses.pop(request.id, None)) and count:
                guesses.learn(request.tokens[-count:])

    def opinion(self, request: RequestView, path: list[int], count: int) -> Opinion:
        """On the token after the request's text and then `path`. It is empty if nothing matches."""
        length, tree = self._trees.get(request.id, (0, None))
        if tree is None or length != len(request.tokens):
            limits = core.Budget([_LEAST_OPINION] * MAX_TREE_NODES, [])
            tree = Tree(*self._draft(self._sequence(request, len(request.tokens)), limits))
            self._trees[request.id] = len(request.tokens), tree
        node: int | None = 0
        for token in path:
            node = None if node is None else tree.child(node, token)
        children = [child for child, parent in enumerate(tree.parents) if parent == node]
        return {tree.tokens[child]: tree.probs[child] for child in children[:count]}

    def release(self, request: RequestView) -> None:
        self._trees.pop(request.id, None)
        self._guesses.pop(request.id, None)
        self._sequences.pop(request.id, None)
        if len(request.tokens) > request.num_prompt_tokens:
            self.corpus.add(request.tokens, _salt(request))

    def _draft_within_grammar(self, request: RequestView, budget: Budget) -> Tree:
        """The native grower cannot ask a grammar, so this tree grows from opinions."""
        panel = Panel([], [self], guided=False, constrained_pool=self._constrained_pool)
        count = num_candidates(_CANDIDATES, budget.shape)
        guesses = self._guesses[request.id] = Guesses(panel, request, count, budget.chains)
        return (guesses.grow(budget.min_probs) if budget.shape is None else guesses.fill(budget.shape)[0]).tree

    def _draft(self, sequence: Any, limits: Any) -> tuple[list[int], list[int], list[float]]:
        raise NotImplementedError

    def _sequence(self, request: RequestView, length: int) -> Any:
        """The request's state, caught up with this many of its tokens."""
        sequence = self._sequences.get(request.id)
        if sequence is None:
            temperature = 0 if request.params.top_k == 1 else request.params.temperature
            sequence = self._sequences[request.id] = core.Sequence(
                request.num_prompt_tokens, _salt(request), request.noise_key, temperature, request.prediction
            )
        if len(sequence) < length:
            sequence.extend(request.tokens[len(sequence) : length])
        return sequence


class NgramDrafter(MatchingDrafter):
    def __init__(self, shortest: int, longest: int) -> None:
        super().__init__(corpus_tokens=0)
        self._lengths = min(shortest, _LARGEST), min(longest, _LARGEST)

    def _draft(self, sequence: Any, limits: Any) -> tuple[list[int], list[int], list[float]]:
        return core.draft_ngram(sequence, *self._lengths, limits)


class SuffixDrafter(MatchingDrafter):
    def __init__(self, longest: int, corpus_tokens: int) -> None:
        super().__init__(corpus_tokens)
        self._longest = min(longest, _LARGEST)

    def _draft(self, sequence: Any, limits: Any) -> tuple[list[int], list[int], list[float]]:
        return core.draft_suffix(sequence, self.corpus, self._longest, limits)


def _salt(request: RequestView) -> int:
    return int.from_bytes(request.salt[:8], "little")


@lru_cache(maxsize=8)
def _parents_and_ranks(shape: Shape) -> list[tuple[int, int]]:
    nodes = {path: node for node, path in enumerate(((), *shape))}
    return [(nodes[path[:-1]], min(path[-1], _LARGEST)) for path in shape]
