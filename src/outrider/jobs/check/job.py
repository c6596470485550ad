"""The check job: it counts each drafter's acceptance, looks for the cause if that is low, and times it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, replace
from math import prod
from pathlib import Path
from typing import Any

from outrider.config import SamplingParams
from outrider.jobs.bench.dataset import WARM_UP
from outrider.jobs.check.acceptance import (
    LOW_ACCEPTANCE,
    AnsweredPrompt,
    Trial,
    best_trial,
    count_acceptance,
    default_diagnosis,
    head_trials,
    template_trials,
)
from outrider.jobs.check.speed import (
    LOOKUP,
    CheckPrompt,
    add_default,
    answer,
    choices_for,
    measure_speed,
    prepare,
    recommend,
    start_engine,
)
from outrider.jobs.prompts import Template
from outrider.llm.llm_engine import LLMEngine
from outrider.models.sources import AssistantSource, HeadSource, ModelSource
from outrider.models.spec import ModelSpec
from outrider.outputs import CompletionOutput
from outrider.text.prompt_files import PromptRow

FORMAT_VERSION = 1

Stage = Callable[[str], AbstractContextManager[Callable[[int, int], None]]]  # opens a named progress bar

_VERDICTS = ("misconfigured", "low", "unmeasured", "ok")
_WARM_UP_TOKENS = 48


class CheckJob:
    """The constructor checks the prompts, which needs no weights.

    Attributes:
        plain: The engine without a drafter, to load before `run`. Every other engine shares its weights.
        num_duplicates: Prompts dropped as repeats.
    """

    def __init__(
        self,
        llm: LLMEngine,
        source: Path | str,
        rows: Sequence[PromptRow],
        template: Template,
        params: SamplingParams,
        chain: int,
    ) -> None:
        llm.share_gpu(len(choices_for(llm.drafters.speculation.drafters)) + 1)
        self.plain = llm.with_drafters(llm.drafters.select(()))
        self._llm, self._template, self._params, self._chain = llm, template, params, chain
        self._prompts = prepare(llm, source, rows, template, params)
        self.num_duplicates = len(rows) - len(self._prompts)
        brief = replace(params, seed=-1, max_tokens=_WARM_UP_TOKENS, min_tokens=0, ignore_eos=True)
        self._warm_up = CheckPrompt(template.prepare(llm, WARM_UP, brief).prompt_token_ids, brief)
        try:
            other = Template(raw=not template.raw)
            differs = other.applies_to(llm) != template.applies_to(llm)
            self._other_prompts = prepare(llm, source, rows, other, params) if differs else []
        except ValueError:  # the rows are conversations
            self._other_prompts = []

    def run(self, stage: Stage, *, diagnose: bool, speed: bool) -> dict[str, Any]:
        llm, names = self._llm, self._llm.drafters.speculation.drafters
        drafters = [self._examine(name, stage, diagnose) for name in names]
        speeds, default = None, LOOKUP
        if speed:
            with stage("Timing") as progress:
                llms = {choice: start_engine(llm.drafters, self.plain, choice) for choice in choices_for(names)}
                default = add_default(llms, self.plain)
                speeds = measure_speed(llms, self._prompts, self._warm_up, progress, default)
        return {
            "format_version": FORMAT_VERSION,
            "kind": "check",
            "verdict": min((drafter["verdict"] for drafter in drafters), key=_VERDICTS.index),
            "model": llm.options.model,
            "weight_type": llm.weights_name,
            "target": describe_target(llm.spec),
            "num_prompts": len(self._prompts),
            "sampling": {"temperature": self._params.temperature, "max_tokens": self._params.max_tokens},
            **asdict(self._template),
            "chain": self._chain,
            "drafters": drafters,
            "speed": speeds,
            "recommendation": recommend(speeds, default) if speeds else None,
        }

    def _examine(self, name: str, stage: Stage, diagnose: bool) -> dict[str, Any]:
        source = self._llm.drafters.source_of.get(name)
        with stage("Counting acceptance") as progress:
            outputs = self._trace(name, self._prompts, progress)
        acceptance = count_acceptance(outputs, self._chain)
        first = acceptance["depths"][0]["conditional"]
        coverage = _coverage(source, outputs) if isinstance(source, HeadSource) else None
        verdict, diagnosis, trials = "unmeasured" if first is None else "ok", None, None
        if source is not None and first is not None and (diagnose or first < LOW_ACCEPTANCE):
            trials = self._try_causes(name, outputs, stage)
            if best := best_trial(trials):
                finding = f"first drafts go from {best['before']:.0%} to {best['after']:.0%} right: {best['change']}"
                diagnosis = {"cause": best["cause"], "finding": finding, "remedy": best["remedy"]}
                verdict = "misconfigured"
            elif first < LOW_ACCEPTANCE:
                verdict, diagnosis = "low", default_diagnosis(source, coverage, self._llm.checkpoint.name)
        return {
            "name": name,
            "verdict": verdict,
            "fit": describe_drafter(self._llm, name),
            "acceptance": acceptance,
            "vocabulary_coverage": coverage,
            "diagnosis": diagnosis,
            "trials": trials,
        }

    def _try_causes(self, name: str, outputs: list[CompletionOutput], stage: Stage) -> list[Trial]:
        trials: list[Trial] = []
        if isinstance(source := self._llm.drafters.source_of[name], HeadSource):
            both = zip(self._prompts, outputs, strict=True)
            texts = [
                AnsweredPrompt(prompt.token_ids + output.token_ids, len(prompt.token_ids)) for prompt, output in both
            ]
            with stage("Trying other settings") as progress:
                trials += head_trials(self.plain, source, texts, progress)
        if self._other_prompts and best_trial(trials) is None:
            with stage("Trying the template") as progress:
                others = self._trace(name, self._other_prompts, progress)
            trials += template_trials(outputs, others, raw=self._template.raw)
        return trials

    def _trace(
        self, name: str, prompts: list[CheckPrompt], progress: Callable[[int, int], None]
    ) -> list[CompletionOutput]:
        progress(0, len(prompts))
        llm, outputs = start_engine(self._llm.drafters, self.plain, [name], self._chain), []
        for prompt in prompts:
            outputs.append(answer(llm, prompt, trace=True))
            progress(len(outputs), len(prompts))
        return outputs


def _coverage(source: HeadSource, outputs: Sequence[CompletionOutput]) -> float | None:
    """The share of the answers' tokens that a reduced vocabulary can draft."""
    if source.token_ids is None:
        return None
    known, tokens = set(source.token_ids.tolist()), [token for output in outputs for token in output.token_ids]
    return sum(token in known for token in tokens) / len(tokens)


