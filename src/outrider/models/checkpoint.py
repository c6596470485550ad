"""A model's files, in a folder or on the Hugging Face Hub."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

import torch

from outrider.config import checks
from outrider.files import read_json
from outrider.models import hub
from outrider.models.weights import TensorInfo, find_weight_files, load_tensor, read_tensor_infos

__all__ = ["Checkpoint", "TensorInfo"]

_FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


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
            raise ValueError(f"model {name!r} cannot be read ({error}); check the path and its permissions") from None
        if is_folder:
            if revision is not None:
                raise ValueError(f"revision applies to Hub ids, but model {name!r} is a folder; leave revision out")
            return cls(name, path.absolute())
        if name.lower().endswith(".gguf"):
            raise _gguf_error(name)
        if is_file:
            raise ValueError(f"model {name!r} is a file; give the folder that holds config.json and the weights")
        if not hub.is_hub_id(name):
            raise ValueError(f"model {name!r} is neither a folder nor a Hub id (owner/name); check the path")
        return cls(name, *hub.fetch_small_files(name, revision, needs_tokenizer))

    def open_subfolder(self, subfolder: str) -> "Checkpoint | None":
        """The checkpoint in a folder of this one's repository, or None if there is no such folder."""
        if not self._on_hub:
            return Checkpoint(self.name, self.folder, None, subfolder) if (self.folder / subfolder).is_dir() else None
        files = hub.fetch_subfolder(self.name, self.folder, self._files, subfolder)
        return Checkpoint(self.name, self.folder, files, subfolder) if files else None

    def fetch_weights(self) -> None:
        """Download the weights that are needed and missing, check each file against its header, and fill `tensors`."""
        files = find_weight_files(self.folder, self._files)
        if not files:
            if any(file.endswith(".gguf") for file in self._files):
                raise _gguf_error(self.name)
            raise ValueError(
                f"model {self.name!r} has no weights (model*.safetensors or pytorch_model*.bin) in {self.folder}; "
                "finish downloading it, or use a checkpoint saved by Transformers"
            )
        if self._on_hub:
            wanted = [self._prefix + file for file in files if file in self._files]
            hub.fetch_missing(self._repository, self._root, wanted)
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
            hub.fetch_missing(
                self._repository, self._root, [self._prefix + f for f in self._files if f.endswith(".py")]
            )

    def known_tensor_names(self) -> list[str] | None:
        """From the shard index or from files at hand; None if only a download could tell."""
        if (index := self.folder / "model.safetensors.index.json").is_file():
            return list(read_json(index).get("weight_map") or ())
        if not all((self.folder / file).is_file() for file in find_weight_files(self.folder, self._files)):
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
            raise ValueError(
                f"model {self.name!r} holds {_some(extra)}, which its config.json has no place for; "
                "use the config.json that was saved with these weights"
            )

    def missing(self, names: list[str]) -> ValueError:
        return ValueError(
            f"model {self.name!r} lacks {_some(names)}; "
            "check that its weights are complete and belong with its config.json"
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
        return ValueError(f"model {name!r} is an adapter; merge it into its base model and give the merged folder")
    return ValueError(f"model {name!r} has no config.json; give a folder or Hub id of a model saved by Transformers")


def _gguf_error(name: str) -> ValueError:
    return ValueError(
        f"model {name!r} is in GGUF format, which is not supported; "
        "give the original model's Hub id or folder, with quantization 'int8' to save memory"
    )


def _some(names: list[str]) -> str:
    return f"the tensor {names[0]}" + (f" and {len(names) - 1} more" if len(names) > 1 else "")
