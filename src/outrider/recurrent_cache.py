"""The states of recurrent layers: one slot for each request, a log of its drafts, and the states saved for prefix hits.

A state cannot be split by token as keys can. So a pass advances it in place only over tokens that are certain. It runs
each draft from its parent's state in a temporary buffer, and logs the draft's few inputs. The next pass begins by
repeating the accepted drafts from the log, which reads no weights and no more state than that pass would anyway.
"""

import heapq
from array import array
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, chain

import torch
from torch import Tensor

from outrider.batch import Segment
from outrider.ops.devices import lazy_zeros
from outrider.ops.interface import RecurrentPlan, RecurrentSize


class _Rows:
    """A tensor whose rows are lent out, lowest first so that few are ever touched. It grows when all are taken."""

    def __init__(self, width: int, device: torch.device, count: int = 0) -> None:
        self.data = torch.empty(0, width + -width % 16, dtype=torch.float32, device=device)
        self._free: list[int] = []
        self._grow(count)

    def take(self) -> int:
        if not self._free:
            self._grow()
        return heapq.heappop(self._free)

    def release(self, rows: Sequence[int]) -> None:
        for row in rows:
            heapq.heappush(self._free, row)

    def _grow(self, size: int = 0) -> None:
        old, (count, width) = self.data, self.data.shape
        # The CPU's untouched rows take no memory.
        size = size or (4 * count + 32 if old.is_cpu else count + count // 2 + 1)
        with torch.inference_mode(False):
            memory = lazy_zeros(4 * size * width, huge_pages=True, device=old.device)
            self.data = memory.view(torch.float32).view(size, width)
            self.data[:count] = old
        self._free = list(range(count, size))


@dataclass
class _Sequence:
    slot: int
    length: int  # the tokens that the state has taken in
    log: list[int] = field(default_factory=list)  # the log's row for each of the cache's slots from `length` on
    num_known: int = 0  # the nodes of the last pass that were not logged


class RecurrentCache:
    def __init__(self, layers: Sequence[RecurrentSize], device: torch.device, num_states: int = 0) -> None:
        """Give the most states that will be held, if that is known: growing the table holds it twice for a moment."""
        state_ends = [0, *accumulate(size + -size % 16 for size, _ in layers)]
        log_ends = [0, *accumulate(size for _, size in layers)]
        self._offsets = list(zip(state_ends[:-1], log_ends[:-1], strict=True))
        self._states, self._log = _Rows(max(state_ends[-1], 1), device, num_states), _Rows(log_ends[-1], device)
        self.sequences: dict[int, _Sequence] = {}  # by request
        self._saved: dict[Hashable, int] = {}  # the slot of each of the scheduler's saved states

    def plan(self, segments: Sequence[Segment]) -> RecurrentPlan:
        """What a pass of these segments does to the first layer. The pass must follow, since it counts as done."""
        sequences, steps, spent, first_row = list[int](), list[tuple[int, ...]](), list[int](), 0
        for segment in segments:
            sequence, first_step = self._resume(segment), len(steps)
            saves = {length: self._saved_slot(number) for length, number in segment.saves}
            assert len(saves) == len(segment.saves), "a state is saved in one slot only"
            earlier, known, size = segment.num_earlier, segment.num_known, len(segment.tree)
            behind = segment.num_committed - sequence.length
            assert 0 <= behind <= len(sequence.log) - earlier and not (earlier and known)
            certain = [(-1, row) for row in sequence.log[:behind]] + [(first_row + i, -1) for i in range(known)]
            for length, (row, log_row) in enumerate(certain, sequence.length + 1):
                steps.append((row, log_row, 0, 0, saves.get(length, -1)))
            spent += sequence.log[:behind] + sequence.log[behind + earlier :]
            log = sequence.log[behind : behind + earlier] + [self._log.take() for _ in range(earlier + known, size)]
            num_buffers = 0
            for node, source, target in _depth_first(segment.tree.parents, known):
                if node >= earlier or target > 0:
                    row = first_row + node - earlier if node >= earlier else -1
                    steps.append((row, log[node - known], source, target, -1))
                    num_buffers = max(num_buffers, target)
            sequence.length, sequence.log, sequence.num_known = segment.num_committed + known, log, known
            sequences += sequence.slot, first_step, len(steps), num_buffers
            first_row += size - earlier
        self._log.release(spent)  # Only now, or one sequence could overwrite what another has yet to read.
        tables = _table(sequences, 4), _table(list(chain.from_iterable(steps)), 5)
        return RecurrentPlan(*tables, self._states.data, self._log.data, 0, 0)

    def layers(self, plan: RecurrentPlan) -> Iterator[RecurrentPlan]:
        return (plan._replace(state_offset=state, log_offset=log) for state, log in self._offsets)

    def accept(self, owner: int, nodes: Sequence[int]) -> None:
        """Keep these drafts of a request's last pass. Without this call, the drafts are taken to be a chain."""
        if (sequence := self.sequences.get(owner)) is not None:
            kept = [sequence.log[node - sequence.num_known] for node in nodes]
            rejected, sequence.log = [row for row in sequence.log if row not in kept], kept
            self._log.release(rejected)

    def release(self, owner: int) -> None:
        if (sequence := self.sequences.pop(owner, None)) is not None:
            self._states.release([sequence.slot])
            self._log.release(sequence.log)

    def saved_state(self, number: int) -> Tensor:
        """A view of one of the scheduler's saved states, valid until the next call of any method."""
        slot = self._saved_slot(number)
        return self._states.data[slot]

    def _resume(self, segment: Segment) -> _Sequence:
        """The request's sequence, started anew if the segment is the first of its text or follows a prefix hit."""
        sequence = self.sequences.get(segment.owner)
        if sequence is None or segment.restores >= 0 or not (segment.num_committed or segment.num_earlier):
            self.release(segment.owner)
            sequence = self.sequences[segment.owner] = _Sequence(self._states.take(), segment.num_committed)
            states = self._states.data
            states[sequence.slot] = states[self._saved[segment.restores]] if segment.restores >= 0 else 0
        return sequence

    def _saved_slot(self, number: int) -> int:
        if number not in self._saved:
            self._saved[number] = self._states.take()
        return self._saved[number]


def _depth_first(parents: Sequence[int], first: int) -> Iterator[tuple[int, int, int]]:
    """Each node from `first` on, with the buffer of its parent's state and the one for its own, or -1 for a leaf.

    The nodes before `first` are a chain whose state is in buffer 0. A last child takes over its parent's buffer.
    """
    children: dict[int, list[int]] = {}
    for node in range(first, len(parents)):
        children.setdefault(parents[node], []).append(node)
    stack = [(node, 0, False) for node in children.get(first - 1, ())]
    while stack:
        node, source, is_last = stack.pop()
        target = -1 if node not in children else source if is_last else source + 1
        yield node, source, target
        stack += [(child, target, not place) for place, child in enumerate(children.get(node, ()))]


def _table(values: list[int], width: int) -> Tensor:
    return torch.frombuffer(array("i", values), dtype=torch.int32).view(-1, width)
