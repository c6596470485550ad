"""Schedules a learned drafter's passes: which nodes each pass expands, and whether it is worth its time."""

import math
from collections import Counter
from collections.abc import Sequence
from time import perf_counter
from typing import NamedTuple

from outrider.drafters.draft_probs import DraftNode
from outrider.drafters.learned import SHORT_BACKLOG, ExpandRequest, LearnedDrafter
from outrider.drafters.tree_builder import ScoredTree, TreeBuilder
from outrider.interfaces import StepCosts

SPARE_SLOTS = 48  # for nodes that are expanded and then left out of the tree

_NODES_PER_PASS = 12  # for each request
_MAX_PASSES = 10
_ROW_MARGIN = 1.3  # A node is expanded only if it is this much likelier than its children must be to earn a row.
_TYPICAL_ANSWER = 160  # tokens
_MIN_EARLY_PROB = 0.15  # In a fixed shape, a node this likely to stay is expanded before its place is certain.

_KNEE = 12  # about the rows that double the time of a pass
_EXPLORATION_SHARE = 0.01  # of the time, which may go on passes that are expected to lose
_EXPLORATION_STEPS = 3.0  # the exploration budget at the start, and its cap while the drafter is useful
_PRIOR_YIELDS = (0.8, 0.55, 0.55)  # by the pass's index in its step; the last also covers later passes
_YIELD_DECAY = 0.06
_STEP_TO_PASS_GAIN = 2  # A step's passes together gain about this many times what the first does.
# Catching up may take this share of a plain step for each step left. A good drafter saves about a fifth of the time
# that lookup alone would take, and an answer may end early.
_MAX_CATCH_UP_SHARE = 0.14
_MAX_IDLE_STEPS = 8  # without a worthwhile pass, after which the drafter is paused
_RECHECK_STEPS = 8  # A paused drafter is weighed again this often, since the batch may have changed.


class DraftDepthController:
    """Decides whether a learned drafter's next pass is worth its time. That sets its depth, pauses it and retries it.

    A pass's mass is the sum of its nodes' path probabilities, and its yield is the tokens that it adds to the trees for
    each unit of mass. Yields and times are moving averages. A pass that is expected to lose time runs only if the
    exploration budget covers the loss.
    """

    def __init__(self, relative_size: float) -> None:
        """Until a pass has been timed, it is taken to cost `relative_size` of the target's."""
        self._relative_size = relative_size
        self._pass_seconds = 0.0  # of a pass of one row
        self._row_seconds = 0.0  # of each row in a long pass
        self._timed_passes = self._timed_rows = False
        self._max_first_seconds = math.inf  # A first timing is clipped, because it may include compiling kernels.
        self._gains, self._masses = [3 * value for value in _PRIOR_YIELDS], [3.0] * len(_PRIOR_YIELDS)
        self._exploration_budget, self._last_loss = _EXPLORATION_STEPS, 0.0  # in plain steps
        self._num_idle_steps = 0 if relative_size < 0.5 else _MAX_IDLE_STEPS

    @property
    def is_useful(self) -> bool:
        return self._num_idle_steps < _MAX_IDLE_STEPS

    @property
    def may_run(self) -> bool:
        """False while it is paused and cannot afford another try, so that a step need not even plan a pass."""
        return (
            self.is_useful or self._exploration_budget >= self._last_loss or not self._num_idle_steps % _RECHECK_STEPS
        )

    def measured_costs(self) -> list[float] | None:
        return [self._pass_seconds, self._row_seconds] if self._timed_passes else None

    def restore_costs(self, costs: list[float]) -> None:
        if len(costs) != 2 or not all(0 < seconds < 1e3 for seconds in costs):
            raise ValueError("not the times of a pass and a row")
        (self._pass_seconds, self._row_seconds), self._timed_passes, self._timed_rows = costs, True, True

    def start_step(self, costs: StepCosts, num_requests: int) -> None:
        self._exploration_budget += _EXPLORATION_SHARE
        self._num_idle_steps += 1
        self._max_first_seconds = max(2 * self._relative_size, 1) * costs.plain_seconds
        if not self._timed_passes:
            self._pass_seconds = self._relative_size * costs.plain_seconds / _slowdown(num_requests)
        if not self._timed_rows:
            self._row_seconds = self._pass_seconds / _KNEE

    def min_prob(self, costs: StepCosts, pass_index: int) -> float:
        """The path probability from which a node is worth one more row in a pass."""
        return 0.7 * self._pass_seconds / _KNEE * costs.tokens_per_second / max(self._yield(pass_index), 0.05)

    def allows(self, costs: StepCosts, pass_index: int, mass: float, rows: int, backlog: int, steps: float) -> bool:
        """Whether to run a pass. The `backlog` rows must run first, but their cost is spread over the `steps` left."""
        saved = self._yield(pass_index) * mass / costs.tokens_per_second - self._pass_seconds * _slowdown(rows)
        catch_up_seconds = backlog * self._row_seconds
        if steps * min(_STEP_TO_PASS_GAIN * saved, _MAX_CATCH_UP_SHARE * costs.plain_seconds) > catch_up_seconds:
            self._num_idle_steps = 0
            self._exploration_budget = min(self._exploration_budget, _EXPLORATION_STEPS)
            return True
        loss = self._last_loss = (catch_up_seconds - saved) / costs.plain_seconds
        if loss > self._exploration_budget:
            return False
        self._exploration_budget -= loss
        return True

    def record_pass(self, pass_index: int, mass: float, gain: float, rows: int, seconds: float) -> None:
        index = min(pass_index, len(self._gains) - 1)
        self._gains[index] += gain - _YIELD_DECAY * self._gains[index]
        self._masses[index] += mass - _YIELD_DECAY * self._masses[index]
        seconds /= _slowdown(rows)
        first = min(seconds, self._max_first_seconds)
        self._pass_seconds = smooth_seconds(self._pass_seconds, seconds) if self._timed_passes else first
        self._timed_passes = True

    def record_backlog(self, rows: int, seconds: float) -> None:
        seconds /= _slowdown(rows) * _KNEE
        first = min(seconds, self._max_first_seconds / _KNEE)
        self._row_seconds = smooth_seconds(self._row_seconds, seconds) if self._timed_rows else first
        self._timed_rows = True

    def _yield(self, pass_index: int) -> float:
        index = min(pass_index, len(self._gains) - 1)
        return max(self._gains[index] / self._masses[index], 0.0)


