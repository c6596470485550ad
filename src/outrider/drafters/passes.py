"""Which nodes a learned drafter runs, pass after pass: while that pays, or until a fixed shape is full."""

from collections import Counter
from collections.abc import Sequence
from time import perf_counter
from typing import NamedTuple

from outrider.batch import Tree
from outrider.config import Shape
from outrider.drafters.account import Account
from outrider.drafters.guesses import Guesses, Panel
from outrider.drafters.learned import SHORT_BACKLOG, Question
from outrider.drafters.nodes import Node
from outrider.drafters.search import Draft
from outrider.protocols import Budget, Market

SPARE_SLOTS = 48  # for nodes that are run and then left out of the tree

_PASS_NODES = 12  # for each request
_MOST_PASSES = 10
_USUAL_ANSWER = 160  # tokens
_LEAST_GUESS = 0.15  # under a fixed shape: the chance that earns a node a row before its parent's opinion is in


class _Wish(NamedTuple):
    """What one request would have a pass run."""

    guesses: Guesses
    nodes: list[Node]
    mass: float  # the nodes' chances, summed
    rows: int
    backlog: int  # rows to run beforehand


def consult_while_it_pays(
    panel: Panel, number: int, account: Account, everyone: Sequence[Guesses], drafts: list[Draft], budget: Budget
) -> list[Draft]:
    """Improve each request's tree with passes of one learned drafter."""
    market = budget.market
    assert market is not None
    account.start_step(market, len(everyone))
    sizes, _ = _purchase(drafts, market)
    for turn in range(_MOST_PASSES):
        least = account.least_prob(market, turn)
        if panel.guided and panel.learned[number].reach == "beside":
            ahead = [guesses.grow(budget.min_probs, with_guide=True) for guesses in everyone]
        else:
            ahead = drafts
        offers = (_wish(panel, number, turn, least, *pair) for pair in zip(everyone, ahead, strict=True))
        # One request's long backlog must not keep the drafter from the others.
        wishes = sorted(filter(None, offers), key=lambda wish: wish.backlog)
        while wishes and not account.allows(market, turn, *_totals(wishes)):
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
        before = sum(map(Guesses.expected_tokens, everyone, drafts, sizes)) - market.row_costs[sum(sizes)]
        drafts = [guesses.grow(budget.min_probs) for guesses in everyone]
        sizes, worth = _purchase(drafts, market)
        account.record_pass(turn, mass, worth - before, rows, perf_counter() - clock)
        market.justified_seconds += perf_counter() - started
    return drafts


def fill_shapes(panel: Panel, everyone: Sequence[Guesses], shape: Shape) -> list[Tree]:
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


def _ask(panel: Panel, number: int, asked: Sequence[tuple[Guesses, list[Node]]]) -> None:
    questions = [Question(guesses.request, nodes) for guesses, nodes in asked]
    answers = panel.learned[number].answer(questions, asked[0][0].num_candidates)
    for (guesses, nodes), opinions in zip(asked, answers, strict=True):
        guesses.hear(number, nodes, opinions)


def _wish(panel: Panel, number: int, turn: int, least: float, guesses: Guesses, draft: Draft) -> _Wish | None:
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
    return _Wish(guesses, [draft.nodes[index] for index in chosen], mass, len(chosen) + behind - backlog, backlog)


def _totals(wishes: Sequence[_Wish]) -> tuple[float, int, int, float]:
    """Mass, rows, backlog, and the steps that the answers are likely to go on for: longer, the longer they are."""
    requests = [wish.guesses.request for wish in wishes]
    left = sum(min(r.max_length - len(r.tokens), _USUAL_ANSWER + len(r.tokens) - r.num_prompt_tokens) for r in requests)
    steps = left / len(wishes) / 2
    return sum(wish.mass for wish in wishes), sum(w.rows for w in wishes), sum(w.backlog for w in wishes), steps


def _purchase(drafts: Sequence[Draft], market: Market) -> tuple[list[int], float]:
    """How many drafts of each tree are worth verifying, and the tokens that they gain net of their cost."""
    chances = sorted(((chance, i) for i, draft in enumerate(drafts) for chance in draft.chances[1:]), reverse=True)
    count, worth = market.best_purchase(chance for chance, _ in chances)
    sizes = Counter(index for _, index in chances[:count])
    return [sizes[index] for index in range(len(drafts))], worth


def _wanted_by(shape: Shape, panel: Panel, number: int, guesses: Guesses) -> list[Node]:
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
