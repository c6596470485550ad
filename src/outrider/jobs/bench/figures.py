"""The benchmark's statistics and its chart. A figure is None if there are too few runs to give it."""

import math
import random
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from outrider.files import atomic_path, check_destination, remove_leftovers
from outrider.outputs import Metrics

_NUM_RESAMPLES = 2000
_MIN_LOOP = 32  # tokens
_LONGEST_PERIOD = 256

_SUFFIXES = (".png", ".svg", ".pdf")
_PLAIN_COLOUR, _SPECULATIVE_COLOUR = "#9aa0a6", "#1a7f5a"


class TimedAnswer(NamedTuple):
    token_ids: list[int]
    metrics: Metrics


class Timing(NamedTuple):
    """The same work, timed with and without speculation: one prompt's decoding, or one group from start to end."""

    plain_tokens: int
    plain_seconds: float
    speculative_tokens: int
    speculative_seconds: float


@dataclass(frozen=True)
class Pair:
    """One prompt, answered both ways."""

    line: int
    task: str
    num_prompt_tokens: int
    plain: TimedAnswer
    speculative: TimedAnswer
    loops: bool

    @property
    def identical(self) -> bool:
        return self.plain.token_ids == self.speculative.token_ids

    @property
    def timing(self) -> Timing:
        """The first token comes from the prefill, so it is not counted."""
        return Timing(
            len(self.plain.token_ids) - 1,
            self.plain.metrics.decode_seconds,
            len(self.speculative.token_ids) - 1,
            self.speculative.metrics.decode_seconds,
        )