def describe_drafter(llm: LLMEngine, name: str) -> dict[str, Any]:
    source, target = llm.drafters.source_of.get(name), llm.spec
    if source is None:
        return {"kind": name}
    if isinstance(source, ModelSource):
        size = source.spec.num_parameters
        own = {"kind": "draft_model", "layout": source.checkpoint.config.get("model_type"), "taps": None}
        own |= {"rope_base": source.spec.rope_base, "vocab_size": source.spec.vocab_size, "trained_for": None}
    elif isinstance(source, HeadSource):
        size = sum(prod(info.shape) for key, info in source.checkpoint.tensors.items() if key not in ("d2t", "t2d"))
        own = {"kind": source.kind, "layout": source.layout, "taps": list(source.taps), "rope_base": source.rope.theta}
        own["vocab_size"] = target.vocab_size if source.token_ids is None else len(source.token_ids)
        own["trained_for"] = source.trained_for
    else:
        size = source.num_parameters
        own = {
            "kind": "assistant" if isinstance(source, AssistantSource) else "mtp",
            "layout": source.checkpoint.config.get("model_type"),
            "taps": [target.num_layers],
        }
        own |= {"rope_base": target.rope_base, "vocab_size": target.vocab_size, "trained_for": None}
    return own | {"num_parameters": size, "size_ratio": size / target.num_parameters}


def describe_target(spec: ModelSpec) -> dict[str, Any]:
    return {
        "num_layers": spec.num_layers,
        "rope_base": spec.rope_base,
        "vocab_size": spec.vocab_size,
        "num_parameters": spec.num_parameters,
    }
