"""How far a weight type's next-token distributions are from float32 Transformers', on the model's own answers.

    python scripts/measure_quality.py MODEL --prompts FILE --weights int4 Q4_0 --llama-cpp FOLDER --models FOLDER

The answers and float32's logits are cached, so later runs score the same positions, and quickly.
"""

import argparse
from pathlib import Path

from peers import quality
from peers.kit import Kit, positive
from peers.processes import EngineError
from peers.prompts import Prompts


def main(flags: argparse.Namespace) -> None:
    kit = Kit.from_flags(flags)
    settings = [quality.scoring_setting(flags.model, name) for name in flags.weights]
    for setting in settings:
        kit.check(setting, scoring=True)
    prompts = Prompts(flags.prompts, flags.model).short(flags.limit, spare=False)
    reference = quality.Reference(kit, flags.model, prompts, flags.max_tokens)
    for name, setting in zip(flags.weights, settings, strict=True):
        count, divergence, same = quality.means(reference.compare(setting))
        print(f"{name}, {count} positions: mean KL {divergence:.4f}, same top token {same:.1%}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--prompts", type=Path, required=True)
    parser.add_argument("--limit", type=positive, default=quality.NUM_PROMPTS, help="short prompts to answer")
    parser.add_argument("--max-tokens", type=positive, default=quality.MAX_TOKENS)
    parser.add_argument("--weights", nargs="+", default=["int8"], choices=quality.WEIGHTS)
    Kit.add_flags(parser)
    try:
        main(parser.parse_args())
    except (ValueError, EngineError) as error:
        parser.exit(1, f"error: {error}\n")
