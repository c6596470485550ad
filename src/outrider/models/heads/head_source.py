"""Checking a head's checkpoint against its target and loading it, with its embedding, LM head and vocabulary map."""

import logging
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor

from outrider.config import checks
from outrider.interfaces import Model
from outrider.kv_cache import CacheShape
from outrider.models.checkpoint import Checkpoint
from outrider.models.decoder import WeightReader
from outrider.models.heads import head_config
from outrider.models.heads.formats import read_dflash, read_eagle, read_eagle3
from outrider.models.heads.head_config import DFlashConfig, Eagle3Config, EagleConfig
from outrider.models.heads.modules import BlockHead, Eagle3Head, EagleHead, StepHead, TargetBinding
from outrider.models.rope import RopeSpec
from outrider.models.spec import ModelSpec
from outrider.ops import Ops
from outrider.ops.cpu import packed_bytes
from outrider.ops.stored import STORED, dense

logger = logging.getLogger("outrider")

_TARGET_EMBEDDING = "model.embed_tokens.weight"
_COMPARED_ROWS = 1024

EMBEDDING, LM_HEAD = "embed_tokens.weight", "lm_head.weight"

_OUTPUT_MODULES = ("lm_head", "embed_out", "output", "head")

_REMEDY = "use the d2t and t2d that were saved with this head"


