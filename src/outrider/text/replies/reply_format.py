"""Detects from a model's files how it writes reasoning and tool calls, and makes parsers and grammars to match."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from outrider.errors import InputError
from outrider.files import read_optional_json
from outrider.text.adaptation import takes_tools
from outrider.text.markers import (
    GEMMA_THINKING,
    HARMONY_THINKING,
    MISTRAL_THINKING,
    CallStyle,
    Thinking,
    style_of,
    thinking_of,
)
from outrider.text.replies.events import ReplyParser
from outrider.text.replies.harmony import harmony_rules
from outrider.text.replies.parser import HarmonyParser, MarkerParser
from outrider.text.replies.template_parser import CALLS_FIELD, REASONING_FIELDS, TemplateParser
from outrider.text.replies.tools import (
    Schema,
    Tool,
    call_rules,
    check_tools,
    chosen_name,
    grammar,
    json_rule,
    parameter_schemas,
)
from outrider.text.template_probe import template_reads

# The names are vLLM's. The first one of each format is the one that is reported.
TOOL_CALL_PARSERS = {
    "hermes": CallStyle.TAGGED,
    "qwen3_coder": CallStyle.TAGGED,
    "qwen3_xml": CallStyle.TAGGED,
    "llama3_json": CallStyle.LLAMA,
    "llama4_json": CallStyle.LLAMA,
    "mistral": CallStyle.MISTRAL,
    "granite": CallStyle.GRANITE,
    "granite4": CallStyle.TAGGED,
    "glm45": CallStyle.GLM,
    "glm47": CallStyle.GLM,
    "lfm2": CallStyle.PYTHONIC,
    "pythonic": CallStyle.PYTHONIC,
    "llama4_pythonic": CallStyle.PYTHONIC,
    "openai": CallStyle.HARMONY,
    "phi4_mini_json": CallStyle.PHI,
    "gemma4": CallStyle.GEMMA,
    "none": None,
}
REASONING_PARSERS = {
    "qwen3": Thinking(),
    "deepseek_r1": Thinking(),
    "deepseek_v3": Thinking(),
    "glm45": Thinking(),
    "glm47": Thinking(),
    "nemotron_v3": Thinking(),
    "olmo3": Thinking(),
    "mistral": MISTRAL_THINKING,
    "granite": Thinking("Here is my thought process:", "Here is my response:"),
    "gemma4": GEMMA_THINKING,
    "openai_gptoss": HARMONY_THINKING,
    "none": None,
}
_THINKING_OF_STYLE: dict[CallStyle | None, Thinking] = {
    CallStyle.GEMMA: GEMMA_THINKING,
    CallStyle.HARMONY: HARMONY_THINKING,
}


@dataclass(frozen=True)
class ReplyFormat:
    """How one model marks reasoning and tool calls. It is immutable, so requests can share it.

    A `prompt_tail` is the rendered prompt, or its end from the header of the last assistant turn.
    """

    template_takes_tools: bool = False
    needs_special_tokens: bool = False
    style: CallStyle | None = None
    thinking: Thinking | None = None
    response_template: dict[str, Any] | None = None
    token_ids: Mapping[str, int] = field(default_factory=dict, repr=False)
    template: str = field(default="", repr=False)

    @classmethod
    def detect(
        cls,
        folder: Path,
        *,
        tool_call_parser: str | None = None,
        reasoning_parser: str | None = None,
        chat_template: str | None = None,
    ) -> "ReplyFormat":
        """Read the format from a model's folder. `chat_template` is the text of one that replaces the model's."""
        _check_choice("tool_call_parser", tool_call_parser, TOOL_CALL_PARSERS)
        _check_choice("reasoning_parser", reasoning_parser, REASONING_PARSERS)
        config = read_optional_json(folder / "tokenizer_config.json")
        text = chat_template or template_text(folder, config)
        style = _chosen_style(tool_call_parser, text, config)
        thinking = thinking_of(text) or _THINKING_OF_STYLE.get(style)
        thinking = REASONING_PARSERS[reasoning_parser] if reasoning_parser else thinking
        response_template = None if tool_call_parser or reasoning_parser else config.get("response_template")
        if style in (CallStyle.GEMMA, CallStyle.HARMONY) or (style is CallStyle.TAGGED and "<function=" in text):
            response_template = None  # The parsers by name stream these formats' arguments, and bear their slips.
        if response_template:
            _check_response_template(response_template, folder)
            thinking = _declared_thinking(response_template) or thinking
        tokens = added_tokens(folder, config)
        markers = [*(style.value if style else ()), *((thinking.start, thinking.end) if thinking else ())]
        special = [token["content"] for token in tokens if token.get("special")]
        return cls(
            template_takes_tools=takes_tools(text),
            needs_special_tokens=bool(response_template) or any(t in marker for t in special for marker in markers),
            style=style,
            thinking=thinking,
            response_template=response_template or None,
            token_ids={token["content"]: token["id"] for token in tokens if token["content"].strip()},
            template=text,
        )

    def template_reads(self, variable: str) -> bool:
        return template_reads(self.template, variable)

    @property
    def escapes_arguments(self) -> bool:
        """Whether a call writes text as JSON does, and not as it is."""
        return self.style not in (CallStyle.GLM, CallStyle.GEMMA) and "<function=" not in self.template

    @property
    def parses_tools(self) -> bool:
        """Whether calls are recognised in free text, as tool_choice "auto" needs. Forced calls always are."""
        if self.response_template:
            return CALLS_FIELD in self.response_template["fields"]
        return self.style is not None

    @property
    def tool_parser_name(self) -> str | None:
        if self.response_template:
            return "response_template" if self.parses_tools else None
        if self.style is CallStyle.TAGGED and "<function=" in self.template:
            return "qwen3_xml"
        return next((name for name, style in TOOL_CALL_PARSERS.items() if style and style is self.style), None)

    @property
    def reasoning_parser_name(self) -> str | None:
        if self.response_template and not self.response_template["fields"].keys().isdisjoint(REASONING_FIELDS):
            return "response_template"
        return next((name for name, marks in REASONING_PARSERS.items() if marks and marks == self.thinking), None)

    def parser(self, prompt_tail: str, tools: list[Tool] | None, *, constrained: bool = False) -> ReplyParser:
        """A parser for one reply. Without `tools`, calls stay content. `constrained` is for `tool_grammar`'s text."""
        if self.response_template and not constrained:
            return TemplateParser(self.response_template, prompt_tail, tools)
        thinking = self._thinking_after(prompt_tail)
        reasons_in_harmony = self.thinking is not None and self.thinking.is_harmony
        if (
            (thinking and thinking.is_harmony)
            if constrained
            else (reasons_in_harmony or self.style is CallStyle.HARMONY)
        ):
            return HarmonyParser(prompt_tail, calls=bool(tools), reasons=reasons_in_harmony)
        style = CallStyle.FORCED if constrained else self.style
        return MarkerParser(thinking, style if tools else None, parameter_schemas(tools or []))

    def tool_grammar(self, tools: list[Tool], tool_choice: Any, *, parallel: bool, prompt_tail: str) -> str:
        """A Lark grammar that forces a call. A named tool is called exactly once, whatever `parallel` says."""
        check_tools(tools, tool_choice)
        name = chosen_name(tool_choice)
        if name is None and tool_choice != "required":
            raise InputError(
                'tool_choice forces no call, so it has no grammar; use "required" or name a tool', "tool_choice"
            )
        schemas = parameter_schemas(tools)
        return self._grammar({name: schemas[name]} if name else schemas, None, parallel and not name, prompt_tail)

    def call_or_json(self, tools: list[Tool], json_schema: Schema, *, parallel: bool, prompt_tail: str) -> str:
        """A Lark grammar for calls or else JSON of this schema. Its text is parsed as `tool_grammar`'s is."""
        return self._grammar(parameter_schemas(tools), json_schema, parallel, prompt_tail)

    def after_reasoning(self, json_schema: Schema, prompt_tail: str) -> str | None:
        """A Lark grammar for free reasoning and then JSON. None if no reasoning can follow this prompt."""
        return self._grammar({}, json_schema, False, prompt_tail) if self._thinking_after(prompt_tail) else None

    def _grammar(self, schemas: dict[str, Schema], json_schema: Schema | None, several: bool, prompt_tail: str) -> str:
        """Reasoning, if any can follow, and then calls to the tools of `schemas` or JSON of `json_schema`."""
        thinking = self._thinking_after(prompt_tail)
        if thinking and thinking.is_harmony:
            rules = harmony_rules(schemas, json_schema, self.token_ids)
        elif json_schema is None:
            rules = call_rules(schemas, self._arguments_key, several=several)
        elif schemas:
            calls, *rules = call_rules(schemas, self._arguments_key, several=several, beside_json=True)
            rules = [f"{calls} | document", json_rule("document", json_schema), *rules]
        else:
            rules = [json_rule("answer", json_schema)]
        return grammar(rules, thinking, self.token_ids)

    @property
    def _arguments_key(self) -> str:
        return "parameters" if self.style is CallStyle.LLAMA else "arguments"

    def _thinking_after(self, prompt_tail: str) -> Thinking | None:
        return self.thinking.after(prompt_tail) if self.thinking else None


