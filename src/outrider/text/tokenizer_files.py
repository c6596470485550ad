"""Load a folder's tokenizer: through Transformers the first time, and from the cache after that.

Transformers' classes may build another pipeline than tokenizer.json describes, so that file cannot be used as it is.
Importing Transformers takes seconds, so the pipeline that it builds is kept.
"""

import gc
import hashlib
import json
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import tokenizers

from outrider.files import atomic_path, cache_folder, read_optional_json

_CACHE_FORMAT = 1
_VOCABULARY_FILES = (
    "tokenizer.json",
    "tokenizer.*.json",
    "tekken.json",
    "vocab*",
    "*.model",
    "*.model.*",
    "*.tiktoken",
)
_OTHER_FILES = (
    "config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "chat_template.*",
    "additional_chat_templates/*",
    "*.py",
)
# A class with its own version of one of these does work that its `tokenizers` pipeline does not hold.
_PIPELINE_METHODS = ("__call__", "encode", "_encode_plus", "decode", "_decode", "apply_chat_template")
_REMEDY = "download the model again, or copy the tokenizer files from the model that it was made from"


@dataclass(frozen=True)
class TokenizerSettings:
    """What Transformers knows about a tokenizer beside its pipeline."""

    chat_templates: dict[str, str]  # by name; a lone template is "default"
    special_tokens: dict[str, str]  # such as "bos_token"; templates read them as variables
    special_ids: list[int]
    split_special_tokens: bool
    eos_token_id: int | None
    vocab_size: int
    fingerprint: str


def load_tokenizer(folder: Path, trust_remote_code: bool) -> tuple[Any, TokenizerSettings]:
    """A `tokenizers.Tokenizer`, or Transformers' own object where a pipeline alone would give other results."""
    if not _find(folder, _VOCABULARY_FILES) and not _needs_no_vocabulary_file(folder):
        raise ValueError(f"{folder} has no tokenizer (tokenizer.json, tokenizer.model or vocab.json); {_REMEDY}")
    key = _cache_key(folder, trust_remote_code)
    path = cache_folder() / "tokenizers" / f"{key}.cache"
    if cached := _read_cache(path):
        return cached

    with _collector_paused():
        loaded = load_with_transformers(folder, trust_remote_code)
    pipeline = _pipeline_json(loaded)
    if pipeline is None:
        return loaded, _settings(loaded, fingerprint=key)
    # Models that share a pipeline share a fingerprint, whatever else their folders hold.
    settings = _settings(loaded, fingerprint=_digest(f"{loaded.split_special_tokens}{pipeline}".encode()))
    _write_cache(path, pipeline, settings)
    return loaded.backend_tokenizer, settings


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Pause the garbage collector, which would scan the many objects of Transformers' import again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _find(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    return sorted({path for pattern in patterns for path in folder.glob(pattern) if path.is_file()})


def _needs_no_vocabulary_file(folder: Path) -> bool:
    config = _read_json(folder / "tokenizer_config.json")
    return "auto_map" in config or config.get("tokenizer_class") == "ByT5Tokenizer"


def _hub_id(folder: Path) -> str:
    """The Hub id in a snapshot's path, or nothing. Transformers picks the class of some tokenizers by that name."""
    repository = folder.parent.parent.name
    return repository.removeprefix("models--").replace("--", "/") if repository.startswith("models--") else ""


def _cache_key(folder: Path, trust_remote_code: bool) -> str:
    try:
        files = {
            path.relative_to(folder).as_posix(): _digest(path.read_bytes())
            for path in _find(folder, _VOCABULARY_FILES + _OTHER_FILES)
        }
    except OSError as error:
        raise ValueError(f"cannot read {error.filename}: {error.strerror}; check its permissions") from error
    versions = [_CACHE_FORMAT, version("transformers"), tokenizers.__version__]
    return _digest(json.dumps([versions, _hub_id(folder), trust_remote_code, files]).encode())


def _read_cache(path: Path) -> tuple[tokenizers.Tokenizer, TokenizerSettings] | None:
    try:
        checksum, _, body = path.read_bytes().partition(b"\n")
    except OSError:
        return None
    if checksum != _digest(body).encode():
        return None
    header, _, pipeline = body.partition(b"\n")
    try:
        backend, settings = tokenizers.Tokenizer.from_buffer(pipeline), TokenizerSettings(**json.loads(header))
    except (ValueError, TypeError):
        return None
    backend.encode_special_tokens = settings.split_special_tokens  # the JSON does not record it
    return backend, settings