@dataclass(frozen=True, eq=False)
class HeadSource:
    """A draft head's checkpoint, checked against its target and ready to load.

    `dataclasses.replace` with other `taps` (as many), `rope` or `token_ids` gives a variant that loads too.

    Attributes:
        name: The folder or Hub id.
        kind: "eagle", "eagle3" or "dflash".
        layout: The project whose checkpoint layout it has, for display.
        taps: The layers whose inputs it reads, ascending. The target's layer count means the last layer's output.
        rope: The head's own, never the target's.
        trained_for: The target's name, if the checkpoint records it.
        token_ids: The target's id for each draft id (int64); None if they are the same.
    """

    name: str
    kind: str
    layout: str
    taps: tuple[int, ...]
    rope: RopeSpec
    trained_for: str | None
    token_ids: Tensor | None = field(repr=False)
    config: EagleConfig | Eagle3Config | DFlashConfig = field(repr=False)
    checkpoint: Checkpoint = field(repr=False)
    target: Checkpoint = field(repr=False)

    @classmethod
    def read(cls, checkpoint: Checkpoint, kind: str, target: Checkpoint, spec: ModelSpec) -> Self:
        """Check the config, every tensor's name and shape, and the vocabulary map."""
        if not spec.has_taps:
            raise ValueError(
                "the target's layers do not pass one stream from each to the next, so a head has no states to read; "
                "use 'lookup' or a draft model"
            )
        config: EagleConfig | Eagle3Config | DFlashConfig
        if kind == "dflash":
            config = read_dflash(checkpoint, spec)
        else:
            config = read_eagle3(checkpoint, spec) if kind == "eagle3" else read_eagle(checkpoint, spec)
        token_ids = read_token_ids(checkpoint, spec.vocab_size)
        width, shapes = config.decoder.hidden_size, dict(config.shapes)
        if EMBEDDING in checkpoint.tensors or width != spec.hidden_size:
            shapes[EMBEDDING] = (spec.vocab_size, width)
        if LM_HEAD in checkpoint.tensors or width != spec.hidden_size or token_ids is not None:
            shapes[LM_HEAD] = (spec.vocab_size if token_ids is None else len(token_ids), width)
        checkpoint.require(shapes, ignore=["^d2t$", "^t2d$", r"rotary_emb\.inv_freq$"])
        if config.guessed_taps:
            logger.warning(
                "drafter %r does not record which layers it reads, so the inputs of layers %s are assumed; "
                "if few drafts are accepted, add the ids to its config.json",
                checkpoint.name,
                ", ".join(map(str, config.taps)),
            )
        return cls(
            name=checkpoint.name,
            kind=kind,
            layout=config.layout,
            taps=config.taps,
            rope=config.decoder.rope,
            trained_for=head_config.trained_for(checkpoint.config),
            token_ids=token_ids,
            config=config,
            checkpoint=checkpoint,
            target=target,
        )

    def cache_shape(self, kv_dtype: torch.dtype) -> CacheShape:
        decoder = self.config.decoder
        return CacheShape(((decoder.num_kv_heads, decoder.head_dim),) * decoder.num_layers, kv_dtype)

    def weight_bytes(self, weight_type: str) -> int:
        """An estimate of the loaded head's memory. It counts copies of the target's tables, which `load` drops."""
        total, weight_type = 0, own_type(self.checkpoint, weight_type)
        for name, info in self.checkpoint.tensors.items():
            if name == EMBEDDING:
                total += info.shape[0] * info.shape[1] * 2 if weight_type.endswith("16") else info.num_bytes
            elif len(info.shape) == 2:
                copies = 2 if self.kind == "dflash" and name.endswith(("k_proj.weight", "v_proj.weight")) else 1
                total += copies * packed_bytes(
                    info.shape[0],
                    info.shape[1],
                    weight_type,
                    self.checkpoint.bits.matrices,
                )
        return total

    def load(self, ops: Ops, target: Model, weight_type: str) -> StepHead | BlockHead:
        config, weight_type = self.config, own_type(self.checkpoint, weight_type)
        reader = WeightReader(self.checkpoint, config.decoder, ops, weight_type)
        own = self.own_tables()
        table = reader.embedding("embed_tokens") if EMBEDDING in own else None
        binding = TargetBinding(
            ops=ops,
            taps=self.taps,
            rope=self.rope,
            token_ids=None if self.token_ids is None else self.token_ids.to(ops.device),
            embed=target.embed if table is None else lambda tokens: table[tokens].float(),
            lm_head=reader.linear("lm_head", weight_type=weight_type) if LM_HEAD in own else target.head,
            logit_scale=config.logit_scale,
            target_norm=target.final_norm,
            head_dim=config.decoder.head_dim,
            embedding_scale=target.embedding_scale,
        )
        if isinstance(config, DFlashConfig):
            if config.mask_embedding is not None:
                config = replace(config, mask_embedding=config.mask_embedding.to(ops.device))
            return BlockHead(config, reader, binding)
        if isinstance(config, Eagle3Config):
            return Eagle3Head(config, reader, binding)
        return EagleHead(config, reader, binding)

    def own_tables(self) -> list[str]:
        """The names of its embedding and LM head, but for those that it shares with the target."""
        if not self.target.tensors:
            self.target.fetch_weights()
        target_head = LM_HEAD if LM_HEAD in self.target.tensors else _TARGET_EMBEDDING
        pairs = ((EMBEDDING, _TARGET_EMBEDDING), (LM_HEAD, target_head))
        return [name for name, theirs in pairs if self._has_own(name, theirs)]

    def _has_own(self, name: str, target_name: str) -> bool:
        """Whether the tensor is stored, and is more than the target's cast to the head's number type."""
        if name not in self.checkpoint.tensors:
            return False
        stored = self.target.tensors.get(target_name)
        if stored is None or stored.shape != self.checkpoint.tensors[name].shape:
            return True
        own, theirs = self.checkpoint.load(name), self.target.load(target_name)
        pairs = zip(own.split(_COMPARED_ROWS), theirs.split(_COMPARED_ROWS), strict=True)
        return not all(torch.equal(dense(rows), dense(other).to(rows.dtype)) for rows, other in pairs)


def own_type(checkpoint: Checkpoint, weight_type: str) -> str:
    """Beside a quantised target, a head in floats runs in int8."""
    return "int8" if weight_type == STORED and not checkpoint.is_quantized else weight_type


def target_table(checkpoint: Checkpoint, spec: ModelSpec, which: str) -> Tensor:
    """The target's [vocabulary, hidden] `EMBEDDING` or `LM_HEAD`. A tied model has one table for both."""
    return dense(stored_table(checkpoint, spec, which))


def stored_table(checkpoint: Checkpoint, spec: ModelSpec, which: str) -> Tensor:
    if not checkpoint.tensors:
        checkpoint.fetch_weights()
    names = [name for name, info in checkpoint.tensors.items() if info.shape == (spec.vocab_size, spec.hidden_size)]
    if not names:
        raise ValueError(
            f"model {checkpoint.name!r} has no embedding of its own width for a head to share; use the lookup drafter"
        )

    def misfit(name: str) -> tuple[bool, int]:
        is_output = name.removesuffix(".weight").rpartition(".")[2] in _OUTPUT_MODULES
        return is_output != (which == LM_HEAD), len(name)  # MTP layers keep copies under longer names

    return checkpoint.load(min(names, key=misfit))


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
