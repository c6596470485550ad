"""A drafter's acceptance by depth, and the search for the cause where it is low.

A trial changes one setting that is often wrong, such as the tapped layers, and tests whether first drafts improve.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from math import hypot, sqrt
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from outrider.batch import PAGE_SIZE, Batch, Segment, Tree
from outrider.interfaces import AuxHiddenStates
from outrider.jobs.bench.figures import loops, quotient
from outrider.kv_cache import KvCache
from outrider.llm.llm_engine import LLMEngine
from outrider.models.heads import BlockHead, StepHead, head_config
from outrider.models.heads.head_config import Eagle3Config, EagleConfig, recorded_taps
from outrider.models.sources import AssistantSource, HeadSource, ModelSource, Source
from outrider.models.spec import ModelSpec
from outrider.ops.devices import using
from outrider.outputs import CompletionOutput

Hits = Sequence[Sequence[bool]]  # for each answer, whether each first draft was right

_BLOCK = 8  # Neighbouring drafts are correlated, so this many tokens count as one observation.
_STANDARD_ERRORS = 3  # With a dozen trials that change nothing, under 2% of checks report a false gain.
# A trial on different text must gain more, because that text may be easier for any drafter.
_MIN_PAIRED_GAIN, _MIN_UNPAIRED_GAIN = 0.05, 0.10

_ROWS = 128  # in one pass

_COMMON_BASES = (1e4, 1e5, 5e5, 1e6)
_OVERRIDING_KEY = "eagle_aux_hidden_state_layer_ids"  # counts layer inputs, and takes precedence in every layout

Trial = dict[str, Any]

LOW_ACCEPTANCE = 0.35  # of first drafts


def count_acceptance(outputs: Sequence[CompletionOutput], chain: int) -> dict[str, Any]:
    steps = [step for output in outputs for step in _steps(output)]
    depths = []
    for depth in range(1, chain + 1):
        kept = [accepted for proposed, accepted in steps if proposed >= depth]
        reached, accepted = sum(count >= depth - 1 for count in kept), sum(count >= depth for count in kept)
        counts = {"depth": depth, "proposed": len(kept), "reached": reached, "accepted": accepted}
        rates = {"conditional": quotient(accepted, reached), "cumulative": quotient(accepted, len(kept))}
        depths.append(counts | rates)
    return {
        "num_steps": len(steps),
        "num_looping": sum(loops(output.token_ids) for output in outputs),
        "tokens_per_step": quotient(sum(len(output.token_ids) - 1 for output in outputs), len(steps)),
        "depths": depths,
    }


def first_draft_hits(output: CompletionOutput) -> list[bool]:
    return [accepted > 0 for proposed, accepted in _steps(output) if proposed]


def _steps(output: CompletionOutput) -> Iterator[tuple[int, int]]:
    """Each step's counts of proposed and accepted drafts. Drafts past the end of the answer are not counted."""
    left = len(output.token_ids) - 1
    for step in output.steps or ():
        accepted = min(len(step.accepted), left)
        yield accepted if accepted == left else len(step.tokens) - 1, accepted
        left -= accepted + 1


class Evidence(NamedTuple):
    before: float
    after: float
    num_drafts: int
    helps: bool


def paired(before: Hits, after: Hits) -> Evidence | None:
    """Compare two sets of drafts for the same tokens."""
    if not (count := _count(before)):
        return None
    changes = [[new - old for old, new in zip(*both, strict=True)] for both in zip(before, after, strict=True)]
    independent = sqrt(sum(abs(change) for answer in changes for change in answer)) / count
    error = max(_error(changes), independent)
    return _judge(before, after, error, _MIN_PAIRED_GAIN)


def unpaired(before: Hits, after: Hits) -> Evidence | None:
    if not (_count(before) and _count(after)):
        return None
    pooled = _mean([*before, *after])
    independent = sqrt(pooled * (1 - pooled) * (1 / _count(before) + 1 / _count(after)))
    return _judge(before, after, max(hypot(_error(before), _error(after)), independent), _MIN_UNPAIRED_GAIN)


