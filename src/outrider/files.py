"""Where Outrider keeps its cache, and how it writes any file."""

import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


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


def write_json(path: Path, value: object) -> None:
    with atomic_path(path) as temporary:
        temporary.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")
