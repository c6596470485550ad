"""Reading a prompt file: text, JSON, JSON Lines, CSV or TSV.

`read_text` decodes the file, and `_split` recognises its format and cuts it into rows with their line numbers. A new
format is a new branch of `_split`. `prompt_rows.parse_row` then finds the prompt in each row, whatever the format.
"""

import csv
import json
import logging
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from outrider.config import checks
from outrider.text.prompt_rows import PROMPT_FIELDS, READ_FIELDS, PromptRow, field_name, is_conversation, parse_row

__all__ = ["PromptRow", "read_prompts"]

_log = logging.getLogger("outrider")

MAX_FILE_BYTES = 1 << 30

_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
_MAX_CHAOS = 0.3  # The most that a guessed encoding may score on charset_normalizer's measure of garbled text.
_SIGNATURES = {
    b"PK\x03\x04": "a workbook or ZIP archive",
    b"\xd0\xcf\x11\xe0": "an Office document",
    b"\x1f\x8b": "compressed with gzip",
    b"PAR1\x15": "a Parquet file",
    b"%PDF-": "a PDF",
    b"{\\rtf": "rich text",
}
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1a]")
_DOS_ENDING = re.compile(r"\r(?<!\r\r)\r*+\n")  # tried once for each run of returns, so that time stays linear

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_TABLE_SUFFIXES = (".csv", ".tsv", ".tab")
# Narrow enough to leave a prompt such as "[INST] Hello" or "{name} is" alone.
_JSON_START = re.compile(r"""\s*(\{\s*["'][^\n]*?["']\s*:|\[\s*["{\[\]])""")
_CODE_FENCE = re.compile(r"(\s*)```(?:jsonl?|ndjson|csv|tsv|text|txt)?(\n.*\n)```\s*", re.DOTALL | re.IGNORECASE)
_JSON_ROW = re.compile(r'^\s*\{\s*"[^"\n]*"\s*:.*\}\s*$')

_TOO_DEEP = "the JSON is nested too deeply; flatten it"

_WRAPPERS = ("prompts", "questions", "data", "rows", "items", "examples", "records", "requests", "instances")
_GAP = re.compile(r"[\s,:]*")

MAX_TITLE_LINES = 20

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x01"  # `read_text` lets no such character through
_COMMON_COLUMNS = READ_FIELDS | {"id", "question_id", "answer", "output", "response"}
_QUOTING = 'put the cell in double quotes, and write each quote inside it as ""'


class LineError(ValueError):
    """A fault at a known line of a file."""

    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"line {line}: {cause}")


@dataclass(frozen=True)
class TableHeader:
    index: int  # of its line
    delimiter: str
    names: list[str]

    @property
    def num_known(self) -> int:
        return sum(name in _COMMON_COLUMNS for name in self.names)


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
                raise LineError(line, _TOO_DEEP) from None
            rows.append(row)
            unused |= options
    except ValueError as error:
        raise ValueError(f"{path}{',' if isinstance(error, LineError) else ''} {error}") from None
    if not rows:
        raise ValueError(f"{path} holds no prompts; add at least one")
    if unused:
        _log.warning(
            "%s: these fields of its requests are not applied: %s. Set sampling options for the whole run instead.",
            path,
            ", ".join(sorted(unused)),
        )
    return rows


def read_text(path: Path) -> str:
    """The file's text, with "\\n" for every line ending. It is read once, so it may be a pipe."""
    data = bytearray()
    try:
        with path.open("rb") as file:
            while len(data) <= MAX_FILE_BYTES and (chunk := file.read(1 << 20)):
                data += chunk
    except OSError as error:
        raise ValueError(f"cannot be read ({error.strerror}); give the path of a readable file") from error
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"is over the limit of {MAX_FILE_BYTES:,} bytes; split it into smaller files")
    for signature, kind in _SIGNATURES.items():
        if data.startswith(signature):
            raise ValueError(f"is {kind}, not plain text; unpack it, or export it as CSV or JSON Lines")

    text = _DOS_ENDING.sub("\n", _decode(path, data)).replace("\r", "\n")
    # Files joined end to end keep their byte-order marks, and DOS tools end a file with Ctrl-Z.
    text = text.lstrip("\ufeff").replace("\n\ufeff", "\n").removesuffix("\x1a")
    if control := _CONTROL.search(text):
        raise LineError(
            text.count("\n", 0, control.start()) + 1,
            f"holds the control character U+{ord(control[0]):04X}; remove it, or save the file as UTF-8 text",
        )
    return text


