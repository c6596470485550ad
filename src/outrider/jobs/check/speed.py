"""Timing several choices of drafters against plain decoding, and recommending one."""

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
from outrider.ops.devices import uses_cpu_ops
from outrider.outputs import CompletionOutput
from outrider.text.prompt_files import PromptRow

DrafterChoice = tuple[str, ...]  # the drafters' names

PLAIN: DrafterChoice = ()
LOOKUP: DrafterChoice = ("lookup",)

_INTERVAL = "speedup_interval"


class CheckPrompt(NamedTuple):
    token_ids: list[int]
    params: SamplingParams


def prepare(
    llm: LLMEngine, source: Path | str, rows: Sequence[PromptRow], template: Template, params: SamplingParams
) -> list[CheckPrompt]:
    """Check the prompts and give each its own seed. Repeats are dropped, as a drafter would remember their answers."""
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


def start_engine(
    drafters: DrafterLoader, plain: LLMEngine, names: Sequence[str], chain: int | None = None
) -> LLMEngine:
    """A new engine on `plain`'s weights, with some of these drafters, ready to draft."""
    started = plain.with_drafters(drafters.select(names, chain))
    if (drafter := started.engine.drafter) is not None:
        drafter.wait_until_ready()
    return started


def choices_for(names: Sequence[str]) -> list[DrafterChoice]:
    own = [choice for name in names if name != "lookup" for choice in ((name,), ("lookup", name))]
    return [PLAIN, LOOKUP, *own]


def add_default(llms: dict[DrafterChoice, LLMEngine], plain: LLMEngine) -> DrafterChoice:
    """Add an engine with what "auto" gives this model without a download, and return those drafters' names."""
    unset: dict[str, Any] = dict.fromkeys(("speculative_config", "num_speculative_tokens", "speculative_token_tree"))
    options, on_cpu = replace(plain.options, drafter="auto", **unset), uses_cpu_ops(plain.device)
    drafters = DrafterLoader(options, plain.loader, plain.weight_type, plain.cache_shape.dtype, on_cpu)
    # On a GPU or several ranks, memory and workers were planned without it.
    names = tuple(drafters.names) if on_cpu and options.num_ranks == 1 else LOOKUP
    if names not in llms:
        llms[names] = start_engine(drafters, plain, names)
    return names


def measure_speed(
    llms: Mapping[DrafterChoice, LLMEngine],
    prompts: Sequence[CheckPrompt],
    warm_up: CheckPrompt,
    progress: Callable[[int, int], None],
    default: DrafterChoice = LOOKUP,
) -> list[dict[str, Any]]:
    choices = list(llms)
    answers: dict[DrafterChoice, list[TimedAnswer]] = {choice: [] for choice in choices}
    progress(0, len(prompts))
    for llm in llms.values():
        answer(llm, warm_up)
    for index, prompt in enumerate(prompts):
        first = index % len(choices)
        for choice in choices[first:] + choices[:first]:
            output = answer(llms[choice], prompt)
            answers[choice].append(TimedAnswer(output.token_ids, output.metrics))
        progress(index + 1, len(prompts))

    def against(base: DrafterChoice, choice: DrafterChoice) -> dict[str, Any]:
        both = zip(prompts, answers[base], answers[choice], strict=True)
        pairs = [Pair(0, "", len(prompt.token_ids), one, other, loops(one.token_ids)) for prompt, one, other in both]
        return summarise(pairs, None, first_tokens=True)

    return [
        {"drafters": list(choice), **against(PLAIN, choice), "interval_over_lookup": against(LOOKUP, choice)[_INTERVAL]}
        | ({} if default == LOOKUP else {"interval_over_default": against(default, choice)[_INTERVAL]})
        for choice in choices[1:]
    ]


def recommend(results: Sequence[dict[str, Any]], default: DrafterChoice = LOOKUP) -> dict[str, Any]:
    """Pick the drafters to use. The first result is `lookup`'s.

    The default takes no effort, so another choice must beat it with 95% confidence.
    """
    usual = next((result for result in results if result["drafters"] == list(default)), results[0])
    if usual[_INTERVAL] is None:
        text = "none, as fewer than two answers could be timed; give more prompts whose answers do not loop"
        return {"drafters": None, "text": text}
    key, name = "interval_over_lookup" if default == LOOKUP else "interval_over_default", " and ".join(default)
    better = [result for result in results if result is not usual and _gains(result[_INTERVAL]) and _gains(result[key])]
    if better:
        best = max(better, key=lambda result: result["speedup"])
        flags = " ".join(f"--drafter {quote(name)}" for name in best["drafters"])
        whose = "lookup" if default == LOOKUP else "the default"
        text = f"use {flags}, at {best['speedup']:.2f}x plain decoding against {whose}'s {usual['speedup']:.2f}x"
        return {"drafters": best["drafters"], "text": text}
    if usual[_INTERVAL][1] < 1:
        return {"drafters": [], "text": f"use --drafter none, as {name} is slower here and nothing is clearly faster"}
    text = f"keep the default, {name}, at {usual['speedup']:.2f}x plain decoding"
    return {"drafters": list(default), "text": text + ("; nothing else is clearly faster" if results[1:] else "")}


def _gains(interval: Sequence[float] | None) -> bool:
    return interval is not None and interval[0] > 1
