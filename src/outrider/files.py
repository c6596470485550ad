"""Reading small files, checking a destination before a job starts, and writing and locking files atomically."""

import fcntl
import glob
import json
import os
import re
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

_LFS_POINTER = b"version https://git-lfs"
_REMEDY = "correct it, or download the model again"

# The temporary names that `atomic_path` uses. The second pattern adds those of its earlier versions and of safetensors.
_TEMPORARY = re.compile(r"\..*\.[0-9a-f]{8}\.outrider(\.[^.]*)?")
_UNFINISHED = re.compile(_TEMPORARY.pattern + r"|\.[\w-]+\.[0-9a-f]{8}\.(safetensors|json|md|png)|\.tmp[0-9A-Za-z]{6}")
_ABANDONED_SECONDS = 3600


def cache_folder() -> Path:
    """The folder for things that can be rebuilt. It may not exist yet, and may be read-only."""
    from platformdirs import user_cache_path

    return Path(os.environ.get("OUTRIDER_CACHE") or user_cache_path("outrider"))


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write, which replaces `path` only if the block succeeds."""
    _remove_abandoned(path.parent)
    temporary = path.with_name(f".{path.stem}.{uuid.uuid4().hex[:8]}.outrider{path.suffix}")
    try:
        yield temporary
        with temporary.open("rb") as written:
            os.fsync(written.fileno())
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


@lru_cache(maxsize=256)
def _remove_abandoned(folder: Path) -> None:
    """Remove what killed processes left in a folder, once in a process. A recent file may have a writer at work."""
    with suppress(OSError):
        for name in filter(_TEMPORARY.fullmatch, os.listdir(folder)):
            with suppress(OSError):
                if time.time() - (folder / name).lstat().st_mtime > _ABANDONED_SECONDS:
                    (folder / name).unlink()


def remove_leftovers(path: Path, *, is_pattern: bool = False) -> None:
    """Remove at once what a killed `atomic_path` left of this file. The caller must be its only writer."""
    escape = str if is_pattern else glob.escape
    for mark in (".outrider", ""):
        for leftover in path.parent.glob(f".{escape(path.stem)}.{'[0-9a-f]' * 8}{mark}{escape(path.suffix)}"):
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
    """Check that one of a model's files is there, is readable and is not a git-lfs pointer."""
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
    """Read a JSON object, or return an empty one if there is no such file."""
    return read_json(path, remedy) if path.is_file() else {}


def write_json(path: Path, value: object) -> None:
    with atomic_path(path) as temporary:
        temporary.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def check_destination(flag: str, path: Path, prompts: Path | None) -> Path:
    """Return the file that `path` stands for, after links, if it can be replaced without harm."""
    try:
        target = Path(os.path.realpath(path))
        if path.exists():
            if prompts is not None and path.samefile(prompts):
                raise ValueError(f"{flag} would write {path}, which is the file of prompts; choose another name")
            if not path.is_file():
                raise ValueError(
                    f"{flag} needs a regular file, and {path} is a folder, a pipe or a device; name a file"
                )
            if not os.access(path, os.W_OK):
                raise ValueError(f"{flag} would write {path}, which is read-only; choose another name")
        if not target.parent.is_dir():
            raise ValueError(f"{flag} names a file in {target.parent}, which is not a folder; create it first")
    except OSError as error:
        raise ValueError(f"{flag} cannot write {path} ({error.strerror}); choose another name") from None
    if not os.access(target.parent, os.W_OK | os.X_OK):
        raise ValueError(f"{flag} names a file in {target.parent}, which is read-only; choose another folder")
    return target


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ValueError(f"the folder {folder} cannot be made ({error.strerror}); choose another") from None
    if not os.access(folder, os.W_OK | os.X_OK):
        raise ValueError(f"the folder {folder} is read-only; choose another")


def unfinished_files(folder: Path) -> list[Path]:
    """List the temporary files that a process left if it was killed in the middle of a save."""
    return [path for path in folder.iterdir() if _UNFINISHED.fullmatch(path.name) and path.is_file()]


@contextmanager
def naming_failure(path: Path) -> Iterator[None]:
    """Add the path to an OSError from the block, because the system's error for a full disk names no file."""
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(
            f"{path} could not be written ({error.strerror}); free some space and run the command again"
        ) from None


def write_text(path: Path, text: str) -> None:
    with naming_failure(path), atomic_path(path) as temporary:
        temporary.write_text(text, encoding="utf-8")
