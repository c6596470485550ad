"""Turning a user's file into text, for prompt files and for a file that goes with a question."""

import logging
import math
from typing import BinaryIO

_log = logging.getLogger("outrider")

_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
_MAX_CHAOS = 0.3  # The most that a guessed encoding may score on charset_normalizer's measure of garbled text.
_SIGNATURES = {
    b"PK\x03\x04": "a workbook or ZIP archive",
    b"\xd0\xcf\x11\xe0": "an Office document",
    b"\x1f\x8b": "compressed with gzip",
    b"PAR1\x15": "a Parquet file",
    b"%PDF-": "a PDF",
    b"{\\rtf": "rich text",
    b"\x89PNG": "an image",
    b"\xff\xd8\xff": "an image",
}
_REMEDY = "name its encoding, as in --encoding cp1250, or save it as UTF-8"


class LineError(ValueError):
    """A fault at a known line of a file."""

    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"line {line}: {cause}")


def naming(name: object, error: ValueError | OSError) -> ValueError:
    """The error with the file's name before it. The messages raised while reading leave that out."""
    if isinstance(error, OSError):
        return ValueError(f"{name} cannot be read ({error.strerror}); give the path of a readable file")
    return ValueError(f"{name}{',' if isinstance(error, LineError) else ''} {error}")


def read_text(file: BinaryIO, name: object, encoding: str | None, max_bytes: int) -> str:
    """The file's text. It is read once, so it may be a pipe. Without `encoding`, any but Unicode gets a warning."""
    data = bytearray()
    while len(data) <= max_bytes and (chunk := file.read(1 << 20)):
        data += chunk
    if len(data) > max_bytes:
        raise ValueError(f"is over the limit of {max_bytes:,} bytes; split it into smaller files")
    for signature, kind in _SIGNATURES.items():
        if data.startswith(signature):
            raise ValueError(f"is {kind}, not plain text; unpack it, or export it as text, CSV or JSON Lines")
    return (_detected(data, name) if encoding is None else _decoded(data, encoding)).lstrip("\ufeff")


def _detected(data: bytearray, name: object) -> str:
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
        guess = best.encoding.upper().replace("_", "-")
        _log.warning("%s is not UTF-8, so it is read as %s, which is a guess; %s", name, guess, _REMEDY)
        return str(best)
    return _decoded(data, "UTF-8")  # The file is refused: here, or by the caller for its zeros. Both name the line.


def _decoded(data: bytearray, encoding: str) -> str:
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise LineError(line, f"is not valid {encoding}; {_REMEDY}") from None
