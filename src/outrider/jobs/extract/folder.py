"""The output folder: whose it is, and which of its shards can be trusted."""

import json
import logging
import os
import shutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any

from outrider.files import remove_leftovers, try_lock, write_json
from outrider.jobs.extract import dataset
from outrider.jobs.extract.shards import Shard, find_fault, write_shard

FORMAT_VERSION = 1
MANIFEST = "extraction.json"

_log = logging.getLogger("outrider")

_FORMAT = "outrider-hidden-states"
_REMEDY = "choose another --output, or add --overwrite"


class Folder:
    """Opening it locks it, and refuses another run's work unless `overwrite` is set. Nothing is written until `begin`.

    Attributes:
        done: The rows that have a sound shard.
    """

    def __init__(self, path: Path, contents: Mapping[str, Any], run: Mapping[str, Any], *, overwrite: bool) -> None:
        self.path, self.done = path, set[int]()
        self._shards = path / "hidden_states"
        self._manifest = {"format": _FORMAT, "format_version": FORMAT_VERSION, **contents}
        self._run = json.loads(json.dumps(run))
        # Options at None are left out, so that a new option does not orphan older shards.
        given = {name: value for name, value in self._run.items() if value is not None}
        self._run_id = sha256(json.dumps(given, sort_keys=True).encode()).hexdigest()[:16]
        self._overwrite = overwrite
        try:
            path.mkdir(parents=True, exist_ok=True)
            self._handle = os.open(path, os.O_RDONLY)
        except OSError as error:
            raise ValueError(f"--output cannot use {path} as a folder ({error.strerror}); choose another") from None
        try:
            if not try_lock(self._handle):
                raise ValueError(f"another run is writing {path}; wait for it, or choose another --output")
            self._check_owner()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        os.close(self._handle)

    def shard_path(self, row: int) -> Path:
        return self._shards / f"hs_{row}.safetensors"

    def take_up(self, num_rows: int, progress: Callable[[int, int], None]) -> None:
        """Read the shards that are there. A bad one is named, and left to be extracted again."""
        for name in (MANIFEST, *dataset.FILES, "hidden_states/hs_*.safetensors"):
            remove_leftovers(self.path / name)
        for row in range(0 if self._overwrite else num_rows):
            if os.path.lexists(path := self.shard_path(row)):
                if fault := find_fault(path, self._run_id):
                    _log.warning("%s %s, so it is extracted again", path, fault)
                else:
                    self.done.add(row)
                progress(row + 1, num_rows)

    def free_bytes(self) -> int:
        """Counting what `begin` will remove."""
        return shutil.disk_usage(self.path).free + sum(path.lstat().st_size for path in self._unwanted_shards())

    def begin(self) -> None:
        """Take the data set away until `finish`, so that a trainer cannot start on a part of it."""
        for path in (*(self.path / name for name in dataset.FILES), *self._unwanted_shards()):
            path.unlink(missing_ok=True)
        self._write_manifest({"complete": False})
        self._shards.mkdir(exist_ok=True)

    def add(self, row: int, shard: Shard) -> None:
        write_shard(self.shard_path(row), shard, self._run_id)
        self.done.add(row)

    def finish(self, summary: Mapping[str, Any]) -> None:
        self._write_manifest(summary)

    def _write_manifest(self, summary: Mapping[str, Any]) -> None:
        write_json(self.path / MANIFEST, {**self._manifest, **summary, "run": self._run})

    def _unwanted_shards(self) -> list[Path]:
        rows = ((path, path.stem.removeprefix("hs_")) for path in self._shards.glob("hs_*.safetensors"))
        return [path for path, row in rows if row.isdecimal() and int(row) not in self.done]

    def _check_owner(self) -> None:
        if not os.access(self.path, os.W_OK | os.X_OK):
            raise ValueError(f"--output names {self.path}, which is read-only; choose another folder")
        manifest, earlier = self.path / MANIFEST, None
        with suppress(FileNotFoundError, ValueError, RecursionError):
            earlier = json.loads(manifest.read_bytes())
        if not isinstance(earlier, dict) or earlier.get("format") != _FORMAT:
            taken = [name for name in (MANIFEST, *dataset.FILES, self._shards.name) if (self.path / name).exists()]
            # A shard names its run, so finished work outlives a lost or damaged manifest.
            if taken and not any(find_fault(path, self._run_id) is None for path in self._unwanted_shards()):
                raise ValueError(
                    f"{self.path} holds {taken[0]}, which this command did not write; choose another --output"
                )
        elif not self._overwrite:
            self._check_run(earlier)

    def _check_run(self, earlier: dict[str, Any]) -> None:
        if (version := earlier.get("format_version")) != FORMAT_VERSION:
            raise ValueError(
                f"{self.path} has format {version}, and this version of Outrider writes {FORMAT_VERSION}; {_REMEDY}"
            )
        run = earlier["run"] if isinstance(earlier.get("run"), dict) else {}
        changed = [name for name, value in self._run.items() if run.get(name) != value]
        if changed and self._unwanted_shards():
            raise ValueError(f"{self.path} belongs to an earlier run, which differs in {', '.join(changed)}; {_REMEDY}")
