"""A model's checkpoint in any format: its config, and its tensors with Transformers' names and shapes."""

import logging
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import torch

from outrider.config import checks
from outrider.errors import CheckpointError, InputError
from outrider.files import read_json
from outrider.models.formats.lora import Adapter
from outrider.models.formats.quantized import Quantization
from outrider.models.hub import Repository, locate
from outrider.models.spec import FAMILIES
from outrider.models.tensor_names import unwrapped
from outrider.models.weights import TensorInfo, find_weight_files, load_tensor, read_tensor_infos

if TYPE_CHECKING:
    from outrider.config import EngineOptions
    from outrider.models.formats.gguf_model import GgufModel

logger = logging.getLogger("outrider")

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_OLD_BUFFER = re.compile(
    r"inv_freq|\.(cos|sin)_cached$|\.position_ids$|\.(attn|attention)\.(masked_)?bias$|_extra_state$"
)
_FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class StoredBits(NamedTuple):
    """The bits that a weight takes once it is loaded in its stored type."""

    matrices: float = 16.0
    tables: float | None = None  # None if embedding tables are plain floats


class Checkpoint:
    """A checkpoint, opened in two stages so that a bad model or option fails before any long download.

    Attributes:
        name: The folder, file or Hub id, as given.
        folder: Where its config is. For a GGUF file, that is in our cache.
        tokenizer_folder: Where its tokenizer and chat template are.
        commit: That of the Hub id that was given, or None for local files.
        config: The contents of config.json, without any `quantization_config`.
        overrides: The settings in which an adapter makes `config` differ from config.json.
        stored_type: Such as "Q4_K_M" or "awq", if the weights have types of their own.
        stop_token_ids: The end-of-sequence ids of generation_config.json and config.json together.
        tensors: Each tensor's shape and type; empty until `fetch_weights`.
    """

    def __init__(self, repository: Repository, adapter: Adapter | None = None) -> None:
        self.repository, self.adapter = repository, adapter
        self.name, self.folder, self.commit = repository.name, repository.folder, repository.commit
        self.gguf = _open_gguf(repository.gguf) if repository.gguf else None
        self.quantization: Quantization | None = None
        self.stored_type: str | None = None
        self.bits = StoredBits()
        if self.gguf is not None:
            self.folder, self.config = self.gguf.folder, dict(self.gguf.config)
            self.stored_type, self.bits = (
                self.gguf.type_name,
                StoredBits(self.gguf.bits_per_weight, self.gguf.table_bits),
            )
        elif "config.json" in repository.files:
            self.config = read_json(self.folder / "config.json")
            parts = [part for part in (self.config, self.config.get("text_config")) if isinstance(part, dict)]
            found = [part.pop("quantization_config", None) for part in parts]
            found += [{"quant_method": "modelopt"}] * ("hf_quant_config.json" in repository.files)
            if stated := next(filter(None, found), None):
                self.quantization = Quantization(stated)
                self.stored_type, self.bits = self.quantization.name, StoredBits(self.quantization.bits_per_weight)
        else:
            raise CheckpointError(self.name, "has no config.json; give a GGUF file, or a model saved by Transformers")
        self._is_tied = self.config.get("tie_word_embeddings") is True  # An adapter may untie the two tables.
        self._has_warned = False
        self.overrides: dict[str, Any] = adapter.overrides() if adapter else {}
        self.config |= self.overrides
        if adapter is not None and self.is_quantized:
            self.bits = self.bits._replace(matrices=max(self.bits.matrices, 8.25))
        self.tokenizer_folder = self.folder
        self.stop_token_ids = self._read_stop_token_ids()
        self.tensors: dict[str, TensorInfo] = {}

    @classmethod
    def open(
        cls, name: str, *, revision: str | None = None, needs_tokenizer: bool = True, lora: str | None = None
    ) -> Self:
        """Open what `hub.locate` finds. An adapter stands for its base model with that adapter merged."""
        given = locate(name, revision, needs_tokenizer)
        if not given.is_adapter:
            return cls(given, None if lora is None else Adapter.open(lora))
        if lora is not None:
            raise InputError(
                f"model {name!r} is itself an adapter; give its base as the model, or leave lora out", "lora"
            )
        adapter = Adapter(given)
        checkpoint = cls(adapter.locate_base(needs_tokenizer), adapter)
        checkpoint.name, checkpoint.commit = name, given.commit
        return checkpoint

    @classmethod
    def of(cls, options: "EngineOptions") -> Self:
        """The target model, with its adapter and its tokenizer."""
        checkpoint = cls.open(
            options.model, revision=options.revision, needs_tokenizer=not options.tokenizer, lora=options.lora
        )
        if options.tokenizer is not None:
            checkpoint.tokenizer_folder = _tokenizer_folder(options.tokenizer)
        elif checkpoint.adapter is not None and checkpoint.adapter.repository.has_tokenizer:
            checkpoint.tokenizer_folder = checkpoint.adapter.repository.folder  # It may add tokens or a template.
        elif checkpoint.gguf is not None and (why := checkpoint.gguf.why_no_tokenizer):
            raise CheckpointError(checkpoint.name, f"{why}; give the original model's Hub id or folder as tokenizer")
        return checkpoint

    @property
    def is_quantized(self) -> bool:
        return self.bits.matrices < 16

    def open_subfolder(self, subfolder: str) -> "Checkpoint | None":
        """The checkpoint in a folder of this one's repository, or None if there is no such folder."""
        inner = self.repository.subfolder(subfolder)
        return Checkpoint(inner) if inner else None

    def fetch_weights(self) -> None:
        """Download the weights that are needed and missing, check each file against its header, and fill `tensors`."""
        tensors = self.gguf.tensors() if self.gguf else self._read_files()
        tensors = self.quantization.describe(tensors) if self.quantization else tensors
        for name, info in tensors.items():
            if name.endswith(".weight") and len(info.shape) > 1 and info.dtype.itemsize == 1:
                raise CheckpointError(
                    self.name,
                    f"holds {name} as {info.dtype}, with no scales that its config.json describes; "
                    "use the config.json that was saved with it, which has a quantization_config",
                )
        if self._is_tied and _HEAD in tensors and self._lacks_embedding(tensors):
            tensors[_EMBEDDING] = tensors.pop(_HEAD)  # Of a tied pair, safetensors' save_model keeps the head.
        self.tensors = self.adapter.merged(tensors) if self.adapter else tensors

    def _lacks_embedding(self, tensors: dict[str, TensorInfo]) -> bool:
        """Only for the native decoder's families. For the others, Transformers finds the embedding's name."""
        is_native = self.config.get("model_type") in FAMILIES and "model.norm.weight" in tensors
        return is_native and _EMBEDDING not in tensors

    def _unwrapped(self, names: Collection[str]) -> dict[str, str]:
        return unwrapped(names, has_own_code=bool(self.config.get("auto_map")))

    def _read_files(self) -> dict[str, TensorInfo]:
        files = find_weight_files(self.folder, self.repository.files)
        if not files:
            raise CheckpointError(
                self.name,
                f"has no weights (model*.safetensors or pytorch_model*.bin) in {self.folder}; "
                "finish downloading it, or use a checkpoint saved by Transformers",
            )
        self.repository.fetch(files)
        tensors: dict[str, TensorInfo] = {}
        for file in files:
            for name, info in read_tensor_infos(self.folder / file).items():
                if name in tensors:
                    raise ValueError(
                        f"tensor {name} is in both {tensors[name].file} and {info.file}; "
                        "remove the files that belong to another checkpoint"
                    )
                tensors[name] = info
        return {name: tensors[stored] for stored, name in self._unwrapped(tensors).items()}

    def fetch_code(self) -> None:
        """Download the Python files that come with the model."""
        self.repository.fetch([file for file in self.repository.files if file.endswith(".py")])

    def known_tensor_names(self) -> list[str] | None:
        """The tensors' names, from the shard index or from local files; None if only a download could tell."""
        if (index := self.folder / "model.safetensors.index.json").is_file():
            return list(self._unwrapped(read_json(index).get("weight_map") or ()).values())
        files = find_weight_files(self.folder, self.repository.files)
        if self.gguf is None and not (files and all((self.folder / file).is_file() for file in files)):
            return None
        self.fetch_weights()
        return list(self.tensors)

    def load(self, name: str) -> torch.Tensor:
        """One tensor, contiguous on the CPU. Safe to call from several threads.

        All but small tensors are private maps of the file, whose pages leave the process when the tensor is dropped.
        A quantised matrix is a `StoredTensor`.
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
                    "a quantised model needs the quantization_config that its config.json was saved with"
                )
            if info.shape != tuple(shape):
                raise ValueError(
                    f"tensor {name} in {info.file} has shape {info.shape}, but config.json implies {tuple(shape)}; "
                    "use the config.json that was saved with these weights"
                )
        patterns = [re.compile(pattern) for pattern in ignore]
        extra = [name for name in self.tensors if name not in expected and not any(p.search(name) for p in patterns)]
        if extra := [name for name in extra if not self.is_zero_bias(name)]:
            raise CheckpointError(
                self.name,
                f"holds {_some(extra)}, which its config.json has no place for; "
                "use the config.json that was saved with these weights",
            )

    def keep_only(self, expected: dict[str, tuple[int, ...]]) -> None:
        """Reduce a whole model's tensors to the `expected` ones and its LM head, as Transformers would, and check them.

        A model that was saved without its head has no "model." before its names, and gets it here.
        """
        names = {name: name for name in self.tensors}
        names |= {name: own for name in names if (own := f"model.{name}") in expected and own not in names}
        kept = {own: self.tensors[name] for name, own in names.items() if own in expected or own == _HEAD}
        if missing := [name for name in expected if name not in kept]:
            raise self.missing(missing)
        self.warn_of_spare([name for name, own in names.items() if own not in kept])
        self.tensors = kept
        self.require(expected | ({_HEAD: expected[_EMBEDDING]} if _HEAD in kept else {}))

    def warn_of_spare(self, names: list[str]) -> None:
        """Name the tensors that the model has no place for, but for the buffers that older versions saved."""
        names = [name for name in names if not _OLD_BUFFER.search(name) and not self.is_zero_bias(name)]
        if names and not self._has_warned:
            self._has_warned = True
            logger.warning("model %r holds %s, which it does not use", self.name, _some(sorted(names)))

    def is_zero_bias(self, name: str) -> bool:
        """GPTQ's tools give every layer a bias, even in a model that has none."""
        return bool(self.quantization) and name.endswith(".bias") and name in self.tensors and not self.load(name).any()

    def missing(self, names: list[str]) -> ValueError:
        remedy = "check that its weights are complete and belong with its config.json"
        if any(".lora_A." in name for name in self.tensors):
            remedy = "it holds a LoRA adapter that was never merged, so save it after PEFT's merge_and_unload()"
        elif nested := [name for name in self.tensors if name.endswith(tuple(f".{own}" for own in names[:2]))]:
            remedy = f"it holds {nested[0]}, so save the model itself, without what surrounds it"
        return CheckpointError(self.name, f"lacks {_some(names)}; {remedy}")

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


def _open_gguf(path: Path) -> "GgufModel":
    from outrider.models.formats.gguf_model import GgufModel  # Its imports would slow every start.

    return GgufModel(path)


def _tokenizer_folder(name: str) -> Path:
    try:
        found = locate(name)
        if found.gguf is None:
            return found.folder if found.commit != "" else _refuse(name, "has no tokenizer")
        model = _open_gguf(found.gguf)
        return _refuse(name, model.why_no_tokenizer) if model.why_no_tokenizer else model.folder
    except CheckpointError as error:
        raise InputError(f"tokenizer {name!r} {error.problem}", "tokenizer") from None


def _refuse(name: str, why: str) -> Path:
    raise CheckpointError(name, f"{why}; give the original model's Hub id or folder")


def _some(names: list[str]) -> str:
    return f"the tensor {names[0]}" + (f" and {len(names) - 1} more" if len(names) > 1 else "")
