"""DSpark and DFlash2 against their upstream packages, and the rarer settings of published heads."""

import json
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from support.architectures import make_architecture
from support.environment import ROOT
from support.internals import drafter_of
from support.scripted import BUSH, FEW, answer, assert_as_if_cold, draft_logits, greedy, ids, plain, random_tokens
from support.tiny import make_model
from support.tiny_heads import make_head
from transformers import AutoModelForCausalLM

from outrider import LLM
from outrider.batch import Batch, Tree
from outrider.drafters import draft_heads, loader
from outrider.drafters.draft_heads import DFlashDrafter
from outrider.kv_cache import CacheShape, KvCache
from outrider.models.decoder import WeightReader
from outrider.models.heads import formats, head_config
from outrider.ops import select_ops

pytestmark = pytest.mark.usefixtures("no_prior")

SAMPLES = ROOT / "tests" / "samples"
PROMPT = ids(random_tokens(40, 0, 96))


@pytest.mark.parametrize("name", ["dflash2", "dspark-vanilla", "dspark-gated", "dspark-rnn"])
def test_a_rescoring_head_drafts_what_its_package_does(tmp_path, monkeypatch, name):
    expected, firsts, real = load_file(SAMPLES / "heads" / "expected.safetensors"), {}, DFlashDrafter.without_pass
    tokens, file = expected[f"{name}.tokens"].tolist(), SAMPLES / "gguf" / "llama3.gguf"
    options = {"tokenizer": make_model(tmp_path, vocab_size=96), "dtype": "float32", "max_model_len": 128}

    def without_pass(self, request, path, count):
        if (probs := real(self, request, path, count)) and len(request.tokens) == 41:
            firsts[path] = next(iter(probs.values()))
        return probs

    monkeypatch.setattr(DFlashDrafter, "without_pass", without_pass)
    llm = LLM(file, drafter=SAMPLES / "heads" / name, num_speculative_tokens=len(tokens), **options)
    with draft_logits() as rows:
        output = answer(llm, PROMPT, greedy(8, trace=True))
    paths, found = (
        [tuple(tokens[:depth]) for depth in range(len(tokens))],
        {p: r for (t, p), r in rows.items() if len(t) == 41},
    )
    assert output.steps[0].tokens[1:] == tokens
    torch.testing.assert_close(
        torch.stack([found[path].topk(6).values for path in paths]), expected[f"{name}.scores"], atol=1e-3, rtol=0
    )
    if "dspark" in name:
        assert [firsts[path] for path in paths] == pytest.approx(expected[f"{name}.confidence"].tolist(), abs=1e-3)
    in_trees = LLM(file, drafter=["lookup", SAMPLES / "heads" / name], speculative_token_tree=BUSH, **options)
    params = greedy(30, temperature=0.9, **FEW)
    assert answer(in_trees, PROMPT, params).token_ids == answer(plain(file, **options), PROMPT, params).token_ids


def test_every_config_of_specforge_is_read_but_for_two_kinds(shared):
    for path in (shared / "fixtures" / "published" / "SpecForge-drafters").glob("*.json"):
        config = head_config.flatten(json.loads(path.read_text()))
        if not any(kind in path.name for kind in ("domino", "peagle")):
            formats.refuse_unsupported(config)
            sizes = {"vocab_size": config["vocab_size"], "num_layers": config.get("num_target_layers", 40)}
            target = SimpleNamespace(hidden_size=config.get("target_hidden_size", config["hidden_size"]), **sizes)
            assert head_config.read_decoder(config, target).hidden_size == config["hidden_size"]


@pytest.mark.parametrize(
    ("ids_given", "taps"), [([1, 17, 32], (2, 18, 33)), ([2, 18, 33], (2, 18, 33)), ([24, 30, 36], (24, 30, 36))]
)
def test_nested_layer_ids_are_read_as_sglang_reads_them(ids_given, taps):
    assert head_config.recorded_taps({"eagle_config": {"eagle_aux_hidden_state_layer_ids": ids_given}}, 36) == taps


