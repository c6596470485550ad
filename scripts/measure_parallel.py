"""Time a layout of processes against plain processes, taking turns on the same prompts, with start-up apart.

    python scripts/measure_parallel.py MODEL --prompts FILE --quantization int8
    python scripts/measure_parallel.py MODEL --prompts FILE --tensor-parallel-size 2 --against one

With `--against separate`, the default, each replica is matched by a process of its own with as many threads, which is
handed every n-th prompt. With `--against one`, a single process gets all the prompts and all the layout's threads.

Every round has prompts that neither side has seen, since the lookup drafter remembers answers. The sides alternate in
going first. The layout's speed is its tokens over its time. The separate processes' is given in two ways: as tokens
over the time until the last one ends, and as the sum of their own speeds, which forgives them an uneven split and so
is the harder one to match.
"""

import argparse
import json
import math
import multiprocessing
import os
import random
import statistics
from multiprocessing.connection import Connection
from pathlib import Path
from time import perf_counter, process_time, sleep
from typing import Any, NamedTuple

import psutil

from outrider import SamplingParams
from outrider.config.engine_options import PARALLEL_SIZES
from outrider.jobs.prompts import Template
from outrider.text.prompt_files import read_prompts

WARM_UP = "Count to {}, slowly."
QUIET_SHARE = 0.1  # of a core


class Timing(NamedTuple):
    answers: list[list[int]]
    seconds: float
    own_cpu_seconds: float  # of the process that was called, without its workers

    @property
    def num_tokens(self) -> int:
        return sum(map(len, self.answers))


def answer(pipe: Connection, model: str, options: dict[str, Any], params: SamplingParams, raw: bool) -> None:
    from outrider import LLM

    os.setsid()  # as workers do: Linux shares a busy processor out by session
    with LLM(model, **options) as llm:
        llm_engine, template = llm._llm_engine, Template(raw=raw, system=None)
        while prompts := pipe.recv():
            started, cpu = perf_counter(), process_time()
            generations = [template.prepare(llm_engine, prompt, params) for prompt in prompts]
            for _ in llm_engine.run(generations):
                pass
            answers = [generation.result().outputs[0].token_ids for generation in generations]
            pipe.send((answers, perf_counter() - started, process_time() - cpu))


class Side:
    """Processes that share each round's prompts."""

    def __init__(self, count: int, threads: int, *arguments: Any) -> None:
        os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(threads)
        context = multiprocessing.get_context("spawn")
        self._pipes, self._processes = [], []
        for _ in range(count):
            ours, theirs = context.Pipe()
            self._processes.append(process := context.Process(target=answer, args=(theirs, *arguments), daemon=True))
            self._pipes.append(ours)
            process.start()
            theirs.close()

    def run(self, prompts: list[Any]) -> list[Timing]:
        for index, pipe in enumerate(self._pipes):
            pipe.send(prompts[index :: len(self._pipes)])
        try:
            return [Timing(*pipe.recv()) for pipe in self._pipes]
        except (EOFError, ConnectionError):
            raise SystemExit("a process has failed; its error is above") from None

    def close(self) -> None:
        for pipe, process in zip(self._pipes, self._processes, strict=True):
            pipe.send(None)
            process.join()


def wait_until_quiet() -> None:
    """The phrase prior is indexed in the background."""

    def used() -> float:
        return sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children(recursive=True))

    before = -math.inf
    while (now := used()) - before > QUIET_SHARE:
        before = now
        sleep(1)


def compare(layout: Timing, others: list[Timing]) -> dict[str, float]:
    count = len(others)
    theirs = [others[index % count].answers[index // count] for index in range(len(layout.answers))]
    return {
        "layout": layout.num_tokens / layout.seconds,
        "until_last": sum(one.num_tokens for one in others) / max(one.seconds for one in others),
        "summed": sum(one.num_tokens / one.seconds for one in others),
        "caller_cpu_share": layout.own_cpu_seconds / layout.seconds,
        "num_identical": sum(ours == other for ours, other in zip(layout.answers, theirs, strict=True)),
    }


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--prompts", type=Path, required=True)
    parser.add_argument("--raw", action="store_true", help="apply no chat template")
    parser.add_argument("--against", choices=("separate", "one"), default="separate")
    for name in PARALLEL_SIZES:
        parser.add_argument("--" + name.replace("_", "-"), type=int, help="with none of these, data is 2")
    parser.add_argument("--threads", type=int, default=1, help="for each of the layout's engine processes")
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--round-size", type=int, default=20, help="prompts")
    parser.add_argument("--max-tokens", type=int, default=96)
    parser.add_argument("--max-num-seqs", type=int, default=1, help="for each engine")
    parser.add_argument("--drafter", action="append")
    parser.add_argument("--dtype")
    parser.add_argument("--quantization")
    parser.add_argument("--json", type=Path, help="write every round's figures here")
    return parser.parse_args()


def main() -> None:
    arguments = parse()
    sizes = {name: size for name in PARALLEL_SIZES if (size := getattr(arguments, name))} or {"data_parallel_size": 2}
    replicas, threads = sizes.get("data_parallel_size", 1), arguments.threads * math.prod(sizes.values())
    count, size = replicas if arguments.against == "separate" else 1, arguments.round_size
    rows = read_prompts(arguments.prompts)
    prompts = list({json.dumps(prompt): prompt for prompt in (row.messages or row.text for row in rows)}.values())
    if size < replicas or not 0 < arguments.rounds * size <= len(prompts):
        raise SystemExit(f"{len(prompts)} different prompts do not fill --rounds of --round-size, one for each replica")
    random.Random(0).shuffle(prompts)  # files are often sorted by task

    names = ("drafter", "dtype", "quantization", "max_num_seqs")
    options = {"device": "cpu"} | {name: value for name in names if (value := getattr(arguments, name)) is not None}
    rest = SamplingParams(temperature=0, max_tokens=arguments.max_tokens), arguments.raw
    layout = Side(1, threads, arguments.model, options | sizes, *rest)
    plain = Side(count, threads // count, arguments.model, options, *rest)
    for side in (layout, plain):
        side.run([WARM_UP.format(20 + index) for index in range(2 * replicas)])
    wait_until_quiet()

    print(f"{sizes} against {count} plain, {threads} threads a side, {options}; tokens/s")
    print("round   layout  plain, until last  plain, summed  identical")
    rounds = []
    for index in range(arguments.rounds):
        share = prompts[index * size : (index + 1) * size]
        timings = {side: side.run(share) for side in ((layout, plain) if index % 2 else (plain, layout))}
        rounds.append(one := compare(timings[layout][0], timings[plain]))
        speeds = f"{one['layout']:8.1f} {one['until_last']:18.1f} {one['summed']:14.1f}"
        print(f"{index:5} {speeds} {one['num_identical']:7}/{size}", flush=True)
    layout.close()
    plain.close()

    for name in ("until_last", "summed")[:count]:
        ratios = [one["layout"] / one[name] for one in rounds]
        print(
            f"ratio, {name.replace('_', ' ')}: {statistics.median(ratios):.3f}x, {min(ratios):.3f} to {max(ratios):.3f}"
        )
    if replicas > 1:
        print(f"routing used {statistics.median(one['caller_cpu_share'] for one in rounds):.1%} of a core")
    if arguments.json:
        arguments.json.write_text(json.dumps({"sizes": sizes, "options": options, "rounds": rounds}, indent=1))


if __name__ == "__main__":
    main()
