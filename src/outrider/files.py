"""Where Outrider keeps its cache, and how it reads small files and writes any."""

import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


def cache_folder() -> Path:
    """The folder for things that can be rebuilt. It may not exist yet, and may be read-only."""
    from platformdirs import user_cache_path

    return Path(os.environ.get("OUTRIDER_CACHE") or user_cache_path("outrider"))


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write, which replaces `path` only if the block succeeds."""
    temporary = path.with_name(f".{path.stem}.{uuid.uuid4().hex[:8]}{path.suffix}")
    try:
        yield temporary
        with temporary.open("rb") as written:
            os.fsync(written.fileno())
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def remove_leftovers(path: Path) -> None:
    """Remove what a killed `atomic_path` left of this file, whose name may be a pattern."""
    for leftover in path.parent.glob(f".{path.stem}.{'[0-9a-f]' * 8}{path.suffix}"):
        leftover.unlink(missing_ok=True)


def read_optional_json(path: Path, remedy: str = "download the model again") -> dict[str, Any]:
    """Empty if there is no such file."""
    if not path.is_file():
        return {}
    try:
        value = json.loads(path.read_bytes())
    except (ValueError, OSError, RecursionError) as error:
        raise ValueError(f"{path} is damaged ({error}); {remedy}") from error
    if not isinstance(value, dict):
        raise ValueError(f"{path} is damaged (it is not a JSON object); {remedy}")
    return value


def write_json(path: Path, value: object) -> None:
    with atomic_path(path) as temporary:
        temporary.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")
