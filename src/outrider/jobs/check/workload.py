"""The prompts of a check, and answering one of them."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from outrider.config import SamplingParams
from outrider.drafters import DrafterPlan
from outrider.jobs.prompts import Template
from outrider.llm.runner import Runner
from outrider.results import CompletionOutput
from outrider.text.prompt_files import PromptRow


class Prompt(NamedTuple):
    token_ids: list[int]
    params: SamplingParams


def prepare(
    runner: Runner, source: Path | str, rows: Sequence[PromptRow], template: Template, params: SamplingParams
) -> list[Prompt]:
    """Without repeats, whose answers a drafter would know by heart, and each with a seed of its own."""
    generations = template.prepare_rows(runner, source, rows, params)
    if any(one.pictures for one in generations):
        raise ValueError(f"{source} holds images, which check does not take; use text prompts, or outrider bench")
    distinct = dict.fromkeys(tuple(one.prompt_token_ids) for one in generations)
    return [Prompt(list(tokens), replace(params, seed=seed)) for seed, tokens in enumerate(distinct, params.seed or 0)]


def answer(runner: Runner, prompt: Prompt, *, trace: bool = False) -> CompletionOutput:
    generation = runner.prepare({"prompt_token_ids": prompt.token_ids}, replace(prompt.params, trace=trace))
    for _ in runner.run([generation]):
        pass
    return generation.result().outputs[0]


def start(drafters: DrafterPlan, plain: Runner, names: Sequence[str], chain: int | None = None) -> Runner:
    """A new engine on `plain`'s weights, with some of these drafters, ready to draft."""
    started = plain.with_drafters(drafters.select(names, chain))
    if (drafter := started.engine.drafter) is not None:
        drafter.wait_until_ready()
    return started
