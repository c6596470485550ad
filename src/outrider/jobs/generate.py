"""Answering a file of prompts, with one JSON object for each."""

import json
from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Any, Protocol

from outrider.config import SamplingParams
from outrider.jobs.prompts import Template
from outrider.jobs.rows import RemoteEngines, RowSteps, run_rows
from outrider.outputs import CompletionOutput, Logprob, RequestOutput
from outrider.text.prompt_files import PromptRow

if TYPE_CHECKING:
    from outrider.llm.llm_engine import LLMEngine
    from outrider.llm.output_processor import Generation
    from outrider.text.image_processor import ImageInputs


class Sink(Protocol):
    """Takes answers in the order that they finish, and delivers them in the order of their prompts."""

    @property
    def done(self) -> Collection[int]:
        """The indices of the prompts that are answered. It grows as they are."""

    def add(self, lines: Mapping[int, str]) -> None:
        """Keep these JSON lines, by index."""

    def finish(self) -> None:
        """Called once every prompt is answered."""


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
    record = {"index": index, **_answer(result.outputs[0])}
    if result.prompt_logprobs is not None:
        record["prompt_token_ids"] = result.prompt_token_ids
        record["prompt_logprobs"] = [_logprobs(entry) if entry else None for entry in result.prompt_logprobs]
    if len(result.outputs) > 1:
        record["outputs"] = [_answer(output) for output in result.outputs]
    return record


def _answer(output: CompletionOutput) -> dict[str, Any]:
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
