"""Plain float32 decoding against Transformers, on a tiny random model of each family and variant."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.environment import use_back_end
from support.internals import model_of
from support.scripted import alone, greedy, ids, plain, random_tokens
from support.tiny import FAMILIES, make_model
from transformers import AutoModelForCausalLM

SCALINGS = {
    "linear": {"factor": 4.0},
    "llama3": {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64},
    "yarn": {"factor": 8.0, "original_max_position_embeddings": 64},
}
WINDOW = {"use_sliding_window": True, "sliding_window": 8}
VARIANTS = {
    **{family: (family, {}) for family in FAMILIES},
    **{f"{family} tied": (family, {"tie_word_embeddings": True}) for family in FAMILIES},
    "shards": ("llama", {"shards": 3}),
    "bfloat16 file": ("llama", {"dtype": torch.bfloat16}),
    "float16 file": ("qwen2", {"dtype": torch.float16, "tie_word_embeddings": True}),
    "llama biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "qwen3 biases": ("qwen3", {"attention_bias": True}),
    "one KV head": ("llama", {"num_key_value_heads": 1}),
    "a KV head each": ("llama", {"num_key_value_heads": 4, "rms_norm_eps": 0.01}),
    "odd sizes": ("qwen3", {"hidden_size": 72, "intermediate_size": 100, "head_dim": 10, "vocab_size": 323}),
    "mistral window": ("mistral", {"sliding_window": 8}),
    "qwen2 late windows": ("qwen2", WINDOW | {"max_window_layers": 1}),
    "qwen2 window switched off": ("qwen2", {"sliding_window": 8, "max_window_layers": 0}),
    "qwen3 layer types": ("qwen3", WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}),
    "rope_theta": ("llama", {"rope_theta": 100_000.0}),
    "theta in rope_parameters": ("llama", {"rope_parameters": {"rope_type": "default", "rope_theta": 100_000.0}}),
    "rope_scaling with type": ("qwen2", {"rope_scaling": {"type": "yarn", **SCALINGS["yarn"]}}),
}
for kind, settings in SCALINGS.items():
    scaling = {"rope_type": kind, **settings}
    VARIANTS[f"{kind} in rope_scaling"] = ("llama", {"rope_theta": 500.0, "rope_scaling": scaling})
    VARIANTS[f"{kind} in rope_parameters"] = ("qwen3", {"rope_parameters": {"rope_theta": 500.0, **scaling}})

pytestmark = pytest.mark.slow


def their_model(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def compare(folder, prompt, **options):
    """Our logits for a greedy answer, Transformers' for the same tokens, and the answer."""
    [result], draws = alone(plain(folder, **options), [ids(prompt)], [greedy(20)])
    tokens = result.outputs[0].token_ids
    with torch.inference_mode():
        theirs = their_model(folder)(torch.tensor([prompt + tokens[:-1]])).logits[0, len(prompt) - 1 :]
    ours = torch.stack([torch.frombuffer(bytearray(draw.logits), dtype=torch.float32) for draw in draws.values()])
    return ours, theirs, tokens


@pytest.mark.parametrize("back_end", ["cpu", "reference"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_float32_matches_transformers(tmp_path, monkeypatch, variant, back_end):
    use_back_end(monkeypatch, back_end)
    family, overrides = VARIANTS[variant]
    prompt = random_tokens(490 if "rope" in variant else 40)
    ours, theirs, tokens = compare(make_model(tmp_path, family, **overrides), prompt, dtype="float32")
    torch.testing.assert_close(ours, theirs, rtol=0, atol=5e-4)
    assert tokens == theirs.argmax(1).tolist()


@pytest.mark.parametrize(
    ("options", "most"),
    [
        ({"dtype": "float16"}, 0.005),
        ({"dtype": "bfloat16"}, 0.03),
        ({"quantization": "int8"}, 0.1),
        ({"quantization": "int4"}, 0.7),
    ],
)
@pytest.mark.parametrize("family", FAMILIES)
def test_narrow_weights_stay_close(tmp_path, family, options, most):
    ours, theirs, _ = compare(make_model(tmp_path, family), random_tokens(40), **options)
    assert most / 30 < (ours - theirs).norm() / theirs.norm() < most


def test_int4_spares_the_head_and_the_layer_of_a_massive_neuron(tmp_path):
    folder = make_model(tmp_path, "llama")
    tensors = load_file(f"{folder}/model.safetensors")
    for name in "gate", "up":
        tensors[f"model.layers.1.mlp.{name}_proj.weight"][3] *= 5
    save_file(tensors, f"{folder}/model.safetensors")
    model = model_of(plain(folder, quantization="int4"))
    assert [layer.down.weight_type for layer in model._layers[:2]] == ["int4", "int8"]
    assert (model._layers[1].gate_up.weight_type, model.head.weight_type) == ("int4", "int8")


@pytest.mark.parametrize("file", ["config.json", "generation_config.json"])
@pytest.mark.parametrize("family", FAMILIES)
def test_an_answer_ends_where_transformers_ends_it(tmp_path, family, file):
    folder, prompt = make_model(tmp_path, family), random_tokens(12)
    endless = plain(folder).generate(ids(prompt), greedy(30))[0].outputs[0].token_ids
    if file == "config.json":
        (folder / "generation_config.json").unlink()
    settings = json.loads((folder / file).read_text()) | {"eos_token_id": [2, endless[9]]}
    (folder / file).write_text(json.dumps(settings))
    [output] = plain(folder).generate(ids(prompt), greedy(30, ignore_eos=False))[0].outputs
    theirs = their_model(folder).generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=30, pad_token_id=0)
    assert (output.token_ids, output.finish_reason) == (theirs[0, len(prompt) :].tolist(), "stop")
