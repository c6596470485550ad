"""Time the Transformers path against Transformers' own `generate` and the native decoder, taking turns on each prompt.

    python scripts/compare_transformers.py MODEL --prompts FILE --side lookup --side plain --side generate:compile

A side is `plain` or `lookup`, with `native:` before it for the native decoder; or `generate`, with any of `:static`,
`:compile`, `:lookup` and a dtype after it. Speeds count from the first token. Ratios are the first side's to each.
"""

import argparse
import statistics
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import transformers
from peers.workers.hugging_face import text_inputs, timed_generate

from outrider import LLM, SamplingParams
from outrider.jobs.bench.figures import loops
from outrider.jobs.prompts import Template
from outrider.llm.output_processor import Generation
from outrider.text.prompt_files import read_prompts

LOOKUP_TOKENS = 4
WARM_UP = "Count to twenty, slowly."


class Answer(NamedTuple):
    tokens: list[int]
    first_token_seconds: float
    decode_seconds: float


Side = Callable[[Generation], Answer]


def our_side(llm: LLM, speculate: bool) -> Side:
    def run(prompt: Generation) -> Answer:
        params = replace(prompt.params, speculate=speculate, cache_salt=str(speculate))
        generation = llm._llm_engine.prepare({"prompt_token_ids": prompt.prompt_token_ids}, params)
        generation.images = prompt.images
        for _ in llm._llm_engine.run([generation]):
            pass
        [output] = generation.result().outputs
        return Answer(output.token_ids, output.metrics.first_token_seconds, output.metrics.decode_seconds)

    return run


def their_side(llm: LLM, settings: list[str], cache_length: int) -> Side:
    llm_engine = llm._llm_engine
    auto = (
        transformers.AutoModelForImageTextToText
        if llm_engine.loader.takes_images
        else transformers.AutoModelForCausalLM
    )
    dtype = next((name for name in settings if "float" in name), llm_engine.options.dtype)
    model = auto.from_pretrained(llm_engine.checkpoint.folder, dtype=dtype)
    options: dict[str, Any] = {"eos_token_id": sorted(llm_engine.input_processor.end_tokens)}
    if "lookup" in settings:
        options["prompt_lookup_num_tokens"] = LOOKUP_TOKENS
    if {"static", "compile"} & set(settings):
        options |= {
            "cache_implementation": "static",
            "max_cache_len": cache_length,
            "disable_compile": "static" in settings,
        }
    if "compile" in settings:
        options["compile_config"] = transformers.CompileConfig(mode="default")
        options["compile_config"]._compile_all_devices = True

    def run(prompt: Generation) -> Answer:
        inputs = text_inputs(prompt.prompt_token_ids)
        if prompt.images:
            inputs = llm_engine.input_processor._image_processor.inputs(prompt.images)
        reply = timed_generate(model, inputs, max_new_tokens=prompt.params.max_tokens, **options)
        return Answer(reply["answers"][0], reply["first_token_seconds"], reply["decode_seconds"])

    return run


def speed(answers: list[Answer]) -> float:
    return sum(len(answer.tokens) - 1 for answer in answers) / sum(answer.decode_seconds for answer in answers)


def report(answers: dict[str, list[Answer]]) -> None:
    first = next(iter(answers.values()))
    kept = [index for index, answer in enumerate(first) if len(answer.tokens) > 1 and not loops(answer.tokens)]
    print(f"{len(kept)} of {len(first)} answers are timed; the others loop or end at once")
    for name, own in answers.items():
        same = sum(one.tokens == other.tokens for one, other in zip(first, own, strict=True))
        print(f"{name:28} same tokens {same}/{len(own)}", end="")
        if kept:
            ours, theirs = [first[index] for index in kept], [own[index] for index in kept]
            ratios = [speed([one]) / speed([other]) for one, other in zip(ours, theirs, strict=True)]
            waited = statistics.mean(answer.first_token_seconds for answer in theirs)
            print(f"  {speed(theirs):6.1f} tokens/s  ratio {speed(ours) / speed(theirs):.2f}", end="")
            print(f" ({min(ratios):.2f} to {max(ratios):.2f})  first token {waited:.2f} s", end="")
        print()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--prompts", type=Path, required=True)
    parser.add_argument("--side", action="append", required=True)
    parser.add_argument("--limit", type=int, default=12)
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--quantization")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    @cache
    def engine(impl: str) -> LLM:
        llm = LLM(arguments.model, model_impl=impl, dtype=arguments.dtype, quantization=arguments.quantization)
        llm._llm_engine.engine.drafter.wait_until_ready()
        return llm

    llm_engine, params = (
        engine("transformers")._llm_engine,
        SamplingParams(temperature=0, max_tokens=arguments.max_tokens),
    )
    prompts = Template().prepare_rows(
        llm_engine, arguments.prompts, read_prompts(arguments.prompts)[: arguments.limit], params
    )
    longest = max(len(prompt.prompt_token_ids) for prompt in prompts) + arguments.max_tokens
    longest += -longest % 256
    sides: dict[str, Side] = {}
    for name in arguments.side:
        kind, *settings = name.split(":")
        if kind == "generate":
            sides[name] = their_side(engine("transformers"), settings, longest)
        else:
            sides[name] = our_side(engine(kind if settings else "transformers"), name.endswith("lookup"))
        sides[name](Template().prepare(llm_engine, WARM_UP, replace(params, max_tokens=16, min_tokens=16)))
    answers: dict[str, list[Answer]] = {name: [] for name in sides}
    for turn, prompt in enumerate(prompts):
        for name in list(sides)[:: -1 if turn % 2 else 1]:
            answers[name].append(sides[name](prompt))
    report(answers)


if __name__ == "__main__":
    main()
