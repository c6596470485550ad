"""The run manifest, which tells whether a command continues the run that is stored in its output.

A batch's journal, an extraction folder and a training folder each store one. This file also describes a run: it makes
the digests of the prompts and of the model's files that a manifest holds.
"""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from hashlib import sha256
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from outrider.config import SamplingParams
from outrider.files import try_lock
from outrider.jobs.prompts import Template
from outrider.text.prompt_files import PromptRow

if TYPE_CHECKING:
    from outrider.llm.llm_engine import LLMEngine


class RunManifest:
    """The settings of this run, to be stored with its output and compared with those of an earlier run.

    Args:
        output: The file or folder that the run writes, as messages name it.
        run: Everything that shapes the output, under the names that the user knows.
        version: The version of the stored format.
        format_name: The stored "format" field, if this format has one.
        run_key: The stored field that holds `run`.
    """

    def __init__(
        self, output: Path, run: Mapping[str, Any], version: int, format_name: str | None = None, run_key: str = "run"
    ) -> None:
        self.run: dict[str, Any] = json.loads(json.dumps(run))  # As it is read back, with lists for tuples.
        self._output, self._version, self._format_name, self._run_key = output, version, format_name, run_key

    def lock(self, file: int | IO[Any]) -> None:
        """Keep other processes from writing this output until `file` is closed."""
        if not try_lock(file):
            raise ValueError(f"another run is writing {self._output}; wait for it, or choose another --output")

    def to_json(self, **fields: Any) -> dict[str, Any]:
        name = {"format": self._format_name} if self._format_name else {}
        return {**name, "format_version": self._version, **fields, self._run_key: self.run}

    def parse(self, content: bytes) -> dict[str, Any]:
        """Read a stored manifest. The result is empty if it is damaged or of another kind of job."""
        stored = parse_object(content)
        return stored if stored.get("format") == self._format_name else {}

    def version_conflict(self, stored: dict[str, Any], path: Path) -> str | None:
        """Say so if the manifest from `path` has another version of the format."""
        if (version := stored.get("format_version")) == self._version:
            return None
        return f"{path} has format {version}, and this version of Outrider reads format {self._version}"

    def run_conflict(self, stored: dict[str, Any]) -> str | None:
        """Name the settings in which the stored run differs from this one, if there are any."""
        earlier = stored[self._run_key] if isinstance(stored.get(self._run_key), dict) else {}
        changed = ", ".join(name for name, value in self.run.items() if earlier.get(name) != value)
        return f"{self._output} belongs to an earlier run, which differs in {changed}" if changed else None


def parse_object(content: bytes) -> dict[str, Any]:
    """Parse a JSON object. Anything else, such as what a kill or a bad disk has left, gives an empty one."""
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(content), dict):
            return value
    return {}


def as_flags(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {"--" + name.replace("_", "-"): value for name, value in settings.items()}


def describe_run(
    llm: "LLMEngine", rows: Sequence[PromptRow], template: Template, params: SamplingParams, images: bytes
) -> dict[str, Any]:
    """Everything that shapes the answers or their metrics, under the names that the user knows.

    Limits on memory and batch size are left out: a run that was killed for its memory must resume with lower ones.
    """
    prompts = sha256(images)
    for row in rows:  # The text is hashed and not its tokens, because some chat templates insert today's date.
        prompts.update(json.dumps([row.text, row.messages], sort_keys=True).encode())
    options = llm.options
    settings = {"dtype": options.dtype, "quantization": options.quantization, "max_model_len": options.max_model_len}
    settings |= {"kv_cache_dtype": options.kv_cache_dtype, "split_special_tokens": options.split_special_tokens or None}
    settings |= asdict(template) | asdict(params)
    own = [row.settings for row in rows]
    return {
        "the prompts": prompts.hexdigest(),
        "the rows' own settings": sha256(json.dumps(own, sort_keys=True).encode()).hexdigest() if any(own) else None,
        **describe_files(llm),
        "the drafting options": asdict(options.speculation),
        **as_flags(settings),
    }


def describe_files(llm: "LLMEngine") -> dict[str, Any]:
    from outrider.models.digests import files_digest  # It imports torch.

    return {
        "the model": model_digest(llm),
        "the drafter's files": [files_digest(source.checkpoint) for source in llm.drafters.sources] or None,
    }


def model_digest(llm: "LLMEngine") -> str:
    from outrider.models.digests import files_digest, folder_digest

    checkpoint = llm.checkpoint
    own = checkpoint.repository.commit or files_digest(checkpoint)  # On the Hub, its weights may not be here yet.
    parts = [checkpoint.gguf.file.digest if checkpoint.gguf else own]
    parts += [folder_digest(checkpoint.adapter.repository.folder, ("adapter_*",))] if checkpoint.adapter else []
    parts += [llm.tokenizer.fingerprint] * (checkpoint.tokenizer_folder != checkpoint.folder)
    return parts[0] if len(parts) == 1 else sha256(" ".join(parts).encode()).hexdigest()