def test_a_layer_with_gelu_and_partial_rope_matches_transformers(tmp_path):
    rope = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5}
    settings = {
        "hidden_act": "gelu_pytorch_tanh",
        "num_hidden_layers": 1,
        "rope_parameters": rope,
        "sliding_window": None,
    }
    model = AutoModelForCausalLM.from_pretrained(make_architecture(tmp_path / "phi", "phi3", **settings))
    config, weights = model.config.to_dict() | {"model_type": "llama"}, dict(model.model.layers[0].state_dict())
    spec = head_config.read_decoder(head_config.flatten(config), SimpleNamespace(**config, num_layers=1))
    sizes = [count * spec.head_dim for count in (spec.num_heads, spec.num_kv_heads, spec.num_kv_heads)]
    weights |= zip(
        (f"self_attn.{x}_proj.weight" for x in "qkv"), weights["self_attn.qkv_proj.weight"].split(sizes), strict=True
    )
    weights |= zip(
        ("mlp.gate_proj.weight", "mlp.up_proj.weight"), weights["mlp.gate_up_proj.weight"].chunk(2), strict=True
    )
    weights, ops = {f"own.{name}": tensor for name, tensor in weights.items()}, select_ops("float32")
    layer = WeightReader(SimpleNamespace(tensors=weights, load=weights.get), spec, ops, "float32").layer("own", 0)
    batch, cache = (
        Batch.build([(Tree.chain([0] * 9), 0, [0])]),
        KvCache(ops, CacheShape(((spec.num_kv_heads, spec.head_dim),), torch.float32), 1),
    )
    x, frequencies = torch.randn(9, spec.hidden_size), spec.rope.inverse_frequencies()
    angles = ops.rope_angles(batch.positions, torch.cat([frequencies, 0 * frequencies]), 1.0)
    with torch.no_grad():
        found = model.model.norm(layer.forward(ops, x.clone(), angles, batch, cache.layers[0]))
        torch.testing.assert_close(found, model.model(inputs_embeds=x[None]).last_hidden_state[0], atol=1e-4, rtol=0)
    target = make_model(tmp_path / "target", num_hidden_layers=3)
    head = make_head(tmp_path / "head", "eagle3", target, hidden_act="gelu", partial_rotary_factor=0.25)
    with draft_logits() as rows:
        answer(LLM(target, drafter=head, speculative_token_tree=BUSH), PROMPT, greedy(12, **FEW))
    assert_as_if_cold(rows, target, head, at_least=4)


@pytest.mark.slow
def test_dflash_reads_gemmas_embedding_as_gemma_scales_it(tmp_path):
    target = make_architecture(tmp_path / "gemma", "gemma3_text")
    width, logits = json.loads((target / "config.json").read_text())["hidden_size"], []
    for name, stated in (
        ("own", {}),
        ("same", {"input_embedding_scale": width**0.5}),
        ("plain", {"input_embedding_scale": 1}),
    ):
        with draft_logits() as rows:
            head = make_head(tmp_path / name, "dflash", target, **stated)
            answer(LLM(target, drafter=head, num_speculative_tokens=1), PROMPT, greedy(3))
        logits.append(next(iter(rows.values())))
    assert torch.allclose(logits[0], logits[1], atol=1e-4) and not torch.allclose(logits[0], logits[2], atol=1e-2)


@pytest.mark.parametrize("kind", ["eagle", "dflash"])
def test_a_shared_lm_head_is_pruned_unless_the_text_is_made_of_rare_tokens(tmp_path, monkeypatch, kind):
    target = make_model(tmp_path / "target", num_hidden_layers=3)
    head, runs = make_head(tmp_path / "head", kind, target), []
    for size in (320, 100):
        monkeypatch.setattr(draft_heads, "NUM_SHARED", size)
        monkeypatch.setattr(loader, "_counts", lambda prior, count: torch.zeros(count))
        llm = LLM(target, drafter=head, num_speculative_tokens=1)
        with draft_logits() as rows:
            llm.generate([PROMPT], greedy(3))
            llm.generate(ids(range(200, 240)), greedy(3))
        runs.append((list(rows.values()), drafter_of(llm).learned[0].streamed_bytes))
    (whole, whole_bytes), (pruned, pruned_bytes) = runs
    assert pruned_bytes < whole_bytes and torch.equal(pruned[-1], whole[-1])
    assert len(pruned[0]) == 100 and (pruned[0] - whole[0][:100]).norm() < 0.03 * whole[0][:100].norm()


@pytest.mark.parametrize("kind", ["eagle", "eagle3"])
def test_a_large_stepwise_head_runs_in_int4_with_its_lm_head(tmp_path, monkeypatch, kind):
    target = make_model(tmp_path / "target", num_hidden_layers=3)
    head, runs = make_head(tmp_path / "head", kind, target), []
    monkeypatch.setattr(loader, "_counts", lambda prior, count: torch.zeros(count))
    for least in (1 << 30, 0):
        monkeypatch.setattr(loader, "_INT4_HEAD_BYTES", least)
        llm = LLM(target, drafter=head, num_speculative_tokens=1, quantization="int8")
        with draft_logits() as rows:
            tokens = answer(llm, PROMPT, greedy(6)).token_ids
        runs.append((tokens, next(iter(rows.values())), drafter_of(llm).learned[0].streamed_bytes))
    (tokens, logits, size), (same_tokens, rounded, smaller) = runs
    assert tokens == same_tokens and smaller < 0.6 * size and 0 < (rounded - logits).norm() < 0.4 * logits.norm()
