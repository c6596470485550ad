"""Adds MTP layers to a tiny checkpoint, in the layouts that models are published in."""

import json
import re

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpModel

from support.architectures import _randomize, make_architecture

_QWEN_NAMES = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "eh_proj": "fc", "post_norm": "norm"}

KINDS = {
    "one": ("deepseek_v3", 1, "deepseek", "num_nextn_predict_layers"),
    "three": ("glm4_moe", 3, "deepseek", "num_nextn_predict_layers"),
    "llama": ("llama", 1, "deepseek", "num_mtp_layers"),
    "qwen3_next": ("qwen3_next", 1, "qwen", None),
    "qwen3_5": ("qwen3_5_text", 1, "qwen", "mtp_num_hidden_layers"),
    "qwen3_5_moe": ("qwen3_5_moe_text", 1, "qwen", "mtp_num_hidden_layers"),
}


def load_target(folder):
    config = json.loads((folder / "config.json").read_text())
    seeing = config["architectures"][0].endswith("ConditionalGeneration")
    auto = transformers.AutoModelForImageTextToText if seeing else transformers.AutoModelForCausalLM
    return auto.from_pretrained(folder, attn_implementation="eager")


def random_mtp(model, count):
    config = model.config.get_text_config()
    config.num_mtp_layers = count
    if getattr(config, "layer_types", None):
        config.mtp_layer_types = ["full_attention"] * count
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(1)
        mtp = MtpModel(model, count).eval()
        _randomize(mtp.layers)
    return mtp


def save_mtp(folder, mtp, *, layout, count_key):
    """`layout` is "deepseek" or "qwen". With no `count_key`, config.json does not mention the layers."""
    config = json.loads((folder / "config.json").read_text())
    text, tensors = config.get("text_config", config), load_file(folder / "model.safetensors")
    for name, tensor in _one_expert_at_a_time(mtp.layers.state_dict()):
        index, part, rest = name.split(".", 2)
        if layout == "qwen":
            stored = f"mtp.layers.{index}.{rest}" if part == "mtp_block" else f"mtp.{_QWEN_NAMES[part]}.{rest}"
        else:
            inner = {"mtp_block": "", "post_norm": "shared_head.norm."}.get(part, f"{part}.")
            stored = f"model.layers.{text['num_hidden_layers'] + int(index)}.{inner}{rest}"
        tensors[stored] = tensor.clone()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    text.pop("num_mtp_layers", None)
    text.update({count_key: len(mtp.layers)} if count_key else {})
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def _one_expert_at_a_time(tensors):
    for name, tensor in tensors.items():
        if not (found := re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj", name)):
            yield name, tensor
            continue
        kinds = found[2].split("_")
        for index, matrix in enumerate(tensor):
            for kind, part in zip(kinds, matrix.chunk(len(kinds)), strict=True):
                yield f"{found[1]}.{index}.{kind}_proj.weight", part


@torch.no_grad()
def mtp_logits(model, mtp, tokens, num_known, **image_inputs):
    """The draft logits after `tokens`, of which those from `num_known` on are drafts, with no cache of any kind."""
    inner, seen = model.get_decoder(), {}
    hook = inner.register_forward_hook(
        lambda _, args, kwargs, output: seen.update(kwargs, states=output[0]), with_kwargs=True
    )
    model(input_ids=torch.tensor([tokens]), **image_inputs)
    hook.remove()
    embeddings, positions = seen.get("inputs_embeds"), seen.get("position_ids")
    embeddings = mtp.embed_tokens(torch.tensor([tokens])) if embeddings is None else embeddings
    positions = torch.arange(len(tokens))[None] if positions is None else positions
    states = seen["states"][:, : num_known - 1]
    for end in range(num_known, len(tokens) + 1):
        outputs, previous = [], states
        for index in range(len(mtp.layers)):
            rows = slice(index + 1, end)
            y = mtp.forward_layer(index, previous, positions[..., rows], None, inputs_embeds=embeddings[:, rows])
            outputs.append(y[:, -1:])
            previous = y[:, :-1]
        states = torch.cat([states, outputs[-1]], 1)
    return mtp.shared_head(outputs[(len(tokens) - num_known) % len(outputs)])[0, 0]


def with_mtp(folder, kind):
    model_type, count, layout, count_key = KINDS[kind]
    hybrid = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]} if layout == "qwen" else {}
    model = load_target(make_architecture(folder, model_type, **hybrid))
    mtp = random_mtp(model, count)
    return save_mtp(folder, mtp, layout=layout, count_key=count_key), model, mtp
