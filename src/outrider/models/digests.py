"""Digests that tell one checkpoint from another without reading all of its weights."""

from collections.abc import Sequence
from hashlib import sha256
from pathlib import Path

from outrider.models.checkpoint import Checkpoint
from outrider.models.gguf_names import parts_of

# Stored runs hold digests of these files, so the list cannot change.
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
_NUMERIC_FILES = ("config.json", "*processor_config.json", "*quant_config.json", "*.safetensors", "*.bin", "*.py")
_NUM_SAMPLES, _SAMPLE_BYTES = 512, 4096


def files_digest(checkpoint: Checkpoint) -> str:
    """It stays the same when the files are copied."""
    return checkpoint.gguf.file.digest if checkpoint.gguf else folder_digest(checkpoint.folder)


def weights_identity(checkpoint: Checkpoint) -> list[object]:
    """It changes with any edit of the weights, since it has the files' dates for what the samples would miss."""
    folders: list[tuple[Path, Sequence[str]]] = [(checkpoint.repository.folder, _NUMERIC_FILES)] * (not checkpoint.gguf)
    folders += [(checkpoint.adapter.repository.folder, ("adapter_*",))] if checkpoint.adapter else []
    digests, paths = [folder_digest(*each) for each in folders], [path for each in folders for path in _files(*each)]
    if checkpoint.gguf is not None:
        file = checkpoint.gguf.file
        digests.append(file.digest)
        paths += map(file.path.with_name, parts_of(file.path.name))
    return [*digests, *(path.stat().st_mtime_ns for path in paths)]


def folder_digest(folder: Path, patterns: Sequence[str] = _MODEL_FILES) -> str:
    digest = sha256()
    for path in _files(folder, patterns):
        size = path.stat().st_size
        digest.update(f"{path.name!a} {size}".encode())
        with path.open("rb") as file:
            for offset in range(0, size, max(size // _NUM_SAMPLES, _SAMPLE_BYTES)):
                file.seek(offset)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()


def _files(folder: Path, patterns: Sequence[str]) -> list[Path]:
    return sorted(path for pattern in patterns for path in folder.glob(pattern) if path.is_file())
