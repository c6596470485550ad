"""Tells a model's reasoning from its answer, for the commands that show them apart."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from outrider.text.replies import Content, Reasoning, ReplyFormat, ReplyParser

if TYPE_CHECKING:
    from outrider.llm.llm_engine import LLMEngine

TAIL_TOKENS = 64  # So much of a prompt's end holds the header of the turn to answer.


class ReasoningReader:
    """Reads the replies of one model. A prompt is given as its tokens, or as the last `TAIL_TOKENS` of them."""

    def __init__(self, llm: "LLMEngine", *, uses_template: bool) -> None:
        self.format = ReplyFormat.detect(llm.checkpoint.tokenizer_folder)
        self._tokenizer = llm.tokenizer
        self.reasons = uses_template and self.format.reasoning_parser_name is not None

    def can_follow(self, prompt: Sequence[int]) -> bool:
        """Whether the reply to this prompt may open with reasoning."""
        thinking = self.format.thinking
        return self.reasons and (thinking is None or thinking.after(self._tail(prompt)) is not None)

    def parser(self, prompt: Sequence[int]) -> ReplyParser:
        return self.format.parser(self._tail(prompt), None)

    def split(self, prompt: Sequence[int], answer: Mapping[str, Any]) -> tuple[str, str]:
        """The reasoning and the rest of a finished answer, which is given as a record's fields."""
        text = answer["text"]
        if not self.can_follow(prompt):
            return "", text
        if self.format.needs_special_tokens:  # The record's text lacks the markers.
            stop = answer["stop_reason"]
            ends_on_token = answer["finish_reason"] == "stop" and not isinstance(stop, str)
            text = self._tokenizer.decode(
                answer["token_ids"][: -1 if ends_on_token else None], skip_special_tokens=False
            )
            text = text.rpartition(stop)[0] if isinstance(stop, str) and stop in text else text
        parser = self.parser(prompt)
        events = [*parser.feed(text), *parser.finish()]
        reasoning = "".join(event.text for event in events if isinstance(event, Reasoning))
        return reasoning, "".join(event.text for event in events if isinstance(event, Content))

    def is_cut_off(self, prompt: Sequence[int], answer: Mapping[str, Any]) -> bool:
        """Whether a length limit ended the reply before anything but reasoning was written."""
        return answer["finish_reason"] == "length" and self.can_follow(prompt) and not self.split(prompt, answer)[1]

    def _tail(self, prompt: Sequence[int]) -> str:
        return self._tokenizer.decode(prompt[-TAIL_TOKENS:], skip_special_tokens=False)
