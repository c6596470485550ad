"""The text that a run learns from: the prompts that the target is asked, and its answers."""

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
_FEWEST_KEPT = 8  # tokens of an answer that the deadline cuts
_MOST_FAILURES = 64  # in a row

_SHARD_SAMPLES, _SHARD_SECONDS = 256, 10
_EPOCHS = 3  # sets the number of answers for a run that counts steps
_LEAST_ANSWERS = 4  # written however short the time


class Question(NamedTuple):
    key: str
    tokens: Sequence[int]
    opening: str | None = None  # if set, the tokens end in it, and the model first completes the prompt


def inventing_params(seed: int, max_tokens: int) -> SamplingParams:
    return SamplingParams(min_p=0.003, max_tokens=max_tokens, stop=["\n", ". ", "?"], seed=seed, speculate=False)


def invented_questions(llm: LLMEngine, order: TrainOptions) -> Iterator[Question]:
    template = order.template
    for number in count():
        key = digest("invented", number)
        opening = random.Random(key).choice(OPENINGS)
        if template.applies_to(llm):
            messages = template.conversation([{"role": "user", "content": opening}])
            tokens, _ = llm.input_processor.encode_chat(
                messages, add_generation_prompt=False, continue_final_message=True
            )
            yield Question(key, tokens, opening)
        else:
            yield Question(key, llm.tokenizer.encode(opening))


def read_rows(llm: LLMEngine, order: TrainOptions, rows: Sequence[PromptRow]) -> tuple[list[Question], list[Sample]]:
    """The prompts to answer, in an order that mixes them whatever the file's, and the answers that are given."""
    questions, given, faults = [], [], []
    limit = min(order.recipe.max_length, llm.max_model_len)
    for key, row in sorted({digest(row.text, row.messages): row for row in rows}.items()):
        try:
            if order.keep_answers and (_has_answer(row) or (order.template.raw and row.text)):
                given.append(_given(llm, order, digest("given", key), row, limit))
                continue
            generation = order.template.prepare(llm, row.messages or row.text or "", SamplingParams())
            if generation.images:
                raise ValueError("it holds an image")
            if len(tokens := generation.prompt_token_ids) >= limit - 1:
                raise ValueError(f"its {len(tokens)} tokens leave no room for an answer within max_length {limit}")
            questions.append(Question(key, array("i", tokens)))
        except ValueError as error:
            faults.append((row.line, str(error)))
    if faults:
        first = "{}, line {}: {}".format(order.prompts, *min(faults))
        if not questions and not given:
            raise ValueError(f"no row can be used; correct them, or raise max_length in --recipe. {first}")
        _log.warning("rows left out: %d. The first is %s", len(faults), first)
    if len(questions) + len(given) == 1:
        raise ValueError(f"{order.prompts} has only one distinct row to use, and one must be held out; add more")
    if order.keep_answers and not given:
        _log.warning("--keep-answers found none to keep, so the model answers every row; for bare texts, add --raw")
    return questions, given


def warn_of_failures(samples: Iterable[Sample], order: TrainOptions, rows: Sequence[PromptRow]) -> None:
    if failed := [sample for sample in samples if sample.failure is not None]:
        lines = {digest(row.text, row.messages): f"{order.prompts}, line {row.line}: " for row in rows}
        first = f"{lines.get(failed[0].key, '')}{failed[0].failure}"
        _log.warning("prompts that could not be answered: %d. One of them: %s", len(failed), first)


def _has_answer(row: PromptRow) -> bool:
    return any(message["role"] == "assistant" for message in row.messages or ())


def _given(llm: LLMEngine, order: TrainOptions, key: str, row: PromptRow, limit: int) -> Sample:
    if row.messages is None:
        tokens = llm.tokenizer.encode(row.text or "")
        mask = [True] * len(tokens)
    else:
        messages = order.template.conversation(row.messages)
        if llm.input_processor.encode_chat(messages, add_generation_prompt=False)[1]:
            raise ValueError("it holds an image")
        tokens, mask = answer_mask(llm.input_processor, messages)
    if not any(mask[2:limit]):
        raise ValueError(f"no answer lies within its first {limit} tokens (max_length)")
    spans = spans_of(mask[:limit])
    return Sample.of(key, tokens[: spans[-1][1]], spans, "given")