def _judge(before: Hits, after: Hits, error: float, min_gain: float) -> Evidence:
    old, new = _mean(before), _mean(after)
    return Evidence(old, new, _count(after), new - old >= max(min_gain, _STANDARD_ERRORS * error))


def _count(answers: Sequence[Sequence[int]]) -> int:
    return sum(map(len, answers))


def _mean(answers: Sequence[Sequence[int]]) -> float:
    return sum(map(sum, answers)) / _count(answers)


def _error(answers: Sequence[Sequence[int]]) -> float:
    """The mean's standard error, with each block as one observation."""
    mean = _mean(answers)
    blocks = [answer[start : start + _BLOCK] for answer in answers for start in range(0, len(answer), _BLOCK)]
    return sqrt(sum((sum(block) - mean * len(block)) ** 2 for block in blocks)) / _count(answers)


class AnsweredPrompt(NamedTuple):
    tokens: list[int]
    num_prompt_tokens: int


class Replay:
    """Keeps the target's hidden states for some answers, so that variants of a head can draft the same tokens."""

    def __init__(self, llm: LLMEngine, texts: Sequence[AnsweredPrompt], taps: Iterable[int]) -> None:
        self._llm, self._taps = llm, tuple(sorted(set(taps)))
        self._texts = [text for text in texts if len(text.tokens) > text.num_prompt_tokens + 1]
        self._longest = max((len(text.tokens) for text in self._texts), default=1)
        pages = _pages(self._longest)
        with torch.inference_mode(), using(llm.device):
            cache = KvCache(llm.engine.ops, llm.cache_shape, len(pages))
            self._states = [torch.cat(list(self._read(text.tokens[:-2], cache, pages))) for text in self._texts]

    def hits(self, source: HeadSource) -> list[list[bool]]:
        """For each answer, whether the head's likeliest token is the one that came, from the second token on."""
        with using(self._llm.device):
            return self._hits(source)

    def _hits(self, source: HeadSource) -> list[list[bool]]:
        llm, engine = self._llm, self._llm.engine
        head = source.load(engine.ops, engine.model, llm.weight_type)
        pages = _pages(self._longest + (head.block_size if isinstance(head, BlockHead) else 0))
        cache = KvCache(engine.ops, source.cache_shape(llm.cache_shape.dtype), len(pages))
        columns, hits = [self._taps.index(tap) for tap in source.taps], []
        with torch.inference_mode():
            for text, states in zip(self._texts, self._states, strict=True):
                if isinstance(head, BlockHead):
                    drafts = _block_drafts(head, text, states[:, columns], cache, pages)
                else:
                    drafts = _step_drafts(head, text, states[:, columns], cache, pages)
                drafts = drafts.cpu() if source.token_ids is None else source.token_ids[drafts.cpu()]
                hits.append((drafts == torch.tensor(text.tokens[text.num_prompt_tokens + 1 :])).tolist())
        return hits

    def _read(self, tokens: list[int], cache: KvCache, pages: list[int]) -> Iterator[Tensor]:
        taps = AuxHiddenStates(
            self._taps, torch.empty(_ROWS, len(self._taps), self._llm.spec.hidden_size, device=cache.device)
        )
        _, buffer = taps
        for start in range(0, len(tokens), _ROWS):
            rows = tokens[start : start + _ROWS]
            batch = Batch.build([(Tree.chain(rows), start, pages)], cache.device)
            self._llm.engine.model.forward(batch, cache, taps)
            yield buffer[: len(rows)].clone()


def _step_drafts(head: StepHead, text: AnsweredPrompt, states: Tensor, cache: KvCache, pages: list[int]) -> Tensor:
    drafts, slot = [], 1
    for chunk in states.split(_ROWS):
        batch = Batch.build(
            [Segment(Tree.chain(text.tokens[slot : slot + len(chunk)]), slot, pages, 0, 1)], cache.device
        )
        output = head.forward(batch, head.features(chunk), cache)[max(text.num_prompt_tokens - slot, 0) :]
        if len(output):
            drafts.append(head.logits(output).argmax(1))
        slot += len(chunk)
    return torch.cat(drafts)


