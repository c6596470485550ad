"""Builds one request's draft tree from the drafters' probabilities, within the request's grammar."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from heapq import heappop, heappush
from typing import NamedTuple, Protocol

from outrider.batch import Tree
from outrider.drafters.draft_probs import DraftNode, DraftProbs, cursor_of, restrict_to_grammar
from outrider.drafters.learned import ExpandRequest, LearnedDrafter
from outrider.drafters.mixer import LogLinearMixer
from outrider.interfaces import DraftBudget, RequestView

_TOP_K = 6  # candidates from each drafter at each node, unless a fixed shape names a lower rank
_TOP_K_BEFORE_GRAMMAR = 24  # from a matching drafter, because a grammar may forbid most of them
_GRAMMAR_ID = -1  # The grammar's hints are mixed in like a drafter's probabilities, under this id.


class TextMatcher(Protocol):
    calibrated: bool  # Whether its probabilities are sorted and accurate, so that alone it needs no mixer.

    def next_token_probs(self, request: RequestView, path: list[int], count: int) -> DraftProbs: ...


@dataclass
class DrafterSet:
    """The drafters that share a tree. A drafter's id is its index among the learned ones and then the matching ones."""

    learned: Sequence[LearnedDrafter]
    matching: Sequence[TextMatcher]
    guided: bool = False  # Whether the matching drafter only suggests nodes for a draft model to run.
    mixer: LogLinearMixer = field(default_factory=LogLinearMixer)
    grammar_mixer: LogLinearMixer = field(default_factory=LogLinearMixer)  # A grammar changes each drafter's accuracy.


class ScoredTree(NamedTuple):
    """A tree, with the `DraftNode` of each of its tokens and the probability of the whole path to it."""

    tree: Tree
    nodes: list[DraftNode]
    path_probs: list[float]

    def add(self, parent: int, prob: float, token: int) -> None:
        self.tree.tokens.append(token)
        self.tree.parents.append(parent)
        self.tree.probs.append(prob)
        self.nodes.append(self.nodes[parent].child(token))
        self.path_probs.append(self.path_probs[parent] * prob)


