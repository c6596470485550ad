"""Which nodes a learned drafter runs in each of its passes, and whether the next pass is worth its time."""

import math
from collections import Counter
from collections.abc import Sequence
from time import perf_counter
from typing import NamedTuple

from outrider.batch import Tree
from outrider.config import Shape
from outrider.drafters.draft_probs import DraftNode
from outrider.drafters.learned import SHORT_BACKLOG, ExpandRequest
from outrider.drafters.tree_builder import DrafterSet, ScoredTree, TreeBuilder
from outrider.interfaces import DraftBudget, StepCosts

_KNEE = 12  # about the rows that double the time of a pass
_PROBING_SHARE = 0.01  # of the time
_ALLOWANCE = 3.0  # in plain steps: at the start, and the most that is kept while the drafter pays
_FIRST_YIELDS = (0.8, 0.55, 0.55)  # by the pass's number in its step; the last also covers later ones
_SERIES = 2  # a step's passes together are worth about this many times the first
# Plain steps for each step left. A good drafter saves a fifth of lookup's time, and an answer may end early.
_MOST_AT_STAKE = 0.14
_RECENT = 0.06
_IDLE_STEPS = 8

SPARE_SLOTS = 48  # for nodes that are run and then left out of the tree

_PASS_NODES = 12  # for each request
_MOST_PASSES = 10
_USUAL_ANSWER = 160  # tokens
_LEAST_GUESS = 0.15  # under a fixed shape: the chance that earns a node a row before its parent's opinion is in


# Whether a learned drafter's next pass is worth its time. One rule sets its depth, pauses it, and tries it again.
#
# A pass gives opinions on some nodes. It should raise the tree's worth in proportion to their chances of being reached,
# and the ratio is learned. A pass that falls short of its cost is made only when an allowance covers the loss.


class DraftDepthController:
    def __init__(self, relative_size: float) -> None:
        """Until a pass has been timed, it is taken to cost `relative_size` of the target's."""
        self._relative_size = relative_size
        self._pass_seconds = 0.0  # for one row
        self._row_seconds = 0.0  # in a long run of rows
        self._timed_passes = self._timed_rows = False
        self._most_at_first = math.inf  # a first timing may include compiling kernels
        self._gains, self._masses = [3 * value for value in _FIRST_YIELDS], [3.0] * len(_FIRST_YIELDS)
        self._allowance = _ALLOWANCE
        self._steps_since_profit = 0 if relative_size < 0.5 else _IDLE_STEPS

    @property
    def pays(self) -> bool:
        return self._steps_since_profit < _IDLE_STEPS

    def start_step(self, step_costs: StepCosts, num_requests: int) -> None:
        self._allowance += _PROBING_SHARE
        self._steps_since_profit += 1
        self._most_at_first = max(2 * self._relative_size, 1) * step_costs.plain_seconds
        if not self._timed_passes:
            self._pass_seconds = self._relative_size * step_costs.plain_seconds / _slowdown(num_requests)
        if not self._timed_rows:
            self._row_seconds = self._pass_seconds / _KNEE

    def least_prob(self, step_costs: StepCosts, number: int) -> float:
        """Of a node that is worth one more row in a pass."""
        return 0.7 * self._pass_seconds / _KNEE * step_costs.tokens_per_second / max(self._yield(number), 0.05)

    def allows(
        self, step_costs: StepCosts, number: int, mass: float, rows: int, backlog: int, steps_left: float
    ) -> bool:
        """`mass` sums the chances of the pass's nodes. The `backlog` is run first, and serves all the steps left."""
        worth = self._yield(number) * mass / step_costs.tokens_per_second - self._pass_seconds * _slowdown(rows)
        affordable = steps_left * min(_SERIES * worth, _MOST_AT_STAKE * step_costs.plain_seconds)
        if affordable > backlog * self._row_seconds:
            self._steps_since_profit = 0
            self._allowance = min(self._allowance, _ALLOWANCE)
            return True
        loss = (backlog * self._row_seconds - worth) / step_costs.plain_seconds
        if loss > self._allowance:
            return False
        self._allowance -= loss
        return True

    def record_pass(self, number: int, mass: float, gain: float, rows: int, seconds: float) -> None:
        number = min(number, len(self._gains) - 1)
        self._gains[number] += gain - _RECENT * self._gains[number]
        self._masses[number] += mass - _RECENT * self._masses[number]
        seconds /= _slowdown(rows)
        first = min(seconds, self._most_at_first)
        self._pass_seconds = _follow(self._pass_seconds, seconds) if self._timed_passes else first
        self._timed_passes = True

    def record_backlog(self, rows: int, seconds: float) -> None:
        seconds /= _slowdown(rows) * _KNEE
        first = min(seconds, self._most_at_first / _KNEE)
        self._row_seconds = _follow(self._row_seconds, seconds) if self._timed_rows else first
        self._timed_rows = True

    def _yield(self, number: int) -> float:
        number = min(number, len(self._gains) - 1)
        return max(self._gains[number] / self._masses[number], 0.0)


