"""The batch job, which answers a file of prompts with one JSON line each.

Answers go to a `Sink`: `OrderedLines` for standard output, or a `Journal` for an output file, which can be resumed.
"""

import hashlib
import json
import os
from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Any, Protocol

from outrider.config import SamplingParams
from outrider.files import atomic_path, check_destination
from outrider.jobs.manifest import RunManifest, parse_object
from outrider.jobs.prompts import Template
from outrider.jobs.rows import RemoteEngines, RowSteps, run_rows
from outrider.outputs import CompletionOutput, Logprob, RequestOutput
from outrider.text.prompt_files import PromptRow

if TYPE_CHECKING:
    from outrider.llm.llm_engine import LLMEngine
    from outrider.llm.output_processor import Generation
    from outrider.text.image_processor import ImageInputs

FORMAT_VERSION = 1  # Of the journal.

_REMEDY = "choose another --output, or add --overwrite"


class Sink(Protocol):
    """Takes answers in the order that they finish, and delivers them in the order of their prompts."""

    @property
    def done(self) -> Collection[int]:
        """The indices of the prompts that are answered. It grows as they are."""

    def add(self, lines: Mapping[int, str]) -> None:
        """Keep these JSON lines, by index."""

    def finish(self) -> None:
        """Called once every prompt is answered."""


@dataclass
class BatchTotals:
    """What this process has generated. Answers that an earlier run left in the journal are not counted."""

    num_answers: int = 0
    num_tokens: int = 0
    num_steps: int = 0
    num_at_max_tokens: int = 0
    num_at_context_limit: int = 0
    seconds: float = 0.0

    def add(self, other: "BatchTotals") -> None:
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + value)


@dataclass(frozen=True)
class AnswerLine:
    line: str
    totals: BatchTotals


@dataclass(frozen=True)
class AnswerTask:
    """Answers one prompt. Remote engines get token ids and not text, because a chat template can insert the date."""

    params: SamplingParams

    def concurrency(self, llm: "LLMEngine") -> int:
        return 2 * llm.options.max_num_seqs * llm.options.data_parallel_size

    def process(
        self, llm: "LLMEngine", index: int, row: tuple[list[int], "ImageInputs | None"]
    ) -> RowSteps[AnswerLine]:
        generation = llm.prepare({"prompt_token_ids": row[0]}, self.params)
        generation.images = row[1]
        return (yield from _answer_row(llm, index, generation))


class BatchJob:
    """Answers a file of prompts. The constructor checks every row, which needs no weights."""

    def __init__(
        self, llm: "LLMEngine", source: Path, rows: Sequence[PromptRow], template: Template, params: SamplingParams
    ) -> None:
        self.totals = BatchTotals()
        self._llm, self._source, self._rows, self._params = llm, source, rows, params
        generations = template.prepare_rows(llm, source, rows, params)
        self.image_digests = b"".join(one.images.digest for one in generations if one.images)
        self._pending = dict(enumerate(generations))

    def run(self, sink: Sink, engines: RemoteEngines | None = None) -> Generator[None, None, None]:
        """Answer the prompts that `sink` lacks. Yields after each step, when all that has finished is in the sink."""
        started = perf_counter()
        with closing(self._start(sink, engines)) as steps:
            for results in steps:
                lines, failure = {}, None
                for index, result in results.items():
                    if isinstance(result, ValueError):
                        failure = f"{self._source}, line {self._rows[index].line}: {result}"
                    else:
                        lines[index] = result.line
                        self.totals.add(result.totals)
                if lines:
                    sink.add(lines)
                if failure:
                    raise ValueError(failure)
                self.totals.seconds = perf_counter() - started if engines is None else engines.seconds
                yield

    def _start(
        self, sink: Sink, engines: RemoteEngines | None
    ) -> Generator[dict[int, AnswerLine | ValueError], None, None]:
        llm, task, pending = self._llm, AnswerTask(self._params), self._pending
        missing = [index for index in pending if index not in sink.done]
        if engines is not None:
            return engines.map(task, {i: (pending[i].prompt_token_ids, pending[i].images) for i in missing})
        # Each generation is popped, so that a finished answer does not stay in memory.
        return run_rows(llm, ((i, _answer_row(llm, i, pending.pop(i))) for i in missing), task.concurrency(llm))


def _answer_row(llm: "LLMEngine", index: int, generation: "Generation") -> RowSteps[AnswerLine]:
    yield generation
    result, totals = generation.result(), BatchTotals()
    for output in result.outputs:
        totals.num_answers += 1
        totals.num_tokens += len(output.token_ids)
        totals.num_steps += output.metrics.num_steps
        if output.finish_reason != "length":
            continue
        if len(result.prompt_token_ids) + len(output.token_ids) >= llm.max_model_len:
            totals.num_at_context_limit += 1
        else:
            totals.num_at_max_tokens += 1
    return AnswerLine(json.dumps(to_record(index, result)) + "\n", totals)


def needs_record(params: SamplingParams) -> bool:
    """Whether these options ask for more than the text of one answer."""
    return params.n > 1 or params.logprobs is not None or params.prompt_logprobs is not None or params.trace


def to_record(index: int, result: RequestOutput) -> dict[str, Any]:
    """The first answer's fields are at the top level. With several answers, `outputs` lists them all."""
    record = {"index": index, **_answer_fields(result.outputs[0])}
    if result.prompt_logprobs is not None:
        record["prompt_token_ids"] = result.prompt_token_ids
        record["prompt_logprobs"] = [_logprobs(entry) if entry else None for entry in result.prompt_logprobs]
    if len(result.outputs) > 1:
        record["outputs"] = [_answer_fields(output) for output in result.outputs]
    return record


def _answer_fields(output: CompletionOutput) -> dict[str, Any]:
    fields: dict[str, Any] = {
        "text": output.text,
        "token_ids": output.token_ids,
        "finish_reason": output.finish_reason,
        "stop_reason": output.stop_reason,
        "metrics": asdict(output.metrics),
    }
    if output.logprobs is not None:
        fields["logprobs"] = [_logprobs(entry) for entry in output.logprobs]
        fields["cumulative_logprob"] = output.cumulative_logprob
    if output.steps is not None:
        fields["steps"] = [asdict(step) for step in output.steps]
    return fields


def _logprobs(entry: dict[int, Logprob]) -> dict[str, Any]:
    return {str(token): asdict(logprob) for token, logprob in entry.items()}


class OrderedLines:
    """Writes each line as soon as those before it are written. Closing it writes the rest, with gaps."""

    def __init__(self, write: Callable[[str], None]) -> None:
        self.done: set[int] = set()
        self._write = write
        self._held: dict[int, str] = {}
        self._next = 0

    def add(self, lines: Mapping[int, str]) -> None:
        self.done.update(lines)
        self._held.update(lines)
        while self._next in self._held:
            self._write(self._held.pop(self._next))
            self._next += 1

    def finish(self) -> None:
        assert not self._held

    def close(self) -> None:
        for index in sorted(self._held):
            self._write(self._held.pop(index))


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


def check_output(output: Path, prompts: Path) -> None:
    check_destination("--output", _journal_path(check_destination("--output", output, prompts)), prompts)


def _journal_path(output: Path) -> Path:
    return output.with_name(output.name + ".journal")
