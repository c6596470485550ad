"""Time choices of drafters against each other, in one process and on one copy of the weights.

    python scripts/measure_drafters.py MODEL --prompts FILE --side lookup --side lookup,universal

The sides take turns on each prompt, and each is compared with the first. "none" is plain decoding. Speeds count from
the first token, so they include the time that a draft model takes to read the prompt. Answers that loop are left out.
"""

import argparse
import json
from dataclasses import replace
from itertools import islice
from pathlib import Path

from outrider.config import EngineOptions, SamplingParams
from outrider.jobs.bench.dataset import WARM_UP
from outrider.jobs.bench.figures import Pair, TimedAnswer, loops, summarise
from outrider.jobs.check.speed import CheckPrompt, answer, prepare, start_engine
from outrider.jobs.prompts import Template
from outrider.llm.llm_engine import LLMEngine
from outrider.text.prompt_files import read_prompts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--prompts", type=Path, required=True)
    parser.add_argument("--side", action="append", required=True, help="drafters, joined by commas")
    parser.add_argument("--limit", type=int, default=24)
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--temperature", type=float, default=0.0)
    parser.add_argument("--system", help="a system message, such as SmolLM3's /no_think")
    parser.add_argument("--quantization", default="int8")
    args = parser.parse_args()

    sides = [[name for name in side.split(",") if name != "none"] for side in args.side]
    names = list(dict.fromkeys(name for side in sides for name in side))
    llm = LLMEngine(EngineOptions(args.model, drafter=names, quantization=args.quantization, max_model_len=8192))
    template, params = (
        Template(system=args.system),
        SamplingParams(temperature=args.temperature, max_tokens=args.max_tokens),
    )
    prompts = prepare(llm, args.prompts, list(islice(read_prompts(args.prompts), args.limit)), template, params)
    plain = llm.with_drafters(llm.drafters.select(()))
    plain.load()
    engines = [start_engine(llm.drafters, plain, side) for side in sides]
    brief = replace(params, seed=-1, max_tokens=48, ignore_eos=True)
    for engine in engines:
        answer(engine, CheckPrompt(template.prepare(llm, WARM_UP, brief).prompt_token_ids, brief))

    answers: list[list[TimedAnswer]] = [[] for _ in sides]
    for index, prompt in enumerate(prompts):
        for turn in range(index, index + len(sides)):
            output = answer(engines[turn % len(sides)], prompt)
            answers[turn % len(sides)].append(TimedAnswer(output.token_ids, output.metrics))
    for side, own in zip(args.side[1:], answers[1:], strict=True):
        both = zip(prompts, answers[0], own, strict=True)
        pairs = [Pair(0, "", len(prompt.token_ids), one, other, loops(one.token_ids)) for prompt, one, other in both]
        figures = summarise(pairs, None, first_tokens=True)
        figures[args.side[0]], figures[side] = figures.pop("plain"), figures.pop("speculative")
        print(json.dumps(figures, indent=1))


if __name__ == "__main__":
    main()
