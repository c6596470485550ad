"""The Transformers path, against Transformers. scripts/sweep_architectures.py does the same for every architecture."""

import gc
import json
import logging
import weakref
from importlib.util import find_spec

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import comparison
from support.architectures import make_architecture
from support.commands import outrider
from support.internals import cache_shape_of, checkpoint_of, engine_of, loader_of, model_of, scheduler_of
from support.scripted import BUSH, FEW, answer, draft_logits, greedy, ids, plain, random_tokens, token_ids, total
from support.tiny import make_model
from support.tiny_heads import make_head
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.llama import modeling_llama
from transformers.models.mixtral import modeling_mixtral

from outrider import LLM
from outrider.batch import Batch, Tree
from outrider.interfaces import AuxHiddenStates
from outrider.models.checkpoint import Checkpoint
from outrider.models.decoder import Decoder
from outrider.models.sources import open_model
from outrider.models.transformers_backend.packing import Matmuls, WeightPlaceholder

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_prior")]

WAYS = {
    "trees": (
        "llama",
        "gpt2",
        "gemma2",
        "gemma4_text",
        "phi3",
        "gpt_oss",
        "mixtral",
        "deepseek_v3",
        "opt",
        "diffllama",
        "qwen3_next",
        "lfm2",
        "nemotron_h",
        "mamba2",
    ),
    "chains": ("jamba", "zaya"),
    "own cache": ("bloom", "deepseek_v32", "llama4_text", "rwkv"),
}


@pytest.fixture(autouse=True)
def no_remembered_verdict(tmp_path_factory, monkeypatch):
    """Some tests change Transformers' code, which a verdict is not keyed by."""
    monkeypatch.setenv("OUTRIDER_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    root = tmp_path_factory.mktemp("architectures")
    return lambda name: root / name if (root / name).exists() else make_architecture(root / name, name)


@pytest.mark.parametrize(("way", "model_type"), [(way, name) for way, names in WAYS.items() for name in names])
def test_logits_are_transformers_through_drafts_chunks_and_mixed_batches(tiny, way, model_type):
    with comparison.open_llm(folder := tiny(model_type)) as llm:
        assert comparison.way_of(llm) == way
        results = comparison.speculate(llm, comparison.some_prompts())
        assert not engine_of(llm).cache.states
    assert comparison.errors(folder, results).max() < comparison.TOLERANCE


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [("gemma2", {"sliding_window": 24}), ("llama4_text", {"attention_chunk_size": 24, "floor_scale": 32})],
)
def test_a_span_longer_than_the_probes_texts_holds(tmp_path, model_type, settings):
    folder = make_architecture(tmp_path, model_type, **settings)
    results = comparison.speculate(comparison.open_llm(folder), [random_tokens(20), random_tokens(100, 1)])
    assert comparison.errors(folder, results).max() < comparison.TOLERANCE


def test_the_probe_does_not_multiply_by_full_size_experts(tmp_path):
    AutoConfig.for_model("llama4_text", num_hidden_layers=1, vocab_size=256).save_pretrained(tmp_path)
    save_file({}, tmp_path / "model.safetensors")
    with FlopCounterMode(display=False) as counter:
        loader = open_model(Checkpoint.open(tmp_path))
    assert counter.get_total_flops() < 2 * loader.spec.num_parameters  # those of one dense row
    assert loader.weight_bytes("int8") > 3 * loader.spec.num_parameters


def typical_error(folder, **options):
    results = comparison.speculate(comparison.open_llm(folder, dtype="auto", **options), comparison.some_prompts())
    return comparison.errors(folder, results).median()


@pytest.mark.parametrize("model_type", ["gpt2", "gpt_oss", "qwen3_next", "bloom"])
def test_narrow_weights_stay_close(tmp_path, model_type):
    """These sharp random models magnify int8's error, but unrelated logits would be off by about 4.

    The first bound allows for the kernel sets that round their inputs to bfloat16.
    """
    folder = make_architecture(tmp_path, model_type, dtype=torch.bfloat16)
    assert typical_error(folder) < 0.1 and 1e-3 < typical_error(folder, quantization="int8") < 1


