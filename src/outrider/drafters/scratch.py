"""The tree that a stepwise drafter builds, pass by pass, in the slots after a request's last token."""

from collections.abc import Sequence

from outrider.batch import PAGE_SIZE, Segment, Tree
from outrider.drafters.nodes import Node
from outrider.protocols import RequestView


def free_slots(request: RequestView) -> int:
    """Counting the last token's own."""
    return len(request.pages) * PAGE_SIZE - len(request.tokens) + 1


def segment_of(request: RequestView, tree: Tree, start: int, num_earlier: int = 0, floor: int = 0) -> Segment:
    return Segment(tree, start, request.pages, num_earlier, floor, request.images, request.id)


class Scratch:
    def __init__(self, request: RequestView) -> None:
        self.rows: dict[Node, int] = {}
        self._request = request
        self._tree = Tree([], [], [])

    def add(self, nodes: Sequence[Node], written: int, floor: int) -> Segment:
        """The segment that runs these nodes. The first also runs the known tokens from `written` up to the root."""
        request, tree, num_earlier = self._request, self._tree, len(self._tree)
        for node in nodes:
            self.rows[node] = len(tree)
            tree.tokens.append(node.path[-1] if node.path else request.tokens[-1])
            tree.parents.append(self.rows[node.parent] if node.parent else -1)
        if num_earlier:
            return segment_of(request, tree, len(request.tokens) - 1, num_earlier, floor)
        backlog = request.tokens[written:-1]
        parents = [*range(-1, len(backlog) - 1), *(parent + len(backlog) for parent in tree.parents)]
        return segment_of(request, Tree(backlog + tree.tokens, parents, []), written, 0, floor)
