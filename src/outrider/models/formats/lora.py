"""A LoRA adapter saved by PEFT, which is merged into each weight as that loads."""

import math
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from outrider.config import checks
from outrider.errors import CheckpointError, InputError
from outrider.files import read_json
from outrider.models.hub import ADAPTER_CONFIG, Repository, locate
from outrider.models.weights import TensorInfo, load_tensor, read_tensor_infos
from outrider.ops.stored import StoredMatrix, StoredTensor, dense, warn_once

WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")

# The settings that are implemented, or that matter only in training. Any other must be off.
_KNOWN = """peft_type task_type auto_mapping peft_version base_model_name_or_path revision inference_mode r lora_alpha
    lora_dropout target_modules exclude_modules layers_to_transform layers_pattern rank_pattern alpha_pattern
    fan_in_fan_out bias lora_bias use_rslora use_dora modules_to_save init_lora_weights eva_config megatron_core
    qalora_group_size runtime_config merge_weights"""
_KEEP_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal")  # the other initialisations change its weights
_KEY = re.compile(
    r"(?:base_model\.model\.)?(.+?)\.(?:base_layer\.|modules_to_save\.)?"
    r"(lora_[AB]\.weight|lora_B\.bias|lora_embedding_[AB]|lora_magnitude_vector|weight|bias)(?:\.weight)?"
)
_WRAPPERS = ("model", "language_model", "transformer")  # Transformers adds and drops these as it loads a checkpoint.
_TABLE = re.compile(r"(^|\.)(embed_tokens|wte)$")
_HEAD = "lm_head"


