"""Writes a tiny random GGUF model in any type, with the `gguf` package."""

import json

import gguf
import torch

from support.random_blocks import random_blocks
from support.tiny import CHAT_TEMPLATE, SPECIAL_TOKENS, _byte_tokenizer

VOCAB_SIZE, WIDTH = 320, 256


def make_gguf(path, kinds=("Q4_K", "Q6_K"), *, experts=0, seed=0, settings=None, inner=512, **writer_options):
    """A Llama, or with `experts` a Mixtral. As in Q4_K_M, `attn_v`, `ffn_down` and the table have the last kind."""
    model = json.loads(_byte_tokenizer(VOCAB_SIZE).to_str())["model"]
    own = {"block_count": 2, "context_length": 512, "embedding_length": WIDTH, "feed_forward_length": inner}
    own |= {"attention.head_count": 4, "attention.head_count_kv": 2, "expert_count": experts, "expert_used_count": 2}
    vocabulary = {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": sorted(model["vocab"], key=model["vocab"].get),
        "token_type": [3] * len(SPECIAL_TOKENS) + [1] * (VOCAB_SIZE - len(SPECIAL_TOKENS)),
        "merges": [" ".join(pair) for pair in model["merges"]],
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    everything = {f"llama.{key}": value for key, value in own.items()} | {"tokenizer.chat_template": CHAT_TEMPLATE}
    everything |= {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()} | (settings or {})
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, everything.pop("general.architecture", "llama"), **writer_options)
    for key, value in everything.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))

    stack, end = ((experts,), "_exps") if experts else ((), "")
    layer = {"attn_norm": (WIDTH,), "ffn_norm": (WIDTH,), "attn_q": (WIDTH, WIDTH), "attn_output": (WIDTH, WIDTH)}
    layer |= {"attn_k": (WIDTH // 2, WIDTH), "attn_v": (WIDTH // 2, WIDTH), f"ffn_down{end}": (*stack, WIDTH, inner)}
    layer |= {f"ffn_{half}{end}": (*stack, inner, WIDTH) for half in ("gate", "up")}
    layer |= {"ffn_gate_inp": (experts, WIDTH)} if experts else {}
    shapes = {"token_embd": (VOCAB_SIZE, WIDTH), "output_norm": (WIDTH,), "output": (VOCAB_SIZE, WIDTH)}
    shapes |= {f"blk.{index}.{name}": shape for index in range(2) for name, shape in layer.items()}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        for name, shape in shapes.items():
            if len(shape) == 1 or "gate_inp" in name:
                writer.add_tensor(
                    f"{name}.weight", (torch.rand(shape) + 0.5 if len(shape) == 1 else torch.randn(shape) / 8).numpy()
                )
                continue
            kind = kinds[-any(part in name for part in ("attn_v", "ffn_down", "token_embd"))]
            data = random_blocks(kind, torch.Size(shape[:-1]).numel(), shape[-1]).view(*shape[:-1], -1)
            writer.add_tensor(f"{name}.weight", data.numpy(), raw_dtype=gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
