"""Time a Ray job against the same engines run directly, start-up apart.

    python scripts/measure_ray.py MODEL --prompts FILE --quantization int8

Directly, each engine is a process that takes every n-th prompt, and they start together once all are loaded. On Ray,
the clock runs from when the first row enters an engine until the last is back. Both sides write journals. They take
turns, each time in new processes, so Ray's own are there only for Ray's turn.
"""

import argparse
import json
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from multiprocessing import get_context
from pathlib import Path
from threading import Barrier
from time import perf_counter
from typing import Any, NamedTuple

from outrider.config import EngineOptions, SamplingParams
from outrider.jobs.batch_job import BatchJob, Journal
from outrider.jobs.prompts import Template
from outrider.text.prompt_files import read_prompts

SPAWN = get_context("spawn")


class Run(NamedTuple):
    answers: list[list[int]]
    seconds: float


def options_of(arguments: argparse.Namespace) -> EngineOptions:
    names = ("quantization", "drafter", "max_num_seqs")
    return EngineOptions(arguments.model, device="cpu", **{name: getattr(arguments, name) for name in names})


def answer(arguments: argparse.Namespace, runner: Any, share: slice, engines: Any, barrier: Barrier | None) -> Run:
    rows = read_prompts(arguments.prompts)[: arguments.limit][share]
    params = SamplingParams(temperature=0, max_tokens=arguments.max_tokens)
    job = BatchJob(runner, arguments.prompts, rows, Template(), params)
    with tempfile.TemporaryDirectory() as folder:
        with closing(Journal(output := Path(folder, "answers.jsonl"), {}, len(rows), overwrite=False)) as journal:
            if barrier is not None:
                barrier.wait(600)
            started = perf_counter()
            for _ in job.run(journal, engines):
                pass
            seconds = perf_counter() - started if engines is None else engines.seconds
            journal.finish()
        return Run([json.loads(line)["token_ids"] for line in output.read_text().splitlines()], seconds)


def one_engine(arguments: argparse.Namespace, index: int, barrier: Barrier) -> Run:
    from outrider.cluster.node import NodeOptions

    runner = NodeOptions(options_of(arguments), arguments.threads, ".").start()
    return answer(arguments, runner, slice(index, None, arguments.engines), None, barrier)


def ray_job(arguments: argparse.Namespace) -> Run:
    from outrider.cluster.connection import LOCAL, Placement, connect
    from outrider.cluster.node import NodeOptions
    from outrider.llm.llm_engine import LLMEngine

    checker, placement = (
        LLMEngine(options_of(arguments), check_only=True),
        Placement(arguments.engines, arguments.threads, 0),
    )
    with connect(LOCAL, arguments.engines * arguments.threads):
        from outrider.cluster.ray_data import RayEngines

        return answer(
            arguments, checker, slice(None), RayEngines(NodeOptions.matching(checker, placement), placement), None
        )


def directly(arguments: argparse.Namespace) -> Run:
    count = arguments.engines
    with SPAWN.Manager() as manager, ProcessPoolExecutor(count, SPAWN) as processes:
        runs = list(processes.map(one_engine, [arguments] * count, range(count), [manager.Barrier(count)] * count))
    answers = [runs[row % count].answers[row // count] for row in range(sum(len(run.answers) for run in runs))]
    return Run(answers, max(run.seconds for run in runs))


def on_ray(arguments: argparse.Namespace) -> Run:
    with ProcessPoolExecutor(1, SPAWN) as process:
        return process.submit(ray_job, arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--prompts", type=Path, required=True)
    parser.add_argument("--quantization")
    parser.add_argument("--drafter", default="auto")
    parser.add_argument("--engines", type=int, default=2)
    parser.add_argument("--threads", type=int, default=1, help="for each engine")
    parser.add_argument("--limit", type=int, default=128, help="prompts")
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--max-num-seqs", type=int, default=16, help="low, so that a short job is several batches")
    parser.add_argument("--repeat", type=int, default=2)
    arguments = parser.parse_args()

    seconds, runs = {directly: 0.0, on_ray: 0.0}, []
    for turn in range(arguments.repeat):
        for side in (on_ray, directly) if turn % 2 else (directly, on_ray):
            runs.append(run := side(arguments))
            seconds[side] += run.seconds
            num_tokens = sum(map(len, run.answers))
            speed = f"{num_tokens / run.seconds:.1f} tokens/s"
            print(f"{side.__name__:8}  {num_tokens:,} tokens in {run.seconds:.1f} s, {speed}", flush=True)
    if any(run.answers != runs[0].answers for run in runs):
        raise SystemExit("the answers differ, so the times cannot be compared")
    print(f"Ray runs at {seconds[directly] / seconds[on_ray]:.2f}x, with identical tokens")


if __name__ == "__main__":
    main()
