"""The table of targets. A row that has not been measured says so."""

from collections.abc import Iterator
from pathlib import Path

from peers import figures, quality
from peers.figures import Measure, Ratio, speed, usable
from peers.results import Record, Results
from peers.scenarios import CONCURRENCY, CONTEXT_TOKENS, PREFILL_TOKENS

HEADER = ["Row", "Target", "Outrider", "Against", "Ratio", "95% interval", "Runs"]
_MAX_OUTSIDE, _MAX_GROWTH = 0.1, 10

Row = list[str]


def model_names(results: Results) -> list[str]:
    return [Path(results.conditions[size]).name for size in ("large", "medium", "small")]


def rows(results: Results) -> Iterator[Row]:
    _, medium, small = model_names(results)
    int8, plain = usable(results.of("int8")), "against the fastest peer's plain"
    yield _compare(f"int8 plain, {plain}", 1.1, int8, "plain", "peer plain")
    yield _compare(f"int8 with the default drafter, {plain}", 2.0, int8, "default", "peer plain")
    yield _compare(f"int8 with lookup + {small}, {plain}", 2.6, int8, "lookup + small", "peer plain")
    yield _compare(
        "The same, against any peer's best speculation at 8 bits", 2.0, int8, "lookup + small", "peer speculative"
    )
    yield _compare("Our best int4, against any peer's best at 4 bits", 1.6, usable(results.of("int4")), "ours", "peer")
    yield _divergence(results.of("quality"))
    yield _field(f"Prefill of {PREFILL_TOKENS:,} tokens", results.of("prefill"), figures.prefill)
    yield _field(f"Throughput at {CONCURRENCY} requests", results.of("throughput"), figures.throughput)
    title = f"{medium} int8 with the default drafter, against the fastest peer's best"
    yield _compare(title, 2.0, usable(results.of("medium")), "ours", "peer")
    title = f"Lookup against plain at {CONTEXT_TOKENS:,} tokens of context"
    yield _compare(title, 1.4, usable(results.of("context")), "lookup", "plain", against="Outrider plain")
    for name, words in (("default", "default drafter"), ("plain", "plain")):
        title = f"Share of a step outside the kernels, {medium}, {words}"
        yield _outside(title, figures.replies_of(usable(results.of("overhead")), name))
    for kind in ("prompts", "context"):
        yield _growth(results, kind, "Time", "seconds", 1, "s")
        yield _growth(results, kind, "Peak memory", "peak_bytes", 1e6, "MB")
    yield _growth(results, "context", "Decoding time alone", "decode_seconds", 1, "s")


def _compare(
    title: str,
    target: float,
    runs: list[Record],
    one: str,
    other: str,
    measure: Measure = figures.decoding,
    against: str = "",
) -> Row:
    if not (runs := figures.shared(runs, one, other)):
        return _missing(title, f"{target}x")
    ratio, against = figures.ratio(runs, one, other, measure), against or runs[0]["engines"][other]["setting"]
    speeds = [f"{speed(runs, name, measure):.1f} tokens/s" for name in (one, other)]
    cells = [speeds[0], f"{speeds[1]}: {against}", f"{ratio.value:.2f}x", _spread(ratio, "{:.2f}")]
    return [title, f"{target}x", *cells, str(len(runs))]


def _field(title: str, runs: list[Record], measure: Measure) -> Row:
    peers = [name for run in runs[-1:] for name in run["engines"] if name != "ours"]
    fastest = max(peers, key=lambda name: speed(runs, name, measure), default="")
    return _compare(f"{title}, against the fastest peer", 1.2, runs, "ours", fastest, measure)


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
