"""The table of targets. A row that has not been measured says so."""

from collections.abc import Iterator
from pathlib import Path

from peers import figures, quality
from peers.figures import Measure, Ratio, speed, usable
from peers.heats import CONCURRENCY, CONTEXT_TOKENS, PREFILL_TOKENS
from peers.results import Record, Results

HEADER = ["Row", "Target", "Outrider", "Against", "Ratio", "95% interval", "Turns", "Result"]
_MOST_OUTSIDE, _MOST_GROWTH = 0.1, 10

Row = list[str]


def model_names(results: Results) -> list[str]:
    return [Path(results.conditions[size]).name for size in ("large", "medium", "small")]


def rows(results: Results) -> Iterator[Row]:
    _, medium, small = model_names(results)
    int8, plain = usable(results.of("int8")), "against the fastest peer's plain"
    yield _race(f"int8 plain, {plain}", 1.1, int8, "plain", "peer plain")
    yield _race(f"int8 with the default drafter, {plain}", 2.0, int8, "default", "peer plain")
    yield _race(f"int8 with lookup + {small}, {plain}", 2.6, int8, "lookup + small", "peer plain")
    yield _race(
        "The same, against any peer's best speculation at 8 bits", 2.0, int8, "lookup + small", "peer speculative"
    )
    yield _race("Our best int4, against any peer's best at 4 bits", 1.6, usable(results.of("int4")), "ours", "peer")
    yield _divergence(results.of("quality"))
    yield _field(f"Prefill of {PREFILL_TOKENS:,} tokens", results.of("prefill"), figures.prefill)
    yield _field(f"Throughput at {CONCURRENCY} requests", results.of("throughput"), figures.throughput)
    title = f"{medium} int8 with the default drafter, against the fastest peer's best"
    yield _race(title, 2.0, usable(results.of("medium")), "ours", "peer")
    title = f"Lookup against plain at {CONTEXT_TOKENS:,} tokens of context"
    yield _race(title, 1.4, usable(results.of("context")), "lookup", "plain", against="Outrider plain")
    for name, words in (("default", "default drafter"), ("plain", "plain")):
        title = f"Share of a step outside the kernels, {medium}, {words}"
        yield _outside(title, figures.runs_of(usable(results.of("overhead")), name))
    for kind in ("prompts", "context"):
        yield _growth(results, kind, "Time", "seconds", 1, "s")
        yield _growth(results, kind, "Peak memory", "peak_bytes", 1e6, "MB")
    yield _growth(results, "context", "Decoding time alone", "decode_seconds", 1, "s")


def _race(
    title: str,
    target: float,
    turns: list[Record],
    one: str,
    other: str,
    measure: Measure = figures.decoding,
    against: str = "",
) -> Row:
    if not (turns := figures.shared(turns, one, other)):
        return _missing(title, f"{target}x")
    ratio, against = figures.ratio(turns, one, other, measure), against or turns[0]["sides"][other]["setting"]
    speeds = [f"{speed(turns, name, measure):.1f} tokens/s" for name in (one, other)]
    spread = _spread(ratio, "{:.2f}")
    verdict = _verdict(ratio, target, ratio.value >= target)
    return [
        title,
        f"{target}x",
        speeds[0],
        f"{speeds[1]}: {against}",
        f"{ratio.value:.2f}x",
        spread,
        str(len(turns)),
        verdict,
    ]


def _field(title: str, turns: list[Record], measure: Measure) -> Row:
    peers = [name for turn in turns[-1:] for name in turn["sides"] if name != "ours"]
    fastest = max(peers, key=lambda name: speed(turns, name, measure), default="")
    return _race(f"{title}, against the fastest peer", 1.2, turns, "ours", fastest, measure)


def _divergence(turns: list[Record]) -> Row:
    title, target = "Mean KL of int4 from float32, against Q4_0's", "at most 1x"
    runs = [run for name in ("int4", "Q4_0") for run in figures.runs_of(turns, name)]
    if len(runs) < 2:
        return _missing(title, target)
    ours, theirs = ([text["divergence"] for text in run["texts"]] for run in runs)
    ratio = figures.share(list(zip(ours, theirs, strict=True)))
    means = [f"{quality.means(run)[1]:.4f}" for run in runs]
    cells = [means[0], f"{means[1]}: llama.cpp Q4_0", f"{ratio.value:.2f}x", _spread(ratio, "{:.2f}")]
    return [title, target, *cells, str(len(ours)), _verdict(ratio, 1, ratio.value <= 1)]


def _outside(title: str, runs: list[Record]) -> Row:
    target = f"under {_MOST_OUTSIDE:.0%}"
    if not runs:
        return _missing(title, target)
    ratio = figures.share([(run["decode_seconds"] - run["kernel_seconds"], run["decode_seconds"]) for run in runs])
    lookup = figures.share([(run["lookup_seconds"], run["decode_seconds"]) for run in runs]).value
    ours = f"{ratio.value:.1%}" + (f", with {lookup:.1%} in lookup's C++" if lookup else "")
    verdict = _verdict(ratio, _MOST_OUTSIDE, ratio.value < _MOST_OUTSIDE)
    return [title, target, ours, "", "", _spread(ratio, "{:.1%}"), str(len(runs)), verdict]


def _growth(results: Results, kind: str, what: str, key: str, scale: float, unit: str) -> Row:
    title, target = f"{what} at ten times the {kind}, {model_names(results)[2]}", f"at most {_MOST_GROWTH}x"
    large, small = (
        [turn["sides"]["ours"][key] for turn in results.records if turn["heat"].startswith(f"scaling/{kind}/{size}/")]
        for size in ("10x", "1x")
    )
    if not (pairs := list(zip(large, small, strict=False))):
        return _missing(title, target)
    ratio = figures.share(pairs)
    means = [f"{sum(column) / len(pairs) / scale:,.1f} {unit}" for column in zip(*pairs, strict=True)]
    cells = [means[0], f"{means[1]}: a tenth of the {kind}", f"{ratio.value:.2f}x", _spread(ratio, "{:.2f}")]
    return [title, target, *cells, str(len(pairs)), _verdict(ratio, _MOST_GROWTH, ratio.value <= _MOST_GROWTH)]


def _spread(ratio: Ratio, form: str) -> str:
    return " to ".join(map(form.format, ratio.interval or ()))


def _verdict(ratio: Ratio, target: float, won: bool) -> str:
    unsure = ratio.interval and ratio.interval[0] < target < ratio.interval[1]
    return ("won" if won else "lost") + (", within the spread" if unsure else "")


def _missing(title: str, target: str) -> Row:
    return [title, target, "", "", "", "", "", "not measured"]
