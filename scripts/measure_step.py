"""Time a whole step of a fixed chain against the target's own pass in that step, which has the same rows.

    python scripts/measure_step.py MODEL --drafter HEAD --depth 5

The weights' values do not matter, so random checkpoints of a real shape will do. Figures are medians over the steps.
"""

import argparse
from statistics import median
from time import perf_counter
from typing import Any
from unittest.mock import patch

from outrider import LLM, SamplingParams
from outrider.engine.engine import Engine
from outrider.engine.model_runner import ModelRunner
from outrider.jobs.bench.dataset import ARTICLE

NUM_STEPS, NUM_WARM_UP_STEPS = 48, 8


def timed(owner: type, name: str, seconds: list[float]) -> Any:
    method = getattr(owner, name)

    def wrapper(*arguments: Any) -> Any:
        started, result = perf_counter(), method(*arguments)
        seconds.append(perf_counter() - started)
        return result

    return patch.object(owner, name, wrapper)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--drafter", required=True)
    parser.add_argument("--depth", type=int, required=True)
    args = parser.parse_args()
    options = {"quantization": "int8", "max_model_len": 2048}
    llm = LLM(args.model, drafter=args.drafter, num_speculative_tokens=args.depth, **options)
    steps, passes = list[float](), list[float]()
    with timed(Engine, "step", steps), timed(ModelRunner, "run", passes):
        llm.generate(ARTICLE, SamplingParams(temperature=0, max_tokens=NUM_STEPS + args.depth, ignore_eos=True))
    # The last steps have shorter chains, since the answer is about to end.
    pairs = list(zip(steps, passes, strict=False))[NUM_WARM_UP_STEPS : -args.depth]
    step, target = (median(column) for column in zip(*pairs, strict=True))
    print(f"step {1e3 * step:.1f} ms, pass {1e3 * target:.1f} ms, ratio {median(a / b for a, b in pairs):.2f}")


if __name__ == "__main__":
    main()
