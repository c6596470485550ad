"""An answer ends on the very token where plain decoding ends it, wherever that falls in a run of accepted drafts."""

import pytest
from support.internals import engine_of, tokenizer_of
from support.scripted import (
    Branching,
    Chain,
    Custom,
    alone,
    answer,
    greedy,
    ids,
    is_idle,
    plain,
    random_tokens,
    small_pool,
    speculating,
)
from support.tiny import make_model

from outrider import LLM
from outrider.batch import Tree

PROMPT = ids(random_tokens(11))
LETTER_PAIRS = range(300, 320)  # tokens that are whole ASCII text
DRAFTERS = pytest.mark.parametrize("kind", [Chain, Branching])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def reference(model):
    return plain(model)


def script(reference, params):
    [result], draws = alone(reference, [PROMPT], [params])
    return result.outputs[0], draws


def readable(max_tokens, **fields):
    return greedy(max_tokens, allowed_token_ids=LETTER_PAIRS, frequency_penalty=1.0, **fields)


def forced(llm, text):
    """Makes the model answer `text`, a byte or so a token, with drafts that are always right."""
    engine, tokens = engine_of(llm), tokenizer_of(llm).encode(text)
    start = len(PROMPT["prompt_token_ids"])
    engine.ops.sample = lambda logits, filters, key, position: tokens[position - start]
    engine.drafter = Custom(lambda request: Tree.chain(tokens[len(request.tokens) - start - 1 :][: 1 + num_drafts]))
    num_drafts = engine.planner.reserved_rows
    return len(tokens)


@DRAFTERS
def test_max_tokens_is_met_exactly(model, reference, kind):
    full, draws = script(reference, greedy(30))
    llm = speculating(model, kind(draws), 12)
    for limit in range(1, 30):
        output = answer(llm, PROMPT, greedy(limit, logprobs=0))
        assert (output.token_ids, output.finish_reason) == (full.token_ids[:limit], "length")
        assert len(output.logprobs) == limit
        assert output.metrics.num_accepted_tokens + output.metrics.num_steps == limit - 1
        assert output.metrics.num_accepted_tokens > 0 or limit < 3


@DRAFTERS
def test_a_stop_token_inside_a_run(model, reference, kind):
    full, draws = script(reference, readable(30))
    llm = speculating(model, kind(draws), 12)
    for token in full.token_ids[:14]:
        output = answer(llm, PROMPT, readable(30, stop_token_ids=[0, token]))
        end = full.token_ids.index(token)
        assert (output.token_ids, output.finish_reason, output.stop_reason) == (
            full.token_ids[: end + 1],
            "stop",
            token,
        )
        assert output.text == tokenizer_of(llm).decode(full.token_ids[:end])
        assert output.metrics.num_accepted_tokens > 0 or end == 0
    assert is_idle(llm)


def test_each_of_the_checkpoints_stop_tokens_ends_an_answer_unless_ignored(tmp_path, reference):
    full, draws = script(reference, greedy(20))
    for end in (0, 1, 4, 6, 8):
        folder = make_model(tmp_path / str(end), eos_token_id=[2, full.token_ids[end]])
        llm = speculating(folder, Chain(draws), 6)
        output = answer(llm, PROMPT, greedy(20, ignore_eos=False))
        assert (output.token_ids, output.finish_reason, output.stop_reason) == (full.token_ids[: end + 1], "stop", None)
        assert answer(llm, PROMPT, greedy(20)).token_ids == full.token_ids


def test_a_stop_token_that_is_only_proposed_stops_nothing(model, reference):
    params = greedy(20, ignore_eos=False)
    llm = speculating(model, Custom(lambda request: Tree.chain([request.tokens[-1], 2, 2])), 2)
    output = answer(llm, PROMPT, params)
    assert (output.token_ids, output.finish_reason) == (answer(reference, PROMPT, params).token_ids, "length")
    assert output.metrics.num_draft_tokens > 30


