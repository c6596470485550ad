"""Which slots of a learned drafter's own cache hold something valid.

The drafter's layers share the target's block tables, so a prefix hit brings them along, if they were ever written. A
full page is stamped with its hash once they are, and loses the stamp before anything else is written there. Only the
drafter writes its layers, so a stamp stays true whatever the engine does with the page.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from outrider.batch import PAGE_SIZE
from outrider.protocols import RequestView


@dataclass
class Progress:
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


class Stamps:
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

    def erase(self, request: RequestView, progress: Progress) -> None:
        """Call before writing to any slot from `progress.written` on."""
        for page in request.pages[progress.written // PAGE_SIZE :]:
            self._stamps.pop(page, None)

    def stamp(self, request: RequestView, progress: Progress, *, with_states: bool = False) -> None:
        end = min(progress.written // PAGE_SIZE, len(request.page_hashes)) if progress.whole else 0
        while (index := progress.num_stamped) < end and (index in progress.last_states or not with_states):
            self._stamps[request.pages[index]] = request.page_hashes[index], progress.last_states.pop(index, None)
            progress.num_stamped += 1
