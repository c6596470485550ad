"""Interleaves the engines on the same jobs, so that a change in the machine's speed affects them all.

A run is one job given to every engine, and holds a reply from each.
"""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from peers import figures
from peers.processes import EngineError, EngineProcess
from peers.prompts import Tokens
from peers.results import Record, Results
from peers.settings import OURS, Setting

Work = dict[str, Any]  # the arguments of a worker's `generate`
Selector = Callable[[list[Record], list[str]], list[str]]  # from the runs so far: the engines that go on

_WARM_UP_TOKENS = 6
_PLANNER_WARM_UP_TOKENS = 48  # our planner learns the cost of a row as it goes; `outrider bench` gives it as many


def keep_all(runs: list[Record], names: list[str]) -> list[str]:
    return names


@dataclass(frozen=True)
class Variant:
    """Variants with equal settings share one process. `adapt` makes a variant's own job out of the run's."""

    setting: Setting
    adapt: Callable[[Work], Work] = dict


@dataclass(frozen=True)
class Interleaver:
    results: Results
    start: Callable[[Setting], EngineProcess]
    warm_up: Tokens
    warm_up_job: Work = field(default_factory=dict)  # changes the warm-up, for jobs of other shapes

    def run(
        self,
        scenario: str,
        variants: Mapping[str, Variant],
        jobs: Sequence[Work],
        select: Selector = keep_all,
        *,
        may_fail: bool = False,
    ) -> list[Record]:
        """Give each job to the engines that `select` keeps, and return the runs.

        A run is saved whole or not at all, and processes start afresh with each call. So when a scenario is resumed,
        no drafter has seen any prompt that is left.
        """
        self._check_variants(scenario, variants)
        names, processes = list(variants), dict[str, EngineProcess]()
        try:
            for number, job in enumerate(jobs):
                if not names:
                    break
                if number == len(self.results.of(scenario)):
                    run = {}
                    for name in _order(names, number):
                        run[name] = self._try(processes, variants[name], job, may_fail)
                        if len(jobs) == 1 and processes:  # so that many settings need the memory of only one
                            processes.popitem()[1].close()
                    self._check_versions(scenario, run)
                    self.results.add_run(scenario, run)
                    print(f"{scenario} {number + 1}/{len(jobs)}: {_summary(run)}", file=sys.stderr)
                runs = self.results.of(scenario)[: number + 1]
                ran = runs[-1]["engines"]
                names = select(runs, [name for name in names if name in ran and "error" not in ran[name]])
                for key in processes.keys() - {repr(variants[name].setting) for name in names}:
                    processes.pop(key).close()
        finally:
            for process in processes.values():
                process.close()
        return self.results.of(scenario)

    def _try(self, processes: dict[str, EngineProcess], variant: Variant, job: Work, may_fail: bool) -> Record:
        setting, job = variant.setting, variant.adapt(job)
        about = {"setting": str(setting), "engine": setting.engine, "weights": setting.weights}
        try:
            if (process := processes.get(repr(setting))) is None:
                process = processes[repr(setting)] = self.start(setting)
                plans = setting.engine == OURS and setting.options.get("drafter") != "none"
                length = _PLANNER_WARM_UP_TOKENS if plans else _WARM_UP_TOKENS
                process.call(
                    "generate", **({"prompts": [self.warm_up], "max_tokens": length} | self.warm_up_job), exact=True
                )
            reply = process.call("generate", **job)
        except EngineError as error:
            if not may_fail:
                raise EngineError(f"{setting} failed with {error}") from error
            return about | {"error": str(error)}
        return about | reply | {"version": process.version, "num_prompt_tokens": sum(map(len, job["prompts"]))}

    def _check_variants(self, scenario: str, variants: Mapping[str, Variant]) -> None:
        for run in self.results.of(scenario)[:1]:
            before = {name: reply["setting"] for name, reply in run["engines"].items()}
            if before != {name: str(variant.setting) for name, variant in variants.items()}:
                raise ValueError(f"{scenario} was begun with other engines; {start_again(scenario)}")

    def _check_versions(self, scenario: str, run: Record) -> None:
        for first in self.results.of(scenario)[:1]:
            for name, reply in run.items():
                before, now = first["engines"][name].get("version"), reply.get("version")
                if before and now and before != now:
                    raise ValueError(
                        f"{scenario} was begun with {reply['engine']} {before}, not {now}; {start_again(scenario)}"
                    )


def start_again(scenario: str) -> str:
    return f"take it from its start with --only {scenario.partition('/')[0]} --again"


def _order(names: list[str], number: int) -> Iterator[str]:
    """Rotated, with an extra shift in each cycle of six, since the prompts cycle through six tasks."""
    shift = number + (number // 6 if len(names) in (2, 3, 6) else 0)
    return (names[(shift + place) % len(names)] for place in range(len(names)))


def _summary(run: Record) -> str:
    def brief(reply: Record) -> str:
        if "error" in reply:
            return f"failed, {reply['error']}"
        words = f"{figures.answered(reply)} tokens in {reply['seconds']:.1f} s"
        if len(reply["answers"]) == 1:
            runs = [{"engines": {"": reply}}]
            words += (
                f", prefill {figures.speed(runs, '', figures.prefill):.0f}/s, decoding {figures.speed(runs, ''):.1f}/s"
            )
        return words

    return "".join(f"\n  {name}: {brief(reply)}" for name, reply in run.items())
