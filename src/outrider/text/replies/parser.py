"""The reply parser for the formats that are known by name."""

from outrider.text.markers import CallStyle, Thinking
from outrider.text.replies.events import CallArguments, CallStart, Content, Event, EventWriter
from outrider.text.replies.harmony import open_header, read_harmony
from outrider.text.replies.json_calls import read_json_calls, read_mistral_call
from outrider.text.replies.literal_calls import read_gemma_call, read_python_calls
from outrider.text.replies.reader import Read, Reader
from outrider.text.replies.tools import Schema
from outrider.text.replies.xml_calls import read_glm_call, read_xml_call

_TAG, _FUNCTION = "<tool_call>", "<function="

# For each style, the markers that can open a call, each with the marker that closes it.
_MARKERS: dict[CallStyle | None, dict[str, str]] = {
    CallStyle.TAGGED: {_TAG: "</tool_call>", _FUNCTION: "</tool_call>"},
    CallStyle.GLM: {_TAG: "</tool_call>"},
    CallStyle.LLAMA: {"<|python_tag|>": ""},
    CallStyle.MISTRAL: {"[TOOL_CALLS]": ""},
    CallStyle.GRANITE: {"<|tool_call|>": "", _TAG: "</tool_call>"},
    CallStyle.PHI: {"<|tool_call|>": "<|/tool_call|>", "functools": "", _TAG: "</tool_call>"},
    CallStyle.PYTHONIC: {"<|tool_call_start|>": "<|tool_call_end|>", "<|python_start|>": "<|python_end|>"},
    CallStyle.GEMMA: {"<|tool_call>": "<tool_call|>"},
}
_MAY_START_WITH_JSON = (CallStyle.LLAMA, CallStyle.GRANITE, CallStyle.PHI, CallStyle.FORCED)


class MarkerParser:
    """Parses optional reasoning, and then content with calls in it."""

    def __init__(self, thinking: Thinking | None, style: CallStyle | None, schemas: dict[str, Schema]) -> None:
        self._style = style
        self._markers = _MARKERS.get(style, {})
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
                yield from self._read_reasoning(thinking.end)
        if self._style in _MAY_START_WITH_JSON:
            yield from read_json_calls(reader, out, self._schemas)
        elif self._style is CallStyle.PYTHONIC:
            yield from read_python_calls(reader, out, self._schemas)
        out.content(reader.release())
        while marker := (yield from reader.until(tuple(self._markers), out.content)):
            num_calls = out.num_calls
            yield from self._read_calls(marker)
            if out.num_calls > num_calls:
                yield from self._pass_closing(self._markers[marker])
            out.content(reader.release())

    def _read_reasoning(self, end: str) -> Read[None]:
        """Read to the end of the reasoning. A call within it counts only if the reply ends with that call."""
        reader, out = self._reader, self._out
        out.start_reasoning()
        held = [(yield from reader.until((end, *self._markers), out.reasoning))]
        if held[0] in self._markers:
            is_closed = yield from reader.until((end,), held.append)
            text = "".join(held)
            if is_closed or not self._report_final_calls(text):
                out.reasoning(text)
        reader.release()

    def _report_final_calls(self, text: str) -> bool:
        parser = MarkerParser(None, self._style, self._schemas)
        events = parser.feed(text) + parser.finish()
        first = next((index for index, event in enumerate(events) if isinstance(event, CallStart)), None)
        if first is None or any(isinstance(event, Content) for event in events[first:]):
            return False
        for event in events:
            if isinstance(event, CallStart):
                self._out.start_call(event.name)
            else:
                (self._out.arguments if isinstance(event, CallArguments) else self._out.reasoning)(event.text)
        return True

    def _read_calls(self, marker: str) -> Read[None]:
        """Read what follows an opening marker. Models that were trained on one form sometimes write another."""
        reader, out, style = self._reader, self._out, self._style
        if marker == _FUNCTION:
            reader.unread(marker)
            yield from read_xml_call(reader, out, self._schemas, any_name=False)
            return
        yield from reader.space()
        first = yield from reader.peek()
        if marker == _TAG and first == "<":
            while (yield from read_xml_call(reader, out, self._schemas, any_name=True)):
                yield from reader.space()
                if (yield from reader.take_closing("</tool_call>")):
                    reader.release()
                    reader.unread("</tool_call>")
                    return
        elif style is CallStyle.MISTRAL:
            yield from read_mistral_call(reader, out)
        elif style is CallStyle.GEMMA:
            yield from read_gemma_call(reader, out)
        elif style is CallStyle.GLM and first not in ("{", "["):
            yield from read_glm_call(reader, out, self._schemas)
        elif style is CallStyle.PYTHONIC and first != "{":
            is_python = yield from read_python_calls(reader, out)
            # LFM2 writes its list in JSON if it is asked to.
            if not is_python and (yield from reader.peek()) == "{" and (yield from read_json_calls(reader, out)):
                yield from reader.take("]")
                reader.release()
        else:
            yield from read_json_calls(reader, out)

    def _pass_closing(self, closing: str) -> Read[None]:
        reader = self._reader
        yield from reader.space()
        leftover = reader.release()
        if closing and (yield from reader.take_closing(closing)):
            leftover = leftover.strip()
            if self._style is CallStyle.GEMMA:
                yield from reader.take("<|tool_response>")  # With this the model hands over to the tools.
            reader.release()
        self._out.content(leftover)


class HarmonyParser(MarkerParser):
    """Parses a reply whose reasoning, content and calls are separate messages."""

    def __init__(self, prompt_tail: str, *, calls: bool, reasons: bool) -> None:
        super().__init__(None, CallStyle.HARMONY if calls else None, {})
        self._steps = read_harmony(self._reader, self._out, open_header(prompt_tail), calls=calls, reasons=reasons)
