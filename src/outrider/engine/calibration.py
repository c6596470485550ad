"""How far a drafter's probabilities can be trusted."""

from bisect import bisect
from collections.abc import Sequence

from outrider.batch import Tree

_EDGES = (0.03, 0.1, 0.25, 0.5, 0.75, 0.9)
_DECAY = 0.99  # for each step
_DOUBT = 10.0  # expected hits that a band needs before its own record counts as much as the drafter's


class Calibration:
    """Compares the acceptances that a drafter claimed with those that happened, in bands of claimed probability."""

    def __init__(self) -> None:
        self._claimed = [0.0] * (len(_EDGES) + 1)
        self._hits = self._claimed.copy()
        self._ratios = [1.0] * len(self._claimed)

    def path_probs(self, tree: Tree) -> list[float]:
        """Each node's chance of being accepted, which never exceeds its parent's."""
        paths = [1.0]
        for parent, prob in zip(tree.parents[1:], tree.probs[1:], strict=True):
            paths.append(paths[parent] * min(prob * self._ratios[bisect(_EDGES, prob)], 0.99))
        return paths

    def observe(self, outcomes: Sequence[tuple[Tree, Sequence[int]]]) -> None:
        """Score whole proposals against the tokens that came. Nodes that were never verified count too, for free."""
        claimed = self._claimed = [value * _DECAY for value in self._claimed]
        hits = self._hits = [value * _DECAY for value in self._hits]
        for tree, tokens in outcomes:
            node: int | None = 0
            for token in tokens:
                parent, node = node, None
                for child in [child for child, its_parent in enumerate(tree.parents) if its_parent == parent]:
                    band = bisect(_EDGES, tree.probs[child])
                    claimed[band] += tree.probs[child]
                    if tree.tokens[child] == token:
                        hits[band] += 1
                        node = child
                if node is None:
                    break
        overall = (sum(hits) + 1) / (sum(claimed) + 1)
        self._ratios = [(hit + _DOUBT * overall) / (claim + _DOUBT) for hit, claim in zip(hits, claimed, strict=True)]