class TreeBuilder:
    """Collects the drafters' probabilities for one request in one step, and builds trees from those it has so far."""

    def __init__(self, drafters: DrafterSet, request: RequestView, budget: DraftBudget) -> None:
        self.request, self.root = request, DraftNode([])
        self.top_k = max([_TOP_K, *(path[-1] + 1 for path in budget.shape or ())])
        self.num_expanded = [0] * len(drafters.learned)  # nodes that each learned drafter has run
        self._drafters, self._budget = drafters, budget
        self._max_depth = request.max_length - len(request.tokens) - 1  # A step also yields a token that is no draft.
        self._probs_by_depth: dict[int, list[DraftProbs]] = {}  # for each block drafter
        self._cursor = cursor_of(request)
        self._mixer = drafters.mixer if self._cursor is None else drafters.grammar_mixer
        calibrated = [one.calibrated for one in drafters.matching] == [True] and not drafters.guided
        self._calibrated_id = len(drafters.learned) if calibrated and self._cursor is None else None
        self._forced: set[DraftNode] = set()  # The grammar leaves no choice after these nodes.

    def build(self, *, with_guide: bool = False) -> ScoredTree:
        """The budget's fixed shape, or else the likeliest nodes in descending order of probability."""
        if self._budget.shape is not None:
            return self.fill_shape(with_guide=with_guide)[0]
        draft = self._root_only()
        frontier: list[tuple[float, int, int]] = []  # a heap of (minus the path's probability, parent, rank)

        def push(parent: int, rank: int) -> None:
            node = draft.nodes[parent]
            if len(node.path) < self._max_depth and rank < len(ranked := self._ranked(node, with_guide)):
                heappush(frontier, (-draft.path_probs[parent] * ranked[rank][0], parent, rank))

        for min_prob in self._budget.min_probs:
            push(len(draft.nodes) - 1, 0)
            if not frontier or -frontier[0][0] < min_prob:
                break
            _, parent, rank = heappop(frontier)
            draft.add(parent, *self._ranked(draft.nodes[parent], with_guide)[rank])
            if not self._budget.chains:
                push(parent, rank + 1)
        return draft

    def fill_shape(self, *, with_guide: bool) -> tuple[ScoredTree, list[int]]:
        """The fixed shape as far as there are candidates, and those of its nodes that should have children."""
        draft, parents = self._root_only(), set()
        indices: dict[tuple[int, ...], int] = {(): 0}
        for path in self._budget.shape or ():
            if len(path) <= self._max_depth and (parent := indices.get(path[:-1])) is not None:
                parents.add(parent)
                if path[-1] < len(ranked := self._ranked(draft.nodes[parent], with_guide)):
                    indices[path] = len(draft.nodes)
                    draft.add(parent, *ranked[path[-1]])
        return draft, sorted(parents)

    def expected_tokens(self, draft: ScoredTree, size: int) -> float:
        """The tokens expected from an earlier tree's first `size` drafts, by the current probabilities."""
        path_probs = [1.0]
        for token, parent in zip(draft.tree.tokens[1 : size + 1], draft.tree.parents[1:], strict=False):
            ranked = self._ranked(draft.nodes[parent])
            path_probs.append(path_probs[parent] * next((prob for prob, other in ranked if other == token), 0.0))
        return sum(path_probs[1:])

    def expandable(self, drafter_id: int, draft: ScoredTree, wanted: Sequence[int]) -> list[int]:
        """Those of the wanted nodes that a learned drafter has not run yet, and can run in its next pass."""
        drafter = self._drafters.learned[drafter_id]
        room = drafter.max_nodes(self.request) - self.num_expanded[drafter_id]
        chosen: list[int] = []
        for index in wanted:
            node = draft.nodes[index]
            if len(chosen) >= room or drafter_id in node.probs or len(node.path) >= self._max_depth:
                continue
            if (
                node.parent is None
                or (drafter.expands != "block" and drafter_id in node.parent.probs)
                or (drafter.expands == "subtree" and draft.tree.parents[index] in chosen)
            ):
                chosen.append(index)
        return chosen

    def add_probs(self, drafter_id: int, nodes: Sequence[DraftNode], probs: list[DraftProbs]) -> None:
        """Store the result of a learned drafter's pass, and drop the rankings that it outdates."""
        self.num_expanded[drafter_id] += len(nodes)
        if (drafter := self._drafters.learned[drafter_id]).expands != "block":
            revised = drafter.revised(ExpandRequest(self.request, list(nodes)), self.top_k)
            for node, own in [*zip(nodes, probs, strict=True), *revised.items()]:
                node.probs[drafter_id], node.ranked = own, None
            return
        self._probs_by_depth[drafter_id], self.root.probs[drafter_id] = probs, probs[0]
        all_nodes = [self.root]
        for node in all_nodes:
            node.ranked = None
            all_nodes += node.children.values()

    def update_mixer(self, tokens: Sequence[int]) -> None:
        """Train the mixer on the tokens that the target emitted in this step."""
        node = self.root
        for token in tokens:
            if node not in self._forced and self._needs_mixer(inputs := self._mixer_inputs(node)):
                self._mixer.update(inputs, token)
            node = node.child(token)

    def _root_only(self) -> ScoredTree:
        return ScoredTree(Tree.chain(self.request.tokens[-1:]), [self.root], [1.0])

    def _ranked(self, node: DraftNode, with_guide: bool = False) -> list[tuple[float, int]]:
        """The candidates for the token after a node. `with_guide` falls back on the guide's where there are none."""
        drafters = self._drafters
        if node.ranked is None and self._cursor is not None:
            forced = self._cursor.forced(node.path)
            if forced is not None or not self._cursor.goes_on(node.path):
                node.ranked = [] if forced is None else [(1.0, forced)]
                self._forced.add(node)
        if node.ranked is None:
            for drafter_id, by_depth in self._probs_by_depth.items():
                if len(node.path) < len(by_depth):
                    node.probs[drafter_id] = by_depth[len(node.path)]
            for drafter_id, drafter in enumerate(drafters.learned):
                follows = drafter_id not in node.probs and (node.parent is None or drafter_id in node.parent.probs)
                if follows and (probs := drafter.without_pass(self.request, node, self.top_k)) is not None:
                    node.probs[drafter_id] = probs
            if not drafters.guided:
                self._add_matching_probs(node)
            self._apply_grammar(node)
            if self._needs_mixer(inputs := self._mixer_inputs(node)):
                node.ranked = self._mixer.ranked(inputs)
            else:
                node.ranked = [(prob, token) for probs in inputs.values() for token, prob in probs.items()]
        if node.ranked or node in self._forced or not (with_guide and drafters.guided):
            return node.ranked
        self._add_matching_probs(node)
        return [(prob, token) for token, prob in node.probs[len(drafters.learned)].items()]

    def _add_matching_probs(self, node: DraftNode) -> None:
        count = self.top_k if self._cursor is None else max(self.top_k, _TOP_K_BEFORE_GRAMMAR)
        for drafter_id, drafter in enumerate(self._drafters.matching, len(self._drafters.learned)):
            if drafter_id not in node.probs:
                probs = drafter.next_token_probs(self.request, node.path, count)
                if self._cursor is not None:
                    probs = restrict_to_grammar(probs, self._cursor, node.path, self.top_k)
                node.probs[drafter_id] = probs

    def _apply_grammar(self, node: DraftNode) -> None:
        if self._cursor is None:
            return
        for drafter_id in node.probs.keys() & range(len(self._drafters.learned)):
            node.probs[drafter_id] = restrict_to_grammar(node.probs[drafter_id], self._cursor, node.path, self.top_k)
        if _GRAMMAR_ID not in node.probs:
            node.probs[_GRAMMAR_ID] = self._cursor.hint(node.path)

    def _mixer_inputs(self, node: DraftNode) -> dict[int, DraftProbs]:
        """Every drafter's probabilities but the guide's."""
        if not self._drafters.guided:
            return node.probs
        return {key: probs for key, probs in node.probs.items() if key < len(self._drafters.learned)}

    def _needs_mixer(self, inputs: dict[int, DraftProbs]) -> bool:
        return any(probs and drafter_id != self._calibrated_id for drafter_id, probs in inputs.items())
