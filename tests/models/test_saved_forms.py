"""Checkpoints as training tools save them give the logits of the same model saved plainly, on both model paths."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.architectures import make_architecture
from support.scripted import answer, greedy, ids, plain
from support.tiny import make_model

from outrider.models.tensor_names import unwrapped

pytestmark = pytest.mark.usefixtures("no_prior")

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
PATHS = pytest.mark.parametrize("impl", ["native", pytest.param("transformers", marks=pytest.mark.slow)])


def renamed(tensors, old, new):
    return {name.replace(old, new, 1): tensor for name, tensor in tensors.items()}


def with_head(tensors):
    return tensors | {HEAD: tensors[EMBEDDING]}


def with_old_buffers(tensors):
    return tensors | {
        f"model.layers.0.self_attn.rotary_emb.{name}": torch.ones(8) for name in ("inv_freq", "cos_cached")
    }


def with_spares(tensors):
    """A value head, a bias that the config does not ask for, and a layer past the config's last."""
    spare = ("v_head.summary.bias", "model.layers.0.self_attn.o_proj.bias", "model.layers.2.input_layernorm.weight")
    return renamed(tensors, "", "pretrained_model.") | dict.fromkeys(spare, torch.ones(64))


FORMS = {
    "only the head": lambda tensors: renamed(tensors, EMBEDDING, HEAD),
    "compiled under DDP": lambda tensors: renamed(with_head(tensors), "", "module._orig_mod."),
    "a script's own attribute": lambda tensors: renamed(tensors, "", "policy."),
    "no head, with old buffers": lambda tensors: renamed(with_old_buffers(tensors), "model.", ""),
    "spare tensors": with_spares,
}


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("tied"), tie_word_embeddings=True)


@pytest.fixture(scope="module")
def expected(tied):
    results = {}
    return lambda impl: results.get(impl) or results.setdefault(impl, logprobs(tied, impl))


def logprobs(folder, impl="auto"):
    with plain(folder, model_impl=impl) as llm:
        return answer(llm, ids([5, 9, 33, 7]), greedy(3, logprobs=2)).logprobs


def saved(source, folder, change, file="model.safetensors", **config):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)
    (folder / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | config))
    tensors = change(load_file(source / "model.safetensors"))
    if file.endswith(".bin"):
        torch.save(tensors, folder / file)
    else:
        save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / file)
    return folder


@PATHS
@pytest.mark.parametrize("form", FORMS)
def test_a_saved_form_loads_and_only_spare_tensors_get_a_warning(tied, expected, tmp_path, caplog, form, impl):
    assert logprobs(saved(tied, tmp_path, FORMS[form]), impl) == expected(impl)
    warnings = [message for message in caplog.messages if "does not use" in message]
    assert ["o_proj.bias and 2 more" in message for message in warnings] == [True] * (form == "spare tensors")


@pytest.mark.parametrize("architecture", ["LlamaModel", "FSDPLlamaForCausalLM"])
def test_a_pytorch_file_of_a_wrapped_class_loads_natively(tied, expected, tmp_path, architecture):
    def change(tensors):
        return renamed(tensors, "", "_orig_mod.") | {"model.norm._extra_state": None}

    saved(tied, tmp_path, change, "pytorch_model.bin", architectures=[architecture])
    assert logprobs(tmp_path, "native") == expected("native")


@pytest.mark.slow
def test_another_family_loads_with_a_wrapper_and_only_its_head(tmp_path):
    source = make_architecture(tmp_path / "source", "gpt2")

    def change(tensors):
        return renamed(renamed(tensors, "transformer.wte.weight", HEAD), "", "model.")

    assert logprobs(saved(source, tmp_path / "saved", change)) == logprobs(source)


@PATHS
@pytest.mark.parametrize(
    ("change", "is_tied", "message"),
    [
        (lambda tensors: tensors, False, "lacks the tensor lm_head.weight; check"),
        (FORMS["only the head"], False, f"lacks the tensor {EMBEDDING}; check"),
        (lambda tensors: renamed(tensors, "", "a.") | renamed(tensors, "", "b."), True, r"lacks.*it holds [ab]\.model"),
        (
            lambda tensors: renamed(tensors, "q_proj", "q_proj.base_layer") | {"q_proj.lora_A.weight": torch.ones(1)},
            True,
            "q_proj.weight.*never merged",
        ),
    ],
)
def test_a_missing_tensor_is_an_error(tied, tmp_path, change, is_tied, message, impl):
    saved(tied, tmp_path, change, tie_word_embeddings=is_tied)
    with pytest.raises(ValueError, match=message):
        plain(tmp_path, model_impl=impl)


@pytest.mark.parametrize(
    "stored",
    [
        ["model.model.norm.weight", "model.lm_head.weight"],
        ["_forward_module.model.model.norm.weight", "_forward_module.model.lm_head.weight"],
        ["base_model.model.model.norm.weight", "base_model.model.lm_head.base_layer.weight"],
        ["model._orig_mod.norm._checkpoint_wrapped_module.weight", "_fsdp_wrapped_module.lm_head.weight"],
    ],
)
def test_wrappers_leave_the_names(stored):
    assert list(unwrapped(stored).values()) == ["model.norm.weight", HEAD]


@pytest.mark.parametrize(
    ("stored", "has_own_code"),
    [
        (["language_model.model.norm.weight", "language_model.lm_head.weight", "vision_embed_tokens.weight"], False),
        (["model.transformer.wte.weight", "model.transformer.ln_f.weight"], False),
        (["model.a.module.weight", "model.my_orig_mod.weight"], False),
        (["model.norm.weight", "module.model.norm.weight"], False),
        (["llm.model.norm.weight", "llm.lm_head.weight"], True),
    ],
)
def test_a_models_own_names_stay(stored, has_own_code):
    assert list(unwrapped(stored, has_own_code).values()) == stored
