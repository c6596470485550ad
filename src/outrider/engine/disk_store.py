"""A folder of checksummed entries, capped in size, that several processes of one user can share.

An entry is one file: a header with the format's version, a checksum, and the data. It is written under a temporary
name and renamed, so readers need no lock. It is not synced: what a crash damages fails its checksum, and is deleted.
Writers take a lock on a file that also holds the folder's size. An entry's date is that of its last use.
"""

import errno
import fcntl
import logging
import mmap
import os
import re
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from time import time_ns

import numpy as np
from xxhash import xxh3_128

from outrider.errors import InputError

_log = logging.getLogger("outrider")

DEFAULT_BYTES = 16 << 30
KEPT_SHARE = 0.9  # Of the cap, after an eviction. Evicting many entries at once makes scans of the folder rare.

_FOLDER, _HEADER = "prefix-cache-v1", b"outrider kv v1\n\0"
_CHECKSUM_BYTES = 16
_ENTRY = re.compile(r"[0-9a-f]{64}")
_QUEUE_BYTES = 256 << 20
_PATIENCE_SECONDS = 5.0  # How long the engine waits for a disk that makes no progress.

OVERHEAD = len(_HEADER) + _CHECKSUM_BYTES


def private_folder(given: str) -> Path:
    """Make the folder of entries within the one that the user gave, so that only this user can read it."""
    folder = Path(given).expanduser().absolute() / _FOLDER
    try:
        folder.parent.mkdir(0o700, parents=True, exist_ok=True)
        folder.mkdir(0o700, exist_ok=True)
        if folder.lstat().st_uid != os.getuid():
            raise InputError(f"kv_cache_dir: {folder} belongs to another user; choose another folder", "kv_cache_dir")
        folder.chmod(0o700)
    except OSError as error:
        message = f"kv_cache_dir {given!r} cannot be written ({error.strerror}); choose another folder"
        raise InputError(message, "kv_cache_dir") from None
    return folder


