"""`hidden_state_layers`, against Transformers, and against itself under everything that moves rows about."""

import gc
import weakref
from contextlib import suppress

import pytest
import torch
from support import comparison
from support.architectures import make_architecture
from support.comparison import load_reference, reference_states
from support.internals import llm_engine_of, model_of, scheduler_of, spec_of
from support.scripted import (
    BUSH,
    FEW,
    Branching,
    Chain,
    Random,
    alone,
    answer,
    draft_logits,
    greedy,
    ids,
    is_idle,
    plain,
    random_tokens,
    small_pool,
    speculating,
    total,
)
from support.tiny import make_model
from support.tiny_heads import make_head

from outrider import LLM
from outrider.engine.engine import Engine
from outrider.engine.request import HiddenStates, Request
from outrider.llm.llm_engine import SyncClient
from outrider.models.spec import DecoderSpec

pytestmark = pytest.mark.usefixtures("no_prior")

DEPTH = 4
ALL = list(range(DEPTH + 1))
PROMPTS = [ids(random_tokens(41)[:length]) for length in (9, 40, 41, 1)]
LAYERS = [ALL, [4, 1], [2], [0, 3]]
PARAMS = [greedy(30, seed=seed, hidden_state_layers=layers) for seed, layers in enumerate(LAYERS)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"), num_hidden_layers=DEPTH)


@pytest.fixture(scope="module")
def baseline(model):
    return alone(plain(model), PROMPTS, PARAMS)


def assert_matches(reference, result, layers):
    for output in result.outputs:
        expected = reference_states(reference, result.prompt_token_ids + output.token_ids[:-1], layers)
        torch.testing.assert_close(output.hidden_states, expected, atol=1e-3, rtol=1e-3)


def assert_same(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        assert result.outputs[0].token_ids == wanted.outputs[0].token_ids
        assert torch.equal(result.outputs[0].hidden_states, wanted.outputs[0].hidden_states)


def test_rows_match_transformers_in_the_order_of_the_layers_given(model, baseline):
    reference = load_reference(model)
    for result, layers in zip(baseline[0], LAYERS, strict=True):
        assert_matches(reference, result, layers)


def test_the_last_layer_gives_the_logits_after_one_final_norm(model):
    output = answer(plain(model), PROMPTS[0], greedy(12, logprobs=0, hidden_state_layers=[DEPTH]))
    reference = load_reference(model)
    logits = reference.lm_head(reference.model.norm(output.hidden_states[8:, 0]))  # with autograd, as in a trainer
    assert logits.argmax(1).tolist() == output.token_ids
    reported = [entry[token].logprob for entry, token in zip(output.logprobs, output.token_ids, strict=True)]
    assert logits.log_softmax(1).amax(1).tolist() == pytest.approx(reported, abs=1e-3)


@pytest.mark.parametrize("drafter", [Chain, Branching, Random])
def test_drafts_chunks_and_the_prefix_cache_change_no_bit(model, baseline, drafter):
    expected, draws = baseline
    llm = speculating(model, drafter(draws), 8, max_num_batched_tokens=16)
    for _ in range(2):
        results = llm.generate(PROMPTS, PARAMS)
        assert_same(results, expected)
        assert total(results, "num_accepted_tokens") and not any(result.num_cached_tokens for result in results)
    assert llm.generate(PROMPTS[2], greedy(1))[0].num_cached_tokens == 32


@pytest.mark.parametrize("caching", [True, False])
def test_preemption_changes_no_bit(model, baseline, caching):
    expected, draws = baseline
    llm = speculating(model, Branching(draws), 8, enable_prefix_caching=caching, **small_pool(plain(model), 7))
    assert_same(llm.generate(PROMPTS, PARAMS), expected)
    assert scheduler_of(llm).num_preemptions and is_idle(llm)


def test_an_answer_that_stops_at_an_accepted_draft_has_no_row_for_it(model, baseline):
    [whole], draws = baseline[0][0].outputs, baseline[1]
    stop = next(index for index in (2, 3, 4) if whole.token_ids[index] not in whole.token_ids[:index])
    params = greedy(30, stop_token_ids=[whole.token_ids[stop]], hidden_state_layers=ALL)
    output = answer(speculating(model, Chain(draws), 8), PROMPTS[0], params)
    assert output.metrics.num_accepted_tokens == stop
    assert torch.equal(output.hidden_states, whole.hidden_states[: 9 + stop])


def test_each_choice_has_its_own_rows(model):
    [result] = LLM(model).generate(PROMPTS[1], greedy(8, temperature=1, n=3, hidden_state_layers=[1, 4]))
    assert len({tuple(output.token_ids) for output in result.outputs}) == 3
    assert_matches(load_reference(model), result, [1, 4])


@pytest.mark.parametrize("kind", ["eagle", "eagle3"])
def test_a_head_keeps_its_own_taps(model, tmp_path, kind):
    head, runs = make_head(tmp_path, kind, model), []
    for layers in (None, [3, 0]):
        with draft_logits() as drafts:
            llm = LLM(model, drafter=head, speculative_token_tree=BUSH)
            output = answer(llm, PROMPTS[1], greedy(20, **FEW, hidden_state_layers=layers))
        runs.append(drafts)
    assert output.metrics.num_accepted_tokens and runs[0].keys() == runs[1].keys()
    assert all(torch.equal(runs[0][key], runs[1][key]) for key in runs[0])
    expected = answer(plain(model), PROMPTS[1], greedy(20, **FEW, hidden_state_layers=[3, 0]))
    assert torch.equal(output.hidden_states, expected.hidden_states)


@pytest.mark.parametrize(
    ("owner", "name"), [(Request, "append"), (Engine, "_accept_and_commit"), (HiddenStates, "record")]
)
def test_ctrl_c_leaves_no_gap_even_in_the_last_step(model, baseline, monkeypatch, owner, name):
    expected, draws = baseline
    real, llm = getattr(owner, name), speculating(model, Chain(draws), 8)
    for moment in range(1, 31 if name == "append" else 6):
        calls = []

        def interrupted(*args, calls=calls, moment=moment, **kwargs):
            result = real(*args, **kwargs)
            calls.append(None)
            if len(calls) == moment:
                raise KeyboardInterrupt
            return result

        monkeypatch.setattr(owner, name, interrupted)
        generation = llm_engine_of(llm).prepare(PROMPTS[0], PARAMS[0])
        (client := SyncClient(llm_engine_of(llm))).submit(generation)
        while not generation.finished:
            with suppress(KeyboardInterrupt):
                client.poll()
        assert len(calls) >= moment and is_idle(llm)
        assert_same([generation.result()], expected[:1])


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["llama", "gpt2", "gemma2", "qwen3_next", "bloom"])
def test_the_transformers_path_through_drafts_and_mixed_batches(tmp_path, model_type):
    llm, prompts = comparison.open_llm(make_architecture(tmp_path, model_type)), comparison.some_prompts()
    comparison.speculate(llm, prompts)
    depth = spec_of(llm).num_layers
    wanted = [[0, 1], [1], [depth - 1, 0]]
    params = [greedy(length, hidden_state_layers=layers) for length, layers in zip((5, 16, 9), wanted, strict=True)]
    results, reference = llm.generate([ids(prompt) for prompt in prompts], params), load_reference(tmp_path)
    assert total(results, "num_accepted_tokens")
    for result, layers in zip(results, wanted, strict=True):
        assert_matches(reference, result, layers)
    output = answer(llm, ids(prompts[0]), greedy(8, hidden_state_layers=[depth]))
    normed = model_of(llm).final_norm(output.hidden_states[:, 0])
    assert not torch.allclose(normed, output.hidden_states[:, 0], atol=1e-2)
    assert reference.get_output_embeddings()(normed).argmax(1).tolist() == output.token_ids


def test_a_request_that_does_not_ask_is_not_tapped(model, monkeypatch):
    llm, seen = plain(model), []
    real = model_of(llm).forward
    monkeypatch.setattr(model_of(llm), "forward", lambda *args: seen.append(args[2]) or real(*args))
    results = llm.generate(PROMPTS[:2], [greedy(2, hidden_state_layers=[1]), greedy(5)])
    assert [aux and aux.layers for aux in seen] == [(1,), (1,), None, None, None]
    assert results[1].outputs[0].hidden_states is None


def test_states_are_freed_without_the_garbage_collector(model):
    llm = plain(model)
    gc.disable()
    try:
        generation = llm_engine_of(llm).prepare(PROMPTS[0], PARAMS[0])
        list(llm_engine_of(llm).run([generation]))
        states = weakref.ref(generation.answers[0].hidden_states)
        del generation
        assert states() is None
    finally:
        gc.enable()


def test_what_cannot_be_given_is_refused(model, monkeypatch):
    with pytest.raises(ValueError, match=r"hidden_state_layers holds layer id 5.* 0 .* to 4"):
        plain(model).generate("a", greedy(1, hidden_state_layers=[1, 5]))
    with pytest.raises(ValueError, match="hidden_state_layers would be lost"):
        plain(model).stream("a", PARAMS[0])
    monkeypatch.setattr(DecoderSpec, "has_taps", False)
    with pytest.raises(ValueError, match="hidden_state_layers cannot be honoured"):
        plain(model).generate("a", PARAMS[0])
