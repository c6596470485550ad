"""The files that `datasets.load_from_disk` reads, and the token counts that choose a draft vocabulary."""

import io
import json
from collections import Counter
from collections.abc import Iterable
from hashlib import sha256
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa  # type: ignore[import-untyped, unused-ignore]
import torch

from outrider.files import atomic_path, write_json
from outrider.jobs.extract.samples import Spans

_TABLE = "data-00000-of-00001.arrow"
FILES = ("state.json", "dataset_info.json", _TABLE, "token_freq.pt")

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


def write_dataset(folder: Path, rows: Iterable[tuple[list[int], Spans]]) -> None:
    """`state.json` comes last, because the folder does not load without it."""
    counts, digest, remaining = Counter[int](), sha256(), iter(rows)
    with atomic_path(folder / _TABLE) as path, path.open("wb") as file, pa.ipc.new_stream(file, _SCHEMA) as stream:
        while batch := list(islice(remaining, _ROWS_PER_BATCH)):
            stream.write_batch(pa.RecordBatch.from_pylist([_record(*row) for row in batch], _SCHEMA))
            counts.update(token for tokens, spans in batch for start, end in spans for token in tokens[start:end])
            digest.update(json.dumps(batch).encode())
    torch.save(dict(sorted(counts.items())), pickled := io.BytesIO())  # to a file, it would hide a full disk's errno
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
