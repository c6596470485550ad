"""One tree from any mix of drafters.

Matching drafters give an opinion on any path at once. Learned ones need a pass. So a step alternates: grow the best
tree from the opinions so far, and have a learned drafter run the likeliest nodes that it has not seen. Where lookup
guesses well, the tree already runs several levels deep, and one pass of a draft model advances through all of them.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from time import perf_counter

from outrider.batch import Tree
from outrider.cache import Cache
from outrider.config import Shape
from outrider.drafters.account import Account
from outrider.drafters.learned import SHORT_BACKLOG, Learned, Question
from outrider.drafters.matching import MatchingDrafter
from outrider.drafters.nodes import Node, Opinion
from outrider.drafters.pool import Pool
from outrider.drafters.search import Draft, best_first, fill_shape
from outrider.protocols import Budget, Committed, Drafter, Market, RequestView, Tapped

_CANDIDATES = 6  # from each drafter at each node, unless a fixed shape names a lower rank
_PASS_NODES = 12  # for each request
_SPARE_SLOTS = 48  # for nodes that are run and then left out of the tree
_MOST_PASSES = 10
_LEAST_GUESS = 0.15  # under a fixed shape: the chance that earns a node a row before its parent's opinion is in
_PAUSED_STEPS = 8  # without a call to `propose`, after which the planner counts as having paused drafting
_HORIZON = 32  # steps over which catching up must pay


@dataclass(eq=False)
class _Guesses:
    """One request's, in one step."""

    request: RequestView
    root: Node = field(default_factory=lambda: Node([]))
    by_depth: dict[int, list[Opinion]] = field(default_factory=dict)  # from block drafters
    num_run: dict[int, int] = field(default_factory=dict)  # nodes, by each learned drafter