def _write_cache(path: Path, pipeline: str, settings: TokenizerSettings) -> None:
    body = f"{json.dumps(asdict(settings))}\n{pipeline}".encode()
    with suppress(OSError):  # without a cache, the next start is only slower
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_path(path) as temporary:
            temporary.write_bytes(_digest(body).encode() + b"\n" + body)


def _read_json(path: Path) -> dict[str, Any]:
    return read_optional_json(path, _REMEDY)


def load_with_transformers(folder: Path, trust_remote_code: bool) -> Any:
    model_config = _read_json(folder / "config.json")
    tokenizer_config = _read_json(folder / "tokenizer_config.json")

    from transformers import AutoTokenizer, PreTrainedConfig

    options = {}
    if tokenizer_config.get("tokenizer_class") and "auto_map" not in tokenizer_config:
        # With the class declared, only these names are read from the model's configuration. Building the real one
        # imports much of torch.distributed, which costs more than the rest of this load.
        names = {key: model_config[key] for key in ("model_type", "model_name") if key in model_config}
        options["config"] = PreTrainedConfig(name_or_path=_hub_id(folder), **names)
    try:
        loaded = AutoTokenizer.from_pretrained(
            str(folder), trust_remote_code=trust_remote_code, local_files_only=True, **options
        )
    except Exception as error:  # `tokenizers` raises plain Exception
        for path in _find(folder, _VOCABULARY_FILES + _OTHER_FILES):
            if path.suffix == ".json":
                _read_json(path)
        # Transformers refuses a model's own code with a plain ValueError, which only its origin tells from others.
        raised_in = traceback.extract_tb(error.__traceback__)[-1].name
        if raised_in == "resolve_trust_remote_code" and not trust_remote_code:
            raise ValueError(
                f"the tokenizer in {folder} runs the model's own code; read that code, then set trust_remote_code"
            ) from error
        cause = " ".join(str(error).split())
        remedy = "install the package that it needs" if isinstance(error, ImportError) else _REMEDY
        raise ValueError(
            f"cannot load the tokenizer in {folder} ({type(error).__name__}: {cause}); {remedy}"
        ) from error
    # Transformers builds an empty tokenizer, without complaint, when it finds none of the files that a class reads.
    if len(loaded) <= len(loaded.all_special_ids) + 1:
        raise ValueError(f"the tokenizer in {folder} has no vocabulary; {_REMEDY}")
    return loaded


def _pipeline_json(loaded: Any) -> str | None:
    """The tokenizer as a tokenizer.json, or None if that alone would not behave as Transformers' object does."""
    from transformers import TokenizersBackend

    kind = type(loaded)
    if (
        not isinstance(loaded, TokenizersBackend)
        or not kind.__module__.startswith("transformers.")
        or any(getattr(kind, name) is not getattr(TokenizersBackend, name) for name in _PIPELINE_METHODS)
        or getattr(loaded, "sanitize_control_tokens", False)
    ):
        return None
    backend = loaded.backend_tokenizer
    backend.no_truncation()
    backend.no_padding()
    try:
        return backend.to_str()
    except Exception:  # a stage written in Python cannot be saved
        return None


def _settings(loaded: Any, fingerprint: str) -> TokenizerSettings:
    templates = getattr(loaded, "chat_template", None) or {}
    # A `tokenizers` pipeline skips the tokens flagged as special; the other back ends skip those that have a name.
    if hasattr(loaded, "backend_tokenizer"):
        special_ids = [token for token, added in loaded.added_tokens_decoder.items() if added.special]
    else:
        special_ids = loaded.all_special_ids
    return TokenizerSettings(
        chat_templates={"default": templates} if isinstance(templates, str) else dict(templates),
        special_tokens=dict(loaded.special_tokens_map),
        special_ids=sorted(special_ids),
        split_special_tokens=bool(getattr(loaded, "split_special_tokens", False)),
        eos_token_id=loaded.eos_token_id,
        vocab_size=max(loaded.get_vocab().values()) + 1,
        fingerprint=fingerprint,
    )
