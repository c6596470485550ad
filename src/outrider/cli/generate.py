"""`outrider generate`: one prompt, or a file of them as a batch job."""

import json
import sys
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from outrider.cli import terminal
from outrider.cli.flags import Flags, Model, Raw, System, with_shared_flags
from outrider.cli.startup import Ray, RayCpus, load_weights, open_for, open_llm_engine, ray_request, run_job
from outrider.cli.terminal import DEFAULT_LIMIT_NOTE, DEFAULT_MAX_TOKENS, fills_context, speed_line, stream_answer
from outrider.cluster.connection import ClusterRequest
from outrider.config import EngineOptions, SamplingParams
from outrider.jobs.batch_job import BatchJob, Journal, OrderedLines, Sink, check_output, needs_record, to_record
from outrider.jobs.manifest import describe_run
from outrider.jobs.prompts import Template
from outrider.text.prompt_files import read_prompts

if TYPE_CHECKING:
    from outrider.llm.llm_engine import LLMEngine


@with_shared_flags()
def generate(
    model: Model,
    prompt: Annotated[str | None, typer.Argument(metavar="PROMPT", help="The prompt; - reads standard input.")] = None,
    *,
    prompts: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Answer each prompt of a text, JSON, CSV or TSV file.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write those answers here. An interrupted run then resumes.")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace another run's results in --output.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Write a JSON line, not streaming text.")] = False,
    images: Annotated[
        list[str] | None, typer.Option("--image", metavar="FILE", help="An image to show with the prompt. May repeat.")
    ] = None,
    raw: Raw = False,
    system: System = None,
    ray: Ray = None,
    ray_cpus: RayCpus = None,
    flags: Flags,
) -> None:
    """Answer a prompt, or a file of prompts.

    Decoding is greedy unless --temperature is given, and stops at 1,024 tokens unless --max-tokens is.
    """
    options, params = flags.engine_options(model), flags.sampling_params(default_max_tokens=DEFAULT_MAX_TOKENS)
    template, limit_is_default = Template(raw=raw, system=system), "max_tokens" not in flags.given
    if output is not None and prompts is None:
        raise ValueError("--output takes the answers to --prompts; for one prompt, redirect standard output")
    if output == Path("-"):
        output = None
    if overwrite and output is None:
        raise ValueError("--overwrite applies to the file of --output; give one, or leave --overwrite out")
    if images and (prompts is not None or raw):
        other = "--raw" if raw else "--prompts, whose rows may hold images in their messages"
        raise ValueError(f"--image goes with one prompt in the chat template, and not with {other}; leave one out")
    if ray is not None and prompts is None:
        raise ValueError("--ray shares the rows of --prompts among engines; for one prompt, leave it out")
    cluster = ray_request(ray, ray_cpus, flags)
    if prompt is not None and prompts is None:
        text = _read_stdin(keep_ending=raw) if prompt == "-" else prompt
        _answer_one(options, params, template, text, images or [], as_json or needs_record(params), limit_is_default)
    elif prompts is not None and prompt is None:
        _answer_file(options, params, template, prompts, output, overwrite, limit_is_default, cluster)
    else:
        raise ValueError('give either a prompt, as in: outrider generate MODEL "Hello", or --prompts FILE')


def _read_stdin(*, keep_ending: bool) -> str:
    try:
        text = sys.stdin.buffer.read().decode("utf-8-sig") if sys.stdin else ""
    except UnicodeDecodeError:
        raise ValueError("standard input is not valid UTF-8; convert it") from None
    return text if keep_ending else text.rstrip("\r\n")


def _image_parts(sources: list[str]) -> list[dict[str, Any]]:
    if not sources:
        return []
    from outrider.text.images import open_image

    return [{"type": "image", "image": open_image(source, f"--image {source[:80]}")} for source in sources]


def _note_missing_template(llm: "LLMEngine", template: Template) -> None:
    if not template.raw and not template.applies_to(llm):
        terminal.note("This model has no chat template, so it continues the text.", terminal.DIM)


def _answer_one(
    options: EngineOptions,
    params: SamplingParams,
    template: Template,
    text: str,
    images: list[str],
    as_json: bool,
    limit_is_default: bool,
) -> None:
    if not (text if template.raw else text.strip()):
        raise ValueError("the prompt is empty; give some text")
    parts = _image_parts(images)
    llm = open_llm_engine(options)
    if parts and not llm.loader.takes_images:
        raise ValueError(f"--image needs a vision-language model, and {options.model!r} takes only text; leave it out")
    message = {"role": "user", "content": [*parts, {"type": "text", "text": text}]}
    generation = template.prepare(llm, [message] if parts else text, params)
    _note_missing_template(llm, template)
    load_weights(llm)
    if as_json:
        for _ in llm.run([generation]):
            pass
    else:
        stream_answer(llm, generation)
    result = generation.result()
    if as_json:
        terminal.write(json.dumps(to_record(0, result)) + "\n")
    if any(fills_context(llm, generation, output) for output in result.outputs):
        terminal.note(f"Stopped at the context limit of {llm.max_model_len:,} tokens.")
    elif limit_is_default and any(output.finish_reason == "length" for output in result.outputs):
        terminal.note(DEFAULT_LIMIT_NOTE)
    terminal.note(speed_line(result.outputs), terminal.DIM)


def _answer_file(
    options: EngineOptions,
    params: SamplingParams,
    template: Template,
    prompts: Path,
    output: Path | None,
    overwrite: bool,
    limit_is_default: bool,
    cluster: ClusterRequest | None,
) -> None:
    rows = read_prompts(prompts)
    if output is not None:
        check_output(output, prompts)
    llm = open_for(cluster, options)
    job = BatchJob(llm, prompts, rows, template, params)
    _note_missing_template(llm, template)
    with ExitStack() as stack:
        if output is None:
            sink: Sink = stack.enter_context(closing(OrderedLines(terminal.write)))
            advice = "With --output, a run can be resumed."
        else:
            run = describe_run(llm, rows, template, params, job.image_digests)
            sink = journal = stack.enter_context(closing(Journal(output, run, len(rows), overwrite=overwrite)))
            advice = f"They are kept in {journal.path}, and the same command resumes."
            if journal.is_complete:
                terminal.note(f"{output} already holds these answers; --overwrite generates them again.")
                return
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
    _summarise(job, limit_is_default)


def _summarise(job: BatchJob, limit_is_default: bool) -> None:
    totals = job.totals
    if totals.num_at_context_limit:
        terminal.note(f"{terminal.counted(totals.num_at_context_limit, 'answer')} stopped at the context limit.")
    if totals.num_at_max_tokens and limit_is_default:
        terminal.note(f"{terminal.counted(totals.num_at_max_tokens, 'answer')}: {DEFAULT_LIMIT_NOTE}")
    parts = [terminal.counted(totals.num_answers, "answer"), terminal.counted(totals.num_tokens, "token")]
    if totals.num_answers:
        parts.append(f"{totals.num_tokens / totals.seconds:.1f} tokens/s")
    if totals.num_steps:
        parts.append(f"{(totals.num_tokens - totals.num_answers) / totals.num_steps:.2f} tokens/step")
    terminal.note(", ".join(parts), terminal.DIM)
