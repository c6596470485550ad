"""Turns a command's prompts into checked generations, following its flags for the chat template."""

import json
import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from outrider.config import SamplingParams
from outrider.jobs.reasoning import ReasoningReader
from outrider.text.prompt_files import PromptRow
from outrider.text.prompt_settings import TEMPLATE_KWARGS

if TYPE_CHECKING:
    from outrider.llm.llm_engine import LLMEngine
    from outrider.llm.output_processor import Generation

_log = logging.getLogger("outrider")

ANY_LENGTH = 2**31  # The `limit` of `encode_chat` for a conversation that may be longer than the context.

_SWITCHES = ("enable_thinking", "thinking")  # Templates call their switch for reasoning by one of these names.
_PROBE = [{"role": "user", "content": "Hello"}]


@dataclass(frozen=True, kw_only=True)
class Template:
    """How a prompt is put to the model: as bare text, or through the chat template after an optional system message.

    The fields are named after their flags. All but the first two are None unless given, so that stored runs resume.
    """

    raw: bool = False
    system: str | None = None
    no_think: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        if self.raw and self._flags:
            raise ValueError(f"{self._flags[0]} needs the chat template, which --raw turns off; leave one of them out")
        for name in _SWITCHES:
            if self.no_think and self.variables[name]:
                raise ValueError(f"--no-think contradicts {name} in --chat-template-kwargs; leave one of them out")

    @classmethod
    def from_flags(cls, raw: bool, system: str | None, no_think: bool, kwargs: str | None) -> "Template":
        try:
            variables = {} if kwargs is None else json.loads(kwargs)
        except (ValueError, RecursionError):
            variables = None
        if not isinstance(variables, dict):
            example = '{"reasoning_effort": "low"}'
            raise ValueError(f"--chat-template-kwargs takes a JSON object, as in '{example}', not {kwargs!r:.200}")
        return cls(raw=raw, system=system, no_think=no_think or None, chat_template_kwargs=variables or None)

    @property
    def variables(self) -> dict[str, Any]:
        """What the chat template is given beside the messages."""
        return dict.fromkeys(_SWITCHES if self.no_think else (), False) | (self.chat_template_kwargs or {})

    @property
    def _flags(self) -> list[str]:
        """The flags that were given and need the chat template."""
        names = [name for name in ("system", "no_think", "chat_template_kwargs") if getattr(self, name) is not None]
        return ["--" + name.replace("_", "-") for name in names]

    def given(self) -> dict[str, Any]:
        """The fields as stored runs hash them, which is without the optional ones that are not set."""
        return {name: value for name, value in asdict(self).items() if name == "system" or value is not None}

    def applies_to(self, llm: "LLMEngine") -> bool:
        return not self.raw and (llm.tokenizer.has_chat_template or llm.loader.takes_images)

    def reader(self, llm: "LLMEngine") -> ReasoningReader:
        return ReasoningReader(llm, uses_template=self.applies_to(llm))

    def check(self, llm: "LLMEngine") -> None:
        """Refuse a flag that this model's template would ignore. What it heeds is found by rendering a short chat."""
        if not self.variables:
            return
        if not self.applies_to(llm):
            raise ValueError(f"{self._flags[-1]} needs a chat template, and this model has none; leave it out")
        reader = self.reader(llm)
        plain = replace(self, no_think=None, chat_template_kwargs=None)
        for name, value in (self.chat_template_kwargs or {}).items():
            if not reader.format.template_reads(name) and plain.probe(llm, **{name: value}) == plain.probe(llm):
                raise ValueError(f"--chat-template-kwargs sets {name!r}, which the chat template ignores; remove it")
        if self.no_think and self.probe(llm) == self.probe(llm, **dict.fromkeys(_SWITCHES, True)):
            if reader.can_follow(self.probe(llm)):
                remedy = "remove any switch for it from --system, or limit it with --thinking-token-budget"
                if reader.format.template_reads("reasoning_effort"):
                    remedy = """shorten it with --chat-template-kwargs '{"reasoning_effort": "low"}'"""
                raise ValueError(f"--no-think cannot turn off this model's reasoning; {remedy}")
            _log.warning("--no-think changes nothing, since this model's chat template has no switch for reasoning")

    def probe(self, llm: "LLMEngine", /, **variables: Any) -> list[int]:
        """The tokens of a short conversation, with these variables in place of the flags' own."""
        messages, variables = self.conversation(_PROBE), self.variables | variables
        return llm.input_processor.encode_chat(messages, limit=ANY_LENGTH, chat_template_kwargs=variables)[0]

    def prepare(self, llm: "LLMEngine", prompt: str | list[dict[str, Any]], params: SamplingParams) -> "Generation":
        if isinstance(prompt, str):
            if not self._flags and not self.applies_to(llm):  # a base model has no template, and continues text
                return llm.prepare(prompt, params)
            prompt = [{"role": "user", "content": prompt}]
        return llm.prepare_chat(self.conversation(prompt), params, chat_template_kwargs=self.variables)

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
        """Check every row, naming the first bad one by its line in `source`. A row's own settings replace the flags."""
        generations = []
        for row in rows:
            try:
                template, own = self._for_row(row, params)
                generations.append(template.prepare(llm, row.messages or row.text or "", own))
            except ValueError as error:
                raise ValueError(f"{source}, line {row.line}: {error}") from None
        return generations

    def _for_row(self, row: PromptRow, params: SamplingParams) -> tuple["Template", SamplingParams]:
        settings, template = dict(row.settings), self
        if variables := settings.pop(TEMPLATE_KWARGS, None):
            if self.raw:
                raise ValueError(f"the row's {TEMPLATE_KWARGS} need the chat template; leave --raw out")
            template = replace(self, no_think=None, chat_template_kwargs=self.variables | variables)
        try:
            return template, replace(params, **settings) if settings else params
        except ValueError as error:
            raise ValueError(f"{error}. If the field is data and not a setting, rename it") from None
