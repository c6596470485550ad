"""The results as Markdown."""

import statistics
from collections.abc import Iterable, Iterator

from peers import figures, quality, targets
from peers.results import Record, Results
from peers.targets import Row

_ENGINES_HEADER = ["Scenario", "Engine", "Runs timed", "Tokens/s", "First token", "With prefill", "Same text as plain"]
_PLAIN_TWINS = {"default": "plain", "lookup + small": "plain", "lookup": "plain", "peer speculative": "peer plain"}


def markdown(results: Results) -> str:
    conditions = results.conditions
    replies = [reply for run in results.records for reply in run["engines"].values()]
    versions = dict.fromkeys(f"{reply['engine']} {reply['version']}" for reply in replies if reply.get("version"))
    parts = [
        f"{targets.model_names(results)[0]} unless another is named, greedy, up to {conditions['max_tokens']} new "
        f"tokens. {conditions['cpu']}, threads: {conditions['threads']}. {'; '.join(versions)}",
        _table(targets.HEADER, targets.rows(results)),
        _table(_ENGINES_HEADER, _engines(results)),
        _table(["Tuning", "Best of its kind", "Settings tried", "Tokens/s", "In the final"], _finalists(results)),
        _table(["Weights", "Positions", "Mean KL from float32", "Same top token"], _qualities(results)),
        _table(
            ["Setting that failed", "Error"],
            ([reply["setting"], reply["error"]] for reply in replies if "error" in reply),
        ),
    ]
    return "\n\n".join(filter(None, parts))


def _engines(results: Results) -> Iterator[Row]:
    for scenario in ("int8", "int4", "medium", "context"):
        runs = results.of(scenario)
        timed = figures.usable(runs)
        for name, reply in timed[0]["engines"].items() if timed else ():
            wait = statistics.fmean(reply["first_token_seconds"] for reply in figures.replies_of(timed, name))
            shares_prefill = scenario == "context"
            label = f"{reply['setting']} ({name})" if shares_prefill else reply["setting"]
            count, speed = f"{len(timed)} of {len(runs)}", f"{figures.speed(timed, name):.1f}"
            whole = [f"{wait:.2f} s", f"{figures.speed(timed, name, figures.throughput):.1f}"]
            yield [scenario, label, count, speed, *(["", ""] if shares_prefill else whole), _same_text(runs, name)]
    for scenario, measure in (("prefill", figures.prefill), ("throughput", figures.throughput)):
        runs = results.of(scenario)
        for name, reply in runs[0]["engines"].items() if runs else ():
            count = f"{len(figures.replies_of(runs, name))} of {len(runs)}"
            yield [scenario, reply["setting"], count, f"{figures.speed(runs, name, measure):.1f}", "", "", ""]


def _same_text(runs: list[Record], name: str) -> str:
    plain = figures.replies_of(runs, _PLAIN_TWINS.get(name, ""))
    pairs = list(zip(figures.replies_of(runs, name), plain, strict=False))
    if not pairs or pairs[0][0]["engine"] != pairs[0][1]["engine"]:
        return ""
    return f"{sum(one['answers'] == other['answers'] for one, other in pairs)} of {len(pairs)}"


def _finalists(results: Results) -> Iterator[Row]:
    """Only the speeds within one comparison, such as the final, come from the same prompts."""
    for scenario in dict.fromkeys(run["scenario"] for run in results.records if run["scenario"].startswith("tune/")):
        if scenario.endswith(("/final", "/play-off")):
            continue
        tuned, runs = scenario.split("/")[1], results.of(scenario)
        final = results.of(f"tune/{tuned}/play-off") or results.of(f"tune/{tuned}/final")
        fastest = figures.ranking(final)[:1]
        for best in figures.ranking(runs)[:1]:
            both = figures.shared(final, best, *fastest) if fastest else []
            behind = f"{figures.ratio(both, best, fastest[0]).value:.2f}x, prompts: {len(both)}" if both else ""
            yield [tuned, best, str(len(runs[0]["engines"])), f"{figures.speed(runs, best):.1f}", behind]


def _qualities(results: Results) -> Iterator[Row]:
    for run in results.of("quality"):
        for name, scores in run["engines"].items():
            count, divergence, same = quality.means(scores)
            yield [" ".join(quality.WEIGHTS[name]), f"{count:,}", f"{divergence:.4f}", f"{same:.1%}"]


def _table(header: Row, rows: Iterable[Row]) -> str:
    lines = ["| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]]) if lines[1:] else ""
