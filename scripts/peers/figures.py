"""Speeds and ratios from saved runs, with the arithmetic of `outrider bench`."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from outrider.jobs.bench.figures import Timing, _interval, loops
from peers.results import Record
from peers.settings import OURS

Measure = Callable[[Record], tuple[int, float]]  # a reply's tokens and seconds


class Ratio(NamedTuple):
    value: float
    interval: list[float] | None


def answered(reply: Record) -> int:
    return reply.get("num_answer_tokens") or sum(map(len, reply["answers"]))


def decoding(reply: Record) -> tuple[int, float]:
    """The first token comes from the prefill, so it is not counted."""
    return answered(reply) - 1, reply["decode_seconds"]


def prefill(reply: Record) -> tuple[int, float]:
    return reply["num_prompt_tokens"] - (reply.get("num_cached_tokens") or 0), reply["first_token_seconds"]


def throughput(reply: Record) -> tuple[int, float]:
    return answered(reply), reply["seconds"]


def usable(runs: Iterable[Record]) -> list[Record]:
    """Without the runs in which any engine's answer loops or ends at once."""

    def sound(reply: Record) -> bool:
        return "error" in reply or (answered(reply) > 1 and not loops(reply["answers"][0]))

    return [run for run in runs if all(map(sound, run["engines"].values()))]


def replies_of(runs: Iterable[Record], name: str) -> list[Record]:
    return [reply for run in runs if (reply := run["engines"].get(name)) and "error" not in reply]


def speed(runs: Iterable[Record], name: str, measure: Measure = decoding) -> float:
    """Tokens a second, or 0 for an engine with no reply."""
    amounts = [measure(reply) for reply in replies_of(runs, name)]
    seconds = sum(seconds for _, seconds in amounts)
    return sum(tokens for tokens, _ in amounts) / seconds if seconds else 0.0


def shared(runs: Iterable[Record], *names: str) -> list[Record]:
    return [run for run in runs if all(replies_of([run], name) for name in names)]


def ratio(runs: Iterable[Record], one: str, other: str, measure: Measure = decoding) -> Ratio:
    runs = shared(runs, one, other)
    timings = [Timing(*measure(run["engines"][other]), *measure(run["engines"][one])) for run in runs]
    return Ratio(speed(runs, one, measure) / speed(runs, other, measure), _interval(timings))


def share(pairs: list[tuple[float, float]]) -> Ratio:
    """The sum of the first numbers over the sum of the second."""
    value = sum(part for part, _ in pairs) / sum(whole for _, whole in pairs)
    return Ratio(value, _interval([Timing(1, part, 1, whole) for part, whole in pairs]))


def leaders(runs: list[Record], names: list[str], within: float, measure: Measure = decoding) -> list[str]:
    """Those whose speed is at least this share of the best, fastest first."""
    speeds = {name: speed(runs, name, measure) for name in names}
    return sorted((name for name in names if speeds[name] >= within * max(speeds.values())), key=lambda n: -speeds[n])


def ranking(runs: list[Record], measure: Measure = decoding) -> list[str]:
    """The engines of the last run, fastest first."""
    return leaders(runs, [name for run in runs[-1:] for name in run["engines"] if replies_of([run], name)], 0, measure)


def fastest_peer(runs: list[Record], measure: Measure = decoding, weights: str | None = None) -> str:
    """Among those of the last run, and with these weights if any are named. Empty if there is none."""
    replies = ((name, runs[-1]["engines"][name]) for name in ranking(runs, measure))
    return next((name for name, one in replies if one["engine"] != OURS and weights in (None, one["weights"])), "")
