"""A report as a chart. Matplotlib is imported only when one is asked for."""

import math
from pathlib import Path
from typing import Any

from outrider.files import atomic_path
from outrider.jobs.destinations import check_destination

_SUFFIXES = (".png", ".svg", ".pdf")
_PLAIN_COLOUR, _SPECULATIVE_COLOUR = "#9aa0a6", "#1a7f5a"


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
        with atomic_path(path.resolve()) as temporary:
            figure.savefig(temporary, format=path.suffix[1:].lower())


def _draw_comparison(axes: Any, report: dict[str, Any]) -> None:
    tasks = [(name, figures) for name, figures in report["tasks"].items() if figures["speedup"] is not None]
    rows = [*tasks, ("overall", report["overall"])]
    for side, shift, colour in (("plain", -0.2, _PLAIN_COLOUR), ("speculative", 0.2, _SPECULATIVE_COLOUR)):
        speeds = [figures[side]["tokens_per_second"] or math.nan for _, figures in rows]
        bars = axes.bar([place + shift for place in range(len(rows))], speeds, 0.4, color=colour, label=side)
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
