"""One request's state in one module that remembers, and how drafts are taken back out of it.

Such a state cannot be split by token. So it is kept as of the committed length, with the module's inputs since then,
and the accepted ones are replayed.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from outrider.batch import Segment
from outrider.models.hosted.context import Context, Memo

Rows = list[Tensor]  # each with its rows on the first axis
Step = Callable[[Any, Rows], tuple[Rows, Any]]  # from a state, or None at the start, which it leaves as it is
Rewind = Callable[[Any, int], Any]  # the state without so many last rows, or None if only a replay can tell

_MOST_MEMO_ROWS = 64  # a longer chain is a prompt's, which is not taken back


class Timeline:
    def __init__(self, context: Context, rewind: Rewind) -> None:
        self._context, self._rewind = context, rewind
        self._length, self._state = 0, None
        self._log: Rows = []  # the inputs in each slot from `_length` on
        self._step: Step | None = None
        self._ahead: tuple[Any, Memo | None] | None = None  # after the whole log, if it is a chain that ran at once

    def settle(self, length: int) -> None:
        count = length - self._length
        if not length:
            self._state, self._log, self._ahead = None, [], None
        elif count:
            assert self._step is not None and 0 < count <= len(self._log[0])
            self._state = self._state_after(self._step, count)
            self._log, self._ahead = [rows[count:].clone() for rows in self._log], None
        self._length = length

    def run(self, segment: Segment, inputs: Rows, step: Step) -> Rows:
        self.settle(segment.num_committed)
        earlier, parents = segment.num_earlier, segment.tree.parents
        kept = self._log if earlier else [rows[:0] for rows in inputs]
        self._log = [torch.cat([old[:earlier], new]) for old, new in zip(kept, inputs, strict=True)]
        self._step, self._ahead = step, None
        if earlier or parents != list(range(-1, len(parents) - 1)):
            return self._run_paths(step, parents, earlier)
        memo = Memo() if 1 < len(parents) <= _MOST_MEMO_ROWS else None
        outputs, state = self._with_memo(memo, step, inputs)
        self._ahead = state, memo
        return outputs

    def _state_after(self, step: Step, count: int) -> Any:
        memo = None
        if self._ahead is not None:
            (state, memo), excess = self._ahead, len(self._log[0]) - count
            if (state := self._rewind(state, excess)) is not None:
                return state
        if memo is not None:
            memo.replaying = True
        return self._rewind(self._with_memo(memo, step, [rows[:count] for rows in self._log])[1], 0)

    def _with_memo(self, memo: Memo | None, step: Step, inputs: Rows) -> tuple[Rows, Any]:
        self._context.memo = memo
        try:
            return step(self._state, inputs)
        finally:
            self._context.memo = None

    def _run_paths(self, step: Step, parents: list[int], earlier: int) -> Rows:
        """A draft model's tree, one path at a time."""
        found: dict[int, Rows] = {}
        for node in reversed(range(earlier, len(parents))):
            if node not in found:
                path = [node]
                while parents[path[0]] >= 0:
                    path.insert(0, parents[path[0]])
                outputs, _ = step(self._state, [rows[path] for rows in self._log])
                found |= {seen: [rows[depth] for rows in outputs] for depth, seen in enumerate(path)}
        by_node = [found[node] for node in range(earlier, len(parents))]
        return [torch.stack(rows) for rows in zip(*by_node, strict=True)]
