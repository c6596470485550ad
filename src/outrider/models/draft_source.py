"""Opening a learned drafter: finding it, telling what it is, and checking that it fits the target."""

import logging
from dataclasses import dataclass

from outrider.config import Speculation
from outrider.models.checkpoint import Checkpoint
from outrider.models.decoder import check_tensors
from outrider.models.heads.detect import detect_kind, refuse_unsupported
from outrider.models.heads.source import HeadSource
from outrider.models.spec import DecoderSpec
from outrider.models.token_maps import compare_tokenizers

__all__ = ["HeadSource", "ModelSource", "open_drafter"]

logger = logging.getLogger("outrider")

_MOST_PADDING = 512  # rows by which two models with one tokenizer plausibly differ


@dataclass(frozen=True)
class ModelSource:
    """A whole model with the target's tokenizer. Its vocabulary may be padded to another size."""

    name: str
    checkpoint: Checkpoint  # with its weights fetched and checked
    spec: DecoderSpec
    is_target: bool


def open_drafter(
    location: str, target: Checkpoint, spec: DecoderSpec, speculation: Speculation
) -> HeadSource | ModelSource:
    """Fetch and check a drafter without touching the target's weights. Any fault is one ValueError that names it."""
    name = location if speculation.subfolder is None else f"{target.name}/{speculation.subfolder}"
    try:
        checkpoint = _find(location, target, speculation)
        refuse_unsupported(checkpoint.config)
        checkpoint.fetch_weights()
        kind = detect_kind(checkpoint)
        if speculation.method not in (None, kind):
            raise ValueError(
                f"speculative_config gives method {speculation.method!r}, but the checkpoint is of kind {kind!r}; "
                f"set method to {kind!r}, or leave it out"
            )
        if kind == "draft_model":
            return _read_model(checkpoint, target, spec)
        return HeadSource.read(checkpoint, kind, target, spec)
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


def _read_model(checkpoint: Checkpoint, target: Checkpoint, target_spec: DecoderSpec) -> ModelSource:
    spec = DecoderSpec.from_config(checkpoint.config)
    check_tensors(checkpoint, spec)
    is_target = checkpoint.folder.samefile(target.folder)
    if not is_target and not compare_tokenizers(checkpoint.folder, target.folder):
        if abs(spec.vocab_size - target_spec.vocab_size) > _MOST_PADDING:
            raise ValueError(
                f"it has no tokenizer to compare, and {spec.vocab_size} tokens to the target's "
                f"{target_spec.vocab_size}; use a draft model with the target's tokenizer"
            )
        logger.warning(
            "drafter %r has no tokenizer that can be compared with the target's, and is assumed to use the same one",
            checkpoint.name,
        )
    return ModelSource(checkpoint.name, checkpoint, spec, is_target)
