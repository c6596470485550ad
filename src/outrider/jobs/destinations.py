"""The files and folders that jobs write: checks before a job starts, and what a failed write says and leaves."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from outrider.files import atomic_path

_UNFINISHED = re.compile(r"\.\w+\.[0-9a-f]{8}\.(safetensors|json|md|png)|\.tmp[0-9A-Za-z]{6}")  # ours, and safetensors'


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
    """What a kill in the middle of a save left."""
    return [path for path in folder.iterdir() if _UNFINISHED.fullmatch(path.name) and path.is_file()]


@contextmanager
def naming_failure(path: Path) -> Iterator[None]:
    """The system's error for a full disk names no file."""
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
