"""Builds the drafter from the names that the user gave, in two stages: check everything, and only then load."""

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from copy import copy
from dataclasses import replace
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import torch

from outrider.batch import Batch
from outrider.config import EngineOptions, Shape, Speculation
from outrider.config.speculation import fixed_shape
from outrider.drafters import default, draft_heads
from outrider.drafters.assistant import AssistantDrafter
from outrider.drafters.draft_heads import DFlashDrafter, EagleDrafter, FrequentTokens
from outrider.drafters.draft_model import NUM_FREQUENT, DraftModelDrafter, PrunedLmHead
from outrider.drafters.draft_probs import DraftProbsReader
from outrider.drafters.ensemble import Ensemble
from outrider.drafters.learned import LearnedDrafter
from outrider.drafters.lookup import LookupDrafter, MatchingDrafter, NgramDrafter, SuffixDrafter
from outrider.drafters.prior import Encoder, OwnPrior, read_prior, start_indexing
from outrider.drafters.text_cache import MAX_PAGES, Bridge
from outrider.drafters.universal import UniversalDrafter
from outrider.errors import InputError
from outrider.interfaces import Drafter, Model
from outrider.kv_cache import CacheShape, KvCache
from outrider.models.decoder import Decoder
from outrider.models.heads import BlockHead
from outrider.models.heads.head_source import LM_HEAD, HeadSource, stored_table
from outrider.models.hub import cached_model
from outrider.models.loader import ModelLoader, Progress
from outrider.models.sources import AssistantSource, ModelSource, Source, open_drafter, open_mtp, open_text_drafter
from outrider.ops import Ops
from outrider.ops.cpu import CpuOps
from outrider.ops.devices import uses_cpu_ops
from outrider.ops.stored import STORED

_Prior = Callable[[], Future[Any]]  # starts indexing at its first call

_log = logging.getLogger("outrider")

UNIVERSAL = "universal"

_MATCHING = ("lookup", "ngram", "suffix")
_DRAFT_MODEL_TYPE = "int8"
_TEXT_REQUESTS = 8  # The universal drafter has pages for so many of the longest texts, and for more short ones.
_INT4_HEAD_BYTES = 8 << 20  # A smaller head's pass is mostly overhead.
_INT4_SIZE_RATIO = 4  # A draft model runs in int4 if the target has at least this many times its weights.


class TargetText(NamedTuple):
    tokenizer: Encoder
    bridge_to: Callable[[Path], Bridge]  # given the folder of another tokenizer


class GpuDrafting(Protocol):
    """How drafters are adapted to a GPU. `cuda.drafting` implements it."""

    def capture_model(self, model: Model, cache: KvCache) -> Model: ...

    def capture_block_head(self, head: BlockHead, cache: KvCache) -> Callable[[Batch], torch.Tensor]: ...

    def grow_on_device(
        self, ops: Ops, target: Model, head: EagleDrafter, seeder: Drafter | None, on_host: Drafter, shape: Shape | None
    ) -> Drafter:
        """A drafter that extends the seeder's trees with the head, on the device. `on_host` if that is not possible."""


