"""Writes an answer as a sequence of blocks of reasoning, text and calls, which is how both APIs report it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, Literal

from outrider.outputs import OutputDelta
from outrider.server.api_errors import to_json
from outrider.server.preparation import PreparedRequest
from outrider.server.protocol import ChatRequest, Object
from outrider.server.responses import ReplyReader, new_call_id
from outrider.text.replies import CallArguments, CallStart, Reasoning

BlockKind = Literal["reasoning", "text", "call"]


@dataclass
class ReplyBlock:
    kind: BlockKind
    index: int
    name: str = ""  # Of a call's tool.
    call_id: str = ""
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockWriter(ABC):
    """A `Writer` for one answer. A subclass emits its API's events, and keeps what its whole response needs.

    An unstreamed answer takes the same path with its events dropped, so the two cannot differ.
    """

    def __init__(self, chat: ChatRequest, prepared: PreparedRequest) -> None:
        [self._generation] = prepared.generations
        [self._answer] = self._generation.answers
        self._chat, self._reader = chat, ReplyReader(chat, prepared.new_parser() if prepared.new_parser else None)
        self._blocks: list[ReplyBlock] = []
        self._finish_reason: str | None = None  # As a chat reports it. It is set before the last block is closed.
        self._events: list[str] = []
        self._has_begun = False

    def whole(self) -> bytes:
        self.events([self._answer])
        return to_json(self._result()).encode()

    def events(self, deltas: list[OutputDelta]) -> bytes:
        self._begin_once()
        for delta in deltas:
            self._apply(delta)
        data, self._events = "".join(self._events).encode(), []
        return data

    def _apply(self, delta: OutputDelta) -> None:
        for event in self._reader.read(delta):
            if isinstance(event, CallStart):
                self._next("call", event.name)
                continue
            kind: BlockKind = "reasoning" if isinstance(event, Reasoning) else "text"
            if not isinstance(event, CallArguments) and not (self._blocks and self._blocks[-1].kind == kind):
                self._next(kind)
            self._blocks[-1].pieces.append(event.text)
            self._extend(self._blocks[-1], event.text)
        if delta.finish_reason:
            if not self._blocks:  # Clients read the first block without asking whether there is one.
                self._next("text")
            self._finish_reason = self._reader.finish_reason(delta)
            self._close(self._blocks[-1])
            self._end()

    def _next(self, kind: BlockKind, name: str = "") -> None:
        if self._blocks:
            self._close(self._blocks[-1])
        self._blocks.append(ReplyBlock(kind, len(self._blocks), name, new_call_id() if kind == "call" else ""))
        self._open(self._blocks[-1])

    def _begin_once(self) -> None:
        if not self._has_begun:
            self._has_begun = True
            self._begin()

    def _emit(self, kind: str, **fields: Any) -> None:
        if self._chat.stream:
            self._events.append(f"event: {kind}\ndata: {to_json({'type': kind} | fields)}\n\n")

    def _num_reasoning_tokens(self) -> int:
        texts = [block.text for block in self._blocks if block.kind == "reasoning"]
        count = sum(len(self._generation.tokenizer.encode(text, add_special_tokens=False)) for text in texts)
        return min(count, len(self._answer.token_ids))

    @abstractmethod
    def _begin(self) -> None: ...

    @abstractmethod
    def _open(self, block: ReplyBlock) -> None: ...

    @abstractmethod
    def _extend(self, block: ReplyBlock, text: str) -> None: ...

    @abstractmethod
    def _close(self, block: ReplyBlock) -> None: ...

    @abstractmethod
    def _end(self) -> None: ...

    @abstractmethod
    def _result(self) -> Object: ...
