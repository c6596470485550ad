"""A benchmark's report as text."""

from typing import Any

from outrider.cli.tables import number, sampling_of, table
from outrider.cli.terminal import counted

_HEADINGS = (
    ("", "", "plain", "speculative", "", "95%", "tokens", "rows", "first token", "same"),
    ("task", "prompts", "tokens/s", "tokens/s", "ratio", "interval", "a step", "a step", "plain, spec.", "tokens"),
)
_FIRST_TOKEN_COLUMN = 8


def format_report(report: dict[str, Any]) -> str:
    processor = report.get("gpu") or f"{report['cpu']}, {counted(report['threads'], 'thread')}"
    lines = [
        f"{report['model']}, {report['weight_type']} weights",
        f"{processor}, {report['kernels']} kernels",
        *(_row_costs(report) if report["kind"] == "row_costs" else _comparison(report)),
    ]
    if bandwidth := report["memory_bytes_per_second"]:
        share = report.get("plain_bandwidth_share")
        reached = f", of which plain decoding reaches {share:.0%}" if share else ""
        lines.append(f"Memory bandwidth: {bandwidth / 1e9:.1f} GB/s{reached}")
    on_gpu = f", and {peak / 1e9:.2f} GB on the GPU" if (peak := report.get("peak_gpu_bytes")) else ""
    return "\n".join([*lines, f"Peak memory: {report['peak_rss_bytes'] / 1e9:.2f} GB{on_gpu}"])


def _row_costs(report: dict[str, Any]) -> list[str]:
    rows = [(str(one["rows"]), f"{one['seconds'] * 1e3:.1f}", f"{one['ratio']:.2f}x") for one in report["passes"]]
    title = f"One pass after {report['num_context_tokens']} tokens of context"
    return [title, "", *table([("rows", "ms", "ratio"), *rows]), ""]


def _comparison(report: dict[str, Any]) -> list[str]:
    overall, concurrency = report["overall"], report["concurrency"]
    title = (
        f"Drafter {' + '.join(report['drafters']) or 'none'}, {sampling_of(report)}, "
        f"{counted(concurrency, 'request')} at a time"
    )
    tasks = report["tasks"].items() if len(report["tasks"]) > 1 else ()
    rows = [*_HEADINGS, *(_cells(task, figures) for task, figures in tasks), _cells("overall", overall)]
    if report["share_prefill"]:
        rows = [row[:_FIRST_TOKEN_COLUMN] + row[_FIRST_TOKEN_COLUMN + 1 :] for row in rows]
    lines = [title, "", *table(rows), ""]
    if concurrency > 1:
        lines.append("Speeds are by the wall time of whole groups, prefill included.")
    if overall["num_looping"]:
        fate = "left out of the figures" if concurrency == 1 else "in the speeds, but left out of the other figures"
        lines.append(f"Answers that loop: {overall['num_looping']} of {overall['num_prompts']}, {fate}")
    return lines


def _cells(task: str, figures: dict[str, Any]) -> tuple[str, ...]:
    plain, speculative, interval = figures["plain"], figures["speculative"], figures["speedup_interval"]
    waits = [side["first_token_seconds"] for side in (plain, speculative)]
    return (
        " ".join(task.split()),
        str(figures["num_prompts"]),
        number(plain["tokens_per_second"], "{:.1f}"),
        number(speculative["tokens_per_second"], "{:.1f}"),
        number(figures["speedup"], "{:.2f}x"),
        number(interval, "{0[0]:.2f}-{0[1]:.2f}"),
        number(speculative["tokens_per_step"], "{:.2f}"),
        number(speculative["rows_per_step"], "{:.1f}"),
        number(None if None in waits else waits, "{0[0]:.2f}, {0[1]:.2f} s"),
        "yes" if figures["identical"] else "NO",
    )
