"""The first stage of training, which collects the text to learn from.

Prompts come from a file or are invented by the target. `AnswerGenerator` has the target answer them, and `AnswerWriter`
stores the answers within the time budget.
"""

import logging
import random
from array import array
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import count, islice, takewhile
from math import inf
from operator import eq
from time import perf_counter
from typing import NamedTuple, Protocol, cast

import torch
from torch import Tensor

from outrider.config import SamplingParams
from outrider.jobs.loss_mask import answer_mask, spans_of
from outrider.jobs.prompts import ANY_LENGTH
from outrider.jobs.train.corpus import Corpus, Sample, digest
from outrider.jobs.train.features import FeatureCache, Features
from outrider.jobs.train.ranks import Ranks
from outrider.jobs.train.recipe import TrainOptions
from outrider.jobs.train.workspace import Workspace
from outrider.llm.engine_loop import EngineLoop
from outrider.llm.llm_engine import LLMEngine, SyncClient
from outrider.llm.output_processor import Generation
from outrider.outputs import CompletionOutput
from outrider.text.prompt_files import PromptRow

# The model completes these into prompts of its own.
OPENINGS = (
    "Who was", "Who is", "Who wrote", "Who won the", "What is the", "What are", "What happened", "When did", "When was",
    "Where is", "Where did", "Why do", "Why did", "How does", "How do I", "How many", "Which", "Is it true that",
    "Explain", "Describe", "Compare", "Tell me about the history of", "Give me advice on", "List", "Suggest",
    "Write a story about", "Write a letter to", "Write an email", "Write a poem about", "Write an essay on",
    "Write a news report about", "Write a news article on a", "Write a sports report about", "Write a review of",
    "Write a short biography of", "Summarize the plot of", "Summarize the latest news about", "Summarize a study on",
    "Write a Python function that", "Write a JavaScript function", "Write a SQL query", "Solve", "Calculate",
    "Imagine you are", "What did the government", "What did the police say about", "What are the effects of",
)  # fmt: skip

_log = logging.getLogger("outrider")

_INVENTED_TOKENS = 28
_MIN_P = 0.1
_MIN_KEPT_TOKENS = 8  # tokens of an answer that the deadline cuts
_MAX_FAILURES = 64  # in a row

_SHARD_SAMPLES, _SHARD_SECONDS = 256, 10
_EPOCHS = 3  # sets the number of answers for a run that counts steps
_MIN_ANSWERS = 4  # written however short the time


class TrainingPrompt(NamedTuple):
    key: str
    tokens: Sequence[int]
    opening: str | None = None  # if set, the tokens end in it, and the model first completes the prompt


def inventing_params(seed: int, max_tokens: int) -> SamplingParams:
    return SamplingParams(min_p=0.003, max_tokens=max_tokens, stop=["\n", ". ", "?"], seed=seed, speculate=False)


def invented_prompts(llm: LLMEngine, options: TrainOptions) -> Iterator[TrainingPrompt]:
    template = options.template
    for number in count():
        key = digest("invented", number)
        opening = random.Random(key).choice(OPENINGS)
        if template.applies_to(llm):
            messages = template.conversation([{"role": "user", "content": opening}])
            tokens, _ = llm.input_processor.encode_chat(
                messages,
                add_generation_prompt=False,
                continue_final_message=True,
                chat_template_kwargs=template.variables,
            )
            yield TrainingPrompt(key, tokens, opening)
        else:
            yield TrainingPrompt(key, llm.tokenizer.encode(opening))


