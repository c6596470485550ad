"""Saved recurrent states, pages behind a sliding window, latents and shared keys."""

import pytest
import torch
from support.architectures import make_architecture
from support.internals import cache_shape_of, engine_of, scheduler_of
from support.scripted import (
    BUSH,
    FEW,
    alone,
    first_logits,
    greedy,
    ids,
    is_idle,
    plain,
    random_tokens,
    recording,
    small_pool,
    token_ids,
)
from support.tiny import make_model

from outrider import LLM
from outrider.batch import PAGE_SIZE

pytestmark = pytest.mark.usefixtures("no_prior")


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return make_architecture(tmp_path_factory.mktemp("hybrid"), "qwen3_5_text")


@pytest.fixture(scope="module")
def cold(hybrid):
    return plain(hybrid)


def run_as_if_cold(llm, cold, tokens, max_tokens=4, **fields):
    params = greedy(max_tokens, **FEW, **fields)
    with recording(llm) as draws:
        [result] = llm.generate(ids(tokens), params)
    assert draws == alone(cold, [ids(tokens)], [params])[1]
    return result


def test_a_hybrid_resumes_after_an_answer_near_a_prompts_end_and_where_prompts_parted(hybrid, cold):
    llm, prompt = (
        LLM(hybrid, drafter="ngram", speculative_token_tree=BUSH, max_num_batched_tokens=50),
        random_tokens(150),
    )
    answer = run_as_if_cold(llm, cold, prompt, 70).outputs[0].token_ids
    assert run_as_if_cold(llm, cold, [*prompt, *answer, 9, 8]).num_cached_tokens == 208
    assert run_as_if_cold(llm, cold, [*prompt[:-7], *random_tokens(30, 1)]).num_cached_tokens == 128
    parted = [run_as_if_cold(llm, cold, prompt[:70] + random_tokens(40, seed)) for seed in (2, 3)]
    assert [result.num_cached_tokens for result in parted] == [0, 64]
    assert run_as_if_cold(llm, cold, prompt, cache_salt="other").num_cached_tokens == 0


def test_a_batch_with_one_opening_computes_it_at_most_twice(hybrid, cold):
    llm, opening = LLM(hybrid, drafter="none"), random_tokens(100)
    prompts = [ids(opening + random_tokens(40, seed)) for seed in range(1, 6)]
    results = llm.generate(prompts, greedy(5))
    assert [result.num_cached_tokens for result in results] == [0, 0, 96, 96, 96]
    assert token_ids(results) == token_ids(cold.generate(prompts, greedy(5)))


def test_saved_states_stay_within_their_budget_and_the_oldest_goes(hybrid, cold, monkeypatch):
    monkeypatch.setattr("outrider.llm.memory._WARM_BYTES", 0)
    monkeypatch.setattr("outrider.llm.memory._SAVED_SHARE", 1.0)
    llm = LLM(hybrid, drafter="none", kv_cache_memory_bytes=1 << 22)
    pool = scheduler_of(llm).saved_states.pool
    prompts = [random_tokens(26, seed) for seed in range(pool.num_pages + 1)]
    for prompt in prompts:
        llm.generate(ids(prompt), greedy(1))
    assert len(engine_of(llm).cache.recurrent._saved) == pool.num_pages == pool.num_available
    assert [run_as_if_cold(llm, cold, prompts[at]).num_cached_tokens for at in (-1, 0)] == [16, 0]


@pytest.fixture(params=["native", "transformers"])
def windowed(request, tmp_path):
    if request.param == "native":
        return make_model(tmp_path, "mistral", sliding_window=20)
    return make_architecture(tmp_path, "gemma3_text", sliding_window=20)


