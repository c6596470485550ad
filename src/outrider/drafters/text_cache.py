"""The universal drafter's side of a request: its own tokens for the text, its own pages, and the rows that it has run.

The last few tokens are not settled, since more text may change how they split. They stay in the tree with the drafts,
and the rows that turn out to spell the text are kept from one step to the next.
"""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any, Protocol

from outrider.batch import PAGE_SIZE, Segment, Tree, pages_for
from outrider.interfaces import RequestView
from outrider.kv_cache import KvCache, PagePool

# The drafter reads a prompt's first tokens and about its last `WINDOW`, since reading more costs a short answer more
# than it gains. Lookup still copies from all of it. When the text has grown to four windows, it is cut to two.
WINDOW = 192
MAX_ROWS = 96  # in a tree
MAX_PAGES = pages_for(4 * WINDOW + MAX_ROWS)  # of one request

_START = 32
_MAX_UNSETTLED = 4


class Vocabulary(Protocol):
    @property
    def tokenizer(self) -> Any: ...

    def bytes_of(self, token: int, /) -> bytes: ...

    def split(self, data: bytes, /) -> Sequence[int]: ...


class Bridge(Protocol):
    """`text.tokenizer_bridge` implements it."""

    @property
    def target(self) -> Vocabulary: ...
    @property
    def draft(self) -> Vocabulary: ...

    ends: dict[int, int]

    def prompt(self, tokens: Sequence[int]) -> list[int]: ...


@dataclass(eq=False, slots=True)
class Row:
    """One of the drafter's tokens in the tree."""

    index: int
    top: dict[int, float] = field(default_factory=dict)  # its likeliest next tokens, once it has run
    children: dict[int, "Row"] = field(default_factory=dict)


