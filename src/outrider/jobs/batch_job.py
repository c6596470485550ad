"""The batch job, which answers a file of prompts with one JSON line each.

Answers go to a `Sink`: `OrderedLines` for standard output, or for an output file the `Journal` of journal.py.
"""

import json
from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Any, Protocol

from outrider.config import SamplingParams
from outrider.jobs.answer_formats import AnswerFormat
from outrider.jobs.journal import Journal, check_output
from outrider.jobs.prompts import Template
from outrider.jobs.reasoning import TAIL_TOKENS, ReasoningReader
from outrider.jobs.rows import RemoteEngines, RowSteps, run_rows
from outrider.outputs import CompletionOutput, Logprob, RequestOutput
from outrider.text.prompt_files import PromptRow

if TYPE_CHECKING:
    from outrider.llm.llm_engine import LLMEngine
    from outrider.llm.output_processor import Generation
    from outrider.text.image_processor import ImageInputs

__all__ = ["BatchJob", "Journal", "OrderedLines", "Sink", "check_output", "needs_record", "to_record"]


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
    num_in_reasoning: int = 0  # Those of the two above that hold only reasoning.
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

    params: SamplingParams  # For the rows that bring none of their own.

    def concurrency(self, llm: "LLMEngine") -> int:
        return 2 * llm.options.max_num_seqs * llm.options.data_parallel_size

    def process(
        self, llm: "LLMEngine", index: int, row: tuple[list[int], "ImageInputs | None", SamplingParams | None]
    ) -> RowSteps[AnswerLine]:
        generation = llm.prepare({"prompt_token_ids": row[0]}, row[2] or self.params)
        generation.images = row[1]
        return (yield from _answer_row(llm, index, generation))


class BatchJob:
    """Answers a file of prompts. The constructor checks every row, which needs no weights."""

    def __init__(
        self,
        llm: "LLMEngine",
        source: Path,
        rows: Sequence[PromptRow],
        template: Template,
        params: SamplingParams,
        reader: ReasoningReader | None = None,
    ) -> None:
        self.totals, self.params = BatchTotals(), params
        self._llm, self._source, self._rows, self._reader = llm, source, rows, reader
        generations = template.prepare_rows(llm, source, rows, params)
        self.image_digests = b"".join(one.images.digest for one in generations if one.images)
        self._pending = dict(enumerate(generations))
        # These are the ends of the prompts whose answers may hold reasoning. A grammar leaves no room for any.
        self._tails = {
            index: one.prompt_token_ids[-TAIL_TOKENS:]
            for index, one in self._pending.items()
            if reader is not None and reader.reasons and one.params.structured_outputs is None
        }

    def split(self, index: int, answer: Mapping[str, Any]) -> tuple[str, str]:
        """The reasoning and the rest of one of a record's answers."""
        if self._reader is None or index not in self._tails:
            return "", answer["text"]
        return self._reader.split(self._tails[index], answer)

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
                        self._count_cut_reasoning(index, result)
                if lines:
                    sink.add(lines)
                if failure:
                    raise ValueError(failure)
                self.totals.seconds = perf_counter() - started if engines is None else engines.seconds
                yield

    def _count_cut_reasoning(self, index: int, result: AnswerLine) -> None:
        if (
            self._reader
            and index in self._tails
            and result.totals.num_at_max_tokens + result.totals.num_at_context_limit
        ):
            record = json.loads(result.line)
            for answer in record.get("outputs", [record]):
                self.totals.num_in_reasoning += self._reader.is_cut_off(self._tails[index], answer)

    def _start(
        self, sink: Sink, engines: RemoteEngines | None
    ) -> Generator[dict[int, AnswerLine | ValueError], None, None]:
        llm, task, pending = self._llm, AnswerTask(self.params), self._pending
        missing = [index for index in pending if index not in sink.done]
        if engines is not None:
            own = {i: pending[i].params for i in missing if self._rows[i].settings}
            rows = {i: (pending[i].prompt_token_ids, pending[i].images, own.get(i)) for i in missing}
            return engines.map(task, rows)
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

    def __init__(self, write: Callable[[str], None], form: AnswerFormat) -> None:
        self.done: set[int] = set()
        self._write, self._form, self._header = write, form, form.header
        self._held: dict[int, str] = {}
        self._next = 0

    def add(self, lines: Mapping[int, str]) -> None:
        self.done.update(lines)
        self._held.update(lines)
        while self._next in self._held:
            self._release(self._next)
            self._next += 1

    def finish(self) -> None:
        assert not self._held

    def close(self) -> None:
        for index in sorted(self._held):
            self._release(index)

    def _release(self, index: int) -> None:
        header, self._header = self._header, ""
        self._write(header + self._form.render(index, self._held.pop(index)))
