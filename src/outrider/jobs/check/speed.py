"""Several choices of drafter against one plain side, taking turns on each prompt."""

from collections.abc import Callable, Mapping, Sequence
from shlex import quote
from typing import Any

from outrider.jobs.bench.figures import Answer, Pair, loops, summarise
from outrider.jobs.check.workload import Prompt, answer
from outrider.llm.runner import Runner

Side = tuple[str, ...]  # the drafters' names

PLAIN: Side = ()
LOOKUP: Side = ("lookup",)

_INTERVAL = "speedup_interval"


def sides_for(names: Sequence[str]) -> list[Side]:
    own = [side for name in names if name != "lookup" for side in ((name,), ("lookup", name))]
    return [PLAIN, LOOKUP, *own]


def measure_speed(
    runners: Mapping[Side, Runner], prompts: Sequence[Prompt], warm_up: Prompt, progress: Callable[[int, int], None]
) -> list[dict[str, Any]]:
    sides = list(runners)
    answers: dict[Side, list[Answer]] = {side: [] for side in sides}
    progress(0, len(prompts))
    for runner in runners.values():
        answer(runner, warm_up)
    for index, prompt in enumerate(prompts):
        first = index % len(sides)
        for side in sides[first:] + sides[:first]:
            output = answer(runners[side], prompt)
            answers[side].append(Answer(output.token_ids, output.metrics))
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
