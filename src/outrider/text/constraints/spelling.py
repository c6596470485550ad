"""Fixed text and JSON's spacing, as llguidance's grammars write them."""

import json
import re
from collections.abc import Mapping

# At most one space after a separator and none elsewhere, since a small model will repeat whitespace for ever.
SPACED = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
UNSPACED = {"whitespace_flexible": False, "whitespace_pattern": None, "item_separator": ",", "key_separator": ":"}


def pieces_of(text: str, markers: Mapping[str, int]) -> list[str | int]:
    """Runs of text, and the ids of the marker tokens between them, which llguidance matches only by id."""
    found = sorted((marker for marker in markers if marker in text), key=len, reverse=True)
    parts = re.split(f"({'|'.join(map(re.escape, found))})", text) if found else [text]
    return [markers.get(part, part) for part in parts if part]


def spell(pieces: list[str | int]) -> str:
    return " ".join(f"<[{piece}]>" if isinstance(piece, int) else literal(piece) for piece in pieces if piece != "")


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
