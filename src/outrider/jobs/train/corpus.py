"""The answers that a run learns from: their storage, which are held out, and the order of the others."""

import json
import logging
import random
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

import numpy as np

from outrider.files import atomic_path

FORMAT_VERSION = 1

_log = logging.getLogger("outrider")

_HELD_OUT_SHARE, _FEWEST_HELD_OUT, _MOST_HELD_OUT = 0.02, 2_000, 16_000  # tokens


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
    """Answers on disk, in shards. A shard is named after its digest, so writers never collide and damage shows."""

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
        """List the intact shards. Damaged ones are renamed, so that their prompts are answered again."""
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


class Corpus:
    """The usable samples, split into those to train on and those held out."""

    def __init__(self, samples: Iterable[Sample], seed: int) -> None:
        ordered = sorted(samples, key=lambda sample: sample.key)
        self.endings = Counter(sample.ending.partition(":")[0] for sample in ordered)
        usable = list({sample.tokens.tobytes(): sample for sample in ordered if sample.num_labels}.values())
        self.num_skipped = len(ordered) - len(usable)
        if len(usable) < 2:
            if cause := next((sample.failure for sample in ordered if sample.failure), None):
                raise ValueError(f"{self.endings['failed']} of {len(ordered)} prompts could not be answered: {cause}")
            raise ValueError(
                f"only {len(usable)} of {len(ordered)} samples hold an answer to learn from, and one must be held out; "
                "give more prompts, or raise generate_share or max_length in --recipe"
            )
        total = sum(sample.num_labels for sample in usable)
        wanted = min(max(total * _HELD_OUT_SHARE, _FEWEST_HELD_OUT), _MOST_HELD_OUT, total / 10)
        count = held = 0
        while held < wanted and count < len(usable) - 1:
            held, count = held + usable[count].num_labels, count + 1
        self.held_out, self.training = usable[:count], usable[count:]
        self.num_tokens, self.num_held_out_tokens = total - held, held
        self._seed, self._epoch, self._order = seed, -1, self.training

    def batch(self, cursor: int, num_tokens: int) -> list[Sample]:
        """The next batch of at least `num_tokens` labels. `cursor` counts the samples taken so far, over all epochs."""
        samples: list[Sample] = []
        while num_tokens > 0 and len(samples) < len(self.training):
            epoch, index = divmod(cursor + len(samples), len(self.training))
            if epoch != self._epoch:
                generator = random.Random(f"{self._seed} {epoch}")
                self._epoch, self._order = epoch, generator.sample(self.training, len(self.training))
            samples.append(self._order[index])
            num_tokens -= samples[-1].num_labels
        return samples


def in_groups(samples: Sequence[Sample], most_tokens: int) -> Iterator[list[Sample]]:
    """Groups that bound the memory of one pass. A longer sample goes alone."""
    group: list[Sample] = []
    for sample in samples:
        if group and sum(len(one.tokens) for one in (*group, sample)) > most_tokens:
            yield group
            group = []
        group.append(sample)
    if group:
        yield group
