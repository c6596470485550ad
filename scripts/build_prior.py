"""Write the phrase prior: a small model's answers to varied short prompts.

    python scripts/build_prior.py generate WORK --prompts train-prompts.jsonl [--shard 0 --shards 2]
    python scripts/build_prior.py pack WORK

`generate` resumes where it stopped, and shards can run side by side. The prompts file has JSON lines with `prompt` and
`source`. Only MIT and Apache sources are used, and no prompt is kept in the prior. Never give it benchmark prompts.
"""

import argparse
import json
import lzma
import random
from pathlib import Path

from outrider import LLM, SamplingParams
from outrider.drafters.prior import SEPARATOR
from outrider.files import atomic_path
from outrider.jobs.train.answers import OPENINGS, inventing_params
from outrider.jobs.train.job import phrase_texts

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OUTPUT = Path(__file__).parents[1] / "src/outrider/drafters/data/prior.txt.xz"
PROMPTS_PER_ROUND = {"oasst": 44, "gpteacher": 24, "gsm8k-train": 24, "hh-helpful": 20, "self-instruct": 8}
INVENTED_PER_ROUND = 136
LONGEST_PROMPT = 260  # characters


def invent_prompts(llm: LLM, chance: random.Random) -> list[str]:
    openings = chance.choices(OPENINGS, k=INVENTED_PER_ROUND)
    params = [inventing_params(chance.getrandbits(63), max_tokens=16) for _ in openings]
    results = llm.generate([f"<|im_start|>user\n{opening}" for opening in openings], params)
    return [opening + result.outputs[0].text for opening, result in zip(openings, results, strict=True)]


def generate(work: Path, prompts: Path, shard: int, shards: int, tokens: int) -> None:
    rows = [json.loads(line) for line in prompts.read_bytes().splitlines()]
    pools = {
        source: [row["prompt"] for row in rows if row["source"] == source and len(row["prompt"]) <= LONGEST_PROMPT]
        for source in PROMPTS_PER_ROUND
    }
    work.mkdir(parents=True, exist_ok=True)
    llm = LLM(MODEL, quantization="int8", drafter="none", max_num_seqs=48)
    number = shard
    while sum(answer["tokens"] for answer in read_answers(work)) < tokens:
        path = work / f"round-{number:04}.json"
        if not path.exists():
            chance = random.Random(number)
            texts = invent_prompts(llm, chance)
            for source, count in PROMPTS_PER_ROUND.items():
                texts += pools[source][number * count : (number + 1) * count]
            params = [
                SamplingParams(temperature=0.6, min_p=0.1, max_tokens=160, seed=chance.getrandbits(63)) for _ in texts
            ]
            results = llm.chat([[{"role": "user", "content": text}] for text in texts], params)
            answers = [{"text": r.outputs[0].text, "tokens": len(r.outputs[0].token_ids)} for r in results]
            with atomic_path(path) as temporary:
                temporary.write_text(json.dumps(answers))
        number += shards


def read_answers(work: Path) -> list[dict]:
    return [answer for path in sorted(work.glob("round-*.json")) for answer in json.loads(path.read_text())]


def pack(work: Path) -> None:
    texts = phrase_texts(answer["text"] for answer in read_answers(work))
    with atomic_path(OUTPUT) as temporary:
        temporary.write_bytes(lzma.compress(SEPARATOR.join(texts).encode(), preset=9))
    print(f"{len(texts)} answers, {OUTPUT.stat().st_size} bytes")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["generate", "pack"])
    parser.add_argument("work", type=Path, help="folder for the answers so far")
    parser.add_argument("--prompts", type=Path)
    parser.add_argument("--shard", type=int, default=0)
    parser.add_argument("--shards", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=1_080_000, help="stop after this many, over all shards")
    arguments = parser.parse_args()
    if arguments.action == "pack":
        pack(arguments.work)
    elif arguments.prompts is None:
        parser.error("generate needs --prompts")
    else:
        generate(arguments.work, arguments.prompts, arguments.shard, arguments.shards, arguments.tokens)