def test_pages_behind_a_window_are_freed_and_a_prefix_still_hits(windowed):
    options = {"max_num_batched_tokens": 32, "max_model_len": 400}
    cold = plain(windowed, max_model_len=400)
    budget = 400 // PAGE_SIZE * cache_shape_of(cold).page_bytes * 2 // 3  # too little for every layer's whole text
    llm = LLM(windowed, drafter="ngram", speculative_token_tree=BUSH, kv_cache_memory_bytes=budget, **options)
    pool, prompt = scheduler_of(llm).windows.pool, random_tokens(300)
    assert scheduler_of(cold).windows is None and pool.num_pages < 300 // PAGE_SIZE
    answer = run_as_if_cold(llm, cold, prompt, 60).outputs[0].token_ids
    assert run_as_if_cold(llm, cold, [*prompt, *answer, 9]).num_cached_tokens == 352
    assert run_as_if_cold(llm, cold, prompt[:60]).num_cached_tokens == 0  # those windows' pages have been reused
    assert is_idle(llm) and pool.num_available == pool.num_pages


def test_requests_that_outgrow_the_window_pool_take_turns(windowed):
    cold = plain(windowed, max_model_len=200)
    shape = cache_shape_of(cold)
    budget = 13 * (shape.page_bytes - shape.window_page_bytes) + 4 * shape.window_page_bytes + 2 * shape.page_bytes
    llm = LLM(windowed, drafter="ngram", max_num_batched_tokens=16, max_model_len=200, kv_cache_memory_bytes=budget)
    prompts, params = [ids(random_tokens(9, seed)) for seed in range(5)], [greedy(40, seed=seed) for seed in range(5)]
    with recording(llm) as draws:
        llm.generate(prompts, params)
    assert draws == alone(cold, prompts, params)[1] and scheduler_of(llm).num_preemptions


@pytest.mark.slow
def test_latent_attention_caches_one_head_and_shared_keys_are_held_once(tmp_path):
    latent = cache_shape_of(plain(make_architecture(tmp_path / "latent", "deepseek_v3", dtype=torch.bfloat16)))
    assert latent.layers == ((1, 32 + 8),) * 4
    assert len(cache_shape_of(plain(make_architecture(tmp_path / "shared", "gemma4_text"))).layers) == 2  # of 4 layers


@pytest.mark.slow
def test_a_state_that_a_preempted_request_saves_is_the_right_one(tmp_path):
    """Back from preemption, a request can want its state saved at one length for two reasons."""
    cold = plain(folder := make_architecture(tmp_path, "qwen3_5_text"))
    llm = LLM(folder, drafter="none", max_num_batched_tokens=32, **small_pool(cold, 14))
    prompts = [random_tokens(20 + 3 * seed, seed) for seed in range(4)]
    answers = token_ids(llm.generate(list(map(ids, prompts)), [greedy(110, seed=seed) for seed in range(4)]))
    later = [ids([*(prompt + answer)[:80], 5, 6, 7]) for prompt, answer in zip(prompts, answers, strict=True)][::-1]
    results = [llm.generate(prompt, greedy(8))[0] for prompt in later]
    assert scheduler_of(llm).num_preemptions and any(result.num_cached_tokens == 80 for result in results)
    assert token_ids(results) == token_ids(cold.generate(later, greedy(8)))


@pytest.mark.parametrize("kind", ["native", pytest.param("qwen3_5_text", marks=pytest.mark.slow)])
def test_an_int8_cache_is_smaller_close_to_float32_and_as_exact_with_drafts_and_prefix_hits(tmp_path, kind):
    folder = make_model(tmp_path, head_dim=64) if kind == "native" else make_architecture(tmp_path, kind, head_dim=64)
    full, cold, prompt = plain(folder), plain(folder, kv_cache_dtype="int8"), random_tokens(70, 0, 7)
    assert cache_shape_of(cold).page_bytes / cache_shape_of(full).page_bytes == 68 / 256
    exact, rounded = first_logits(full, prompt), first_logits(cold, prompt)
    assert 0 < (rounded - exact).norm() < 0.05 * exact.norm()
    llm = LLM(folder, drafter="ngram", speculative_token_tree=BUSH, kv_cache_dtype="int8", max_num_batched_tokens=50)
    answer = run_as_if_cold(llm, cold, prompt, 40).outputs[0]
    assert answer.metrics.num_accepted_tokens and run_as_if_cold(llm, cold, prompt + answer.token_ids).num_cached_tokens
