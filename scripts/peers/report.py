"""The results as Markdown."""

from collections.abc import Iterable, Iterator

from peers import figures, quality, targets
from peers.results import Record, Results
from peers.targets import Row

_ENGINES_HEADER = ["Scenario", "Setting", "Runs timed", "Prefill", "Decoding", "Same text as plain"]
_SPECULATIVE = ("int8", "int4", "medium")


def markdown(results: Results) -> str:
    conditions = results.conditions
    timed = [run for run in results.records if not run["scenario"].startswith("tune/")]
    replies = [reply for run in timed for reply in run["engines"].values()]
    versions = dict.fromkeys(f"{reply['engine']} {reply['version']}" for reply in replies if reply.get("version"))
    parts = [
        *_headline(results),
        f"{targets.model_names(results)[0]} unless another is named, greedy, up to {conditions['max_tokens']} new "
        f"tokens. Speeds are in tokens a second. {conditions['cpu']}, threads: {conditions['threads']}. "
        + "; ".join(versions),
        _table(targets.HEADER, targets.rows(results)),
        _table(_ENGINES_HEADER, _engines(results)),
        _table(["Weights", "Positions", "Mean KL from float32", "Same top token"], _qualities(results)),
        _table(["Scenario", "Setting that failed", "Error"], _failures(results)),
    ]
    return "\n\n".join(filter(None, parts))


def _headline(results: Results) -> Iterator[str]:
    for scenario, bits in (("int8", 8), ("int4", 4)):
        runs = figures.usable(results.of(scenario))
        best = figures.fastest_peer(runs)
        if figures.shared(runs, "default", best):
            yield (
                f"At {bits} bits, Outrider's default decodes {figures.ratio(runs, 'default', best).value:.2f} times as "
                f"fast as the strongest peer: {runs[0]['engines'][best]['setting']}."
            )


def _engines(results: Results) -> Iterator[Row]:
    for scenario in dict.fromkeys(run["scenario"] for run in results.records):
        if scenario.partition("/")[0] not in (*_SPECULATIVE, "prefill", "models", "context"):
            continue
        runs = results.of(scenario)
        timed = figures.usable(runs) if scenario in _SPECULATIVE else runs
        for name, reply in timed[0]["engines"].items() if timed else ():
            drafters = " + ".join(reply.get("drafters", ()))
            note = name if scenario == "context" else drafters
            speeds = [f"{figures.speed(timed, name, measure):.1f}" for measure in (figures.prefill, figures.decoding)]
            count = f"{len(figures.replies_of(timed, name))} of {len(runs)}"
            yield [scenario, reply["setting"] + (note and f" ({note})"), count, *speeds, _same_text(runs, name)]


def _same_text(runs: list[Record], name: str) -> str:
    if name != "default":
        return ""
    same = sum(run["engines"][name]["answers"] == run["engines"]["plain"]["answers"] for run in runs)
    return f"{same} of {len(runs)}"


def _failures(results: Results) -> Iterator[Row]:
    for run in results.records:
        for reply in run["engines"].values():
            if "error" in reply:
                yield [run["scenario"], reply["setting"], reply["error"]]


def _qualities(results: Results) -> Iterator[Row]:
    for run in results.of("quality"):
        for name, scores in run["engines"].items():
            count, divergence, same = quality.means(scores)
            yield [" ".join(quality.WEIGHTS[name]), f"{count:,}", f"{divergence:.4f}", f"{same:.1%}"]


def _table(header: Row, rows: Iterable[Row]) -> str:
    lines = ["| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]]) if lines[1:] else ""
