"""The results as Markdown."""

import statistics
from collections.abc import Iterable, Iterator

from peers import figures, quality, targets
from peers.results import Record, Results
from peers.targets import Row

_SIDES_HEADER = ["Heat", "Side", "Turns timed", "Tokens/s", "First token", "With prefill", "Same text as plain"]
_PLAIN_TWINS = {"default": "plain", "lookup + small": "plain", "lookup": "plain", "peer speculative": "peer plain"}


def markdown(results: Results) -> str:
    conditions = results.conditions
    runs = [run for turn in results.records for run in turn["sides"].values()]
    versions = dict.fromkeys(f"{run['engine']} {run['version']}" for run in runs if run.get("version"))
    parts = [
        f"{targets.model_names(results)[0]} unless another is named, greedy, up to {conditions['max_tokens']} new "
        f"tokens. {conditions['cpu']}, threads: {conditions['threads']}. {'; '.join(versions)}",
        _table(targets.HEADER, targets.rows(results)),
        _table(_SIDES_HEADER, _sides(results)),
        _table(["Tuning", "Best of its kind", "Settings tried", "Tokens/s", "In the final"], _finalists(results)),
        _table(["Weights", "Positions", "Mean KL from float32", "Same top token"], _qualities(results)),
        _table(["Setting that failed", "Error"], ([run["setting"], run["error"]] for run in runs if "error" in run)),
    ]
    return "\n\n".join(filter(None, parts))


def _sides(results: Results) -> Iterator[Row]:
    for heat in ("int8", "int4", "medium", "context"):
        turns = results.of(heat)
        timed = figures.usable(turns)
        for name, run in timed[0]["sides"].items() if timed else ():
            wait = statistics.fmean(run["first_token_seconds"] for run in figures.runs_of(timed, name))
            shares_prefill = heat == "context"
            label = f"{run['setting']} ({name})" if shares_prefill else run["setting"]
            count, speed = f"{len(timed)} of {len(turns)}", f"{figures.speed(timed, name):.1f}"
            whole = [f"{wait:.2f} s", f"{figures.speed(timed, name, figures.throughput):.1f}"]
            yield [heat, label, count, speed, *(["", ""] if shares_prefill else whole), _same_text(turns, name)]
    for heat, measure in (("prefill", figures.prefill), ("throughput", figures.throughput)):
        turns = results.of(heat)
        for name, run in turns[0]["sides"].items() if turns else ():
            count = f"{len(figures.runs_of(turns, name))} of {len(turns)}"
            yield [heat, run["setting"], count, f"{figures.speed(turns, name, measure):.1f}", "", "", ""]


def _same_text(turns: list[Record], name: str) -> str:
    plain = figures.runs_of(turns, _PLAIN_TWINS.get(name, ""))
    pairs = list(zip(figures.runs_of(turns, name), plain, strict=False))
    if not pairs or pairs[0][0]["engine"] != pairs[0][1]["engine"]:
        return ""
    return f"{sum(one['answers'] == other['answers'] for one, other in pairs)} of {len(pairs)}"


def _finalists(results: Results) -> Iterator[Row]:
    """Speeds in different races come from different prompts. Those of a final were taken side by side."""
    for heat in dict.fromkeys(turn["heat"] for turn in results.records if turn["heat"].startswith("tune/")):
        if heat.endswith(("/final", "/play-off")):
            continue
        contest, turns = heat.split("/")[1], results.of(heat)
        final = results.of(f"tune/{contest}/play-off") or results.of(f"tune/{contest}/final")
        winner = figures.ranking(final)[:1]
        for best in figures.ranking(turns)[:1]:
            both = figures.shared(final, best, *winner) if winner else []
            behind = f"{figures.ratio(both, best, winner[0]).value:.2f}x, prompts: {len(both)}" if both else ""
            yield [contest, best, str(len(turns[0]["sides"])), f"{figures.speed(turns, best):.1f}", behind]


def _qualities(results: Results) -> Iterator[Row]:
    for turn in results.of("quality"):
        for name, scores in turn["sides"].items():
            count, divergence, same = quality.means(scores)
            yield [" ".join(quality.WEIGHTS[name]), f"{count:,}", f"{divergence:.4f}", f"{same:.1%}"]


def _table(header: Row, rows: Iterable[Row]) -> str:
    lines = ["| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]]) if lines[1:] else ""
