"""What the target is asked: the user's prompts, or ones that it invents."""

import logging
import random
from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from typing import NamedTuple

from outrider.config import SamplingParams
from outrider.jobs.masks import answer_mask, spans_of
from outrider.jobs.train.recipe import Order
from outrider.jobs.train.store import Sample, digest
from outrider.llm.runner import Runner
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


class Question(NamedTuple):
    key: str
    tokens: Sequence[int]
    opening: str | None = None  # if set, the tokens end in it, and the model first completes the prompt


def inventing_params(seed: int, max_tokens: int) -> SamplingParams:
    return SamplingParams(min_p=0.003, max_tokens=max_tokens, stop=["\n", ". ", "?"], seed=seed, speculate=False)


def invented_questions(runner: Runner, order: Order) -> Iterator[Question]:
    template = order.template
    for number in count():
        key = digest("invented", number)
        opening = random.Random(key).choice(OPENINGS)
        if template.applies_to(runner):
            messages = template.conversation([{"role": "user", "content": opening}])
            tokens, _ = runner.intake.encode_chat(messages, add_generation_prompt=False, continue_final_message=True)
            yield Question(key, tokens, opening)
        else:
            yield Question(key, runner.tokenizer.encode(opening))


def read_rows(runner: Runner, order: Order, rows: Sequence[PromptRow]) -> tuple[list[Question], list[Sample]]:
    """The prompts to answer, in an order that mixes them whatever the file's, and the answers that are given."""
    questions, given, faults = [], [], []
    limit = min(order.recipe.max_length, runner.max_model_len)
    for key, row in sorted({digest(row.text, row.messages): row for row in rows}.items()):
        try:
            if order.keep_answers and (_has_answer(row) or (order.template.raw and row.text)):
                given.append(_given(runner, order, digest("given", key), row, limit))
                continue
            generation = order.template.prepare(runner, row.messages or row.text or "", SamplingParams())
            if generation.pictures:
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


def warn_of_failures(samples: Iterable[Sample], order: Order, rows: Sequence[PromptRow]) -> None:
    if failed := [sample for sample in samples if sample.failure is not None]:
        lines = {digest(row.text, row.messages): f"{order.prompts}, line {row.line}: " for row in rows}
        first = f"{lines.get(failed[0].key, '')}{failed[0].failure}"
        _log.warning("prompts that could not be answered: %d. One of them: %s", len(failed), first)


def _has_answer(row: PromptRow) -> bool:
    return any(message["role"] == "assistant" for message in row.messages or ())


def _given(runner: Runner, order: Order, key: str, row: PromptRow, limit: int) -> Sample:
    if row.messages is None:
        tokens = runner.tokenizer.encode(row.text or "")
        mask = [True] * len(tokens)
    else:
        messages = order.template.conversation(row.messages)
        if runner.intake.encode_chat(messages, add_generation_prompt=False)[1]:
            raise ValueError("it holds an image")
        tokens, mask = answer_mask(runner.intake, messages)
    if not any(mask[2:limit]):
        raise ValueError(f"no answer lies within its first {limit} tokens (max_length)")
    spans = spans_of(mask[:limit])
    return Sample.of(key, tokens[: spans[-1][1]], spans, "given")
