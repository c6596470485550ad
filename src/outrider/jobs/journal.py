"""A batch's journal, from which a stopped run resumes and the output file is written."""

import hashlib
import json
import os
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from outrider.files import atomic_path, check_destination, remove_leftovers
from outrider.jobs.answer_formats import AnswerFormat, JsonLinesFormat
from outrider.jobs.manifest import RunManifest, parse_object

FORMAT_VERSION = 1

_FORMAT_NAME = "outrider-journal"
_REMEDY = "choose another --output, or add --overwrite"


class Journal:
    """The file beside a batch's output that keeps finished answers, so that a killed run can resume.

    It is JSON Lines: the run manifest, then the records in the order that they finished. Once the output is
    written, only the manifest stays, with the output's digest, so that a repeat of the run is recognised. Opening a
    journal that holds another run's answers is refused, unless `overwrite` is set. `form` matters only
    when the output is written, so an unfinished run may resume in another.

    Attributes:
        is_complete: The output already holds this run's answers, and there is nothing to do.
    """

    def __init__(
        self,
        output: Path,
        run: Mapping[str, Any],
        num_prompts: int,
        *,
        overwrite: bool,
        form: AnswerFormat | None = None,
    ) -> None:
        self._form = form or JsonLinesFormat()
        self._output = Path(os.path.realpath(output))
        self.path = _journal_path(self._output)
        self.is_complete = False
        self._manifest = RunManifest(self._output, run, FORMAT_VERSION, _FORMAT_NAME)
        self._num_prompts = num_prompts
        self._offsets: dict[int, int] = {}
        self._file = self.path.open("a+b")
        try:
            self._manifest.lock(self._file)
            remove_leftovers(self._output)
            remove_leftovers(self.path)
            self._resume(overwrite)
        except BaseException:
            self._close_file()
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
        form = self._form
        with (
            atomic_path(self._output) as temporary,
            temporary.open("w", encoding=form.encoding, errors="backslashreplace", newline="") as written,
        ):
            written.write(form.header)
            for index in range(self._num_prompts):
                self._file.seek(self._offsets[index])
                written.write(form.render(index, self._file.readline().decode()))
        with atomic_path(self.path) as temporary:
            header = self._manifest.to_json() | {"output_sha256": _digest(self._output), "output": form.identity}
            temporary.write_text(json.dumps(header) + "\n")
        self.is_complete = True

    def close(self) -> None:
        if not self._offsets and not self.is_complete:
            self.path.unlink(missing_ok=True)
        self._close_file()

    def _close_file(self) -> None:
        with suppress(OSError):  # Every answer that counts as kept is flushed. What a full disk refused fails again.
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
                self._check_form(header)
                self.is_complete = True
                return
        if not self._offsets:
            self._begin()

    def _begin(self) -> None:
        try:
            self._file.truncate(0)
            self._file.write(json.dumps(self._manifest.to_json()).encode() + b"\n")
            self._file.flush()
        except OSError:
            self.path.unlink(missing_ok=True)  # The next run would take half a manifest for someone else's file.
            raise

    def _check_form(self, header: dict[str, Any]) -> None:
        """Refuse a finished output that has these answers in another form. Older journals do not record theirs."""
        stored = header["output"] if isinstance(header.get("output"), dict) else {"--output-format": "jsonl"}
        for name, value in self._form.identity.items():
            if stored.get(name, value) != value:
                raise ValueError(f"{self._output} belongs to an earlier run, which differs in {name}; {_REMEDY}")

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


def holds_run(output: Path, run: Mapping[str, Any], *, finished: bool) -> bool:
    """Whether the output's journal holds answers of this run. A run that has ended counts only with `finished`."""
    manifest = RunManifest(output, run, FORMAT_VERSION, _FORMAT_NAME)
    with suppress(FileNotFoundError), _journal_path(Path(os.path.realpath(output))).open("rb") as file:
        header = manifest.parse(file.readline())
        has_answers = bool(file.peek(1)) or (finished and "output_sha256" in header)
        return has_answers and manifest.run_conflict(header) is None
    return False


def check_output(output: Path, prompts: Path) -> None:
    check_destination("--output", _journal_path(check_destination("--output", output, prompts)), prompts)


def _journal_path(output: Path) -> Path:
    return output.with_name(output.name + ".journal")
