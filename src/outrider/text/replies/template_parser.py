"""The reply parser for a tokenizer's own `response_template`."""

import json
from typing import Any

from outrider.text.messages import map_texts
from outrider.text.replies.events import Event, EventWriter
from outrider.text.replies.tools import Tool

REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
CALLS_FIELD = "tool_calls"

_MALFORMED = (ValueError, KeyError, TypeError, SyntaxError, RecursionError)


class TemplateParser:
    """Parses by a `response_template`, through Transformers. Text streams, but a call is reported only once closed."""

    def __init__(self, template: dict[str, Any], prompt_tail: str, tools: list[Tool] | None) -> None:
        fields = {
            name: field | {"optional": True}
            for name, field in template["fields"].items()
            if tools or name != CALLS_FIELD
        }
        # Published patterns take a name for one word, though a tool's name may hold hyphens and dots.
        fields = map_texts(lambda text: text.replace(r"(?P<name>\w+)", r"(?P<name>[\w.:-]+)"), fields)
        self._template = template | {"fields": fields or {"content": {"content": "text"}}}
        self._tools = tools
        self._out = EventWriter(expects_calls=CALLS_FIELD in fields)
        self._unreported: list[str] = []
        self._finished = False
        try:
            self._parser = self._start(prompt_tail)
        except _MALFORMED:  # a broken call in the prompt is no fault of the reply
            self._parser = self._start("")
        if any(event["field"] in REASONING_FIELDS for event in self._parser.initial_events):
            self._out.start_reasoning()

    def feed(self, text: str) -> list[Event]:
        # Feed one character at a time, since Transformers drops all events of a feed that meets a malformed call.
        for character in text:
            self._unreported.append(character)
            try:
                self._report(self._parser.feed(character))
            except _MALFORMED:
                self._fall_back()
        return self._out.drain()

    def finish(self) -> list[Event]:
        self._finished = True
        try:
            self._report(self._parser.finalize()[1])
        except _MALFORMED:
            self._fall_back()
        self._out.finish()
        return self._out.drain()

    def _start(self, prefix: str) -> Any:
        from transformers.utils.chat_parsing import ResponseParser

        return ResponseParser(self._template, prefix=prefix, tools=self._tools)

    def _fall_back(self) -> None:
        """After a malformed call, report its text as content and start a new parser."""
        self._out.content("".join(self._unreported))
        self._unreported.clear()
        self._parser = self._start("")

    def _report(self, events: list[dict[str, Any]]) -> None:
        for event in events:
            field = event["field"]
            if field in REASONING_FIELDS:
                self._out.start_reasoning()
            if event["type"] == "region_chunk" and field != CALLS_FIELD:
                (self._out.reasoning if field in REASONING_FIELDS else self._out.content)(event["text"])
                self._unreported = list("".join(self._unreported).partition(event["text"])[2])
            elif event["type"] == "region_close":
                if field == CALLS_FIELD:
                    self._report_calls(event["value"])
                self._pass_closing_marker(self._template["fields"][field])

    def _pass_closing_marker(self, field: dict[str, Any]) -> None:
        """Drop a closed field's text from `_unreported`, so that a later fallback does not repeat it."""
        if "open" not in field and "open_pattern" not in field:
            return  # The next field's opening marker closed this one, and a fallback must still report it.
        # A pattern is known to have ended only one character later.
        is_late = "close_pattern" in field and not self._finished
        self._unreported = self._unreported[-1:] if is_late else []

    def _report_calls(self, value: Any) -> None:
        calls = [_name_and_arguments(call) for call in (value if isinstance(value, list) else [value])]
        if not calls:
            raise ValueError("the list of calls is empty")
        for name, arguments in calls:
            self._out.start_call(name)
            self._out.arguments(arguments)


def _name_and_arguments(call: Any) -> tuple[str, str]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError("the call has no name")
    arguments = function.get("arguments", function.get("parameters")) or {}
    return function["name"], arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
