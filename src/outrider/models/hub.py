"""Finding a model's files in a folder or on the Hugging Face Hub, and downloading those that are needed."""

import errno
import glob
import logging
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants, errors

from outrider.errors import CheckpointError
from outrider.files import read_json
from outrider.models.gguf_names import choose_file, mtp_file, parts_of
from outrider.models.weights import find_weight_files

logger = logging.getLogger("outrider")

ADAPTER_CONFIG = "adapter_config.json"

_TIMEOUT_SECONDS = 10
_SMALL_FILE = re.compile(
    r"(config|adapter_config|generation_config|special_tokens_map|added_tokens|vocab|tekken)\.json"
    r"|tokenizer(_config)?\.json|tokenizer\.model|merges\.txt|[^/]+\.tiktoken"
    r"|(processor|preprocessor|video_preprocessor)_config\.json"
    r"|chat_template\.(jinja|json)|additional_chat_templates/[^/]+\.jinja"
    r"|(model\.safetensors|pytorch_model\.bin)\.index\.json|mask_embedding\.pt"
)


@dataclass(frozen=True)
class Repository:
    """A folder, or one commit on the Hub. All but the weights are in `folder`.

    Attributes:
        name: The folder or Hub id, as given.
        files: The names of all its files, whether or not they have been downloaded.
        commit: None for a folder.
        gguf: The file to use, if it is a GGUF model. That holds its own config, so it has been downloaded.
    """

    name: str
    folder: Path
    files: list[str]
    commit: str | None = None
    gguf: Path | None = None
    hub_id: str = ""
    prefix: str = ""  # of `folder` within its repository

    @property
    def is_adapter(self) -> bool:
        return ADAPTER_CONFIG in self.files and not _holds_weights(self.files) and self.gguf is None

    @property
    def has_tokenizer(self) -> bool:
        return _has_tokenizer(self.folder)

    def fetch(self, files: list[str]) -> None:
        """Download those of these files that it has, and that are missing here."""
        if self.commit is not None and (absent := _absent(self.folder, [file for file in files if file in self.files])):
            _download(self.hub_id, self.commit, [self.prefix + file for file in absent])

    def subfolder(self, name: str) -> "Repository | None":
        """None if there is no such folder."""
        folder, prefix, listing = self.folder / name, f"{name}/", self.files
        if self.commit is None:
            return Repository(f"{self.name}/{name}", folder, _list_folder(folder)) if folder.is_dir() else None
        if f"{prefix}config.json" not in listing or not _has_weights(folder):
            listing = _fetch_listing(
                self.hub_id, self.commit
            )  # A listing from the cache lacks what was never downloaded.
        files = [file.removeprefix(prefix) for file in listing if file.startswith(prefix)]
        inner = replace(self, name=f"{self.name}/{name}", folder=folder, files=files, gguf=None, prefix=prefix)
        inner.fetch(_small_files(files))
        return inner if files else None


def locate(name: str, revision: str | None = None, needs_tokenizer: bool = True) -> Repository:
    """Find a folder, a GGUF file, or a Hub id. A folder or an id may end in a colon and a GGUF type or file name.

    The Hub cache comes first: a model that is there in full is used with no network call, even if its branch has
    moved on since. Give the new commit as `revision` to update it. An interrupted download is completed.
    """
    place, wanted = name, None
    try:
        if not Path(name).expanduser().exists() and (found := re.fullmatch(r"(.+):([^:]+)", name)):
            place, wanted = found.groups()
        path = Path(place).expanduser().absolute()
        is_folder, is_file = path.is_dir(), path.is_file()
        is_gguf = is_file and (path.suffix.lower() == ".gguf" or _starts_as_gguf(path))
    except (OSError, RuntimeError) as error:
        raise CheckpointError(name, f"cannot be read ({error}); check the path and its permissions") from None
    if (is_folder or is_file) and revision is not None:
        kind = "folder" if is_folder else "file"
        raise ValueError(f"revision applies to Hub ids, but model {name!r} is a {kind}; leave revision out")
    if is_file:
        if not is_gguf or wanted is not None:
            raise CheckpointError(
                name, "is not a GGUF file; give one, or the folder that holds config.json and the weights"
            )
        return Repository(name, path.parent, [], gguf=path)
    if is_folder:
        files = _list_folder(path) + [file.relative_to(path).as_posix() for file in path.glob("*/*.gguf")]
        chosen = _gguf_among(name, files, wanted)
        return Repository(name, path, files, gguf=path / chosen if chosen else None)
    if place.lower().endswith(".gguf") and (place.count("/") < 2 or path.parent.is_dir()) and wanted is None:
        raise CheckpointError(name, "does not exist; check the path")
    if wanted is None and (found := re.fullmatch(r"([^/]+/[^/]+)/(.+\.gguf)", place, re.IGNORECASE)):
        place, wanted = found.groups()
    if not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", place, re.ASCII):
        raise CheckpointError(name, "is neither a folder nor a Hub id (owner/name); check the path")
    return _on_hub(name, place, wanted, revision, needs_tokenizer)


def cached_model(hub_id: str) -> Path | None:
    """The folder of a model whose config, tokenizer and weights are all in the Hub cache. It uses no network."""
    folder = _cached_snapshot(hub_id, None)
    return (
        folder
        if folder and not _absent(folder, ["config.json"]) and _has_tokenizer(folder) and _has_weights(folder)
        else None
    )


