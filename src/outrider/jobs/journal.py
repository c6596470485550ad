"""The journal beside a batch's output, which lets a killed run resume.

It is JSON Lines: a header that describes the run, then the output's own lines in the order that they finished.
Once the output is written, only the header stays, with the output's digest, so that a repeat of the run is recognised.
"""

import hashlib
import json
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from outrider.files import atomic_path, check_destination
from outrider.jobs.manifest import RunManifest, parse_object

FORMAT_VERSION = 1

_REMEDY = "choose another --output, or add --overwrite"


def check_output(output: Path, prompts: Path) -> None:
    check_destination("--output", _journal_path(check_destination("--output", output, prompts)), prompts)


def _journal_path(output: Path) -> Path:
    return output.with_name(output.name + ".journal")


class Journal:
    """The file beside a batch's output that keeps finished answers, so that a killed run can resume.

    It is JSON Lines: the run manifest, then the output's own lines in the order that they finished. Once the output is
    written, only the manifest stays, with the output's digest, so that a repeat of the run is recognised. Opening a
    journal that holds another run's answers is refused, unless `overwrite` is set.

    Attributes:
        is_complete: The output already holds this run's answers, and there is nothing to do.
    """

    def __init__(self, output: Path, run: Mapping[str, Any], num_prompts: int, *, overwrite: bool) -> None:
        self._output = Path(os.path.realpath(output))
        self.path = _journal_path(self._output)
        self.is_complete = False
        self._manifest = RunManifest(self._output, run, FORMAT_VERSION, "outrider-journal")
        self._num_prompts = num_prompts
        self._offsets: dict[int, int] = {}
        self._file = self.path.open("a+b")
        try:
            self._manifest.lock(self._file)
            self._resume(overwrite)
        except BaseException:
            self._file.close()
            raise

    @property
    def done(self) -> Collection[int]:
        return self._offsets.keys()

    def add(self, lines: Mapping[int, str]) -> None:
        offset = self._file.seek(0, os.SEEK_END)
        offsets = {}
        for index, line in lines.items():
            offsets[index] = offset
            offset += self._file.write(line.encode())
        self._file.flush()
        os.fsync(self._file.fileno())
        self._offsets |= offsets

    def finish(self) -> None:
        """Write the output whole, and only then drop the answers from the journal."""
        with atomic_path(self._output) as temporary, temporary.open("wb") as written:
            for index in range(self._num_prompts):
                self._file.seek(self._offsets[index])
                written.write(self._file.readline())
        with atomic_path(self.path) as temporary:
            header = self._manifest.to_json() | {"output_sha256": _digest(self._output)}
            temporary.write_text(json.dumps(header) + "\n")
        self.is_complete = True

    def close(self) -> None:
        if not self._offsets and not self.is_complete:
            self.path.unlink(missing_ok=True)
        self._file.close()

    def _resume(self, overwrite: bool) -> None:
        self._file.seek(0)
        first = self._file.readline()
        header = self._manifest.parse(first)
        has_output = self._output.exists() and self._output.stat().st_size > 0
        has_answers = bool(self._file.peek(1))
        conflict = self._conflict(header) if first else None
        if conflict is None and has_answers:
            self._read_answers()
        if not overwrite:
            if conflict and (has_output or has_answers or not header):
                raise ValueError(f"{conflict}; {_REMEDY}")
            # An output is expected if the journal has all the answers: the run was killed in the middle of `finish`.
            if has_output and len(self._offsets) < self._num_prompts:
                if header.get("output_sha256") != _digest(self._output):
                    if not first:
                        self.path.unlink()
                    raise ValueError(f"{self._output} exists, and is not what this run wrote; {_REMEDY}")
                self.is_complete = True
                return
        if not self._offsets:
            self._file.truncate(0)
            self._file.write(json.dumps(self._manifest.to_json()).encode() + b"\n")
            self._file.flush()

    def _conflict(self, header: dict[str, Any]) -> str | None:
        if not isinstance(header.get("run"), dict):
            return f"{self.path} exists, and is not a journal"
        return self._manifest.version_conflict(header, self.path) or self._manifest.run_conflict(header)

    def _read_answers(self) -> None:
        """Index the whole lines. A damaged line is answered again, and one that a kill cut short is removed."""
        offset = self._file.tell()
        while (line := self._file.readline()).endswith(b"\n"):
            index = parse_object(line).get("index")
            if type(index) is int and 0 <= index < self._num_prompts:
                self._offsets[index] = offset
            offset += len(line)
        self._file.truncate(offset)


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