def read_rows(
    llm: LLMEngine, options: TrainOptions, rows: Sequence[PromptRow]
) -> tuple[list[TrainingPrompt], list[Sample]]:
    """Split the rows into prompts to answer and given answers. Sorting by digest shuffles the file's order."""
    prompts, given, faults = [], [], []
    limit = min(options.recipe.max_length, llm.max_model_len)
    distinct = {digest(row.text, row.messages): row for row in rows}
    if len(distinct) < len(rows):
        _log.warning("rows that repeat another are used once: %d", len(rows) - len(distinct))
    for key, row in sorted(distinct.items()):
        try:
            if options.keep_answers and (_has_answer(row) or (options.template.raw and row.text)):
                given.append(_given(llm, options, digest("given", key), row, limit))
                continue
            generation = options.template.prepare(llm, row.messages or row.text or "", SamplingParams())
            if generation.images:
                raise ValueError("it holds an image")
            if len(tokens := generation.prompt_token_ids) >= limit - 1:
                raise ValueError(f"its {len(tokens)} tokens leave no room for an answer within max_length {limit}")
            prompts.append(TrainingPrompt(key, array("i", tokens)))
        except ValueError as error:
            faults.append((row.line, str(error)))
    if faults:
        first = "{}, line {}: {}".format(options.prompts, *min(faults))
        if not prompts and not given:
            raise ValueError(f"no row can be used; correct them, or raise max_length in --recipe. {first}")
        _log.warning("rows left out: %d. The first is %s", len(faults), first)
    if len(prompts) + len(given) == 1:
        raise ValueError(f"{options.prompts} has only one distinct row to use, and one must be held out; add more")
    if options.keep_answers and not given:
        _log.warning("--keep-answers found none to keep, so the model answers every row; for bare texts, add --raw")
    return prompts, given


def warn_of_failures(samples: Iterable[Sample], options: TrainOptions, rows: Sequence[PromptRow]) -> None:
    if failed := [sample for sample in samples if sample.failure is not None]:
        lines = {digest(row.text, row.messages): f"{options.prompts}, line {row.line}: " for row in rows}
        first = f"{lines.get(failed[0].key, '')}{failed[0].failure}"
        _log.warning("prompts that could not be answered: %d. One of them: %s", len(failed), first)


def _has_answer(row: PromptRow) -> bool:
    return any(message["role"] == "assistant" for message in row.messages or ())


def _given(llm: LLMEngine, options: TrainOptions, key: str, row: PromptRow, limit: int) -> Sample:
    if row.messages is None:
        tokens = llm.tokenizer.encode(row.text or "")
        mask = [True] * len(tokens)
    else:
        messages = options.template.conversation(row.messages)
        if llm.input_processor.encode_chat(messages, limit=ANY_LENGTH, add_generation_prompt=False)[1]:
            raise ValueError("it holds an image")
        tokens, mask = answer_mask(llm.input_processor, messages, options.template.variables)
    if not any(mask[2:limit]):
        raise ValueError(f"no answer lies within its first {limit} tokens (max_length)")
    spans = spans_of(mask[:limit])
    return Sample.of(key, tokens[: spans[-1][1]], spans, "given")


