"""`outrider info`"""

from typing import Annotated, Any

import typer

from outrider.cli import terminal
from outrider.cli.flags import SAMPLING_FLAGS, Flags, Model, with_shared_flags
from outrider.config.engine_options import PARALLEL_SIZES
from outrider.interrupts import exit_on_interrupt


@with_shared_flags(without=(*SAMPLING_FLAGS, *PARALLEL_SIZES, "draft_tensor_parallel_size"))
def info(
    model: Model,
    *,
    as_json: Annotated[bool, typer.Option("--json", help="Write one JSON object.")] = False,
    flags: Flags,
) -> None:
    """Say how a model would run and what memory it needs, without reading its weights."""
    options = flags.engine_options(model)
    with exit_on_interrupt():
        from outrider.llm.info import report

    terminal.write_report(report(options), as_json, _as_text)


def _as_text(report: dict[str, Any]) -> str:
    memory, length = report["memory"], report["max_model_len"]
    same = "bit-identical" if report["exact"] else f"equal up to rounding, because {report['why_inexact']}"
    rows = {
        "Runs on": "the native decoder" if report["model_impl"] == "native" else "Transformers' modules",
        "With drafts": same,
        "Weights": report["weights"],
        "Kernels": f"{report['kernels']}, {terminal.counted(report['threads'], 'thread')}",
        "Drafters": (", ".join(report["drafters"]) or "none")
        + (f", and universal once a run has downloaded {name}" if (name := report["drafter_to_download"]) else ""),
        "Drafts": "trees" if report["trees"] else "chains",
        "Prefix cache": "yes" if report["prefix_cache"] else "no",
        "Context": f"{length:,} tokens",
        "Tool parser": report["tool_parser"] or "none",
        "Reasoning parser": report["reasoning_parser"] or "none",
        "Memory": f"{memory['least_bytes'] / 1e9:.1f} GB to start ({memory['weight_bytes'] / 1e9:.1f} for weights), "
        f"{memory['full_context_bytes'] / 1e9:.1f} with a request of {length:,} tokens",
        "Available": f"{memory['available_bytes'] / 1e9:.1f} GB",
    }
    if report["why_no_fit"]:
        rows["Does not fit"] = report["why_no_fit"]
    return "".join(f"{name:<18}{value}\n" for name, value in rows.items())
