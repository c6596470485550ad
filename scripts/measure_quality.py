"""How far a weight type's next-token distributions are from float32 Transformers', on the model's own answers.

python scripts/measure_quality.py MODEL --prompts FILE [--limit 24] [--max-tokens 64] [--dtype bfloat16]
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from outrider import LLM, SamplingParams
from outrider.text.prompt_files import read_prompts


def main(model: str, prompts: Path, limit: int, max_tokens: int, dtype: str) -> None:
    llm = LLM(model, drafter="none", **({"quantization": dtype} if dtype == "int8" else {"dtype": dtype}))
    reference = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    ops, rows = llm._runner.engine.ops, []
    sample = ops.sample
    ops.sample = lambda logits, *rest: rows.append(logits.clone()) or sample(logits, *rest)
    divergences, agreements = [], []
    for row in read_prompts(prompts)[:limit]:
        rows.clear()
        messages = row.messages or [{"role": "user", "content": row.text}]
        [result] = llm.chat(messages, SamplingParams(temperature=0, max_tokens=max_tokens))
        tokens = result.prompt_token_ids + result.outputs[0].token_ids[:-1]
        with torch.inference_mode():
            exact = reference(torch.tensor([tokens]), logits_to_keep=len(rows)).logits[0].log_softmax(1)
        ours = torch.stack(rows).log_softmax(1)
        divergences += (exact.exp() * (exact - ours)).sum(1).tolist()
        agreements += (exact.argmax(1) == ours.argmax(1)).tolist()
    count = len(divergences)
    divergence, agreement = sum(divergences) / count, sum(agreements) / count
    print(f"{ops.name}, {count} positions: mean KL {divergence:.4f}, same top token {agreement:.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--prompts", type=Path, required=True)
    parser.add_argument("--limit", type=int, default=24)
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--dtype", default="int8", choices=["int8", "bfloat16", "float16", "float32"])
    main(**vars(parser.parse_args()))