class Adapter:
    """It is read and checked when it is made, since adapters are small."""

    def __init__(self, repository: Repository) -> None:
        self.repository, file = repository, next((file for file in WEIGHT_FILES if file in repository.files), None)
        if ADAPTER_CONFIG not in repository.files or file is None:
            raise self._error(f"lacks {ADAPTER_CONFIG} or {WEIGHT_FILES[0]}; give a folder or Hub id that PEFT saved")
        config = self._config = read_json(repository.folder / ADAPTER_CONFIG)
        unknown = [key for key, value in config.items() if value and key not in _KNOWN.split()]
        unknown += ["peft_type"] * (config.get("peft_type", "LORA") != "LORA")
        unknown += ["init_lora_weights"] * (config.get("init_lora_weights") not in _KEEP_THE_BASE)
        if unknown:
            key = "peft_type" if "peft_type" in unknown else unknown[0]
            raise self._error(f"sets {key} to {config[key]!r:.60}, which is not implemented; merge it with PEFT first")
        repository.fetch([file])
        self._modules: dict[str, dict[str, Callable[[], Tensor]]] = {}
        self._shapes: dict[tuple[str, str], tuple[int, ...]] = {}
        for name, info in read_tensor_infos(repository.folder / file).items():
            if ".original_module." in name:  # the base's own copy of a module that is saved whole
                continue
            if (found := _KEY.fullmatch(name)) is None:
                raise self._error(f"holds the tensor {name}, which is not LoRA's; merge it with PEFT first")
            self._modules.setdefault(found[1], {})[found[2]] = partial(_load, name, info)
            self._shapes[found[1], found[2]] = info.shape
        if not self._modules:
            raise self._error("holds no tensors; save it again")

    @classmethod
    def open(cls, name: str) -> Self:
        try:
            return cls(locate(name, needs_tokenizer=False))
        except CheckpointError as error:
            raise InputError(f"lora {name!r} {error.problem}", "lora") from None

    def locate_base(self, needs_tokenizer: bool) -> Repository:
        name, remedy = self._config.get("base_model_name_or_path"), "give the base as the model, and this as lora"
        if not name or not isinstance(name, str):
            raise self._error(f"does not name its base model; {remedy}")
        try:
            return locate(name, self._config.get("revision"), needs_tokenizer and not self.repository.has_tokenizer)
        except CheckpointError as error:
            raise self._error(f"is for the model {name!r}, which {error.problem}, or {remedy}") from None

    def overrides(self) -> dict[str, Any]:
        """A change to the embedding or the LM head unties the two, as in PEFT, and a saved one may have more rows."""
        tables = [module for module in self._modules if _TABLE.search(module) or module == _HEAD]
        sizes = [shape[0] for module in tables if (shape := self._shapes.get((module, "weight")))]
        return ({"tie_word_embeddings": False} if tables else {}) | ({"vocab_size": sizes[0]} if sizes else {})

    def merged(self, base: dict[str, TensorInfo]) -> dict[str, TensorInfo]:
        tensors, names = dict(base), {_plain(name): name for name in base}
        tables = [name for name in base if _TABLE.search(name.removesuffix(".weight"))]
        if self.overrides() and tables and f"{_HEAD}.weight" not in names:
            table, head = min(tables, key=len), f"{_HEAD}.weight"
            names[head], tensors[head] = head, replace(base[table], compute=partial(load_tensor, table, base[table]))
        for module, parts in self._modules.items():
            for kind in ("weight", "bias"):
                own = {part: load for part, load in parts.items() if part.endswith("bias") == (kind == "bias")}
                if not own:
                    continue
                if (name := names.get(_plain(f"{module}.{kind}"))) is None:
                    raise self._misfit(f"changes {module}.{kind}, which the model lacks")
                shape = self._shapes.get((module, kind), tensors[name].shape)
                self._check(module, own, shape)
                start = own.pop(kind, partial(load_tensor, name, tensors[name]))
                compute = partial(_merge, start, own, self._scale(module), self._is_transposed(module))
                tensors[name] = TensorInfo(shape, torch.float32, tensors[name].file, compute=compute)
        return tensors

    def _is_transposed(self, module: str) -> bool:
        """Whether the weight has its inputs first."""
        return (module, "lora_embedding_A") in self._shapes or (
            bool(self._config.get("fan_in_fan_out")) and module != _HEAD
        )

    def _factors(self, module: str) -> list[tuple[int, ...]]:
        return [
            self._shapes.get((module, f"lora_{x}.weight")) or self._shapes.get((module, f"lora_embedding_{x}"), ())
            for x in "AB"
        ]

    def _check(self, module: str, parts: dict[str, Any], shape: tuple[int, ...]) -> None:
        if any(part.startswith("lora") and not part.endswith("bias") for part in parts):
            down, up = self._factors(module)
            if not len(down) == len(up) == 2 or not down[0] == up[1] > 0:
                raise self._error(f"has no matching pair of matrices for {module}; save it again")
            made = (down[1], up[0]) if self._is_transposed(module) else (up[0], down[1])
            if made != shape or self._shapes.get((module, "lora_magnitude_vector"), up[:1]) != up[:1]:
                raise self._misfit(f"gives {module} the shape {made}, but the model has {shape}")

    def _scale(self, module: str) -> float:
        rank, patterns = math.prod(self._factors(module)[0][:1]), self._config.get("alpha_pattern") or {}
        try:
            own = [alpha for pattern, alpha in patterns.items() if re.match(rf"(.*\.)?({pattern})$", module)]
        except (re.error, AttributeError):
            raise self._error("has an alpha_pattern that does not map patterns to numbers; save it again") from None
        alpha = checks.number(f"lora_alpha in {ADAPTER_CONFIG}", own[0] if own else self._config.get("lora_alpha", 8))
        return alpha / (math.sqrt(rank) if self._config.get("use_rslora") else rank)

    def _misfit(self, how: str) -> InputError:
        base = self._config.get("base_model_name_or_path") or "the one it was trained on"
        return self._error(f"{how}; its base model is {base!s:.200}")

    def _error(self, problem: str) -> InputError:
        return InputError(f"adapter {self.repository.name!r} {problem}", "lora")


def _load(name: str, info: TensorInfo) -> Tensor:
    return load_tensor(name, info).float()


def _plain(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def _merge(
    start: Callable[[], Tensor], parts: dict[str, Callable[[], Tensor]], scale: float, is_transposed: bool
) -> Tensor:
    base = start()
    if "lora_B.bias" in parts:
        return base.float() + scale * parts["lora_B.bias"]()
    if not parts:
        return base

    def values() -> Tensor:
        down, up = ((parts.get(f"lora_{x}.weight") or parts[f"lora_embedding_{x}"])() for x in "AB")
        weight = dense(base).float()
        weight = torch.addmm(weight.T if is_transposed else weight, up, down, alpha=scale)
        if "lora_magnitude_vector" in parts:  # DoRA sets the length of each output's row.
            weight *= (parts["lora_magnitude_vector"]() / weight.norm(dim=1))[:, None]
        return weight.T.contiguous() if is_transposed else weight

    if not isinstance(base, StoredTensor):
        return values()
    kind = base.matrices[0].weight_type
    if "float" not in kind:
        warn_once("an adapter's changes do not fit a quantised type, so the matrices that it changes are kept in int8")
    return StoredTensor.of(StoredMatrix(kind if "float" in kind else "int8", len(base), base.shape[1], values))
