"""Parses an answer's Markdown into a tree for the web page, which builds elements from it and parses no HTML.

Each piece of text carries its position in the source, so that the page can still colour it by the step that wrote it.
"""

import re
import time
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token

from outrider.server.api_errors import ApiError

MAX_NESTING = 64  # Below the parser's own limit of 100, past which it drops text.
MAX_CPU_SECONDS = 1.0  # A few kilobytes can describe a table of a million empty cells.

Element = dict[str, Any]

_LINE_END = re.compile(r"\r\n?|\n")
_LINK_SCHEME = re.compile(r"https?://|mailto:", re.IGNORECASE)
# An address may hold a pair of brackets, and does not end in a sentence's punctuation.
_BARE_URL = re.compile(r"(https?://(?:[^\s<>()\"]|\([^\s<>()]*\))*(?:[\w/=#-]|\([^\s<>()]*\)))", re.ASCII)
_LINK_TARGET = re.compile(r"[^\]]*\]\((?:[^()]|\([^()]*\))*\)")


def _check_time(state: StateBlock | StateInline, *_: object) -> bool:
    """A parser rule that never matches. It runs before the others, and ends a parse that has taken too long."""
    if time.thread_time() > state.env["deadline"]:
        raise ApiError("text takes too long to format; show it as it is", "text")
    return False


# This preset has tables, and leaves HTML as text. Link definitions stay text too: they would vanish from the answer,
# and a block could not be parsed without the rest. Without text_join, an escape keeps its source.
_PARSER = MarkdownIt("js-default").disable(["reference", "text_join"])
_PARSER.block.ruler.before("table", "time", _check_time, {"alt": ["paragraph", "blockquote"]})
_PARSER.inline.ruler.before("text", "time", _check_time)


def parse_markdown(source: str) -> list[Element]:
    """The top-level blocks, each with the position `at` where its first line starts.

    An element has a `tag` and `children`, and may have `href`, `start`, `align` or `language`. A child is an element
    or a pair of text and its position. Positions count code points.
    """
    builder = _TreeBuilder(source)
    for token in _PARSER.parse(source, {"deadline": time.thread_time() + MAX_CPU_SECONDS}):
        builder.add_block(token)
    return builder.blocks


class _TreeBuilder:
    """The parser gives only line numbers, so each text is looked up in its line, after the text before it."""

    def __init__(self, source: str) -> None:
        self.blocks: list[Element] = []
        self._source = source
        self._starts = [0, *(end.end() for end in _LINE_END.finditer(source)), len(source)]
        self._open: list[Element] = [{"tag": "", "children": self.blocks}]
        self._line = self._position = 0

    def add_block(self, token: Token) -> None:
        if token.map and token.map[0] > self._line:
            self._go_to(token.map[0])
        if token.type == "inline":
            if self._open[-1]["tag"] not in ("th", "td"):  # Skip a list's number, which the text may repeat.
                self._skip_to_last(token.content.partition("\n")[0])
            for child in token.children or ():
                self._add_inline(child)
        elif token.type in ("fence", "code_block"):
            self._add_code(token)
        elif token.hidden:  # The paragraphs of a tight list.
            return
        elif token.nesting < 0:
            self._open.pop()
        else:
            element = self._push(token.tag)
            if "start" in token.attrs:
                element["start"] = token.attrs["start"]
            if "style" in token.attrs:
                element["align"] = str(token.attrs["style"]).removeprefix("text-align:")
            if token.nesting == 0:
                self._open.pop()

    def _add_code(self, token: Token) -> None:
        self._push("pre")["language"] = "".join(token.info.split()[:1])
        first = self._line + (token.type == "fence")
        for number, line in enumerate(re.findall(r".*\n|.+", token.content), first):
            self._go_to(number)
            self._skip_to_last(line.removesuffix("\n"))
            self._open[-1]["children"].append([line, self._position])
        self._open.pop()

    def _add_inline(self, token: Token) -> None:
        if token.type == "text":
            is_linked = any(element["tag"] == "a" for element in self._open)
            for index, part in enumerate([token.content] if is_linked else _BARE_URL.split(token.content)):
                if index % 2:
                    self._push_link(part)
                self._add_text(part)
                if index % 2:
                    self._open.pop()
        elif token.type == "text_special":
            self._add_text(token.content, token.markup)
        elif token.type in ("softbreak", "hardbreak"):
            self._go_to(self._line + 1)
            self._open[-1]["children"].append(["\n", self._position - 1])
        elif token.type == "code_inline":
            self._push("code")
            self._add_text(token.content)
            self._open.pop()
        elif token.type == "image":  # A link stands for it, since loading it would tell its host about the answer.
            self._push_link(str(token.attrs["src"]))
            self._add_text(token.content or str(token.attrs["src"]))
            self._close_link(token)
        elif token.type == "link_open":
            self._push_link(str(token.attrs["href"]))
        elif token.type == "link_close":
            self._close_link(token)
        elif token.nesting > 0:
            self._push(token.tag)
        else:
            self._open.pop()

    def _add_text(self, text: str, spelling: str | None = None) -> None:
        if not text:
            return
        spelling = spelling or text
        found = self._source.find(spelling, self._position, self._line_end)
        self._open[-1]["children"].append([text, max(found, self._position)])
        if found >= 0:
            self._position = found + len(spelling)

    def _push(self, tag: str) -> Element:
        if len(self._open) > MAX_NESTING:
            raise ApiError(f"text is nested more than {MAX_NESTING} levels deep; show it as it is", "text")
        element: Element = {"tag": tag, "children": []}
        if len(self._open) == 1:
            element["at"] = self._starts[self._line]
        self._open[-1]["children"].append(element)
        self._open.append(element)
        return element

    def _push_link(self, address: str) -> None:
        """A relative address would lead to this server, so it is no link."""
        if _LINK_SCHEME.match(address):
            self._push("a")["href"] = address
        else:
            self._push("span")

    def _close_link(self, token: Token) -> None:
        self._open.pop()
        if token.markup != "autolink" and (target := _LINK_TARGET.match(self._source, self._position, self._line_end)):
            self._position = target.end()

    @property
    def _line_end(self) -> int:
        return self._starts[self._line + 1]

    def _go_to(self, line: int) -> None:
        self._line = min(line, len(self._starts) - 2)
        self._position = self._starts[self._line]

    def _skip_to_last(self, text: str) -> None:
        self._position = max(self._position, self._source.rfind(text, self._position, self._line_end))
