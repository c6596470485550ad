"""Opening a model or a learned drafter by its name: telling what it is, and checking that a drafter fits the target."""

import filecmp
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch

from outrider.config import Speculation
from outrider.errors import CheckpointError, InputError
from outrider.files import read_json
from outrider.interfaces import Model
from outrider.kv_cache import CacheShape
from outrider.models.checkpoint import Checkpoint
from outrider.models.heads.assistant import AssistantSource, is_assistant
from outrider.models.heads.formats import detect_kind, refuse_family, refuse_unsupported
from outrider.models.heads.head_source import HeadSource
from outrider.models.heads.modules import StepHead
from outrider.models.loader import MTP_COUNT_KEYS, ModelLoader, NativeLoader
from outrider.models.sharding import ShardSpec
from outrider.models.spec import FAMILIES, DecoderSpec, ModelSpec
from outrider.ops import Ops

__all__ = ["AssistantSource", "HeadSource", "ModelSource", "MtpSource", "Source", "open_drafter", "open_mtp"]

logger = logging.getLogger("outrider")

_MOST_PADDING = 512  # padding can make the vocabularies of two models with one tokenizer differ by this much


@dataclass(frozen=True)
class ModelSource:
    """A whole model. Unless it `drafts_text`, it has the target's tokenizer, perhaps padded to another size."""

    name: str
    loader: ModelLoader  # with its weights fetched and checked
    is_target: bool
    drafts_text: bool = False

    @property
    def checkpoint(self) -> Checkpoint:
        return self.loader.checkpoint

    @property
    def spec(self) -> ModelSpec:
        return self.loader.spec


class MtpSource(Protocol):
    """The MTP layers in the target's own checkpoint."""

    name: str
    checkpoint: Checkpoint
    num_parameters: int

    def cache_shape(self, kv_dtype: torch.dtype) -> CacheShape: ...

    def weight_bytes(self, weight_type: str) -> int: ...

    def load(self, ops: Ops, target: Model, weight_type: str) -> StepHead: ...

    def for_shard(self, shard: ShardSpec) -> "MtpSource": ...


Source = HeadSource | ModelSource | MtpSource | AssistantSource


def open_mtp(target: ModelLoader, *, required: bool) -> MtpSource | None:
    """The target's MTP layers. Unless they are `required`, a reason why they cannot be used is only a notice."""
    try:
        if isinstance(target, NativeLoader):
            source = None
        else:
            from outrider.models.transformers_backend.mtp import find_mtp

            source = find_mtp(target)
    except ValueError as error:
        if required:
            raise InputError(f"drafter 'mtp': {error}, or use drafter 'lookup'", "drafter") from None
        logger.warning("drafting without the model's MTP layers: %s", error)
        return None
    if source is None and required:
        raise InputError(
            f"drafter 'mtp': model {target.checkpoint.name!r} has no MTP layers (num_mtp_layers in config.json); "
            "use drafter 'auto'",
            "drafter",
        )
    return source


def open_model(
    checkpoint: Checkpoint,
    impl: str = "auto",
    *,
    trust_remote_code: bool = False,
    max_model_len: int | None = None,
    on_cpu: bool = False,
) -> ModelLoader:
    """Choose the native decoder or the Transformers back end. A model that would be computed wrongly is refused."""
    config, native_error = checkpoint.config, None
    if impl == "native" or (impl == "auto" and config.get("model_type") in FAMILIES and not _has_mtp_layers(config)):
        try:
            return NativeLoader(checkpoint, DecoderSpec.from_config(config))
        except ValueError as error:
            if impl == "native":
                raise ValueError(f"{error}, or set model_impl to 'auto'") from None
            native_error = error

    from outrider.models.transformers_backend.loader import TransformersLoader

    try:
        return TransformersLoader(
            checkpoint, trust_remote_code=trust_remote_code, max_model_len=max_model_len, on_cpu=on_cpu
        )
    except ValueError as error:
        raise native_error or error from None  # the native reader names a bad key more exactly


def _has_mtp_layers(config: dict[str, Any]) -> bool:
    return any(config.get(key) for key in MTP_COUNT_KEYS)


def open_drafter(
    location: str, target: ModelLoader, speculation: Speculation, *, trust_remote_code: bool = False
) -> HeadSource | ModelSource | AssistantSource:
    """Fetch and check a drafter without touching the target's weights. Any fault is one ValueError that names it."""
    name = location if speculation.subfolder is None else f"{target.checkpoint.name}/{speculation.subfolder}"
    try:
        checkpoint = _find(location, target.checkpoint, speculation)
        refuse_unsupported(checkpoint.config)
        checkpoint.fetch_weights()
        kind = "mtp" if is_assistant(checkpoint.config) else detect_kind(checkpoint)
        if {"dspark": "dflash"}.get(speculation.method or kind, speculation.method or kind) != kind:
            raise ValueError(
                f"speculative_config gives method {speculation.method!r}, but the checkpoint is of kind {kind!r}; "
                f"set method to {kind!r}, or leave it out"
            )
        if kind == "draft_model":
            return _read_model(checkpoint, target, trust_remote_code)
        if kind == "mtp":
            return AssistantSource(checkpoint, target)
        refuse_family(checkpoint.config)
        return HeadSource.read(checkpoint, kind, target.checkpoint, target.spec)
    except ValueError as error:
        if isinstance(error, CheckpointError) and error.name == name:
            raise InputError(f"drafter {name!r} {error.problem}", "drafter") from None
        raise InputError(f"drafter {name!r}: {error}", "drafter") from None


