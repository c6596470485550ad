"""Dividing learned drafters among the ranks of a stage, or keeping them whole on the leader."""

import logging
from collections.abc import Callable
from copy import copy
from dataclasses import replace
from typing import Any, cast

from outrider.config import EngineOptions
from outrider.drafters.loader import DrafterLoader
from outrider.models.checkpoint import Checkpoint
from outrider.models.decoder import check_shard
from outrider.models.loader import ModelLoader, NativeLoader
from outrider.models.sharding import ShardedCheckpoint, ShardingError, ShardSpec
from outrider.models.sources import HeadSource, ModelSource, Source

_log = logging.getLogger("outrider")

LoadOnRanks = Callable[[str, str, Callable[[], Any]], Any]  # given a drafter's name, its weight type and how to load it


def part_of(source: Source, shard: ShardSpec) -> Source:
    """One rank's shard of a drafter. It raises a ValueError if the drafter cannot be divided."""
    if isinstance(source, ModelSource):
        # The leader cuts a native draft model's LM head down to the frequent tokens, and so needs all of it.
        whole_tables = isinstance(source.loader, NativeLoader)
        return replace(source, loader=source.loader.for_shard(replace(shard, whole_tables=whole_tables)))
    if not isinstance(source, HeadSource):
        return source.for_shard(shard)
    if getattr(source.config, "extras", None):
        raise ShardingError("DSpark and DFlash2 heads are not divided")
    spec = source.config.decoder
    check_shard(spec, shard)
    design = replace(source.config, decoder=replace(spec, num_kv_heads=len(shard.heads(spec.num_kv_heads))))
    return replace(source, config=design, checkpoint=cast(Checkpoint, ShardedCheckpoint(source.checkpoint, shard)))


class DrafterSharder:
    def __init__(self, options: EngineOptions, shard: ShardSpec, target: ModelLoader) -> None:
        """`target` is the leader's shard of the target model."""
        self._shard, self._target, self._is_asked = shard, target, options.draft_size is not None
        self._divides = shard.size > 1 and shard.num_stages == 1 and options.draft_size != 1
        self._parts: dict[str, Source | None] = {}

    def divided(self, plan: DrafterLoader, loader: LoadOnRanks | None = None) -> DrafterLoader:
        """A loader of the leader's shards. Without a `loader`, it is good only for estimating their sizes."""
        other = copy(plan)
        other.source_of = {name: self._source(name, source, loader) for name, source in plan.source_of.items()}
        return other

    def _source(self, name: str, source: Source, loader: LoadOnRanks | None) -> Source:
        if isinstance(source, ModelSource) and source.is_target:
            return replace(source, loader=self._target)
        if isinstance(source, ModelSource) and source.drafts_text:
            return source
        if name not in self._parts:
            self._parts[name] = self._part(name, source) if self._divides else None
        if (part := self._parts[name]) is None or loader is None:
            return part or source
        if isinstance(part, ModelSource):
            return replace(part, loader=cast(ModelLoader, _OnEveryRank(name, part.loader, loader)))
        return cast(Source, _OnEveryRank(name, part, loader))

    def _part(self, name: str, source: Source) -> Source | None:
        try:
            return part_of(source, self._shard)
        except ShardingError as error:
            cause = error.cause
            if self._is_asked:
                raise ValueError(f"drafter {name!r}: {cause}; set draft_tensor_parallel_size to 1") from None
            _log.warning("drafter %r runs whole on one rank: %s", name, cause)
            return None


class _OnEveryRank:
    """A head's source or a model's loader, whose `load` has the workers load their parts too."""

    def __init__(self, name: str, part: Any, loader: LoadOnRanks) -> None:
        self._name, self._part, self._loader = name, part, loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._part, name)

    def load(self, *arguments: Any) -> Any:
        return self._loader(self._name, arguments[-1], lambda: self._part.load(*arguments))
