"""The reply parsers: for the formats that are known by name, and for a tokenizer's own `response_template`."""

import json
import re
from enum import Enum
from typing import Any

from outrider.text.replies.calls import Read, Reader, read_json_calls, read_value, read_xml_call
from outrider.text.replies.events import Event, EventWriter, Thinking
from outrider.text.replies.tools import NAME_CHARACTERS, Schema, Tool

_NAME = re.compile(f"{NAME_CHARACTERS}*")

REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
CALLS_FIELD = "tool_calls"

_MALFORMED = (ValueError, KeyError, TypeError, SyntaxError, RecursionError)


class CallStyle(Enum):
    """How a model writes calls. The value holds the markers, the opening one first."""

    TAGGED = ("<tool_call>", "</tool_call>")
    LLAMA = ("<|python_tag|>",)
    MISTRAL = ("[TOOL_CALLS]", "[ARGS]")
    FORCED = ()


class MarkerParser:
    """Parses the formats that are known by name: optional reasoning, and then content with calls in it."""

    def __init__(self, thinking: Thinking | None, style: CallStyle | None, schemas: dict[str, Schema]) -> None:
        self._style = style
        self._schemas = schemas
        self._reader = Reader()
        self._out = EventWriter(expects_calls=style is not None)
        self._steps = self._read_reply(thinking)

    def feed(self, text: str) -> list[Event]:
        assert not self._reader.ended
        self._reader.add(text)
        next(self._steps, None)
        return self._out.drain()

    def finish(self) -> list[Event]:
        self._reader.ended = True
        next(self._steps, None)
        self._out.finish()
        return self._out.drain()

    def _read_reply(self, thinking: Thinking | None) -> Read[None]:
        reader, out = self._reader, self._out
        if thinking:
            yield from reader.space()
            if (yield from reader.take(thinking.start)) or thinking.is_open:
                out.start_reasoning()
                yield from reader.until(thinking.end, out.reasoning)
                reader.release()
        if self._style in (CallStyle.LLAMA, CallStyle.FORCED):
            yield from read_json_calls(reader, out, self._schemas)
        out.content(reader.release())
        marker = self._style.value[0] if self._style and self._style.value else None
        while (yield from reader.until(marker, out.content)):
            if self._style is CallStyle.TAGGED:
                yield from self._read_tagged()
            elif self._style is CallStyle.MISTRAL:
                yield from self._read_mistral()
            else:
                yield from read_json_calls(reader, out)
            out.content(reader.release())

    def _read_tagged(self) -> Read[None]:
        """Read the inside of <tool_call>, as XML or JSON. Models trained on one form sometimes write the other."""
        reader, out = self._reader, self._out
        num_calls = out.num_calls
        yield from reader.space()
        if (yield from reader.peek()) == "<":
            while (yield from read_xml_call(reader, out, self._schemas)):
                yield from reader.space()
                if (yield from reader.take_closing("</tool_call>")):
                    reader.release()
                    return
        else:
            yield from read_json_calls(reader, out)
        if out.num_calls > num_calls:
            yield from reader.space()
            leftover = reader.release()
            if (yield from reader.take_closing("</tool_call>")):
                reader.release()
                leftover = leftover.strip()
            out.content(leftover)

    def _read_mistral(self) -> Read[None]:
        reader, out = self._reader, self._out
        yield from reader.space()
        name = yield from reader.word(_NAME)
        if not name:
            yield from read_json_calls(reader, out)
            return
        yield from reader.take("[ARGS]")
        yield from reader.space()
        if (yield from reader.peek()) == "{":
            out.start_call(name)
            yield from read_value(reader, out.arguments)
            reader.release()


class TemplateParser:
    """Parses by a `response_template`, through Transformers. Text streams, but a call is reported only once closed."""

    def __init__(self, template: dict[str, Any], prompt_tail: str, tools: list[Tool] | None) -> None:
        fields = {
            name: field | {"optional": True}
            for name, field in template["fields"].items()
            if tools or name != CALLS_FIELD
        }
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
