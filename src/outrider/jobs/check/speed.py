"""Answering a check's prompts with several choices of drafter, each timed against plain decoding."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from shlex import quote
from typing import Any, NamedTuple

from outrider.config import SamplingParams
from outrider.drafters.loader import DrafterLoader
from outrider.jobs.bench.figures import Pair, TimedAnswer, loops, summarise
from outrider.jobs.prompts import Template
from outrider.llm.llm_engine import LLMEngine
from outrider.outputs import CompletionOutput
from outrider.text.prompt_files import PromptRow

Side = tuple[str, ...]  # the drafters' names

PLAIN: Side = ()
LOOKUP: Side = ("lookup",)

_INTERVAL = "speedup_interval"


class CheckPrompt(NamedTuple):
    token_ids: list[int]
    params: SamplingParams


def prepare(
    llm: LLMEngine, source: Path | str, rows: Sequence[PromptRow], template: Template, params: SamplingParams
) -> list[CheckPrompt]:
    """Without repeats, whose answers a drafter would know by heart, and each with a seed of its own."""
    generations = template.prepare_rows(llm, source, rows, params)
    if any(one.images for one in generations):
        raise ValueError(f"{source} holds images, which check does not take; use text prompts, or outrider bench")
    distinct = dict.fromkeys(tuple(one.prompt_token_ids) for one in generations)
    return [
        CheckPrompt(list(tokens), replace(params, seed=seed)) for seed, tokens in enumerate(distinct, params.seed or 0)
    ]


def answer(llm: LLMEngine, prompt: CheckPrompt, *, trace: bool = False) -> CompletionOutput:
    generation = llm.prepare({"prompt_token_ids": prompt.token_ids}, replace(prompt.params, trace=trace))
    for _ in llm.run([generation]):
        pass
    return generation.result().outputs[0]


def start(drafters: DrafterLoader, plain: LLMEngine, names: Sequence[str], chain: int | None = None) -> LLMEngine:
    """A new engine on `plain`'s weights, with some of these drafters, ready to draft."""
    started = plain.with_drafters(drafters.select(names, chain))
    if (drafter := started.engine.drafter) is not None:
        drafter.wait_until_ready()
    return started


def sides_for(names: Sequence[str]) -> list[Side]:
    own = [side for name in names if name != "lookup" for side in ((name,), ("lookup", name))]
    return [PLAIN, LOOKUP, *own]


def measure_speed(
    llms: Mapping[Side, LLMEngine],
    prompts: Sequence[CheckPrompt],
    warm_up: CheckPrompt,
    progress: Callable[[int, int], None],
) -> list[dict[str, Any]]:
    sides = list(llms)
    answers: dict[Side, list[TimedAnswer]] = {side: [] for side in sides}
    progress(0, len(prompts))
    for llm in llms.values():
        answer(llm, warm_up)
    for index, prompt in enumerate(prompts):
        first = index % len(sides)
        for side in sides[first:] + sides[:first]:
            output = answer(llms[side], prompt)
            answers[side].append(TimedAnswer(output.token_ids, output.metrics))
        progress(index + 1, len(prompts))

    def against(base: Side, side: Side) -> dict[str, Any]:
        both = zip(prompts, answers[base], answers[side], strict=True)
        pairs = [Pair(0, "", len(prompt.token_ids), one, other, loops(one.token_ids)) for prompt, one, other in both]
        return summarise(pairs, None, first_tokens=True)

    return [
        {"drafters": list(side), **against(PLAIN, side), "interval_over_lookup": against(LOOKUP, side)[_INTERVAL]}
        for side in sides[1:]
    ]


def recommend(sides: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """`lookup` is the default and costs no memory, so another side must beat it beyond doubt. It comes first."""
    lookup = sides[0]
    if lookup[_INTERVAL] is None:
        text = "none, as fewer than two answers could be timed; give more prompts whose answers do not loop"
        return {"drafters": None, "text": text}
    better = [side for side in sides[1:] if _gains(side[_INTERVAL]) and _gains(side["interval_over_lookup"])]
    if better:
        best = max(better, key=lambda side: side["speedup"])
        flags = " ".join(f"--drafter {quote(name)}" for name in best["drafters"])
        text = f"use {flags}, at {best['speedup']:.2f}x plain decoding against lookup's {lookup['speedup']:.2f}x"
        return {"drafters": best["drafters"], "text": text}
    if lookup[_INTERVAL][1] < 1:
        return {"drafters": [], "text": "use --drafter none, as lookup is slower here and nothing is clearly faster"}
    text = f"keep the default, lookup, at {lookup['speedup']:.2f}x plain decoding"
    return {"drafters": list(LOOKUP), "text": text + ("; nothing else is clearly faster" if sides[1:] else "")}


def _gains(interval: Sequence[float] | None) -> bool:
    return interval is not None and interval[0] > 1