class DraftText:
    """One request's text, as the drafter reads it.

    Attributes:
        tokens: The settled tokens.
        tail: The bytes after them.
        written: How many tokens have valid slots. The tree lies in the slots after those.
        num_run: How many of the tree's rows have run.
    """

    def __init__(
        self, request: RequestView, bridge: Bridge, cache: KvCache, pool: PagePool, max_positions: int
    ) -> None:
        self.id, self.prediction, self.pages = request.id, list[int](), list[int]()
        self._bridge, self._cache, self._pool = bridge, cache, pool
        self._salt = request.salt if request.page_hashes else None  # None without prefix caching
        self._window = min(WINDOW, max(max_positions - MAX_ROWS, max_positions // 2, 16) // 4)
        self.tokens, self.tail = bridge.prompt(request.tokens[: request.num_prompt_tokens]) or [0], b""
        if (
            request.num_prompt_tokens > 1 < len(self.tokens)
            and self.tokens[-1] not in bridge.draft.tokenizer.special_ids
        ):
            self.tail = bridge.draft.bytes_of(self.tokens.pop())
        self._num_read, self._hashes = request.num_prompt_tokens, list[bytes]()
        self.tree, self.rows, self.written, self.num_run = Tree([], [], []), list[Row](), 0, 0
        self._restart(self._window)

    def read(self, request: RequestView) -> None:
        """Take in the request's new tokens, and keep the rows that spell them."""
        if self._num_read == len(request.tokens):
            return None
        draft = self._bridge.draft
        self.tail += b"".join(map(self._bridge.target.bytes_of, request.tokens[self._num_read :]))
        self._num_read, pieces = len(request.tokens), list(draft.split(self.tail))
        spelled = list(map(draft.bytes_of, pieces))
        words = [i for i in range(1, len(pieces)) if spelled[i].startswith(b" ") and not spelled[i - 1][-1:].isspace()]
        settled = max(0, len(pieces) - _MAX_UNSETTLED, *words)
        self.tokens += pieces[:settled]
        self.tail = b"".join(spelled[settled:])
        if len(self.tokens) > 4 * self._window:
            return self._restart(2 * self._window)
        return self._keep_rows(self.tokens[self.written :] + pieces[settled:])

    @property
    def backlog(self) -> int:
        return max(len(self.tokens) - self.written - self.num_run, 0)

    def reserve(self) -> bool:
        """Take the pages for the text and a whole tree, if the pool has them."""
        missing = pages_for(len(self.tokens) + MAX_ROWS) - len(self.pages)
        if fits := missing <= self._pool.num_available:
            self.pages += [self._pool.take() for _ in range(missing)]
        return fits

    def settled_chunk(self, most: int) -> Segment:
        """The next settled tokens but the last, which count as written from now on. The tree is dropped."""
        start, self.written = self.written, min(self.written + most, len(self.tokens) - 1)
        self.tree, self.rows, self.num_run = Tree([], [], []), [], 0
        return Segment(Tree.chain(self.tokens[start : self.written]), start, self.pages)

    @property
    def anchor(self) -> int:
        """The row of the last settled token. The rows up to there are a chain."""
        return len(self.tokens) - 1 - self.written

    def add(self, pieces: Sequence[int]) -> None:
        """Put these tokens after the settled ones into the tree, as far as there is room."""
        while len(self.rows) <= self.anchor:
            self._append(self.tokens[self.written + len(self.rows)], self.rows[-1] if self.rows else None)
        row = self.rows[self.anchor]
        for token in pieces:
            if token not in row.children and len(self.rows) >= MAX_ROWS:
                return
            row = row.children.get(token) or self._append(token, row)

    def segment(self) -> Segment:
        return Segment(self.tree, self.written, self.pages, self.num_run)

    def publish(self) -> None:
        """Offer the full pages that have been written to other requests."""
        for index in range(len(self._hashes), self.written // PAGE_SIZE if self._salt is not None else 0):
            self._hashes.append(self._hash(index, self._hashes))
            self._pool.publish(self.pages[index], self._hashes[-1])

    def release(self) -> None:
        pages, self.pages = self.pages, []
        self._pool.release(pages)

    def _append(self, token: int, parent: Row | None) -> Row:
        self.rows.append(row := Row(len(self.rows)))
        self.tree.tokens.append(token)
        self.tree.parents.append(parent.index if parent else -1)
        if parent is not None:
            parent.children[token] = row
        return row

    def _keep_rows(self, tokens: list[int]) -> None:
        path, children = list[Row](), {self.tree.tokens[0]: self.rows[0]} if self.num_run else {}
        for token in tokens:
            if (row := children.get(token)) is None or row.index >= self.num_run:
                break
            path.append(row)
            children = row.children
        self._cache.commit([(self.pages, self.written, [row.index for row in path])])
        count = min(len(path), self.anchor)
        self.written += count
        self.tree, self.rows, self.num_run = Tree([], [], []), [], len(path) - count
        for token, old in zip(tokens[count:], path[count:], strict=False):
            self._append(token, self.rows[-1] if self.rows else None).top = old.top
        self.publish()

    def _restart(self, num_kept: int) -> None:
        """Cut the middle out of a long text, and take what the prefix cache has of the rest."""
        self.release()
        # The cut moves in strides, so that a conversation's next turn often has the same one.
        start, stride = min(_START, self._window // 4), max(self._window // 2, 1)
        del self.tokens[start : start + max(len(self.tokens) - start - num_kept + stride // 2, 0) // stride * stride]
        hashes: list[bytes] = []
        for index in range((len(self.tokens) - 1) // PAGE_SIZE if self._salt is not None else 0):
            hashes.append(self._hash(index, hashes))
        self._pool.share(pages := self._pool.find(hashes))
        self.pages, self._hashes, self.written = pages, hashes[: len(pages)], len(pages) * PAGE_SIZE
        self.tree, self.rows, self.num_run = Tree([], [], []), list[Row](), 0

    def _hash(self, index: int, earlier: list[bytes]) -> bytes:
        page = array("i", self.tokens[index * PAGE_SIZE : (index + 1) * PAGE_SIZE])
        return sha256((earlier[index - 1] if index else self._salt or b"") + page.tobytes()).digest()
