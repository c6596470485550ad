"""Turns a command's prompts into checked generations, following its --raw and --system flags."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from outrider.config import SamplingParams
from outrider.text.prompt_files import PromptRow

if TYPE_CHECKING:
    from outrider.llm.llm_engine import LLMEngine
    from outrider.llm.output_processor import Generation


@dataclass(frozen=True, kw_only=True)
class Template:
    """How a prompt is put to the model: as bare text, or through the chat template after an optional system message."""

    raw: bool = False
    system: str | None = None

    def __post_init__(self) -> None:
        if self.raw and self.system is not None:
            raise ValueError("--system needs the chat template, which --raw turns off; leave one of them out")

    def applies_to(self, llm: "LLMEngine") -> bool:
        return not self.raw and (llm.tokenizer.has_chat_template or llm.loader.takes_images)

    def prepare(self, llm: "LLMEngine", prompt: str | list[dict[str, Any]], params: SamplingParams) -> "Generation":
        if isinstance(prompt, str):
            if self.system is None and not self.applies_to(llm):  # a base model has no template, and continues text
                return llm.prepare(prompt, params)
            prompt = [{"role": "user", "content": prompt}]
        return llm.prepare_chat(self.conversation(prompt), params)

    def conversation(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """The messages as the chat template gets them."""
        if self.raw:
            raise ValueError("a conversation needs the chat template; leave --raw out")
        if self.system is None:
            return messages
        if messages[0]["role"] in ("system", "developer"):
            raise ValueError("the row has a system message of its own; remove it, or leave --system out")
        return [{"role": "system", "content": self.system}, *messages]

    def prepare_rows(
        self, llm: "LLMEngine", source: Path | str, rows: Sequence[PromptRow], params: SamplingParams
    ) -> list["Generation"]:
        """Check every row, naming the first bad one by its line in `source`."""
        generations = []
        for row in rows:
            try:
                generations.append(self.prepare(llm, row.messages or row.text or "", params))
            except ValueError as error:
                raise ValueError(f"{source}, line {row.line}: {error}") from None
        return generations
