"""`LLM` as a user calls it, with good input and bad."""

import gc
import weakref
from dataclasses import fields

import numpy as np
import pytest
import torch
from support.environment import ROOT
from support.internals import engine_of, model_of, tokenizer_of
from support.scripted import answer, greedy, ids, is_idle, plain, random_tokens, small_pool, token_ids
from support.tiny import LLAMA_8B, make_model, with_config

from outrider import LLM, CompletionOutput, Metrics, RequestOutput, SamplingParams
from outrider.config import EngineOptions
from outrider.llm import memory
from outrider.llm.llm_engine import LLMEngine
from outrider.models.checkpoint import Checkpoint

CHAT = [{"role": "user", "content": "Why is the sky blue?"}]
CHAT_TEXT = "<|im_start|>user\nWhy is the sky blue?<|im_end|>\n<|im_start|>assistant\n"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def llm(model):
    return plain(model)


@pytest.fixture
def no_weights(monkeypatch):
    monkeypatch.setattr(Checkpoint, "fetch_weights", lambda self: pytest.fail("the weights were asked for"))


def test_each_form_of_prompt(llm):
    [result] = llm.generate("the sky", greedy(8))
    tokens = result.prompt_token_ids
    assert result.prompt == "the sky" == tokenizer_of(llm).decode(tokens)
    assert result.outputs[0].text == tokenizer_of(llm).decode(result.outputs[0].token_ids)
    forms = ("the sky", {"prompt": "the sky"}, ids(tokens), {"prompt_token_ids": np.array(tokens)})
    results = llm.generate((*forms, {"prompt_token_ids": torch.tensor(tokens)}), greedy(8))
    assert token_ids(results) == token_ids([result]) * 5
    assert [entry.prompt for entry in results] == ["the sky"] * 2 + [None] * 3
    assert llm.generate([]) == []


def test_results_are_in_input_order_whichever_ends_first(llm):
    prompts, lengths = ["one", "two", "three", "four"], [30, 1, 12, 5]
    results = llm.generate(prompts, [greedy(length) for length in lengths])
    assert [result.prompt for result in results] == prompts
    assert [len(tokens) for tokens in token_ids(results)] == lengths


def test_chat_applies_the_template(llm):
    [expected] = llm.generate(CHAT_TEXT, greedy(20))
    [result] = llm.chat(CHAT, greedy(20))
    assert (result.prompt_token_ids, token_ids([result])) == (expected.prompt_token_ids, token_ids([expected]))
    assert token_ids(llm.chat([[{"role": "user", "content": "Hi"}], CHAT], greedy(20)))[1:] == token_ids([expected])
    [unfinished] = llm.chat(CHAT, greedy(1), add_generation_prompt=False, continue_final_message=True)
    assert tokenizer_of(llm).decode(unfinished.prompt_token_ids).endswith("blue?")
    for prompt in (CHAT, CHAT_TEXT, ids(result.prompt_token_ids)):
        assert "".join(llm.stream(prompt, greedy(20))) == result.outputs[0].text


def test_special_tokens_are_left_out_of_the_text_unless_asked_for(llm):
    texts = [answer(llm, "a", greedy(2, logit_bias={1: 100}, skip_special_tokens=skip)).text for skip in (True, False)]
    assert texts == ["", "<|im_start|>" * 2]


def test_several_llms_take_turns_in_one_process(model, tmp_path):
    folders = [model, make_model(tmp_path, "qwen3", seed=1)]
    expected = [answer(plain(folder), CHAT_TEXT, greedy(40)).text for folder in folders]
    assert expected[0] != expected[1]
    llms = [LLM(folder, drafter="none") for folder in folders]
    streams = [llm.stream(CHAT, greedy(40)) for llm in llms]
    starts = [next(stream) for stream in streams]
    assert starts[0] + "".join(streams[0]) == expected[0]
    llms[0].close()
    assert starts[1] + "".join(streams[1]) == expected[1]


def test_overwriting_the_files_changes_a_new_llm_and_not_a_loaded_one(tmp_path):
    loaded = plain(make_model(tmp_path))
    before = answer(loaded, "the sky", greedy(20)).token_ids
    assert answer(plain(make_model(tmp_path, seed=1)), "the sky", greedy(20)).token_ids != before
    assert answer(loaded, "the sky", greedy(20)).token_ids == before