def _slowdown(rows: int) -> float:
    return math.hypot(1, rows / _KNEE)


def _follow(usual: float, seconds: float) -> float:
    """A pass that was slow may have been interrupted, but one that was fast was fast."""
    return min(usual + 0.2 * (min(seconds, 2 * usual) - usual), 1.25 * seconds)


class _Expansion(NamedTuple):
    """What one request would have a pass run."""

    guesses: TreeBuilder
    nodes: list[DraftNode]
    mass: float  # the nodes' chances, summed
    rows: int
    backlog: int  # rows to run beforehand


def consult_while_it_pays(
    panel: DrafterSet,
    number: int,
    account: DraftDepthController,
    everyone: Sequence[TreeBuilder],
    drafts: list[ScoredTree],
    budget: DraftBudget,
) -> tuple[list[ScoredTree], float]:
    """Improve each request's tree with passes of one learned drafter. Also returns the seconds that they took."""
    step_costs, seconds = budget.costs, 0.0
    assert step_costs is not None
    account.start_step(step_costs, len(everyone))
    sizes, _ = _purchase(drafts, step_costs)
    for turn in range(_MOST_PASSES):
        least = account.least_prob(step_costs, turn)
        if panel.guided and panel.learned[number].reach == "beside":
            ahead = [guesses.grow(budget.min_probs, with_guide=True) for guesses in everyone]
        else:
            ahead = drafts
        offers = (_wish(panel, number, turn, least, *pair) for pair in zip(everyone, ahead, strict=True))
        # One request's long backlog must not keep the drafter from the others.
        wishes = sorted(filter(None, offers), key=lambda wish: wish.backlog)
        while wishes and not account.allows(step_costs, turn, *_totals(wishes)):
            del wishes[-1 if wishes[-1].backlog else 0 :]
        if not wishes:
            break
        mass, rows, backlog, _ = _totals(wishes)
        started = clock = perf_counter()
        if backlog:
            for wish in wishes:
                panel.learned[number].catch_up(wish.guesses.request)
            account.record_backlog(backlog, perf_counter() - clock)
            clock = perf_counter()
        _ask(panel, number, [(wish.guesses, wish.nodes) for wish in wishes])
        # Both trees are valued by what is known now. Otherwise good and bad news would drown the pass's own effect.
        before = sum(map(TreeBuilder.expected_tokens, everyone, drafts, sizes)) - step_costs.row_costs[sum(sizes)]
        drafts = [guesses.grow(budget.min_probs) for guesses in everyone]
        sizes, worth = _purchase(drafts, step_costs)
        account.record_pass(turn, mass, worth - before, rows, perf_counter() - clock)
        seconds += perf_counter() - started
    return drafts, seconds


