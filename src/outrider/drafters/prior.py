"""Reads and writes phrase priors, and indexes one for a tokenizer: in the background at first, then from a cache."""

import json
import logging
import lzma
import os
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from hashlib import sha256
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from outrider.files import atomic_path, cache_folder
from outrider.ops.native import core

TEXT_PATH = Path(__file__).parent / "data" / "prior.txt.xz"
SEPARATOR = "\f"

PRIOR_FILE = "prior.json.xz"  # what makes a folder a user's own prior

_FORMAT_VERSION = 1
_INDEX_VERSION = 1
_MAX_TOKENS = 2_000_000  # Each doubling adds only about 2% to tokens a step, and a small vocabulary needs many more.
_MAX_BYTES = 1 << 28  # of a user's prior, unpacked
_TEXTS_PER_CALL = 256
_BREAK = -1
_log = logging.getLogger("outrider")


class Encoder(Protocol):
    fingerprint: str
    vocab_size: int

    def encode_batch(self, texts: list[str]) -> list[list[int]]: ...


class OwnPrior(NamedTuple):
    folder: Path
    texts: list[str]


def write_prior(folder: Path, texts: Iterable[str]) -> None:
    with atomic_path(folder / PRIOR_FILE) as temporary:
        content = {"format_version": _FORMAT_VERSION, "texts": list(texts)}
        temporary.write_bytes(lzma.compress(json.dumps(content).encode()))


def read_prior(name: str) -> OwnPrior | None:
    """The prior in the folder of this name, or None if it is anything else."""
    path = Path(os.path.expanduser(name)) / PRIOR_FILE
    if not os.path.isfile(path):
        return None
    try:
        with lzma.open(path) as file:
            unpacked = file.read(_MAX_BYTES + 1)
        content = json.loads(unpacked) if len(unpacked) <= _MAX_BYTES else {}
        if (version := content["format_version"]) == _FORMAT_VERSION:
            if not isinstance(texts := content["texts"], list):
                raise TypeError
            SEPARATOR.join(texts).encode()  # raises unless each is valid text
            return OwnPrior(path.parent, texts)
    except (OSError, EOFError, lzma.LZMAError, ValueError, KeyError, TypeError, RecursionError):
        raise ValueError(
            f"drafter {name!r}: {path} is damaged, unreadable or too large; "
            "write it again with outrider train --method lookup"
        ) from None
    raise ValueError(f"drafter {name!r}: {path} has format version {version}, not {_FORMAT_VERSION}; upgrade Outrider")


def start_indexing(encoder: Encoder, own: OwnPrior | None = None) -> Future[Any]:
    """The index, or None if it cannot be built. The process waits for it at exit, so a short run fills the cache."""
    pool = ThreadPoolExecutor(1, thread_name_prefix="outrider-prior")
    future = pool.submit(_index_or_warn, encoder, own)
    pool.shutdown(wait=False)
    return future


def _index_or_warn(encoder: Encoder, own: OwnPrior | None) -> Any:
    try:
        return _index(encoder, own)
    except Exception as error:  # only speed depends on the prior
        _log.warning("drafting goes on without the phrase prior, which could not be indexed: %s", error)
        return None


def _index(encoder: Encoder, own: OwnPrior | None) -> Any:
    packed, texts = TEXT_PATH.read_bytes(), own.texts if own else []
    name = sha256(packed + encoder.fingerprint.encode() + SEPARATOR.join(texts).encode()).hexdigest()[:32]
    # The shared cache holds nothing from a user's own text.
    path = (own.folder / "index" if own else cache_folder() / "priors") / f"{name}.v{_INDEX_VERSION}.safetensors"
    with suppress(OSError, SafetensorError, KeyError, TypeError, ValueError):  # absent or damaged: build it again
        saved = load_file(path)
        return core.Prior(saved["tokens"], saved["places"], encoder.vocab_size)
    tokens = _tokenize([*texts, *lzma.decompress(packed).decode().split(SEPARATOR)], encoder)
    places = np.frombuffer(core.Prior.sort_places(tokens), dtype=np.int32)
    with suppress(OSError, SafetensorError):  # a cache that cannot be written costs only time
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_path(path) as temporary:
            save_file({"tokens": tokens, "places": places}, temporary)
    return core.Prior(tokens, places, encoder.vocab_size)


def _tokenize(texts: list[str], encoder: Encoder) -> np.ndarray:
    parts: list[np.ndarray] = []
    for start in range(0, len(texts), _TEXTS_PER_CALL):
        documents = encoder.encode_batch(texts[start : start + _TEXTS_PER_CALL])
        parts.append(np.fromiter(chain.from_iterable([*ids, _BREAK] for ids in documents), dtype=np.int32))
        if sum(map(len, parts)) >= _MAX_TOKENS:
            break
    return np.concatenate(parts)
