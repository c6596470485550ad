"""What every learned drafter shares: its interface, and the slots of its own KV cache."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

from torch import Tensor

from outrider.batch import PAGE_SIZE, Segment, Tree
from outrider.drafters.draft_probs import DraftNode, DraftProbs
from outrider.interfaces import RequestView, TargetStates

CHUNK_ROWS = 256  # in one pass of catching up
SHORT_BACKLOG = 12  # rows that simply ride along with the root


class ExpandRequest(NamedTuple):
    request: RequestView
    nodes: list[DraftNode]  # the root comes first in a step, and parents before their children


class LearnedDrafter(Protocol):
    name: str
    taps: tuple[int, ...]
    streamed_bytes: int  # by one pass
    # Which nodes a pass can take: any whose parent ran "before" or runs "beside" it, or only the "root", whose
    # opinions then cover every depth.
    reach: Literal["before", "beside", "root"]
    active: bool  # whether it is in use; if not, it spends nothing on keeping up

    def room(self, request: RequestView) -> int:
        """How many nodes, root included, it can run for the request in this step."""

    def backlog(self, request: RequestView) -> int:
        """The rows that it must run before it has an opinion."""

    def catch_up(self, request: RequestView) -> None:
        """Run most of a long backlog."""

    def answer(self, questions: Sequence[ExpandRequest], count: int) -> list[list[DraftProbs]]:
        """One pass. For each request: the `count` likeliest tokens after each node, or at each depth."""

    def add_target_states(self, target_states: Sequence[TargetStates]) -> None: ...

    def usable_prefix(self, pages: Sequence[int], hashes: Sequence[bytes]) -> int: ...

    def release(self, request: RequestView) -> None: ...


def free_slots(request: RequestView) -> int:
    """Counting the last token's own."""
    return len(request.pages) * PAGE_SIZE - len(request.tokens) + 1


def segment_of(request: RequestView, tree: Tree, start: int, num_earlier: int = 0, floor: int = 0) -> Segment:
    return Segment(tree, start, request.pages, num_earlier, floor, request.images, request.id)


class ScratchTree:
    def __init__(self, request: RequestView) -> None:
        self.rows: dict[DraftNode, int] = {}
        self._request = request
        self._tree = Tree([], [], [])

    def add(self, nodes: Sequence[DraftNode], written: int, floor: int) -> Segment:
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


# Which slots of a learned drafter's own cache hold something valid.
#
# The drafter's layers share the target's block tables, so a prefix hit brings them along, if they were ever written. A
# full page is stamped with its hash once they are, and loses the stamp before anything else is written there. Only the
# drafter writes its layers, so a stamp stays true whatever the engine does with the page.


@dataclass
class DraftKvState:
    """One request's slots: those from `floor` up to `written` are valid."""

    admission: int
    floor: int
    written: int
    num_stamped: int
    whole: bool = True  # no gap lies behind, so its pages are fit to share
    # For drafters that read the target's states: those not yet used, and the position of the first.
    states: list[Tensor] = field(default_factory=list)
    states_start: int = 0
    last_states: dict[int, Tensor] = field(default_factory=dict)  # of each page that awaits its stamp


class DraftPageHashes:
    def __init__(self) -> None:
        self._stamps: dict[int, tuple[bytes, Tensor | None]] = {}

    def count_valid(self, pages: Sequence[int], hashes: Sequence[bytes]) -> int:
        """How many of these pages, from the first, hold the drafter's layers for these hashes."""
        count = 0
        for page, page_hash in zip(pages, hashes, strict=False):
            if self._stamps.get(page, (None,))[0] != page_hash:
                break
            count += 1
        return count

    def last_state(self, page: int) -> Tensor | None:
        """The target's state at the page's last token, which a head needs for the slot after it."""
        return self._stamps[page][1]

    def erase(self, request: RequestView, progress: DraftKvState) -> None:
        """Call before writing to any slot from `progress.written` on."""
        for page in request.pages[progress.written // PAGE_SIZE :]:
            self._stamps.pop(page, None)

    def stamp(self, request: RequestView, progress: DraftKvState, *, with_states: bool = False) -> None:
        end = min(progress.written // PAGE_SIZE, len(request.page_hashes)) if progress.whole else 0
        while (index := progress.num_stamped) < end and (index in progress.last_states or not with_states):
            self._stamps[request.pages[index]] = request.page_hashes[index], progress.last_states.pop(index, None)
            progress.num_stamped += 1