def _decode(path: Path, data: bytearray) -> str:
    from charset_normalizer import from_bytes

    # With a finite threshold the library drops valid UTF-8 that looks odd, such as code, for another encoding. Without
    # preemptive_behaviour=False, a prompt that mentions "charset=..." would count as a declaration.
    matches = from_bytes(data, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False)
    utf8 = next((str(match) for match in matches if "utf_8" in match.could_be_from_charset), None)
    if utf8 is not None and "\0" not in utf8:  # English in UTF-16 is valid UTF-8 too, but full of zeros.
        return utf8
    best = matches.best()
    if best is not None and best.bom:
        return str(best)
    if best is not None and best.chaos <= _MAX_CHAOS and str(best) != utf8:
        _log.warning(
            "%s is not UTF-8, so it is read as %s, which is a guess; to be sure of its text, save it as UTF-8",
            path,
            best.encoding.upper().replace("_", "-"),
        )
        return str(best)
    try:
        return data.decode()  # The file is refused: here, or by the caller for its zeros. Both name the line.
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise LineError(line, "is not valid UTF-8; save the whole file as UTF-8") from None


def _split(text: str, suffix: str) -> Iterable[tuple[int, object]]:
    """Recognise the format by the suffix or the text, and give each row with the line where it starts."""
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


def _is_table(lines: list[str], header: TableHeader, suffix: str) -> bool:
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


def json_rows(text: str) -> Iterator[tuple[int, Any]]:
    """The items of a lone list, or of the list in a lone wrapper object; otherwise every top-level value."""
    values = list(_values(text, 0))
    if len(values) == 1:
        [(start, value)] = values
        if isinstance(value, dict):
            start, value = _unwrap(text, start, value)
        if isinstance(value, list) and not is_conversation(value):
            values = list(_values(text, start + 1, closer="]"))
    line, counted = 1, 0
    for start, value in values:
        line += text.count("\n", counted, start)
        counted = start
        yield line, value


def _unwrap(text: str, start: int, wrapper: dict[str, Any]) -> tuple[int, Any]:
    keys = [key for key, value in wrapper.items() if field_name(key) in _WRAPPERS and isinstance(value, list)]
    if len(keys) != 1 or any(field_name(key) in PROMPT_FIELDS for key in wrapper):
        return start, wrapper
    members = list(_values(text, start + 1, closer="}"))  # keys and values in turn
    return next(member for (_, key), member in zip(members[::2], members[1::2], strict=True) if key == keys[0])


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for key, value in pairs:
        if key in members and members[key] != value and field_name(key) in {*READ_FIELDS, *_WRAPPERS, "content"}:
            raise ValueError(f"{key!r} appears twice in one object; keep one")
        members[key] = value
    return members


def _values(text: str, position: int, closer: str | None = None) -> Iterator[tuple[int, Any]]:
    """The offset and value of each JSON value from `position`, up to `closer` or the end."""
    decoder = json.JSONDecoder(object_pairs_hook=_object, parse_int=checks.json_integer)
    while True:
        gap = _GAP.match(text, position)
        assert gap is not None
        start = gap.end()
        if start == len(text) or text[start] == closer:
            return
        try:
            value, position = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise _fault(text, start, error) from None
        yield start, value


