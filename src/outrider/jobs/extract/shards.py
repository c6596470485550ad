"""One sample's file. Its metadata holds all that the data set needs of it, so the shards are also the journal."""

import json
import zlib
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from outrider.files import atomic_path
from outrider.jobs.extract.samples import Spans


@dataclass(frozen=True)
class Shard:
    token_ids: Tensor  # [tokens] int64
    hidden_states: Tensor  # [tokens, layers, hidden]
    spans: Spans
    unfinished: bool  # whether the model's answer ran into a length limit


def write_shard(path: Path, shard: Shard, run_id: str) -> None:
    tensors = {"token_ids": shard.token_ids, "hidden_states": shard.hidden_states}
    notes = json.dumps({"run": run_id, "file": path.name, "spans": shard.spans, "unfinished": shard.unfinished})
    with atomic_path(path) as temporary:
        # Through Python's own file, so that a full disk is an OSError.
        temporary.write_bytes(save(tensors, {"outrider": notes, "crc32": _checksum(tensors, notes)}))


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
    notes = json.loads(metadata["outrider"])
    return None if (notes["run"], notes["file"]) == (run_id, path.name) else "belongs to another row or run"


def read_labels(path: Path) -> tuple[list[int], Spans, bool]:
    """A sound shard's `token_ids`, `spans` and `unfinished`, without its states."""
    with safe_open(path, "pt") as file:
        notes = json.loads(file.metadata()["outrider"])
        return file.get_tensor("token_ids").tolist(), notes["spans"], notes["unfinished"]


def _checksum(tensors: dict[str, Tensor], notes: str) -> str:
    crc = zlib.crc32(notes.encode())
    for tensor in tensors.values():
        crc = zlib.crc32(f"{tensor.dtype} {list(tensor.shape)}".encode(), crc)
        crc = zlib.crc32(tensor.flatten().view(torch.uint8).numpy().data, crc)
    return f"{crc:08x}"
