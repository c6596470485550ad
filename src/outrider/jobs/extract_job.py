"""The extraction job, which writes hidden states in the layout that the speculators library trains from.

It turns the rows of a prompt file into samples, which needs no weights, and then runs those that the folder lacks.
"""

from array import array
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch

from outrider.config import SamplingParams
from outrider.jobs.extract_folder import ExtractFolder, Shard, Spans, read_labels, write_dataset
from outrider.jobs.loss_mask import answer_mask, spans_of
from outrider.jobs.manifest import describe_run
from outrider.jobs.prompts import Template
from outrider.jobs.rows import RemoteEngines, RowSteps, run_rows
from outrider.llm.input_processor import check_layers
from outrider.llm.llm_engine import LLMEngine
from outrider.llm.memory import available_memory
from outrider.text.prompt_files import PromptRow

_MEMORY_SHARE = 0.2  # of what is free, for the states of the samples in the engine

MAX_QUEUED_BYTES = 128 << 20

_LABEL_BYTES = 20  # a token's ids and mask
_FILE_BYTES = 4096  # a shard's header, and the rest of its last block
# These do not change the states, so a run may resume with others.
_IGNORED_SETTINGS = (
    "the drafter's files",
    "the drafting options",
    "--speculate",
    "--prediction",
    "--hidden-state-layers",
)


@dataclass(frozen=True, slots=True)
class ExtractSample:
    line: int
    tokens: "array[int]"
    spans: Spans
    max_new_tokens: int = 0  # above 0 for a prompt that the model has yet to answer


@dataclass
class ExtractPlan:
    samples: list[ExtractSample] = field(default_factory=list)  # by row of the data set
    cut_lines: list[int] = field(default_factory=list)  # conversations that lose their end to the context limit
    skipped_lines: list[int] = field(default_factory=list)  # conversations with no answer within that limit