def _fault(text: str, start: int, error: Exception) -> LineError:
    line = text.count("\n", 0, start) + 1
    if isinstance(error, RecursionError):
        return LineError(line, _TOO_DEEP)
    if not isinstance(error, json.JSONDecodeError):
        return LineError(line, str(error))
    # The parser notices a cut-off row only on the next line, so a row is named by its first line. In a document that
    # spans many lines, the parser's own position is more useful.
    is_row = re.compile(r'\{ *"|\[ *[{"]').match(text, start)
    place = f"line {error.lineno}, column {error.colno}"
    return LineError(
        line if is_row else error.lineno,
        f"is not valid JSON ({error.msg.removesuffix(' at')} at {place}); correct or remove it",
    )


def find_header(lines: list[str]) -> TableHeader | None:
    """The first line that names a prompt column, below any title."""
    filled = (index for index, line in enumerate(lines) if line.strip(_DELIMITERS + ' "'))
    delimiters = _DELIMITERS
    header = None
    for count, index in enumerate(filled):
        if count == 0 and (declared := re.fullmatch(r'"?sep=(.)"?[,;\t ]*', lines[index], re.IGNORECASE)):
            delimiters = declared[1]
            continue
        candidate = _as_header(index, lines[index], delimiters)
        if header:
            # A title such as "Prompt" can pass for a header, until a better one follows it.
            return candidate if candidate and candidate.num_known > header.num_known else header
        if count > MAX_TITLE_LINES:
            break
        header = candidate
    return header


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True), [])


def _as_header(index: int, line: str, delimiters: str) -> TableHeader | None:
    headers = []
    for delimiter in delimiters:
        names = [field_name(cell) for cell in _cells(line, delimiter)]
        if any(name in PROMPT_FIELDS for name in names):
            headers.append(TableHeader(index, delimiter if len(names) > 1 else _NO_DELIMITER, names))
    return max(headers, key=lambda header: len(header.names), default=None)


def table_rows(lines: list[str], header: TableHeader) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row's first line and its cells by column. A row whose cells may have shifted is refused."""
    names = list(header.names)
    while not names[-1]:
        names.pop()
    _check_header(lines, header, names)
    records = list(_records(lines, header))
    # Some programs end every row with a delimiter. If only some rows have an extra one, a cell lacks its quotes.
    widths = {len(cells) for _, cells in records}
    for line, cells in records:
        if [field_name(cell) for cell in cells] == header.names and len(names) > 1:
            continue  # tables joined end to end
        aligned = len(cells) in (len(names), len(header.names)) or (len(widths) == 1 and len(cells) > len(names))
        if not aligned or any(cell.strip() for cell in cells[len(names) :]):
            raise LineError(
                line,
                f"has {len(cells)} cell(s), but the header has {len(names)}; give every column a cell, "
                f"and put double quotes around any that holds {header.delimiter!r} or a line break",
            )
        yield line, {name: cell.strip() for name, cell in zip(names, cells, strict=False)}


def _check_header(lines: list[str], header: TableHeader, names: list[str]) -> None:
    for name in names:
        if name in READ_FIELDS and names.count(name) > 1:
            raise LineError(header.index + 1, f"the column {name!r} appears twice; rename one")
    above = [[cell for cell in _cells(line, header.delimiter) if cell.strip()] for line in lines[: header.index]]
    # Without a header, a row that happens to hold the word "text" would hide all the rows above it.
    if header.num_known == 1 and len(names) > 1 and above and len(above[-1]) == len(names):
        raise LineError(
            header.index,
            "could be a row or a title; start the file with a header that has a 'prompt' column, "
            "or leave a blank line below the title",
        )


def _records(lines: list[str], header: TableHeader) -> Iterator[tuple[int, list[str]]]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_FILE_BYTES))
    body = (line + "\n" for line in lines[header.index + 1 :])
    reader = csv.reader(body, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    while True:
        line = header.index + reader.line_num + 2
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            raise LineError(line, f"a quote is not closed, or text follows its closing quote; {_QUOTING}") from None
        if any(cell.strip() for cell in cells):
            yield line, cells
