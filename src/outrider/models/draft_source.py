"""Opening a learned drafter: finding it, telling what it is, and checking that it fits the target."""

import logging
from dataclasses import dataclass
from typing import Protocol

import torch

from outrider.cache import CacheShape
from outrider.config import Speculation
from outrider.models.blueprint import Blueprint, NativeBlueprint, open_model
from outrider.models.checkpoint import Checkpoint
from outrider.models.cut import Cut
from outrider.models.heads.detect import detect_kind, refuse_family, refuse_unsupported
from outrider.models.heads.source import HeadSource
from outrider.models.heads.step import StepHead
from outrider.models.spec import ModelSpec
from outrider.models.token_maps import compare_tokenizers
from outrider.ops import Ops
from outrider.protocols import Model

__all__ = ["HeadSource", "ModelSource", "MtpSource", "Source", "open_drafter", "open_mtp"]

logger = logging.getLogger("outrider")

_MOST_PADDING = 512  # rows by which two models with one tokenizer plausibly differ


@dataclass(frozen=True)
class ModelSource:
    """A whole model with the target's tokenizer. Its vocabulary may be padded to another size."""

    name: str
    blueprint: Blueprint  # with its weights fetched and checked
    is_target: bool

    @property
    def checkpoint(self) -> Checkpoint:
        return self.blueprint.checkpoint

    @property
    def spec(self) -> ModelSpec:
        return self.blueprint.spec


class MtpSource(Protocol):
    """The MTP layers in the target's own checkpoint."""

    name: str
    checkpoint: Checkpoint
    num_parameters: int

    def cache_shape(self, kv_dtype: torch.dtype) -> CacheShape: ...

    def weight_bytes(self, weight_type: str) -> int: ...

    def load(self, ops: Ops, target: Model, weight_type: str) -> StepHead: ...

    def part(self, cut: Cut) -> "MtpSource": ...


Source = HeadSource | ModelSource | MtpSource


def open_mtp(target: Blueprint, *, required: bool) -> MtpSource | None:
    """The target's MTP layers. Unless they are `required`, a reason why they cannot be used is only a notice."""
    try:
        if isinstance(target, NativeBlueprint):
            source = None
        else:
            from outrider.models.hosted.mtp_source import find_mtp

            source = find_mtp(target)
    except ValueError as error:
        if required:
            raise ValueError(f"drafter 'mtp': {error}, or use drafter 'lookup'") from None
        logger.warning("drafting without the model's MTP layers: %s", error)
        return None
    if source is None and required:
        raise ValueError(
            f"drafter 'mtp': model {target.checkpoint.name!r} has no MTP layers (num_mtp_layers in config.json); "
            "use drafter 'auto'"
        )
    return source


def open_drafter(
    location: str, target: Blueprint, speculation: Speculation, *, trust_remote_code: bool = False
) -> HeadSource | ModelSource:
    """Fetch and check a drafter without touching the target's weights. Any fault is one ValueError that names it."""
    name = location if speculation.subfolder is None else f"{target.checkpoint.name}/{speculation.subfolder}"
    try:
        checkpoint = _find(location, target.checkpoint, speculation)
        refuse_unsupported(checkpoint.config)
        checkpoint.fetch_weights()
        kind = detect_kind(checkpoint)
        if speculation.method not in (None, kind):
            raise ValueError(
                f"speculative_config gives method {speculation.method!r}, but the checkpoint is of kind {kind!r}; "
                f"set method to {kind!r}, or leave it out"
            )
        if kind == "draft_model":
            return _read_model(checkpoint, target, trust_remote_code)
        refuse_family(checkpoint.config)
        return HeadSource.read(checkpoint, kind, target.checkpoint, target.spec)
    except ValueError as error:
        message, subject = str(error), f"model {name!r}"
        cause = message.removeprefix(subject) if message.startswith(subject) else f": {message}"
        raise ValueError(f"drafter {name!r}{cause}") from None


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


def _read_model(checkpoint: Checkpoint, target: Blueprint, trust_remote_code: bool) -> ModelSource:
    if checkpoint.folder.samefile(target.checkpoint.folder):
        return ModelSource(checkpoint.name, target, is_target=True)
    blueprint = open_model(checkpoint, trust_remote_code=trust_remote_code)
    blueprint.check_tensors()
    spec, target_spec = blueprint.spec, target.spec
    if not compare_tokenizers(checkpoint.folder, target.checkpoint.folder):
        if abs(spec.vocab_size - target_spec.vocab_size) > _MOST_PADDING:
            raise ValueError(
                f"it has no tokenizer to compare, and {spec.vocab_size} tokens to the target's "
                f"{target_spec.vocab_size}; use a draft model with the target's tokenizer"
            )
        logger.warning(
            "drafter %r has no tokenizer that can be compared with the target's, and is assumed to use the same one",
            checkpoint.name,
        )
    return ModelSource(checkpoint.name, blueprint, is_target=False)