def _on_hub(name: str, hub_id: str, wanted: str | None, revision: str | None, needs_tokenizer: bool) -> Repository:
    def needed(files: list[str]) -> list[str]:
        chosen = _gguf_among(name, files, wanted)
        return parts_of(chosen) + [mtp_file(chosen)] * (mtp_file(chosen) in files) if chosen else _small_files(files)

    def found(folder: Path, files: list[str]) -> Repository:
        chosen = _gguf_among(name, files, wanted)
        return Repository(name, folder, files, folder.name, folder / chosen if chosen else None, hub_id)

    folder = _cached_snapshot(hub_id, revision)
    listing = _cached_listing(hub_id, folder) if folder else None
    if folder and (known := listing or (wanted and _present(folder))):
        with suppress(CheckpointError):  # The Hub may have that type by now.
            if not _absent(folder, needed(known)):
                return found(folder, known)
    try:
        listing = _fetch_listing(hub_id, revision)
    except CheckpointError:
        # A cache that was copied to an offline machine must work, if it has what the model cannot run without.
        if folder and wanted is None:
            present = _present(folder)
            is_model = (
                "config.json" in present and (_has_tokenizer(folder) or not needs_tokenizer) and _has_weights(folder)
            )
            can_run = is_model or (ADAPTER_CONFIG in present and any(f.startswith("adapter_model.") for f in present))
            if listing is None and (can_run or any(file.endswith(".gguf") for file in present)):
                return found(folder, present)
            if listing is not None and can_run:
                absent = _absent(folder, _small_files(listing))
                logger.warning("model %r runs without %s, which could not be fetched", name, ", ".join(absent))
                return found(folder, [file for file in listing if file not in absent])
        raise
    files = needed(listing)
    if absent := [file for file in files if file not in listing]:
        raise CheckpointError(name, f"lacks the part {absent[0]} on the Hub; use another type or repository")
    return found(_download(hub_id, revision, files) if files else Path(), listing)


def _gguf_among(name: str, files: list[str], wanted: str | None) -> str | None:
    """The GGUF file that was asked for, or that is all there is."""
    has_other = _holds_weights(files) or any(file.startswith("adapter_model.") for file in files)
    if wanted is None and (has_other or not any(file.lower().endswith(".gguf") for file in files)):
        return None
    return choose_file(name, files, wanted)


def _holds_weights(files: list[str]) -> bool:
    return any(re.match(r"model[^/]*\.safetensors|pytorch_model[^/]*\.bin", file) for file in files)


def _starts_as_gguf(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


def _list_folder(folder: Path) -> list[str]:
    try:
        return sorted(path.name for path in folder.iterdir())
    except OSError as error:
        raise ValueError(f"{folder} cannot be read ({error.strerror}); check its permissions") from None


def _cached_snapshot(name: str, revision: str | None) -> Path | None:
    """Found by the cache's documented layout, since a repository of GGUF files has no file of a known name."""
    repository, revision = Path(constants.HF_HUB_CACHE, "models--" + name.replace("/", "--")), revision or "main"
    with suppress(OSError, ValueError):
        branch = repository / "refs" / revision
        folder = repository / "snapshots" / (branch.read_text() if branch.is_file() else revision)
        return folder if folder.is_dir() else None
    return None


def _fetch_listing(name: str, revision: str | None) -> list[str]:
    try:
        info = huggingface_hub.model_info(name, revision=revision, timeout=_TIMEOUT_SECONDS)
    except Exception as error:  # The HTTP client's errors have no base class that all versions of the library share.
        raise _hub_error(name, revision, error) from error
    return [sibling.rfilename for sibling in info.siblings or ()]


def _download(name: str, revision: str | None, files: list[str]) -> Path:
    try:
        patterns = [glob.escape(file) for file in files]
        folder = Path(huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=patterns))
    except Exception as error:
        raise _hub_error(name, revision, error) from error
    # When the connection drops, the library may hand back whatever part of the snapshot it has.
    if absent := _absent(folder, files):
        raise ValueError(f"{absent[0]} of model {name!r} could not be downloaded; check the connection and run again")
    return folder


def _cached(name: str, file: str, revision: str | None) -> object:
    """The file's path, or a marker if the Hub is known not to have it, or None if nothing is known."""
    try:
        return huggingface_hub.try_to_load_from_cache(name, file, revision=revision)
    except (ValueError, OSError) as error:
        raise _hub_error(name, revision, error) from error


def _cached_listing(name: str, folder: Path) -> list[str] | None:
    """The names of the repository's files, or None if the cache alone cannot tell.

    `snapshot_download(local_files_only=True)` cannot replace this. Unless the cache holds a listing, which neither
    Transformers nor older versions of the Hub library save, it returns a half-downloaded snapshot as if it were whole.
    """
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


def _small_files(files: list[str]) -> list[str]:
    return [file for file in files if _SMALL_FILE.fullmatch(file)]


def _present(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def _absent(folder: Path, files: list[str]) -> list[str]:
    return [file for file in files if not (folder / file).is_file()]


def _hub_error(name: str, revision: str | None, error: Exception) -> ValueError:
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
    return CheckpointError(name, cause)
