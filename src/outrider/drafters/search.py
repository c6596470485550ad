"""Builds one request's tree from whatever opinions are in so far."""

from collections.abc import Callable, Sequence
from heapq import heappop, heappush
from typing import NamedTuple

from outrider.batch import Tree
from outrider.config import Shape
from outrider.drafters.nodes import Node

Rank = Callable[[Node], Sequence[tuple[float, int]]]


class Draft(NamedTuple):
    """A tree, with the node and the chance of the whole path for each of its tokens."""

    tree: Tree
    nodes: list[Node]
    chances: list[float]

    def add(self, parent: int, prob: float, token: int) -> None:
        self.tree.tokens.append(token)
        self.tree.parents.append(parent)
        self.tree.probs.append(prob)
        self.nodes.append(self.nodes[parent].child(token))
        self.chances.append(self.chances[parent] * prob)


def best_first(root: Node, token: int, rank: Rank, min_probs: Sequence[float], max_depth: int, chain: bool) -> Draft:
    """The likeliest nodes, likeliest first."""
    draft = Draft(Tree.chain([token]), [root], [1.0])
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


def fill_shape(root: Node, token: int, rank: Rank, shape: Shape, max_depth: int) -> tuple[Draft, list[int]]:
    """The shape as far as there are candidates, and those of its nodes that should have children."""
    draft = Draft(Tree.chain([token]), [root], [1.0])
    places: dict[tuple[int, ...], int] = {(): 0}
    parents = set()
    for path in shape:
        if len(path) <= max_depth and (parent := places.get(path[:-1])) is not None:
            parents.add(parent)
            if path[-1] < len(ranked := rank(draft.nodes[parent])):
                places[path] = len(draft.nodes)
                draft.add(parent, *ranked[path[-1]])
    return draft, sorted(parents)
