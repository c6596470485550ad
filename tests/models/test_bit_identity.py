"""Transformers' models give a token the same bits with any drafts, in any batch or chunk, and from a cached prefix."""

import logging

import pytest
import torch
from support import comparison
from support.architectures import make_architecture
from support.internals import cache_shape_of, engine_of, loader_of, scheduler_of
from support.scripted import Random, alone, greedy, ids, plain, random_tokens, recording, speculating, total
from transformers.models.llama import modeling_llama

from outrider import LLM

pytestmark = pytest.mark.usefixtures("no_prior")

FAMILIES = [
    "granitemoe",
    "qwen3_5_text",
    *(
        pytest.param(name, marks=pytest.mark.slow)
        for name in """qwen3_moe qwen3_next gemma3_text gemma4_text gpt_oss glm4_moe deepseek_v3 granite
            granitemoehybrid phi3 phimoe smollm3 lfm2 kimi_linear gpt2""".split()  # noqa: SIM905
    ),
]


@pytest.mark.parametrize("model_type", FAMILIES)
def test_every_logit_is_plain_decodings_through_trees_chunks_preemption_and_prefix_hits(tmp_path, model_type):
    folder = make_architecture(tmp_path, model_type, dtype=torch.bfloat16, odd=True)
    opening, options = random_tokens(44, vocab_size=300), {"quantization": "int8", "max_model_len": 96}
    prompts = [ids(opening[:length] + random_tokens(2, length, 300)) for length in (44, 0, 20, 43)]
    params = [greedy(22, temperature=0.9, seed=seed) for seed in range(4)]
    _, expected = alone(roomy := plain(folder, **options), prompts, params)
    budget = 8 * cache_shape_of(roomy).page_bytes
    llm = speculating(
        folder, Random(expected, 300), 9, max_num_batched_tokens=23, kv_cache_memory_bytes=budget, **options
    )
    with recording(llm) as draws:
        results = llm.generate(prompts, params) + llm.generate(prompts[3], params[3])
    assert llm.info["exact"] and llm.info["trees"] and draws == expected and len(draws) == 88
    assert 0 < total(results, "num_accepted_tokens") < total(results, "num_draft_tokens")
    assert scheduler_of(llm).num_preemptions and any(result.num_cached_tokens for result in results)
    recurrent = engine_of(llm).cache.recurrent
    assert recurrent is None or not recurrent.sequences


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["granitemoe", "qwen3_next", "granitemoehybrid", "deepseek_v3", "gemma4_text"])
def test_the_modules_give_their_recordings_bits_and_a_recording_runs_no_module(tmp_path, model_type):
    llm, layers_run = comparison.open_llm(make_architecture(tmp_path, model_type, odd=True)), []
    prompts, engine = [*comparison.some_prompts(), random_tokens(90, vocab_size=300)], engine_of(llm)
    recorded = comparison.speculate(llm, prompts)
    engine.model._layers[0].register_forward_hook(lambda *_: layers_run.append(1))
    assert comparison.same_bits(llm, prompts, recorded) and not layers_run
    for replayer in (*engine.cache.tapes.values(), *engine.model._heads.values()):
        replayer._player = None
    assert comparison.same_bits(llm, prompts, recorded) and layers_run


@pytest.mark.slow
def test_an_op_without_a_kernel_still_runs_and_weakens_the_promise_aloud(tmp_path, monkeypatch, caplog):
    real = modeling_llama.LlamaDecoderLayer.forward
    monkeypatch.setattr(modeling_llama.LlamaDecoderLayer, "forward", lambda self, x, **k: real(self, x.atan(), **k))
    monkeypatch.setenv("OUTRIDER_CACHE", str(tmp_path / "cache"))
    with caplog.at_level(logging.WARNING, "outrider"):
        llm = comparison.open_llm(folder := make_architecture(tmp_path / "model", "llama"))
    assert not llm.info["exact"] and llm.info["trees"] and "no kernel for (atan)" in caplog.text
    assert comparison.errors(folder, comparison.speculate(llm, comparison.some_prompts())).max() < comparison.TOLERANCE


@pytest.mark.slow
def test_the_probe_sees_a_row_whose_last_bit_depends_on_its_batch(tmp_path, monkeypatch):
    real = modeling_llama.LlamaDecoderLayer.forward

    def nudged(self, x, **kwargs):
        return real(self, x * (1 + 2**-22 * (x.shape[1] == 1)), **kwargs)

    monkeypatch.setattr(modeling_llama.LlamaDecoderLayer, "forward", nudged)
    monkeypatch.setenv("OUTRIDER_CACHE", str(tmp_path / "cache"))
    llm = LLM(make_architecture(tmp_path / "model", "llama"), model_impl="transformers")
    assert not llm.info["exact"] and loader_of(llm).why_inexact == "gives a row other bits in another batch"
