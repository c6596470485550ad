"""Showing one answer as it comes, and the lines that follow it."""

from collections.abc import Callable
from contextlib import closing
from typing import TYPE_CHECKING

from outrider.cli import terminal
from outrider.outputs import CompletionOutput

if TYPE_CHECKING:
    from outrider.llm.llm_engine import LLMEngine
    from outrider.llm.output_processor import Generation

DEFAULT_MAX_TOKENS = 1024


def stream_answer(
    llm: "LLMEngine",
    generation: "Generation",
    *,
    draft_colour: str | None = None,
    should_stop: Callable[[], bool] = lambda: False,
) -> None:
    """Write the answer to standard output, and end its last line."""
    last = ""
    try:
        with closing(llm.stream(generation)) as steps:
            for pieces in steps:
                for piece in pieces:
                    terminal.write(last := piece.text, draft_colour if piece.drafted else None)
                if should_stop():
                    break
    finally:
        if last and not last.endswith("\n"):
            terminal.write("\n")


def speed_line(outputs: list[CompletionOutput]) -> str:
    """The speed of one prompt's answers, which are decoded together."""
    num_tokens = sum(len(output.token_ids) for output in outputs)
    num_decoded = num_tokens - len(outputs)
    num_steps = sum(output.metrics.num_steps for output in outputs)
    first = min(output.metrics.first_token_seconds for output in outputs)
    last = max(output.metrics.first_token_seconds + output.metrics.decode_seconds for output in outputs)
    parts = [terminal.counted(num_tokens, "token")]
    if num_steps and last > first:
        parts += [f"{num_decoded / (last - first):.1f} tokens/s", f"{num_decoded / num_steps:.2f} tokens/step"]
    return ", ".join([*parts, f"first token in {first:.2f} s"])


def fills_context(llm: "LLMEngine", generation: "Generation", output: CompletionOutput) -> bool:
    length = len(generation.prompt_token_ids) + len(output.token_ids)
    return output.finish_reason == "length" and length >= llm.max_model_len


def default_limit_note() -> str:
    return f"Stopped at {DEFAULT_MAX_TOKENS:,} tokens; --max-tokens raises the limit."