class AnswerGenerator:
    def __init__(self, llm: LLMEngine, options: TrainOptions, features: FeatureCache | None) -> None:
        self._llm, self._options, self._features = llm, options, features
        self._client = SyncClient(llm)
        self._active: dict[Generation, TrainingPrompt] = {}
        self._latest: tuple[list[int], Tensor] | None = None  # a prompt and its states
        self._params = SamplingParams(
            temperature=options.recipe.temperature,
            min_p=_MIN_P if options.recipe.temperature else 0,
            logprobs=features.top_k if features else None,
            hidden_state_layers=features.taps if features else None,
        )

    def run(
        self, prompts: Iterator[TrainingPrompt], deadline: float, fewest: int
    ) -> Generator[list[Sample], None, None]:
        """Yield the samples that each step finished. The deadline applies only once `fewest` samples are done."""
        failures = 0
        try:
            while True:
                finished = []
                if is_late := fewest <= 0 and perf_counter() > deadline:
                    self._cut_short()
                while not is_late and len(self._active) < self._llm.options.max_num_seqs:
                    if (prompt := next(prompts, None)) is None:
                        break
                    finished += self._submit(prompt)
                    if finished:  # The prompt failed. Yield now, since an endless source could fail for ever.
                        break
                if not self._active and not finished:
                    return
                for generation in self._client.poll().finished if self._active else ():
                    finished += self._collect(self._active.pop(generation), generation)
                fewest -= len(finished)
                yield finished
                for sample in finished:
                    failures = 0 if sample.failure is None else failures + 1
                    if failures >= _MAX_FAILURES:
                        raise ValueError(f"{failures} prompts in a row could not be answered: {sample.failure}")
        finally:
            self._client.close()

    def _cut_short(self) -> None:
        """End the answers that are under way at their next token, so that the work on them is kept."""
        for generation, prompt in list(self._active.items()):
            if prompt.opening is None and len(generation.answers[0].token_ids) >= _MIN_KEPT_TOKENS:
                cast(EngineLoop, self._llm.loop).finish_early(generation)
            else:
                del self._active[generation]
                self._client.abort(generation)

    def _submit(self, prompt: TrainingPrompt) -> list[Sample]:
        recipe, tokens, seed = self._options.recipe, list(prompt.tokens), int(prompt.key[:15], 16)
        if prompt.opening is None:
            if (room := min(recipe.max_tokens, recipe.max_length - len(tokens))) < 1:
                return [_failure(prompt, f"{len(tokens)} tokens of prompt fill max_length; raise it in --recipe")]
            params = replace(self._params, seed=seed, max_tokens=room)
        else:
            params = replace(inventing_params(~seed, _INVENTED_TOKENS), include_stop_str_in_output=True)
        try:
            generation = self._llm.prepare({"prompt_token_ids": tokens}, params)
        except ValueError as error:
            return [_failure(prompt, error)]
        if params.hidden_state_layers and self._latest is not None:  # Reuse the states of a shared prefix.
            generation.known_states = self._latest[1][: sum(takewhile(bool, map(eq, self._latest[0], tokens)))]
        self._client.submit(generation, streams=True)  # The deltas tell how long it is at the deadline.
        self._active[generation] = prompt
        return []

    def _collect(self, prompt: TrainingPrompt, generation: Generation) -> list[Sample]:
        try:
            [output] = generation.result().outputs
            if prompt.opening is not None:
                text = (prompt.opening + output.text).strip()
                tokens = self._options.template.prepare(self._llm, text, SamplingParams()).prompt_token_ids
                return self._submit(TrainingPrompt(prompt.key, tokens))
        except ValueError as error:
            return [_failure(prompt, error)]
        prompt_ids = generation.prompt_token_ids
        tokens = prompt_ids + output.token_ids
        sample = Sample.of(prompt.key, tokens, [(len(prompt_ids), len(tokens))], str(output.finish_reason))
        if self._features is not None and sample.num_labels:
            assert output.hidden_states is not None
            self._latest = prompt_ids, output.hidden_states
            self._features.put(sample, _features_of(output, sample.num_labels, self._features.top_k))
        return [sample]


def _failure(prompt: TrainingPrompt, error: ValueError | str) -> Sample:
    return Sample.of(prompt.key, prompt.tokens, [], f"failed: {error}")


def _features_of(output: CompletionOutput, num_labels: int, top_k: int) -> Features:
    assert output.logprobs is not None and output.hidden_states is not None
    tokens, logprobs = [], []
    for entry in output.logprobs[-num_labels:]:
        best = sorted(entry.items(), key=lambda item: (-item[1].logprob, item[1].rank, item[0]))[:top_k]
        tokens.append([token for token, _ in best] + [-1] * (top_k - len(best)))
        logprobs.append([one.logprob for _, one in best] + [-torch.inf] * (top_k - len(best)))
    return Features.narrowed(output.hidden_states, torch.tensor(tokens), torch.tensor(logprobs))


class TrainingMonitor(Protocol):
    def show(self, stage: str, fraction: float, detail: str) -> None: ...

    def interrupted(self) -> bool:
        """Whether the user pressed Ctrl-C. The job then saves its work and raises `KeyboardInterrupt`."""


