"""Remembers the probe's verdict on a config, in the user's cache folder, so that only a first start waits for it."""

import json
from contextlib import suppress
from dataclasses import asdict
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any

import torch
import transformers

from outrider.files import cache_folder, read_json, write_json
from outrider.models.transformers_backend.probe import WAYS, Verdict
from outrider.ops.native import core


def path_for(config: dict[str, Any], *settings: object) -> Path:
    """The file's name covers all that a verdict depends on, so a stale one is never read."""
    facts = config, settings, torch.__version__, transformers.__version__, _own_code()
    return cache_folder() / f"probe-1-{sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:32]}.json"


def read(path: Path) -> Verdict | None:
    with suppress(ValueError, TypeError):  # a missing or damaged file only means that the probe runs
        verdict = Verdict(**read_json(path))
        return verdict if verdict.way in WAYS else None
    return None


def write(path: Path, verdict: Verdict) -> None:
    with suppress(OSError, ValueError):  # a cache folder that cannot be written only costs time
        path.parent.mkdir(parents=True, exist_ok=True)
        write_json(path, asdict(verdict))


@cache
def _own_code() -> str:
    package = Path(__file__).parents[2]
    paths = [*Path(__file__).parent.glob("*.py"), *package.glob("ops/*.py"), *package.glob("*.py"), Path(core.__file__)]
    return sha256(b"".join(path.read_bytes() for path in sorted(paths))).hexdigest()
