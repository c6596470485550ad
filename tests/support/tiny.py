"""Tiny seeded random checkpoints, with a tokenizer and a chat template, that Transformers can load too."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from outrider.models.spec import DecoderSpec

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
SPECIAL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message['role'] }}\n{{ message['content'] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
LOGIT_SPREAD = 2.5

_WORDS = " the and of to in is it that was for you with on as are this be at have not"

LLAMA_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "dtype": "bfloat16",
}


def make_model(
    folder: Path,
    family: str = "llama",
    *,
    seed: int = 0,
    shards: int = 1,
    dtype: torch.dtype = torch.float32,
    **config_overrides: Any,
) -> Path:
    """Write a checkpoint into `folder` and return it. The overrides are keys of config.json.

    With fewer than 259 tokens there is no room for the bytes, and the tokenizer knows only the words "w3", "w4", ...
    """
    config = {
        "architectures": [f"{family.capitalize()}ForCausalLM"],
        "model_type": family,
        "vocab_size": 320,
        "hidden_size": 64,
        "intermediate_size": 160,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "tie_word_embeddings": False,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "dtype": str(dtype).removeprefix("torch."),
    }
    if family == "qwen3":
        config["head_dim"] = 32  # As in real Qwen3 models, the heads together are wider than the stream.
    config |= config_overrides
    spec = DecoderSpec.from_config(config)
    folder.mkdir(parents=True, exist_ok=True)
    _write_json(folder / "config.json", config)
    _write_json(folder / "generation_config.json", {key: config[key] for key in ("bos_token_id", "eos_token_id")})
    _write_weights(folder, {name: tensor.to(dtype) for name, tensor in _random_weights(spec, seed).items()}, shards)
    _write_tokenizer(folder, spec.vocab_size)
    return folder


def _random_weights(spec: DecoderSpec, seed: int) -> dict[str, torch.Tensor]:
    generator = torch.Generator().manual_seed(seed)
    weights = {}
    for name, shape in spec.tensor_shapes().items():
        noise = torch.randn(shape, generator=generator)
        if name.endswith("norm.weight"):
            weights[name] = 1 + 0.2 * noise
        elif name.endswith(".bias"):
            weights[name] = 0.1 * noise
        else:
            weights[name] = noise * _gain(name) / shape[1] ** 0.5
    if spec.tied:
        # With gains of one sign, a tied model scores its own input highest and repeats it for ever.
        weights["model.norm.weight"][::2] *= -1
    return weights


def _gain(name: str) -> float:
    """The spread of a matrix's outputs for inputs of spread 1."""
    if "embed_tokens" in name or "lm_head" in name:
        return LOGIT_SPREAD
    # Sharp attention makes the text depend on the context, and strong layers outweigh the embedding.
    return 1.5 if any(part in name for part in ("q_proj", "k_proj", "o_proj", "down_proj")) else 1.0


def _write_weights(folder: Path, weights: dict[str, torch.Tensor], shards: int) -> None:
    if shards == 1:
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
        return
    weight_map: dict[str, str] = {}
    for shard in range(shards):
        file = f"model-{shard + 1:05}-of-{shards:05}.safetensors"
        names = list(weights)[shard::shards]
        save_file({name: weights[name] for name in names}, folder / file, {"format": "pt"})
        weight_map |= dict.fromkeys(names, file)
    _write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": weight_map})


def _write_tokenizer(folder: Path, vocab_size: int) -> None:
    tokenizer = _byte_tokenizer(vocab_size) if vocab_size >= len(SPECIAL_TOKENS) + 256 else _word_tokenizer(vocab_size)
    tokenizer.add_special_tokens(list(SPECIAL_TOKENS))
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = dict(zip(("unk_token", "bos_token", "eos_token"), SPECIAL_TOKENS, strict=True))
    settings |= {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": CHAT_TEMPLATE}
    _write_json(folder / "tokenizer_config.json", settings)


def _byte_tokenizer(vocab_size: int) -> Tokenizer:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    vocab = {token: index for index, token in enumerate([*SPECIAL_TOKENS, *alphabet])}
    words = ["Ġ" + word for word in _WORDS.split()]  # "Ġ" is the byte-level spelling of a space
    pairs = [(word[:end], word[end]) for word in words for end in range(1, len(word))]
    letters = "etaoinshrdlucmfwypvbgkqjxz"
    pairs += [(first, second) for first in letters for second in letters]
    merges = []
    for left, right in pairs:
        if len(vocab) < vocab_size and left + right not in vocab:
            vocab[left + right] = len(vocab)
            merges.append((left, right))
    vocab |= {f"w{index}": index for index in range(len(vocab), vocab_size)}
    tokenizer = Tokenizer(models.BPE(vocab, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _word_tokenizer(vocab_size: int) -> Tokenizer:
    words = [*SPECIAL_TOKENS, *(f"w{index}" for index in range(len(SPECIAL_TOKENS), vocab_size))]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, SPECIAL_TOKENS[0]))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return tokenizer


def _write_json(path: Path, value: dict[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=1), encoding="utf-8")


def with_config(folder, **changes):
    path = make_model(folder) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return folder
