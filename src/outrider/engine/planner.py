"""Buys rows at their measured price: for the whole batch, the draft nodes that give the most tokens a second."""

import math
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from outrider.batch import Tree
from outrider.config import Shape
from outrider.engine.calibration import Calibration
from outrider.engine.cost import CostModel, Load
from outrider.protocols import Budget

_MAX_NODES = 63  # for each request
_LEAST_PROB = 0.015
_PROBING_SHARE = 0.01  # of the time may go on drafting that does not pay
_CHECKING_SHARE = 0.003  # of the time may go on plain steps, which are the yardstick of every gain
_FIRST_CHECK = 5  # steps
_MAX_CREDIT = 4  # steps' worth of time


class Planner(Protocol):
    reserved_rows: int  # for each speculating request, kept free of prompt chunks

    def budget(self, load: Load, contexts: Sequence[int], free_rows: int) -> Budget | None:
        """What to ask of the drafter for requests of these lengths, beside `load`. None leaves it idle."""

    def choose(self, proposals: Sequence[Tree], free_rows: int) -> list[Tree]:
        """The part of each proposal to verify."""

    def score(self, outcomes: Sequence[tuple[Tree, Sequence[int]]]) -> None:
        """Learn from each proposal and the tokens that really came."""

    def charge(self, load: Load | None, seconds: float, draft_seconds: float) -> None:
        """Learn from a step's time, drafting apart. `load` is None for a step that held a prompt chunk."""


class FixedPlanner:
    """The shape that the user asked for, as far as the rows allow."""

    def __init__(self, shape: Shape) -> None:
        self.reserved_rows = len(shape)
        self._budget = Budget(len(shape), shape=shape)

    def budget(self, load: Load, contexts: Sequence[int], free_rows: int) -> Budget | None:
        return self._budget

    def choose(self, proposals: Sequence[Tree], free_rows: int) -> list[Tree]:
        trees = []
        for tree in proposals:
            trees.append(tree if len(tree) <= free_rows else tree.keep(range(free_rows + 1)))
            free_rows -= len(trees[-1]) - 1
        return trees

    def score(self, outcomes: Sequence[tuple[Tree, Sequence[int]]]) -> None:
        pass

    def charge(self, load: Load | None, seconds: float, draft_seconds: float) -> None:
        pass


class AdaptivePlanner:
    """Drafting runs on credit: it earns the time that its nodes should save, and pays the time that it takes.

    In debt it is paused, while a small allowance accrues towards the next try.
    """

    reserved_rows = 0

    def __init__(self) -> None:
        self._cost = CostModel()
        self._calibration = Calibration()
        self._credit = float(_MAX_CREDIT)  # in steps
        self._usual_draft_share = 1.0  # of a step
        self._earned = 0.0
        self._usual_profit = 0.0
        self._checking_credit = 0.0
        self._prices = np.ones(1)  # of this step with 0, 1, ... drafts, as multiples of the first
        self._sure_tokens = 1

    def budget(self, load: Load, contexts: Sequence[int], free_rows: int) -> Budget | None:
        if self._credit < 0 or self._checking_credit > max(self._usual_profit, 0.05):
            self._checking_credit = 0.0
            return None
        most = min(free_rows, _MAX_NODES * len(contexts))
        seconds = self._cost.seconds(load, most, sum(contexts) / len(contexts))
        self._prices, self._sure_tokens = seconds / seconds[0], load.num_rows  # a prompt's row counts as a token
        cheapest = ((self._prices[1:] - 1) / np.arange(1, most + 1)).min() * load.num_rows
        # The drafter's claims may be too modest, so it is asked for somewhat more than would pay.
        return Budget(min(most, _MAX_NODES), min(max(0.7 * float(cheapest), _LEAST_PROB), 0.7))

    def choose(self, proposals: Sequence[Tree], free_rows: int) -> list[Tree]:
        # The sort is stable and a parent is at least as likely as its child, so any prefix is a set of trees.
        nodes = [
            (prob, index, node)
            for index, tree in enumerate(proposals)
            for node, prob in enumerate(self._calibration.path_probs(tree))
            if node
        ]
        nodes.sort(key=lambda entry: -entry[0])
        tokens, best, count = float(self._sure_tokens), 1.0, 0
        for bought, ((prob, _, _), price) in enumerate(zip(nodes, self._prices[1:].tolist(), strict=False), 1):
            tokens += prob
            if (gain := tokens / self._sure_tokens / price) > best:
                best, count = gain, bought
        self._earned = best - 1
        kept = [[0] for _ in proposals]
        for _, index, node in nodes[:count]:
            kept[index].append(node)
        return [tree.keep(nodes) for tree, nodes in zip(proposals, kept, strict=True)]

    def score(self, outcomes: Sequence[tuple[Tree, Sequence[int]]]) -> None:
        self._calibration.observe(outcomes)

    def charge(self, load: Load | None, seconds: float, draft_seconds: float) -> None:
        if load is not None:
            self._cost.observe(load, seconds)
        # One interruption while drafting must not buy a long pause.
        share = min(draft_seconds / seconds, 3 * self._usual_draft_share)
        if share:
            self._usual_draft_share += 0.3 * (share - self._usual_draft_share)
        self._credit = min(self._credit + _PROBING_SHARE + self._earned - share, _MAX_CREDIT)
        self._usual_profit += 0.1 * (self._earned - share - self._usual_profit)
        self._checking_credit += math.inf if self._cost.num_observations == _FIRST_CHECK else _CHECKING_SHARE
        self._earned = 0.0