@pytest.mark.parametrize("model_type", ["gpt2", "qwen3_moe"])
def test_int4_takes_every_matrix_but_the_head(tmp_path, model_type):
    folder = make_architecture(tmp_path, model_type, dtype=torch.bfloat16)
    module = model_of(comparison.open_llm(folder, dtype="auto", quantization="int4")).module
    packed = {part: part.forward.layers for part in module.modules() if isinstance(part.forward, Matmuls)}
    assert [weights.weight_type for weights in packed.pop(module.lm_head)] == ["int8"]
    assert {weights.weight_type for layers in packed.values() for weights in layers} == {"int4"}
    assert all(
        isinstance(weight, WeightPlaceholder) for weight in module.parameters() if weight.ndim == 3
    )  # the experts
    assert typical_error(folder, quantization="int8") < typical_error(folder, quantization="int4") < 3


def test_int8_loses_no_more_than_on_the_native_path(tiny):
    native, hosted = (
        typical_error(tiny("llama"), quantization="int8", model_impl=impl) for impl in ("native", "transformers")
    )
    assert hosted < 1.3 * native


def test_auto_picks_the_native_decoder_where_there_is_one(tmp_path, tiny):
    def is_native(folder, **options):
        return isinstance(model_of(plain(folder, **options)), Decoder)

    assert is_native(tiny("llama")) and not is_native(tiny("llama"), model_impl="transformers")
    assert not is_native(tiny("gpt2")) and not is_native(make_architecture(tmp_path, "llama", hidden_act="gelu"))
    with pytest.raises(ValueError, match=r"'gpt2' has no native decoder.*model_impl"):
        plain(tiny("gpt2"), model_impl="native")


@pytest.mark.parametrize("model_type", ["gemma2", "qwen3_next", "bloom"])
def test_preemption_changes_no_token(tiny, model_type):
    prompts = [ids(random_tokens(20, seed)) for seed in range(4)]
    roomy = plain(folder := tiny(model_type))
    budget = 7 * cache_shape_of(roomy).page_bytes
    tight = LLM(folder, drafter="ngram", num_speculative_tokens=3, kv_cache_memory_bytes=budget, max_model_len=64)
    assert token_ids(tight.generate(prompts, greedy(30))) == token_ids(roomy.generate(prompts, greedy(30)))
    assert scheduler_of(tight).num_preemptions > 0


@pytest.mark.parametrize("model_type", ["gemma2", "qwen3_next", "bloom"])
def test_ctrl_c_in_mid_pass_leaves_another_request_whole(tiny, model_type):
    llm, prompt = LLM(tiny(model_type), drafter="ngram", num_speculative_tokens=3), ids([5, 6, 7] * 5)
    expected, engine = answer(llm, prompt, greedy(20, **FEW)).text, engine_of(llm)
    other = llm.stream(prompt, greedy(20, **FEW))
    text = next(other) + next(other)

    def interrupt(*_):
        hook.remove()
        raise KeyboardInterrupt

    for replayer in engine.cache.tapes.values():
        replayer._player = None  # a recording would pass the hook by
    hook = engine.model._layers[-1].register_forward_pre_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        llm.generate(ids(random_tokens(80)), greedy(5))
    assert text + "".join(other) == expected and not engine.cache.states


def test_drafts_stop_at_the_end_of_learned_positions(tmp_path):
    folder = make_architecture(tmp_path, "gpt2", n_positions=64)
    results = comparison.speculate(comparison.open_llm(folder), [random_tokens(54), random_tokens(3, 1)])
    assert len(results[0].outputs[0].token_ids) == 10
    assert comparison.errors(folder, results).max() < comparison.TOLERANCE


def test_a_model_that_keeps_its_own_state_takes_no_tree_and_says_that_it_shares_no_prefix(tiny, caplog):
    with pytest.raises(ValueError, match="verifies chains only; use num_speculative_tokens"):
        LLM(tiny("jamba"), speculative_token_tree=BUSH)
    with caplog.at_level(logging.WARNING, "outrider"):
        llm = LLM(tiny("jamba"))
    results = [llm.generate(ids([5, 6, 7] * 14), greedy(40, trace=True, **FEW))[0] for _ in range(2)]
    assert "prefix cache is off" in caplog.text and results[1].num_cached_tokens == 0
    steps = [step for result in results for step in result.outputs[0].steps]
    assert all(step.parents == list(range(-1, len(step.parents) - 1)) for step in steps)
    assert total(results, "num_accepted_tokens") > 0


