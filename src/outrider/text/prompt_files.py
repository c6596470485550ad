"""Read the prompts in a text, JSON, JSON Lines, CSV or TSV file."""

import logging
import re
from collections.abc import Iterable
from pathlib import Path

from outrider.text.file_text import LineError, read_text
from outrider.text.prompt_json import TOO_DEEP, json_rows
from outrider.text.prompt_rows import PromptRow, parse_row
from outrider.text.prompt_tables import Header, find_header, table_rows

__all__ = ["PromptRow", "read_prompts"]

logger = logging.getLogger("outrider")

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_TABLE_SUFFIXES = (".csv", ".tsv", ".tab")
# Narrow enough to leave a prompt such as "[INST] Hello" or "{name} is" alone.
_JSON_START = re.compile(r"""\s*(\{\s*["'][^\n]*?["']\s*:|\[\s*["{\[\]])""")
_CODE_FENCE = re.compile(r"(\s*)```(?:jsonl?|ndjson|csv|tsv|text|txt)?(\n.*\n)```\s*", re.DOTALL | re.IGNORECASE)
_JSON_ROW = re.compile(r'^\s*\{\s*"[^"\n]*"\s*:.*\}\s*$')


def read_prompts(path: Path, *, keep_answers: bool = False) -> list[PromptRow]:
    """Every prompt in the file, in order. A row that cannot be read for certain raises `ValueError` with its line.

    A conversation's final assistant turns are dropped, unless `keep_answers` is set.
    """
    path = Path(path)
    rows = []
    unused: set[str] = set()
    try:
        for line, value in _split(read_text(path), path.suffix.lower()):
            try:
                row, options = parse_row(line, value, keep_answers=keep_answers)
            except ValueError as error:
                raise LineError(line, str(error)) from None
            except RecursionError:  # just shallow enough to be parsed, and too deep to be compared or quoted
                raise LineError(line, TOO_DEEP) from None
            rows.append(row)
            unused |= options
    except ValueError as error:
        raise ValueError(f"{path}{',' if isinstance(error, LineError) else ''} {error}") from None
    if not rows:
        raise ValueError(f"{path} holds no prompts; add at least one")
    if unused:
        logger.warning(
            "%s: these fields of its requests are not applied: %s. Set sampling options for the whole run instead.",
            path,
            ", ".join(sorted(unused)),
        )
    return rows


def _split(text: str, suffix: str) -> Iterable[tuple[int, object]]:
    if fenced := _CODE_FENCE.fullmatch(text):  # as copied from a chat; the line numbers stay as they were
        text = fenced[1] + fenced[2]
    if not text.strip():
        return []
    if suffix in _JSON_SUFFIXES or _JSON_START.match(text):
        return json_rows(text)
    lines = text.split("\n")  # `splitlines` would also break a prompt at a form feed or U+2028
    header = find_header(lines)
    if suffix in _TABLE_SUFFIXES:
        if header is None:
            raise LineError(
                1,
                "no header names a prompt column; add a first row with 'prompt' above the prompts, "
                "or name the file .txt if each line is one prompt",
            )
        return table_rows(lines, header)
    if header and _is_table(lines, header, suffix):
        return table_rows(lines, header)
    rows = [(index + 1, line.strip()) for index, line in enumerate(lines) if line.strip()]
    if len(rows) > 2 and all(_JSON_ROW.match(line) for _, line in rows[1:]):
        raise LineError(rows[0][0], "is not JSON, but every line after it is; correct or remove it")
    return rows


def _is_table(lines: list[str], header: Header, suffix: str) -> bool:
    """Whether a file whose name does not tell is a table. A line of prose can hold ", text," by chance."""
    is_first = not any(line.strip() for line in lines[: header.index])
    if len(header.names) == 1:
        if is_first and suffix == ".txt":
            raise LineError(
                header.index + 1,
                f"{lines[header.index].strip()!r} could be a header or a prompt; remove it, or name the file .csv",
            )
        return is_first
    return header.num_known * 2 > len(header.names) or f"{header.delimiter} " not in lines[header.index]
