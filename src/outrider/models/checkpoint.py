"""A model's checkpoint: finding it in a folder or on the Hugging Face Hub, downloading it, and checking its tensors."""

import errno
import glob
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

import huggingface_hub
import torch
from huggingface_hub import constants, errors

from outrider.config import checks
from outrider.errors import InputError
from outrider.files import read_json
from outrider.models.weights import TensorInfo, find_weight_files, load_tensor, read_tensor_infos

_TIMEOUT_SECONDS = 10
_SMALL_FILE = re.compile(
    r"(config|generation_config|special_tokens_map|added_tokens|vocab|tekken)\.json"
    r"|tokenizer(_config)?\.json|tokenizer\.model|merges\.txt|[^/]+\.tiktoken"
    r"|(processor|preprocessor|video_preprocessor)_config\.json"
    r"|chat_template\.(jinja|json)|additional_chat_templates/[^/]+\.jinja"
    r"|(model\.safetensors|pytorch_model\.bin)\.index\.json|mask_embedding\.pt"
)

_FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class CheckpointError(InputError):
    """A checkpoint as a whole cannot be used. `problem` completes a sentence whose subject is the checkpoint."""

    def __init__(self, name: str, problem: str) -> None:
        super().__init__(f"model {name!r} {problem}", "model")
        self.name, self.problem = name, problem

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.name, self.problem)


class Checkpoint:
    """A checkpoint, opened in two stages so that a bad model or option fails before any long download.

    Attributes:
        name: The folder or Hub id, as given.
        folder: Where the files are.
        config: The contents of config.json.
        stop_token_ids: The end-of-sequence ids of generation_config.json and config.json together.
        tensors: Each tensor's shape and type; empty until `fetch_weights`.
    """

    def __init__(self, name: str, folder: Path, hub_files: list[str] | None = None, subfolder: str = "") -> None:
        self._repository, self._root, self._prefix = name, folder, f"{subfolder}/" if subfolder else ""
        self.name = name = f"{name}/{subfolder}" if subfolder else name
        self.folder = folder = folder / subfolder
        self._on_hub = hub_files is not None
        self._files = hub_files if hub_files is not None else _list_folder(folder)
        if "config.json" not in self._files:
            raise _not_a_checkpoint(name, self._files)
        self.config: dict[str, Any] = read_json(folder / "config.json")
        self.stop_token_ids = self._read_stop_token_ids()
        self.tensors: dict[str, TensorInfo] = {}

    @classmethod
    def open(cls, name: str, *, revision: str | None = None, needs_tokenizer: bool = True) -> Self:
        """Open a folder or a Hub id, fetching only the configs, tokenizer, chat templates and shard index.

        The Hub cache comes first: a model that is there in full is used with no network call, even if its branch has
        moved on since. Give the new commit as `revision` to update it. An interrupted download is completed.
        """
        try:
            path = Path(name).expanduser()
            is_folder, is_file = path.is_dir(), path.is_file()
        except (OSError, RuntimeError) as error:
            raise CheckpointError(name, f"cannot be read ({error}); check the path and its permissions") from None
        if is_folder:
            if revision is not None:
                raise ValueError(f"revision applies to Hub ids, but model {name!r} is a folder; leave revision out")
            return cls(name, path.absolute())
        if name.lower().endswith(".gguf"):
            raise _gguf_error(name)
        if is_file:
            raise CheckpointError(name, "is a file; give the folder that holds config.json and the weights")
        if not _is_hub_id(name):
            raise CheckpointError(name, "is neither a folder nor a Hub id (owner/name); check the path")
        return cls(name, *_fetch_small_files(name, revision, needs_tokenizer))

    def open_subfolder(self, subfolder: str) -> "Checkpoint | None":
        """The checkpoint in a folder of this one's repository, or None if there is no such folder."""
        if not self._on_hub:
            return Checkpoint(self.name, self.folder, None, subfolder) if (self.folder / subfolder).is_dir() else None
        files = _fetch_subfolder(self.name, self.folder, self._files, subfolder)
        return Checkpoint(self.name, self.folder, files, subfolder) if files else None

    def fetch_weights(self) -> None:
        """Download the weights that are needed and missing, check each file against its header, and fill `tensors`."""
        files = find_weight_files(self.folder, self._files)
        if not files:
            if any(file.endswith(".gguf") for file in self._files):
                raise _gguf_error(self.name)
            raise CheckpointError(
                self.name,
                f"has no weights (model*.safetensors or pytorch_model*.bin) in {self.folder}; "
                "finish downloading it, or use a checkpoint saved by Transformers",
            )
        if self._on_hub:
            wanted = [self._prefix + file for file in files if file in self._files]
            _fetch_missing(self._repository, self._root, wanted)
        tensors: dict[str, TensorInfo] = {}
        for file in files:
            for name, info in read_tensor_infos(self.folder / file).items():
                if name in tensors:
                    raise ValueError(
                        f"tensor {name} is in both {tensors[name].file} and {info.file}; "
                        "remove the files that belong to another checkpoint"
                    )
                tensors[name] = info
        self.tensors = tensors

    def fetch_code(self) -> None:
        """Download the Python files that come with the model."""
        if self._on_hub:
            _fetch_missing(self._repository, self._root, [self._prefix + f for f in self._files if f.endswith(".py")])

    def known_tensor_names(self) -> list[str] | None:
        """The tensors' names, from the shard index or from local files; None if only a download could tell."""
        if (index := self.folder / "model.safetensors.index.json").is_file():
            return list(read_json(index).get("weight_map") or ())
        files = find_weight_files(self.folder, self._files)
        if not files or _absent(self.folder, files):
            return None
        self.fetch_weights()
        return list(self.tensors)

    def load(self, name: str) -> torch.Tensor:
        """One tensor, contiguous on the CPU. Safe to call from several threads.

        All but small tensors are private maps of the file, whose pages leave the process when the tensor is dropped.
        """
        if name not in self.tensors:
            raise self.missing([name])
        return load_tensor(name, self.tensors[name])

    def require(self, expected: dict[str, tuple[int, ...]], *, ignore: Iterable[str] = ()) -> None:
        """Check that the weights are exactly the `expected` float tensors, by name and shape.

        Another tensor is allowed only if one of the `ignore` regexes is found somewhere in its name.
        """
        if missing := [name for name in expected if name not in self.tensors]:
            raise self.missing(missing)
        for name, shape in expected.items():
            info = self.tensors[name]
            if info.dtype not in _FLOAT_DTYPES:
                raise ValueError(
                    f"tensor {name} in {info.file} is {info.dtype}, not a float of 16 bits or more; "
                    "use the unquantised model"
                )
            if info.shape != tuple(shape):
                raise ValueError(
                    f"tensor {name} in {info.file} has shape {info.shape}, but config.json implies {tuple(shape)}; "
                    "use the config.json that was saved with these weights"
                )
        patterns = [re.compile(pattern) for pattern in ignore]
        extra = [name for name in self.tensors if name not in expected and not any(p.search(name) for p in patterns)]
        if extra:
            raise CheckpointError(
                self.name,
                f"holds {_some(extra)}, which its config.json has no place for; "
                "use the config.json that was saved with these weights",
            )

    def missing(self, names: list[str]) -> ValueError:
        return CheckpointError(
            self.name, f"lacks {_some(names)}; check that its weights are complete and belong with its config.json"
        )

    def _read_stop_token_ids(self) -> tuple[int, ...]:
        generation = self.folder / "generation_config.json"
        sources = {generation: read_json(generation)} if generation.exists() else {}
        sources[self.folder / "config.json"] = self.config
        tokens = []
        for path, config in sources.items():
            value = config.get("eos_token_id")
            for token in value if isinstance(value, list) else [value]:
                if token is not None:
                    tokens.append(checks.integer(f"eos_token_id in {path}", token))
        # Some configs write -1 for "no such token".
        return tuple(token for token in dict.fromkeys(tokens) if token >= 0)


