"""An extraction's output folder: a shard for each sample, and the index that `datasets.load_from_disk` reads."""

import io
import json
import logging
import os
import shutil
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa  # type: ignore[import-untyped, unused-ignore]
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from outrider.files import atomic_path, remove_leftovers, write_json
from outrider.jobs.manifest import RunManifest

Spans = list[tuple[int, int]]  # The ranges of positions that the loss covers.

_TABLE = "data-00000-of-00001.arrow"
DATASET_FILES = ("state.json", "dataset_info.json", _TABLE, "token_freq.pt")

_ROWS_PER_BATCH = 256
_FEATURES = {
    "input_ids": {"feature": {"dtype": "int32", "_type": "Value"}, "_type": "List"},
    "loss_mask": {"feature": {"dtype": "int64", "_type": "Value"}, "_type": "List"},
    "seq_len": {"dtype": "int64", "_type": "Value"},
}
_SCHEMA = pa.schema(
    [("input_ids", pa.list_(pa.int32())), ("loss_mask", pa.list_(pa.int64())), ("seq_len", pa.int64())],
    metadata={"huggingface": json.dumps({"info": {"features": _FEATURES}})},
)

FORMAT_VERSION = 1
MANIFEST = "extraction.json"

_log = logging.getLogger("outrider")

_REMEDY = "choose another --output, or add --overwrite"


@dataclass(frozen=True)
class Shard:
    token_ids: Tensor  # [tokens] int64
    hidden_states: Tensor  # [tokens, layers, hidden]
    spans: Spans
    unfinished: bool  # whether the model's answer ran into a length limit


def write_shard(path: Path, shard: Shard, run_id: str) -> None:
    tensors = {"token_ids": shard.token_ids, "hidden_states": shard.hidden_states}
    labels = json.dumps({"run": run_id, "file": path.name, "spans": shard.spans, "unfinished": shard.unfinished})
    with atomic_path(path) as temporary:
        # Python writes the file and not safetensors, so that a full disk raises OSError.
        temporary.write_bytes(save(tensors, {"outrider": labels, "crc32": _checksum(tensors, labels)}))


def find_fault(path: Path, run_id: str) -> str | None:
    """What is wrong with a shard, if anything is."""
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            tensors = {name: file.get_tensor(name) for name in ("token_ids", "hidden_states")}
    except SafetensorError:
        return "is cut short or damaged"
    except OSError:
        return "cannot be read"
    if not tensors["hidden_states"].isfinite().all():
        return "holds NaN or infinite values"
    if metadata.get("crc32") != _checksum(tensors, metadata.get("outrider", "")):
        return "does not match its checksum"
    labels = json.loads(metadata["outrider"])
    return None if (labels["run"], labels["file"]) == (run_id, path.name) else "belongs to another row or run"


def read_labels(path: Path) -> tuple[list[int], Spans, bool]:
    """Read a checked shard's `token_ids`, `spans` and `unfinished`, without its states."""
    with safe_open(path, "pt") as file:
        labels = json.loads(file.metadata()["outrider"])
        return file.get_tensor("token_ids").tolist(), labels["spans"], labels["unfinished"]


def _checksum(tensors: dict[str, Tensor], labels: str) -> str:
    crc = zlib.crc32(labels.encode())
    for tensor in tensors.values():
        crc = zlib.crc32(f"{tensor.dtype} {list(tensor.shape)}".encode(), crc)
        crc = zlib.crc32(tensor.flatten().view(torch.uint8).numpy().data, crc)
    return f"{crc:08x}"


def write_dataset(folder: Path, rows: Iterable[tuple[list[int], Spans]]) -> None:
    """Write the index of the shards. `state.json` comes last, because the folder does not load without it."""
    counts, digest, remaining = Counter[int](), sha256(), iter(rows)
    with atomic_path(folder / _TABLE) as path, path.open("wb") as file, pa.ipc.new_stream(file, _SCHEMA) as stream:
        while batch := list(islice(remaining, _ROWS_PER_BATCH)):
            stream.write_batch(pa.RecordBatch.from_pylist([_record(*row) for row in batch], _SCHEMA))
            counts.update(token for tokens, spans in batch for start, end in spans for token in tokens[start:end])
            digest.update(json.dumps(batch).encode())
    torch.save(dict(sorted(counts.items())), pickled := io.BytesIO())  # On a file, it would hide a full disk.
    with atomic_path(folder / "token_freq.pt") as path:
        path.write_bytes(pickled.getvalue())
    write_json(
        folder / "dataset_info.json",
        {"citation": "", "description": "", "features": _FEATURES, "homepage": "", "license": ""},
    )
    state: dict[str, Any] = {
        "_data_files": [{"filename": _TABLE}],
        "_fingerprint": digest.hexdigest()[:16],
        "_format_columns": None,
        "_format_kwargs": {},
        "_format_type": "torch",
        "_output_all_columns": False,
        "_split": None,
    }
    write_json(folder / "state.json", state)