class DrafterLoader:
    """Fetches and checks every learned drafter when it is made, before the target's weights are touched."""

    def __init__(
        self, options: EngineOptions, target: ModelLoader, weight_type: str, kv_dtype: torch.dtype, on_cpu: bool = False
    ) -> None:
        speculation, self._own_prior = _take_prior(options.speculation)
        learned = [name for name in speculation.drafters if name not in (*_MATCHING, "mtp", UNIVERSAL)]
        for name in learned:
            close = get_close_matches(name.lower(), [*_MATCHING, "auto", "none", "mtp", UNIVERSAL], 1, cutoff=0.75)
            if close and "/" not in name and not Path(name).exists():
                raise ValueError(
                    f"drafter {name!r} is neither a drafter's name nor a folder; did you mean {close[0]!r}?"
                )
        trusted, wants_mtp = options.trust_remote_code, "mtp" in speculation.drafters
        self.source_of: dict[str, Source] = {
            name: open_drafter(name, target, speculation, trust_remote_code=trusted) for name in learned
        }
        for name, source in self.source_of.items():
            if isinstance(source, AssistantSource) and options.num_ranks > 1:
                raise InputError(
                    f"drafter {name!r} reads the target's KV cache, which tensor and pipeline parallelism divide; "
                    "use data_parallel_size, or drafter 'lookup'",
                    "drafter",
                )
        if UNIVERSAL in speculation.drafters:
            self.source_of[UNIVERSAL] = _open_universal(default.model_for(target))
        if (wants_mtp or options.drafts_automatically) and (mtp := open_mtp(target, required=wants_mtp)):
            self.source_of["mtp"] = mtp
            speculation = replace(speculation, drafters=tuple(dict.fromkeys((*speculation.drafters, "mtp"))))
        self.speculation, self._needs_mtp = speculation, wants_mtp
        self._weight_type, self._kv_dtype = weight_type, kv_dtype
        self._unusable: set[str] = set()  # MTP layers that turned out not to load
        self._target = target
        self._text_pages = min(options.max_num_seqs, _TEXT_REQUESTS) * MAX_PAGES
        # What "auto" adds is kept apart from the sources, since no stored run may depend on whether it was there.
        self.default: str | None = None
        self._default_source: ModelSource | None = None
        self._late: default.LateDrafter | None = None
        is_planned_lookup = not self.source_of and speculation.shape is None and speculation.drafters == ("lookup",)
        if options.drafts_automatically and is_planned_lookup and on_cpu and options.num_ranks == 1:
            self._choose_default(target)

    def _choose_default(self, target: ModelLoader) -> None:
        name = default.model_for(target)
        if default.pays_for(target) and (folder := cached_model(name)) is not None:
            try:
                self.default, self._default_source = name, open_text_drafter(UNIVERSAL, str(folder))
            except ValueError as error:
                _log.warning("drafting without %s: %s", name, error)
        elif default.pays_for(target) and default.may_download(target):
            self.default = name

    @property
    def default_bytes(self) -> int:
        """The most memory that the default's universal drafter takes."""
        return default.MOST_BYTES[self.default] if self.default else 0

    def drop_default(self) -> None:
        self.default = self._default_source = None

    def select(self, names: Sequence[str], chain: int | None = None) -> Self:
        """A loader for some of these drafters, or any that match text, with a fixed chain or else planned trees."""
        other = copy(self)
        other.drop_default()
        other.speculation = replace(self.speculation, drafters=tuple(names), shape=fixed_shape(chain, None))
        sources = self.source_of | ({UNIVERSAL: self._default_source} if self._default_source else {})
        other.source_of = {name: sources[name] for name in names if name not in _MATCHING}
        return other

    @property
    def names(self) -> list[str]:
        has_default = self.default and (self._default_source or (self._late and self._late.has_arrived))
        return [name for name in self.speculation.drafters if name not in self._unusable] + [UNIVERSAL] * bool(
            has_default
        )

    @property
    def sources(self) -> list[Source]:
        return list(self.source_of.values())

    @property
    def weight_bytes(self) -> int:
        total = 0
        for source in self.sources:
            if not isinstance(source, ModelSource):
                total += source.weight_bytes(self._weight_type)
            elif not source.is_target:
                total += source.loader.weight_bytes(_DRAFT_MODEL_TYPE)  # or less, in int4
                total += source.drafts_text * self._text_pages * self._cache_shape(source).page_bytes
        return total

    @property
    def page_bytes(self) -> int:
        """What the drafters' own layers add to each page of the cache."""
        sharing = (source for source in self.sources if not (isinstance(source, ModelSource) and source.drafts_text))
        return sum(self._cache_shape(source).page_bytes for source in sharing)

    @property
    def request_bytes(self) -> int:
        return sum(self._cache_shape(source).request_bytes for source in self.sources)

    def build(
        self, ops: Ops, target: Model, text: TargetText, num_pages: int, gpu: GpuDrafting | None = None
    ) -> Drafter | None:
        """With `gpu`, passes are CUDA graphs, and a lone EAGLE head grows its trees on the device."""
        own, encoder = self._own_prior, text.tokenizer
        prior = cache(lambda: start_indexing(encoder, own) if own else start_indexing(encoder))
        names, shape = self.speculation.drafters, self.speculation.shape
        matching = [self._matching(name, ops, prior) for name in names if name in _MATCHING]
        if self.default is not None:
            return self._build_default(self.default, matching, ops, target, text)
        if not self.sources and len(matching) < 2:
            return next(iter(matching), None)
        has_draft_model = any(isinstance(source, ModelSource) and not source.is_target for source in self.sources)
        guide = self._matching("lookup", ops, prior) if has_draft_model and not matching else None
        learned: list[LearnedDrafter] = []
        for name, source in self.source_of.items():
            try:
                if isinstance(source, ModelSource) and source.drafts_text:
                    learned.append(self._load_universal(source, ops, text))
                else:
                    learned.append(self.load(source, ops, target, num_pages, prior, gpu))
            except ValueError as error:
                if name != "mtp" or self._needs_mtp or len(names) == 1:
                    raise
                self._unusable.add(name)
                _log.warning("drafting without the model's MTP layers: %s", error)
        drafter: Drafter = Ensemble(matching, learned, guide=guide, target_bytes=target.streamed_bytes, shape=shape)
        if gpu is not None and len(learned) == 1 and isinstance(learned[0], EagleDrafter):
            seeder = Ensemble(matching) if len(matching) > 1 else next(iter(matching), None)
            return gpu.grow_on_device(ops, target, learned[0], seeder, drafter, shape)
        return drafter

    def _build_default(
        self, name: str, matching: list[MatchingDrafter], ops: Ops, target: Model, text: TargetText
    ) -> Drafter:
        def load(progress: Progress = lambda done, total: None) -> Ensemble:
            source = self._default_source or open_text_drafter(UNIVERSAL, str(cached_model(name)))
            universal = self._load_universal(source, ops, text, progress)
            return Ensemble(matching, [universal], target_bytes=target.streamed_bytes, is_default=True)

        if self._default_source is None:
            ops = ops.for_another_thread() if isinstance(ops, CpuOps) else ops
            self._late = default.LateDrafter(matching[0], name, load)
            return self._late
        try:
            return load()
        except Exception as error:  # only speed depends on it
            _log.warning("drafting without %s: %s", name, error)
            self.drop_default()
            return matching[0]

    def _load_universal(
        self, source: ModelSource, ops: Ops, text: TargetText, progress: Progress = lambda done, total: None
    ) -> UniversalDrafter:
        bridge = text.bridge_to(source.checkpoint.tokenizer_folder)
        model, pruned_head = source.loader.load(ops, self._type_of(source, ops), progress), None
        if isinstance(model, Decoder) and model.vocab_size > 1.5 * NUM_FREQUENT:
            pruned_head = _prune_head(ops, source, model, model.vocab_size, start_indexing(bridge.draft.tokenizer))
        own_cache = KvCache(ops, self._cache_shape(source), self._text_pages)
        return UniversalDrafter(source.name, ops, model, pruned_head, own_cache, bridge, source.spec.max_positions)

    def load(
        self, source: Source, ops: Ops, target: Model, num_pages: int, prior: _Prior, gpu: GpuDrafting | None = None
    ) -> LearnedDrafter:
        name, own_cache = source.name, KvCache(ops, self._cache_shape(source), num_pages)
        reader = DraftProbsReader(ops, target.vocab_size, exact=isinstance(source, ModelSource) and source.is_target)
        if isinstance(source, AssistantSource):
            return AssistantDrafter(name, source.load(ops, target, self._head_type(source, ops)), own_cache, reader)
        if not isinstance(source, ModelSource):
            head = source.load(ops, target, weight_type := self._head_type(source, ops))
            if isinstance(head, BlockHead):
                depth = max(map(len, self.speculation.shape or ()), default=0)
                if depth > head.num_drafts and len(self.speculation.drafters) == 1:
                    _log.warning("drafter %r drafts %d tokens deep at most, not %d", name, head.num_drafts, depth)
                forward = gpu.capture_block_head(head, own_cache) if gpu else None
                drafter: DFlashDrafter | EagleDrafter = DFlashDrafter(name, head, own_cache, reader, forward)
            else:
                drafter = EagleDrafter(name, head, own_cache, reader)
            is_shared = not isinstance(source, HeadSource) or LM_HEAD not in source.own_tables()
            saves = isinstance(ops, CpuOps) and (
                weight_type == "int4" or target.vocab_size > 1.5 * draft_heads.NUM_SHARED
            )
            if is_shared and saves and (counts := _counts(prior(), target.vocab_size)) is not None:
                table = stored_table(self._target.checkpoint, self._target.spec, LM_HEAD)
                drafter.prune(
                    FrequentTokens(ops, table, target.head, counts, "int4" if weight_type == "int4" else "int8")
                )
            return drafter
        model = target if source.is_target else source.loader.load(ops, self._type_of(source, ops))
        size, pruned_head = min(model.vocab_size, target.vocab_size), None
        if not source.is_target and isinstance(model, Decoder) and size > 1.5 * NUM_FREQUENT:
            pruned_head = _prune_head(ops, source, model, size, prior())
        if gpu and not own_cache.shape.has_state:
            model = gpu.capture_model(model, own_cache)
        return DraftModelDrafter(name, model, pruned_head, own_cache, reader, source.spec.max_positions)

    def _head_type(self, source: Source, ops: Ops) -> str:
        """A stepwise head's passes are bound by memory, and int4 halves their bytes for 1% fewer tokens a step."""
        assert not isinstance(source, ModelSource)
        is_stepwise = not (isinstance(source, HeadSource) and source.kind == "dflash")
        may_round = self._weight_type != "float32" and not source.checkpoint.is_quantized and uses_cpu_ops(ops.device)
        is_large = source.weight_bytes("int8") >= _INT4_HEAD_BYTES
        return "int4" if is_stepwise and may_round and is_large else self._weight_type

    def _type_of(self, source: ModelSource, ops: Ops) -> str:
        """int4 shortens passes, and hardly adds to a much smaller model's errors. It has been timed on CPUs only."""
        if source.checkpoint.is_quantized and uses_cpu_ops(ops.device):
            return STORED
        is_small = _INT4_SIZE_RATIO * source.spec.num_parameters <= self._target.spec.num_parameters
        return "int4" if is_small and ops.device.type == "cpu" else _DRAFT_MODEL_TYPE

    def _matching(self, name: str, ops: Ops, prior: _Prior) -> MatchingDrafter:
        speculation = self.speculation
        if name == "ngram":
            return NgramDrafter(speculation.prompt_lookup_min, speculation.prompt_lookup_max)
        if name == "suffix":
            return SuffixDrafter(speculation.suffix_max_depth, speculation.suffix_corpus_tokens)
        return LookupDrafter(ops, speculation.suffix_corpus_tokens, prior())

    def _cache_shape(self, source: Source) -> CacheShape:
        if not isinstance(source, ModelSource):
            return source.cache_shape(self._kv_dtype)
        exact = source.is_target and self._kv_dtype == torch.float32
        return source.loader.cache_shape("float32" if exact else _DRAFT_MODEL_TYPE)


