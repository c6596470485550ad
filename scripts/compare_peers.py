"""Time Outrider against OpenVINO GenAI, llama.cpp and Transformers, each at its best settings, and print the table.

    python scripts/compare_peers.py --prompts FILE --openvino-python PATH --llama-cpp FOLDER --models FOLDER \\
        --results FILE

Every run is saved as it ends, and the same command goes on from there. docs/benchmarks.md has the method.
"""

import argparse
import hashlib
import json
from pathlib import Path

from peers.chart import check_chart, write_chart
from peers.kit import Kit, positive
from peers.processes import EngineError
from peers.prompts import NUM_BENCHMARK_ROWS, Prompts
from peers.report import markdown
from peers.results import Results
from peers.runs import Interleaver
from peers.scenarios import SCENARIOS, Scenarios
from peers.settings import LLAMA, OPENVINO, TRANSFORMERS

from outrider.jobs.bench.machine import _cpu_name

PEERS = {"openvino": OPENVINO, "llama.cpp": LLAMA, "transformers": TRANSFORMERS}
MODELS = {"large": "1.7B", "medium": "360M", "small": "135M"}


def measure(flags: argparse.Namespace, results: Results) -> None:
    if flags.prompts is None:
        raise ValueError("give the benchmark's prompts with --prompts, or print saved results with --report")
    if flags.again and not flags.only:
        raise ValueError("--again sets results aside; name the scenarios with --only")
    kit, prompts = Kit.from_flags(flags), Prompts(flags.prompts, flags.large)
    engines = [engine for name, engine in PEERS.items() if name in flags.peers]
    interleaver = Interleaver(results, kit.start, prompts.warm_up)
    scenarios = Scenarios(
        kit, interleaver, prompts, engines, flags.large, flags.medium, flags.small, flags.max_tokens, flags.limit
    )
    chosen = list(dict.fromkeys(flags.only or SCENARIOS))
    for scenario in chosen:
        scenarios.check(scenario)
    digest = hashlib.sha256(json.dumps(prompts.benchmark).encode()).hexdigest()[:16]
    conditions = {"cpu": _cpu_name(), "threads": kit.threads, "prompts": digest, "max_tokens": flags.max_tokens}
    results.begin(conditions | {size: getattr(flags, size) for size in MODELS})
    if flags.again:
        scenarios.restart(chosen)
    for scenario in chosen:
        scenarios.run(scenario)


def main(flags: argparse.Namespace) -> None:
    results = Results(flags.results)
    if flags.chart:
        check_chart(flags.chart)
    if not flags.report:
        measure(flags, results)
    elif flags.only or flags.again:
        raise ValueError("--report measures nothing; leave it out, or leave out --only and --again")
    elif not results.conditions:
        raise ValueError(f"{flags.results} has no results; leave out --report to measure them")
    print(markdown(results))
    if flags.chart:
        write_chart(results, flags.chart)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--prompts", type=Path, help="Spec-Bench's rows, or others like them; the first 48 are timed")
    parser.add_argument("--results", type=Path, required=True, help="the file to write, or to go on with")
    Kit.add_flags(parser)
    parser.add_argument(
        "--only", nargs="+", choices=SCENARIOS, metavar="SCENARIO", help=f"any of: {', '.join(SCENARIOS)}"
    )
    parser.add_argument("--again", action="store_true", help="take the scenarios of --only from their start")
    parser.add_argument("--limit", type=positive, default=NUM_BENCHMARK_ROWS, help="the most runs in a scenario")
    parser.add_argument("--max-tokens", type=positive, default=128)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    for size, count in MODELS.items():
        parser.add_argument(f"--{size}", default=f"HuggingFaceTB/SmolLM2-{count}-Instruct", metavar="MODEL")
    parser.add_argument("--report", action="store_true", help="measure nothing, and print what the file holds")
    parser.add_argument("--chart", type=Path, help="also draw the headline chart, as .svg or .png")
    try:
        main(parser.parse_args())
    except (ValueError, OSError, EngineError) as error:
        parser.exit(1, f"error: {error}\n")
    except KeyboardInterrupt:
        parser.exit(130, "stopped; the same command goes on from the last finished run\n")
