"""Timing the finished drafter on held-out prompts, and writing its model card, plot and report."""

import json
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from shlex import quote
from typing import Any

import torch

from outrider.config import SamplingParams
from outrider.drafters.loader import DrafterLoader
from outrider.files import atomic_path, naming_failure, write_text
from outrider.jobs.bench.figures import loops
from outrider.jobs.check.acceptance import count_acceptance
from outrider.jobs.check.speed import (
    LOOKUP,
    PLAIN,
    CheckPrompt,
    DrafterChoice,
    add_default,
    answer,
    measure_speed,
    recommend,
    start_engine,
)
from outrider.jobs.train.corpus import FORMAT_VERSION, Sample
from outrider.jobs.train.trainer import CHAIN
from outrider.llm.llm_engine import LLMEngine

NUM_ENGINES = 5  # These exist at once: the one that wrote the answers, and one for each choice of drafters.

_NUM_PROMPTS, _MAX_TOKENS, _WARM_UP_TOKENS = 5, 64, 16
_PAYING_ACCEPTANCE = 0.6  # about what the universal drafter's first choices reach on text that it finds hard

PLOT = "acceptance.png"

_log = logging.getLogger("outrider")


def try_drafter(
    plain: LLMEngine, folder: Path, held_out: Sequence[Sample], progress: Callable[[int, int], None]
) -> dict[str, Any]:
    name, params = str(folder.absolute()), SamplingParams(temperature=0, max_tokens=_MAX_TOKENS)
    prompts = [CheckPrompt(_opening(one), params) for one in held_out[:_NUM_PROMPTS]]
    options = replace(plain.options, drafter=name)
    own = DrafterLoader(options, plain.loader, plain.weight_type, plain.cache_shape.dtype)
    llms: dict[DrafterChoice, LLMEngine] = {
        names: start_engine(plain.drafters, plain, names) for names in (PLAIN, LOOKUP)
    }
    tokens_per_step = None
    if own.sources:
        chained = start_engine(own, plain, [name], CHAIN)
        outputs = [answer(chained, prompt, trace=True) for prompt in prompts]
        chained.close()
        counted = [one for one in outputs if not loops(one.token_ids)]
        tokens_per_step = count_acceptance(counted, CHAIN)["tokens_per_step"]
        llms[("DIR",)] = start_engine(own, plain, [name])
        llms["lookup", "DIR"] = start_engine(own, plain, ["lookup", name])
    else:
        llms[("DIR",)] = start_engine(own, plain, LOOKUP)
    warm_up = CheckPrompt(prompts[0].token_ids[:1], replace(params, max_tokens=_WARM_UP_TOKENS, ignore_eos=True))
    default = add_default(llms, plain)
    results = measure_speed(llms, prompts, warm_up, progress, default)
    keys = ("drafters", "speedup", "speedup_interval", "identical", "num_looping")
    return {
        "num_prompts": len(prompts),
        "chain_tokens_per_step": tokens_per_step,
        "sides": [{key: result[key] for key in keys} for result in results],
        "recommendation": recommend(results, default),
    }


def advice(report: dict[str, Any], folder: Path) -> str:
    """What to do with the new drafter, by the run's own figures."""
    flags = "--drafter lookup " * ("head" in report) + f"--drafter {quote(str(folder))}"
    chosen = report.get("trial", {}).get("recommendation", {"drafters": None})
    if chosen["drafters"] is None:
        return f"Its speed is not known. Before you use {flags}, time it with outrider check."
    text = f"Recommendation: {chosen['text'].replace('--drafter DIR', f'--drafter {quote(str(folder))}')}."
    return text if "DIR" in chosen["drafters"] or "head" not in report else f"{text} {_time_to_pay(report['training'])}"


