"""Merging LoRA adapters, against PEFT's own forward pass."""

import json

import pytest
import torch
from support.architectures import make_architecture
from support.commands import outrider, refusal
from support.kernel_checks import relative_error
from support.scripted import first_logits, plain, random_tokens
from support.tiny import make_model
from support.tiny_gguf import make_gguf
from transformers import AutoConfig, AutoModelForCausalLM

from outrider.models.checkpoint import Checkpoint
from outrider.ops.stored import dense

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_prior")]

PROMPT = random_tokens(20)


def train(model, folder, **settings):
    """Save a random adapter, and return the logits that PEFT gives with it."""
    import peft

    torch.manual_seed(0)
    with torch.no_grad():
        before = model(torch.tensor([PROMPT])).logits[0, -1]
        model = peft.get_peft_model(
            model, peft.LoraConfig(**{"r": 4, "target_modules": "all-linear"} | settings)
        ).eval()
        for parameter in model.parameters():
            parameter += parameter.requires_grad * 0.05 * torch.randn_like(parameter)
        model.save_pretrained(folder)
        logits = model(torch.tensor([PROMPT])).logits[0, -1]
    assert relative_error(logits, before) > 0.03
    return logits


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("impl", ["native", "transformers"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"use_rslora": True, "rank_pattern": {"q_proj": 2}, "alpha_pattern": {"q_proj": 3, "layers.1.mlp.up_proj": 20}},
        {"use_dora": True},
        {"target_modules": ["q_proj", "v_proj"], "bias": "all", "lora_bias": True},
        {"target_modules": ["embed_tokens", "q_proj"]},
        {"target_modules": ["lm_head"]},
        {"modules_to_save": ["lm_head", "norm"]},
    ],
    ids=str,
)
def test_an_adapter_gives_pefts_logits(tmp_path, settings, impl):
    base = make_model(tmp_path / "base", "qwen2", tie_word_embeddings=True)
    expected = train(AutoModelForCausalLM.from_pretrained(base), tmp_path / "adapter", **settings)
    for llm in (plain(base, lora=tmp_path / "adapter", model_impl=impl), plain(tmp_path / "adapter", model_impl=impl)):
        assert relative_error(first_logits(llm, PROMPT), expected) < 1e-4


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_gpt2_has_its_inputs_first(tmp_path):
    base = make_architecture(tmp_path / "base", "gpt2")
    expected = train(AutoModelForCausalLM.from_pretrained(base), tmp_path / "adapter", fan_in_fan_out=True)
    assert relative_error(first_logits(plain(tmp_path / "adapter"), PROMPT), expected) < 1e-4


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_may_add_tokens(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(make_model(tmp_path / "base"))
    model.resize_token_embeddings(330, mean_resizing=False)
    expected = train(model, tmp_path / "adapter", modules_to_save=["embed_tokens", "lm_head"])
    assert relative_error(first_logits(plain(tmp_path / "adapter"), PROMPT), expected) < 1e-4


def test_an_adapter_merges_into_a_gguf_file(tmp_path):
    checkpoint = Checkpoint.open(str(file := make_gguf(tmp_path / "model.gguf")))
    checkpoint.fetch_weights()
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(checkpoint.folder))
    model.load_state_dict({name: dense(checkpoint.load(name)) for name in checkpoint.tensors})
    expected = train(model, tmp_path / "adapter", target_modules=["q_proj", "down_proj"])
    assert relative_error(first_logits(plain(file, lora=tmp_path / "adapter"), PROMPT), expected) < 0.04


def test_what_is_not_implemented_or_does_not_fit_is_named(tmp_path):
    base, adapter = make_model(tmp_path / "base"), tmp_path / "adapter"
    train(AutoModelForCausalLM.from_pretrained(base), adapter)
    config = json.loads((path := adapter / "adapter_config.json").read_text())
    changes = {"peft_type": "IA3", "init_lora_weights": "pissa", "layer_replication": [[0, 1]], "a_new_switch": True}
    for key, value in changes.items():
        path.write_text(json.dumps(config | {key: value}))
        assert f"sets {key} to {value!r}, which is not implemented" in refusal(
            "generate", base, "hi", "--lora", adapter
        )
    path.write_text(json.dumps(config | {"base_model_name_or_path": "/gone/base"}))
    assert "give the base as the model, and this as lora" in refusal("generate", adapter, "hi")
    assert "is itself an adapter" in refusal("generate", adapter, "hi", "--lora", adapter)
    assert "lacks adapter_config.json" in refusal("generate", base, "hi", "--lora", base)
    status, _, err = outrider(
        "generate", make_model(tmp_path / "wider", intermediate_size=200), "hi", "--lora", adapter
    )
    assert status == 2 and "but the model has" in err and "its base model is /gone/base" in err


def test_a_job_does_not_resume_under_another_adapter(tmp_path):
    base = make_model(tmp_path / "base")
    train(AutoModelForCausalLM.from_pretrained(base), tmp_path / "adapter")
    (prompts := tmp_path / "prompts.txt").write_text("one\ntwo\n")
    command = "generate", base, "--prompts", prompts, "--output", tmp_path / "answers.jsonl", "--max-tokens", "2"
    assert outrider(*command).status == 0
    assert "differs in the model" in outrider(*command, "--lora", tmp_path / "adapter").err
