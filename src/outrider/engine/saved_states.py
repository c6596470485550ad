"""Where a hybrid's recurrent state is saved, so that a later prompt can resume from there.

Keys can be shared up to any page, but a recurrent state exists only where it was saved. That is at the page boundaries
where later prompts are likely to leave off: near the end of each prompt and each answer, and where a prompt parted from
one that was cached. The kernels save a state in passing, so it takes no pass of its own.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from outrider.batch import PAGE_SIZE
from outrider.engine.request import Request
from outrider.kv_cache import PagePool

_TEMPLATE_TAIL = 8  # A chat template may write the last tokens of a prompt differently in the next turn.
_LEAST_GAIN = 2 * PAGE_SIZE  # The tokens that a state must add to a prefix hit to be worth saving where prompts part.


@dataclass
class _Progress:
    length: int  # The tokens that the state has taken in.
    wanted: set[int]  # The lengths at which to save. After a preemption, one may lie within the answer.
    latest: tuple[int, int] | None = None  # The answer's newest saved state, by length and number. It is overwritten.


class SavedStates:
    """Sets each request's `restores` and `saves`. A saved state is numbered, shared and evicted as a page is."""

    def __init__(self, pool: PagePool) -> None:
        self.pool = pool
        self._progress: dict[Request, _Progress] = {}

    def covers(self, hashes: Sequence[bytes]) -> bool:
        """Whether a prefix hit of these pages is possible."""
        return self.pool.has(hashes[-1])

    def is_coming(self, hashes: Sequence[bytes]) -> bool:
        """Whether a running prompt is about to save its state after these very pages."""
        length, last = len(hashes) * PAGE_SIZE, slice(len(hashes) - 1, len(hashes))
        return any(
            own.length < length and length in own.wanted and request.page_hashes[last] == hashes[last]
            for request, own in self._progress.items()
        )

    def admit(self, request: Request, hashes: Sequence[bytes], num_cached_pages: int) -> None:
        """`hashes` are those of the prefix hit, which `num_cached_pages` would have been with a state at its end."""
        found, length, parting = self.pool.find(hashes[-1:]), len(hashes) * PAGE_SIZE, num_cached_pages * PAGE_SIZE
        self.pool.share(found)
        request.restores = found[0] if found else -1
        wanted = {(request.num_prompt_tokens - 1 - _TEMPLATE_TAIL) // PAGE_SIZE * PAGE_SIZE}
        self._progress[request] = _Progress(length, wanted | {parting} if parting >= length + _LEAST_GAIN else wanted)

    def schedule(self, request: Request, num_known: int) -> None:
        own, end = self._progress[request], request.num_committed + num_known
        saves = [(at, self.pool.take()) for at in own.wanted if own.length < at <= end and self.pool.num_available]
        boundary = end - end % PAGE_SIZE
        is_new = boundary > max(own.length, request.num_prompt_tokens) and boundary not in dict(saves)
        if is_new and (own.latest or self.pool.num_available):
            own.latest = boundary, own.latest[1] if own.latest else self.pool.take()
            saves.append(own.latest)
        request.saves, own.length = tuple(saves), end

    def commit(self, request: Request) -> None:
        latest = self._progress[request].latest
        self._publish(request, [saved for saved in request.saves if saved != latest])
        self._end_pass(request)

    def release(self, request: Request) -> None:
        own = self._progress.pop(request, None)
        self._publish(request, [own.latest] if own and own.latest else [])
        self._end_pass(request)

    def emptied(self) -> "SavedStates":
        return SavedStates(self.pool.emptied())

    def _publish(self, request: Request, saved: Sequence[tuple[int, int]]) -> None:
        for length, number in saved:
            self.pool.publish(number, request.page_hashes[length // PAGE_SIZE - 1])
            self.pool.release([number])

    def _end_pass(self, request: Request) -> None:
        if request.restores >= 0:
            self.pool.release([request.restores])
        request.restores, request.saves = -1, ()
