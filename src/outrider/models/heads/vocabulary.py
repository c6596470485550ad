"""A head's reduced vocabulary."""

import torch
from torch import Tensor

from outrider.config import checks
from outrider.models.checkpoint import Checkpoint

_REMEDY = "use the d2t and t2d that were saved with this head"


def read_token_ids(checkpoint: Checkpoint, vocab_size: int) -> Tensor | None:
    """The target's id for each draft id, or None if the head has the whole vocabulary."""
    info = checkpoint.tensors.get("d2t")
    size = checks.optional_integer("draft_vocab_size", checkpoint.config.get("draft_vocab_size"), 1, vocab_size)
    if size is None:
        size = info.shape[0] if info and info.shape else vocab_size
    if size == vocab_size:
        return None
    if info is None:
        raise ValueError(
            f"it drafts {size} of {vocab_size} tokens, but lacks the tensor d2t that says which; {_REMEDY}"
        )
    if info.shape != (size,) or info.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"d2t is {info.dtype} of shape {info.shape}, not {size} integers; {_REMEDY}")
    stored = checkpoint.load("d2t").long()
    ids = torch.arange(size) + stored
    if fault := _fault(ids, checkpoint, vocab_size):
        absolute = _fault(stored, checkpoint, vocab_size) is None
        remedy = "it seems to hold the ids themselves, so store d2t - arange(len(d2t))" if absolute else _REMEDY
        raise ValueError(f"d2t, read as offsets, {fault}; {remedy}")
    return ids


def _fault(ids: Tensor, checkpoint: Checkpoint, vocab_size: int) -> str | None:
    if not len(ids) or ids.min() < 0 or ids.max() >= vocab_size or len(ids.unique()) < len(ids):
        return f"does not give distinct ids below {vocab_size}"
    if "t2d" in checkpoint.tensors:
        kept = torch.zeros(vocab_size, dtype=torch.bool).index_fill_(0, ids, True)
        if not torch.equal(kept, checkpoint.load("t2d").bool()):
            return "and t2d keep different tokens"
    return None
