"""The forms of a batch's output, JSON Lines and CSV. Each is made from the same records and the input's rows."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from hashlib import sha256
from typing import Any, Protocol

from outrider.text.prompt_files import PromptRow

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@＝＋－＠]")  # Spreadsheets also take the full-width signs.
_NUMBER = re.compile(r"[+-]?([0-9]+([.,][0-9]*)?|[.,][0-9]+)([eE][+-]?[0-9]+)?%?")

Split = Callable[[int, Mapping[str, Any]], tuple[str, str]]  # Gives an answer's reasoning and its other text.


class AnswerFormat(Protocol):
    @property
    def header(self) -> str:
        """The text before the first answer."""

    @property
    def encoding(self) -> str:
        """The encoding of a file of it."""

    @property
    def identity(self) -> dict[str, str]:
        """What shapes the output beside the answers, under the names that the user knows."""

    def render(self, index: int, line: str) -> str:
        """The output for one prompt, from its record's JSON line."""


class JsonLinesFormat:
    """The records, each with the ids of its row."""

    header, encoding = "", "utf-8"

    def __init__(self, rows: Sequence[PromptRow] = ()) -> None:
        self._ids = {index: row.ids for index, row in enumerate(rows) if row.ids}
        self.identity = {"--output-format": "jsonl", "the rows' other fields": _digest(self._ids.items())}

    def render(self, index: int, line: str) -> str:
        if index not in self._ids:
            return line
        return json.dumps({"index": index, **self._ids[index], **json.loads(line)}) + "\n"


class CsvFormat:
    """The input's columns and then the answer's, with one row for each answer.

    Args:
        split: Given for a model that reasons, whose reasoning gets a column of its own.
        has_choices: Whether any prompt has several answers, which a column then numbers.
    """

    encoding = "utf-8-sig"  # Without the byte-order mark, Excel reads the file in a legacy code page.

    def __init__(self, rows: Sequence[PromptRow], split: Split | None, *, has_choices: bool) -> None:
        self._rows, self._split = rows, split
        self._columns = list(dict.fromkeys(title for row in rows for title in row.columns))
        self._added = ["choice"] * has_choices + ["answer"] + ["reasoning"] * bool(split) + ["finish_reason"]
        taken = {title.lower() for title in self._columns}
        self.header = _csv_line([*self._columns, *(_free_title(title, taken) for title in self._added)])
        self.identity = {"--output-format": "csv", "the rows' other fields": _digest(row.columns for row in rows)}

    def render(self, index: int, line: str) -> str:
        record, lines = json.loads(line), []
        given = [self._rows[index].columns.get(title) for title in self._columns]
        for choice, answer in enumerate(record.get("outputs", [record])):
            reasoning, text = self._split(index, answer) if self._split else ("", answer["text"])
            cells = {"choice": choice, "answer": text, "reasoning": reasoning, "finish_reason": answer["finish_reason"]}
            lines.append(_csv_line([*given, *(cells[title] for title in self._added)]))
        return "".join(lines)


def _digest(values: Iterable[object]) -> str:
    digest = sha256()
    for value in values:
        digest.update(json.dumps(value).encode())
    return digest.hexdigest()


def _free_title(title: str, taken: set[str]) -> str:
    while title in taken:
        title = f"model_{title}"
    return title


def _csv_line(values: Iterable[object]) -> str:
    # Every cell is quoted, or a spreadsheet that also splits at semicolons could find a formula in the middle of one.
    line = io.StringIO()
    csv.writer(line, quoting=csv.QUOTE_ALL).writerow(map(_cell, values))
    return line.getvalue()


def _cell(value: object) -> str:
    """The value as text. An apostrophe goes before text that a spreadsheet would run as a formula."""
    text = "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    text = text.replace("\0", "\ufffd")  # Spreadsheets drop this character, which would uncover what follows it.
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