def matmuls_of(llm, monkeypatch):
    ops, calls = engine_of(llm).ops, []
    monkeypatch.setattr(ops, "linear", lambda x, weights, real=ops.linear: calls.append(weights) or real(x, weights))
    return calls


def test_the_planner_hears_how_many_experts_a_step_touched(tiny, monkeypatch):
    llm, counts = LLM(tiny("mixtral"), drafter="ngram"), []
    answer(llm, ids([8]), greedy(1))  # the first pass is also recorded and tried
    monkeypatch.setattr(engine_of(llm).planner, "observe", lambda plan, tokens, time: counts.append(time.num_experts))
    answer(llm, ids(random_tokens(60)), greedy(2, speculate=False))
    config = checkpoint_of(llm).config
    assert config["num_local_experts"] >= counts[0] > 2 * counts[1] and counts[1] == config["num_experts_per_tok"]


def test_replaying_accepted_rows_reads_no_weights(tiny, monkeypatch):
    llm = plain(tiny("jamba"))
    engine, calls = engine_of(llm), matmuls_of(llm, monkeypatch)
    with torch.inference_mode():
        engine.model.forward(Batch.build([(Tree.chain([5, 6, 7, 8]), 0, [0])]), engine.cache)
        before = len(calls)
        engine.cache.settle(0, 2, [])
    assert engine.cache.states[0] and len(calls) == before > 0


@pytest.mark.parametrize("model_type", ["gpt2", "gemma2", "qwen3_next", "bloom"])
def test_taps_are_transformers_hidden_states(tiny, model_type):
    engine, tokens = engine_of(plain(folder := tiny(model_type))), random_tokens(9)
    expected = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")(
        torch.tensor([tokens]), output_hidden_states=True
    ).hidden_states
    taps = AuxHiddenStates(tuple(range(len(expected))), torch.empty(9, len(expected), engine.model.hidden_size))
    with torch.inference_mode():
        engine.model.forward(Batch.build([(Tree.chain(tokens), 0, [0])]), engine.cache, taps)
        found = [*taps.states[:, :-1].unbind(1), engine.model.final_norm(taps.states[:, -1])]
    torch.testing.assert_close(torch.stack(found), torch.cat(expected).detach(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ["eagle", "eagle3", "dflash"])
def test_a_head_drafts_the_same_on_either_path(tmp_path, kind):
    target = make_model(tmp_path / "target", num_hidden_layers=3)
    head, found = make_head(tmp_path / "head", kind, target), []
    for impl in ("native", "transformers"):
        with draft_logits() as rows:
            answer(LLM(target, drafter=head, speculative_token_tree=BUSH, model_impl=impl), ids([5, 9, 8]), greedy(9))
        found.append(rows)
    assert len(found[0]) > 8
    torch.testing.assert_close(*found, atol=2e-4, rtol=0)


def test_a_head_is_refused_where_there_is_no_one_stream(tmp_path, tiny):
    with pytest.raises(ValueError, match="a head has no states to read"):
        LLM(tiny("gemma3n_text"), drafter=make_head(tmp_path, "eagle3", tiny("llama")))


@pytest.mark.parametrize("model_type", ["gpt2", "qwen3_next", "bloom"])
def test_a_model_drafting_for_itself_is_always_right(tiny, model_type):
    llm = LLM(tiny(model_type), drafter=tiny(model_type), num_speculative_tokens=3)
    results = llm.generate([ids(random_tokens(length, length)) for length in (2, 40)], greedy(21, temperature=0.8))
    assert total(results, "num_accepted_tokens") == total(results, "num_draft_tokens") == 30


@pytest.mark.parametrize("model_type", ["deepseek_v3", "lfm2", "qwen3_next", "jamba", "bloom"])
def test_a_draft_model_of_another_family_gives_its_own_logits_on_every_branch(tiny, model_type, monkeypatch):
    monkeypatch.setattr("outrider.drafters.loader._DRAFT_MODEL_TYPE", "float32")
    llm, opening = LLM(tiny("llama"), drafter=tiny(model_type), speculative_token_tree=BUSH), random_tokens(32)
    with draft_logits() as rows:
        results = [llm.generate(ids([*opening, last]), greedy(8, **FEW))[0] for last in (5, 6)]
    assert total(results, "num_accepted_tokens") > 0 and results[1].num_cached_tokens == 32
    model = AutoModelForCausalLM.from_pretrained(tiny(model_type), attn_implementation="eager")
    for (text, path), row in rows.items():
        torch.testing.assert_close(row, model(torch.tensor([[*text, *path]])).logits[0, -1], atol=2e-4, rtol=0)


def sabotaged(monkeypatch, change):
    real = modeling_llama.LlamaDecoderLayer.forward
    monkeypatch.setattr(
        modeling_llama.LlamaDecoderLayer, "forward", lambda self, x, *a, **k: real(self, change(x, k), *a, **k)
    )


def test_rows_that_leak_are_refused_by_name_before_the_weights(tiny, monkeypatch):
    monkeypatch.setattr(Checkpoint, "fetch_weights", lambda self: pytest.fail("the weights were asked for"))
    sabotaged(monkeypatch, lambda x, kwargs: x + 0.02 * x.roll(1, 1))
    with pytest.raises(ValueError, match="architecture 'llama' is not supported: it gives other logits"):
        plain(tiny("llama"), model_impl="transformers")


def test_a_dependence_that_shows_only_far_along_is_found(tiny, monkeypatch):
    def scaled_late(x, kwargs):
        cache = kwargs.get("cache") or kwargs.get("past_key_values")
        return 2 * x if cache is not None and cache.get_seq_length() > 200 else x

    sabotaged(monkeypatch, scaled_late)
    assert "length of its cache" in loader_of(plain(tiny("llama"), model_impl="transformers")).verdict.why_not_paged


def test_a_block_that_only_resembles_a_known_one_keeps_its_own_code(tiny, monkeypatch):
    def clamped(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x).clamp(max=1))

    real = modeling_mixtral.MixtralExperts.forward
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", clamped)
    monkeypatch.setattr(modeling_mixtral.MixtralExperts, "forward", lambda *a, **k: -real(*a, **k))
    for folder in (tiny("llama"), tiny("mixtral")):
        results = comparison.speculate(comparison.open_llm(folder), comparison.some_prompts())
        assert comparison.errors(folder, results).max() < comparison.TOLERANCE


