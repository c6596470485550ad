"""Finding the header of a prompt file in CSV or TSV, and cutting the rest into rows."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from outrider.text.prompt_rows import PROMPT_FIELDS, READ_FIELDS, field_name
from outrider.text.prompt_settings import SETTING_FIELDS
from outrider.text.text_files import LineError

MAX_TITLE_LINES = 20

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x01"  # A prompt file may hold no such character.
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[,;\t ]*', re.IGNORECASE)
_COMMON_COLUMNS = READ_FIELDS | {"id", "question_id", "answer", "output", "response"}
_QUOTING = 'put the cell in double quotes, and write each quote inside it as ""'


@dataclass(frozen=True)
class TableHeader:
    index: int  # of its line
    delimiter: str
    names: list[str]

    @property
    def num_known(self) -> int:
        return sum(name in _COMMON_COLUMNS for name in self.names)


def find_header(lines: list[str]) -> TableHeader | None:
    """The first line that names a prompt column, below any title."""
    filled = (index for index, line in enumerate(lines) if line.strip(_DELIMITERS + ' "'))
    delimiters = _DELIMITERS
    header = None
    for count, index in enumerate(filled):
        if count == 0 and (declared := _SEPARATOR_LINE.fullmatch(lines[index])):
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


def is_certain(lines: list[str], header: TableHeader) -> bool:
    """Whether a header of several columns cannot be a line of prose, which may hold ", text," by chance."""
    line, delimiter = lines[header.index].strip(), header.delimiter
    is_mostly_known = header.num_known * 2 > len(header.names)
    most_words = max(len(cell.split()) for cell in _cells(line, delimiter))
    if delimiter != "\t" and f"{delimiter} " in line:
        return is_mostly_known and most_words <= 1
    if most_words <= 1:
        return True
    # A title such as "Row number" is a phrase too, so the next row must bear it out.
    below = next((lines[index] for index in range(header.index + 1, len(lines)) if lines[index].strip()), "")
    is_borne_out = len(_cells(below, delimiter)) == len(header.names) or below.count('"') % 2 == 1
    return is_borne_out and (delimiter == "\t" or (most_words <= 3 and not re.search(r"[?!:] ", line)))


def lines_above(lines: list[str], header: TableHeader) -> list[int]:
    """The numbers of the lines with text above the header."""
    above = enumerate(lines[: header.index], 1)
    return [number for number, line in above if line.strip(_DELIMITERS + ' "') and not _SEPARATOR_LINE.fullmatch(line)]


def table_rows(
    lines: list[str], header: TableHeader, warn: Callable[[str], None]
) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row's first line and its cells by column. A row whose cells may have shifted is refused."""
    names = list(header.names)
    while not names[-1]:
        names.pop()
    _check_header(lines, header, names)
    if skipped := lines_above(lines, header):
        warn(f"the header is on line {header.index + 1}, so the text above it is skipped ({_listed(skipped)})")
    titles = _distinct(_cells(lines[header.index], header.delimiter)[: len(names)])
    records, repeats = list(_records(lines, header, warn)), []
    # Some programs end every row with a delimiter. If only some rows have an extra one, a cell lacks its quotes.
    widths = {len(cells) for _, cells in records}
    for line, cells in records:
        if [field_name(cell) for cell in cells] == header.names and len(names) > 1:
            repeats.append(line)  # Tables were joined end to end.
            continue
        aligned = len(cells) in (len(names), len(header.names)) or (len(widths) == 1 and len(cells) > len(names))
        if not aligned or any(cell.strip() for cell in cells[len(names) :]):
            raise LineError(
                line,
                f"has {len(cells)} cell(s), but the header has {len(names)}; give every column a cell, "
                f"and put double quotes around any that holds {header.delimiter!r} or a line break",
            )
        row = zip(titles, names, cells, strict=False)
        yield line, {title: cell if name == "stop" and cell.strip(" ") else cell.strip() for title, name, cell in row}
    if repeats:
        warn(f"a repeat of the header is skipped ({_listed(repeats)})")


def _listed(numbers: list[int]) -> str:
    named = ", ".join(map(str, numbers[:MAX_TITLE_LINES])) + (", ..." if numbers[MAX_TITLE_LINES:] else "")
    return f"line{'s' * (len(numbers) > 1)} {named}"


def _distinct(cells: list[str]) -> list[str]:
    """The columns' titles. A repeated one is numbered as pandas does it, so that no column is lost."""
    seen, titles = Counter[str](), []
    for title in map(str.strip, cells):
        titles.append(f"{title}.{seen[title]}" if seen[title] else title)
        seen[title] += 1
    return titles


def _check_header(lines: list[str], header: TableHeader, names: list[str]) -> None:
    for name in names:
        if (name in READ_FIELDS or name in SETTING_FIELDS) and names.count(name) > 1:
            raise LineError(header.index + 1, f"the column {name!r} appears twice; rename one")
    above = [[cell for cell in _cells(line, header.delimiter) if cell.strip()] for line in lines[: header.index]]
    # Without a header, a row that happens to hold the word "text" would hide all the rows above it.
    if header.num_known == 1 and len(names) > 1 and above and len(above[-1]) == len(names):
        raise LineError(
            header.index,
            "could be a row or a title; start the file with a header that has a 'prompt' column, "
            "or leave a blank line below the title",
        )


def _records(lines: list[str], header: TableHeader, warn: Callable[[str], None]) -> Iterator[tuple[int, list[str]]]:
    csv.field_size_limit(max(csv.field_size_limit(), sum(map(len, lines)) + len(lines)))
    start, width, is_tsv = header.index + 1, len(header.names), header.delimiter == "\t"
    while start < len(lines):
        rest = (lines[index] + "\n" for index in range(start, len(lines)))
        reader = csv.reader(rest, delimiter=header.delimiter, skipinitialspace=True, strict=True)
        try:
            cells, end = next(reader), start + reader.line_num
        except csv.Error:
            # A cell may just begin with a quotation. TSV often has no quoting at all, so its quotes need not pair up.
            cells, end = lines[start].split(header.delimiter), start + 1
            if len(cells) != width or not (is_tsv or all(_has_plain_quotes(cell) for cell in cells)):
                fault = f"a quote is not closed, or text follows its closing quote; {_QUOTING}"
                raise LineError(start + 1, fault) from None
        if is_tsv and end > start + 1 and all(line.count("\t") == width - 1 for line in lines[start:end]):
            warn(f"a quote joins lines {start + 1} to {end} into one row. If they are separate rows, {_QUOTING}")
        if any(cell.strip() for cell in cells):
            yield start + 1, cells
        start = end


def _has_plain_quotes(cell: str) -> bool:
    """Whether the cell's quotes pair up and are a part of its text, as opposed to CSV's own around it."""
    return cell.count('"') % 2 == 0 and not (cell.strip().startswith('"') and cell.strip().endswith('"'))