def _record(tokens: list[int], spans: Spans) -> dict[str, Any]:
    mask = [0] * len(tokens)
    for start, end in spans:
        mask[start:end] = [1] * (end - start)
    return {"input_ids": tokens, "loss_mask": mask, "seq_len": len(tokens)}


class ExtractFolder:
    """Opening it locks it, and refuses another run's work unless `overwrite` is set. Nothing is written until `begin`.

    Attributes:
        done: The rows that have a valid shard.
    """

    def __init__(self, path: Path, contents: Mapping[str, Any], run: Mapping[str, Any], *, overwrite: bool) -> None:
        self.path, self.done = path, set[int]()
        self._shards = path / "hidden_states"
        self._contents, self._manifest = contents, RunManifest(path, run, FORMAT_VERSION, "outrider-hidden-states")
        # Each shard holds this id. Options at None are left out, so that a new option does not invalidate old shards.
        given = {name: value for name, value in self._manifest.run.items() if value is not None}
        self._run_id = sha256(json.dumps(given, sort_keys=True).encode()).hexdigest()[:16]
        self._overwrite = overwrite
        try:
            path.mkdir(parents=True, exist_ok=True)
            self._handle = os.open(path, os.O_RDONLY)
        except OSError as error:
            raise ValueError(f"--output cannot use {path} as a folder ({error.strerror}); choose another") from None
        try:
            self._manifest.lock(self._handle)
            self._check_owner()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        os.close(self._handle)

    def shard_path(self, row: int) -> Path:
        return self._shards / f"hs_{row}.safetensors"

    def check_shards(self, num_rows: int, progress: Callable[[int, int], None]) -> None:
        """Add the valid shards to `done`. A bad one gets a warning, and is extracted again."""
        for name in (MANIFEST, *DATASET_FILES, "hidden_states/hs_*.safetensors"):
            remove_leftovers(self.path / name, is_pattern=True)
        for row in range(0 if self._overwrite else num_rows):
            if os.path.lexists(path := self.shard_path(row)):
                if fault := find_fault(path, self._run_id):
                    _log.warning("%s %s, so it is extracted again", path, fault)
                else:
                    self.done.add(row)
                progress(row + 1, num_rows)

    def free_bytes(self) -> int:
        """The free space on the disk, including what `begin` will remove."""
        return shutil.disk_usage(self.path).free + sum(path.lstat().st_size for path in self._unwanted_shards())

    def begin(self) -> None:
        """Remove stale shards, and the index until the job ends, so that a trainer cannot start on a part of it."""
        for path in (*(self.path / name for name in DATASET_FILES), *self._unwanted_shards()):
            path.unlink(missing_ok=True)
        self.write_manifest({"complete": False})
        self._shards.mkdir(exist_ok=True)

    def add(self, row: int, shard: Shard) -> None:
        write_shard(self.shard_path(row), shard, self._run_id)
        self.done.add(row)

    def write_manifest(self, summary: Mapping[str, Any]) -> None:
        write_json(self.path / MANIFEST, self._manifest.to_json(**self._contents, **summary))

    def _unwanted_shards(self) -> list[Path]:
        rows = ((path, path.stem.removeprefix("hs_")) for path in self._shards.glob("hs_*.safetensors"))
        return [path for path, row in rows if row.isdecimal() and int(row) not in self.done]

    def _check_owner(self) -> None:
        if not os.access(self.path, os.W_OK | os.X_OK):
            raise ValueError(f"--output names {self.path}, which is read-only; choose another folder")
        stored = {}
        with suppress(FileNotFoundError):
            stored = self._manifest.parse((self.path / MANIFEST).read_bytes())
        if not stored:
            taken = [name for name in (MANIFEST, *DATASET_FILES, self._shards.name) if (self.path / name).exists()]
            # A shard holds its run's id, so the folder is still recognised if its manifest is lost or damaged.
            if taken and not any(find_fault(path, self._run_id) is None for path in self._unwanted_shards()):
                raise ValueError(
                    f"{self.path} holds {taken[0]}, which this command did not write; choose another --output"
                )
        elif not self._overwrite:
            conflict = self._manifest.version_conflict(stored, self.path)
            if not conflict and self._unwanted_shards():  # Another run that left no shard has nothing to lose.
                conflict = self._manifest.run_conflict(stored)
            if conflict:
                raise ValueError(f"{conflict}; {_REMEDY}")