def _slowdown(rows: int) -> float:
    """The time of a pass of this many rows, as a multiple of the shortest pass."""
    return math.hypot(1, rows / _KNEE)


def smooth_seconds(average: float, seconds: float) -> float:
    """Update a moving average of time. It falls faster than it rises, because a slow pass may have been interrupted."""
    return min(average + 0.2 * (min(seconds, 2 * average) - average), 1.25 * seconds)


class _Expansion(NamedTuple):
    """One request's part of a pass."""

    builder: TreeBuilder
    nodes: list[DraftNode]
    mass: float = 0.0
    rows: int = 0
    backlog: int = 0  # rows to run beforehand


def expand_adaptively(
    drafter: LearnedDrafter,
    drafter_id: int,
    controller: DraftDepthController,
    builders: Sequence[TreeBuilder],
    drafts: list[ScoredTree],
    costs: StepCosts,
    guided: bool,
) -> tuple[list[ScoredTree], float]:
    """Improve the trees with as many passes as the controller allows. Also returns the seconds that they took."""
    sizes, seconds = _best_sizes(drafts, costs)[0], 0.0
    for pass_index in range(_MAX_PASSES):
        one_more = costs.row_costs[sum(sizes) : sum(sizes) + 2]
        min_prob, trees = (
            max(controller.min_prob(costs, pass_index), _ROW_MARGIN * (one_more[-1] - one_more[0])),
            drafts,
        )
        if guided and drafter.expands == "subtree":
            trees = [builder.build(with_guide=True) for builder in builders]
        planned = (
            _plan(drafter, drafter_id, pass_index, min_prob, *pair) for pair in zip(builders, trees, strict=True)
        )
        # Requests are dropped from the longest backlog down, so that one long prompt does not hold up the others.
        expansions = sorted(filter(None, planned), key=lambda one: one.backlog)
        while expansions and not controller.allows(costs, pass_index, *_totals(expansions)):
            del expansions[-1 if expansions[-1].backlog else 0 :]
        if not expansions:
            break
        mass, rows, backlog, _ = _totals(expansions)
        started = clock = perf_counter()
        if backlog:
            for one in expansions:
                drafter.catch_up(one.builder.request)
            controller.record_backlog(backlog, perf_counter() - clock)
            clock = perf_counter()
        _run_pass(drafter, drafter_id, expansions)
        # The old trees are valued by the new probabilities too. The gain then measures the better choice of nodes, and
        # not whether this text turned out to be easy.
        before = sum(map(TreeBuilder.expected_tokens, builders, drafts, sizes)) - costs.row_costs[sum(sizes)]
        drafts = [builder.build() for builder in builders]
        sizes, after = _best_sizes(drafts, costs)
        controller.record_pass(pass_index, mass, after - before, rows, perf_counter() - clock)
        seconds += perf_counter() - started
    return drafts, seconds