class AnswerGenerator:
    def __init__(self, llm: LLMEngine, order: TrainOptions, features: FeatureCache | None) -> None:
        self._llm, self._order, self._features = llm, order, features
        self._client = SyncClient(llm)
        self._active: dict[Generation, Question] = {}
        self._latest: tuple[list[int], Tensor] | None = None  # a prompt and its states
        self._params = SamplingParams(
            temperature=order.recipe.temperature,
            min_p=_MIN_P if order.recipe.temperature else 0,
            logprobs=features.top_k if features else None,
            hidden_state_layers=features.taps if features else None,
        )

    def run(self, questions: Iterator[Question], deadline: float, fewest: int) -> Generator[list[Sample], None, None]:
        """Yields after each step what has just finished. The deadline counts once the `fewest` have."""
        failures = 0
        try:
            while True:
                finished = []
                if is_late := fewest <= 0 and perf_counter() > deadline:
                    self._cut_short()
                while not is_late and len(self._active) < self._llm.options.max_num_seqs:
                    if (question := next(questions, None)) is None:
                        break
                    finished += self._ask(question)
                    if finished:  # a failure; there may be no end to them
                        break
                if not self._active and not finished:
                    return
                for generation in self._client.poll().finished if self._active else ():
                    finished += self._take(self._active.pop(generation), generation)
                fewest -= len(finished)
                yield finished
                for sample in finished:
                    failures = 0 if sample.failure is None else failures + 1
                    if failures >= _MOST_FAILURES:
                        raise ValueError(f"{failures} prompts in a row could not be answered: {sample.failure}")
        finally:
            self._client.close()

    def _cut_short(self) -> None:
        """End the answers that are under way at their next token, so that the work on them is kept."""
        for generation, question in list(self._active.items()):
            if question.opening is None and len(generation.answers[0].token_ids) >= _FEWEST_KEPT:
                cast(EngineLoop, self._llm.loop).finish_early(generation)
            else:
                del self._active[generation]
                self._client.abort(generation)

    def _ask(self, question: Question) -> list[Sample]:
        recipe, tokens, seed = self._order.recipe, list(question.tokens), int(question.key[:15], 16)
        if question.opening is None:
            if (room := min(recipe.max_tokens, recipe.max_length - len(tokens))) < 1:
                return [_failure(question, f"{len(tokens)} tokens of prompt fill max_length; raise it in --recipe")]
            params = replace(self._params, seed=seed, max_tokens=room)
        else:
            params = replace(inventing_params(~seed, _INVENTED_TOKENS), include_stop_str_in_output=True)
        try:
            generation = self._llm.prepare({"prompt_token_ids": tokens}, params)
        except ValueError as error:
            return [_failure(question, error)]
        if params.hidden_state_layers and self._latest is not None:  # spares the shared system prompt a pass
            generation.known_states = self._latest[1][: sum(takewhile(bool, map(eq, self._latest[0], tokens)))]
        self._client.submit(generation, streams=True)  # The deltas tell how long it is at the deadline.
        self._active[generation] = question
        return []

    def _take(self, question: Question, generation: Generation) -> list[Sample]:
        try:
            [output] = generation.result().outputs
            if question.opening is not None:
                text = (question.opening + output.text).strip()
                tokens = self._order.template.prepare(self._llm, text, SamplingParams()).prompt_token_ids
                return self._ask(Question(question.key, tokens))
        except ValueError as error:
            return [_failure(question, error)]
        prompt = generation.prompt_token_ids
        tokens = prompt + output.token_ids
        sample = Sample.of(question.key, tokens, [(len(prompt), len(tokens))], str(output.finish_reason))
        if self._features is not None and sample.num_labels:
            assert output.hidden_states is not None
            self._latest = prompt, output.hidden_states
            self._features.put(sample, _features_of(output, sample.num_labels, self._features.top_k))
        return [sample]


def _failure(question: Question, error: ValueError | str) -> Sample:
    return Sample.of(question.key, question.tokens, [], f"failed: {error}")


def _features_of(output: CompletionOutput, num_labels: int, top_k: int) -> Features:
    assert output.logprobs is not None and output.hidden_states is not None
    tokens, logprobs = [], []
    for entry in output.logprobs[-num_labels:]:
        best = sorted(entry.items(), key=lambda item: (-item[1].logprob, item[1].rank, item[0]))[:top_k]
        tokens.append([token for token, _ in best] + [-1] * (top_k - len(best)))
        logprobs.append([one.logprob for _, one in best] + [-torch.inf] * (top_k - len(best)))
    return Features.narrowed(output.hidden_states, torch.tensor(tokens), torch.tensor(logprobs))


