"""What makes two runs of a batch the same run."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING, Any

from outrider.config import SamplingParams
from outrider.jobs.prompts import Template
from outrider.text.prompt_files import PromptRow

if TYPE_CHECKING:
    from outrider.llm.llm_engine import LLMEngine

_MODEL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.*",
    "tokenizer_config.json",
    "chat_template.*",
    "*.safetensors",
    "pytorch_model*.bin",
    "mask_embedding.pt",
)
_NUM_SAMPLES, _SAMPLE_BYTES = 512, 4096


def describe_run(
    llm: "LLMEngine", rows: Sequence[PromptRow], template: Template, params: SamplingParams, images: bytes
) -> dict[str, Any]:
    """Everything that shapes the answers or their metrics, under the names that the user knows.

    Limits on memory and batch size are left out: a run that was killed for its memory must resume with lower ones.
    """
    prompts = sha256(images)
    for row in rows:  # not their tokens, because some chat templates hold today's date
        prompts.update(json.dumps([row.text, row.messages], sort_keys=True).encode())
    options = llm.options
    settings = {"dtype": options.dtype, "quantization": options.quantization, "max_model_len": options.max_model_len}
    settings |= asdict(template) | asdict(params)
    return {
        "the prompts": prompts.hexdigest(),
        **describe_files(llm),
        "the drafting options": asdict(options.speculation),
        **{"--" + name.replace("_", "-"): value for name, value in settings.items()},
    }


def describe_files(llm: "LLMEngine") -> dict[str, Any]:
    return {
        "the model": model_digest(llm),
        "the drafter's files": [_folder_digest(source.checkpoint.folder) for source in llm.drafters.sources] or None,
    }


def model_digest(llm: "LLMEngine") -> str:
    folder = llm.checkpoint.folder
    if not Path(llm.options.model).expanduser().is_dir():
        return folder.name  # a Hub snapshot is named after its commit, and its weights may not be here yet
    return _folder_digest(folder)


def _folder_digest(folder: Path) -> str:
    digest = sha256()
    for path in sorted(path for pattern in _MODEL_FILES for path in folder.glob(pattern) if path.is_file()):
        size = path.stat().st_size
        digest.update(f"{path.name!a} {size}".encode())
        # Samples, as reading all the weights twice would be slow, and a file's date changes when it is copied.
        with path.open("rb") as file:
            for offset in range(0, size, max(size // _NUM_SAMPLES, _SAMPLE_BYTES)):
                file.seek(offset)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()
