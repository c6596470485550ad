"""Where Outrider keeps its cache, and how it reads small files, and writes and locks any."""

import fcntl
import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

_LFS_POINTER = b"version https://git-lfs"
_REMEDY = "correct it, or download the model again"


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


def try_lock(file: int | IO[Any]) -> bool:
    """Lock an open file until it is closed. False if someone else has it."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        pass  # some network file systems have no locks
    return True


def check_present(path: Path) -> None:
    """For one of a model's files."""
    try:
        with path.open("rb") as file:
            opening = file.read(len(_LFS_POINTER))
    except FileNotFoundError:
        raise ValueError(f"{path} is missing; download or copy the whole model again") from None
    except OSError as error:
        raise ValueError(f"{path} cannot be read ({error.strerror}); check it and its permissions") from None
    if opening == _LFS_POINTER:
        raise ValueError(f"{path} is a git-lfs pointer, not the file itself; run `git lfs pull` in {path.parent}")


def read_json(path: Path, remedy: str = _REMEDY) -> dict[str, Any]:
    check_present(path)
    try:
        value = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is damaged (not valid JSON: {error}); {remedy}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{path} is damaged (it is not a JSON object); {remedy}")
    return value


def read_optional_json(path: Path, remedy: str = _REMEDY) -> dict[str, Any]:
    """Empty if there is no such file."""
    return read_json(path, remedy) if path.is_file() else {}


def write_json(path: Path, value: object) -> None:
    with atomic_path(path) as temporary:
        temporary.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")
