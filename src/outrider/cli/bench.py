"""`outrider bench`, and its report as text."""

from pathlib import Path
from typing import Annotated, Any

import typer

from outrider.cli import terminal
from outrider.cli.flags import (
    SAMPLING_FLAGS,
    ChatTemplateKwargs,
    Encoding,
    Flags,
    Model,
    NoThink,
    Raw,
    System,
    check_encoding_applies,
    flag_name,
    with_shared_flags,
)
from outrider.cli.startup import load_weights, open_llm_engine
from outrider.cli.terminal import counted, number, sampling_of, table
from outrider.config import EngineOptions, SamplingParams
from outrider.jobs.bench.dataset import built_in_rows
from outrider.jobs.bench.figures import check_plot, write_plot
from outrider.jobs.prompts import Template
from outrider.text.prompt_files import read_prompts

_DEFAULT_MAX_TOKENS = 128
_DRAFTING = ("drafter", "num_speculative_tokens", "speculative_token_tree", "speculative_config")

_HEADINGS = (
    ("", "", "plain", "speculative", "", "95%", "tokens", "rows", "first token", "same"),
    ("task", "prompts", "tokens/s", "tokens/s", "ratio", "interval", "a step", "a step", "plain, spec.", "tokens"),
)
_FIRST_TOKEN_COLUMN = 8


@with_shared_flags(without=("n", "logprobs", "prompt_logprobs", "trace", "speculate", "cache_salt"))
def bench(
    model: Model,
    *,
    prompts: Annotated[Path | None, typer.Option(metavar="FILE", help="Use these, not the built-in prompts.")] = None,
    limit: Annotated[int | None, typer.Option(metavar="N", min=1, help="Use only the first N prompts.")] = None,
    concurrency: Annotated[int | None, typer.Option(metavar="N", min=1, help="Run N requests at once.")] = None,
    share_prefill: Annotated[
        bool, typer.Option("--share-prefill", help="Prefill each prompt once, and report no first-token times.")
    ] = False,
    row_costs: Annotated[
        bool, typer.Option("--row-costs", help="Instead, time a pass of 1 to 32 rows at 500 tokens of context.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Write the report as JSON.")] = False,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Also draw a .png, .svg or .pdf chart.")] = None,
    raw: Raw = False,
    system: System = None,
    no_think: NoThink = False,
    chat_template_kwargs: ChatTemplateKwargs = None,
    encoding: Encoding = None,
    flags: Flags,
) -> None:
    """Measure plain against speculative decoding.

    The two take turns on each prompt, for 128 new tokens unless --max-tokens is given. The exit status is 1 if their
    tokens differ, except on a GPU without --batch-invariant.
    """
    check_encoding_applies(encoding, prompts)
    if plot is not None:
        check_plot(plot, prompts)
    if row_costs:
        own = {"prompts": prompts, "limit": limit, "concurrency": concurrency, "system": system}
        own |= {"share_prefill": share_prefill or None, "raw": raw or None}
        own |= {"no_think": no_think or None, "chat_template_kwargs": chat_template_kwargs}
        given = [name for name, value in own.items() if value is not None]
        if unused := given + [name for name in flags.given if name in (*SAMPLING_FLAGS, *_DRAFTING)]:
            raise ValueError(f"--row-costs generates no text, so {flag_name(unused[0])} does not apply; leave it out")
        report = _row_costs(flags.engine_options(model, drafter="none"))
    else:
        options, params = flags.engine_options(model), flags.sampling_params(default_max_tokens=_DEFAULT_MAX_TOKENS)
        template = Template.from_flags(raw, system, no_think, chat_template_kwargs)
        report = _compare(options, params, template, prompts, encoding, limit, concurrency or 1, share_prefill)
    terminal.write_report(report, as_json, format_report)
    if plot is not None:
        write_plot(report, plot)
    if differing := [str(prompt["line"]) for prompt in report.get("prompts", ()) if not prompt["identical"]]:
        terminal.note(f"outrider: speculation changed the tokens of the prompts at lines {', '.join(differing)}")
        if not report.get("gpu") or options.batch_invariant:
            raise typer.Exit(1)
        terminal.note("On a GPU, rounding can tip a near tie unless --batch-invariant is given.")


def _row_costs(options: EngineOptions) -> dict[str, Any]:
    llm = open_llm_engine(options)
    from outrider.jobs.bench.machine import check_row_costs, measure_row_costs
    from outrider.llm import progress_bar

    check_row_costs(llm)
    load_weights(llm)
    with progress_bar("Measuring") as progress:
        return measure_row_costs(llm, progress)


def _compare(
    options: EngineOptions,
    params: SamplingParams,
    template: Template,
    prompts: Path | None,
    encoding: str | None,
    limit: int | None,
    concurrency: int,
    share_prefill: bool,
) -> dict[str, Any]:
    _check_comparison(options, params, concurrency, share_prefill)
    rows = (built_in_rows() if prompts is None else read_prompts(prompts, encoding=encoding))[:limit]
    llm = open_llm_engine(options)
    template.check(llm)
    from outrider.jobs.bench.comparison import Comparison
    from outrider.llm import progress_bar

    source = prompts or "the built-in prompts"
    job = Comparison(llm, source, rows, template, params, concurrency=concurrency, share_prefill=share_prefill)
    if job.num_duplicates:
        terminal.note(f"Dropped {counted(job.num_duplicates, 'duplicate prompt')}.")
    if job.num_left_over:
        terminal.note(f"Dropped the last {counted(job.num_left_over, 'prompt')}, too few to fill a group.")
    load_weights(llm)
    with progress_bar("Measuring") as progress:
        return job.run(progress)


def _check_comparison(options: EngineOptions, params: SamplingParams, concurrency: int, share_prefill: bool) -> None:
    if params.max_tokens == 1:
        raise ValueError("--max-tokens 1 leaves no decoding to measure; raise it")
    for name in ("max_num_seqs", "max_num_batched_tokens"):
        if concurrency > getattr(options, name):
            raise ValueError(f"--concurrency {concurrency} is above {flag_name(name)}; lower it, or raise that")
    if share_prefill and not options.enable_prefix_caching:
        raise ValueError("--share-prefill needs the prefix cache; leave --no-enable-prefix-caching out")
    if share_prefill and concurrency > 1:
        raise ValueError(
            "--concurrency times whole groups, prefill included, so --share-prefill would favour the second side; "
            "leave one of them out"
        )


def format_report(report: dict[str, Any]) -> str:
    processor = report.get("gpu") or f"{report['cpu']}, {counted(report['threads'], 'thread')}"
    lines = [
        f"{report['model']}, {report['weight_type']} weights",
        f"{processor}, {report['kernels']} kernels",
        *(_row_cost_lines(report) if report["kind"] == "row_costs" else _comparison(report)),
    ]
    if bandwidth := report["memory_bytes_per_second"]:
        share = report.get("plain_bandwidth_share")
        reached = f", of which plain decoding reaches {share:.0%}" if share else ""
        lines.append(f"Memory bandwidth: {bandwidth / 1e9:.1f} GB/s{reached}")
    on_gpu = f", and {peak / 1e9:.2f} GB on the GPU" if (peak := report.get("peak_gpu_bytes")) else ""
    return "\n".join([*lines, f"Peak memory: {report['peak_rss_bytes'] / 1e9:.2f} GB{on_gpu}"])


def _row_cost_lines(report: dict[str, Any]) -> list[str]:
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
    waits = [plain["first_token_seconds"], speculative["first_token_seconds"]]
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