class DiskStore:
    """One thread calls it. Writes are queued for a thread of its own, and one that fails costs only a later miss."""

    def __init__(self, folder: Path, max_bytes: int) -> None:
        self.max_bytes, self._folder = max_bytes, folder
        self._writer = ThreadPoolExecutor(1, "outrider-kv")
        weakref.finalize(self, self._writer.shutdown, False)
        self._queued: dict[str, np.ndarray] = {}
        self._num_jobs = self._queued_bytes = 0
        self._progress = threading.Condition()
        self._is_stalled = self._has_warned = False
        self._unreadable: set[str] = set()
        self._aligned = memoryview(b"")  # A direct write needs whole, aligned blocks.
        self._submit(self._apply_cap)

    def has(self, key: str) -> bool:
        return key in self._queued or (key not in self._unreadable and os.path.exists(f"{self._folder}/{key}"))

    def read(self, key: str, data: np.ndarray) -> bool:
        """Fill an array of bytes. False if the entry is gone or damaged, after which `has` is false too."""
        if (queued := self._queued.get(key)) is not None:
            data[:] = queued
            return True
        with suppress(OSError), open(self._folder / key, "rb") as file:
            opening, is_whole = file.read(OVERHEAD), file.readinto(data.data) == len(data)
            if is_whole and opening == _opening(key, data):
                return True
        try:
            (self._folder / key).unlink(missing_ok=True)
        except OSError:
            self._unreadable.add(key)
        return False

    def write(self, key: str, copy: Callable[[], np.ndarray]) -> None:
        """Queue an entry. `copy` gives its bytes, and is not called if the disk has stalled."""
        if self._wait(lambda: self._queued_bytes < _QUEUE_BYTES):
            data = self._queued[key] = copy()
            self._submit(lambda: self._write(key, data), len(data))

    def mark_used(self, keys: Sequence[str]) -> None:
        """Make these the newest entries. Among them, the last is evicted first."""
        if not self._is_stalled:
            self._submit(lambda: self._mark_used(keys))

    def flush(self) -> None:
        self._wait(lambda: not self._num_jobs)

    def _wait(self, is_done: Callable[[], bool]) -> bool:
        with self._progress:
            while not (is_done() or self._is_stalled):
                self._is_stalled = not self._progress.wait(_PATIENCE_SECONDS)
            return is_done()

    def _submit(self, job: Callable[[], None], num_bytes: int = 0) -> None:
        def run() -> None:
            try:
                job()
            except OSError as error:
                if not self._has_warned:
                    self._has_warned = True
                    _log.warning("kv_cache_dir cannot be written (%s), so prompts may be read again", error.strerror)
            finally:
                with self._progress:
                    self._num_jobs, self._queued_bytes = self._num_jobs - 1, self._queued_bytes - num_bytes
                    self._is_stalled = False
                    self._progress.notify_all()

        with self._progress:
            self._writer.submit(run)
            self._num_jobs, self._queued_bytes = self._num_jobs + 1, self._queued_bytes + num_bytes

    # The rest runs on the writer's thread.

    def _write(self, key: str, data: np.ndarray) -> None:
        temporary, size = self._folder / "unfinished", _size(data) + -_size(data) % mmap.PAGESIZE
        if len(self._aligned) < size:
            self._aligned = memoryview(mmap.mmap(-1, size))
        blocks = self._aligned[:size]
        blocks[:OVERHEAD], blocks[OVERHEAD : _size(data)] = _opening(key, data), data.data
        try:
            with self._room_for(_size(data)):
                try:
                    with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb", 0) as file:
                        # Filling the system's file cache takes ten times the processor time of a direct write. So it
                        # is used only when the disk falls behind, or where direct writes are not offered.
                        with suppress(OSError, AttributeError):
                            if self._queued_bytes < _QUEUE_BYTES // 2:
                                fcntl.fcntl(file, fcntl.F_SETFL, os.O_DIRECT)
                        if file.write(blocks) < len(blocks):
                            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                        file.truncate(_size(data))
                    temporary.replace(self._folder / key)
                except OSError:
                    temporary.unlink(missing_ok=True)
                    raise
        finally:
            self._queued.pop(key, None)

    def _apply_cap(self) -> None:
        with self._room_for(0):
            (self._folder / "unfinished").unlink(missing_ok=True)

    @contextmanager
    def _room_for(self, num_bytes: int) -> Iterator[None]:
        """Hold the lock, with room for so many more bytes. They are counted first, so a crash can only overcount."""
        self._folder.mkdir(0o700, parents=True, exist_ok=True)  # The user may have deleted it.
        with open(os.open(self._folder / "size", os.O_RDWR | os.O_CREAT, 0o600), "r+b", buffering=0) as counter:
            fcntl.flock(counter, fcntl.LOCK_EX)
            used = int.from_bytes(counter.read(8))
            if not num_bytes or not used or used + num_bytes > self.max_bytes:
                used = self._evict(num_bytes)
            os.pwrite(counter.fileno(), (used + num_bytes).to_bytes(8), 0)
            yield

    def _evict(self, needed: int) -> int:
        """Measure the folder, delete its oldest entries if it is too full, and return its size."""
        entries = []
        for entry in os.scandir(self._folder):
            with suppress(FileNotFoundError):
                if _ENTRY.fullmatch(entry.name):
                    entries.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
        used = sum(size for _, size, _ in entries)
        if used + needed > self.max_bytes:
            entries.sort(reverse=True)
            while entries and used + needed > KEPT_SHARE * self.max_bytes:
                _, size, path = entries.pop()
                Path(path).unlink(missing_ok=True)
                used -= size
        return used

    def _mark_used(self, keys: Sequence[str]) -> None:
        now = time_ns()
        for age, key in enumerate(keys):
            with suppress(FileNotFoundError):
                os.utime(f"{self._folder}/{key}", ns=(now, now - age))


def _opening(key: str, data: np.ndarray) -> bytes:
    """The checksum covers the key, so that an entry under another's name counts as damaged."""
    checksum = xxh3_128(key.encode())
    checksum.update(data.data)
    return _HEADER + checksum.digest()


def _size(data: np.ndarray) -> int:
    return OVERHEAD + len(data)
