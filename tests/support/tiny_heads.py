"""Seeded random draft heads for the models of tiny.py."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

KINDS = ("eagle", "eagle3", "dflash")


def make_head(folder: Path, kind: str, target_folder: Path, seed: int = 0, **config: Any) -> Path:
    """Write a head into `folder` and return it. The keywords are keys of config.json, and the tensors follow them.

    Layer ids are recorded, so any depth of target will do. `draft_vocab_size` gives a scattered reduced vocabulary.
    """
    target = json.loads((target_folder / "config.json").read_text())
    depth = target["num_hidden_layers"]
    base = {key: target[key] for key in ("vocab_size", "hidden_size")}
    base |= {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "num_hidden_layers": 1}
    base |= {"intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    if kind == "eagle3":
        base["eagle_aux_hidden_state_layer_ids"] = sorted({0, depth // 2, depth})
    if kind == "dflash":
        base |= {"architectures": ["DFlashDraftModel"], "model_type": "qwen3", "num_hidden_layers": 2, "block_size": 5}
        base |= {"mask_token_id": 0, "target_layer_ids": sorted({0, depth - 1})}
    config = base | config
    generator = torch.Generator().manual_seed(seed)
    weights = {name: _random(name, shape, generator) for name, shape in _shapes(kind, config).items()}
    size, vocab_size = config.get("draft_vocab_size", config["vocab_size"]), config["vocab_size"]
    if size < vocab_size:
        kept = torch.randperm(vocab_size, generator=generator)[:size].sort().values
        weights["d2t"] = kept - torch.arange(size)
        weights["t2d"] = torch.zeros(vocab_size, dtype=torch.bool).index_fill_(0, kept, True)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=1))
    save_file(weights, folder / "model.safetensors")
    return folder


def _random(name: str, shape: tuple[int, ...], generator: torch.Generator) -> torch.Tensor:
    noise = torch.randn(shape, generator=generator)
    if len(shape) == 2:
        return noise * (2.5 if "lm_head" in name else 1.2) / shape[1] ** 0.5
    return 0.1 * noise if name.endswith(".bias") else 1 + 0.2 * noise


def _shapes(kind: str, config: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    width = config["hidden_size"]
    target_width = config.get("target_hidden_size", width)
    shapes: dict[str, tuple[int, ...]] = {}
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"layers.{index}.{name}": shape for name, shape in _layer(kind, config, index == 0).items()}
    if kind == "eagle":
        shapes["fc.weight"] = (width, 2 * width)
    else:
        shapes["norm.weight"] = (width,)
        count = len(config.get("eagle_aux_hidden_state_layer_ids") or config.get("target_layer_ids") or range(3))
        if config.get("eagle_config", {}).get("use_aux_hidden_state", True):
            shapes["fc.weight"] = (width, count * target_width)
        if config.get("norm_before_fc"):
            shapes["input_norm.weight"] = (count * target_width,)
        if config.get("fc_norm"):
            shapes |= {f"fc_norm.{index}.weight": (target_width,) for index in range(count)}
    if config.get("bias", kind == "eagle"):
        shapes["fc.bias"] = (width,)
    if kind == "dflash":
        shapes["hidden_norm.weight"] = (width,)
    if kind == "eagle3" or "draft_vocab_size" in config or width != target_width:
        shapes["lm_head.weight"] = (config.get("draft_vocab_size", config["vocab_size"]), width)
    if width != target_width:
        shapes["embed_tokens.weight"] = (config["vocab_size"], width)
    return shapes


def _layer(kind: str, config: dict[str, Any], is_first: bool) -> dict[str, tuple[int, ...]]:
    width, inner, head_dim = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * head_dim, config["num_key_value_heads"] * head_dim
    joins = kind == "eagle3" and is_first
    shapes: dict[str, tuple[int, ...]] = {
        "self_attn.o_proj.weight": (width, queries),
        "mlp.gate_proj.weight": (inner, width),
        "mlp.up_proj.weight": (inner, width),
        "mlp.down_proj.weight": (width, inner),
        "post_attention_layernorm.weight": (width,),
    }
    for part, outputs in zip("qkv", (queries, keys, keys), strict=True):
        shapes[f"self_attn.{part}_proj.weight"] = (outputs, 2 * width if joins else width)
        if config.get("qkv_bias") or config.get("attention_bias"):
            shapes[f"self_attn.{part}_proj.bias"] = (outputs,)
    if config.get("attention_bias"):
        shapes["self_attn.o_proj.bias"] = (width,)
    if kind != "eagle" or not is_first:
        shapes["input_layernorm.weight"] = (width,)
    if joins:
        shapes["hidden_norm.weight"] = (width,)
    if config["model_type"] == "qwen3":
        shapes["self_attn.q_norm.weight"] = shapes["self_attn.k_norm.weight"] = (head_dim,)
    return shapes


def rewrite(source: Path, folder: Path, change: Callable = dict, files: str = "safetensors", **config: Any) -> Path:
    """Copy a checkpoint's config and tensors with changes, as "safetensors", "bin" or "shards". None drops a key."""
    folder.mkdir(parents=True)
    merged = json.loads((source / "config.json").read_text()) | config
    (folder / "config.json").write_text(json.dumps({key: value for key, value in merged.items() if value is not None}))
    pickled = source / "pytorch_model.bin"
    tensors = change(torch.load(pickled) if pickled.exists() else load_file(source / "model.safetensors"))
    if files == "bin":
        torch.save(tensors, folder / "pytorch_model.bin")
    elif files == "shards":
        for shard in range(2):
            save_file(dict(list(tensors.items())[shard::2]), folder / f"model-0000{shard + 1}-of-00002.safetensors")
    else:
        save_file(tensors, folder / "model.safetensors")
    return folder