def loops(tokens: Sequence[int]) -> bool:
    """Whether a passage is followed at once by a whole copy of itself, and the copying lasts 32 tokens or more."""
    for period in range(1, min(len(tokens) // 2, _LONGEST_PERIOD) + 1):
        run, enough = 0, max(period, _MIN_LOOP)
        for earlier, later in zip(tokens, tokens[period:], strict=False):
            run = run + 1 if earlier == later else 0
            if run >= enough:
                return True
    return False


def summarise(pairs: Sequence[Pair], groups: Sequence[Timing] | None, *, first_tokens: bool) -> dict[str, Any]:
    """Speeds come from `groups` if given, and otherwise from the pairs that do not loop."""
    kept = [pair for pair in pairs if not pair.loops]
    timings = [pair.timing for pair in kept if pair.plain.metrics.num_steps] if groups is None else groups
    plain_speed, speculative_speed = _speeds(timings)
    return {
        "num_prompts": len(pairs),
        "num_looping": len(pairs) - len(kept),
        "identical": all(pair.identical for pair in pairs),
        "speedup": _speedup(timings),
        "speedup_interval": _interval(timings),
        "plain": _mode_figures([pair.plain for pair in kept], plain_speed, first_tokens),
        "speculative": _mode_figures([pair.speculative for pair in kept], speculative_speed, first_tokens),
    }


def plain_bytes_per_second(
    pairs: Sequence[Pair], weight_bytes: int, slot_bytes: int, windows: Sequence[int]
) -> float | None:
    """How fast plain decoding reads memory. `slot_bytes` is one token's KV in one layer; a window of 0 sees all."""
    kept = [pair for pair in pairs if not pair.loops]
    total = 0
    for pair in kept:
        for context in range(pair.num_prompt_tokens + 1, pair.num_prompt_tokens + len(pair.plain.token_ids)):
            total += weight_bytes + slot_bytes * sum(min(context, window or context) for window in windows)
    return quotient(total, sum(pair.plain.metrics.decode_seconds for pair in kept))


def quotient(numerator: float | None, denominator: float | None) -> float | None:
    return numerator / denominator if numerator is not None and denominator else None


def _mode_figures(answers: Sequence[TimedAnswer], speed: float | None, first_tokens: bool) -> dict[str, float | None]:
    num_steps = sum(answer.metrics.num_steps for answer in answers)
    waits = [answer.metrics.first_token_seconds for answer in answers]
    return {
        "tokens_per_second": speed,
        "tokens_per_step": quotient(sum(len(answer.token_ids) - 1 for answer in answers), num_steps),
        "rows_per_step": quotient(num_steps + sum(answer.metrics.num_draft_tokens for answer in answers), num_steps),
        "first_token_seconds": statistics.fmean(waits) if first_tokens and waits else None,
    }


def _speeds(timings: Sequence[Timing]) -> tuple[float | None, float | None]:
    if not timings:
        return None, None
    total = Timing(*map(sum, zip(*timings, strict=True)))
    return (
        quotient(total.plain_tokens, total.plain_seconds),
        quotient(total.speculative_tokens, total.speculative_seconds),
    )


def _speedup(timings: Sequence[Timing]) -> float | None:
    plain, speculative = _speeds(timings)
    return quotient(speculative, plain)


def _interval(timings: Sequence[Timing]) -> list[float] | None:
    """The speedup's 95% percentile bootstrap interval. A timing's two runs are resampled together, as a pair."""
    if len(timings) < 2:
        return None
    draw = random.Random(0)
    samples = [_speedup(draw.choices(timings, k=len(timings))) for _ in range(_NUM_RESAMPLES)]
    known = [sample for sample in samples if sample is not None]
    if len(known) < 2:
        return None
    cuts = statistics.quantiles(known, n=40, method="inclusive")
    return [cuts[0], cuts[-1]]


def check_plot(path: Path, prompts: Path | None) -> None:
    if path.suffix.lower() not in _SUFFIXES:
        raise ValueError(f"--plot takes its format from the name's ending; end {path} in {', '.join(_SUFFIXES)}")
    check_destination("--plot", path, prompts)
    try:
        import matplotlib  # noqa: F401
    except ImportError:
        raise ValueError("--plot needs Matplotlib; install it with: pip install matplotlib") from None


def write_plot(report: dict[str, Any], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context({"text.parse_math": False}):  # a "$" in a task's name is text
        figure = Figure(figsize=(8, 4.5), dpi=150, layout="constrained")
        axes = figure.subplots()
        axes.spines[["top", "right"]].set_visible(False)
        axes.set_title(
            f"{report['model']}, {report['weight_type']}\n"
            f"{report.get('gpu') or report['cpu']}, {report['kernels']} kernels, threads: {report['threads']}",
            fontsize=10,
        )
        (_draw_row_costs if report["kind"] == "row_costs" else _draw_comparison)(axes, report)
        remove_leftovers(path.resolve())
        with atomic_path(path.resolve()) as temporary:
            figure.savefig(temporary, format=path.suffix[1:].lower())


def _draw_comparison(axes: Any, report: dict[str, Any]) -> None:
    tasks = [(name, figures) for name, figures in report["tasks"].items() if figures["speedup"] is not None]
    rows = [*tasks, ("overall", report["overall"])]
    for mode, shift, colour in (("plain", -0.2, _PLAIN_COLOUR), ("speculative", 0.2, _SPECULATIVE_COLOUR)):
        speeds = [figures[mode]["tokens_per_second"] or math.nan for _, figures in rows]
        bars = axes.bar([place + shift for place in range(len(rows))], speeds, 0.4, color=colour, label=mode)
    axes.bar_label(bars, [f"{figures['speedup']:.2f}x" if figures["speedup"] else "" for _, figures in rows])
    axes.set_xticks(range(len(rows)), [name for name, _ in rows], rotation=20, ha="right")
    axes.set_ylabel("tokens a second")
    axes.figure.legend(frameon=False, loc="outside lower center", ncols=2)


def _draw_row_costs(axes: Any, report: dict[str, Any]) -> None:
    rows = [entry["rows"] for entry in report["passes"]]
    axes.plot(rows, [entry["ratio"] for entry in report["passes"]], marker="o", color=_SPECULATIVE_COLOUR)
    axes.set_xticks(rows)
    axes.set_ylim(bottom=0)
    axes.set_xlabel(f"rows in a pass, after {report['num_context_tokens']} tokens of context")
    axes.set_ylabel("time, as a multiple of one row's")
