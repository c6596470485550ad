"""Split a model's reply into reasoning, content and tool calls, and write the grammars that force a call."""

from outrider.text.replies.events import CallArguments, CallStart, Content, Event, Reasoning, ReplyParser
from outrider.text.replies.reply_format import REASONING_PARSERS, TOOL_CALL_PARSERS, ReplyFormat
from outrider.text.replies.tools import check_tools

__all__ = [
    "REASONING_PARSERS",
    "TOOL_CALL_PARSERS",
    "CallArguments",
    "CallStart",
    "Content",
    "Event",
    "Reasoning",
    "ReplyFormat",
    "ReplyParser",
    "check_tools",
]
