"""Time Outrider against ik_llama.cpp, llama.cpp and other engines, each at its best settings, and print the table.

    python scripts/compare_peers.py --prompts FILE --ik-llama-cpp FOLDER --llama-cpp FOLDER --models FOLDER \\
        --results FILE

Every run is saved as it ends, and the same command goes on from there. docs/benchmarks.md has the method.
"""

import argparse
import hashlib
import json
import sys
from pathlib import Path
from time import perf_counter

from peers.chart import check_chart, write_chart
from peers.kit import Kit, positive
from peers.processes import EngineError
from peers.prompts import Prompts
from peers.report import markdown
from peers.results import Results
from peers.runs import Interleaver
from peers.scenarios import DEFAULT_SCENARIOS, SCENARIOS, Scenarios
from peers.settings import IK_LLAMA, LLAMA, OPENVINO, TRANSFORMERS

from outrider.jobs.bench.machine import _cpu_name

PEERS = {"ik_llama.cpp": IK_LLAMA, "llama.cpp": LLAMA, "openvino": OPENVINO, "transformers": TRANSFORMERS}
MODELS = {"large": "1.7B", "medium": "360M", "small": "135M"}
OTHERS = ["HuggingFaceTB/SmolLM3-3B", "ibm-granite/granite-3.1-1b-a400m-instruct"]


def measure(flags: argparse.Namespace, results: Results) -> list[str]:
    """Return the scenarios in which an engine failed. The others are still measured."""
    if flags.prompts is None:
        raise ValueError("give the benchmark's prompts with --prompts, or print saved results with --report")
    if flags.again and not flags.only:
        raise ValueError("--again sets results aside; name the scenarios with --only")
    kit, prompts = Kit.from_flags(flags), Prompts(flags.prompts, flags.large)
    engines = [engine for name, engine in PEERS.items() if name in flags.peers] if flags.peers else kit.peers()
    interleaver = Interleaver(results, kit.start, prompts.warm_up)
    models = flags.large, flags.medium, flags.small, flags.others
    scenarios = Scenarios(kit, interleaver, prompts, engines, *models, flags.max_tokens, flags.limit)
    chosen = list(dict.fromkeys(flags.only or DEFAULT_SCENARIOS))
    for scenario in chosen:
        scenarios.check(scenario)
    digest = hashlib.sha256(json.dumps(prompts.benchmark).encode()).hexdigest()[:16]
    conditions = {"cpu": _cpu_name(), "threads": kit.threads, "prompts": digest, "max_tokens": flags.max_tokens}
    results.begin(conditions | {size: getattr(flags, size) for size in MODELS})
    if flags.again:
        scenarios.restart(chosen)
    failed = []
    for scenario in chosen:
        started = perf_counter()
        try:
            scenarios.run(scenario)
        except EngineError as error:
            print(f"error in {scenario}: {error}", file=sys.stderr)
            failed.append(scenario)
        print(f"{scenario} took {(perf_counter() - started) / 60:.1f} minutes", file=sys.stderr)
    return failed


def main(flags: argparse.Namespace) -> None:
    results, failed = Results(flags.results), []
    if flags.chart:
        check_chart(flags.chart)
    if not flags.report:
        failed = measure(flags, results)
    elif flags.only or flags.again:
        raise ValueError("--report measures nothing; leave it out, or leave out --only and --again")
    elif not results.conditions:
        raise ValueError(f"{flags.results} has no results; leave out --report to measure them")
    print(markdown(results))
    if failed:
        raise EngineError(
            f"an engine failed in {', '.join(failed)}; mend the errors above, and the same command goes on"
        )
    if flags.chart:
        write_chart(results, flags.chart)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--prompts", type=Path, help="Spec-Bench's rows, or others like them")
    parser.add_argument("--results", type=Path, required=True, help="the file to write, or to go on with")
    Kit.add_flags(parser)
    choices = f"any of: {', '.join(SCENARIOS)}; by default, the first {len(DEFAULT_SCENARIOS)}"
    parser.add_argument("--only", nargs="+", choices=SCENARIOS, metavar="SCENARIO", help=choices)
    parser.add_argument("--again", action="store_true", help="take the scenarios of --only from their start")
    parser.add_argument(
        "--limit", type=positive, default=12, help="the most runs in a scenario; 48 prompts are kept for timing"
    )
    parser.add_argument("--max-tokens", type=positive, default=128)
    parser.add_argument("--peers", nargs="+", choices=PEERS, help="by default, those whose place is given")
    for size, count in MODELS.items():
        parser.add_argument(f"--{size}", default=f"HuggingFaceTB/SmolLM2-{count}-Instruct", metavar="MODEL")
    parser.add_argument("--others", nargs="+", default=OTHERS, metavar="MODEL", help="those of the scenario `models`")
    parser.add_argument("--report", action="store_true", help="measure nothing, and print what the file holds")
    parser.add_argument("--chart", type=Path, help="also draw the headline chart, as .svg or .png")
    try:
        main(parser.parse_args())
    except (ValueError, OSError, EngineError) as error:
        parser.exit(1, f"error: {error}\n")
    except KeyboardInterrupt:
        parser.exit(130, "stopped; the same command goes on from the last finished run\n")