def test_loading_holds_one_modules_tensors_at_a_time(tmp_path, monkeypatch):
    folder, real, alive, most = make_architecture(tmp_path, "mixtral", num_hidden_layers=6), Checkpoint.load, [], []

    def load(checkpoint, name):
        alive.append(weakref.ref(tensor := real(checkpoint, name)))
        most.append(sum(one.nbytes for held in alive if (one := held()) is not None))
        return tensor

    monkeypatch.setattr(Checkpoint, "load", load)
    llm = plain(folder, quantization="int8")
    assert 0 < max(most) < sum(info.num_bytes for info in checkpoint_of(llm).tensors.values()) / 5


@pytest.mark.parametrize("impl", ["native", "transformers"])
def test_a_large_embedding_table_stays_in_its_file(tmp_path, monkeypatch, impl):
    def maps_the_file():
        return any(region.path == str(tmp_path / "model.safetensors") for region in psutil.Process().memory_maps())

    folder, options = (
        make_architecture(tmp_path, "llama", vocab_size=2000),
        {"quantization": "int8", "model_impl": impl},
    )
    gc.collect()
    copied = plain(folder, **options)
    assert not maps_the_file()
    monkeypatch.setattr("outrider.ops.stored._MAPPED_TABLE_BYTES", 1000)
    mapped = plain(folder, **options)
    assert maps_the_file()
    assert token_ids(mapped.generate("the", greedy(8))) == token_ids(copied.generate("the", greedy(8)))


@pytest.mark.parametrize(
    "change",
    [
        lambda x, kwargs: (
            x * torch.where(kwargs["position_ids"][..., None] > 20, 2, 1) if (kwargs["position_ids"] > 20).any() else x
        ),
        lambda x, kwargs: x.index_put((kwargs["position_ids"] > 20).nonzero(as_tuple=True), torch.tensor(0.5)),
        lambda x, kwargs: x * torch.tensor([1.0 + (at > 20) for at in kwargs["position_ids"][0].tolist()])[:, None],
    ],
    ids=["a branch", "a shape", "a list"],
)
def test_python_that_depends_on_values_is_not_frozen_into_a_recording(tiny, monkeypatch, change):
    sabotaged(monkeypatch, change)
    results = comparison.speculate(llm := comparison.open_llm(tiny("llama")), comparison.some_prompts())
    assert comparison.way_of(llm) == "trees" and comparison.errors(tiny("llama"), results).max() < comparison.TOLERANCE


