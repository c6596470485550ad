"""The target answers questions in one continuous batch, which also yields their features."""

from collections.abc import Generator, Iterator
from dataclasses import replace
from itertools import takewhile
from operator import eq
from time import perf_counter

import torch
from torch import Tensor

from outrider.config import SamplingParams
from outrider.jobs.train.features import FeatureCache, Features
from outrider.jobs.train.questions import Question, inventing_params
from outrider.jobs.train.recipe import Order
from outrider.jobs.train.store import Sample
from outrider.llm.generation import Generation
from outrider.llm.runner import Runner
from outrider.results import CompletionOutput

_INVENTED_TOKENS = 28
_MIN_P = 0.1
_FEWEST_KEPT = 8  # tokens of an answer that the deadline cuts
_MOST_FAILURES = 64  # in a row


class Writer:
    def __init__(self, runner: Runner, order: Order, features: FeatureCache | None) -> None:
        self._runner, self._order, self._features = runner, order, features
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
                while not is_late and len(self._active) < self._runner.options.max_num_seqs:
                    if (question := next(questions, None)) is None:
                        break
                    finished += self._ask(question)
                    if finished:  # a failure; there may be no end to them
                        break
                if not self._active and not finished:
                    return
                if self._active:
                    self._runner.engine.step()
                for generation in [one for one in self._active if one.finished]:
                    finished += self._take(self._active.pop(generation), generation)
                fewest -= len(finished)
                yield finished
                for sample in finished:
                    failures = 0 if sample.failure is None else failures + 1
                    if failures >= _MOST_FAILURES:
                        raise ValueError(f"{failures} prompts in a row could not be answered: {sample.failure}")
        finally:
            for generation in list(self._active):
                self._abort(generation)

    def _cut_short(self) -> None:
        """End the answers that are under way at their next token, so that the work on them is kept."""
        for generation, question in list(self._active.items()):
            [request] = generation.requests
            if question.opening is None and len(request.tokens) >= request.num_prompt_tokens + _FEWEST_KEPT:
                request.max_length = len(request.tokens) + 1
            else:
                self._abort(generation)

    def _abort(self, generation: Generation) -> None:
        del self._active[generation]
        self._runner.engine.abort(generation.requests[0])

    def _ask(self, question: Question) -> list[Sample]:
        recipe, tokens, seed = self._order.recipe, list(question.tokens), int(question.key[:15], 16)
        if question.opening is None:
            if (room := min(recipe.max_tokens, recipe.max_length - len(tokens))) < 1:
                return [_failure(question, f"{len(tokens)} tokens of prompt fill max_length; raise it in --recipe")]
            params = replace(self._params, seed=seed, max_tokens=room)
        else:
            params = replace(inventing_params(~seed, _INVENTED_TOKENS), include_stop_str_in_output=True)
        try:
            generation = self._runner.prepare({"prompt_token_ids": tokens}, params)
        except ValueError as error:
            return [_failure(question, error)]
        if params.hidden_state_layers and self._latest is not None:  # spares the shared system prompt a pass
            generation.known_states = self._latest[1][: sum(takewhile(bool, map(eq, self._latest[0], tokens)))]
        self._runner.submit(generation, lambda: None, perf_counter())
        self._active[generation] = question
        return []

    def _take(self, question: Question, generation: Generation) -> list[Sample]:
        try:
            [output] = generation.result().outputs
            if question.opening is not None:
                text = (question.opening + output.text).strip()
                tokens = self._order.template.prepare(self._runner, text, SamplingParams()).prompt_token_ids
                return self._ask(Question(question.key, tokens))
        except ValueError as error:
            return [_failure(question, error)]
        prompt = generation.prompt_token_ids
        tokens = prompt + output.token_ids
        sample = Sample.of(question.key, tokens, [(len(prompt), len(tokens))], output.finish_reason)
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
