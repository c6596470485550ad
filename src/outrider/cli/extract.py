"""`outrider extract`"""

from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from outrider.cli import terminal
from outrider.cli.flags import ChatTemplateKwargs, Encoding, Flags, Model, NoThink, Raw, System, with_shared_flags
from outrider.cli.startup import Ray, RayCpus, open_for, ray_request, run_job
from outrider.cli.terminal import DEFAULT_MAX_TOKENS
from outrider.jobs.prompts import Template
from outrider.text.prompt_files import read_prompts

if TYPE_CHECKING:
    from outrider.jobs.extract_folder import ExtractFolder
    from outrider.jobs.extract_job import ExtractJob, ExtractTotals

_NOT_STORED = ("n", "logprobs", "prompt_logprobs", "trace", "skip_special_tokens", "include_stop_str_in_output")
_MOST_NAMED = 5


@with_shared_flags(without=_NOT_STORED)
def extract(
    model: Model,
    *,
    prompts: Annotated[
        Path, typer.Option(metavar="FILE", help="Conversations, or prompts to answer: text, JSON, CSV or TSV.")
    ],
    output: Annotated[Path, typer.Option(metavar="DIR", help="The folder to write. An interrupted run resumes.")],
    layers: Annotated[
        str | None,
        typer.Option(
            metavar="IDS", help="Id k is the stream entering layer k. For n layers: 2,n/2,n-3,n. n is always added."
        ),
    ] = None,
    regenerate: Annotated[
        bool, typer.Option("--regenerate", help="Replace each conversation's last answer with the model's own.")
    ] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an earlier extraction in --output.")] = False,
    raw: Raw = False,
    system: System = None,
    no_think: NoThink = False,
    chat_template_kwargs: ChatTemplateKwargs = None,
    encoding: Encoding = None,
    ray: Ray = None,
    ray_cpus: RayCpus = None,
    flags: Flags,
) -> None:
    """Write hidden states in the layout that speculators trains from.

    Conversations with assistant turns are taken as they are. The model answers other prompts first: greedily unless
    --temperature is given, and up to 1,024 tokens unless --max-tokens is.
    """
    options, params = flags.engine_options(model), flags.sampling_params(default_max_tokens=DEFAULT_MAX_TOKENS)
    template, layer_ids = Template.from_flags(raw, system, no_think, chat_template_kwargs), _layer_ids(layers)
    cluster = ray_request(ray, ray_cpus, flags)
    rows = read_prompts(prompts, keep_answers=not regenerate, encoding=encoding)
    llm = open_for(cluster, options)
    template.check(llm)
    from outrider.jobs.extract_job import ExtractJob
    from outrider.llm import progress_bar

    job = ExtractJob(llm, prompts, rows, template, params, layers=layer_ids, regenerate=regenerate)
    del rows
    _note_plan(job, llm.max_model_len)
    with closing(job.open_folder(output, overwrite=overwrite)) as folder:
        with progress_bar("Checking") as progress:
            folder.check_shards(len(job.plan.samples), progress)
        try:
            if len(folder.done) < len(job.plan.samples):
                _check_space(job, folder)
                run_job(cluster, llm, partial(job.run, folder), folder.done, len(job.plan.samples), "Extracting")
            totals = job.finish(folder)
        except KeyboardInterrupt:
            terminal.note(f"Interrupted. {_kept(job, folder)}")
            raise
        except OSError as error:
            cause = f"{error.filename}: {error.strerror}" if error.filename else error.strerror or error
            raise OSError(f"cannot finish {output} ({cause}). {_kept(job, folder)}") from None
    _summarise(job, output, totals)


def _layer_ids(text: str | None) -> list[int] | None:
    if text is None:
        return None
    try:
        layers = [int(word) for word in text.strip("[] ").split(",")]
    except ValueError:
        raise ValueError(f"--layers takes layer ids, as in 2,15,27,30, not {text!r}") from None
    if len(set(layers)) < len(layers):
        raise ValueError(f"--layers names a layer twice in {text!r}; list each id once")
    return layers


def _note_plan(job: "ExtractJob", max_model_len: int) -> None:
    for lines, fate in ((job.plan.cut_lines, "Cut"), (job.plan.skipped_lines, "Skipped, with no answer")):
        if lines:
            named = ", ".join(map(str, lines[:_MOST_NAMED])) + (", ..." if lines[_MOST_NAMED:] else "")
            terminal.note(
                f"{fate} at the context limit of {max_model_len:,} tokens: "
                f"{terminal.counted(len(lines), 'conversation')} (line {named})."
            )


def _check_space(job: "ExtractJob", folder: "ExtractFolder") -> None:
    (least, most), free, num_rows = job.bytes_to_write(folder), folder.free_bytes(), len(job.plan.samples)
    if folder.done:
        terminal.note(f"Resuming: {len(folder.done):,} of {num_rows:,} rows are already extracted.")
    size = _size(least) if least == most else f"{_size(least)} to {_size(most)}, by the answers' length"
    terminal.note(
        f"{terminal.counted(num_rows - len(folder.done), 'row')} at layers {','.join(map(str, job.layers))}, "
        f"{job.token_bytes:,} bytes a token: {size}. {_size(free)} is free."
    )
    if least > free:
        raise ValueError(
            f"the states need at least {_size(least)}, but {folder.path} has {_size(free)} free; free some space, "
            "use fewer rows or layers, or run outrider train, which needs no extraction"
        )
    if most > free:
        terminal.note("Long answers would fill the disk. The run would then stop, and could be resumed.")


def _kept(job: "ExtractJob", folder: "ExtractFolder") -> str:
    return f"{len(folder.done):,} of {len(job.plan.samples):,} rows are kept, and the same command resumes."


def _summarise(job: "ExtractJob", output: Path, totals: "ExtractTotals") -> None:
    if totals.num_unfinished_answers:
        terminal.note(f"{terminal.counted(totals.num_unfinished_answers, 'answer')} stopped at a length limit.")
    terminal.note(
        f"{output} holds {terminal.counted(len(job.plan.samples) - len(job.failures), 'row')}: "
        f"{terminal.counted(totals.num_tokens, 'token')}, {totals.num_answer_tokens:,} of them in answers."
    )
    if job.failures:
        named = "\n".join(job.failures[row] for row in sorted(job.failures)[:_MOST_NAMED])
        raise ValueError(f"{terminal.counted(len(job.failures), 'row')} failed, and the others are kept:\n{named}")


def _size(num_bytes: int) -> str:
    unit, scale = ("GB", 1e9) if num_bytes >= 1e9 else ("MB", 1e6) if num_bytes >= 1e6 else ("kB", 1e3)
    return f"{num_bytes / scale:,.1f} {unit}"