class Watcher(Protocol):
    def show(self, stage: str, fraction: float, detail: str) -> None: ...

    def interrupted(self) -> bool:
        """If so, the job saves its work and raises `KeyboardInterrupt`."""


class Answers:
    """Checks the rows when it is made, which needs no weights."""

    def __init__(
        self, llm: LLMEngine, order: TrainOptions, rows: Sequence[PromptRow], ranks: Ranks, work: Workspace
    ) -> None:
        self._llm, self._order, self._rows, self._ranks, self._work = llm, order, rows, ranks, work
        self._questions, self._given = read_rows(llm, order, rows)
        if not (order.recipe.generate_share or self._given or work.store.folder.is_dir()):
            raise ValueError("generate_share 0 leaves nothing to learn from; give --answers or --keep-answers")
        if not rows:
            order.template.prepare(llm, "Hello", SamplingParams())
            next(invented_questions(llm, order))

    def write(self, features: FeatureCache | None, watcher: Watcher) -> None:
        order, ranks, work = self._order, self._ranks, self._work
        shards = ranks.agree(work.store.shards() if ranks.leads else [])
        # What failed is asked again, since the cause may have been a limit on memory or length that is now gone.
        known = {key for key, sample in work.store.read(shards).items() if sample.failure is None}
        questions, total = self._unanswered(known)
        budget = (order.seconds or inf) * (order.recipe.generate_share if features else 1)
        origin = saved = perf_counter()
        origin -= work.writing_seconds
        waiting: list[Sample] = []
        count = tokens = 0

        def flush() -> None:
            if waiting:
                work.store.add(waiting)
                waiting.clear()
            work.writing_seconds = perf_counter() - origin
            if ranks.leads:
                work.save()

        writer = AnswerGenerator(self._llm, order, features)
        with ExitStack() as stack:
            stack.callback(flush)  # however the loop ends
            steps = stack.enter_context(closing(writer.run(questions, origin + budget, _LEAST_ANSWERS - len(known))))
            for finished in steps:
                waiting += finished
                count, tokens = count + len(finished), tokens + sum(sample.num_labels for sample in finished)
                fraction = max((perf_counter() - origin) / budget, count / max(total, 1))
                watcher.show("Writing answers", min(fraction, 1), f"{tokens:,} tokens")
                if watcher.interrupted():
                    raise KeyboardInterrupt
                if len(waiting) >= _SHARD_SAMPLES or perf_counter() - saved > _SHARD_SECONDS:
                    flush()
                    saved = perf_counter()
        ranks.agree(None)
        work.shards, work.writing_seconds = ranks.agree(
            (work.store.shards() if ranks.leads else [], work.writing_seconds)
        )
        self.corpus()  # a run that has nothing to learn from is not recorded as having its answers
        if ranks.leads:
            work.save()

    def corpus(self, warns: bool = False) -> Corpus:
        stored = self._work.store.read(self._work.shards or ())
        if self._order.prompts is not None:
            stored = {question.key: stored[question.key] for question in self._questions if question.key in stored}
        if warns:
            warn_of_failures(stored.values(), self._order, self._rows)
        return Corpus([*stored.values(), *self._given], self._order.seed)

    def _unanswered(self, known: set[str]) -> tuple[Iterator[Question], float]:
        """This rank's questions, and how many they are."""
        order, ranks, limit = self._order, self._ranks, self._order.recipe.num_answers
        if not order.recipe.generate_share:
            return iter(()), 0
        if limit is None and order.steps is not None:
            tokens = order.steps * (order.recipe.sized(self._llm.spec.hidden_size, 0).batch_tokens or 1) / _EPOCHS
            limit = max(round(tokens / order.recipe.max_tokens), _LEAST_ANSWERS)
        if order.prompts is None and limit is None:
            own = islice(invented_questions(self._llm, order), ranks.rank, None, ranks.size)
            return (question for question in own if question.key not in known), inf
        source = self._questions if order.prompts else invented_questions(self._llm, order)
        left = [question for question in islice(source, limit) if question.key not in known][ranks.rank :: ranks.size]
        return iter(left), len(left)
