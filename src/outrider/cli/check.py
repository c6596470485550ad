"""`outrider check`"""

import json
from pathlib import Path
from typing import Annotated

import typer

from outrider.cli import terminal
from outrider.cli.check_report import format_report
from outrider.cli.flags import Flags, Model, Raw, System, with_shared_flags
from outrider.cli.startup import load_weights, open_runner
from outrider.config import EngineOptions
from outrider.jobs.bench.prompts import built_in_rows
from outrider.jobs.prompts import Template
from outrider.text.prompt_files import read_prompts

_DEFAULT_MAX_TOKENS, _DEFAULT_PROMPTS, _DEFAULT_CHAIN = 64, 6, 5
_LEAST_TOKENS = 3  # the first comes from the prefill, and the last is never a draft
_UNUSED = ("n", "logprobs", "prompt_logprobs", "trace", "speculate", "cache_salt", "prediction")


@with_shared_flags(without=(*_UNUSED, "speculative_token_tree"))
def check(
    model: Model,
    *,
    prompts: Annotated[Path | None, typer.Option(metavar="FILE", help="Use these, not the built-in prompts.")] = None,
    limit: Annotated[int, typer.Option(metavar="N", min=1, help="Use the first N prompts.")] = _DEFAULT_PROMPTS,
    diagnose: Annotated[
        bool, typer.Option("--diagnose", help="Try the usual causes even if acceptance is not low.")
    ] = False,
    no_speed: Annotated[bool, typer.Option("--no-speed", help="Skip the timing.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Write the report as JSON.")] = False,
    raw: Raw = False,
    system: System = None,
    flags: Flags,
) -> None:
    """Tell whether a drafter fits, is accepted, and pays.

    Each --drafter is checked on its own, with answers of 64 tokens unless --max-tokens is given. Acceptance is counted
    on a chain of 5, or of --num-speculative-tokens. If it is low, the usual causes are tried.
    """
    options, params = flags.engine_options(model), flags.sampling_params(default_max_tokens=_DEFAULT_MAX_TOKENS)
    if not (options.speculation.drafters and flags.given.keys() & {"drafter", "speculative_config"}):
        raise ValueError("there is no drafter to check; give --drafter a Hub id, a folder, lookup, ngram or suffix")
    if params.max_tokens is not None and params.max_tokens < _LEAST_TOKENS:
        raise ValueError(f"--max-tokens {params.max_tokens} leaves no room for a draft; raise it")
    chain, template = _chain(options), Template(raw=raw, system=system)
    rows = (built_in_rows() if prompts is None else read_prompts(prompts))[:limit]
    runner = open_runner(options)
    from outrider.jobs.check.job import Check
    from outrider.llm.progress import progress_bar

    job = Check(runner, prompts or "the built-in prompts", rows, template, params, chain)
    load_weights(job.plain)
    report = job.run(progress_bar, diagnose=diagnose, speed=not no_speed)
    terminal.write((json.dumps(report, indent=2) if as_json else format_report(report)) + "\n")


def _chain(options: EngineOptions) -> int:
    shape = options.speculation.shape
    if shape is None:
        if options.max_num_batched_tokens < 2:
            raise ValueError("--max-num-batched-tokens 1 leaves no row for a draft; raise it")
        return min(_DEFAULT_CHAIN, options.max_num_batched_tokens - 1)
    if any(any(path) for path in shape):
        raise ValueError("acceptance is counted on a chain; leave speculative_token_tree out of --speculative-config")
    return len(shape)
