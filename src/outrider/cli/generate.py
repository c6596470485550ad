"""`outrider generate`: one prompt, or a file of them as a batch job."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from outrider.cli import terminal
from outrider.cli.answers import AnswerPrinter, cut_off_note, default_limit_note, fills_context, with_room_for_reasoning
from outrider.cli.flags import (
    ChatTemplateKwargs,
    Encoding,
    Flags,
    Model,
    NoThink,
    Raw,
    System,
    check_encoding_applies,
    with_shared_flags,
)
from outrider.cli.generate_batch import OUTPUT_FORMATS, BatchFiles, answer_file
from outrider.cli.prompt_input import note_unread_input, read_prompt
from outrider.cli.startup import Ray, RayCpus, load_weights, note_missing_template, open_llm_engine, ray_request
from outrider.cli.terminal import DEFAULT_MAX_TOKENS, speed_line
from outrider.config import EngineOptions, SamplingParams, checks
from outrider.jobs.batch_job import needs_record, to_record
from outrider.jobs.prompts import Template


@with_shared_flags()
def generate(
    model: Model,
    prompt: Annotated[str | None, typer.Argument(metavar="PROMPT", help="The prompt; - reads standard input.")] = None,
    *,
    files: Annotated[
        list[str] | None,
        typer.Option("--file", metavar="FILE", help="Text to send with the prompt; - is standard input. May repeat."),
    ] = None,
    prompts: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Answer each prompt of a text, JSON, CSV or TSV file.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write those answers here. An interrupted run then resumes.")
    ] = None,
    output_format: Annotated[
        str | None, typer.Option(metavar="jsonl|csv", help="Write them as JSON Lines (the default), or as a table.")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace another run's results in --output.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Write a JSON line, not streaming text.")] = False,
    images: Annotated[
        list[str] | None, typer.Option("--image", metavar="FILE", help="An image to show with the prompt. May repeat.")
    ] = None,
    raw: Raw = False,
    system: System = None,
    no_think: NoThink = False,
    chat_template_kwargs: ChatTemplateKwargs = None,
    encoding: Encoding = None,
    ray: Ray = None,
    ray_cpus: RayCpus = None,
    flags: Flags,
) -> None:
    """Answer a prompt, or a file of prompts.

    Decoding is greedy unless --temperature is given, and stops at 1,024 tokens unless --max-tokens is. A model that
    reasons first gets 16,384.
    """
    options, params = flags.engine_options(model), flags.sampling_params(default_max_tokens=DEFAULT_MAX_TOKENS)
    template, limit_is_default = (
        Template.from_flags(raw, system, no_think, chat_template_kwargs),
        "max_tokens" not in flags.given,
    )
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
    if output_format is not None:
        checks.choice("--output-format", output_format, OUTPUT_FORMATS)
        if prompts is None or (as_json and output_format != "jsonl"):
            raise ValueError("--output-format applies to the answers to --prompts, without --json; leave it out")
    if files and prompts is not None:
        raise ValueError("--file goes with one prompt, and not with --prompts; leave one of them out")
    check_encoding_applies(encoding, prompts or files or prompt == "-")
    if (prompt is not None or files) and prompts is None:
        text = read_prompt(prompt, files or [], encoding, raw=raw)
        note_unread_input([prompt if prompt == "-" else None, *(files or ()), *(images or ())])
        _answer_one(options, params, template, text, images or [], as_json or needs_record(params), limit_is_default)
    elif prompts is not None and prompt is None:
        source = Path("/dev/stdin") if prompts == Path("-") else prompts
        batch = BatchFiles(source, encoding, output, output_format, overwrite)
        answer_file(options, params, template, batch, limit_is_default, cluster)
    else:
        raise ValueError(
            'give either a prompt, as in: outrider generate MODEL "Hello", or --prompts FILE; '
            "the prompt - reads standard input"
        )


def _image_parts(sources: list[str]) -> list[dict[str, Any]]:
    if not sources:
        return []
    from outrider.text.images import open_image

    return [{"type": "image", "image": open_image(source, f"--image {source[:80]}")} for source in sources]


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
    template.check(llm)
    reader = template.reader(llm)
    params = with_room_for_reasoning(llm, template, reader, params) if limit_is_default else params
    printer = AnswerPrinter(reader, params)
    generation = template.prepare(llm, [message] if parts else text, params if as_json else printer.params)
    note_missing_template(llm, template)
    llm.grow_cache_on_demand([generation])
    load_weights(llm, reader.format)
    if as_json:
        for _ in llm.run([generation]):
            pass
    else:
        printer.stream(llm, generation)
    result = generation.result()
    if as_json:
        terminal.write(json.dumps(to_record(0, result)) + "\n")
    if note := cut_off_note(llm, reader, generation):
        terminal.note(note)
    elif any(fills_context(llm, generation, output) for output in result.outputs):
        terminal.note(f"Stopped at the context limit of {llm.max_model_len:,} tokens.")
    elif limit_is_default and any(output.finish_reason == "length" for output in result.outputs):
        terminal.note(default_limit_note(params))
    terminal.note(speed_line(result.outputs), terminal.DIM)
