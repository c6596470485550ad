"""Running the samples that a folder lacks."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from outrider.config import SamplingParams
from outrider.jobs.extract.dataset import write_dataset
from outrider.jobs.extract.folder import Folder
from outrider.jobs.extract.samples import Spans, choose_layers, plan_samples
from outrider.jobs.extract.shards import Shard, read_labels
from outrider.jobs.extract.writer import Writer
from outrider.jobs.identity import describe_run
from outrider.jobs.prompts import Template
from outrider.llm.budget import available_memory
from outrider.llm.generation import Generation
from outrider.llm.runner import Runner
from outrider.text.prompt_files import PromptRow

_ROWS_PER_RUN = 1024  # prepared at once
_MEMORY_SHARE = 0.2  # of what is free, for the states of the samples in the engine
_LABEL_BYTES = 20  # a token's ids and mask
_FILE_BYTES = 4096  # a shard's header, and the rest of its last block
_NO_EFFECT = ("the drafter's files", "the drafting options", "--speculate", "--prediction", "--hidden-state-layers")


@dataclass
class Totals:
    """Of the whole data set."""

    num_tokens: int = 0
    num_answer_tokens: int = 0
    num_unfinished_answers: int = 0


@dataclass(frozen=True)
class _Task:
    row: int
    spans: Spans
    unfinished: bool = False


class ExtractJob:
    """Checks every row when it is made, which needs no weights.

    Attributes:
        failures: What went wrong, by row. Such a row gets no shard, and the others go on.
    """

    def __init__(
        self,
        runner: Runner,
        source: Path,
        rows: Sequence[PromptRow],
        template: Template,
        params: SamplingParams,
        *,
        layers: Sequence[int] | None,
        regenerate: bool,
    ) -> None:
        self.layers = choose_layers(runner, layers)
        self.plan = plan_samples(runner, source, rows, template, params, regenerate=regenerate)
        self.failures: dict[int, str] = {}
        self._runner, self._source = runner, source
        self._answering = replace(params, hidden_state_layers=self.layers)
        self._reading = SamplingParams(temperature=0, max_tokens=1, speculate=False, hidden_state_layers=self.layers)
        dtype = runner.spec.dtype if runner.options.dtype == "auto" else runner.options.dtype
        self._dtype = dtype if dtype in ("bfloat16", "float16") else "float32"
        self._run = {
            name: value
            for name, value in describe_run(runner, rows, template, params, b"").items()
            if name not in _NO_EFFECT
        }
        # Little free memory can lower the context limit, and with it change which rows are kept.
        self._run |= {"--layers": self.layers, "--regenerate": regenerate, "the rows that fit": len(self.plan.samples)}

    def open_folder(self, path: Path, *, overwrite: bool) -> Folder:
        contents = {
            "model": str(self._runner.options.model),
            "layer_ids": self.layers,
            "layer_numbering": "id k is the residual stream entering layer k, counted from 0",
            "last_slot": "the last layer's output, before the final norm",
            "num_layers": self._runner.spec.num_layers,
            "hidden_size": self._runner.spec.hidden_size,
            "dtype": self._dtype,
            "num_rows": len(self.plan.samples),
        }
        return Folder(path, contents, self._run, overwrite=overwrite)

    @property
    def token_bytes(self) -> int:
        return len(self.layers) * self._runner.spec.hidden_size * getattr(torch, self._dtype).itemsize

    def bytes_to_write(self, folder: Folder) -> tuple[int, int]:
        """The least and the most. They differ by the answers that the model has yet to write."""
        least = spread = 0
        for row in self._missing(folder):
            sample = self.plan.samples[row]
            least += len(sample.tokens) * (self.token_bytes + _LABEL_BYTES) + _FILE_BYTES
            spread += sample.max_new_tokens * (self.token_bytes + _LABEL_BYTES)
        return least, least + spread

    def run(self, folder: Folder) -> Generator[None, None, None]:
        """Yields after each step. Closing it waits for the shards that are queued."""
        missing = self._missing(folder)
        concurrency = self._concurrency(missing)
        with Writer() as writer:
            for start in range(0, len(missing), _ROWS_PER_RUN):
                rows = missing[start : start + _ROWS_PER_RUN]
                tasks = {self._prepare(row): _Task(row, self.plan.samples[row].spans) for row in rows}
                yield from self._drive(tasks, concurrency, folder, writer)

    def finish(self, folder: Folder) -> Totals:
        totals = Totals()
        write_dataset(folder.path, self._labels(folder, totals))
        summary: dict[str, Any] = {"complete": not self.failures, **vars(totals), "failed_rows": sorted(self.failures)}
        folder.finish(summary | {"cut_lines": self.plan.cut_lines, "skipped_lines": self.plan.skipped_lines})
        return totals

    def _missing(self, folder: Folder) -> list[int]:
        return [row for row in range(len(self.plan.samples)) if row not in folder.done]

    def _concurrency(self, rows: list[int]) -> int:
        samples = (self.plan.samples[row] for row in rows)
        longest = max((len(sample.tokens) + sample.max_new_tokens for sample in samples), default=1)
        fitting = available_memory() * _MEMORY_SHARE // (longest * len(self.layers) * self._runner.spec.hidden_size * 4)
        return max(min(int(fitting), self._runner.options.max_num_seqs), 1)

    def _prepare(self, row: int) -> Generation:
        sample = self.plan.samples[row]
        params = replace(self._answering, max_tokens=sample.max_new_tokens) if sample.max_new_tokens else self._reading
        return self._runner.prepare({"prompt_token_ids": sample.tokens}, params)

    def _drive(
        self, tasks: dict[Generation, _Task], concurrency: int, folder: Folder, writer: Writer
    ) -> Generator[None, None, None]:
        # An iterator, because the runner would keep a list, and every finished sample's states with it.
        with closing(self._runner.run(iter(tasks), concurrency=concurrency)) as steps:
            for finished in steps:
                answered: dict[Generation, _Task] = {}
                for generation in finished:
                    task = tasks.pop(generation)
                    try:
                        if task.spans:
                            shard = self._shard(generation, task)
                            writer.put(partial(folder.add, task.row, shard), shard.hidden_states.nbytes)
                        else:
                            answered |= self._last_row(generation, task)
                    except ValueError as error:
                        self.failures[task.row] = f"{self._source}, line {self.plan.samples[task.row].line}: {error}"
                if answered:
                    # Without a pause, so that a stop cannot fall between an answer and its shard.
                    for _ in self._drive(answered, concurrency, folder, writer):
                        pass
                yield

    def _last_row(self, generation: Generation, task: _Task) -> dict[Generation, _Task]:
        """An answer's last token has not run, yet ending a turn must be learned too. The rest is a prefix hit."""
        [output] = generation.result().outputs
        tokens = generation.prompt_token_ids + output.token_ids
        whole = self._runner.prepare(
            {"prompt_token_ids": tokens}, replace(self._reading, cache_salt=generation.params.cache_salt)
        )
        whole.known_states = output.hidden_states
        span = len(generation.prompt_token_ids), len(tokens)
        return {whole: _Task(task.row, [span], output.finish_reason == "length")}

    def _shard(self, generation: Generation, task: _Task) -> Shard:
        [output] = generation.result().outputs
        assert output.hidden_states is not None
        states = output.hidden_states.to(getattr(torch, self._dtype))
        if not states.isfinite().all():
            raise ValueError(f"its states are not finite in {self._dtype}; check the weights, or try --dtype float32")
        return Shard(torch.tensor(generation.prompt_token_ids), states, task.spans, task.unfinished)

    def _labels(self, folder: Folder, totals: Totals) -> Iterator[tuple[list[int], Spans]]:
        for row, sample in enumerate(self.plan.samples):
            if row not in folder.done:
                yield sample.tokens.tolist(), []  # it keeps its place, since shards are named by row
                continue
            tokens, spans, unfinished = read_labels(folder.shard_path(row))
            totals.num_tokens += len(tokens)
            totals.num_answer_tokens += sum(end - start for start, end in spans)
            totals.num_unfinished_answers += unfinished
            yield tokens, spans
