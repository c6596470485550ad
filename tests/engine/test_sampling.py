"""Sampling, penalties and log-probabilities, against what Transformers computes."""

import itertools
from collections import Counter

import pytest
import torch
from scipy.stats import chisquare
from support.internals import model_of, scheduler_of, tokenizer_of
from support.scripted import (
    Branching,
    Chain,
    Custom,
    Random,
    alone,
    answer,
    greedy,
    ids,
    plain,
    random_tokens,
    small_pool,
    speculating,
    token_ids,
    total,
)
from support.tiny import make_model
from transformers import AutoModelForCausalLM, MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from outrider import SamplingParams
from outrider.batch import Tree
from outrider.engine import engine

PROMPT = random_tokens(6) * 4
SMALL_PROMPT, SMALL_VOCAB, LENGTH = [3, 4, 5, 3, 4], 8, 4
FILTERS = {
    "none": {"temperature": 2.0},
    "top_k": {"temperature": 1.5, "top_k": 3},
    "top_p": {"temperature": 1.5, "top_p": 0.8},
    "min_p": {"temperature": 1.0, "min_p": 0.1},
    "all": {"temperature": 3.0, "min_p": 0.2, "top_k": 5, "top_p": 0.85},
}
GUESSES = {
    "chain": lambda request: Tree.chain([request.tokens[-1], *request.tokens[-3:-1]]),
    "tree": lambda request: Tree([request.tokens[-1], 1, 3, 5, 7, *[0, 4] * 4], [-1, *[0] * 4, *PAIRS], [1.0] * 13),
}
PAIRS = [1, 1, 2, 2, 3, 3, 4, 4]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def small_model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("small"), vocab_size=SMALL_VOCAB)


@pytest.fixture(scope="module")
def theirs(model):
    return AutoModelForCausalLM.from_pretrained(model).requires_grad_(False)


def exact_distribution(folder, temperature, top_k=SMALL_VOCAB, top_p=1.0, min_p=0.0):
    """The probability of every answer."""
    answers = torch.tensor(list(itertools.product(range(SMALL_VOCAB), repeat=LENGTH)))
    tokens = torch.cat([torch.tensor(SMALL_PROMPT).expand(len(answers), -1), answers[:, :-1]], dim=1)
    with torch.inference_mode():
        logits = AutoModelForCausalLM.from_pretrained(folder)(tokens).logits[:, -LENGTH:]
    scores = logits.flatten(0, 1).double() / temperature
    for warper in (MinPLogitsWarper(min_p), TopKLogitsWarper(top_k), TopPLogitsWarper(top_p)):
        scores = warper(None, scores)
    chances = scores.softmax(1).gather(1, answers.view(-1, 1)).view(-1, LENGTH).prod(1)
    return dict(zip(map(tuple, answers.tolist()), chances.tolist(), strict=True))


def goodness_of_fit(folder, guess, filters):
    """The p-value of 4,000 answers, half of them choices of one seed and half from a seed each."""
    common = {"max_tokens": LENGTH, "ignore_eos": True, **filters}
    params = [SamplingParams(seed=-seed, n=1000, **common) for seed in (1, 2)]
    params += [SamplingParams(seed=seed, **common) for seed in range(2000)]
    results = speculating(folder, Custom(guess), 12).generate([ids(SMALL_PROMPT)] * len(params), params)
    assert total(results, "num_accepted_tokens") > 100
    counts = Counter(map(tuple, token_ids(results)))
    expected = {outcome: chance * counts.total() for outcome, chance in exact_distribution(folder, **filters).items()}
    if not all(expected[outcome] for outcome in counts):
        return 0.0
    cells = [[0, 0.0]]  # rare answers are pooled
    for outcome in sorted(expected, key=expected.get):
        if cells[-1][1] >= 10:
            cells.append([0, 0.0])
        cells[-1][0] += counts[outcome]
        cells[-1][1] += expected[outcome]
    assert len(cells) > 15
    return chisquare(*zip(*cells, strict=True)).pvalue


@pytest.mark.slow
@pytest.mark.parametrize(("filters", "guess"), [*((name, "tree") for name in FILTERS), ("none", "chain")])
def test_answers_fit_the_exact_distribution(small_model, filters, guess):
    assert goodness_of_fit(small_model, GUESSES[guess], FILTERS[filters]) > 0.001


@pytest.mark.slow
def test_the_fit_would_catch_an_engine_that_accepts_every_draft(small_model, monkeypatch):
    real = engine.accept

    def accept_everything(ops, request, tree, logits, picks):
        for token in tree.tokens[1:]:
            request.append(token, drafted=True)
        real(ops, request, Tree.chain(tree.tokens[-1:]), logits[-1:])
        return list(range(1, len(tree)))

    monkeypatch.setattr(engine, "accept", accept_everything)
    assert goodness_of_fit(small_model, GUESSES["chain"], FILTERS["none"]) < 1e-9


