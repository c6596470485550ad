"""Checks on a file that a job will write, made before the job starts."""

import os
from pathlib import Path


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
