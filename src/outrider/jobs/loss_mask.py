"""The loss mask of a conversation: which of its tokens the assistant wrote.

A turn is found by rendering the conversation again with that turn's text changed, and seeing which tokens differ.
Searching for role headers would not do, since a user can quote them.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Any

from outrider.jobs.prompts import ANY_LENGTH
from outrider.text.conversation import check_messages

if TYPE_CHECKING:
    from outrider.llm.input_processor import InputProcessor

_Messages = Sequence[Mapping[str, Any]]


def answer_mask(
    input_processor: "InputProcessor", messages: _Messages, variables: dict[str, Any] | None = None
) -> tuple[list[int], list[bool]]:
    """The conversation's ids, and for each whether it is part of an assistant's turn or the token that ends one.

    Role headers and whatever the template puts between turns are left out. So the mask may be all false.
    `variables` go to the chat template.
    """
    finder = _TurnFinder(input_processor, variables)
    tokens = finder.encode(messages)
    mask = [False] * len(tokens)
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            start, end = finder.span(messages, index, tokens)
            mask[start:end] = [True] * (end - start)
    return tokens, mask


def spans_of(mask: Sequence[bool]) -> list[tuple[int, int]]:
    """Where each run of true values starts and ends."""
    spans, end = [], 0
    for is_answer, run in groupby(mask):
        start, end = end, end + len(list(run))
        if is_answer:
            spans.append((start, end))
    return spans


class _TurnFinder:
    def __init__(self, input_processor: "InputProcessor", variables: dict[str, Any] | None) -> None:
        self._variables = variables
        self._input_processor, self._tokenizer = input_processor, input_processor.tokenizer
        self._ends = input_processor.end_tokens | {self._tokenizer.eos_token_id}

    def encode(self, messages: _Messages, *, to_answer: bool = False) -> list[int]:
        return self._input_processor.encode_chat(
            messages, limit=ANY_LENGTH, add_generation_prompt=to_answer, chat_template_kwargs=self._variables
        )[0]

    def span(self, messages: _Messages, index: int, tokens: list[int]) -> tuple[int, int]:
        """The range of `tokens` that the assistant wrote in this turn."""
        turn = messages[index]
        variant = self.encode([*messages[:index], _with_other_text(turn), *messages[index + 1 :]])
        if variant == tokens and not _calls_tool(turn):
            return 0, 0  # the template drops this turn
        start = _num_shared(tokens, variant)
        end = max(start, len(tokens) - _num_shared(reversed(tokens), reversed(variant)))
        # Reasoning and tool calls can come between the header and the text.
        opening = self.encode(messages[:index], to_answer=True) if index else tokens
        if len(opening) < start and tokens[: len(opening)] == opening and opening != self.encode(messages[:index]):
            start = len(opening)
        if _calls_tool(turn):
            return start, self._end_of_calls(tokens, start if variant == tokens else end)
        return start, self._end_of_turn(tokens, end)

    def _end_of_turn(self, tokens: list[int], end: int) -> int:
        """Extend `end` over the token that ends the turn, if only whitespace comes before it."""
        for position in range(end, len(tokens)):
            token = tokens[position]
            if token in self._ends or token in self._tokenizer.special_ids:
                return position + 1
            if self._tokenizer.decode([token]).strip():
                break
        return end

    def _end_of_calls(self, tokens: list[int], end: int) -> int:
        """The end of a turn with calls. Those hold special tokens, so look for an EOS or a plain turn's last token."""
        plain = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
        probe = self.encode(plain)
        end_tokens = self._ends | {probe[self.span(plain, 1, probe)[1] - 1]} & self._tokenizer.special_ids
        return next((position + 1 for position in range(end, len(tokens)) if tokens[position] in end_tokens), end)


def _calls_tool(turn: Mapping[str, Any]) -> bool:
    return bool(turn.get("tool_calls") or turn.get("function_call"))


def _with_other_text(turn: Mapping[str, Any]) -> dict[str, Any]:
    """The turn with a text that neither starts nor ends as its own does."""
    text = check_messages([turn])[0]["content"].strip()
    return {**turn, "content": next(digit for digit in "012" if digit not in text[:1] + text[-1:])}


def _num_shared(first: Iterable[int], second: Iterable[int]) -> int:
    count = 0
    for ours, theirs in zip(first, second, strict=False):
        if ours != theirs:
            break
        count += 1
    return count
