"""Fetching a model's files into the Hugging Face cache, with no network call when they are already there."""

import errno
import glob
import re
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants, errors

from outrider.files import read_json
from outrider.models.weights import find_weight_files

_TIMEOUT_SECONDS = 10
_SMALL_FILE = re.compile(
    r"(config|generation_config|special_tokens_map|added_tokens|vocab|tekken)\.json"
    r"|tokenizer(_config)?\.json|tokenizer\.model|merges\.txt|[^/]+\.tiktoken"
    r"|(processor|preprocessor|video_preprocessor)_config\.json"
    r"|chat_template\.(jinja|json)|additional_chat_templates/[^/]+\.jinja"
    r"|(model\.safetensors|pytorch_model\.bin)\.index\.json|mask_embedding\.pt"
)


def is_hub_id(name: str) -> bool:
    return re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name, re.ASCII) is not None


def fetch_small_files(name: str, revision: str | None, needs_tokenizer: bool = True) -> tuple[Path, list[str]]:
    """Return the snapshot's folder, holding all but the weights, and the names of the repository's files."""
    config = _cached(name, "config.json", revision)
    folder = Path(config).parent if isinstance(config, str) else None
    listing = _cached_listing(name, folder) if folder else None
    if folder and listing and not _absent(folder, _small(listing)):
        return folder, listing
    try:
        info = huggingface_hub.model_info(name, revision=revision, timeout=_TIMEOUT_SECONDS)
    except Exception as error:  # The HTTP client's errors have no base class that all versions of the library share.
        # With no listing, nothing is known to be missing, and a cache copied to an offline machine must work.
        if folder and listing is None and (_has_tokenizer(folder) or not needs_tokenizer) and _has_weights(folder):
            return folder, _present(folder)
        raise _explain(name, revision, error) from error
    listing = [sibling.rfilename for sibling in info.siblings or ()]
    if "config.json" not in listing:
        return Path(), listing  # Not a model; the caller says what it is instead.
    return _download(name, revision, _small(listing)), listing


def fetch_subfolder(name: str, folder: Path, listing: list[str], subfolder: str) -> list[str]:
    """Fetch all but the weights of a folder in this snapshot, and return the names of its files."""
    prefix = f"{subfolder}/"
    if f"{prefix}config.json" not in listing or not _has_weights(folder / subfolder):
        try:  # A listing made from the cache lacks whatever was never downloaded.
            info = huggingface_hub.model_info(name, revision=folder.name, timeout=_TIMEOUT_SECONDS)
        except Exception as error:
            raise _explain(name, folder.name, error) from error
        listing = [sibling.rfilename for sibling in info.siblings or ()]
    files = [file.removeprefix(prefix) for file in listing if file.startswith(prefix)]
    fetch_missing(name, folder, [prefix + file for file in _small(files)])
    return files


def fetch_missing(name: str, folder: Path, files: list[str]) -> None:
    """Complete the snapshot in `folder`, which is named after its commit."""
    if absent := _absent(folder, files):
        _download(name, folder.name, absent)


def _download(name: str, revision: str | None, files: list[str]) -> Path:
    try:
        patterns = [glob.escape(file) for file in files]
        folder = Path(huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=patterns))
    except Exception as error:
        raise _explain(name, revision, error) from error
    # When the connection drops, the library may hand back whatever part of the snapshot it has.
    if absent := _absent(folder, files):
        raise ValueError(f"{absent[0]} of model {name!r} could not be downloaded; check the connection and run again")
    return folder


def _cached(name: str, file: str, revision: str | None) -> object:
    """The file's path, or a marker if the Hub is known not to have it, or None if nothing is known."""
    try:
        return huggingface_hub.try_to_load_from_cache(name, file, revision=revision)
    except (ValueError, OSError) as error:
        raise _explain(name, revision, error) from error


def _cached_listing(name: str, folder: Path) -> list[str] | None:
    """The repository's files, if the cache alone can tell. A file enters a snapshot only once it is whole."""
    if hasattr(huggingface_hub, "get_cached_repo_tree"):
        try:
            return [file.path for file in huggingface_hub.get_cached_repo_tree(name, revision=folder.name)]
        except errors.CachedRepoTreeNotFoundError:
            pass
    # Transformers saves no listing, but it does record the files that it asked for and the Hub lacks.
    if not (_has_tokenizer(folder) and _has_weights(folder) and _cached(name, "generation_config.json", folder.name)):
        return None
    knows_template = _cached(name, "chat_template.jinja", folder.name)
    return (
        _present(folder) if knows_template or "chat_template" in read_json(folder / "tokenizer_config.json") else None
    )


def _has_tokenizer(folder: Path) -> bool:
    vocabularies = (["tokenizer.json"], ["tokenizer.model"], ["vocab.json", "merges.txt"])
    return any(not _absent(folder, ["tokenizer_config.json", *files]) for files in vocabularies)


def _has_weights(folder: Path) -> bool:
    files = find_weight_files(folder, _present(folder))
    return bool(files) and not _absent(folder, files)


def _small(files: list[str]) -> list[str]:
    return [file for file in files if _SMALL_FILE.fullmatch(file)]


def _present(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def _absent(folder: Path, files: list[str]) -> list[str]:
    return [file for file in files if not (folder / file).is_file()]


def _explain(name: str, revision: str | None, error: Exception) -> ValueError:
    log_in = "log in with `hf auth login` or set HF_TOKEN"
    detail = str(error).strip().partition("\n")[0] or type(error).__name__
    if isinstance(error, errors.GatedRepoError):
        cause = f"is gated; ask for access at https://huggingface.co/{name}, then {log_in}"
    elif isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        cause = f"is neither a folder nor a model on the Hub; check the spelling, or {log_in} if it is private"
    elif isinstance(error, errors.RevisionNotFoundError):
        cause = f"has no revision {revision!r}; give a branch, tag or commit that exists, or leave revision out"
    elif isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EACCES, errno.EROFS):
        cause = f"cannot be stored in {constants.HF_HUB_CACHE} ({error.strerror}); set HF_HOME to a folder with room"
    elif constants.HF_HUB_OFFLINE:
        cause = "is not a folder or fully in the Hub cache, and HF_HUB_OFFLINE is set; check the name, or unset that"
    else:
        cause = (
            f"is not a folder or fully in the Hub cache, and could not be fetched ({detail}); "
            "check the name and the connection, then run again"
        )
    return ValueError(f"model {name!r} {cause}")