def _open_universal(name: str) -> ModelSource:
    try:
        return open_text_drafter(UNIVERSAL, str(cached_model(name) or name))
    except ValueError as error:
        raise InputError(f"drafter {UNIVERSAL!r}: {error}", "drafter") from None


def _take_prior(speculation: Speculation) -> tuple[Speculation, OwnPrior | None]:
    """A folder with a phrase prior stands for the lookup drafter."""
    folders = [name for name in speculation.drafters if name not in (*_MATCHING, "mtp", UNIVERSAL)]
    priors = {name: prior for name in folders if (prior := read_prior(name))}
    if not priors:
        return speculation, None
    if len(priors) > 1:
        raise ValueError(f"drafters {' and '.join(map(repr, priors))} are each a phrase prior; give only one")
    if speculation.method is not None:
        raise ValueError(f"drafter {next(iter(priors))!r} is a phrase prior; leave method out of speculative_config")
    names = dict.fromkeys("lookup" if name in priors else name for name in speculation.drafters)
    return replace(speculation, drafters=tuple(names)), next(iter(priors.values()))


def _counts(prior: Future[Any], size: int) -> torch.Tensor | None:
    """How often the phrase prior has each token."""
    if (index := prior.result()) is None:
        return None
    counts = torch.zeros(size, dtype=torch.int32)
    known = np.frombuffer(index.counts(), dtype=np.int32)[:size]
    counts[: len(known)] = torch.tensor(known)
    return counts


def _prune_head(ops: Ops, source: ModelSource, model: Decoder, size: int, prior: Future[Any]) -> PrunedLmHead | None:
    if (counts := _counts(prior, size)) is None:
        return None
    table = model.embedding
    if (untied := "lm_head.weight" in source.checkpoint.tensors) or not isinstance(table, torch.Tensor):
        table = source.checkpoint.load("lm_head.weight" if untied else "model.embed_tokens.weight").clone()
    return PrunedLmHead(ops, table[:size], model.norm, model.head, counts)