def _time_to_pay(training: dict[str, Any]) -> str:
    """Acceptance rises about linearly with the logarithm of the training tokens."""
    points = [(math.log(one["tokens"]), one["first_draft"]) for one in training["curve"] if one["tokens"]]
    (start, before), (end, now) = (points[(len(points) - 1) // 2], points[-1]) if points else ((0, 0), (0, 0))
    if now >= _PAYING_ACCEPTANCE:
        return (
            "The head drafts well, so its passes cost too much beside this model's; more training will not help much."
        )
    text = f"A head pays once about {_PAYING_ACCEPTANCE:.0%} of its first drafts are right, and this one has {now:.0%}."
    if now <= before:
        return f"{text} Its curve is too short or too flat to say how long that would take."
    hours = training["seconds"] / 3600 * math.exp(min((_PAYING_ACCEPTANCE - now) * (end - start) / (now - before), 50))
    length = (
        "over a year"
        if hours > 8760
        else f"about {hours:,.0f} hours"
        if hours >= 2
        else f"about {60 * hours:.0f} minutes"
    )
    return f"{text} By its curve so far, that takes {length} of training here."


def _opening(sample: Sample) -> list[int]:
    """A sample's prompt. A bare text has none, so its first tokens are used."""
    return sample.tokens[: sample.spans[0][0] or min(len(sample.tokens) // 2, _MAX_TOKENS)].tolist()


def write_card(folder: Path, llm: LLMEngine, report: dict[str, Any]) -> str:
    """Write the model card and report.json, and return the card's figures as lines for the terminal."""
    path = Path(llm.options.model).expanduser()
    model = path.resolve().name if path.is_dir() else llm.options.model
    machine = {"weight_type": llm.weights_name, "kernels": llm.engine.ops.name, "threads": torch.get_num_threads()}
    report = {"format_version": FORMAT_VERSION, "kind": "train", "model": model, **machine, **report}
    is_head, facts = "head" in report, _facts(report)
    lines = ["---", *([] if path.is_dir() else [f"base_model: {model}"]), "tags:", "- speculative-decoding"]
    lines += [*(["- eagle3"] if is_head else []), "---", ""]
    lines += [f"# {'EAGLE-3 head' if is_head else 'Phrase prior'} for {model}", ""]
    lines += ["Made by `outrider train`. It changes the model's speed, never its text. With DIR as this folder:", ""]
    flags = "--drafter lookup --drafter DIR" if is_head else "--drafter DIR"
    flags += f" --quantization {llm.options.quantization}" if llm.options.quantization else ""
    lines += ["```sh", f'outrider generate {model} "Why is the sky blue?" {flags}', "```", ""]
    lines += ["| | |", "|---|---|", *(f"| {name} | {value} |" for name, value in facts.items()), ""]
    if not is_head:
        lines += ["The prior holds the answers' text. Share it only where you would share them."]
    else:
        lines += ["For vLLM or SGLang, run `outrider export`. The recipe is in `report.json`."]
        if _write_plot(folder / PLOT, model, report["training"]["curve"]):
            lines += ["", f"![Held-out acceptance against training tokens]({PLOT})"]
    write_text(folder / "report.json", json.dumps(report, indent=1) + "\n")
    write_text(folder / "README.md", "\n".join(lines) + "\n")
    return "".join(f"{name}: {value}\n" for name, value in facts.items())


def _facts(report: dict[str, Any]) -> dict[str, str]:
    answers, endings = report["answers"], report["answers"]["endings"]
    facts = {
        "Text": f"{answers['tokens']:,} tokens in {answers['samples']:,} answers"
        + (" to prompts that the model invented" if answers["invented"] else "")
        + f"; {answers['held_out_tokens']:,} more held out",
        "Answers": f"{endings.get('given', 0):,} given, {endings.get('length', 0):,} cut by the length or time limit, "
        f"{endings.get('failed', 0):,} failed, {answers['skipped']:,} left out",
    }
    if head := report.get("head"):
        training = report["training"]
        facts["Head"] = (
            f"{head['num_parameters'] / 1e6:.1f}M parameters, layers {', '.join(map(str, head['taps']))}, "
            f"{head['vocab_size']:,} tokens"
        )
        facts["Training"] = (
            f"{training['tokens']:,} tokens in {training['steps']:,} steps ({training['skipped_steps']} skipped) and "
            f"{training['seconds'] / 60:.1f} minutes; "
            f"this run also spent {answers['seconds'] / 60:.1f} on writing answers"
        )
        text = "first draft {first_draft:.0%} right, {tokens_per_step:.2f} tokens a step as a chain of {}"
        facts["Held out"] = text.format(CHAIN, **training["curve"][-1])
    if trial := report.get("trial"):
        looping = trial["sides"][0]["num_looping"]
        facts["Timed on"] = (
            f"{trial['num_prompts'] - looping} held-out prompts"
            + (f", without {looping} whose answers loop" if looping else "")
            + f"; greedy, {report['weight_type']}, {report['kernels']} kernels, threads: {report['threads']}"
        )
        if trial["chain_tokens_per_step"]:
            facts["In the engine"] = f"{trial['chain_tokens_per_step']:.2f} tokens a step as a chain of {CHAIN}"
        for result in trial["sides"]:
            speed = (
                f"{result['speedup']:.2f}x plain decoding" if result["speedup"] else "too few answers could be timed"
            )
            if interval := result["speedup_interval"]:
                speed += " (95% interval {:.2f} to {:.2f})".format(*interval)
            speed += "" if result["identical"] else "; some answers differed from plain decoding's"
            facts[f"Speed with {' and '.join(result['drafters'])}"] = speed
    return facts


def _write_plot(path: Path, model: str, curve: list[dict[str, Any]]) -> bool:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        _log.warning("no plot is drawn without Matplotlib; install the extra 'plot' and run the command again")
        return False
    figure = Figure(figsize=(8, 3.2), dpi=110, layout="constrained")
    figure.suptitle(f"{model}, held-out answers", fontsize=10, parse_math=False)
    labels = {
        "first_draft": "share of first drafts that are right",
        "tokens_per_step": f"tokens a step, chain of {CHAIN}",
    }
    for axes, (key, label) in zip(figure.subplots(1, 2), labels.items(), strict=True):
        axes.plot([point["tokens"] / 1e6 for point in curve], [point[key] for point in curve], "o-", color="#1a7f5a")
        axes.set(xlabel="millions of training tokens", ylabel=label)
        axes.spines[["top", "right"]].set_visible(False)
    with naming_failure(path), atomic_path(path) as temporary:
        figure.savefig(temporary, format="png")
    return True
