"""Several drafters, one tree."""

from collections.abc import Sequence

from outrider.batch import Tree
from outrider.cache import Cache
from outrider.config import Shape
from outrider.protocols import Budget, Committed, Drafter, RequestView


class MergedDrafter(Drafter):
    def __init__(self, drafters: Sequence[Drafter]) -> None:
        self._drafters = drafters

    def propose(self, requests: Sequence[RequestView], budget: Budget, cache: Cache) -> list[Tree]:
        offers = [drafter.propose(requests, budget, cache) for drafter in self._drafters]
        return [_trim(_union(trees), budget) for trees in zip(*offers, strict=True)]

    def observe(self, done: Committed, cache: Cache) -> None:
        for drafter in self._drafters:
            drafter.observe(done, cache)

    def release(self, request: RequestView) -> None:
        for drafter in self._drafters:
            drafter.release(request)

    def wait_until_ready(self) -> None:
        for drafter in self._drafters:
            drafter.wait_until_ready()


def _union(trees: Sequence[Tree]) -> Tree:
    """Every path of every tree. A node that several offer takes the highest of their probabilities."""
    union = Tree.chain(trees[0].tokens[:1])
    places: dict[tuple[int, int], int] = {}
    for tree in trees:
        nodes = [0]
        for token, parent, prob in zip(tree.tokens[1:], tree.parents[1:], tree.probs[1:], strict=True):
            node = places.setdefault((nodes[parent], token), len(union))
            if node == len(union):
                union.tokens.append(token)
                union.parents.append(nodes[parent])
                union.probs.append(prob)
            union.probs[node] = max(union.probs[node], prob)
            nodes.append(node)
    return union


def _trim(tree: Tree, budget: Budget) -> Tree:
    if budget.shape is not None:
        return _fit_shape(tree, budget.shape)
    paths = [1.0]
    for parent, prob in zip(tree.parents[1:], tree.probs[1:], strict=True):
        paths.append(paths[parent] * prob)
    return tree.keep(sorted(range(len(tree)), key=lambda node: -paths[node])[: budget.max_nodes + 1])


def _fit_shape(tree: Tree, shape: Shape) -> Tree:
    children: list[list[int]] = [[] for _ in range(len(tree))]
    for node in sorted(range(1, len(tree)), key=lambda node: -tree.probs[node]):
        children[tree.parents[node]].append(node)
    nodes: dict[tuple[int, ...], int] = {(): 0}
    for path in shape:
        ranked = children[nodes[path[:-1]]] if path[:-1] in nodes else []
        if path[-1] < len(ranked):
            nodes[path] = ranked[path[-1]]
    return tree.keep(list(nodes.values()))
