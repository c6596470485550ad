"""What the ensemble asks of a drafter whose opinions cost a pass."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol

from outrider.drafters.nodes import Node, Opinion
from outrider.protocols import RequestView, Tapped

CHUNK_ROWS = 256  # in one pass of catching up
SHORT_BACKLOG = 12  # rows that simply ride along with the root


class Question(NamedTuple):
    request: RequestView
    nodes: list[Node]  # the root comes first in a step, and parents before their children


class Learned(Protocol):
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

    def answer(self, questions: Sequence[Question], count: int) -> list[list[Opinion]]:
        """One pass. For each request: the `count` likeliest tokens after each node, or at each depth."""

    def absorb(self, tapped: Sequence[Tapped]) -> None: ...

    def usable_prefix(self, pages: Sequence[int], hashes: Sequence[bytes]) -> int: ...

    def release(self, request: RequestView) -> None: ...
