"""The text of one prompt: from its argument, from standard input, and from the files of `--file`."""

import io
import os
import select
import stat
import sys
from contextlib import nullcontext
from pathlib import Path

from outrider.cli import terminal
from outrider.text.prompt_files import MAX_FILE_BYTES
from outrider.text.text_files import naming, read_text

_STDIN_PATHS = ("-", "/dev/stdin", "/dev/fd/0", "/proc/self/fd/0")


def read_prompt(prompt: str | None, files: list[str], encoding: str | None, *, raw: bool) -> str:
    """The files' text and then the question, with a blank line between. Several files are each headed by their name."""
    if [prompt, *files].count("-") > 1:
        raise ValueError("standard input can be read only once; give - as the prompt or as one --file")
    parts = [_read_file(name, encoding) for name in files]
    if len(parts) > 1:
        parts = [
            f"{'Standard input' if name == '-' else name}:\n{text}" for name, text in zip(files, parts, strict=True)
        ]
    if prompt == "-":
        parts.append(_read_stdin() if encoding is None else _read_file("-", encoding))
    elif prompt:
        return "\n\n".join([*(part.rstrip("\r\n") for part in parts), prompt])
    last = parts.pop() if parts else ""
    return "\n\n".join([*(part.rstrip("\r\n") for part in parts), last if raw else last.rstrip("\r\n")])


def _read_stdin() -> str:
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig") if sys.stdin else ""
    except UnicodeDecodeError:
        raise ValueError("standard input is not valid UTF-8; name its encoding with --encoding") from None


def _read_file(path: str, encoding: str | None) -> str:
    name = "standard input" if path == "-" else f"--file {path}"
    try:
        with (
            nullcontext(sys.stdin.buffer if sys.stdin else io.BytesIO())
            if path == "-"
            else Path(path).open("rb") as file
        ):
            text = read_text(file, name, encoding, MAX_FILE_BYTES)
        if "\0" in text:
            raise ValueError("is not text, since it holds zero bytes; give a text file, or name its --encoding")
        if not text.strip():
            raise ValueError("is empty; give some text, or leave it out")
    except (ValueError, OSError) as error:
        raise naming(name, error) from None
    return text


def note_unread_input(sources: list[str | None]) -> None:
    """Say so if text is piped in and none of `sources` reads it. It stays unread, as scripts may have a use for it."""
    if not any(source in _STDIN_PATHS for source in sources) and _has_piped_input():
        terminal.note("outrider: warning: standard input is not read; add --file - to send it with the question")


def _has_piped_input() -> bool:
    try:
        status = os.fstat(descriptor := sys.stdin.fileno())
    except (AttributeError, OSError, ValueError):  # It is closed, or is no file of the system's.
        return False
    if stat.S_ISREG(status.st_mode):
        return os.lseek(descriptor, 0, os.SEEK_CUR) < status.st_size
    if not (stat.S_ISFIFO(status.st_mode) or stat.S_ISSOCK(status.st_mode)):
        return False
    # An open pipe counts even while it is empty, since its writer may be slow. One that ended empty does not.
    poll = select.poll()
    poll.register(descriptor, select.POLLIN)
    return dict(poll.poll(0)).get(descriptor) != select.POLLHUP
