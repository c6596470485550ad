"""What the front and its replicas tell each other."""

import json
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from outrider.config import SamplingParams
from outrider.llm.updates import Status, Update
from outrider.parallel import LostRankError
from outrider.results import Logprob, Metrics
from outrider.text.processor import Pictures


class Load(NamedTuple):
    """Every replica has budgeted its memory, so the weights may now take some."""


class Add(NamedTuple):
    key: int
    tokens: list[int]
    params: str  # see `pack_params`
    max_length: int
    pictures: Pictures | None  # see `pack_pictures`
    num_known_states: int  # rows that the front has, and so neither sends nor gets back
    is_followed: bool  # whether each step is reported, or only the end
    waited: float  # seconds since its arrival, since clocks differ between machines


class Abort(NamedTuple):
    key: int


class Opened(NamedTuple):
    max_model_len: int


class Loading(NamedTuple):
    done: int
    total: int


class Ready(NamedTuple):
    max_model_len: int  # a GPU may turn out to have less room
    capacity: int
    num_kept_pages: int
    status: Status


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


class Rows(NamedTuple):
    """A float32 tensor."""

    shape: tuple[int, ...]
    data: bytearray

    @classmethod
    def of(cls, tensor: Tensor) -> "Rows":
        return cls(tuple(tensor.shape), bytearray(tensor.to("cpu", torch.float32).contiguous().numpy().data))

    def tensor(self) -> Tensor:
        return (torch.frombuffer(self.data, dtype=torch.float32) if self.data else torch.empty(0)).view(self.shape)


class Gain(NamedTuple):
    update: Update
    metrics: Metrics
    num_cached_tokens: int | None
    prompt_logprobs: list[dict[int, Logprob] | None] | None  # once, with the first token
    error: str | None
    states: Rows | None  # at the end


class News(NamedTuple):
    """Of one answer, or else why its generation was refused."""

    key: int
    content: Gain | Fault


class Report(NamedTuple):
    news: list[News]
    status: Status
    step_seconds: float


class Pixels(NamedTuple):
    size: tuple[int, int]
    rgb: bytes


def pack_params(params: SamplingParams, seed: int) -> str:
    """As text, since a replica could not import a subclass from the caller's script."""
    return json.dumps(asdict(params) | {"seed": seed})


def unpack_params(text: str) -> SamplingParams:
    return SamplingParams(**json.loads(text))


def pack_pictures(pictures: Pictures) -> Pictures:
    """Files are read here, since a replica may be on another machine."""
    from outrider.text.images import open_image

    def packed(name: str, source: Any) -> Any:
        if type(source) is bytes or (type(source) is str and source.startswith("data:")):
            return source
        image = open_image(source, name)
        return Pixels(image.size, image.tobytes())

    sources = [(name, packed(name, source)) for name, source in pictures.sources]
    return replace(pictures, sources=sources)


def unpack_pictures(pictures: Pictures) -> Pictures:
    from PIL import Image

    sources = [(name, Image.frombytes("RGB", *s) if isinstance(s, Pixels) else s) for name, s in pictures.sources]
    return replace(pictures, sources=sources)
