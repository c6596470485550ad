"""The table of targets. A row of a default scenario that has not been measured says so."""

from collections.abc import Iterator
from pathlib import Path

from peers import figures, quality
from peers.figures import Measure, Ratio, speed, usable
from peers.results import Record, Results
from peers.scenarios import CONCURRENCY, CONTEXT_TOKENS, ROWS, SHORT_CONTEXT_TOKENS
from peers.settings import OURS, SAME_FILE, WEIGHTS

HEADER = ["Row", "Target", "Measured", "Against", "Ratio", "95% interval", "Runs"]
_MEASURES = {"Prefill": figures.prefill, "Plain decoding": figures.decoding}
_MAX_OUTSIDE, _MAX_GROWTH = 0.1, 10
_PREFILL_TARGETS = {"bfloat16": 1.2, "int8": 2.5, "int4": 2.3}
_ROW_TARGETS = {8: 1.3, 4: 1.5, 16: 1.3}

Row = list[str]


def model_names(results: Results) -> list[str]:
    return [Path(results.conditions[size]).name for size in ("large", "medium", "small")]


def rows(results: Results) -> Iterator[Row]:
    for scenario in ("int8", "int4"):
        yield from _speculation(scenario, usable(results.of(scenario)), 3.0)
    for weights, target in _PREFILL_TARGETS.items():
        yield from _race(weights, results.of(f"prefill/{weights}"), target, 1.0)
    yield from _race(f"the same {SAME_FILE} file", results.of("prefill/int4"), own="same file", weights=SAME_FILE)
    raced = dict.fromkeys(run["scenario"] for run in results.records if run["scenario"].startswith("models/"))
    for scenario in raced or ["models/other models"]:
        yield from _race(f"{scenario.removeprefix('models/')} in int8", results.of(scenario))
    for (what, measure), target in zip(_MEASURES.items(), (0.8, 0.78), strict=True):
        title = f"{what} at {CONTEXT_TOKENS:,} tokens with int8 KV, against {SHORT_CONTEXT_TOKENS}"
        yield _compare(title, target, results.of("context"), "long", "short", measure)
    for bits in ROWS:
        yield _row_cost(results.of("rows"), bits)
    yield from (row for row in _optional_rows(results) if row != _missing(*row[:2]))


def _optional_rows(results: Results) -> Iterator[Row]:
    medium, runs = model_names(results)[1], results.of("throughput")
    yield from _speculation(f"{medium} int8", usable(results.of("medium")), 2.0)
    fastest = figures.fastest_peer(runs, figures.throughput)
    yield _compare(f"Throughput at {CONCURRENCY} requests", 1.2, runs, "ours", fastest, figures.throughput)
    yield _divergence(results.of("quality"))
    for name, words in (("default", "default drafter"), ("plain", "plain")):
        title = f"Share of a step outside the kernels, {medium}, {words}"
        yield _outside(title, figures.replies_of(usable(results.of("overhead")), name))
    for kind in ("prompts", "context"):
        yield _growth(results, kind, "Time", "seconds", 1, "s")
        yield _growth(results, kind, "Peak memory", "peak_bytes", 1e6, "MB")
    yield _growth(results, "context", "Decoding time alone", "decode_seconds", 1, "s")


def _speculation(what: str, runs: list[Record], target: float) -> Iterator[Row]:
    """The first row is the product of the next two, over the peers' gain if that is above 1."""
    best = figures.fastest_peer(runs)
    yield _compare(f"The default drafter, {what}, against any peer's best set-up", target, runs, "default", best)
    yield _compare(f"Our kernels' gain, {what}: plain against plain", None, runs, "plain", "peer plain")
    yield _compare(f"Our speculation's gain, {what}", None, runs, "default", "plain")
    yield _compare(f"The peers' speculation's gain, {what}", None, runs, "peer speculative", "peer plain")
    title = f"Whole requests, {what}, prefill included, against the peer that speculates"
    yield _compare(title, None, runs, "default", "peer speculative", figures.throughput)


