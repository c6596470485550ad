"""Detects from a model's files how it writes reasoning and tool calls, and makes parsers and grammars to match."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from outrider.errors import InputError
from outrider.files import read_optional_json
from outrider.text.conversation import template_reads
from outrider.text.replies.events import ReplyParser, Thinking
from outrider.text.replies.parser import CALLS_FIELD, REASONING_FIELDS, CallStyle, MarkerParser, TemplateParser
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

TOOL_CALL_PARSERS = {
    "hermes": CallStyle.TAGGED,
    "qwen3_coder": CallStyle.TAGGED,
    "qwen3_xml": CallStyle.TAGGED,
    "llama3_json": CallStyle.LLAMA,
    "llama4_json": CallStyle.LLAMA,
    "mistral": CallStyle.MISTRAL,
    "none": None,
}
REASONING_PARSERS = {
    "qwen3": Thinking(),
    "deepseek_r1": Thinking(),
    "mistral": Thinking("[THINK]", "[/THINK]"),
    "none": None,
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
        style = TOOL_CALL_PARSERS[tool_call_parser] if tool_call_parser else _style_of(text)
        thinking = REASONING_PARSERS[reasoning_parser] if reasoning_parser else _thinking_of(text)
        response_template = None if tool_call_parser or reasoning_parser else config.get("response_template")
        if response_template:
            _check_response_template(response_template, folder)
            thinking = _declared_thinking(response_template) or thinking
        tokens = added_tokens(folder, config)
        markers = [*(style.value if style else ()), *((thinking.start, thinking.end) if thinking else ())]
        special = [token["content"] for token in tokens if token.get("special")]
        return cls(
            template_takes_tools=template_reads(text, "tools"),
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
        style = CallStyle.FORCED if constrained else self.style
        return MarkerParser(self._thinking_after(prompt_tail), style if tools else None, parameter_schemas(tools or []))

    def tool_grammar(self, tools: list[Tool], tool_choice: Any, *, parallel: bool, prompt_tail: str) -> str:
        """A Lark grammar that forces a call. A named tool is called exactly once, whatever `parallel` says."""
        check_tools(tools, tool_choice)
        name = chosen_name(tool_choice)
        if name is None and tool_choice != "required":
            raise InputError(
                'tool_choice forces no call, so it has no grammar; use "required" or name a tool', "tool_choice"
            )
        schemas = parameter_schemas(tools)
        rules = call_rules(
            {name: schemas[name]} if name else schemas,
            self._arguments_key,
            several=parallel and name is None,
        )
        return grammar(rules, self._thinking_after(prompt_tail), self.token_ids)

    def call_or_json(self, tools: list[Tool], json_schema: Schema, *, parallel: bool, prompt_tail: str) -> str:
        """A Lark grammar for calls or else JSON of this schema. Its text is parsed as `tool_grammar`'s is."""
        calls, *rules = call_rules(parameter_schemas(tools), self._arguments_key, several=parallel, beside_json=True)
        rules = [f"{calls} | document", json_rule("document", json_schema), *rules]
        return grammar(rules, self._thinking_after(prompt_tail), self.token_ids)

    def after_reasoning(self, json_schema: Schema, prompt_tail: str) -> str | None:
        """A Lark grammar for free reasoning and then JSON. None if no reasoning can follow this prompt."""
        thinking = self._thinking_after(prompt_tail)
        return grammar([json_rule("answer", json_schema)], thinking, self.token_ids) if thinking else None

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


def _style_of(template: str) -> CallStyle | None:
    if "<tool_call>" in template:
        return CallStyle.TAGGED
    if "[TOOL_CALLS]" in template:
        return CallStyle.MISTRAL
    if "<|python_tag|>" in template or ("<|start_header_id|>" in template and '"parameters' in template):
        return CallStyle.LLAMA
    return None


def _thinking_of(template: str) -> Thinking | None:
    known = (thinking for thinking in REASONING_PARSERS.values() if thinking)
    return next((thinking for thinking in known if thinking.start in template or thinking.end in template), None)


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
