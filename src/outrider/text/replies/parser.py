"""The parser for the formats that are known by name."""

import re
from enum import Enum

from outrider.text.replies.events import Event, EventWriter
from outrider.text.replies.json_calls import read_json_calls, read_value
from outrider.text.replies.reader import Read, Reader
from outrider.text.replies.thinking import Thinking
from outrider.text.replies.tools import NAME_CHARACTERS, Schema
from outrider.text.replies.xml_calls import read_xml_call

_NAME = re.compile(f"{NAME_CHARACTERS}*")


class CallStyle(Enum):
    """How a model writes calls. The value holds the markers, the opening one first."""

    TAGGED = ("<tool_call>", "</tool_call>")
    LLAMA = ("<|python_tag|>",)
    MISTRAL = ("[TOOL_CALLS]", "[ARGS]")
    FORCED = ()


class MarkerParser:
    """Reads optional reasoning, and then content with calls in it."""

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
        """Models that are trained on one of the two bodies sometimes write the other, so both are read."""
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