def _list_folder(folder: Path) -> list[str]:
    try:
        return sorted(path.name for path in folder.iterdir())
    except OSError as error:
        raise ValueError(f"{folder} cannot be read ({error.strerror}); check its permissions") from None


def _not_a_checkpoint(name: str, files: list[str]) -> ValueError:
    if any(file.endswith(".gguf") for file in files):
        return _gguf_error(name)
    if "adapter_config.json" in files:
        return CheckpointError(name, "is an adapter; merge it into its base model and give the merged folder")
    return CheckpointError(name, "has no config.json; give a folder or Hub id of a model saved by Transformers")


def _gguf_error(name: str) -> ValueError:
    return CheckpointError(
        name,
        "is in GGUF format, which is not supported; "
        "give the original model's Hub id or folder, with quantization 'int8' to save memory",
    )


def _some(names: list[str]) -> str:
    return f"the tensor {names[0]}" + (f" and {len(names) - 1} more" if len(names) > 1 else "")


# Downloading from the Hub


def _is_hub_id(name: str) -> bool:
    return re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name, re.ASCII) is not None


def _fetch_small_files(name: str, revision: str | None, needs_tokenizer: bool = True) -> tuple[Path, list[str]]:
    """Return the snapshot's folder, holding all but the weights, and the names of the repository's files."""
    config = _cached(name, "config.json", revision)
    folder = Path(config).parent if isinstance(config, str) else None
    listing = _cached_listing(name, folder) if folder else None
    if folder and listing and not _absent(folder, _small_files(listing)):
        return folder, listing
    try:
        listing = _fetch_listing(name, revision)
    except CheckpointError:
        # With no listing, nothing is known to be missing, and a cache copied to an offline machine must work.
        if folder and listing is None and (_has_tokenizer(folder) or not needs_tokenizer) and _has_weights(folder):
            return folder, _present(folder)
        raise
    if "config.json" not in listing:
        return Path(), listing  # Not a model; the caller says what it is instead.
    return _download(name, revision, _small_files(listing)), listing


def _fetch_subfolder(name: str, folder: Path, listing: list[str], subfolder: str) -> list[str]:
    """Fetch all but the weights of a folder in this snapshot, and return the names of its files."""
    prefix = f"{subfolder}/"
    if f"{prefix}config.json" not in listing or not _has_weights(folder / subfolder):
        listing = _fetch_listing(name, folder.name)  # A listing made from the cache lacks what was never downloaded.
    files = [file.removeprefix(prefix) for file in listing if file.startswith(prefix)]
    _fetch_missing(name, folder, [prefix + file for file in _small_files(files)])
    return files


def _fetch_missing(name: str, folder: Path, files: list[str]) -> None:
    """Complete the snapshot in `folder`, which is named after its commit."""
    if absent := _absent(folder, files):
        _download(name, folder.name, absent)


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