def _plan(
    drafter: LearnedDrafter, drafter_id: int, pass_index: int, min_prob: float, builder: TreeBuilder, draft: ScoredTree
) -> _Expansion | None:
    if pass_index and drafter_id not in builder.root.probs:
        return None
    likely = [index for index, prob in enumerate(draft.path_probs) if prob >= min_prob or not index]
    if drafter.expands == "level":  # as in EAGLE-2
        likely = [index for index in likely if len(draft.nodes[index].path) == pass_index]
    if not (chosen := builder.expandable(drafter_id, draft, likely)[:_NODES_PER_PASS]):
        return None
    behind = 0 if pass_index else drafter.backlog(builder.request)
    backlog = behind if behind > SHORT_BACKLOG else 0
    mass = sum(draft.path_probs[index] for index in chosen)
    return _Expansion(builder, [draft.nodes[index] for index in chosen], mass, len(chosen) + behind - backlog, backlog)


def _totals(expansions: Sequence[_Expansion]) -> tuple[float, int, int, float]:
    """The pass's mass, rows and backlog, and an estimate of the steps left, which grows with the answers' length."""
    builders, _, masses, rows, backlogs = zip(*expansions, strict=True)
    requests = [builder.request for builder in builders]
    left = [min(r.max_length - len(r.tokens), _TYPICAL_ANSWER + len(r.tokens) - r.num_prompt_tokens) for r in requests]
    return sum(masses), sum(rows), sum(backlogs), sum(left) / len(left) / 2


def _best_sizes(drafts: Sequence[ScoredTree], costs: StepCosts) -> tuple[list[int], float]:
    """How many drafts of each tree are worth verifying, and the tokens that they gain net of their cost."""
    probs = sorted(((prob, i) for i, draft in enumerate(drafts) for prob in draft.path_probs[1:]), reverse=True)
    count, gain = costs.best_count(prob for prob, _ in probs)
    sizes = Counter(index for _, index in probs[:count])
    return [sizes[index] for index in range(len(drafts))], gain


def expand_fixed_shape(learned: Sequence[LearnedDrafter], builders: Sequence[TreeBuilder]) -> None:
    """Run passes, whatever they cost, until every drafter has expanded every inner node of the shape."""
    for drafter in learned:
        for builder in builders:
            if drafter.max_nodes(builder.request):
                drafter.catch_up(builder.request)
    done = False
    while not done:
        done = True
        for drafter_id, drafter in enumerate(learned):
            if expansions := [one for builder in builders if (one := _plan_fixed(drafter, drafter_id, builder)).nodes]:
                done = False
                _run_pass(drafter, drafter_id, expansions)


def _plan_fixed(drafter: LearnedDrafter, drafter_id: int, builder: TreeBuilder) -> _Expansion:
    draft, parents = builder.fill_shape(with_guide=drafter.expands == "subtree")
    spare = SPARE_SLOTS - builder.num_expanded[drafter_id]
    staying, wanted = {-1: 1.0}, []  # each node's probability of staying in the tree once its ancestors have been run
    for index in parents:
        parent = draft.tree.parents[index]
        certain = parent < 0 or (staying[parent] == 1 and drafter_id in draft.nodes[parent].probs)
        staying[index] = 1.0 if certain else min(staying[parent] * draft.tree.probs[index], 0.999)
        if certain or (staying[index] >= _MIN_EARLY_PROB and (spare := spare - 1) >= 0):
            wanted.append(index)
    return _Expansion(builder, [draft.nodes[index] for index in builder.expandable(drafter_id, draft, wanted)])


def _run_pass(drafter: LearnedDrafter, drafter_id: int, expansions: Sequence[_Expansion]) -> None:
    work = [ExpandRequest(one.builder.request, one.nodes) for one in expansions]
    for one, probs in zip(expansions, drafter.expand(work, expansions[0].builder.top_k), strict=True):
        one.builder.add_probs(drafter_id, one.nodes, probs)