def fill_shapes(panel: DrafterSet, everyone: Sequence[TreeBuilder], shape: Shape) -> list[Tree]:
    for drafter in panel.learned:
        for guesses in everyone:
            if drafter.room(guesses.request):
                drafter.catch_up(guesses.request)
    asking = True
    while asking:
        asking = False
        for number in range(len(panel.learned)):
            asked = [(guesses, nodes) for guesses in everyone if (nodes := _wanted_by(shape, panel, number, guesses))]
            if asked:
                asking = True
                _ask(panel, number, asked)
    return [guesses.fill(shape)[0].tree for guesses in everyone]


def _ask(panel: DrafterSet, number: int, asked: Sequence[tuple[TreeBuilder, list[DraftNode]]]) -> None:
    questions = [ExpandRequest(guesses.request, nodes) for guesses, nodes in asked]
    answers = panel.learned[number].answer(questions, asked[0][0].num_candidates)
    for (guesses, nodes), opinions in zip(asked, answers, strict=True):
        guesses.hear(number, nodes, opinions)


def _wish(
    panel: DrafterSet, number: int, turn: int, least: float, guesses: TreeBuilder, draft: ScoredTree
) -> _Expansion | None:
    drafter = panel.learned[number]
    if turn and number not in guesses.root.opinions:
        return None
    likely = [index for index, chance in enumerate(draft.chances) if chance >= least or not index]
    if drafter.reach == "before":  # level by level, as in EAGLE-2
        likely = [index for index in likely if len(draft.nodes[index].path) == turn]
    if not (chosen := guesses.runnable(number, draft, likely)[:_PASS_NODES]):
        return None
    behind = 0 if turn else drafter.backlog(guesses.request)
    backlog = behind if behind > SHORT_BACKLOG else 0
    mass = sum(draft.chances[index] for index in chosen)
    return _Expansion(guesses, [draft.nodes[index] for index in chosen], mass, len(chosen) + behind - backlog, backlog)


def _totals(wishes: Sequence[_Expansion]) -> tuple[float, int, int, float]:
    """Mass, rows, backlog, and the steps that the answers are likely to go on for: longer, the longer they are."""
    requests = [wish.guesses.request for wish in wishes]
    left = sum(min(r.max_length - len(r.tokens), _USUAL_ANSWER + len(r.tokens) - r.num_prompt_tokens) for r in requests)
    steps = left / len(wishes) / 2
    return sum(wish.mass for wish in wishes), sum(w.rows for w in wishes), sum(w.backlog for w in wishes), steps


def _purchase(drafts: Sequence[ScoredTree], step_costs: StepCosts) -> tuple[list[int], float]:
    """How many drafts of each tree are worth verifying, and the tokens that they gain net of their cost."""
    chances = sorted(((chance, i) for i, draft in enumerate(drafts) for chance in draft.chances[1:]), reverse=True)
    count, worth = step_costs.best_count(chance for chance, _ in chances)
    sizes = Counter(index for _, index in chances[:count])
    return [sizes[index] for index in range(len(drafts))], worth


def _wanted_by(shape: Shape, panel: DrafterSet, number: int, guesses: TreeBuilder) -> list[DraftNode]:
    draft, parents = guesses.fill(shape, with_guide=panel.learned[number].reach == "beside")
    spare = SPARE_SLOTS - guesses.num_run[number]
    staying, wanted = {-1: 1.0}, []  # each node's chance of staying in the tree once its ancestors have been run
    for index in parents:
        parent = draft.tree.parents[index]
        settled = parent < 0 or (staying[parent] == 1 and number in draft.nodes[parent].opinions)
        staying[index] = 1.0 if settled else min(staying[parent] * draft.tree.probs[index], 0.999)
        if settled or (staying[index] >= _LEAST_GUESS and (spare := spare - 1) >= 0):
            wanted.append(index)
    return [draft.nodes[index] for index in guesses.runnable(number, draft, wanted)]
