"""Split CSV and TSV text into rows."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass

from outrider.text.file_text import MAX_FILE_BYTES, LineError
from outrider.text.prompt_rows import PROMPT_FIELDS, READ_FIELDS, field_name

MAX_TITLE_LINES = 20

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x01"  # `read_text` lets no such character through
_COMMON_COLUMNS = READ_FIELDS | {"id", "question_id", "answer", "output", "response"}
_QUOTING = 'put the cell in double quotes, and write each quote inside it as ""'


@dataclass(frozen=True)
class Header:
    index: int  # of its line
    delimiter: str
    names: list[str]

    @property
    def num_known(self) -> int:
        return sum(name in _COMMON_COLUMNS for name in self.names)


def find_header(lines: list[str]) -> Header | None:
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


def _as_header(index: int, line: str, delimiters: str) -> Header | None:
    headers = []
    for delimiter in delimiters:
        names = [field_name(cell) for cell in _cells(line, delimiter)]
        if any(name in PROMPT_FIELDS for name in names):
            headers.append(Header(index, delimiter if len(names) > 1 else _NO_DELIMITER, names))
    return max(headers, key=lambda header: len(header.names), default=None)


def table_rows(lines: list[str], header: Header) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row's first line and its cells by column. A row whose cells may have shifted is refused."""
    names = list(header.names)
    while not names[-1]:
        names.pop()
    _check_header(lines, header, names)
    records = list(_records(lines, header))
    # A delimiter that ends every row is a habit. In only some rows, it is the sign of an unquoted one in a cell.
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


def _check_header(lines: list[str], header: Header, names: list[str]) -> None:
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


def _records(lines: list[str], header: Header) -> Iterator[tuple[int, list[str]]]:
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
