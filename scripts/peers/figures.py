"""Speeds and ratios from saved turns, with the arithmetic of `outrider bench`."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from outrider.jobs.bench.figures import Timing, _interval, loops
from peers.results import Record

Measure = Callable[[Record], tuple[int, float]]  # a run's tokens and seconds


class Ratio(NamedTuple):
    value: float
    interval: list[float] | None


def decoding(run: Record) -> tuple[int, float]:
    """The first token comes from the prefill, so it is not counted."""
    return len(run["answers"][0]) - 1, run["decode_seconds"]


def prefill(run: Record) -> tuple[int, float]:
    return run["num_prompt_tokens"], run["first_token_seconds"]


def throughput(run: Record) -> tuple[int, float]:
    return sum(map(len, run["answers"])), run["seconds"]


def usable(turns: Iterable[Record]) -> list[Record]:
    """Without the turns in which any side's answer loops or ends at once."""

    def sound(run: Record) -> bool:
        return "error" in run or (len(run["answers"][0]) > 1 and not loops(run["answers"][0]))

    return [turn for turn in turns if all(map(sound, turn["sides"].values()))]


def runs_of(turns: Iterable[Record], name: str) -> list[Record]:
    return [run for turn in turns if (run := turn["sides"].get(name)) and "error" not in run]


def speed(turns: Iterable[Record], name: str, measure: Measure = decoding) -> float:
    """Tokens a second, or 0 for a side with no run."""
    amounts = [measure(run) for run in runs_of(turns, name)]
    seconds = sum(seconds for _, seconds in amounts)
    return sum(tokens for tokens, _ in amounts) / seconds if seconds else 0.0


def shared(turns: Iterable[Record], *names: str) -> list[Record]:
    return [turn for turn in turns if all(runs_of([turn], name) for name in names)]


def ratio(turns: Iterable[Record], one: str, other: str, measure: Measure = decoding) -> Ratio:
    turns = shared(turns, one, other)
    timings = [Timing(*measure(turn["sides"][other]), *measure(turn["sides"][one])) for turn in turns]
    return Ratio(speed(turns, one, measure) / speed(turns, other, measure), _interval(timings))


def share(pairs: list[tuple[float, float]]) -> Ratio:
    """The sum of the first numbers over the sum of the second."""
    value = sum(part for part, _ in pairs) / sum(whole for _, whole in pairs)
    return Ratio(value, _interval([Timing(1, part, 1, whole) for part, whole in pairs]))


def leaders(turns: list[Record], names: list[str], within: float, measure: Measure = decoding) -> list[str]:
    """Those whose speed is at least this share of the best, fastest first."""
    speeds = {name: speed(turns, name, measure) for name in names}
    return sorted((name for name in names if speeds[name] >= within * max(speeds.values())), key=lambda n: -speeds[n])


def ranking(turns: list[Record], measure: Measure = decoding) -> list[str]:
    """Those that ran the last turn, fastest first."""
    return leaders(turns, [name for turn in turns[-1:] for name in turn["sides"] if runs_of([turn], name)], 0, measure)
