"""Builds one request's draft tree from the drafters' probabilities, within the request's grammar."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from heapq import heappop, heappush
from typing import NamedTuple, Protocol

from outrider.batch import Tree
from outrider.config import Shape
from outrider.drafters.draft_probs import HINT, NUM_UNFILTERED, DraftNode, DraftProbs, cursor_of, within
from outrider.drafters.learned import LearnedDrafter
from outrider.drafters.mixer import LogLinearMixer
from outrider.interfaces import RequestView

Rank = Callable[[DraftNode], Sequence[tuple[float, int]]]


class ScoredTree(NamedTuple):
    """A tree, with the node and the chance of the whole path for each of its tokens."""

    tree: Tree
    nodes: list[DraftNode]
    chances: list[float]

    def add(self, parent: int, prob: float, token: int) -> None:
        self.tree.tokens.append(token)
        self.tree.parents.append(parent)
        self.tree.probs.append(prob)
        self.nodes.append(self.nodes[parent].child(token))
        self.chances.append(self.chances[parent] * prob)


def best_first(
    root: DraftNode, token: int, rank: Rank, min_probs: Sequence[float], max_depth: int, chain: bool
) -> ScoredTree:
    """The likeliest nodes, likeliest first."""
    draft = ScoredTree(Tree.chain([token]), [root], [1.0])
    offers: list[tuple[float, int, int]] = []

    def offer(parent: int, place: int) -> None:
        node = draft.nodes[parent]
        if len(node.path) < max_depth and place < len(ranked := rank(node)):
            heappush(offers, (-draft.chances[parent] * ranked[place][0], parent, place))

    for least in min_probs:
        offer(len(draft.nodes) - 1, 0)
        if not offers or -offers[0][0] < least:
            break
        _, parent, place = heappop(offers)
        draft.add(parent, *rank(draft.nodes[parent])[place])
        if not chain:
            offer(parent, place + 1)
    return draft


def fill_shape(root: DraftNode, token: int, rank: Rank, shape: Shape, max_depth: int) -> tuple[ScoredTree, list[int]]:
    """The shape as far as there are candidates, and those of its nodes that should have children."""
    draft = ScoredTree(Tree.chain([token]), [root], [1.0])
    places: dict[tuple[int, ...], int] = {(): 0}
    parents = set()
    for path in shape:
        if len(path) <= max_depth and (parent := places.get(path[:-1])) is not None:
            parents.add(parent)
            if path[-1] < len(ranked := rank(draft.nodes[parent])):
                places[path] = len(draft.nodes)
                draft.add(parent, *ranked[path[-1]])
    return draft, sorted(parents)


class TextMatcher(Protocol):
    calibrated: bool  # its opinions come likeliest first, and need no correction where it alone speaks

    def opinion(self, request: RequestView, path: list[int], count: int) -> DraftProbs: ...


@dataclass
class DrafterSet:
    """Who gives opinions. They are numbered: the learned drafters first, then the matching ones."""

    learned: Sequence[LearnedDrafter]
    matching: Sequence[TextMatcher]
    guided: bool  # the one matching drafter only suggests rows for a draft model's passes, and has no vote
    pool: LogLinearMixer = field(default_factory=LogLinearMixer)
    constrained_pool: LogLinearMixer = field(
        default_factory=LogLinearMixer
    )  # a grammar changes what an opinion is worth


def num_candidates(usual: int, shape: Shape | None) -> int:
    return max([usual, *(path[-1] + 1 for path in shape or ())])


class TreeBuilder:
    def __init__(self, panel: DrafterSet, request: RequestView, num_candidates: int, chain: bool) -> None:
        self.request, self.num_candidates, self.root = request, num_candidates, DraftNode([])
        self.num_run = [0] * len(panel.learned)  # nodes, by each learned drafter
        self._panel, self._chain = panel, chain
        self._max_depth = request.max_length - len(request.tokens) - 1  # a step also yields a token that is no draft
        self._by_depth: dict[int, list[DraftProbs]] = {}  # from block drafters
        self._ahead = cursor_of(request)
        self._pool = panel.pool if self._ahead is None else panel.constrained_pool
        trusted = self._ahead is None and not panel.guided and [one.calibrated for one in panel.matching] == [True]
        self._trusted = len(panel.learned) if trusted else None  # the number of a drafter that needs no pool
        self._settled: set[DraftNode] = set()  # the grammar leaves no choice after these

    def grow(self, min_probs: Sequence[float], *, with_guide: bool = False) -> ScoredTree:
        rank = partial(self._rank, with_guide=with_guide)
        return best_first(self.root, self.request.tokens[-1], rank, min_probs, self._max_depth, self._chain)

    def fill(self, shape: Shape, *, with_guide: bool = False) -> tuple[ScoredTree, list[int]]:
        rank = partial(self._rank, with_guide=with_guide)
        return fill_shape(self.root, self.request.tokens[-1], rank, shape, self._max_depth)

    def expected_tokens(self, draft: ScoredTree, size: int) -> float:
        """From an earlier tree's first `size` drafts, by the opinions now in."""
        chances = [1.0]
        for token, parent in zip(draft.tree.tokens[1 : size + 1], draft.tree.parents[1:], strict=False):
            ranked = self._rank(draft.nodes[parent], with_guide=False)
            chances.append(chances[parent] * next((prob for prob, other in ranked if other == token), 0.0))
        return sum(chances[1:])

    def runnable(self, number: int, draft: ScoredTree, wanted: Sequence[int]) -> list[int]:
        """Those of the wanted nodes that a learned drafter has not seen, and can run in its next pass."""
        drafter = self._panel.learned[number]
        room = drafter.room(self.request) - self.num_run[number]
        chosen: list[int] = []
        for index in wanted:
            node = draft.nodes[index]
            if len(chosen) >= room or number in node.opinions or len(node.path) >= self._max_depth:
                continue
            if (
                node.parent is None
                or (drafter.reach != "root" and number in node.parent.opinions)
                or (drafter.reach == "beside" and draft.tree.parents[index] in chosen)
            ):
                chosen.append(index)
        return chosen

    def hear(self, number: int, nodes: Sequence[DraftNode], opinions: list[DraftProbs]) -> None:
        """Take in a learned drafter's answer."""
        self.num_run[number] += len(nodes)
        if self._panel.learned[number].reach != "root":
            for node, opinion in zip(nodes, opinions, strict=True):
                node.opinions[number], node.ranked = opinion, None
            return
        self._by_depth[number], self.root.opinions[number] = opinions, opinions[0]
        everywhere = [self.root]
        for node in everywhere:
            node.ranked = None
            everywhere += node.children.values()

    def learn(self, tokens: Sequence[int]) -> None:
        """Teach the pool with the tokens that really came."""
        node = self.root
        for token in tokens:
            if node not in self._settled and self._needs_pool(votes := self._votes(node)):
                self._pool.learn(votes, token)
            node = node.child(token)

    def _rank(self, node: DraftNode, *, with_guide: bool) -> list[tuple[float, int]]:
        panel = self._panel
        if node.ranked is None and self._ahead is not None:
            forced = self._ahead.forced(node.path)
            if forced is not None or not self._ahead.goes_on(node.path):
                node.ranked = [] if forced is None else [(1.0, forced)]
                self._settled.add(node)
        if node.ranked is None:
            for number, opinions in self._by_depth.items():
                if len(node.path) < len(opinions):
                    node.opinions[number] = opinions[len(node.path)]
            if not panel.guided:
                self._hear_matching(node)
            self._hear_grammar(node)
            votes = self._votes(node)
            if self._needs_pool(votes):
                node.ranked = self._pool.ranked(votes)
            else:
                node.ranked = [(prob, token) for opinion in votes.values() for token, prob in opinion.items()]
        if node.ranked or node in self._settled or not (with_guide and panel.guided):
            return node.ranked
        self._hear_matching(node)
        return [(prob, token) for token, prob in node.opinions[len(panel.learned)].items()]

    def _needs_pool(self, votes: dict[int, DraftProbs]) -> bool:
        return any(opinion and number != self._trusted for number, opinion in votes.items())

    def _hear_matching(self, node: DraftNode) -> None:
        for number, drafter in enumerate(self._panel.matching, len(self._panel.learned)):
            if number in node.opinions:
                continue
            if self._ahead is None:
                node.opinions[number] = drafter.opinion(self.request, node.path, self.num_candidates)
            else:
                opinion = drafter.opinion(self.request, node.path, max(self.num_candidates, NUM_UNFILTERED))
                node.opinions[number] = within(opinion, self._ahead, node.path, self.num_candidates)

    def _hear_grammar(self, node: DraftNode) -> None:
        if self._ahead is None:
            return
        for number in node.opinions.keys() & range(len(self._panel.learned)):
            node.opinions[number] = within(node.opinions[number], self._ahead, node.path, self.num_candidates)
        if HINT not in node.opinions:
            node.opinions[HINT] = self._ahead.hint(node.path)

    def _votes(self, node: DraftNode) -> dict[int, DraftProbs]:
        if not self._panel.guided:
            return node.opinions
        return {number: opinion for number, opinion in node.opinions.items() if number < len(self._panel.learned)}
