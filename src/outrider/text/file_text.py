"""Read a text file in whichever encoding it was saved."""

import codecs
import re
from pathlib import Path

MAX_FILE_BYTES = 1 << 30

_BOMS = (  # UTF-32's little-endian mark begins with UTF-16's, so it is tried first
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
    (codecs.BOM_UTF8, "utf-8"),
)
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


class LineError(ValueError):
    """A fault at a known line of a file."""

    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"line {line}: {cause}")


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

    text = _DOS_ENDING.sub("\n", _decode(data)).replace("\r", "\n")
    # Files joined end to end keep their byte-order marks, and DOS tools end a file with Ctrl-Z.
    text = text.lstrip("\ufeff").replace("\n\ufeff", "\n").removesuffix("\x1a")
    if control := _CONTROL.search(text):
        raise LineError(
            text.count("\n", 0, control.start()) + 1,
            f"holds the control character U+{ord(control[0]):04X}; remove it, or save the file as UTF-8 text",
        )
    return text


def _decode(data: bytearray) -> str:
    declared = next((encoding for bom, encoding in _BOMS if data.startswith(bom)), None) or _unmarked_utf16(data)
    encoding = declared or "utf-8"
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        if declared is None and _looks_western(data):
            return data.decode("cp1252")
        line = data[: error.start].decode(encoding).count("\n") + 1
        raise LineError(line, f"is not valid {encoding.upper()}; save the whole file as UTF-8") from None


def _unmarked_utf16(data: bytearray) -> str | None:
    """Text has no zero bytes, but UTF-16 has one in every ASCII character, line ends included."""
    even, odd = data[0::2].count(0), data[1::2].count(0)
    encoding = "utf-16-le" if odd > even else "utf-16-be"
    if max(even, odd) * 8 > len(data):
        return encoding
    # Scripts such as Chinese have few; a stray zero in an 8-bit file must not turn it into them.
    if even + odd and data.count("\n".encode(encoding)) * 2 > data.count(b"\n"):
        return encoding
    return None


def _looks_western(data: bytearray) -> bool:
    """Almost any bytes decode as Windows-1252, so rule out damaged UTF-8 and the code pages of other scripts."""
    if re.search(rb"[\x81\x8d\x8f\x90\x9d]|[\xc0-\xff]{4}|[\x80-\xff]{6}", data):
        return False
    # An accented letter before a curly quote or a no-break space is valid UTF-8 by chance; these sequences are not.
    return not re.search(rb"[\xc2\xc3][\x80-\xbf]|\xe2[\x80-\xbf]{2}|\xf0\x9f", data)
