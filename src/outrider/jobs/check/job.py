"""One check from start to end."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from outrider.config import SamplingParams
from outrider.jobs.bench.prompts import WARM_UP
from outrider.jobs.check import fit
from outrider.jobs.check.acceptance import count_acceptance
from outrider.jobs.check.diagnosis import LOW_ACCEPTANCE, Trial, best_trial, head_trials, last_resort, template_trials
from outrider.jobs.check.replay import Text
from outrider.jobs.check.speed import measure_speed, recommend, sides_for
from outrider.jobs.check.workload import Prompt, answer, prepare, start
from outrider.jobs.prompts import Template
from outrider.llm.runner import Runner
from outrider.models.draft_source import HeadSource
from outrider.results import CompletionOutput
from outrider.text.prompt_files import PromptRow

FORMAT_VERSION = 1

Stage = Callable[[str], AbstractContextManager[Callable[[int, int], None]]]  # opens a named progress bar

_VERDICTS = ("misconfigured", "low", "unmeasured", "ok")
_WARM_UP_TOKENS = 48


class Check:
    """Checks its prompts when it is made, which needs no weights.

    Attributes:
        plain: The runner to load before `run`. Every other engine shares its weights.
    """

    def __init__(
        self,
        runner: Runner,
        source: Path | str,
        rows: Sequence[PromptRow],
        template: Template,
        params: SamplingParams,
        chain: int,
    ) -> None:
        runner.share_gpu(len(sides_for(runner.drafters.speculation.drafters)) + 1)
        self.plain = runner.with_drafters(runner.drafters.select(()))
        self._runner, self._template, self._params, self._chain = runner, template, params, chain
        self._prompts = prepare(runner, source, rows, template, params)
        brief = replace(params, seed=-1, max_tokens=_WARM_UP_TOKENS, min_tokens=0, ignore_eos=True)
        self._warm_up = Prompt(template.prepare(runner, WARM_UP, brief).prompt_token_ids, brief)
        try:
            other = Template(raw=not template.raw)
            differs = other.applies_to(runner) != template.applies_to(runner)
            self._other_prompts = prepare(runner, source, rows, other, params) if differs else []
        except ValueError:  # the rows are conversations
            self._other_prompts = []

    def run(self, stage: Stage, *, diagnose: bool, speed: bool) -> dict[str, Any]:
        runner, names = self._runner, self._runner.drafters.speculation.drafters
        drafters = [self._examine(name, stage, diagnose) for name in names]
        sides = None
        if speed:
            with stage("Timing") as progress:
                runners = {side: start(runner.drafters, self.plain, side) for side in sides_for(names)}
                sides = measure_speed(runners, self._prompts, self._warm_up, progress)
        return {
            "format_version": FORMAT_VERSION,
            "kind": "check",
            "verdict": min((drafter["verdict"] for drafter in drafters), key=_VERDICTS.index),
            "model": runner.options.model,
            "weight_type": runner.weight_type,
            "target": fit.describe_target(runner.spec),
            "num_prompts": len(self._prompts),
            "sampling": {"temperature": self._params.temperature, "max_tokens": self._params.max_tokens},
            **asdict(self._template),
            "chain": self._chain,
            "drafters": drafters,
            "speed": sides,
            "recommendation": recommend(sides) if sides else None,
        }

    def _examine(self, name: str, stage: Stage, diagnose: bool) -> dict[str, Any]:
        source = self._runner.drafters.source_of.get(name)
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
                verdict, diagnosis = "low", last_resort(source, coverage)
        return {
            "name": name,
            "verdict": verdict,
            "fit": fit.describe(self._runner, name),
            "acceptance": acceptance,
            "vocabulary_coverage": coverage,
            "diagnosis": diagnosis,
            "trials": trials,
        }

    def _try_causes(self, name: str, outputs: list[CompletionOutput], stage: Stage) -> list[Trial]:
        trials: list[Trial] = []
        if isinstance(source := self._runner.drafters.source_of[name], HeadSource):
            both = zip(self._prompts, outputs, strict=True)
            texts = [Text(prompt.token_ids + output.token_ids, len(prompt.token_ids)) for prompt, output in both]
            with stage("Trying other settings") as progress:
                trials += head_trials(self.plain, source, texts, progress)
        if self._other_prompts and best_trial(trials) is None:
            with stage("Trying the template") as progress:
                others = self._trace(name, self._other_prompts, progress)
            trials += template_trials(outputs, others, raw=self._template.raw)
        return trials

    def _trace(self, name: str, prompts: list[Prompt], progress: Callable[[int, int], None]) -> list[CompletionOutput]:
        progress(0, len(prompts))
        runner, outputs = start(self._runner.drafters, self.plain, [name], self._chain), []
        for prompt in prompts:
            outputs.append(answer(runner, prompt, trace=True))
            progress(len(outputs), len(prompts))
        return outputs


def _coverage(source: HeadSource, outputs: Sequence[CompletionOutput]) -> float | None:
    """The share of the answers' tokens that a reduced vocabulary can draft."""
    if source.token_ids is None:
        return None
    known, tokens = set(source.token_ids.tolist()), [token for output in outputs for token in output.token_ids]
    return sum(token in known for token in tokens) / len(tokens)