def choose_layers(llm: LLMEngine, given: Sequence[int] | None) -> tuple[int, ...]:
    """Sort the layers and add the last one's output, from which a trainer rebuilds the target's logits."""
    depth = llm.spec.num_layers
    if given is None:
        given = [layer for layer in (2, depth // 2, depth - 3) if 0 <= layer <= depth]
    check_layers("--layers", given, llm.input_processor.num_tapped_layers)
    return tuple(sorted({*given, depth}))


def plan_samples(
    llm: LLMEngine,
    source: Path,
    rows: Iterable[PromptRow],
    template: Template,
    params: SamplingParams,
    *,
    regenerate: bool,
) -> ExtractPlan:
    """Check every row, naming the first bad one by its line in `source`."""
    plan = ExtractPlan()
    for row in rows:
        try:
            turns = row.messages or []
            if any(not isinstance(turn.get("content", ""), str) for turn in turns):
                raise ValueError("the row holds an image, and the extracted layout has only token ids; remove the row")
            if not regenerate and any(turn["role"] == "assistant" for turn in turns):
                _add_conversation(plan, llm, row, template)
            else:
                plan.samples.append(_prompt(llm, row, template, params))
        except ValueError as error:
            raise ValueError(f"{source}, line {row.line}: {error}") from None
    if not plan.samples:
        raise ValueError(
            f"no conversation in {source} has an answer within max_model_len ({llm.max_model_len}); "
            "raise --max-model-len, or use shorter conversations"
        )
    return plan


def _longest(llm: LLMEngine) -> int:
    return llm.max_model_len - 1  # A sample runs as a prompt, which must leave room for one new token.


def _prompt(llm: LLMEngine, row: PromptRow, template: Template, params: SamplingParams) -> ExtractSample:
    tokens = template.prepare(llm, row.messages or row.text or "", params).prompt_token_ids
    room = _longest(llm) - len(tokens)
    if room < max(params.min_tokens, 1):
        raise ValueError(f"the prompt's {len(tokens)} tokens leave no room for an answer; shorten it")
    return ExtractSample(row.line, array("i", tokens), [], min(params.max_tokens or room, room))


def _add_conversation(plan: ExtractPlan, llm: LLMEngine, row: PromptRow, template: Template) -> None:
    tokens, mask = answer_mask(llm.input_processor, template.conversation(row.messages or []), template.variables)
    limit = _longest(llm)
    if not (spans := spans_of(mask[:limit])):
        plan.skipped_lines.append(row.line)
        return
    llm.prepare({"prompt_token_ids": tokens[:limit]}, SamplingParams())  # Refuses ids that the model lacks.
    if len(tokens) > limit:
        plan.cut_lines.append(row.line)
    plan.samples.append(ExtractSample(row.line, array("i", tokens[:limit]), spans))


@dataclass(frozen=True)
class ExtractTask:
    """Computes one sample's hidden states. If the sample is only a prompt, the model answers it first."""

    layers: tuple[int, ...]
    dtype: str
    params: SamplingParams  # for the model's answers
    longest: int  # the most tokens that a sample can reach

    def concurrency(self, llm: LLMEngine) -> int:
        fitting = available_memory() * _MEMORY_SHARE // (self.longest * len(self.layers) * llm.spec.hidden_size * 4)
        return max(min(int(fitting), llm.options.max_num_seqs * llm.options.data_parallel_size), 1)

    def process(self, llm: LLMEngine, index: int, row: ExtractSample) -> RowSteps[Shard]:
        prefill_params = SamplingParams(temperature=0, max_tokens=1, speculate=False, hidden_state_layers=self.layers)
        spans, unfinished = row.spans, False
        if row.max_new_tokens:
            answer_params = replace(self.params, hidden_state_layers=self.layers, max_tokens=row.max_new_tokens)
            generation = llm.prepare({"prompt_token_ids": row.tokens}, answer_params)
            yield generation
            [output] = generation.result().outputs
            tokens = generation.prompt_token_ids + output.token_ids
            spans, unfinished = [(len(row.tokens), len(tokens))], output.finish_reason == "length"
            # The answer's last token has not been through the model, but a head must learn to end a turn too. So the
            # whole text runs again as a prompt, most of which hits the prefix cache.
            generation = llm.prepare(
                {"prompt_token_ids": tokens}, replace(prefill_params, cache_salt=answer_params.cache_salt)
            )
            generation.known_states = output.hidden_states
        else:
            generation = llm.prepare({"prompt_token_ids": row.tokens}, prefill_params)
        yield generation
        [output] = generation.result().outputs
        assert output.hidden_states is not None
        states = output.hidden_states.to(getattr(torch, self.dtype))
        if not states.isfinite().all():
            raise ValueError(f"its states are not finite in {self.dtype}; check the weights, or try --dtype float32")
        return Shard(torch.tensor(generation.prompt_token_ids), states, spans, unfinished)


class BackgroundWriter:
    """Writes on another thread while the engine goes on. Leaving the block waits for all that is queued.

    A write's error is raised by a later `put`, or on leaving the block.
    """

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "outrider-writer")
        self._queue: deque[tuple[Future[None], int]] = deque()
        self._num_bytes = 0

    def put(self, write: Callable[[], None], num_bytes: int) -> None:
        self._queue.append((self._thread.submit(write), num_bytes))
        self._num_bytes += num_bytes
        # The newest never waits, so that a shard above the limit is still written while the next is computed.
        while self._queue and (
            self._queue[0][0].done() or (self._num_bytes > MAX_QUEUED_BYTES and len(self._queue) > 1)
        ):
            self._wait_for_oldest()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self._thread.shutdown()
        while self._queue and kind is None:
            self._wait_for_oldest()

    def _wait_for_oldest(self) -> None:
        future, num_bytes = self._queue.popleft()
        self._num_bytes -= num_bytes
        future.result()


@dataclass
class ExtractTotals:
    """Counts over the whole data set, including the rows of an earlier run."""

    num_tokens: int = 0
    num_answer_tokens: int = 0
    num_unfinished_answers: int = 0


class ExtractJob:
    """Extracts a file's rows into a folder. The constructor checks every row, which needs no weights.

    Attributes:
        failures: What went wrong, by row. Such a row gets no shard, and the others go on.
    """

    def __init__(
        self,
        llm: LLMEngine,
        source: Path,
        rows: Sequence[PromptRow],
        template: Template,
        params: SamplingParams,
        *,
        layers: Sequence[int] | None,
        regenerate: bool,
    ) -> None:
        self.layers = choose_layers(llm, layers)
        self.plan = plan_samples(llm, source, rows, template, params, regenerate=regenerate)
        self.failures: dict[int, str] = {}
        self._llm, self._source, self._params = llm, source, params
        self._dtype = llm.dtype
        self._run = {
            name: value
            for name, value in describe_run(llm, rows, template, params, b"").items()
            if name not in _IGNORED_SETTINGS
        }
        # Little free memory can lower the context limit, and with it change which rows are kept.
        self._run |= {"--layers": self.layers, "--regenerate": regenerate, "the rows that fit": len(self.plan.samples)}

    def open_folder(self, path: Path, *, overwrite: bool) -> ExtractFolder:
        contents = {
            "model": str(self._llm.options.model),
            "layer_ids": self.layers,
            "layer_numbering": "id k is the residual stream entering layer k, counted from 0",
            "last_slot": "the last layer's output, before the final norm",
            "num_layers": self._llm.spec.num_layers,
            "hidden_size": self._llm.spec.hidden_size,
            "dtype": self._dtype,
            "num_rows": len(self.plan.samples),
        }
        return ExtractFolder(path, contents, self._run, overwrite=overwrite)

    @property
    def token_bytes(self) -> int:
        return len(self.layers) * self._llm.spec.hidden_size * getattr(torch, self._dtype).itemsize

    def bytes_to_write(self, folder: ExtractFolder) -> tuple[int, int]:
        """The lowest and highest estimate. They differ by the answers that the model has yet to write."""
        least = spread = 0
        for row in self._missing(folder):
            sample = self.plan.samples[row]
            least += len(sample.tokens) * (self.token_bytes + _LABEL_BYTES) + _FILE_BYTES
            spread += sample.max_new_tokens * (self.token_bytes + _LABEL_BYTES)
        return least, least + spread

    def run(self, folder: ExtractFolder, engines: RemoteEngines | None = None) -> Generator[None, None, None]:
        """Yields after each step, or each delivery from `engines`. Closing it waits for the shards that are queued."""
        samples = {row: self.plan.samples[row] for row in self._missing(folder)}
        longest = max((len(sample.tokens) + sample.max_new_tokens for sample in samples.values()), default=1)
        llm, task = self._llm, ExtractTask(self.layers, self._dtype, self._params, longest)
        if engines is None:
            rows = ((row, task.process(llm, row, sample)) for row, sample in samples.items())
            deliveries = run_rows(llm, rows, task.concurrency(llm))
        else:
            deliveries = engines.map(task, samples)
        with BackgroundWriter() as writer, closing(deliveries):
            for count, results in enumerate(deliveries):
                if count == 0:  # Only now, so that engines that fail to start do not destroy an earlier extraction.
                    folder.begin()
                while results:
                    self._keep(folder, writer, *results.popitem())
                yield

    def finish(self, folder: ExtractFolder) -> ExtractTotals:
        totals = ExtractTotals()
        write_dataset(folder.path, self._labels(folder, totals))
        summary: dict[str, Any] = {"complete": not self.failures, **vars(totals), "failed_rows": sorted(self.failures)}
        folder.write_manifest(summary | {"cut_lines": self.plan.cut_lines, "skipped_lines": self.plan.skipped_lines})
        return totals

    def _missing(self, folder: ExtractFolder) -> list[int]:
        return [row for row in range(len(self.plan.samples)) if row not in folder.done]

    def _keep(self, folder: ExtractFolder, writer: BackgroundWriter, row: int, result: Shard | ValueError) -> None:
        if isinstance(result, ValueError):
            self.failures[row] = f"{self._source}, line {self.plan.samples[row].line}: {result}"
        else:
            writer.put(partial(folder.add, row, result), result.hidden_states.nbytes)

    def _labels(self, folder: ExtractFolder, totals: ExtractTotals) -> Iterator[tuple[list[int], Spans]]:
        for row, sample in enumerate(self.plan.samples):
            if row not in folder.done:
                yield sample.tokens.tolist(), []  # it keeps its place, since shards are named by row
                continue
            tokens, spans, unfinished = read_labels(folder.shard_path(row))
            totals.num_tokens += len(tokens)
            totals.num_answer_tokens += sum(end - start for start, end in spans)
            totals.num_unfinished_answers += unfinished
            yield tokens, spans
