"""The answers' token ids, in shards that are only ever added."""

import json
import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

import numpy as np

from outrider.files import atomic_path

FORMAT_VERSION = 1

_log = logging.getLogger("outrider")


def digest(*values: object) -> str:
    return sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:24]


@dataclass(frozen=True, eq=False)
class Sample:
    key: str  # a digest of the prompt, so that the order of a file does not matter
    tokens: np.ndarray  # int32
    spans: tuple[tuple[int, int], ...]  # where the answers start and end
    ending: str  # "stop", "length", "given", or "failed: " and the cause

    @classmethod
    def of(cls, key: str, tokens: Sequence[int], spans: Iterable[Sequence[int]], ending: str) -> "Sample":
        return cls(key, np.array(tokens, dtype=np.int32), tuple((start, end) for start, end in spans), ending)

    @property
    def failure(self) -> str | None:
        return self.ending.removeprefix("failed: ") if self.ending.startswith("failed: ") else None

    @property
    def mask(self) -> np.ndarray:
        """The tokens to learn. A head needs a state and a token before each, which the first two lack."""
        mask = np.zeros(len(self.tokens), dtype=bool)
        for start, end in self.spans:
            mask[max(start, 2) : end] = True
        return mask

    @property
    def num_labels(self) -> int:
        return sum(max(end - max(start, 2), 0) for start, end in self.spans)


class AnswerStore:
    """A shard is named after its contents, so writers never collide and damage shows."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def add(self, samples: Sequence[Sample]) -> None:
        rows = [
            {"key": one.key, "tokens": one.tokens.tolist(), "spans": one.spans, "ending": one.ending} for one in samples
        ]
        content = json.dumps({"format_version": FORMAT_VERSION, "samples": rows}, separators=(",", ":")).encode()
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with atomic_path(self.folder / _name(content)) as temporary:
                temporary.write_bytes(content)
        except OSError as error:
            raise OSError(
                f"answers could not be written to {self.folder} ({error.strerror}); "
                "free some space and run the command again, which keeps the earlier ones"
            ) from None

    def shards(self) -> list[str]:
        """The names of those that are whole. The others are set aside, so that their prompts are answered again."""
        names = []
        for path in sorted(self.folder.glob("shard-*.json")):
            if self._content(path.name) is not None:
                names.append(path.name)
            elif path.exists():
                _log.warning("%s is damaged, so its answers are left out or written again", path)
                path.replace(path.with_suffix(".damaged"))
        return names

    def read(self, shards: Iterable[str]) -> dict[str, Sample]:
        samples: dict[str, Sample] = {}
        for name in shards:
            if (content := self._content(name)) is None:
                raise ValueError(
                    f"{self.folder / name} is missing or damaged, and this run trains on it; restore it, "
                    "or add --restart, which keeps the other answers"
                )
            shard = json.loads(content)
            check_version(self.folder / name, shard["format_version"])
            for row in shard["samples"]:
                if (earlier := samples.get(row["key"])) is None or earlier.failure is not None:
                    samples[row["key"]] = Sample.of(**row)
        return samples

    def _content(self, name: str) -> bytes | None:
        try:
            content = (self.folder / name).read_bytes()
        except FileNotFoundError:
            return None
        return content if _name(content) == name else None


def check_version(path: Path, version: object) -> None:
    if str(version) != str(FORMAT_VERSION):
        raise ValueError(
            f"{path} has format version {version}, not {FORMAT_VERSION}; upgrade Outrider, or choose another folder"
        )


def _name(content: bytes) -> str:
    return f"shard-{sha256(content).hexdigest()[:24]}.json"