def test_requests_without_a_seed_differ(model):
    params = SamplingParams(max_tokens=20, ignore_eos=True)
    first, second = plain(model), plain(model)
    results = [result for llm in (first, first, second) for result in llm.generate([ids(PROMPT)] * 3, params)]
    assert len(set(map(tuple, token_ids(results)))) == 9


def test_the_engines_seed_makes_them_repeatable(model):
    params = SamplingParams(max_tokens=20, ignore_eos=True)
    runs = [token_ids(plain(model, seed=seed).generate([ids(PROMPT)] * 2, params)) for seed in (1, 1, 2)]
    assert runs[0] == runs[1] != runs[2]
    assert runs[0][0] != runs[0][1]


@pytest.mark.parametrize("seed", [None, 7])
def test_the_choices_of_one_request_differ(model, seed):
    [result] = plain(model).generate(ids(PROMPT), SamplingParams(n=4, seed=seed, max_tokens=20, ignore_eos=True))
    assert [output.index for output in result.outputs] == [0, 1, 2, 3]
    assert len(set(map(tuple, token_ids([result])))) == 4


def test_a_seed_gives_one_answer_whatever_else_runs(model):
    params, other = greedy(30, temperature=1.0, seed=7), SamplingParams(max_tokens=25)
    [expected], draws = alone(plain(model), [ids(PROMPT)], [params])
    llm = speculating(model, Random(draws), 8)
    results = llm.generate([ids(PROMPT)] * 8, [other] * 3 + [params] + [other] * 4)
    assert token_ids(results)[3] == answer(llm, ids(PROMPT), params).token_ids == expected.outputs[0].token_ids
    assert results[3].outputs[0].metrics.num_accepted_tokens > 0
    assert answer(llm, ids(PROMPT), greedy(30, temperature=1.0, seed=7, n=4)).token_ids == token_ids(results)[3]
    assert answer(llm, ids(PROMPT), greedy(30, temperature=1.0, seed=8)).token_ids != token_ids(results)[3]


@pytest.mark.parametrize(
    "fields", [{"top_k": 1}, {"top_p": 1e-9}, {"min_p": 1.0}, {"temperature": 1e-7}, {"temperature": 5e-324}], ids=str
)
def test_a_filter_that_leaves_one_token_is_greedy(model, fields):
    [expected], draws = alone(plain(model), [ids(PROMPT)], [greedy(30)])
    output = answer(speculating(model, Chain(draws, 3), 4), ids(PROMPT), greedy(30, **{"temperature": 2.0} | fields))
    assert output.token_ids == expected.outputs[0].token_ids
    assert 0 < output.metrics.num_accepted_tokens < output.metrics.num_draft_tokens


def test_a_top_k_above_the_vocabulary_keeps_all(model):
    params = [greedy(20, temperature=1.0, top_k=top_k) for top_k in (0, -1, 320, 10**30)]
    assert len(set(map(tuple, token_ids(plain(model).generate([ids(PROMPT)] * 4, params))))) == 1


def test_an_exact_tie_goes_to_the_lower_id_even_if_the_other_is_drafted(model):
    llm = speculating(model, Custom(lambda request: Tree.chain([request.tokens[-1], 9, 9])), 2)
    model_of(llm).logits = lambda hidden: torch.zeros(len(hidden), 320)
    output = answer(llm, ids(PROMPT), greedy(8, logit_bias={9: 1, 7: 1}))
    assert output.token_ids == [7] * 8 and output.metrics.num_draft_tokens > 0


def test_each_request_keeps_to_its_own_tokens(model):
    allowed = [range(10 * index, 10 * index + 10) for index in range(1, 9)]
    params = [greedy(9 + 3 * i, seed=i, temperature=i % 3, allowed_token_ids=allowed[i]) for i in range(8)]
    expected, draws = alone(plain(model), [ids(PROMPT)] * 8, params)
    results = speculating(model, Random(draws), 6).generate([ids(PROMPT)] * 8, params)
    assert token_ids(results) == token_ids(expected)
    assert all(set(tokens) <= set(own) for tokens, own in zip(token_ids(results), allowed, strict=True))
    assert total(results, "num_accepted_tokens") > 0


def by_the_book(theirs, params):
    """Greedy decoding, with the bias and penalties spelled out."""
    tokens = list(PROMPT)
    for _ in range(params.max_tokens):
        logits = theirs(torch.tensor([tokens])).logits[0, -1].tolist()
        for token, bias in (params.logit_bias or {}).items():
            logits[token] += bias
        for token in set(tokens):
            logits[token] *= params.repetition_penalty ** (-1 if logits[token] > 0 else 1)
        for token, count in Counter(tokens[len(PROMPT) :]).items():
            logits[token] -= params.presence_penalty + count * params.frequency_penalty
        tokens.append(logits.index(max(logits)))
    return tokens[len(PROMPT) :]