def _race(
    what: str,
    runs: list[Record],
    prefill_target: float | None = None,
    decoding_target: float | None = None,
    own: str = "ours",
    weights: str | None = None,
) -> Iterator[Row]:
    for (name, measure), target in zip(_MEASURES.items(), (prefill_target, decoding_target), strict=True):
        yield _compare(f"{name}, {what}", target, runs, own, figures.fastest_peer(runs, measure, weights), measure)


def _compare(
    title: str, target: float | None, runs: list[Record], one: str, other: str, measure: Measure = figures.decoding
) -> Row:
    wanted = f"{target}x" if target else ""
    if not speed(runs := figures.shared(runs, one, other), other, measure):
        return _missing(title, wanted)
    ratio = figures.ratio(runs, one, other, measure)
    cells = [f"{speed(runs, name, measure):.1f}{_who(runs[0]['engines'][name])}" for name in (one, other)]
    verdict = ", missed" if target and ratio.value < target else ""
    return [title, wanted + verdict, *cells, f"{ratio.value:.2f}x", _spread(ratio, "{:.2f}"), str(len(runs))]


def _who(reply: Record) -> str:
    return "" if reply["engine"] == OURS else f", {reply['engine']} {reply['weights']}"


def _row_cost(runs: list[Record], bits: int) -> Row:
    weights, target = WEIGHTS[OURS][bits][0], _ROW_TARGETS[bits]
    title, wanted = f"A pass of {ROWS[bits]} rows against one, {weights}", f"at most {target}x"
    for reply in figures.replies_of(runs, weights):
        times = [f"{reply[key] * 1000:.0f} ms" for key in ("seconds", "one_row_seconds")]
        return [title, wanted + ", missed" * (reply["ratio"] > target), *times, f"{reply['ratio']:.2f}x", "", ""]
    return _missing(title, wanted)


def _divergence(runs: list[Record]) -> Row:
    title, target = "Mean KL of int4 from float32, against Q4_0's", "at most 1x"
    replies = [reply for name in ("int4", "Q4_0") for reply in figures.replies_of(runs, name)]
    if len(replies) < 2:
        return _missing(title, target)
    ours, theirs = ([text["divergence"] for text in reply["texts"]] for reply in replies)
    ratio = figures.share(list(zip(ours, theirs, strict=True)))
    means = [f"{quality.means(reply)[1]:.4f}" for reply in replies]
    cells = [means[0], f"{means[1]}: llama.cpp Q4_0", f"{ratio.value:.2f}x", _spread(ratio, "{:.2f}")]
    return [title, target, *cells, str(len(ours))]


def _outside(title: str, replies: list[Record]) -> Row:
    target = f"under {_MAX_OUTSIDE:.0%}"
    if not replies:
        return _missing(title, target)
    ratio = figures.share(
        [(reply["decode_seconds"] - reply["kernel_seconds"], reply["decode_seconds"]) for reply in replies]
    )
    lookup = figures.share([(reply["lookup_seconds"], reply["decode_seconds"]) for reply in replies]).value
    ours = f"{ratio.value:.1%}" + (f", with {lookup:.1%} in lookup's C++" if lookup else "")
    return [title, target, ours, "", "", _spread(ratio, "{:.1%}"), str(len(replies))]


def _growth(results: Results, kind: str, what: str, key: str, scale: float, unit: str) -> Row:
    title, target = f"{what} at ten times the {kind}, {model_names(results)[2]}", f"at most {_MAX_GROWTH}x"
    large, small = (
        [
            run["engines"]["ours"][key]
            for run in results.records
            if run["scenario"].startswith(f"scaling/{kind}/{size}/")
        ]
        for size in ("10x", "1x")
    )
    if not (pairs := list(zip(large, small, strict=False))):
        return _missing(title, target)
    ratio = figures.share(pairs)
    means = [f"{sum(column) / len(pairs) / scale:,.1f} {unit}" for column in zip(*pairs, strict=True)]
    cells = [means[0], f"{means[1]}: a tenth of the {kind}", f"{ratio.value:.2f}x", _spread(ratio, "{:.2f}")]
    return [title, target, *cells, str(len(pairs))]


def _spread(ratio: Ratio, form: str) -> str:
    return " to ".join(map(form.format, ratio.interval or ()))


def _missing(title: str, target: str) -> Row:
    return [title, target, "not measured", "", "", "", ""]
