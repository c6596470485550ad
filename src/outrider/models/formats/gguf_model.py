"""Opens a GGUF model as a checkpoint: choosing the file, and writing its config and tokenizer into the cache folder."""

import json
import logging
import math
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from typing import Any

import gguf

from outrider.files import cache_folder
from outrider.models.formats import gguf_tokenizer
from outrider.models.formats.gguf_config import Settings, read_config
from outrider.models.formats.gguf_file import GgufFile, read_gguf
from outrider.models.formats.gguf_tensors import map_tensors
from outrider.models.gguf_names import mtp_file

_log = logging.getLogger("outrider")


class GgufModel:
    """A GGUF file, described as the model that it was converted from.

    Attributes:
        folder: Holds the config and the tokenizer's files, as a model's folder would.
        why_no_tokenizer: If those files are missing, the reason, as the end of a sentence about the file.
    """

    def __init__(self, path: Path) -> None:
        self.file = _with_mtp_beside(read_gguf(path))
        with self._understood():
            self.why_no_tokenizer = gguf_tokenizer.why_unusable(self.file.settings)
            key = sha256(b"".join(code.read_bytes() for code in sorted(Path(__file__).parent.glob("gguf_*.py"))))
            self.folder = cache_folder() / "gguf" / f"{self.file.digest[:32]}-{key.hexdigest()[:8]}"
            if not self.folder.is_dir():
                self._write_folder()

    @cached_property
    def config(self) -> dict[str, Any]:
        settings = self.file.settings
        ids = {"eos_token_id": gguf_tokenizer.stop_token_ids(settings) or None, "bos_token_id": None}
        with self._understood():
            return read_config(Settings(self.file)) | ids

    def tensors(self) -> dict[str, Any]:
        with self._understood():
            return map_tensors(self.file, self.config)

    @property
    def type_name(self) -> str:
        """Such as Q4_K_M: what the file calls its mix of types, or else the type of most of its bytes."""
        with suppress(ValueError, KeyError, TypeError):
            return gguf.LlamaFileType(self.file.settings["general.file_type"]).name.partition("_")[2] or "F32"
        return max(self.file.tensors.values(), key=lambda tensor: tensor.stored.num_bytes).kind

    @property
    def bits_per_weight(self) -> float:
        """Once loaded."""
        counts = [(math.prod(tensor.shape), tensor) for tensor in self.file.tensors.values()]
        total = sum(count * 8.25 if tensor.is_widened else 8.2 * tensor.stored.num_bytes for count, tensor in counts)
        return total / max(sum(count for count, _ in counts), 1)

    @property
    def table_bits(self) -> float | None:
        """Of the embedding table, which stays as it is stored."""
        table = self.file.tensors.get("token_embd.weight")
        return 8 * table.stored.num_bytes / math.prod(table.shape) if table else None

    def warn_of_widening(self) -> None:
        if widened := [tensor for tensor in self.file.tensors.values() if tensor.is_widened]:
            _log.warning(
                "there is no kernel for %s, so those tensors are widened to int8: they take %.2f GB and not %.2f",
                ", ".join(sorted({tensor.kind for tensor in widened})),
                sum(math.prod(tensor.shape) for tensor in widened) * 8.25 / 8e9,
                sum(tensor.stored.num_bytes for tensor in widened) / 1e9,
            )

    def _write_folder(self) -> None:
        settings = self.file.settings
        files = {} if self.why_no_tokenizer else gguf_tokenizer.tokenizer_files(settings)
        with suppress(ValueError):  # A vocabulary alone still serves as a tokenizer. A model meets the error later.
            files["config.json"] = json.dumps(self.config)
        sampling = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
        defaults = {
            name: round(settings[key], 6)
            for name, end in sampling.items()
            if (key := f"general.sampling.{end}") in settings
        }
        files["generation_config.json"] = json.dumps(defaults)
        try:
            self.folder.parent.mkdir(parents=True, exist_ok=True)
            unfinished = Path(tempfile.mkdtemp(dir=self.folder.parent))
        except OSError:  # Without a cache, the next start is only slower.
            unfinished = Path(tempfile.mkdtemp())
            self.folder = unfinished / self.folder.name
            unfinished, _ = self.folder, weakref.finalize(self, shutil.rmtree, unfinished, ignore_errors=True)
        for name, text in files.items():
            (unfinished / name).parent.mkdir(parents=True, exist_ok=True)
            (unfinished / name).write_text(text, encoding="utf-8")
        try:
            unfinished.rename(self.folder)
        except OSError:  # Another process was first.
            shutil.rmtree(unfinished, ignore_errors=True)

    @contextmanager
    def _understood(self) -> Iterator[None]:
        """A file can be whole and still hold settings of any type and size."""
        try:
            yield
        except Exception as error:  # `tokenizers` raises the bare class
            if isinstance(error, OSError | MemoryError) or str(self.file.path) in str(error):
                raise
            cause = f"{type(error).__name__}: {str(error)[:200]}"
            raise ValueError(
                f"{self.file.path} has settings or tensors that do not fit together ({cause}); convert the model again"
            ) from None


def _with_mtp_beside(file: GgufFile) -> GgufFile:
    """The model with the MTP layers of a file beside it, which the converter names with "mtp-" in front."""
    side = Path(mtp_file(str(file.path)))
    if not side.is_file() or any(".nextn." in name for name in file.tensors):
        return file
    extra = read_gguf(side)
    counts = {
        key: value for key, value in extra.settings.items() if key.endswith((".block_count", ".nextn_predict_layers"))
    }
    digest = sha256((file.digest + extra.digest).encode()).hexdigest()
    return replace(file, settings=file.settings | counts, tensors=extra.tensors | file.tensors, digest=digest)
