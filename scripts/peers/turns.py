"""Sides take turns at the same work, so that all of them meet the same moods of the machine."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from peers.processes import Side, SideError
from peers.prompts import Tokens
from peers.results import Record, Results
from peers.settings import TRANSFORMERS, Setting

Work = dict[str, Any]  # the arguments of a worker's `generate`
Judge = Callable[[list[Record], list[str]], list[str]]  # from the turns so far: who stays in

_WARM_UP_TOKENS = 48  # our planner learns the price of a row as it goes; `outrider bench` gives it as many
_SLOW_WARM_UP_TOKENS = 6


def everyone(turns: list[Record], names: list[str]) -> list[str]:
    return names


@dataclass(frozen=True)
class Entrant:
    """Entrants with equal settings share one process, and so its prefix cache."""

    setting: Setting
    extra: Work = field(default_factory=dict)


@dataclass(frozen=True)
class Track:
    results: Results
    start: Callable[[Setting], Side]
    warm_up: Tokens
    rehearsal: Work = field(default_factory=dict)  # changes the warm-up, for jobs of other shapes

    def run(
        self,
        heat: str,
        entrants: Mapping[str, Entrant],
        jobs: Sequence[Work],
        judge: Judge = everyone,
        *,
        may_fail: bool = False,
    ) -> list[Record]:
        """Give each job to all who are still in, and return the turns.

        A turn is saved whole or not at all, and processes start afresh with each call. So when a heat is resumed,
        no drafter has seen any prompt that is left.
        """
        self._check_entrants(heat, entrants)
        names, sides = list(entrants), dict[str, Side]()
        try:
            for number, job in enumerate(jobs):
                if not names:
                    break
                if number == len(self.results.of(heat)):
                    turn = {name: self._try(sides, entrants[name], job, may_fail) for name in _order(names, number)}
                    self._check_versions(heat, turn)
                    self.results.add({"heat": heat, "sides": turn})
                    print(f"{heat} {number + 1}/{len(jobs)}: {_summary(turn)}", file=sys.stderr)
                turns = self.results.of(heat)[: number + 1]
                ran = turns[-1]["sides"]
                names = judge(turns, [name for name in names if name in ran and "error" not in ran[name]])
                for key in sides.keys() - {repr(entrants[name].setting) for name in names}:
                    sides.pop(key).close()
        finally:
            for side in sides.values():
                side.close()
        return self.results.of(heat)

    def _try(self, sides: dict[str, Side], entrant: Entrant, job: Work, may_fail: bool) -> Record:
        setting = entrant.setting
        about = {"setting": str(setting), "engine": setting.engine, "weights": setting.weights}
        try:
            if (side := sides.get(repr(setting))) is None:
                side = sides[repr(setting)] = self.start(setting)
                length = _SLOW_WARM_UP_TOKENS if setting.engine == TRANSFORMERS else _WARM_UP_TOKENS
                side.call(
                    "generate", **({"prompts": [self.warm_up], "max_tokens": length} | self.rehearsal), exact=True
                )
            reply = side.call("generate", **job, **entrant.extra)
        except SideError as error:
            if not may_fail:
                raise SideError(f"{setting} failed with {error}") from error
            return about | {"error": str(error)}
        return about | reply | {"version": side.version, "num_prompt_tokens": sum(map(len, job["prompts"]))}

    def _check_entrants(self, heat: str, entrants: Mapping[str, Entrant]) -> None:
        for turn in self.results.of(heat)[:1]:
            before = {name: run["setting"] for name, run in turn["sides"].items()}
            if before != {name: str(entrant.setting) for name, entrant in entrants.items()}:
                raise ValueError(f"{heat} was begun with other sides; {start_again(heat)}")

    def _check_versions(self, heat: str, turn: Record) -> None:
        for first in self.results.of(heat)[:1]:
            for name, run in turn.items():
                before, now = first["sides"][name].get("version"), run.get("version")
                if before and now and before != now:
                    raise ValueError(f"{heat} was begun with {run['engine']} {before}, not {now}; {start_again(heat)}")


def start_again(heat: str) -> str:
    return f"take it from its start with --only {heat.partition('/')[0]} --again"


def _order(names: list[str], number: int) -> Iterator[str]:
    """Rotated, with an extra shift in each cycle of six, since the prompts cycle through six tasks."""
    shift = number + (number // 6 if len(names) in (2, 3, 6) else 0)
    return (names[(shift + place) % len(names)] for place in range(len(names)))


def _summary(turn: Record) -> str:
    def brief(run: Record) -> str:
        if "error" in run:
            return f"failed, {run['error']}"
        count, seconds = sum(map(len, run["answers"])), run.get("decode_seconds")
        speed = (
            f", decoding {(count - 1) / seconds:.1f}/s" if seconds and count > 1 and len(run["answers"]) == 1 else ""
        )
        return f"{count} tokens in {run['seconds']:.1f} s{speed}"

    return "".join(f"\n  {name}: {brief(run)}" for name, run in turn.items())
