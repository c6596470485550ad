"""`thinking_token_budget` closes the reasoning, with and without drafts."""

import logging

import pytest
from support.internals import tokenizer_of
from support.scripted import Chain, alone, answer, greedy, plain, speculating
from support.tiny import make_model

from outrider.engine.reasoning_budget import ReasoningBudget, ReasoningMarks

TEMPLATE = "{% for m in messages %}{{ m.content }}{% endfor %}assistant\n<think>{{ '' if on else '</think>' }}"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = make_model(tmp_path_factory.mktemp("thinker"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.mark.parametrize("budget", [0, 7])
def test_open_reasoning_is_closed_at_the_budget_whatever_the_drafts(model, budget):
    llm, prompt, params = plain(model), "Why? assistant\n<think>", greedy(30, thinking_token_budget=budget)
    closing = tokenizer_of(llm).encode("</think>", add_special_tokens=False)
    [free], draws = alone(llm, [prompt], [greedy(30)])
    tokens = answer(llm, prompt, params).token_ids
    assert tokens[: budget + len(closing)] == free.outputs[0].token_ids[:budget] + closing and len(tokens) == 30
    drafted = answer(speculating(model, Chain(draws), 4), prompt, params)
    assert drafted.token_ids == tokens and drafted.metrics.num_accepted_tokens >= budget // 2


def test_a_reply_without_reasoning_is_left_alone(model):
    llm, messages = plain(model), [{"role": "user", "content": "Hi"}]
    texts = [
        llm.chat(messages, greedy(12, thinking_token_budget=budget), chat_template_kwargs={"on": on})[0].outputs[0].text
        for on, budget in ((False, None), (False, 0), (True, 0))
    ]
    assert texts[0] == texts[1] and texts[2].startswith("</think>")


def test_a_model_that_marks_no_reasoning_warns_once(tmp_path, caplog):
    llm = plain(make_model(tmp_path))
    with caplog.at_level(logging.WARNING, "outrider"):
        texts = [answer(llm, "Hi", greedy(5, thinking_token_budget=budget)).text for budget in (None, 0, 1)]
    assert len(set(texts)) == 1 and caplog.text.count("thinking_token_budget") == 1


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("a <th ink> b c d e", "a <th ink> b c d </ think> e"),
        ("<think> b </th ink> c d e", "<think> b </th ink> c d e"),
        ("a b c d e", "a b c d e"),
    ],
)
def test_marks_are_followed_as_text(written, expected):
    budget, result = ReasoningBudget(ReasoningMarks("<think>", "</think>", False, ["</", "think>"]), 3, str), []
    for token in written.split():
        while (forced := budget.forced) is not None:
            budget.advance(forced)
            result.append(forced)
        budget.advance(token)
        result.append(token)
    assert result == expected.split()