class Ensemble(Drafter):
    def __init__(
        self,
        matching: Sequence[MatchingDrafter],
        learned: Sequence[Learned] = (),
        *,
        guide: MatchingDrafter | None = None,
        target_bytes: int = 1,
        shape: Shape | None = None,
    ) -> None:
        """A `guide` only suggests rows for a draft model's passes: it adds nothing to the tree."""
        self.learned = learned
        self.taps = tuple(sorted({tap for drafter in learned for tap in drafter.taps}))
        self.scratch_slots = len(shape or ()) + _SPARE_SLOTS if learned else 0
        self._matching = dict(enumerate([guide] if guide else matching, len(learned)))
        self._guided = guide is not None
        self._accounts = [Account(drafter.streamed_bytes / target_bytes) for drafter in learned]
        self._pool = Pool()
        self._budget, self._count = Budget([]), _CANDIDATES
        self._guesses: dict[int, _Guesses] = {}
        self._steps_unasked = 0
        if shape is None:
            self._rest_those_that_do_not_pay()

    def propose(self, requests: Sequence[RequestView], budget: Budget, cache: Cache) -> list[Tree]:
        self._budget, self._steps_unasked = budget, 0
        self._count = max([_CANDIDATES, *(path[-1] + 1 for path in budget.shape or ())])
        self._guesses = {request.id: _Guesses(request) for request in requests}
        everyone = list(self._guesses.values())
        if budget.shape is not None:
            return self._fill_shapes(everyone)
        drafts = [self._grow(guesses) for guesses in everyone]
        for number, account in enumerate(self._accounts):
            assert budget.market is not None
            started = perf_counter()
            account.start_step(budget.market, len(requests))
            drafts = self._consult_while_it_pays(number, everyone, drafts, budget.market)
            budget.market.justified_seconds += perf_counter() - started
        self._rest_those_that_do_not_pay()
        return [draft.tree for draft in drafts]

    def observe(self, done: Committed, cache: Cache) -> None:
        for request, count in zip(done.requests, done.num_new_tokens, strict=True):
            guesses = self._guesses.get(request.id)
            node = guesses.root if guesses else None
            for token in request.tokens[len(request.tokens) - count :]:
                if node is None:
                    break
                if any((votes := self._votes(node)).values()):
                    self._pool.learn(votes, token)
                node = node.children.get(token)
        self._guesses = {}
        for drafter in self._matching.values():
            drafter.observe(done, cache)

    def absorb(self, tapped: Sequence[Tapped]) -> None:
        self._steps_unasked += any(item.will_draft for item in tapped)
        for drafter in self.learned:
            drafter.active &= self._steps_unasked < _PAUSED_STEPS
            if drafter.taps == self.taps:
                drafter.absorb(tapped)
            elif drafter.taps:
                own = [self.taps.index(tap) for tap in drafter.taps]
                drafter.absorb([item._replace(states=item.states[:, own]) for item in tapped])

    def usable_prefix(self, pages: Sequence[int], hashes: Sequence[bytes]) -> int:
        return min((drafter.usable_prefix(pages, hashes) for drafter in self.learned), default=len(pages))

    def release(self, request: RequestView) -> None:
        for matching in self._matching.values():
            matching.release(request)
        for learned in self.learned:
            learned.release(request)

    def wait_until_ready(self) -> None:
        for drafter in self._matching.values():
            drafter.wait_until_ready()

    def _rest_those_that_do_not_pay(self) -> None:
        for drafter, account in zip(self.learned, self._accounts, strict=True):
            drafter.active = account.pays

    def _consult_while_it_pays(
        self, number: int, everyone: list[_Guesses], drafts: list[Draft], market: Market
    ) -> list[Draft]:
        drafter, account = self.learned[number], self._accounts[number]
        sizes, _ = _purchase(drafts, market)
        for turn in range(_MOST_PASSES):
            least, asked, mass = account.least_prob(market, turn), [], 0.0
            for guesses, draft in zip(everyone, drafts, strict=True):
                if self._guided and drafter.reach == "beside":
                    draft = self._grow(guesses, with_guide=True)
                likely = [index for index, chance in enumerate(draft.chances) if chance >= least or not index]
                if drafter.reach == "before":  # level by level, as in EAGLE-2
                    likely = [index for index in likely if len(draft.nodes[index].path) == turn]
                if chosen := self._runnable(number, guesses, draft, likely)[:_PASS_NODES]:
                    asked.append((guesses, [draft.nodes[index] for index in chosen]))
                    mass += sum(draft.chances[index] for index in chosen)
            if not asked:
                break
            backlogs = [drafter.backlog(guesses.request) for guesses, _ in asked] if turn == 0 else []
            long = sum(rows for rows in backlogs if rows > SHORT_BACKLOG)
            rows = sum(len(nodes) for _, nodes in asked) + sum(backlogs) - long
            steps_left = sum(min((g.request.max_length - len(g.request.tokens)) / 2, _HORIZON) for g, _ in asked)
            if not account.allows(market, turn, mass, rows, long, steps_left / len(asked)):
                break
            started = perf_counter()
            if long:
                for guesses, _ in asked:
                    drafter.catch_up(guesses.request)
                account.record_backlog(long, perf_counter() - started)
                started = perf_counter()
            self._ask(number, asked)
            # Both trees are valued by what is known now. Otherwise good and bad news would drown the pass's own effect.
            before = sum(map(self._expected_tokens, everyone, drafts, sizes)) - market.row_costs[sum(sizes)]
            drafts = [self._grow(guesses) for guesses in everyone]
            sizes, worth = _purchase(drafts, market)
            account.record_pass(turn, mass, worth - before, rows, perf_counter() - started)
        return drafts

    def _expected_tokens(self, guesses: _Guesses, draft: Draft, size: int) -> float:
        """From the tree's first `size` drafts, by the opinions now in."""
        chances = [1.0]
        for token, parent in zip(draft.tree.tokens[1 : size + 1], draft.tree.parents[1:], strict=False):
            ranked = self._rank(guesses, draft.nodes[parent], with_guide=False)
            chances.append(chances[parent] * next((prob for prob, other in ranked if other == token), 0.0))
        return sum(chances[1:])

    def _fill_shapes(self, everyone: list[_Guesses]) -> list[Tree]:
        for drafter in self.learned:
            drafter.active = True
            for guesses in everyone:
                if drafter.room(guesses.request):
                    drafter.catch_up(guesses.request)
        asking = True
        while asking:
            asking = False
            for number in range(len(self.learned)):
                asked = [(guesses, nodes) for guesses in everyone if (nodes := self._wanted_by_shape(number, guesses))]
                if asked:
                    asking = True
                    self._ask(number, asked)
        return [self._fill(guesses)[0].tree for guesses in everyone]

    def _wanted_by_shape(self, number: int, guesses: _Guesses) -> list[Node]:
        draft, parents = self._fill(guesses, with_guide=self.learned[number].reach == "beside")
        spare = _SPARE_SLOTS - guesses.num_run.get(number, 0)
        doubts, wanted = {-1: 1.0}, []  # each node's chance of staying in the tree when its ancestors have been run
        for index in parents:
            parent = draft.tree.parents[index]
            settled = parent < 0 or (doubts[parent] == 1 and number in draft.nodes[parent].opinions)
            doubts[index] = 1.0 if settled else min(doubts[parent] * draft.tree.probs[index], 0.999)
            if settled or (doubts[index] >= _LEAST_GUESS and (spare := spare - 1) >= 0):
                wanted.append(index)
        return [draft.nodes[index] for index in self._runnable(number, guesses, draft, wanted)]

    def _runnable(self, number: int, guesses: _Guesses, draft: Draft, wanted: list[int]) -> list[int]:
        """Those of the wanted nodes that the drafter has not seen, and can run in its next pass."""
        drafter, request = self.learned[number], guesses.request
        room, depth = drafter.room(request) - guesses.num_run.get(number, 0), _max_depth(request)
        chosen: list[int] = []
        for index in wanted:
            node = draft.nodes[index]
            if len(chosen) >= room or number in node.opinions or len(node.path) >= depth:
                continue
            if (
                node.parent is None
                or (drafter.reach != "root" and number in node.parent.opinions)
                or (drafter.reach == "beside" and draft.tree.parents[index] in chosen)
            ):
                chosen.append(index)
        return chosen

    def _ask(self, number: int, asked: list[tuple[_Guesses, list[Node]]]) -> None:
        drafter = self.learned[number]
        answers = drafter.answer([Question(guesses.request, nodes) for guesses, nodes in asked], self._count)
        for (guesses, nodes), opinions in zip(asked, answers, strict=True):
            guesses.num_run[number] = guesses.num_run.get(number, 0) + len(nodes)
            if drafter.reach == "root":
                guesses.by_depth[number] = opinions
                nodes = [guesses.root]
                for node in nodes:
                    node.ranked = None
                    nodes += node.children.values()
                guesses.root.hear(number, opinions[0])
            else:
                for node, opinion in zip(nodes, opinions, strict=True):
                    node.hear(number, opinion)

    def _grow(self, guesses: _Guesses, *, with_guide: bool = False) -> Draft:
        request = guesses.request
        return best_first(
            guesses.root,
            request.tokens[-1],
            lambda node: self._rank(guesses, node, with_guide),
            self._budget.min_probs,
            _max_depth(request),
        )

    def _fill(self, guesses: _Guesses, *, with_guide: bool = False) -> tuple[Draft, list[int]]:
        request = guesses.request
        return fill_shape(
            guesses.root,
            request.tokens[-1],
            lambda node: self._rank(guesses, node, with_guide),
            self._budget.shape or (),
            _max_depth(request),
        )

    def _rank(self, guesses: _Guesses, node: Node, with_guide: bool) -> list[tuple[float, int]]:
        if node.ranked is None:
            for number, opinions in guesses.by_depth.items():
                if len(node.path) < len(opinions):
                    node.opinions[number] = opinions[len(node.path)]
            if not self._guided:
                self._hear_matching(guesses, node)
            votes = self._votes(node)
            node.ranked = self._pool.ranked(votes) if any(votes.values()) else []
        if node.ranked or not (with_guide and self._guided):
            return node.ranked
        self._hear_matching(guesses, node)
        return [(prob, token) for token, prob in node.opinions[len(self.learned)].items()]

    def _hear_matching(self, guesses: _Guesses, node: Node) -> None:
        for number, drafter in self._matching.items():
            if number not in node.opinions:
                node.opinions[number] = drafter.opinion(guesses.request, node.path, self._count)

    def _votes(self, node: Node) -> dict[int, Opinion]:
        if self._guided:
            return {number: opinion for number, opinion in node.opinions.items() if number < len(self.learned)}
        return node.opinions


def _max_depth(request: RequestView) -> int:
    return request.max_length - len(request.tokens) - 1  # a step also yields a token that is no draft


def _purchase(drafts: Sequence[Draft], market: Market) -> tuple[list[int], float]:
    """How many drafts of each tree are worth verifying, and the tokens that they gain net of their cost."""
    chances = sorted(((chance, i) for i, draft in enumerate(drafts) for chance in draft.chances[1:]), reverse=True)
    count, worth = market.best_purchase(chance for chance, _ in chances)
    sizes = Counter(index for _, index in chances[:count])
    return [sizes[index] for index in range(len(drafts))], worth
