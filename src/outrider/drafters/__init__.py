"""The drafters, by name. Nothing outside this package knows how any of them works."""

from outrider.config import Speculation
from outrider.drafters.lookup import LookupDrafter
from outrider.drafters.matching import NgramDrafter, SuffixDrafter
from outrider.drafters.merge import MergedDrafter
from outrider.drafters.prior import Encoder, start_indexing
from outrider.ops import Ops
from outrider.protocols import Drafter

__all__ = ["build_drafter", "check_drafters"]

_NAMES = ("lookup", "ngram", "suffix")


def check_drafters(speculation: Speculation) -> None:
    for name in speculation.drafters:
        if name not in _NAMES:
            raise ValueError(
                f"drafter {name!r} is not supported: MTP layers, learned heads and draft models cannot be loaded yet; "
                "use 'auto', 'lookup', 'ngram', 'suffix' or 'none'"
            )


def build_drafter(speculation: Speculation, ops: Ops, encoder: Encoder) -> Drafter | None:
    drafters = [_build(name, speculation, ops, encoder) for name in speculation.drafters]
    return MergedDrafter(drafters) if len(drafters) > 1 else next(iter(drafters), None)


def _build(name: str, speculation: Speculation, ops: Ops, encoder: Encoder) -> Drafter:
    if name == "ngram":
        return NgramDrafter(speculation.prompt_lookup_min, speculation.prompt_lookup_max)
    if name == "suffix":
        return SuffixDrafter(speculation.suffix_max_depth, speculation.suffix_corpus_tokens)
    return LookupDrafter(ops, speculation.suffix_corpus_tokens, start_indexing(encoder))
