"""The journal beside a batch's output, which lets a killed run resume.

It is JSON Lines: a header that describes the run, then the output's own lines in the order that they finished.
Once the output is written, only the header stays, with the output's digest, so that a repeat of the run is recognised.
"""

import hashlib
import json
import os
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from outrider.files import atomic_path, check_destination, try_lock

FORMAT_VERSION = 1

_FORMAT = "outrider-journal"
_REMEDY = "choose another --output, or add --overwrite"


def check_output(output: Path, prompts: Path) -> None:
    check_destination("--output", _journal_path(check_destination("--output", output, prompts)), prompts)


def _journal_path(output: Path) -> Path:
    return output.with_name(output.name + ".journal")


class Journal:
    """Opening it takes up the same run's answers. Another run's are refused, or with `overwrite` given up.

    Attributes:
        is_complete: The output already holds this run's answers, and there is nothing to do.
    """

    def __init__(self, output: Path, run: Mapping[str, Any], num_prompts: int, *, overwrite: bool) -> None:
        self._output = Path(os.path.realpath(output))
        self.path = _journal_path(self._output)
        self.is_complete = False
        self._header = {"format": _FORMAT, "format_version": FORMAT_VERSION, "run": json.loads(json.dumps(run))}
        self._num_prompts = num_prompts
        self._offsets: dict[int, int] = {}
        self._file = self.path.open("a+b")
        try:
            if not try_lock(self._file):
                raise ValueError(f"another run is writing {self._output}; wait for it, or choose another --output")
            self._take_up(overwrite)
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
            temporary.write_text(json.dumps(self._header | {"output_sha256": _digest(self._output)}) + "\n")
        self.is_complete = True

    def close(self) -> None:
        if not self._offsets and not self.is_complete:
            self.path.unlink(missing_ok=True)
        self._file.close()

    def _take_up(self, overwrite: bool) -> None:
        self._file.seek(0)
        first = self._file.readline()
        header = _parse(first)
        has_output = self._output.exists() and self._output.stat().st_size > 0
        has_answers = bool(self._file.peek(1))
        conflict = self._conflict(header) if first else None
        if conflict is None and has_answers:
            self._read_answers()
        if not overwrite:
            if conflict and (has_output or has_answers or header.get("format") != _FORMAT):
                raise ValueError(f"{conflict}; {_REMEDY}")
            # With all the answers in the journal, the run was killed between the two steps of `finish`.
            if has_output and len(self._offsets) < self._num_prompts:
                if header.get("output_sha256") != _digest(self._output):
                    if not first:
                        self.path.unlink()
                    raise ValueError(f"{self._output} exists, and is not what this run wrote; {_REMEDY}")
                self.is_complete = True
                return
        if not self._offsets:
            self._file.truncate(0)
            self._file.write(json.dumps(self._header).encode() + b"\n")
            self._file.flush()

    def _conflict(self, header: dict[str, Any]) -> str | None:
        if header.get("format") != _FORMAT or not isinstance(header.get("run"), dict):
            return f"{self.path} exists, and is not a journal"
        if (version := header.get("format_version")) != FORMAT_VERSION:
            return f"{self.path} has format {version}, and this version of Outrider reads format {FORMAT_VERSION}"
        changed = [name for name, value in self._header["run"].items() if header["run"].get(name) != value]
        if changed:
            return f"{self._output} belongs to an earlier run, which differs in {', '.join(changed)}"
        return None

    def _read_answers(self) -> None:
        """Index the whole lines. A damaged line is answered again, and one that a kill cut short is removed."""
        offset = self._file.tell()
        while (line := self._file.readline()).endswith(b"\n"):
            index = _parse(line).get("index")
            if type(index) is int and 0 <= index < self._num_prompts:
                self._offsets[index] = offset
            offset += len(line)
        self._file.truncate(offset)


def _parse(line: bytes) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(line), dict):
            return value
    return {}


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