def _block_drafts(head: BlockHead, text: AnsweredPrompt, states: Tensor, cache: KvCache, pages: list[int]) -> Tensor:
    for start in range(0, len(states), _ROWS):
        chunk = states[start : start + _ROWS]
        rows = Tree.chain(text.tokens[start : start + len(chunk)])
        head.store_context(chunk, Batch.build([Segment(rows, start, pages, 0, 0)], cache.device), cache)
    drafts = []
    # From the end, because a block overwrites the context after its anchor.
    for anchor in reversed(range(text.num_prompt_tokens, len(text.tokens) - 1)):
        block = Segment(Tree.chain(head.block(text.tokens[anchor])), anchor, pages, 0, 0)
        drafts.append(head.draft(Batch.build([block], cache.device), cache)[0][0].argmax())
    return torch.stack(drafts[::-1])


def _pages(num_slots: int) -> list[int]:
    return list(range(num_slots // PAGE_SIZE + 1))


class Variant(NamedTuple):
    """A head with one setting changed, and what to tell the user if it drafts better."""

    cause: str
    change: str
    remedy: str
    source: HeadSource


def variants(source: HeadSource, target: ModelSpec) -> list[Variant]:
    return [*_taps(source, target), *_rope(source, target), *_vocabulary(source)]


def _taps(source: HeadSource, target: ModelSpec) -> Iterator[Variant]:
    design, own = source.config, source.taps
    if isinstance(design, EagleConfig) or (isinstance(design, Eagle3Config) and not design.fuses_taps):
        return  # Such a head always reads the last hidden state.
    for step, way in ((-1, "earlier"), (1, "later")):
        tried = {f"every tap one layer {way}": tuple(tap + step for tap in own)}
        if len(own) >= 3:
            tried[f"the third tap one layer {way}"] = (*own[:2], own[2] + step, *own[3:])
        for change, taps in tried.items():
            if taps[0] >= 0 and taps[-1] <= target.num_layers and len(set(taps)) == len(taps):
                keys = _tap_keys(source, target.num_layers)
                if any(taps[0] < shift for shift in keys.values()):
                    keys = {_OVERRIDING_KEY: 0}
                edits = " and ".join(f"{key} to {[tap - shift for tap in taps]}" for key, shift in keys.items())
                yield Variant("taps", change, f"set {edits} in its config.json", replace(source, taps=taps))


def _tap_keys(source: HeadSource, num_layers: int) -> dict[str, int]:
    """Find the config keys that set the taps, or else the layout's usual one, each with its ids' offset."""
    config, keys = head_config.flatten(source.checkpoint.config), {}
    for parent in ("", "eagle_config", "dflash_config"):
        for key, ids in (head_config.section(config, parent) if parent else config).items():
            try:
                taps = recorded_taps({parent: {key: ids}} if parent else {key: ids}, num_layers)
            except ValueError:  # a key that another overrides can hold anything
                continue
            if taps == source.taps and isinstance(ids, list):
                keys[f"{parent}.{key}" if parent else key] = taps[0] - min(ids)
    if keys:
        return keys
    if source.kind == "dflash":
        return {"dflash_config.target_layer_ids": 1} if source.layout == "native" else {"aux_hidden_state_layer_ids": 0}
    if source.layout in ("SpecForge", "ModelOpt"):
        return {f"eagle_config.{_OVERRIDING_KEY}": 1}
    return {_OVERRIDING_KEY: 0}


def _rope(source: HeadSource, target: ModelSpec) -> Iterator[Variant]:
    key = _rope_key(source.checkpoint.config)
    for base in dict.fromkeys((target.rope_base or source.rope.theta, *_COMMON_BASES)):
        if base != source.rope.theta:
            change = f"RoPE base {base:,.10g}" + (", the target's" if base == target.rope_base else "")
            variant = replace(source, rope=replace(source.rope, theta=base))
            yield Variant("rope", change, f"set {key} to {base:.10g} in its config.json", variant)


def _rope_key(config: head_config.Config) -> str:
    flat, nest = head_config.flatten(config), "transformer_layer_config"
    group = "rope_scaling" if flat.get("rope_scaling") else "rope_parameters"
    key = "rope_theta" if head_config.section(flat, group).get("rope_theta") is None else f"{group}.rope_theta"
    nested, top = head_config.section(config, nest), key.partition(".")[0]
    return f"{nest}.{key}" if nested and (nested.get(top) is not None or config.get(top) is None) else key


def _vocabulary(source: HeadSource) -> Iterator[Variant]:
    if (ids := source.token_ids) is None:
        return
    own = torch.arange(len(ids))
    stored = ids - own
    if stored.min() >= 0 and len(stored.unique()) == len(stored):
        remedy = "store d2t as offsets, d2t - arange(len(d2t)), and drop or rebuild t2d"
        yield Variant("vocabulary", "d2t read as absolute ids", remedy, replace(source, token_ids=stored))
    if stored.any() and not torch.equal(stored, own):
        remedy = "set d2t to zeros, as the head drafts the target's first ids, and drop or rebuild t2d"
        yield Variant("vocabulary", "d2t ignored", remedy, replace(source, token_ids=own))


def head_trials(
    llm: LLMEngine, source: HeadSource, texts: Sequence[AnsweredPrompt], progress: Callable[[int, int], None]
) -> Iterator[Trial]:
    others = variants(source, llm.spec)
    progress(0, len(others))
    replay = Replay(llm, texts, [*source.taps, *(tap for other in others for tap in other.source.taps)])
    own = replay.hits(source)
    for done, other in enumerate(others, 1):
        if evidence := paired(own, replay.hits(other.source)):
            yield _trial(other.cause, other.change, other.remedy, evidence)
        progress(done, len(others))


def template_trials(
    own: Sequence[CompletionOutput], other: Sequence[CompletionOutput], *, raw: bool
) -> Iterator[Trial]:
    """Compare acceptance with and without the chat template. Answers that loop are easy to draft, so none counts."""
    before, after = ([first_draft_hits(one) for one in outputs if not loops(one.token_ids)] for outputs in (own, other))
    if not (evidence := unpaired(before, after)):
        return
    if raw:
        yield _trial("template", "with the chat template", "leave --raw out", evidence)
    else:
        remedy = "add --raw, or for chat use a drafter that was trained with this model's template"
        yield _trial("template", "without the chat template", remedy, evidence)


def best_trial(trials: Sequence[Trial]) -> Trial | None:
    """Pick the trial that helps most. The template's comes last, because it may only have produced easier text."""
    helpful = [trial for trial in trials if trial["helps"]]
    return max(helpful, key=lambda one: (one["cause"] != "template", one["after"] - one["before"]), default=None)


def default_diagnosis(source: Source, coverage: float | None, target: str) -> dict[str, str]:
    if isinstance(source, ModelSource) and source.drafts_text:
        cause, finding = "another_text", "it probably knows too little of this language or subject"
        remedy = "use 'lookup' alone, or a small model that knows this kind of text"
    elif isinstance(source, ModelSource):
        cause, finding = "another_family", "probably a model of another family"
        remedy = "use a smaller model that was trained and tuned as the target was"
    elif isinstance(source, AssistantSource):
        cause, finding = "another_target", "probably made for another Gemma 4 checkpoint"
        remedy = "use the assistant that was published for this model, or 'lookup' alone"
    elif not isinstance(source, HeadSource):
        cause, finding = "another_target", "the model was probably tuned without its MTP layers"
        remedy = "use 'lookup' alone, or a head that was trained for this model"
    elif coverage is not None and coverage < LOW_ACCEPTANCE:
        cause, finding = "coverage", f"its vocabulary holds only {coverage:.0%} of these answers' tokens"
        remedy = "use a head that was made for this model and this kind of text"
    elif source.trained_for and Path(source.trained_for).name.lower() == Path(target).resolve().name.lower():
        cause, finding = "undertrained", "undertrained: it was made for this model, and its settings are right"
        remedy = "train it for longer with outrider train --minutes, or on prompts like these"
    else:
        recorded = f"it records {source.trained_for}" if source.trained_for else "it records none"
        cause, finding = "another_target", f"probably made for another target ({recorded})"
        remedy = "use a head that was trained for this model"
    return {"cause": cause, "finding": finding, "remedy": remedy}


def _trial(cause: str, change: str, remedy: str, evidence: Evidence) -> Trial:
    return {"cause": cause, "change": change, "remedy": remedy, **evidence._asdict()}
