"""The README and the pages under docs/, read as examples, links and tables."""

import re
import shlex
from functools import cache
from itertools import pairwise
from typing import NamedTuple

from markdown_it import MarkdownIt

from support.environment import ROOT

PAGES = ["README.md", *(f"docs/{path.name}" for path in sorted((ROOT / "docs").glob("*.md")))]

_WORD = r"""(?:'[^']*'|"(?:\\.|[^"\\])*"|[^\s'"|&;<>()`])+"""
_SHELL = re.compile(rf"(?P<skip>[ \t]+|#.*)|(?P<end>\n|&&|\|(?!\|))|(?P<word>{_WORD})|(?P<other>.)")


class Example(NamedTuple):
    """A block, or one command of a shell block."""

    place: str
    language: str
    text: str


@cache
def _tokens(page):
    return MarkdownIt("commonmark").enable("table").parse((ROOT / page).read_text(encoding="utf-8"))


def examples(page):
    found = []
    for token in _tokens(page):
        if token.type in ("fence", "code_block"):
            place, language = f"{page}:{token.map[0] + 1}", token.info.strip()
            texts = commands(token.content) if language == "sh" else [token.content]
            found += [Example(place, language, text) for text in texts]
    return found


def commands(script):
    """Split at line ends, `&&` and pipes. Any other syntax is refused, so that nothing is passed over."""
    found = [[]]
    for match in _SHELL.finditer(script.replace("\\\n", " ")):
        assert not match["other"], f"the tests do not know the shell's {match[0]!r}, in: {script}"
        if match["end"]:
            found.append([])
        elif match["word"]:
            found[-1] += shlex.split(match["word"])
    return [shlex.join(words) for words in found if words]


def links(page):
    spans = [child for token in _tokens(page) for child in token.children or ()]
    return [span.attrs.get("href") or span.attrs["src"] for span in spans if span.type in ("link_open", "image")]


def anchors(page):
    """As GitHub makes them."""
    found, tokens = [], _tokens(page)
    for opening, heading in pairwise(tokens):
        if opening.type == "heading_open":
            title = "".join(span.content for span in heading.children)
            found.append(re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-"))
    return {f"{name}-{count}" if (count := found[:index].count(name)) else name for index, name in enumerate(found)}


def table(page, *header):
    """The rows of the table with this header. A cell is the list of its code spans."""
    tables, in_table = [], False
    for token in _tokens(page):
        if token.type in ("table_open", "table_close"):
            in_table = token.type == "table_open"
            tables += [[]] * in_table
        elif token.type == "tr_open":
            tables[-1].append([])
        elif token.type == "inline" and in_table:
            tables[-1][-1].append(token)
    [rows] = [rows for first, *rows in tables if tuple(cell.content for cell in first) == header]
    return [[[span.content for span in cell.children if span.type == "code_inline"] for cell in row] for row in rows]
