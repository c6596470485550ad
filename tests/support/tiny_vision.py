"""Tiny seeded random vision-language checkpoints, and images for them."""

import io
import json

import numpy as np
import torch
import transformers
from PIL import Image

from outrider.text.image_processor import ImageProcessor
from support.architectures import _randomize, _scale_logits
from support.tiny import _write_tokenizer

IMAGE_TOKEN = 320
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message['role'] }}\n{% for part in message['content'] %}"
    "{% if part['type'] == 'image' %}<start><image><end>{% else %}{{ part['text'] }}{% endif %}{% endfor %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_TEXT = {
    "vocab_size": 324,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
_TOWER = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_hidden_layers": 1}
_GRID = {"depth": 1, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "out_hidden_size": 64, "patch_size": 4}
_ROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3], "partial_rotary_factor": 1.0}
_MARKS = {
    "image_token_id": IMAGE_TOKEN,
    "vision_start_token_id": 321,
    "vision_end_token_id": 322,
    "video_token_id": 323,
}
_LINEAR = {f"linear_{name}": 16 for name in ("key_head_dim", "value_head_dim")} | {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "layer_types": ["linear_attention", "linear_attention", "full_attention"],
}
_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
}
_SETTINGS = {
    "llava": {
        "vision_config": {"model_type": "clip_vision_model", "image_size": 20, "patch_size": 4} | _TOWER,
        "text_config": {"model_type": "llama"} | _TEXT,
        "image_token_index": IMAGE_TOKEN,
        "vision_feature_layer": -1,
    },
    "qwen2_5_vl": {"vision_config": _GRID, "text_config": _TEXT | {"rope_parameters": _ROPE}} | _MARKS,
    "qwen3_5": {"vision_config": _GRID, "text_config": _TEXT | _LINEAR | {"rope_parameters": _ROPE}} | _MARKS,
    "qwen3_5_moe": {"vision_config": _GRID, "text_config": _TEXT | _LINEAR | _EXPERTS | {"rope_parameters": _ROPE}}
    | _MARKS,
    "qwen3_vl": {
        "vision_config": _GRID | {"deepstack_visual_indexes": [0]},
        "text_config": _TEXT | {"rope_parameters": _ROPE},
    }
    | _MARKS,
    "gemma3": {
        "vision_config": {"image_size": 20, "patch_size": 4} | _TOWER,
        "text_config": _TEXT,
        "image_token_index": IMAGE_TOKEN,
        "mm_tokens_per_image": 25,
    },
}


def make_vision_model(folder, model_type="llava"):
    """Only "llava" has a processor of its own. The others' need torchvision, so `OtherProcessor` stands in."""
    config = transformers.CONFIG_MAPPING[model_type](**json.loads(json.dumps(_SETTINGS[model_type])))
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32).eval()
        _randomize(model)
        _scale_logits(model)
    model.save_pretrained(folder)
    _write_tokenizer(folder, IMAGE_TOKEN)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    tokenizer.add_tokens(["<image>", "<start>", "<end>", "<video>"], special_tokens=True)
    transformers.LlavaProcessor(
        _square_images(),
        tokenizer,
        patch_size=4,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=TEMPLATE,
    ).save_pretrained(folder)
    return folder


def _square_images():
    return transformers.CLIPImageProcessorPil(size={"shortest_edge": 20}, crop_size={"height": 20, "width": 20})


class OtherProcessor:
    def __init__(self, folder):
        self._tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
        self._on_grid = "qwen" in json.loads((folder / "config.json").read_text())["model_type"]
        grid = {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 2000}}
        self._images = transformers.Qwen2VLImageProcessorPil(**grid) if self._on_grid else _square_images()

    def __call__(self, text, images, **options):
        inputs = dict(self._images(images[0], return_tensors="pt"))
        counts = (inputs["image_grid_thw"].prod(1) // 4).tolist() if self._on_grid else [25] * len(images[0])
        first, *rest = text[0].split("<image>")
        spread = first + "".join("<image>" * count + after for count, after in zip(counts, rest, strict=True))
        tokens = self._tokenizer([spread], **options)["input_ids"]
        kinds = "mm_token_type_ids" if self._on_grid else "token_type_ids"
        return inputs | {"input_ids": tokens, kinds: (tokens == IMAGE_TOKEN).long()}


def make_image(seed=0, size=(40, 24)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), dtype=np.uint8))


def other_model(folder, model_type, monkeypatch):
    monkeypatch.setattr(ImageProcessor, "_load", lambda self: OtherProcessor(folder))
    return make_vision_model(folder, model_type)


def about(*images, text="What is it that the picture is for?"):
    return [
        {
            "role": "user",
            "content": [*({"type": "image", "image": one} for one in images), {"type": "text", "text": text}],
        }
    ]


def png(image):
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


TEXT_ONLY = {"logit_bias": dict.fromkeys(range(IMAGE_TOKEN, IMAGE_TOKEN + 4), -100.0)}
