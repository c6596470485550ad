"""Answering a file of prompts."""

import json
from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Protocol

from outrider.config import SamplingParams
from outrider.jobs.prompts import Template
from outrider.jobs.records import to_record
from outrider.results import RequestOutput
from outrider.text.prompt_files import PromptRow

if TYPE_CHECKING:
    from outrider.llm.runner import Runner


class Sink(Protocol):
    """Takes answers in the order that they finish, and delivers them in the order of their prompts."""

    @property
    def done(self) -> Collection[int]:
        """The indices of the prompts that are answered."""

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
class Totals:
    """The work of this process, without what an earlier one left in the journal."""

    num_answers: int = 0
    num_tokens: int = 0
    num_steps: int = 0
    num_at_max_tokens: int = 0
    num_at_context_limit: int = 0
    seconds: float = 0.0


class BatchJob:
    """Checks every row when it is made, which needs no weights."""

    def __init__(
        self, runner: "Runner", source: Path, rows: Sequence[PromptRow], template: Template, params: SamplingParams
    ) -> None:
        self.totals = Totals()
        self._runner, self._source, self._rows = runner, source, rows
        generations = template.prepare_rows(runner, source, rows, params)
        self.image_digests = b"".join(one.pictures.digest for one in generations if one.pictures)
        self._pending = {generation: index for index, generation in enumerate(generations)}

    def run(self, sink: Sink) -> Generator[None, None, None]:
        """Answer the prompts that `sink` lacks. Yields after each step, when all that has finished is in the sink."""
        started = perf_counter()
        # A generator and not a list, which would keep every finished answer in memory.
        wanted = (generation for generation, index in self._pending.items() if index not in sink.done)
        with closing(self._runner.run(wanted)) as steps:
            for finished in steps:
                lines, failure = {}, None
                for generation in finished:
                    index = self._pending.pop(generation)
                    try:
                        result = generation.result()
                    except ValueError as error:
                        failure = f"{self._source}, line {self._rows[index].line}: {error}"
                        continue
                    lines[index] = json.dumps(to_record(index, result)) + "\n"
                    self._count(result)
                if lines:
                    sink.add(lines)
                if failure:
                    raise ValueError(failure)
                self.totals.seconds = perf_counter() - started
                yield

    def _count(self, result: RequestOutput) -> None:
        totals = self.totals
        for output in result.outputs:
            totals.num_answers += 1
            totals.num_tokens += len(output.token_ids)
            totals.num_steps += output.metrics.num_steps
            if output.finish_reason != "length":
                continue
            if len(result.prompt_token_ids) + len(output.token_ids) >= self._runner.max_model_len:
                totals.num_at_context_limit += 1
            else:
                totals.num_at_max_tokens += 1