@DRAFTERS
@pytest.mark.parametrize("least", range(1, 10))
def test_min_tokens_lifts_its_ban_in_the_middle_of_a_run(model, reference, kind, least):
    params = greedy(20, ignore_eos=False, min_tokens=least, logit_bias={2: 100})
    expected, draws = script(reference, params)
    output = answer(speculating(model, kind(draws), 24), PROMPT, params)
    assert output.token_ids == expected.token_ids
    assert (output.token_ids.index(2), output.finish_reason) == (least, "stop")
    assert output.metrics.num_steps == -(-least // (25 if kind is Chain else 7))


@DRAFTERS
def test_a_stop_string_cuts_the_text_wherever_it_falls(model, reference, kind):
    full, draws = script(reference, readable(30))
    llm = speculating(model, kind(draws), 8)
    for start in range(40):
        stop = full.text[start : start + 5]
        expected, params = full.text[: full.text.index(stop)], readable(30, stop=stop)
        output = answer(llm, PROMPT, params)
        assert (output.text, output.finish_reason, output.stop_reason) == (expected, "stop", stop)
        assert output.token_ids == answer(reference, PROMPT, params).token_ids
        assert output.metrics.num_accepted_tokens > 0
        assert "".join(llm.stream(PROMPT, params)) == expected
        assert answer(llm, PROMPT, readable(30, stop=stop, include_stop_str_in_output=True)).text == expected + stop


def test_the_earliest_stop_string_wins(model):
    llm = speculating(model, None, 20)
    output = answer(llm, PROMPT, greedy(forced(llm, "1, 2, 3, 4, 5, 6, 7"), stop=["6", "3"]))
    assert (output.text, output.stop_reason, output.metrics.num_steps) == ("1, 2, ", "3", 1)


def test_a_stop_string_before_min_tokens_is_passed_over(model):
    llm = speculating(model, None, 20)
    output = answer(llm, PROMPT, greedy(forced(llm, "1;2;3;4;5;"), stop=";", min_tokens=4))
    assert (output.text, output.finish_reason) == ("1;2;3", "stop")


def test_a_stop_string_in_the_prompt_does_not_count(reference):
    text = answer(reference, "STOP here", readable(5)).text
    assert answer(reference, "STOP here", readable(5, stop=["STOP", "here" + text[0]])).text == text


@pytest.mark.parametrize("num_drafts", [1, 2, 3, 5])
def test_a_stream_splits_no_character_and_leaks_no_stop_string(model, num_drafts):
    llm = speculating(model, None, num_drafts)
    for text, expected in [("ő 鬱x 🦉🦉 ENDING", None), ("🦉 ENEND! more", "🦉 EN"), ("ő then END", None)]:
        pieces = list(llm.stream(PROMPT, greedy(forced(llm, text), stop="END!")))
        assert "".join(pieces) == (expected or text)
        assert len(pieces) > 1 and all(pieces)
    params = greedy(forced(llm, "x🦉") - 1)
    assert "".join(llm.stream(PROMPT, params)) == answer(llm, PROMPT, params).text == "x\ufffd"


@DRAFTERS
def test_drafts_are_clipped_at_the_context_limit(model, reference, kind):
    prompts = [ids(random_tokens(length, length)) for length in (40, 5, 62, 63)]
    params = [greedy(None, seed=seed, logprobs=2) for seed in range(4)]
    expected, draws = alone(plain(model, max_model_len=64), prompts, params)
    for limits in ({"max_model_len": 64}, small_pool(reference, 4)):
        results = speculating(model, kind(draws), 20, **limits).generate(prompts, params)
        for result, wanted in zip(results, expected, strict=True):
            [output] = result.outputs
            assert (len(result.prompt_token_ids + output.token_ids), output.finish_reason) == (64, "length")
            assert (output.token_ids, output.logprobs) == (wanted.outputs[0].token_ids, wanted.outputs[0].logprobs)
        assert results[0].outputs[0].metrics.num_accepted_tokens > 5


def test_no_row_goes_past_the_models_last_position(tmp_path):
    drafter = Custom(lambda request: Tree.chain([request.tokens[-1]] * 9))
    llm = speculating(make_model(tmp_path, max_position_embeddings=32), drafter, 8)
    output = answer(llm, PROMPT, greedy(1000, trace=True))
    length = len(PROMPT["prompt_token_ids"]) + 1
    for step in output.steps:
        assert len(step.tokens) == min(9, 32 - length)
        length += len(step.accepted) + 1
    assert (length, output.finish_reason) == (32, "length")


def test_the_default_length_is_vllms(model):
    assert len(LLM(model, drafter="none", seed=0).generate(PROMPT)[0].outputs[0].token_ids) == 16
