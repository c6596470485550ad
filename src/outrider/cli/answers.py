"""One answer on the command line: its default length, its text as it streams, and why it stopped."""

import sys
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING

from outrider.cli import terminal
from outrider.cli.terminal import DEFAULT_MAX_TOKENS
from outrider.config import SamplingParams
from outrider.jobs.prompts import Template
from outrider.jobs.reasoning import ReasoningReader
from outrider.outputs import CompletionOutput
from outrider.text.replies import Content, Event, Reasoning

if TYPE_CHECKING:
    from outrider.llm.llm_engine import LLMEngine
    from outrider.llm.output_processor import Generation

REASONING_TOKENS = 15 * 1024  # The default length's room for reasoning, beside `DEFAULT_MAX_TOKENS` for the answer.
CUT_OFF_REMEDY = "--max-tokens raises the limit, --thinking-token-budget shortens reasoning, and --no-think skips it."


def with_room_for_reasoning(
    llm: "LLMEngine", template: Template, reader: ReasoningReader, params: SamplingParams
) -> SamplingParams:
    """The options with a longer default length, if the model will reason first."""
    if template.no_think or not reader.reasons or not reader.can_follow(template.probe(llm)):
        return params
    budget = params.thinking_token_budget
    return replace(params, max_tokens=DEFAULT_MAX_TOKENS + (REASONING_TOKENS if budget is None else budget))


def default_limit_note(params: SamplingParams) -> str:
    return f"Stopped at {params.max_tokens:,} tokens; --max-tokens raises the limit."


def fills_context(llm: "LLMEngine", generation: "Generation", output: CompletionOutput) -> bool:
    length = len(generation.prompt_token_ids) + len(output.token_ids)
    return output.finish_reason == "length" and length >= llm.max_model_len


def cut_off_note(llm: "LLMEngine", reader: ReasoningReader, generation: "Generation") -> str | None:
    """What to say if a limit ended an answer in its reasoning."""
    for output in generation.result().outputs if generation.params.structured_outputs is None else ():
        if not reader.is_cut_off(generation.prompt_token_ids, vars(output)):
            continue
        if fills_context(llm, generation, output):
            return (
                f"The context of {llm.max_model_len:,} tokens filled up during reasoning, before the answer began; "
                "--thinking-token-budget shortens reasoning, and --no-think skips it."
            )
        stopped = terminal.counted(len(output.token_ids), "token")
        return f"Stopped during reasoning, after {stopped} and before the answer began; {CUT_OFF_REMEDY}"
    return None


class AnswerPrinter:
    """Streams answers to standard output. A terminal shows reasoning apart, and anything else gets the plain text.

    Attributes:
        params: The options to generate with, which keep special tokens in the text if those mark the reasoning.
    """

    def __init__(self, reader: ReasoningReader, params: SamplingParams, draft_colour: str | None = None) -> None:
        self._reader, self._draft_colour = reader, draft_colour
        # A grammar leaves no room for reasoning, and whoever asks for special tokens wants to see the markers.
        is_plain = params.structured_outputs is not None or not params.skip_special_tokens
        self._separates = reader.reasons and sys.stdout.isatty() and not is_plain
        needs_markers = self._separates and reader.format.needs_special_tokens
        self.params = replace(params, skip_special_tokens=False) if needs_markers else params
        self._last, self._in_reasoning = "", False

    def stream(
        self, llm: "LLMEngine", generation: "Generation", should_stop: Callable[[], bool] = lambda: False
    ) -> None:
        """Write the answer, and end its last line."""
        parser = self._reader.parser(generation.prompt_token_ids) if self._separates else None
        self._last, self._in_reasoning = "", False
        try:
            with closing(llm.stream(generation)) as steps:
                for pieces in steps:
                    for piece in pieces:
                        self._show(parser.feed(piece.text) if parser else [Content(piece.text)], piece.drafted)
                    if should_stop():
                        break
            self._show(parser.finish() if parser else [], drafted=False)
        finally:
            self._end_line()

    def _show(self, events: Iterable[Event], drafted: bool) -> None:
        for event in events:
            if not isinstance(event, Reasoning | Content):
                continue
            if isinstance(event, Reasoning) != self._in_reasoning:
                # Headings mark the two parts, since colour may be off.
                self._end_line()
                terminal.write("\n[answer]\n" if self._in_reasoning else "[reasoning]\n", terminal.DIM)
                self._in_reasoning = not self._in_reasoning
            colours = [terminal.DIM if self._in_reasoning else None, self._draft_colour if drafted else None]
            terminal.write(event.text, ";".join(filter(None, colours)))
            self._last = event.text

    def _end_line(self) -> None:
        if self._last and not self._last.endswith("\n"):
            terminal.write("\n")
