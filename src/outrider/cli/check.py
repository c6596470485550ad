"""`outrider check`, and its report as text."""

from pathlib import Path
from typing import Annotated, Any

import typer

from outrider.cli import terminal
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
from outrider.cli.startup import load_weights, open_llm_engine
from outrider.cli.terminal import counted, number, sampling_of, table
from outrider.config import EngineOptions
from outrider.jobs.bench.dataset import built_in_rows
from outrider.jobs.prompts import Template
from outrider.text.prompt_files import read_prompts

_DEFAULT_MAX_TOKENS, _DEFAULT_PROMPTS, _DEFAULT_CHAIN = 64, 6, 5
_LEAST_TOKENS = 3  # the first comes from the prefill, and the last is never a draft
_UNUSED = ("n", "logprobs", "prompt_logprobs", "trace", "speculate", "cache_salt", "prediction")

_KINDS = {
    "eagle": "EAGLE head",
    "eagle3": "EAGLE-3 head",
    "dflash": "DFlash head",
    "draft_model": "draft model",
    "mtp": "MTP layers",
    "assistant": "Gemma 4 assistant",
}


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
    no_think: NoThink = False,
    chat_template_kwargs: ChatTemplateKwargs = None,
    encoding: Encoding = None,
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
    chain, template = _chain(options), Template.from_flags(raw, system, no_think, chat_template_kwargs)
    check_encoding_applies(encoding, prompts)
    rows = (built_in_rows() if prompts is None else read_prompts(prompts, encoding=encoding))[:limit]
    llm = open_llm_engine(options)
    template.check(llm)
    from outrider.jobs.check.job import CheckJob
    from outrider.llm import progress_bar

    job = CheckJob(llm, prompts or "the built-in prompts", rows, template, params, chain)
    if job.num_duplicates:
        terminal.note(f"Dropped {counted(job.num_duplicates, 'duplicate prompt')}.")
    load_weights(job.plain)
    report = job.run(progress_bar, diagnose=diagnose, speed=not no_speed)
    terminal.write_report(report, as_json, format_report)


def _chain(options: EngineOptions) -> int:
    shape = options.speculation.shape
    if shape is None:
        if options.max_num_batched_tokens < 2:
            raise ValueError("--max-num-batched-tokens 1 leaves no row for a draft; raise it")
        return min(_DEFAULT_CHAIN, options.max_num_batched_tokens - 1)
    if any(any(path) for path in shape):
        raise ValueError("acceptance is counted on a chain; leave speculative_token_tree out of --speculative-config")
    return len(shape)


def format_report(report: dict[str, Any]) -> str:
    lines = [
        f"{report['model']}, {report['weight_type']} weights",
        f"{counted(report['num_prompts'], 'prompt')}, {sampling_of(report)}",
    ]
    for drafter in report["drafters"]:
        body = [*_fit(drafter, report["target"]), "", *_acceptance(drafter["acceptance"]), *_diagnosis(drafter)]
        lines += ["", f"Drafter {drafter['name']}: {drafter['verdict']}", *(f"  {line}".rstrip() for line in body)]
    if report["speed"]:
        lines += ["", *_speed(report["speed"]), "", f"Recommendation: {report['recommendation']['text']}."]
    return "\n".join(lines)


def _fit(drafter: dict[str, Any], target: dict[str, Any]) -> list[str]:
    fit = drafter["fit"]
    if fit["kind"] not in _KINDS:
        return ["Fits any model: it matches text, and has no weights"]
    lines = [
        f"Fits: {_KINDS[fit['kind']]}, {fit['layout']} layout, {fit['num_parameters'] / 1e6:,.1f}M parameters "
        f"({fit['size_ratio']:.1%} of the target's)",
        f"RoPE base: {_rope_base(fit)} (the target's is {_rope_base(target)})",
        f"Vocabulary: {fit['vocab_size']:,} tokens (the target has {target['vocab_size']:,})",
    ]
    if (coverage := drafter["vocabulary_coverage"]) is not None:
        lines[-1] += f", covering {coverage:.1%} of the answers"
    if fit["taps"]:
        taps = ", ".join(map(str, fit["taps"]))
        lines.append(f"Taps: the stream after {taps} of the target's {target['num_layers']} layers")
    if fit["taps"] and fit["kind"] not in ("mtp", "assistant"):
        lines.append(f"Made for: {fit['trained_for'] or 'not recorded'}")
    return lines


def _rope_base(model: dict[str, Any]) -> str:
    return "none" if model["rope_base"] is None else f"{model['rope_base']:,.10g}"


def _acceptance(acceptance: dict[str, Any]) -> list[str]:
    rows = [("depth", "conditional", "", "cumulative", "")]
    for one in acceptance["depths"]:
        conditional = number(one["conditional"], "{:.0%}"), f"{one['accepted']}/{one['reached']}"
        cumulative = number(one["cumulative"], "{:.0%}"), f"{one['accepted']}/{one['proposed']}"
        rows.append((str(one["depth"]), *conditional, *cumulative))
    steps = counted(acceptance["num_steps"], "step")
    lines = [*table(rows), f"Tokens a step: {number(acceptance['tokens_per_step'], '{:.2f}')}, over {steps}"]
    if acceptance["num_looping"]:
        lines.append(f"Answers that loop, which flatters these rates: {acceptance['num_looping']}")
    return lines


def _diagnosis(drafter: dict[str, Any]) -> list[str]:
    lines = []
    if drafter["trials"] is not None and drafter["verdict"] != "misconfigured":
        if causes := dict.fromkeys(trial["cause"] for trial in drafter["trials"]):
            lines.append(f"Tried, with no gain beyond noise: {', '.join(causes)}")
        if "template" not in causes:
            lines.append("The template was not judged: that needs answers with it and without, neither empty nor loops")
    if found := drafter["diagnosis"]:
        lines += [f"Cause ({found['cause'].replace('_', ' ')}): {found['finding']}", f"Remedy: {found['remedy']}"]
    return ["", *lines] if lines else []


def _speed(results: list[dict[str, Any]]) -> list[str]:
    rows = [
        ("with planned trees", "tokens/s", "ratio", "95% interval", "tokens a step", "same tokens"),
        ("plain", number(results[0]["plain"]["tokens_per_second"], "{:.1f}"), "", "", "", ""),
    ]
    rows += [
        (
            " + ".join(result["drafters"]),
            number(result["speculative"]["tokens_per_second"], "{:.1f}"),
            number(result["speedup"], "{:.2f}x"),
            number(result["speedup_interval"], "{0[0]:.2f}-{0[1]:.2f}"),
            number(result["speculative"]["tokens_per_step"], "{:.2f}"),
            "yes" if result["identical"] else "NO",
        )
        for result in results
    ]
    lines = [line.rstrip() for line in table(rows)]
    if looping := results[0]["num_looping"]:
        lines.append(f"Answers that loop: {looping} of {results[0]['num_prompts']}, left out of the speeds")
    return lines
