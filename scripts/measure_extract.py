"""Time extraction against plain prefill, and compare its memory on some data and on ten times as much.

    python scripts/measure_extract.py MODEL --prompts FILE --quantization int8

Each prompt becomes a conversation, with the next prompt as its answer, so nothing is generated. The two sides take
turns on the same tokens in one engine, with no prefix cache. Extraction's time includes writing all of its files.
Memory is the command's highest resident size after loading, with the KV cache limited so that both runs can fill it.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from contextlib import closing, suppress
from itertools import cycle, islice, pairwise
from pathlib import Path
from time import perf_counter, sleep

import psutil

from outrider.config import EngineOptions, SamplingParams
from outrider.jobs.extract_job import ExtractJob
from outrider.jobs.prompts import Template
from outrider.llm.llm_engine import LLMEngine
from outrider.text.prompt_files import read_prompts

MAX_CHARACTERS = 200  # of a turn
MAX_MODEL_LEN = 512


def write_conversations(path: Path, prompts: Path, start: int, count: int) -> Path:
    texts = [str(row.text or (row.messages or [])[-1]["content"])[:MAX_CHARACTERS] for row in read_prompts(prompts)]
    with path.open("w") as file:
        for question, answer in islice(pairwise(cycle(texts)), start, start + count):
            turns = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
            print(json.dumps({"messages": turns}), file=file)
    return path


def extract(job: ExtractJob, output: Path) -> None:
    with closing(job.open_folder(output, overwrite=False)) as folder:
        for _ in job.run(folder):
            pass
        assert job.finish(folder).num_tokens == sum(len(sample.tokens) for sample in job.plan.samples)


def prefill(job: ExtractJob, llm_engine: LLMEngine) -> None:
    params = SamplingParams(temperature=0, max_tokens=1, speculate=False)
    for _ in llm_engine.run(
        llm_engine.prepare({"prompt_token_ids": sample.tokens}, params) for sample in job.plan.samples
    ):
        pass


def measure_speed(arguments: argparse.Namespace, scratch: Path) -> None:
    settings = {"quantization": arguments.quantization, "max_model_len": MAX_MODEL_LEN}
    llm_engine = LLMEngine(EngineOptions(arguments.model, drafter="none", enable_prefix_caching=False, **settings))
    llm_engine.load()
    turns, num_tokens = [], 0
    for turn in range(arguments.repeat + 1):  # the first is a warm-up
        source = write_conversations(scratch / "rows.jsonl", arguments.prompts, turn * arguments.rows, arguments.rows)
        rows = read_prompts(source, keep_answers=True)
        job = ExtractJob(llm_engine, source, rows, Template(), SamplingParams(), layers=None, regenerate=False)
        seconds = [0.0, 0.0]
        for side in (turn % 2, 1 - turn % 2):
            started = perf_counter()
            extract(job, scratch / f"turn-{turn}") if side else prefill(job, llm_engine)
            seconds[side] = perf_counter() - started
        if turn:
            turns.append(seconds)
            num_tokens += sum(len(sample.tokens) for sample in job.plan.samples)
    plain, extracting = map(sum, zip(*turns, strict=True))
    ratios = [first / second for first, second in turns]
    print(f"prefill {num_tokens / plain:,.0f} tokens/s, extraction {num_tokens / extracting:,.0f} tokens/s")
    print(f"extraction runs at {plain / extracting:.2f}x ({min(ratios):.2f} to {max(ratios):.2f} by run)", flush=True)


def measure_memory(arguments: argparse.Namespace, scratch: Path, num_rows: int) -> None:
    source = write_conversations(scratch / "rows.jsonl", arguments.prompts, 0, num_rows)
    shards = scratch / f"rows-{num_rows}" / "hidden_states"
    command = [sys.executable, "-m", "outrider", "extract", arguments.model, "--prompts", source, "--drafter", "none"]
    command += ["--output", shards.parent, "--max-model-len", MAX_MODEL_LEN]
    command += ["--kv-cache-memory-bytes", arguments.kv_cache_memory_bytes]
    command += ["--quantization", arguments.quantization] if arguments.quantization else []
    process, peak = psutil.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True), 0
    while process.poll() is None:
        if shards.exists():  # it is made once the weights are loaded
            with suppress(psutil.NoSuchProcess):
                peak = max(peak, process.memory_info().rss)
        sleep(0.02)
    if process.returncode:
        raise SystemExit(process.stderr.read())
    written = sum(map(os.path.getsize, shards.iterdir()))
    print(f"{num_rows:,} rows: {written / 1e6:,.0f} MB written, {peak / 1e6:,.0f} MB resident at most", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--prompts", type=Path, required=True)
    parser.add_argument("--quantization")
    parser.add_argument("--rows", type=int, default=32, help="in a turn, and in the smaller run for memory")
    parser.add_argument("--repeat", type=int, default=6)
    parser.add_argument("--kv-cache-memory-bytes", type=int, default=40_000_000)
    parser.add_argument("--scratch", type=Path, help="a folder on the disk to write to")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as scratch:
        measure_speed(arguments, Path(scratch))
        for num_rows in (arguments.rows, 10 * arguments.rows):
            measure_memory(arguments, Path(scratch), num_rows)


if __name__ == "__main__":
    main()