@pytest.mark.parametrize(
    "fields",
    [
        {"repetition_penalty": 1.5},
        {"repetition_penalty": 0.7},
        {"presence_penalty": 1.5},
        {"presence_penalty": -2},
        {"frequency_penalty": 1.0},
        {"frequency_penalty": -1.0},
        {"logit_bias": {5: 6, 6: 5}},
        {"logit_bias": {5: 12, 6: 9}, "repetition_penalty": 1.2, "presence_penalty": 0.5, "frequency_penalty": 0.7},
    ],
    ids=str,
)
def test_penalties_count_accepted_tokens_and_no_others(model, theirs, fields):
    params, reference = greedy(60, **fields), plain(model)
    expected = by_the_book(theirs, params)
    assert expected != answer(reference, ids(PROMPT), greedy(60)).token_ids
    results, draws = alone(reference, [ids(PROMPT)], [params])
    assert token_ids(results) == [expected]
    for drafter in (Chain(draws, 4), Branching(draws, shuffle=True)):
        output = answer(speculating(model, drafter, 12), ids(PROMPT), params)
        assert output.token_ids == expected and output.metrics.num_accepted_tokens > 40


def check_logprobs(entries, tokens, rows, num_top):
    for entry, token, row in zip(entries, tokens, rows, strict=True):
        order = row.argsort(descending=True).tolist()
        assert list(entry) == list(dict.fromkeys([token, *order[:num_top]]))
        assert [value.logprob for value in entry.values()] == pytest.approx(row[list(entry)].tolist(), abs=1e-3)
        assert [value.rank for value in entry.values()] == [order.index(token) + 1 for token in entry]


@pytest.mark.parametrize("num_top", [0, 5])
@pytest.mark.parametrize("fields", [{}, {"temperature": 1.5, "top_k": 40, "logit_bias": {7: 9}}], ids=str)
def test_logprobs_are_the_models_own(model, theirs, fields, num_top):
    params = greedy(25, logprobs=num_top, **fields)
    [expected], draws = alone(plain(model), [ids(PROMPT)], [params])
    llm = speculating(model, Branching(draws), 12)
    output = answer(llm, ids(PROMPT), params)
    assert output.logprobs == expected.outputs[0].logprobs and output.metrics.num_accepted_tokens > 15
    rows = theirs(torch.tensor([PROMPT + output.token_ids])).logits[0, len(PROMPT) - 1 : -1].log_softmax(1)
    check_logprobs(output.logprobs, output.token_ids, rows, num_top)
    assert output.cumulative_logprob == pytest.approx(float(rows[range(25), output.token_ids].sum()), abs=1e-2)
    for token, value in (pair for entry in output.logprobs for pair in entry.items()):
        assert value.decoded_token == tokenizer_of(llm).decode([token], skip_special_tokens=False)


@pytest.mark.parametrize("rows", [1, 7, 48, 49, 512])
def test_prompt_logprobs_are_whole_whatever_is_cached_or_chunked(model, theirs, rows):
    prompt, params = random_tokens(110), greedy(2, prompt_logprobs=3, n=2)
    llm = speculating(model, None, None, max_num_batched_tokens=rows)
    [first], [second] = llm.generate(ids(prompt), params), llm.generate(ids(prompt), params)
    assert first.prompt_logprobs == second.prompt_logprobs and first.prompt_logprobs[0] is None
    expected = theirs(torch.tensor([prompt])).logits[0, :-1].log_softmax(1)
    check_logprobs(first.prompt_logprobs[1:], prompt[1:], expected, 3)
    assert llm.generate(ids(prompt), greedy(1))[0].num_cached_tokens == 96
    assert llm.generate(ids(prompt[:1]), params)[0].prompt_logprobs == [None]


def test_logprobs_survive_preemption(model):
    prompts = [ids(random_tokens(length, length)) for length in (10, 75, 30, 41)]
    params = [greedy(20, seed=seed, prompt_logprobs=1, logprobs=1) for seed in range(4)]
    reference = plain(model)
    expected, draws = alone(reference, prompts, params)
    llm = speculating(model, Chain(draws, 2), 2, max_num_batched_tokens=9, **small_pool(reference, 6))
    for result, wanted in zip(llm.generate(prompts, params), expected, strict=True):
        assert result.prompt_logprobs == wanted.prompt_logprobs
        assert result.outputs[0].logprobs == wanted.outputs[0].logprobs
    assert scheduler_of(llm).num_preemptions > 0
