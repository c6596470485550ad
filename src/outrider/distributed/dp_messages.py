"""What the data-parallel client and its replicas tell each other, and the connection that carries it."""

import json
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from functools import lru_cache
from queue import SimpleQueue
from typing import Any, NamedTuple, Protocol

import torch

from outrider.config import SamplingParams
from outrider.distributed.process_group import LostRankError, ProcessGroup
from outrider.errors import InputError, ModelError
from outrider.outputs import EngineStats, OutputDelta
from outrider.text.image_processor import ImageInputs

HEARTBEAT_SECONDS = 1.0  # A replica reports at least this often between steps, and checks its own workers.


class LoadWeights(NamedTuple):
    """Every replica has budgeted its memory, so the weights may now take some."""


class AddRequest(NamedTuple):
    generation_id: int
    tokens: list[int]
    params: str  # See `pack_params`.
    seed: int
    start: tuple[Any, ...]  # An `AnswerStart`.
    client: int
    max_length: int  # Another replica may have less memory, and all must stop at the same length.
    images: ImageInputs | None  # See `pack_images`.
    num_known_states: int  # Rows that the client has, and so neither sends nor gets back.
    streams: bool
    waited: float  # Seconds since its arrival, since clocks differ between machines.


class AbortRequest(NamedTuple):
    generation_id: int


class Opened(NamedTuple):
    max_model_len: int


class Loading(NamedTuple):
    done: int
    total: int


class Ready(NamedTuple):
    max_model_len: int  # a GPU may turn out to have less room
    capacity: int
    num_kept_pages: int
    stats: EngineStats


class Warned(NamedTuple):
    text: str


class Fault(NamedTuple):
    """An exception, as much of it as the other side acts on. Not every exception can be pickled."""

    kind: type[Exception]
    text: str

    @classmethod
    def of(cls, error: Exception) -> "Fault":
        for kind in (LostRankError, ValueError, MemoryError, OSError):
            if isinstance(error, kind):
                return cls(kind, str(error))
        return cls(RuntimeError, f"{type(error).__name__}: {error}")

    def error(self) -> Exception:
        return self.kind(self.text)


class ReplicaOutput(NamedTuple):
    deltas: list[OutputDelta]  # See `pack_delta`.
    stats: EngineStats


class Pixels(NamedTuple):
    size: tuple[int, int]
    rgb: bytes


def pack_delta(delta: OutputDelta) -> OutputDelta:
    """In a form that can be pickled: hidden states as an array, and an error of another library as one of ours."""
    states: Any = None if delta.hidden_states is None else delta.hidden_states.numpy()
    error = delta.error
    if error is not None and not isinstance(error, InputError | ModelError):
        error = Fault.of(error).error()
    return delta if states is None and error is None else replace(delta, hidden_states=states, error=error)


def unpack_delta(delta: OutputDelta) -> OutputDelta:
    return delta if delta.hidden_states is None else replace(delta, hidden_states=torch.as_tensor(delta.hidden_states))


def pack_params(params: SamplingParams) -> str:
    """As text, since a replica could not import a subclass from the caller's script."""
    return json.dumps(asdict(params))


@lru_cache(maxsize=4)  # A request's prompts then share one object, which is checked and compiled once.
def unpack_params(text: str) -> SamplingParams:
    return SamplingParams(**json.loads(text))


def pack_images(images: ImageInputs) -> ImageInputs:
    """Files are read here, since a replica may be on another machine."""
    from outrider.text.images import open_image

    def packed(name: str, source: Any) -> Any:
        if type(source) is bytes or (type(source) is str and source.startswith("data:")):
            return source
        image = open_image(source, name)
        return Pixels(image.size, image.tobytes())

    sources = [(name, packed(name, source)) for name, source in images.sources]
    return replace(images, sources=sources)


def unpack_images(images: ImageInputs) -> ImageInputs:
    from PIL import Image

    sources = [(name, Image.frombytes("RGB", *s) if isinstance(s, Pixels) else s) for name, s in images.sources]
    return replace(images, sources=sources)


class Peer(Protocol):
    def put(self, message: Any, /) -> None: ...

    def get(self) -> Any: ...


class RankPeer:
    """A replica's or the client's process."""

    def __init__(self, group: ProcessGroup, rank: int) -> None:
        self._group, self._rank = group, rank

    def put(self, message: Any) -> None:
        self._group.send_object(message, self._rank, idle=True)

    def get(self) -> Any:
        return self._group.receive_object(self._rank)


class ThreadPeer:
    """Another thread of this process."""

    def __init__(self, other: "ThreadPeer | None" = None) -> None:
        self._sent: SimpleQueue[Any] = SimpleQueue() if other is None else other._received
        self._received: SimpleQueue[Any] = SimpleQueue() if other is None else other._sent

    def put(self, message: Any) -> None:
        self._sent.put(message)

    def get(self) -> Any:
        return self._received.get()


class Connection:
    """`deliver` is called on the link's own thread. Its last message is None, or a `Fault` if the peer is lost."""

    def __init__(self, peer: Peer, deliver: Callable[[Any], None]) -> None:
        self._peer, self._deliver = peer, deliver
        self._outbox: SimpleQueue[Any] = SimpleQueue()
        self.threads = [
            threading.Thread(target=self._repeat, args=(action,), name="outrider-link", daemon=True)
            for action in (self._send_one, self._receive_one)
        ]
        for thread in self.threads:
            thread.start()

    def send(self, message: object) -> None:
        self._outbox.put(message)

    def close(self) -> None:
        """The threads end once both sides have closed."""
        self._outbox.put(None)

    def _repeat(self, action: Callable[[], bool]) -> None:
        try:
            while action():  # a call for each message, so that none is kept while the thread sleeps
                pass
        except Exception as error:
            self._deliver(Fault.of(error))

    def _send_one(self) -> bool:
        message = self._outbox.get()
        with suppress(LostRankError):  # the other thread rank_stats it
            self._peer.put(message)
        return message is not None

    def _receive_one(self) -> bool:
        self._deliver(message := self._peer.get())
        return message is not None