def test_long_rope_ends_at_its_switch_unless_more_is_asked_for(tmp_path, caplog):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    folder = make_architecture(tmp_path, "phi3", rope_parameters=rope, original_max_position_embeddings=48)
    with caplog.at_level(logging.WARNING, "outrider"):
        short = comparison.open_llm(folder)
    assert short.max_model_len == 48 and "larger max_model_len" in caplog.text
    long = comparison.open_llm(folder, max_model_len=128)
    for llm, prompts in ((short, comparison.some_prompts()), (long, [random_tokens(60)])):
        assert comparison.errors(folder, comparison.speculate(llm, prompts)).max() < comparison.TOLERANCE


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda tensors: tensors.pop("transformer.h.1.mlp.c_fc.weight"),
            r"lacks the tensor \S+h\.1\.mlp\.c_fc\.weight",
        ),
        (lambda tensors: tensors.update({"transformer.ln_f.bias": torch.ones(3)}), r"ln_f\.bias has shape \(3,\)"),
    ],
)
def test_bad_weights_are_named(tmp_path, change, message):
    tensors = load_file(make_architecture(tmp_path, "gpt2") / "model.safetensors")
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    change(tensors)
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(ValueError, match=message):
        plain(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["GPT2ForSequenceClassification"]}, "is not a causal language model"),
        ({"model_type": "t5"}, "is not a causal language model"),
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, "set trust_remote_code"),
        ({"n_head": "many"}, "config.json was refused by Transformers"),
    ],
)
def test_bad_configs_are_named(tmp_path, changes, message):
    path = make_architecture(tmp_path, "gpt2") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(ValueError, match=message):
        plain(tmp_path)


def test_code_that_comes_with_a_model_runs_on_request(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = make_architecture(tmp_path / "model", "gpt2")
    expected = token_ids(plain(folder).generate("the", greedy(6)))
    (folder / "own.py").write_text(
        "from transformers import GPT2Config, GPT2LMHeadModel\n"
        "class Config(GPT2Config):\n    model_type = 'own'\n"
        "class Model(GPT2LMHeadModel):\n    config_class = Config\n"
    )
    names = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "own", "auto_map": names}
    (folder / "config.json").write_text(json.dumps(config))
    assert token_ids(plain(folder, trust_remote_code=True).generate("the", greedy(6))) == expected


def test_loading_leaves_the_random_state_alone_and_closing_frees_the_model(tiny):
    folder, before = tiny("gpt2"), torch.get_rng_state()
    gc.disable()
    try:
        with plain(folder) as llm:
            module = weakref.ref(model_of(llm).module)
        assert module() is None and torch.equal(torch.get_rng_state(), before)
    finally:
        gc.enable()


def test_a_base_model_continues_the_text_on_the_command_line(tmp_path):
    path = make_architecture(tmp_path, "gpt2") / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"chat_template": None}))
    status, out, err = outrider("generate", tmp_path, "the sky", "--max-tokens", "8", "--ignore-eos", "--json")
    assert status == 0 and "no chat template" in err
    assert [json.loads(out)["token_ids"]] == token_ids(plain(tmp_path).generate("the sky", greedy(8)))


@pytest.mark.skipif(find_spec("timm") is not None, reason="needs timm to be absent")
def test_text_needs_no_package_of_the_vision_towers(tmp_path, caplog):
    folder = make_architecture(tmp_path, "gemma3n_text")
    expected, tensors = token_ids(plain(folder).generate("the", greedy(6))), load_file(folder / "model.safetensors")
    whole = AutoConfig.for_model("gemma3n", text_config=AutoConfig.from_pretrained(folder).to_dict())
    whole.architectures = ["Gemma3nForConditionalGeneration"]
    whole.save_pretrained(folder)
    renamed = {name.replace("model.", "model.language_model.", 1): tensor.clone() for name, tensor in tensors.items()}
    save_file(renamed | {"model.vision_tower.stem": torch.ones(2, 2)}, folder / "model.safetensors", {"format": "pt"})
    with caplog.at_level(logging.WARNING, "outrider"):
        assert token_ids(plain(folder).generate("the", greedy(6))) == expected
    assert "takes only text here, because TimmWrapperModel requires the timm library" in caplog.text