def _check_choice(name: str, value: str | None, choices: Collection[str]) -> None:
    if value is not None and value not in choices:
        raise InputError(f"{name} {value!r} is unknown; use one of {', '.join(choices)}", name)


def _check_response_template(template: Any, folder: Path) -> None:
    from transformers.utils.chat_parsing import ResponseParser

    try:
        ResponseParser(template, prefix="")
    except Exception as error:  # its patterns are compiled by a library with exceptions of its own
        raise ValueError(
            f"the response_template in {folder} is invalid ({error}); set tool_call_parser or reasoning_parser"
        ) from error


def _chosen_style(tool_call_parser: str | None, template: str, config: dict[str, Any]) -> CallStyle | None:
    own = style_of(template)
    if tool_call_parser is None:
        return own or (CallStyle.GEMMA if "gemma4-tool-call" in str(config.get("response_schema")) else None)
    chosen = TOOL_CALL_PARSERS[tool_call_parser]
    # Phi-4-mini is prompted in its own format whatever the parser, and its parser reads Hermes's calls too.
    return own if own is CallStyle.PHI and chosen is CallStyle.TAGGED else chosen


def _declared_thinking(response_template: dict[str, Any]) -> Thinking | None:
    for name in REASONING_FIELDS:
        start, end = (response_template["fields"].get(name, {}).get(key) for key in ("open", "close"))
        if isinstance(start, str) and isinstance(end, str) and start.strip() and end.strip():
            return Thinking(start.strip(), end.strip())
    return None


def template_text(folder: Path, config: dict[str, Any]) -> str:
    """The default chat template and the one for tool use, joined. Files take precedence over the configuration."""
    paths = [folder / "chat_template.jinja", folder / "additional_chat_templates" / "tool_use.jinja"]
    if texts := [path.read_text(encoding="utf-8", errors="replace") for path in paths if path.is_file()]:
        return "\n".join(texts)
    templates = config.get("chat_template") or ""
    if isinstance(templates, list):
        templates = {entry["name"]: entry["template"] for entry in templates}
    if isinstance(templates, dict):
        return "\n".join(templates.get(name, "") for name in ("default", "tool_use"))
    return templates


def added_tokens(folder: Path, config: dict[str, Any]) -> list[dict[str, Any]]:
    """Entries with `id`, `content` and `special`. Either file can make a token special."""
    tokens = {int(key): entry | {"id": int(key)} for key, entry in config.get("added_tokens_decoder", {}).items()}
    for entry in read_optional_json(folder / "tokenizer.json").get("added_tokens", []):
        tokens[entry["id"]] = entry | {"special": entry.get("special") or tokens.get(entry["id"], {}).get("special")}
    return list(tokens.values())
