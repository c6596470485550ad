"""Saves each request's hidden states to a file, as vLLM's ExampleHiddenStatesConnector does."""

import asyncio
import errno
import logging
import os
import tempfile
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save

from outrider.config.vllm import LAYERS_NAME, Extraction
from outrider.files import atomic_path, try_lock
from outrider.llm.input_processor import check_layers
from outrider.llm.llm_engine import LLMEngine
from outrider.llm.output_processor import Generation
from outrider.server.api_errors import ApiError
from outrider.server.protocol import GenerationRequest, KvTransferParams

_log = logging.getLogger("outrider")

_SUFFIX = ".safetensors"
_PATH_FIELD = "kv_transfer_params.hidden_states_path"


@dataclass(frozen=True)
class SaveRequest:
    """What to save of one request."""

    path: Path
    is_custom: bool
    with_answer: bool
    ignored: list[str]


class HiddenStateWriter:
    """Writes the files on its own threads. The constructor checks the layers and the folder, and needs no weights."""

    def __init__(self, llm: LLMEngine, settings: Extraction) -> None:
        check_layers(LAYERS_NAME, settings.layers, llm.input_processor.num_tapped_layers)
        try:
            settings.folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=settings.folder).close()
        except OSError as error:
            raise ValueError(
                f"kv_transfer_config: shared_storage_path {settings.folder} cannot be written ({error.strerror}); "
                "choose another folder"
            ) from None
        self._dtype, self._settings = llm.dtype, settings
        self._threads = ThreadPoolExecutor(settings.num_threads, "outrider-states")

    def check(self, body: GenerationRequest, num_prompts: int) -> SaveRequest:
        """Check what a request asks to have saved, and choose the file."""
        if body.n * num_prompts > 1:
            message = "a response names one file of hidden states, so ask for one answer to one prompt"
            raise ApiError(message, "n" if body.n > 1 else "prompt")
        params = body.kv_transfer_params or KvTransferParams()
        ignored = [f"kv_transfer_params.{key}" for key in params.model_extra or ()]
        custom = params.hidden_states_path
        if custom is not None and not self._settings.allows_custom_paths:
            custom, ignored = None, [_PATH_FIELD, *ignored]
        if custom is not None and (not custom.endswith(_SUFFIX) or "\0" in custom):
            raise ApiError(f"{_PATH_FIELD} must be the path of a {_SUFFIX} file", _PATH_FIELD)
        # The name is random. The request's id would not do, since a client can choose it.
        path = self._settings.folder / (custom or uuid.uuid4().hex + _SUFFIX)
        return SaveRequest(path, custom is not None, bool(params.include_output_tokens), ignored)

    async def save(self, request: SaveRequest, generation: Generation) -> None:
        """Write the states of a finished generation."""
        writing = self._threads.submit(self._write, request, generation)
        try:
            await asyncio.wrap_future(writing)
        except asyncio.CancelledError:
            if not request.is_custom:  # The client has left without learning the name, so it cannot remove the file.
                writing.add_done_callback(lambda _: self._threads.submit(_remove, request.path, _lock_of(request.path)))
            raise

    def close(self) -> None:
        self._threads.shutdown()

    def _write(self, request: SaveRequest, generation: Generation) -> None:
        data = self._serialised(generation, request.with_answer)
        try:
            request.path.parent.mkdir(parents=True, exist_ok=True)
            lock = _locked(_lock_of(request.path)) if self._settings.uses_locks else nullcontext()
            with lock, atomic_path(request.path) as temporary:
                temporary.write_bytes(data)  # through Python's own file, so that a full disk is an OSError
        except OSError as error:
            message = f"the hidden states could not be saved ({error.strerror})"
            is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
            if request.is_custom and not is_full:
                raise ApiError(f"{message}; choose another path", _PATH_FIELD) from None
            _log.warning("%s", message)
            raise ApiError(f"{message}; check the server's disk", status=507 if is_full else 500) from None

    def _serialised(self, generation: Generation, with_answer: bool) -> bytes:
        [output] = generation.result().outputs
        assert output.hidden_states is not None
        tokens = generation.prompt_token_ids + (output.token_ids[:-1] if with_answer else [])
        states = output.hidden_states[: len(tokens)].to(getattr(torch, self._dtype)).contiguous()
        if not states.isfinite().all():
            message = f"the hidden states are not finite in {self._dtype}; check the weights, or try --dtype float32"
            raise ApiError(message, status=500)
        return save({"token_ids": torch.tensor(tokens), "hidden_states": states})


def _lock_of(path: Path) -> Path:
    return path.with_name(path.name + ".lock")


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Hold a lock file. It is kept after a success, because vLLM's reader expects it to exist."""
    handle = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
    try:
        if not try_lock(handle):
            raise ApiError(f"{_PATH_FIELD} is locked; try again, or choose another", _PATH_FIELD, 409)
        try:
            yield
        except OSError:
            _remove(path)
            raise
    finally:
        os.close(handle)


def _remove(*paths: Path) -> None:
    for path in paths:
        with suppress(OSError):
            path.unlink()