def _find(location: str, target: Checkpoint, speculation: Speculation) -> Checkpoint:
    if speculation.subfolder is None:
        return Checkpoint.open(location, revision=speculation.revision, needs_tokenizer=False)
    if speculation.revision is not None:
        target = Checkpoint.open(target.name, revision=speculation.revision)
    checkpoint = target.open_subfolder(speculation.subfolder)
    if checkpoint is None:
        raise ValueError(
            f"the target has no folder {speculation.subfolder!r}; "
            "give the drafter's Hub id or folder as model in speculative_config"
        )
    return checkpoint


def _read_model(checkpoint: Checkpoint, target: ModelLoader, trust_remote_code: bool) -> ModelSource:
    adapters = {one.adapter and one.adapter.repository.folder for one in (checkpoint, target.checkpoint)}
    if checkpoint.folder.samefile(target.checkpoint.folder) and len(adapters) == 1:
        return ModelSource(checkpoint.name, target, is_target=True)
    loader = open_model(checkpoint, trust_remote_code=trust_remote_code)
    loader.check_tensors()
    spec, target_spec = loader.spec, target.spec
    if (same := _same_tokenizers(checkpoint.tokenizer_folder, target.checkpoint.tokenizer_folder)) is False:
        return as_text_drafter(checkpoint.name, loader)
    if same is None:
        if abs(spec.vocab_size - target_spec.vocab_size) > _MOST_PADDING:
            raise ValueError(
                f"it has no tokenizer to compare, and {spec.vocab_size} tokens to the target's "
                f"{target_spec.vocab_size}; use a draft model with the target's tokenizer"
            )
        logger.warning(
            "drafter %r has no tokenizer that can be compared with the target's, and is assumed to use the same one",
            checkpoint.name,
        )
    return ModelSource(checkpoint.name, loader, is_target=False)


def open_text_drafter(name: str, location: str) -> ModelSource:
    checkpoint = Checkpoint.open(location)
    checkpoint.fetch_weights()
    loader = open_model(checkpoint)
    loader.check_tensors()
    return as_text_drafter(name, loader)


def as_text_drafter(name: str, loader: ModelLoader) -> ModelSource:
    if loader.cache_shape("int8").has_state:
        raise ValueError(
            "it has recurrent layers, so it can draft only for a target of its own tokenizer; use drafter 'universal'"
        )
    return ModelSource(name, loader, is_target=False, drafts_text=True)


class _TokenMap(NamedTuple):
    ordinary: dict[str, int]
    added: dict[str, int]


def _same_tokenizers(draft: Path, target: Path) -> bool | None:
    """Whether the tokenizers in these folders agree on their ids. None if they cannot be compared."""
    if _same_file(draft, target, "tokenizer.json"):
        return True
    ours = _read_vocabulary(draft)
    theirs = _read_vocabulary(target) if ours else None
    if ours is None or theirs is None:
        if all((folder / "tokenizer.model").is_file() for folder in (draft, target)):
            return _same_file(draft, target, "tokenizer.model")
        return None
    target_ids = theirs.ordinary | theirs.added
    if any(target_ids.get(token, index) != index for token, index in (ours.ordinary | ours.added).items()):
        return False
    # Fine-tunes rename reserved special tokens, so only ordinary ones must agree on what an id spells.
    target_tokens = {index: token for token, index in theirs.ordinary.items() if token not in theirs.added}
    return all(
        token in ours.added or target_tokens.get(index, token) == token for token, index in ours.ordinary.items()
    )


def _same_file(first: Path, second: Path, name: str) -> bool:
    try:
        return filecmp.cmp(first / name, second / name, shallow=False)
    except OSError:
        return False


def _read_vocabulary(folder: Path) -> _TokenMap | None:
    whole, vocabulary, added = folder / "tokenizer.json", folder / "vocab.json", folder / "added_tokens.json"
    try:
        if whole.exists():
            contents = read_json(whole)
            tokens = contents["model"]["vocab"]
            if isinstance(tokens, list):  # Unigram: (token, score) in order of id
                tokens = {entry[0]: index for index, entry in enumerate(tokens)}
            extra = {entry["content"]: entry["id"] for entry in contents.get("added_tokens") or ()}
        elif vocabulary.exists():
            tokens, extra = read_json(vocabulary), read_json(added) if added.exists() else {}
        else:
            return None
        if not all(type(index) is int for index in (*tokens.values(), *extra.values())):
            raise TypeError("ids must be integers")
    except (KeyError, TypeError, IndexError, AttributeError):
        raise ValueError(f"the tokenizer in {folder} has no readable vocabulary; download it again") from None
    return _TokenMap(tokens, extra)
