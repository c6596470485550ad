import copy

import pytest
import torch
from support.tiny import FAMILIES, make_model
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from outrider.models.checkpoint import Checkpoint
from outrider.models.spec import DecoderSpec

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
LLAMA3 = YARN | {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}

pytestmark = pytest.mark.slow


def both(family, **config):
    ours = DecoderSpec.from_config({"model_type": family} | config)
    return ours, AutoConfig.for_model(family, **copy.deepcopy(config))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "config",
    [
        {},
        {"num_hidden_layers": 1, "attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
        {"num_hidden_layers": 1, "head_dim": 48, "num_attention_heads": 64},
    ],
)
def test_defaults_and_tensors_match_transformers(family, config):
    spec, theirs = both(family, **config)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(theirs)
    assert spec.tensor_shapes() == {name: tuple(tensor.shape) for name, tensor in model.named_parameters()}
    assert spec.num_parameters == model.num_parameters()
    assert (spec.norm_eps, spec.max_positions) == (theirs.rms_norm_eps, theirs.max_position_embeddings)
    assert spec.rope.theta == theirs.rope_parameters["rope_theta"]


@pytest.mark.parametrize(
    ("family", "config", "windows"),
    [
        ("llama", {"sliding_window": 8}, (0, 0)),
        ("mistral", {}, (4096, 4096)),
        ("mistral", {"sliding_window": None}, (0, 0)),
        ("mistral", {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}, (8, 0)),
        ("qwen2", {"sliding_window": 8, "max_window_layers": 0}, (0, 0)),
        ("qwen2", {"sliding_window": 8, "use_sliding_window": True}, (0, 0)),
        ("qwen2", {"sliding_window": 8, "use_sliding_window": True, "max_window_layers": 1}, (0, 8)),
        ("qwen3", {"use_sliding_window": True, "layer_types": ["sliding_attention", "full_attention"]}, (4096, 0)),
    ],
)
def test_windows(family, config, windows):
    assert DecoderSpec.from_config({"model_type": family, "num_hidden_layers": 2} | config).windows == windows


@pytest.mark.parametrize("spelling", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize(
    ("scaling", "max_positions"),
    [
        ({}, 2048),
        ({"type": "linear", "factor": 3}, 6144),
        (LLAMA3, 2048),
        (LLAMA3 | {"factor": 3.0, "high_freq_factor": 1.0}, 2048),
        (YARN, 4096),
        ({"type": "yarn", "factor": 3.0}, 6144),
        (YARN | {"factor": None}, 2048),
        (YARN | {"attention_factor": 0.8, "beta_fast": 16, "beta_slow": 2, "truncate": False}, 4096),
        (YARN | {"mscale": 0.7, "mscale_all_dim": 1.2}, 4096),
        (YARN | {"mscale": 0.7}, 4096),
    ],
)
def test_rope_equals_transformers(spelling, scaling, max_positions):
    theta = {"rope_theta": 100000}
    config = theta | {spelling: scaling or None} if spelling == "rope_scaling" else {spelling: scaling | theta}
    spec, theirs = both("llama", **config)
    rotary = LlamaRotaryEmbedding(theirs)
    torch.testing.assert_close(spec.rope.inverse_frequencies(), rotary.inv_freq, rtol=0, atol=0)
    assert spec.rope.attention_factor == pytest.approx(rotary.attention_scaling)
    assert spec.max_positions == max_positions


@pytest.mark.parametrize("key", ["dtype", "torch_dtype"])
def test_dtype_in_both_spellings(key):
    assert DecoderSpec.from_config({"model_type": "llama", key: "bfloat16"}).dtype == "bfloat16"


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "gpt2"}, "'gpt2' has no native decoder.*llama, mistral, qwen2, qwen3"),
        ({"model_type": None}, "model_type is missing"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"hidden_act": "gelu"}, "hidden_act 'gelu'"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "RoPE type 'dynamic'"),
        ({"rope_scaling": {"type": "linear"}}, "lack 'factor'"),
        ({"rope_scaling": "yarn"}, "rope_scaling must be"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 1e6}}}, "by layer type"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"head_dim": 63}, "head_dim 63"),
        ({"head_dim": 258}, "head_dim 258"),
        ({"num_key_value_heads": 5}, "multiple of num_key_value_heads"),
        ({"hidden_size": "4096"}, "hidden_size must be"),
        ({"vocab_size": None}, "vocab_size must be"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings"),
        ({"model_type": "qwen2", "layer_types": ["full_attention"]}, "1 entries for 32 layers"),
        ({"model_type": "qwen2", "layer_types": ["sliding_attention"] * 32}, "no window"),
        ({"model_type": "qwen2", "layer_types": ["linear_attention"] * 32}, "linear_attention"),
    ],
)
def test_unsupported_configs_are_refused_by_name(config, message):
    with pytest.raises(ValueError, match=f"config.json: .*{message}"):
        DecoderSpec.from_config({"model_type": "llama"} | config)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("tied", [False, True])
def test_tiny_models_load_in_transformers_and_write_varied_text(tmp_path, family, tied):
    make_model(tmp_path, family, shards=2, tie_word_embeddings=tied)
    model, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert DecoderSpec.from_config(Checkpoint.open(str(tmp_path)).config).num_parameters == model.num_parameters()
    tokens = model.generate(torch.tensor([[5, 9, 40, 200]]), min_new_tokens=32, max_new_tokens=32, do_sample=False)
    assert len(set(tokens[0, 4:].tolist())) > 16
    assert 2 < model(tokens).logits.std() < 3


@pytest.mark.parametrize(("vocab_size", "text"), [(8, "w3 w7"), (259, "é 🙂"), (320, "it is the sky"), (1200, "tea")])
def test_tiny_tokenizers(tmp_path, vocab_size, text):
    tokenizer = PreTrainedTokenizerFast.from_pretrained(make_model(tmp_path, vocab_size=vocab_size))
    assert (len(tokenizer), tokenizer.eos_token_id) == (vocab_size, 2)
    assert tokenizer.decode(tokenizer.encode(text)) == text
    chat = tokenizer.apply_chat_template([{"role": "user", "content": text}], return_dict=False)
    assert chat[0] == 1 and 2 in chat
