"""`outrider generate --prompts`: running the batch job, and saying what became of it."""

import sys
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from outrider.cli import terminal
from outrider.cli.answers import CUT_OFF_REMEDY, default_limit_note, with_room_for_reasoning
from outrider.cli.startup import note_missing_template, open_for, run_job
from outrider.cluster.connection import ClusterRequest
from outrider.config import EngineOptions, SamplingParams
from outrider.jobs.answer_formats import AnswerFormat, CsvFormat, JsonLinesFormat
from outrider.jobs.batch_job import BatchJob, OrderedLines, Sink
from outrider.jobs.journal import Journal, check_output, holds_run
from outrider.jobs.manifest import describe_run
from outrider.jobs.prompts import Template
from outrider.jobs.reasoning import ReasoningReader
from outrider.text.prompt_files import PromptRow, read_prompts
from outrider.text.prompt_settings import TEMPLATE_KWARGS

OUTPUT_FORMATS = ("jsonl", "csv")

_TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".xls")
_NOT_IN_TABLES = ("logprobs", "prompt_logprobs", "trace")
_EFFORT = {"reasoning_effort", "enable_thinking"}


@dataclass(frozen=True)
class BatchFiles:
    """The flags that say what a batch reads and writes."""

    prompts: Path
    encoding: str | None
    output: Path | None
    output_format: str | None
    overwrite: bool


def answer_file(
    options: EngineOptions,
    params: SamplingParams,
    template: Template,
    files: BatchFiles,
    limit_is_default: bool,
    cluster: ClusterRequest | None,
) -> None:
    rows, output = read_prompts(files.prompts, keep_fields=True, encoding=files.encoding), files.output
    if output is not None:
        check_output(output, files.prompts)
    _check_format(files, rows, params)
    llm = open_for(cluster, options)
    template.check(llm)
    reader = template.reader(llm)
    longer = with_room_for_reasoning(llm, template, reader, params) if limit_is_default else params
    job = BatchJob(llm, files.prompts, rows, template, longer, reader)
    describe = partial(describe_run, llm, rows, template, images=job.image_digests)
    # A run that was stored with the default length of a model that does not reason goes on with that length.
    if longer != params and output is not None and holds_run(output, describe(params), finished=not files.overwrite):
        job = BatchJob(llm, files.prompts, rows, template, params, reader)
    note_missing_template(llm, template)
    _note_settings(rows, params)
    _note_unread_variables(rows, reader)
    form = _answer_format(files, rows, job, reader)
    with ExitStack() as stack:
        try:
            if output is None:
                sink: Sink = stack.enter_context(closing(OrderedLines(terminal.write, form)))
                advice = "With --output, a run can be resumed."
            else:
                journal = Journal(output, describe(job.params), len(rows), overwrite=files.overwrite, form=form)
                sink = stack.enter_context(closing(journal))
                advice = f"They are kept in {journal.path}, and the same command resumes."
                if journal.is_complete:
                    terminal.note(f"{output} already holds these answers; --overwrite generates them again.")
                    return
        except OSError as error:
            raise OSError(f"cannot start {output} ({error.strerror}); remove the cause, and run it again") from None
        if sink.done:
            terminal.note(f"Resuming: {len(sink.done):,} of {len(rows):,} prompts are already answered.")
        try:
            if len(sink.done) < len(rows):
                # On a terminal the answers themselves show progress, and a bar would be drawn over them.
                show_bar = output is not None or not sys.stdout.isatty()
                run_job(cluster, llm, partial(job.run, sink), sink.done, len(rows), "Generating", show_bar=show_bar)
            sink.finish()
        except KeyboardInterrupt:
            terminal.note(f"Interrupted with {len(sink.done):,} of {len(rows):,} prompts answered. {advice}")
            raise
        except OSError as error:
            if output is None:
                raise
            kept = f"{len(sink.done):,} of {len(rows):,} prompts are answered. {advice}"
            kept = kept if sink.done else "No prompt is answered yet; the same command starts again."
            raise OSError(f"cannot finish {output} ({terminal.cause_of(error)}). {kept}") from None
    _summarise(job, limit_is_default and not any("max_tokens" in row.settings for row in rows))


def _check_format(files: BatchFiles, rows: list[PromptRow], params: SamplingParams) -> None:
    if files.output_format is None and files.output is not None and files.output.suffix.lower() in _TABLE_SUFFIXES:
        terminal.note(f"outrider: warning: {files.output} will hold JSON Lines; --output-format csv writes a table")
    if files.output_format != "csv":
        return
    for name in _NOT_IN_TABLES:
        values = (getattr(params, name), *(row.settings.get(name) for row in rows))
        if any(value is not None and value is not False for value in values):
            raise ValueError(f"--output-format csv has no column for {name}; leave one of them out")


def _note_settings(rows: list[PromptRow], params: SamplingParams) -> None:
    if own := [row.settings for row in rows if row.settings]:
        names = ", ".join(sorted({name for settings in own for name in settings}))
        terminal.note(f"Own settings replace the flags in {terminal.counted(len(own), 'row')}: {names}.", terminal.DIM)
    filters = {"top_p": (0, 1), "top_k": (-1, 0, 1), "min_p": (0,)}  # These values ask for nothing that greedy lacks.
    for row in rows if not params.temperature else ():
        for name in () if "temperature" in row.settings else filters:
            if row.settings.get(name, 0) not in filters[name]:
                terminal.note(
                    f"outrider: warning: line {row.line} sets {name}, which has no effect while decoding is greedy; "
                    "add --temperature, or a temperature to the row"
                )
                return


def _note_unread_variables(rows: list[PromptRow], reader: ReasoningReader) -> None:
    names = {name for row in rows for name in row.settings.get(TEMPLATE_KWARGS, ())}
    unread = {name for name in names if not reader.format.template_reads(name)}
    if not names.isdisjoint(_EFFORT - unread):  # A row's reasoning_effort sets both, and either will do.
        unread -= _EFFORT
    if unread:
        terminal.note(f"outrider: warning: the chat template ignores the rows' {', '.join(sorted(unread))}")


def _answer_format(files: BatchFiles, rows: list[PromptRow], job: BatchJob, reader: ReasoningReader) -> AnswerFormat:
    if files.output_format != "csv":
        return JsonLinesFormat(rows)
    has_choices = any(row.settings.get("n", job.params.n) > 1 for row in rows)
    return CsvFormat(rows, job.split if reader.reasons else None, has_choices=has_choices)


def _summarise(job: BatchJob, limit_is_default: bool) -> None:
    totals = job.totals
    if totals.num_at_context_limit:
        terminal.note(f"{terminal.counted(totals.num_at_context_limit, 'answer')} stopped at the context limit.")
    if totals.num_at_max_tokens and limit_is_default:
        terminal.note(f"{terminal.counted(totals.num_at_max_tokens, 'answer')}: {default_limit_note(job.params)}")
    if totals.num_in_reasoning:
        stopped = terminal.counted(totals.num_in_reasoning, "answer")
        terminal.note(f"{stopped} stopped during reasoning, with nothing after it; {CUT_OFF_REMEDY}")
    parts = [terminal.counted(totals.num_answers, "answer"), terminal.counted(totals.num_tokens, "token")]
    if totals.num_answers:
        parts.append(f"{totals.num_tokens / totals.seconds:.1f} tokens/s")
    if totals.num_steps:
        parts.append(f"{(totals.num_tokens - totals.num_answers) / totals.num_steps:.2f} tokens/step")
    terminal.note(", ".join(parts), terminal.DIM)
