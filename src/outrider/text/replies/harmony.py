"""Harmony, the format of GPT-OSS: reads its replies, and writes the grammar rules that force its calls and answers.

A reply is a row of messages. Each has a header, which names its channel and, for a call, the function that it goes to:

    <|channel|>analysis<|message|>reasoning<|end|><|start|>assistant<|channel|>final<|message|>answer
    <|channel|>commentary to=functions.name <|constrain|>json<|message|>{"key": "value"}
"""

import re
from collections.abc import Mapping

from outrider.text.grammar.sources import pieces_of, spell
from outrider.text.markers import HARMONY_ANSWER
from outrider.text.replies.events import EventWriter
from outrider.text.replies.json_calls import read_value
from outrider.text.replies.reader import Read, Reader
from outrider.text.replies.tools import Schema, arguments_rule, json_rule

_OPENINGS = ("<|start|>", "<|channel|>")
_ENDS = ("<|end|>", "<|call|>", "<|return|>")
_RECIPIENT = re.compile(r"\bto=(?:functions\.)?([^\s<]+)")
_ANALYSIS = re.compile(r"<\|channel\|>\s*analysis")


def open_header(prompt_tail: str) -> str | None:
    """The header of the message that a prompt leaves open, if it does."""
    _, started, message = prompt_tail.rpartition("<|start|>")
    header, found, body = message.partition("<|message|>")
    return header if started and found and not any(end in body for end in _ENDS) else None


def read_harmony(reader: Reader, out: EventWriter, header: str | None, *, calls: bool, reasons: bool) -> Read[None]:
    """Read a whole reply. Calls and reasoning are content unless `calls` and `reasons` ask for them."""
    gap = ""
    while (yield from reader.peek()):
        if header is None and (header := (yield from _read_header(reader))) is None:
            return
        if calls and (recipient := _RECIPIENT.search(header)):
            yield from reader.space()
            if (yield from reader.peek()) in ("{", "", "<"):
                out.start_call(recipient[1])
                if (yield from reader.peek()) == "<":
                    out.arguments("{}")
                yield from read_value(reader, out.arguments)
            reader.release()
        if is_reasoning := reasons and _ANALYSIS.search(header) is not None:
            out.start_reasoning()
        else:
            out.content(gap + reader.release())
            gap = "\n\n"
        marker = yield from reader.until(_ENDS + _OPENINGS, out.reasoning if is_reasoning else out.content)
        out.reasoning("\n\n" if is_reasoning else "")
        reader.unread(marker if marker in _OPENINGS else "")
        header = None


def _read_header(reader: Reader) -> Read[str | None]:
    """A message's header, which is empty if the text starts without one. None if the reply ends within it."""
    space = yield from reader.space()
    for opening in (*_OPENINGS, "to="):
        if (yield from reader.take(opening)):
            pieces = [opening]
            is_whole = yield from reader.until(("<|message|>",), pieces.append)
            reader.release()
            return "".join(pieces) if is_whole else None
    reader.unread(space)
    return ""


def harmony_rules(schemas: dict[str, Schema], json_schema: Schema | None, token_ids: Mapping[str, int]) -> list[str]:
    """Lark rules whose `answer` is one call, or else JSON of `json_schema` on the final channel."""
    options, rules = [], []
    for index, (name, schema) in enumerate(schemas.items()):
        header = f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>"
        options.append(f"{spell(pieces_of(header, token_ids))} arguments_{index}")
        rules.append(arguments_rule(index, schema))
    if json_schema is not None:
        options.append(f"{spell(pieces_of(HARMONY_ANSWER, token_ids))} document")
        rules.append(json_rule("document", json_schema))
    return ["answer: " + " | ".join(options), *rules]
