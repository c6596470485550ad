"""Reading a prompt file: text, JSON, JSON Lines, CSV or TSV.

`_split` recognises the format and cuts the text into rows with their line numbers. A new format is a new branch of it.
`prompt_rows.parse_row` then finds the prompt in each row, whatever the format.
"""

import logging
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from outrider.text.prompt_json import TOO_DEEP, json_rows, starts_as_json
from outrider.text.prompt_rows import PromptRow, parse_row
from outrider.text.prompt_tables import TableHeader, find_header, is_certain, lines_above, table_rows
from outrider.text.text_files import LineError, naming, read_text

__all__ = ["PromptRow", "read_prompts"]

_log = logging.getLogger("outrider")

MAX_FILE_BYTES = 1 << 30

_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1a]")
_DOS_ENDING = re.compile(r"\r(?<!\r\r)\r*+\n")  # tried once for each run of returns, so that time stays linear

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_TABLE_SUFFIXES = (".csv", ".tsv", ".tab")
_CODE_FENCE = re.compile(r"(\s*)```(?:jsonl?|ndjson|csv|tsv|text|txt)?(\n.*\n)```\s*", re.DOTALL | re.IGNORECASE)
_JSON_ROW = re.compile(r'^\s*\{\s*"[^"\n]*"\s*:.*\}\s*$')


def read_prompts(
    path: Path, *, keep_answers: bool = False, keep_fields: bool = False, encoding: str | None = None
) -> list[PromptRow]:
    """Every prompt in the file, in order. A row that cannot be read for certain raises `ValueError` with its line.

    Args:
        keep_answers: Keep a conversation's final assistant turns, which are otherwise dropped.
        keep_fields: Give each row its ids, settings and columns. Otherwise a warning names the settings.
        encoding: The file's encoding, if it should not be detected.
    """
    path = Path(path)
    rows = []
    unused: set[str] = set()

    def warn(message: str) -> None:
        _log.warning("%s: %s.", path, message)

    try:
        with path.open("rb") as file:
            text = _normalised(read_text(file, path, encoding, MAX_FILE_BYTES))
        values, shared = _split(text, path.suffix.lower(), warn)
        for line, value in values:
            try:
                row, options = parse_row(line, value, shared, keep_answers=keep_answers, keep_fields=keep_fields)
            except ValueError as error:
                raise LineError(line, str(error)) from None
            except RecursionError:  # just shallow enough to be parsed, and too deep to be compared or quoted
                raise LineError(line, TOO_DEEP) from None
            rows.append(row)
            unused |= options
    except (ValueError, OSError) as error:
        raise naming(path, error) from None
    if not rows:
        raise ValueError(f"{path} holds no prompts; add at least one")
    if unused:
        advice = "" if keep_fields else ". Only outrider generate applies a row's own settings"
        warn(f"these fields of its rows are not applied: {', '.join(sorted(unused))}{advice}")
    return rows


def _normalised(text: str) -> str:
    """The text with "\\n" for every line ending."""
    text = _DOS_ENDING.sub("\n", text).replace("\r", "\n")
    # Files joined end to end keep their byte-order marks, and DOS tools end a file with Ctrl-Z.
    text = text.replace("\n\ufeff", "\n").removesuffix("\x1a")
    if control := _CONTROL.search(text):
        raise LineError(
            text.count("\n", 0, control.start()) + 1,
            f"holds the control character U+{ord(control[0]):04X}; remove it, or save the file as UTF-8 text",
        )
    return text


def _split(text: str, suffix: str, warn: Callable[[str], None]) -> tuple[Iterable[tuple[int, object]], dict[str, Any]]:
    """Each row with the line where it starts, and the fields that the file gives to all its rows."""
    if fenced := _CODE_FENCE.fullmatch(text):  # as copied from a chat; the line numbers stay as they were
        text = fenced[1] + fenced[2]
    if not text.strip():
        return [], {}
    if suffix in _JSON_SUFFIXES or starts_as_json(text):
        return json_rows(text, warn)
    lines = text.split("\n")  # `splitlines` would also break a prompt at a form feed or U+2028
    header = find_header(lines)
    if suffix in _TABLE_SUFFIXES:
        if header is None:
            raise LineError(
                1,
                "no header names a prompt column; add a first row with 'prompt' above the prompts, "
                "or name the file .txt if each line is one prompt",
            )
        return table_rows(lines, header, warn), {}
    if header and _is_table(lines, header, suffix, warn):
        return table_rows(lines, header, warn), {}
    rows = [(index + 1, line.strip()) for index, line in enumerate(lines) if line.strip()]
    if len(rows) > 2 and all(_JSON_ROW.match(line) for _, line in rows[1:]):
        raise LineError(rows[0][0], "is not JSON, but every line after it is; correct or remove it")
    return rows, {}


def _is_table(lines: list[str], header: TableHeader, suffix: str, warn: Callable[[str], None]) -> bool:
    """Whether a file that is not named as a table is one. It may have a title only if it has no suffix, as a pipe."""
    is_first = not lines_above(lines, header)
    if len(header.names) == 1:
        if is_first and suffix == ".txt":
            raise LineError(
                header.index + 1,
                f"{lines[header.index].strip()!r} could be a header or a prompt; remove it, or name the file .csv",
            )
        return is_first
    if not is_certain(lines, header):
        return False
    if suffix and not is_first:
        warn(f"each line is read as a prompt. If line {header.index + 1} is a table's header, name the file .csv")
    return is_first or not suffix
