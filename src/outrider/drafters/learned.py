"""The base class of drafters that run a network, and the bookkeeping of their own KV caches."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from torch import Tensor

from outrider.batch import PAGE_SIZE, Segment, Tree
from outrider.drafters.draft_probs import DraftPath, DraftProbs
from outrider.interfaces import RequestView, TargetStates
from outrider.kv_cache import KvCache
from outrider.ops.native import core

SHORT_BACKLOG: int = core.SHORT_BACKLOG  # A backlog of up to this many rows runs in the same pass as the root.

# A request and the nodes to expand. A step starts with the root, and parents come before their children.
ExpandRequest = tuple[RequestView, list[DraftPath]]


class LearnedDrafter:
    """A draft model or a head. `TreeGrower` builds the trees, and has it expand their nodes one pass at a time."""

    taps: tuple[int, ...] = ()
    # What one pass can expand: a "level" of nodes whose parents ran earlier, a "subtree" in which parents may run in
    # the same pass, or only the root, for which it predicts a "block" of positions.
    expands: Literal["level", "subtree", "block"]
    infers_nodes = False  # Whether it has `without_pass`.
    uses_target_pages = True  # Whether its layers lie in the same slots as the target's.

    def __init__(self, name: str, streamed_bytes: int, cache: KvCache) -> None:
        """`streamed_bytes` counts the weights that one pass reads."""
        self.name, self.streamed_bytes, self.cache = name, streamed_bytes, cache
        self.active = True  # While it is paused, it spends no time on keeping its cache up to date.
        self._page_hashes = DraftPageHashes()
        self._kv_states: dict[int, DraftKvState] = {}  # by request

    def max_nodes(self, request: RequestView) -> int:
        """How many nodes, root included, it can expand for the request in this step."""
        raise NotImplementedError

    def backlog(self, request: RequestView) -> int:
        """How many of the request's tokens it must run before it can expand the root."""
        raise NotImplementedError

    def catch_up(self, request: RequestView) -> None:
        """Run the backlog, until at most `SHORT_BACKLOG` rows are left."""
        raise NotImplementedError

    def expand(self, work: Sequence[ExpandRequest], count: int) -> list[list[DraftProbs]]:
        """Run one pass. For each request, return the `count` likeliest tokens after each node, or at each depth."""
        raise NotImplementedError

    def without_pass(self, request: RequestView, path: DraftPath, count: int) -> DraftProbs | None:
        """The probabilities after a node, if the passes so far tell them. It is asked again once a child has run."""
        return None

    def attach(self, target_cache: KvCache) -> None:
        """Called once with the target's KV cache, for a drafter that attends to it."""

    def add_target_states(self, target_states: Sequence[TargetStates]) -> None:
        """Called after every step if it has `taps`."""

    def usable_prefix(self, pages: Sequence[int], hashes: Sequence[bytes]) -> int:
        return len(pages)

    def release(self, request: RequestView) -> None:
        self._kv_states.pop(request.id, None)


def free_slots(request: RequestView) -> int:
    """The slots that the request's pages have left, counting that of its last token."""
    return len(request.pages) * PAGE_SIZE - len(request.tokens) + 1


def segment_of(request: RequestView, tree: Tree, start: int, num_earlier: int = 0, floor: int = 0) -> Segment:
    return Segment(tree, start, request.pages, num_earlier, floor, request.images, request.id)


class ScratchTree:
    """The nodes that a drafter has run in this step. They lie in the slots after the request's last token."""

    def __init__(self, request: RequestView) -> None:
        self.rows: dict[DraftPath, int] = {}
        self._request = request
        self._tree = Tree([], [], [])

    def add(self, paths: Sequence[DraftPath], written: int, floor: int) -> Segment:
        """The segment that runs these nodes. The first also runs the known tokens from `written` up to the root."""
        request, tree, num_earlier = self._request, self._tree, len(self._tree)
        for path in paths:
            self.rows[path] = len(tree)
            tree.tokens.append(path[-1] if path else request.tokens[-1])
            tree.parents.append(self.rows[path[:-1]] if path else -1)
        if num_earlier:
            return segment_of(request, tree, len(request.tokens) - 1, num_earlier, floor)
        backlog = request.tokens[written:-1]
        parents = [*range(-1, len(backlog) - 1), *(parent + len(backlog) for parent in tree.parents)]
        return segment_of(request, Tree(backlog + tree.tokens, parents, []), written, 0, floor)


@dataclass
class DraftKvState:
    """Which of a request's slots are valid in the drafter's cache: those from `floor` up to `written`."""

    admission: int  # the request's `num_admissions`, which changes when it gets other pages
    floor: int
    written: int
    num_hashed: int  # pages that `DraftPageHashes` has recorded
    gapless: bool = True  # Pages after a gap were computed without the full context, so they are not shared.
    # A head also keeps the target's states that it has not used yet, and the position of the first.
    states: list[Tensor] = field(default_factory=list)
    states_start: int = 0
    last_states: dict[int, Tensor] = field(default_factory=dict)  # of each page that is not yet recorded


class DraftPageHashes:
    """Records which prefix each full page of a drafter's cache holds.

    A drafter uses the target's block tables, so a prefix hit covers its layers too, provided that it ever wrote them.
    Only the drafter writes those layers, so a record stays true whatever the engine does with the page.
    """

    def __init__(self) -> None:
        self._records: dict[int, tuple[bytes, Tensor | None]] = {}

    def count_valid(self, pages: Sequence[int], hashes: Sequence[bytes]) -> int:
        """How many of these pages, from the first, hold the drafter's layers for these hashes."""
        count = 0
        for page, page_hash in zip(pages, hashes, strict=False):
            if self._records.get(page, (None,))[0] != page_hash:
                break
            count += 1
        return count

    def last_state(self, page: int) -> Tensor | None:
        """The target's state at the page's last token, which a head needs for the slot after it."""
        return self._records[page][1]

    def invalidate(self, request: RequestView, kv: DraftKvState) -> None:
        """Call before writing to any slot from `kv.written` on."""
        for page in request.pages[kv.written // PAGE_SIZE :]:
            self._records.pop(page, None)

    def record_hashes(self, request: RequestView, kv: DraftKvState, *, with_states: bool = False) -> None:
        end = min(kv.written // PAGE_SIZE, len(request.page_hashes)) if kv.gapless else 0
        while (index := kv.num_hashed) < end and (index in kv.last_states or not with_states):
            self._records[request.pages[index]] = request.page_hashes[index], kv.last_states.pop(index, None)
            kv.num_hashed += 1