def test_close_frees_the_weights_and_the_cache_at_once(model):
    gc.disable()
    try:
        with plain(model) as llm:
            held = [weakref.ref(model_of(llm)), weakref.ref(engine_of(llm).cache)]
            results, stream = llm.generate("a", greedy(3)), llm.stream("a", greedy(100))
            next(stream)
        assert [reference() for reference in held] == [None, None]
    finally:
        gc.enable()
    assert len(results[0].outputs[0].token_ids) == 3
    for call in (lambda: llm.generate("a"), lambda: llm.chat(CHAT), lambda: llm.stream("a"), lambda: next(stream)):
        with pytest.raises(ValueError, match="closed; create a new one"):
            call()
    llm.close()


def test_torchs_global_settings_change_nothing(model, llm):
    params = greedy(10, temperature=0.8, logit_bias={5: 1.3}, frequency_penalty=0.3, logprobs=1)
    expected = answer(llm, "the sky", params)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.inference_mode():
            other = plain(model)
        output = answer(other, "the sky", params)
    finally:
        torch.set_default_dtype(torch.float32)
    assert output.logprobs == expected.logprobs


@pytest.mark.parametrize(
    ("prompt", "params", "message"),
    [
        ("", {}, "prompt is empty; give at least one token"),
        (ids([]), {}, "prompt is empty"),
        (ids([5] * 512), {}, r"maximum context length is 512 tokens .* 512 tokens leave no room"),
        ("x" * 1_000_000, {}, "1000000 characters.*; shorten it"),
        (ids([5, -1]), {}, "prompt_token_ids holds token id -1.*; use 0 to 319"),
        (ids([320]), {}, "prompt_token_ids holds token id 320"),
        (ids([2**70]), {}, "out of range"),
        (ids([1.5]), {}, "flat list of integers"),
        (ids([[5]]), {}, "flat list of integers"),
        (ids([True]), {}, "flat list of integers"),
        ({"prompt_token_ids": None}, {}, "flat list of integers"),
        (None, {}, "must be a string or .* not NoneType"),
        (b"bytes", {}, "not bytes"),
        (CHAT[0], {}, r"use chat\(\)"),
        ("\ud800", {}, "the prompt"),
        ("a", {"stop_token_ids": [320]}, "stop_token_ids holds token id 320"),
        ("a", {"logit_bias": {320: 1}}, "logit_bias holds token id 320"),
        ("a", {"allowed_token_ids": [5, 320]}, "allowed_token_ids holds token id 320"),
        ("a", {"allowed_token_ids": [2], "min_tokens": 1}, "only stop tokens.*; allow another"),
        ("a", {"min_tokens": 512, "max_tokens": None}, "lower min_tokens"),
        ("a", {"prediction": "b"}, "needs the 'lookup' drafter"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_request_is_refused_before_any_work(model, llm, no_weights, monkeypatch, prompt, params, message):
    params = SamplingParams(**params)
    with pytest.raises(ValueError, match=message):
        LLMEngine(EngineOptions(model, drafter="none")).prepare(prompt, params)
    with monkeypatch.context() as patch:
        patch.setattr(engine_of(llm), "step", lambda: pytest.fail("work began"))
        with pytest.raises(ValueError, match=f"^prompt 1: .*{message}"):
            llm.generate(["fine", prompt], [greedy(1), params])
    assert is_idle(llm) and len(answer(llm, ids([5] * 511), greedy(9)).token_ids) == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda llm: llm.generate("a", {"temperature": 0}), "must be a SamplingParams"),
        (lambda llm: llm.generate(["a", "b"], [greedy(1)]), "1 entries for 2 prompts; give one"),
        (lambda llm: llm.generate([5, 6]), "prompt_token_ids"),
        (lambda llm: llm.chat([]), "messages"),
        (lambda llm: llm.chat("hello"), "messages"),
        (lambda llm: llm.chat([{"role": "user"}]), "content"),
        (lambda llm: llm.chat([{"role": "user", "content": "the " * 600}]), "too long.*shorten it"),
        (lambda llm: llm.chat([{"role": "user", "content": "x" * 1_000_000}]), "characters.*shorten it"),
        (lambda llm: llm.chat(CHAT, chat_template_kwargs=["thinking"]), "chat_template_kwargs"),
        (lambda llm: llm.stream(""), "empty"),
        (lambda llm: llm.stream(None), "must be"),
        (lambda llm: llm.stream("a", greedy(1, n=2)), "n above 1 .*; use generate"),
        (lambda llm: llm.stream("a", greedy(1, logprobs=0)), "logprobs .*; use generate"),
    ],
)
def test_a_bad_call_is_refused(llm, call, message):
    with pytest.raises(ValueError, match=message):
        call(llm)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantisation": "int8"}, "no option 'quantisation'; did you mean 'quantization'"),
        ({"quantization": "awq"}, "quantization must be .*'int8'"),
        ({"dtype": "int4"}, "dtype must be one of"),
        ({"device": "cuda"}, "use device 'cpu'"),
        ({"num_speculative_tokens": -1}, "num_speculative_tokens must be an integer from 1"),
        ({"num_speculative_tokens": 8, "max_num_batched_tokens": 8}, "max_num_batched_tokens is 8; raise it"),
        ({"max_model_len": 513}, "above the model's 512 positions; lower it"),
        ({"kv_cache_memory_bytes": 10**15}, "kv_cache_memory_bytes .*; lower it"),
        ({"kv_cache_memory_bytes": 1}, "room for 0 tokens; .*raise kv_cache_memory_bytes"),
        ({"kv_cache_memory_bytes": 20_000, "max_model_len": 100}, "room for 32 tokens; lower max_model_len"),
    ],
    ids=str,
)
def test_a_bad_option_is_refused_before_the_weights(model, no_weights, options, message):
    with pytest.raises(ValueError, match=message):
        LLM(model, **{"drafter": "ngram"} | options)


