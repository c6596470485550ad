"""The benchmark of plain against speculative decoding, which alternates between the two in one process."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from time import perf_counter
from typing import Any

from outrider.batch import PAGE_SIZE
from outrider.config import SamplingParams
from outrider.jobs.bench.dataset import WARM_UP, task_of
from outrider.jobs.bench.figures import Pair, TimedAnswer, Timing, loops, plain_bytes_per_second, quotient, summarise
from outrider.jobs.bench.machine import Machine
from outrider.jobs.prompts import Template
from outrider.llm.llm_engine import LLMEngine
from outrider.text.image_processor import ImageInputs
from outrider.text.prompt_files import PromptRow

_WARM_UP_TOKENS = 48


@dataclass(frozen=True)
class _Prompt:
    line: int
    task: str
    token_ids: list[int]
    params: SamplingParams
    images: ImageInputs | None = None


class Comparison:
    """Answers each prompt with and without speculation. The constructor checks the prompts, which needs no weights.

    Attributes:
        num_duplicates: Prompts dropped as repeats, whose answers the drafter would have seen already.
        num_left_over: Prompts dropped because they do not fill a last group.
    """

    def __init__(
        self,
        llm: LLMEngine,
        source: Path | str,
        rows: Sequence[PromptRow],
        template: Template,
        params: SamplingParams,
        *,
        concurrency: int = 1,
        share_prefill: bool = False,
    ) -> None:
        self._llm, self._concurrency, self._share_prefill = llm, concurrency, share_prefill
        self._template, self._params = template, replace(params, seed=params.seed or 0)
        distinct: dict[tuple[object, ...], _Prompt] = {}
        for row, generation in zip(rows, template.prepare_rows(llm, source, rows, params), strict=True):
            # Noise is keyed by seed and position, so one seed for all would make different answers resemble each other.
            seeded = replace(params, seed=(params.seed or 0) + len(distinct))
            tokens, images = generation.prompt_token_ids, generation.images
            key = (images and images.digest, *tokens)
            distinct.setdefault(key, _Prompt(row.line, task_of(row), tokens, seeded, images))
        self.num_duplicates, self.num_left_over = len(rows) - len(distinct), len(distinct) % concurrency
        if len(distinct) < concurrency:
            raise ValueError(
                f"--concurrency {concurrency} needs as many different prompts, but there are {len(distinct)}; "
                "lower it, or give more with --prompts"
            )
        self._prompts = list(distinct.values())[: len(distinct) - self.num_left_over]
        brief = replace(params, seed=-1, max_tokens=_WARM_UP_TOKENS, min_tokens=0, ignore_eos=True, prediction=None)
        self._warm_up = _Prompt(0, "", template.prepare(llm, WARM_UP, brief).prompt_token_ids, brief)

    def run(self, progress: Callable[[int, int], None] = lambda done, total: None) -> dict[str, Any]:
        """Measure, once the weights are loaded, and return the report."""
        prompts, size = self._prompts, self._concurrency
        progress(0, len(prompts))
        if (drafter := self._llm.engine.drafter) is not None:
            drafter.wait_until_ready()
        machine = Machine(self._llm)
        self._run_pair([self._warm_up] * size, plain_first=True)
        pairs: list[Pair] = []
        groups: list[Timing] = []
        seen_by_task: dict[str, int] = {}
        for start in range(0, len(prompts), size):
            machine.sample()
            # Which mode goes first alternates within each task. If it alternated by prompt, a file that cycles through
            # its tasks could give a task the same order every time.
            task = prompts[start].task if size == 1 else ""
            num_runs = seen_by_task[task] = seen_by_task.get(task, len(seen_by_task) - 1) + 1
            new_pairs, timing = self._run_pair(prompts[start : start + size], plain_first=num_runs % 2 == 0)
            pairs += new_pairs
            groups.append(timing)
            progress(len(pairs), len(prompts))
        machine.sample()
        return self._report(machine, pairs, groups if size > 1 else None)

    def _run_pair(self, group: list[_Prompt], *, plain_first: bool) -> tuple[list[Pair], Timing]:
        runs = {speculate: self._answer(group, speculate) for speculate in (not plain_first, plain_first)}
        (plain, plain_seconds), (speculative, speculative_seconds) = runs[False], runs[True]
        pairs = [
            Pair(prompt.line, prompt.task, len(prompt.token_ids), one, other, loops(one.token_ids))
            for prompt, one, other in zip(group, plain, speculative, strict=True)
        ]
        return pairs, Timing(_count_tokens(plain), plain_seconds, _count_tokens(speculative), speculative_seconds)

    def _answer(self, group: list[_Prompt], speculate: bool) -> tuple[list[TimedAnswer], float]:
        # Each mode has its own cache salt. The drafter then remembers earlier speculative requests, as in real use,
        # but never sees the plain answer to the same prompt.
        salt = "speculative" if speculate or self._share_prefill else "plain"
        generations = []
        for prompt in group:
            prediction = prompt.params.prediction if speculate else None
            params = replace(prompt.params, speculate=speculate, prediction=prediction, cache_salt=salt)
            generations.append(self._llm.prepare({"prompt_token_ids": prompt.token_ids}, params))
            generations[-1].images = prompt.images
        started = perf_counter()
        for _ in self._llm.run(generations):
            pass
        seconds = perf_counter() - started
        outputs = [generation.result().outputs[0] for generation in generations]
        return [TimedAnswer(output.token_ids, output.metrics) for output in outputs], seconds

    def _report(self, machine: Machine, pairs: list[Pair], groups: list[Timing] | None) -> dict[str, Any]:
        first_tokens = not self._share_prefill
        tasks = {
            # Tasks share the passes of a group, so they have no speeds of their own there.
            task: summarise(
                [pair for pair in pairs if pair.task == task], None if groups is None else [], first_tokens=first_tokens
            )
            for task in dict.fromkeys(pair.task for pair in pairs)
        }
        reading = self._plain_bytes_per_second(pairs) if groups is None else None
        chosen = {name: value for name, value in asdict(self._params).items() if value != getattr(SamplingParams, name)}
        return machine.report("comparison") | {
            "drafters": self._llm.drafters.names,
            "draft_shape": self._llm.options.speculation.shape,
            "sampling": {"temperature": self._params.temperature, "max_tokens": self._params.max_tokens} | chosen,
            **asdict(self._template),
            "concurrency": self._concurrency,
            "share_prefill": self._share_prefill,
            "num_duplicates": self.num_duplicates,
            "num_left_over": self.num_left_over,
            "plain_bytes_per_second": reading,
            "plain_bandwidth_share": quotient(reading, machine.bandwidth),
            "identical": all(pair.identical for pair in pairs),
            "overall": summarise(pairs, groups, first_tokens=first_tokens),
            "tasks": tasks,
            "prompts": [_details(pair, first_tokens) for pair in pairs],
        }

    def _plain_bytes_per_second(self, pairs: list[Pair]) -> float | None:
        engine = self._llm.engine
        windows = self._llm.spec.windows
        slot_bytes = engine.cache.shape.page_bytes // (PAGE_SIZE * max(len(windows), 1))
        each_pass = engine.model.streamed_bytes + 2 * engine.cache.shape.state_bytes  # a state is read and written
        return plain_bytes_per_second(pairs, each_pass, slot_bytes, windows)


def _count_tokens(answers: list[TimedAnswer]) -> int:
    return sum(len(answer.token_ids) for answer in answers)


def _details(pair: Pair, first_tokens: bool) -> dict[str, Any]:
    hidden = {} if first_tokens else {"first_token_seconds": None}
    return {
        "line": pair.line,
        "task": pair.task,
        "num_prompt_tokens": pair.num_prompt_tokens,
        "identical": pair.identical,
        "loops": pair.loops,
        "plain": {"num_tokens": len(pair.plain.token_ids), **asdict(pair.plain.metrics), **hidden},
        "speculative": {"num_tokens": len(pair.speculative.token_ids), **asdict(pair.speculative.metrics), **hidden},
    }