class AnswerWriter:
    """Generates and stores a run's answers. The constructor checks the rows, which needs no weights."""

    def __init__(
        self, llm: LLMEngine, options: TrainOptions, rows: Sequence[PromptRow], ranks: Ranks, workspace: Workspace
    ) -> None:
        self._llm, self._options, self._rows, self._ranks, self._workspace = llm, options, rows, ranks, workspace
        self._prompts, self._given = read_rows(llm, options, rows)
        if not (options.recipe.generate_share or self._given or workspace.store.folder.is_dir()):
            raise ValueError("generate_share 0 leaves nothing to learn from; give --answers or --keep-answers")
        if not rows:
            options.template.prepare(llm, "Hello", SamplingParams())
            next(invented_prompts(llm, options))

    def write(self, features: FeatureCache | None, monitor: TrainingMonitor) -> None:
        options, ranks, workspace = self._options, self._ranks, self._workspace
        shards = ranks.broadcast(workspace.store.shards() if ranks.is_leader else [])
        # Failed prompts are tried again, since the cause may have been a limit on memory or length that is now gone.
        known = {key for key, sample in workspace.store.read(shards).items() if sample.failure is None}
        prompts, total = self._unanswered(known)
        budget = (options.seconds or inf) * (options.recipe.generate_share if features else 1)
        origin = saved = perf_counter()
        origin -= workspace.writing_seconds
        waiting: list[Sample] = []
        count = tokens = 0

        def flush() -> None:
            if waiting:
                workspace.store.add(waiting)
                waiting.clear()
            workspace.writing_seconds = perf_counter() - origin
            if ranks.is_leader:
                workspace.save()

        generator = AnswerGenerator(self._llm, options, features)
        with ExitStack() as stack:
            stack.callback(flush)  # however the loop ends
            steps = stack.enter_context(closing(generator.run(prompts, origin + budget, _MIN_ANSWERS - len(known))))
            for finished in steps:
                waiting += finished
                count, tokens = count + len(finished), tokens + sum(sample.num_labels for sample in finished)
                fraction = max((perf_counter() - origin) / budget, count / max(total, 1))
                monitor.show("Writing answers", min(fraction, 1), f"{tokens:,} tokens")
                if monitor.interrupted():
                    raise KeyboardInterrupt
                if len(waiting) >= _SHARD_SAMPLES or perf_counter() - saved > _SHARD_SECONDS:
                    flush()
                    saved = perf_counter()
        ranks.barrier()
        workspace.shards, workspace.writing_seconds = ranks.broadcast(
            (workspace.store.shards() if ranks.is_leader else [], workspace.writing_seconds)
        )
        self.corpus()  # This raises if there is nothing to learn from, before the stage is saved as complete.
        if ranks.is_leader:
            workspace.save()

    def corpus(self, warns: bool = False) -> Corpus:
        stored = self._workspace.store.read(self._workspace.shards or ())
        if self._options.prompts is not None:
            stored = {prompt.key: stored[prompt.key] for prompt in self._prompts if prompt.key in stored}
        if warns:
            warn_of_failures(stored.values(), self._options, self._rows)
        return Corpus([*stored.values(), *self._given], self._options.seed)

    def _unanswered(self, known: set[str]) -> tuple[Iterator[TrainingPrompt], float]:
        """This rank's prompts, and how many they are."""
        options, ranks, limit = self._options, self._ranks, self._options.recipe.num_answers
        if not options.recipe.generate_share:
            return iter(()), 0
        if limit is None and options.steps is not None:
            tokens = options.steps * (options.recipe.sized(self._llm.spec.hidden_size, 0).batch_tokens or 1) / _EPOCHS
            limit = max(round(tokens / options.recipe.max_tokens), _MIN_ANSWERS)
        if options.prompts is None and limit is None:
            own = islice(invented_prompts(self._llm, options), ranks.rank, None, ranks.size)
            return (prompt for prompt in own if prompt.key not in known), inf
        source = self._prompts if options.prompts else invented_prompts(self._llm, options)
        left = [prompt for prompt in islice(source, limit) if prompt.key not in known][ranks.rank :: ranks.size]
        return iter(left), len(left)