@pytest.mark.parametrize(("name", "value"), [("OUTRIDER_ISA", "mmx"), ("OUTRIDER_OPS", "abacus")])
def test_a_bad_variable_is_refused_before_the_weights(model, no_weights, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=f"{name}='{value}'.*; .*use"):
        plain(model)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "unheard_of"}, "architecture 'unheard_of' is not known .*; upgrade Transformers"),
        ({"rope_scaling": {"rope_type": "odd"}}, "RoPE type 'odd' is not supported; use"),
        ({"quantization_config": {"quant_method": "hqq"}}, "the method 'hqq'.*; use the original model"),
    ],
)
def test_an_unsupported_model_is_refused_before_the_weights(tmp_path, no_weights, changes, message):
    with pytest.raises(ValueError, match=message):
        plain(with_config(tmp_path, **changes))


def test_too_little_memory_is_found_before_the_weights(tmp_path, no_weights, monkeypatch):
    folder = with_config(tmp_path, **LLAMA_8B)
    monkeypatch.setattr(memory, "available_memory", lambda: 12 * 10**9)
    with pytest.raises(ValueError, match=r"needs 16\.\d GB .* 12\.0 GB is available; use quantization 'int8'"):
        plain(folder)
    with pytest.raises(ValueError, match=r"131072 tokens needs 17\.2 GB .*; lower max_model_len"):
        plain(folder, quantization="int8", max_model_len=131072)
    assert 10_000 < LLMEngine(EngineOptions(folder, drafter="none", quantization="int8")).max_model_len < 30_000
    monkeypatch.setattr(memory, "available_memory", lambda: 4 * 10**9)
    with pytest.raises(ValueError, match=r"4\.0 GB is available; use quantization 'int4', free.* smaller model"):
        plain(folder, quantization="int8")


def test_a_small_cache_shortens_the_context_with_a_warning(model, llm, caplog):
    small = plain(model, kv_cache_memory_bytes=small_pool(llm, 3)["kv_cache_memory_bytes"])
    assert small.max_model_len == 48 and "room for 48 tokens" in caplog.text
    assert len(answer(small, ids(random_tokens(8)), greedy(None)).token_ids) == 40


def test_the_manual_names_every_option_and_result():
    manual = (ROOT / "docs" / "python.md").read_text(encoding="utf-8")
    kinds = (EngineOptions, SamplingParams, RequestOutput, CompletionOutput, Metrics)
    names = [field.name for kind in kinds for field in fields(kind) if field.init]
    assert [name for name in names if f"`{name}`" not in manual] == []
