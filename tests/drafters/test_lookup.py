"""The matching drafters, driven by a made-up target whose next token is known."""

import json
import logging
import lzma
import random
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import count

import numpy as np
import pytest
import torch
from support.internals import engine_of, tokenizer_of
from support.tiny import make_model

from outrider import LLM, SamplingParams
from outrider.batch import Tree
from outrider.drafters import prior as prior_module
from outrider.drafters.ensemble import Ensemble
from outrider.drafters.lookup import LookupDrafter, NgramDrafter, SuffixDrafter
from outrider.interfaces import DraftBudget, StepResult
from outrider.ops import select_ops
from outrider.ops.native import core

VOCAB = 2000
IDS = count()


@dataclass
class View:
    tokens: list
    salt: bytes = b"a" * 32
    prediction: list = field(default_factory=list)
    params: SamplingParams = field(default_factory=lambda: SamplingParams(temperature=0))
    noise_key: int = 0
    max_length: int = 2**20
    id: int = field(default_factory=lambda: next(IDS))

    def __post_init__(self):
        self.tokens = list(self.tokens)
        self.num_prompt_tokens = len(self.tokens)


@pytest.fixture(scope="module")
def ops():
    return select_ops("float32")


def lookup(ops, phrases=None, corpus_tokens=2**16):
    prior = None
    if phrases:
        tokens = np.array([token for phrase in phrases for token in [*phrase, -1]], dtype=np.int32)
        prior = Future()
        prior.set_result(core.Prior(tokens, np.frombuffer(core.Prior.sort_places(tokens), dtype=np.int32), VOCAB))
    return LookupDrafter(ops, corpus_tokens, prior)


def text(seed, length):
    """Tokens that never repeat, so that only the source under test can foretell them."""
    return random.Random(seed).sample(range(10, VOCAB), length)


def draft(drafter, view, max_nodes=8, min_prob=0.0, shape=None):
    [tree] = drafter.propose([view], DraftBudget([min_prob] * max_nodes, shape)).trees
    return tree


def chain(length):
    return {"max_nodes": length, "shape": tuple((0,) * depth for depth in range(1, length + 1))}


def decode(drafter, view, logits_after, choose, length, max_nodes=8):
    """Tokens a step, over `length` tokens."""
    steps = 0
    while len(view.tokens) < view.num_prompt_tokens + length:
        tree, before = draft(drafter, view, max_nodes), len(view.tokens)
        paths = [list(view.tokens)]
        for token, parent in zip(tree.tokens[1:], tree.parents[1:], strict=True):
            paths.append([*paths[parent], token])
        logits, node = torch.stack([logits_after(path) for path in paths]), 0
        while node is not None:
            view.tokens.append(choose(logits[node], len(view.tokens)))
            node = tree.child(node, view.tokens[-1])
        drafter.observe(StepResult([view], [tree], [len(view.tokens) - before], logits))
        steps += 1
    drafter.release(view)
    return (len(view.tokens) - view.num_prompt_tokens) / steps


def recite(drafter, view, answer):
    """Tokens a step for a target that says `answer`, and knows nothing of any other path."""
    whole = view.tokens + answer

    def logits_after(path):
        logits = torch.zeros(VOCAB)
        if path == whole[: len(path)]:
            logits[whole[len(path)] if len(path) < len(whole) else 1] = 12
        return logits

    return decode(drafter, view, logits_after, lambda logits, _: int(logits.argmax()), len(answer))


def test_text_that_no_source_knows_gains_nothing(ops):
    tokens = text(0, 140)
    assert recite(lookup(ops), View(tokens[:20]), tokens[20:]) == 1


def test_lookup_copies_from_the_prompt(ops):
    prompt = text(0, 150)
    assert recite(lookup(ops), View(prompt), prompt[10:130]) > 4


def test_the_prior_speeds_up_the_very_first_request(ops):
    answer = text(1, 120)
    assert recite(lookup(ops, [answer] * 40 + [text(2, 500)]), View([2, 3]), answer) > 4


def test_the_prior_prefers_the_longest_context_and_then_the_commonest_token(ops):
    phrases = [[1, 5, 6, 7]] * 50 + [[2, 5, 6, 8]] * 90 + [[3, 4, 6, 9]] * 5
    for prompt, expected in (([1, 5, 6], 7), ([2, 5, 6], 8), ([11, 5, 6], 8), ([3, 4, 6], 9)):
        assert draft(lookup(ops, phrases), View(prompt), **chain(1)).tokens[1] == expected


@pytest.mark.parametrize("make", [lookup, lambda ops: SuffixDrafter(24, 2**16)])
def test_earlier_requests_help_only_those_of_the_same_salt(ops, make):
    drafter, answer = make(ops), text(3, 100)
    assert recite(drafter, View([2, 3]), answer) == 1
    assert recite(drafter, View([4, 5], salt=b"b" * 32), answer) == 1
    assert recite(drafter, View([6, 7]), answer) > 4


def test_top_tokens_are_recycled_from_rejected_rows(ops):
    drafter, view = lookup(ops, corpus_tokens=0), View([2, 3])
    logits = torch.zeros(2, VOCAB)
    logits[0, 40], logits[1, 77], logits[1, 78] = 12, 12, 10
    view.tokens.append(40)
    drafter.observe(StepResult([view], [Tree([3, 50], [-1, 0], [1, 1])], [1], logits))
    assert draft(drafter, View([9, 3, 50]), 2, shape=((0,), (1,))).tokens == [50, 77, 78]
    assert len(draft(drafter, View([9, 3, 50], salt=b"b" * 32))) == 1
    # The same row is also a hint at what follows the token that won.
    assert draft(drafter, view, **chain(1)).tokens == [40, 77]


def test_a_prediction_is_followed_across_edits(ops):
    tokens = text(4, 400)
    prediction, new = tokens[:300], tokens[300:]
    answer = prediction[:60] + new[:5] + prediction[60:120] + prediction[200:260] + new[5:6] + prediction[261:]
    assert recite(lookup(ops), View([2, 3], prediction=prediction), answer) > 4.5


def test_a_tool_call_that_copies_a_file_is_drafted_through_its_escapes(tmp_path, monkeypatch, no_prior):
    llm = LLM(make_model(tmp_path, max_position_embeddings=2048), drafter="lookup", num_speculative_tokens=16)
    source = "".join(f'{letter}="{number}"\n' for number, letter in enumerate("qwertyuiopasdfghjklzxcvbnm"))
    script, tools = tokenizer_of(llm).encode(json.dumps(source)), [{"type": "function", "function": {"name": "save"}}]

    def num_steps(**options):
        written = iter(script)
        monkeypatch.setattr(engine_of(llm).ops, "sample", lambda *_: next(written))
        params = SamplingParams(temperature=0, max_tokens=len(script), cache_salt=str(options))
        return llm.chat([{"role": "user", "content": source}], params, **options)[0].outputs[0].metrics.num_steps

    assert 3 * num_steps(tools=tools) < num_steps()


def test_a_prediction_keeps_its_place_among_repeated_lines(ops):
    line, names = text(5, 40), range(1, 9)
    prediction = [token for name in names for token in [*line, name]]
    view = View([2, 3], prediction=prediction)
    view.tokens += prediction[: 5 * 41 + 40]
    assert 6 in draft(lookup(ops), view, 2, shape=((0,), (1,))).tokens


def test_drafts_share_the_targets_sampling_noise(ops):
    params, after = SamplingParams(temperature=1), torch.full((20, VOCAB), -30.0)
    for token in range(20):
        after[token, random.Random(token).sample(range(20), 5)] = 0

    def tokens_a_step(drafters_key):
        view = View([2, 3], params=params, noise_key=drafters_key)
        choose = lambda logits, position: ops.sample(logits, params, 7, position)  # noqa: E731
        return decode(lookup(ops), view, lambda path: after[path[-1]], choose, 600, max_nodes=3)

    assert tokens_a_step(7) > 1.3 * tokens_a_step(8)


def test_the_scorer_learns_that_a_source_misleads(ops):
    def claim():
        tree = draft(drafter, View([7, 8, 9, 4, 7, 8, 9], salt=b"z" * 32), **chain(1))
        assert tree.tokens[1] == 4
        return tree.probs[1]

    drafter = lookup(ops, corpus_tokens=0)
    before = claim()
    for seed in range(150):
        a, b, c, d, other = text(seed, 5)
        recite(drafter, View([a, b, c, d, a, b, c], salt=seed.to_bytes(32, "little")), [other])
    assert claim() < before / 2


def test_trees_keep_to_their_budget_and_their_probabilities_are_chances(ops):
    chance = random.Random(0)
    view, drafter = View(chance.choices(range(6), k=300)), lookup(ops)
    for max_nodes, min_prob in ((0, 0), (1, 0), (40, 0), (255, 0.05)):
        tree, paths = draft(drafter, view, max_nodes, min_prob=min_prob), [1.0]
        assert len(tree) == max_nodes + 1 or (min_prob and 1 < len(tree) < 100)
        assert len(set(zip(tree.parents, tree.tokens, strict=True))) == len(tree)
        for node in range(1, len(tree)):
            paths.append(paths[tree.parents[node]] * tree.probs[node])
            siblings = [p for p, parent in zip(tree.probs, tree.parents, strict=True) if parent == tree.parents[node]]
            assert min_prob <= paths[node] * 1.0001 and paths[node] <= paths[node - 1] * 1.0001 and sum(siblings) <= 1


def test_a_fixed_shape_takes_the_ranks_that_it_names():
    view = View([1, 5, 6] * 3 + [1, 7, 8] * 2 + [1, 9, 2, 1])
    tree = draft(SuffixDrafter(1, 0), view, 5, shape=((0,), (2,), (3,), (0, 0), (3, 0)))
    assert (tree.tokens, tree.parents) == ([1, 5, 9, 6], [-1, 0, 0, 1])


def test_logits_that_are_not_numbers_leave_no_trace(ops):
    drafter, view = lookup(ops), View([2, 3, 4, 2])
    view.tokens.append(3)
    logits = torch.full((2, VOCAB), torch.nan)
    logits[1, :4] = torch.inf
    drafter.observe(StepResult([view], [Tree([2, 9], [-1, 0], [1, 1])], [1], logits))
    tree = draft(drafter, view)
    assert tree.tokens[1] == 4 and all(0 <= prob <= 1 for prob in tree.probs)


def test_ngram_takes_the_longest_match_and_then_the_most_recent():
    prompt = [1, 2, 3, 10, 11, 9, 2, 3, 20, 21, 8, 2, 3, 30, 31, 7, 3, 40, 1, 2, 3]
    for lengths, expected in (((1, 5), [10, 11]), ((1, 2), [30, 31]), ((1, 1), [40, 1]), ((4, 5), [])):
        assert draft(NgramDrafter(*lengths), View(prompt), **chain(2)).tokens[1:] == expected
    assert draft(NgramDrafter(1, 5), View([5, 6, 5]), **chain(9)).tokens[1:] == [6, 5]


def test_suffix_takes_the_commonest_continuation_of_the_longest_match():
    prompt = [3, 50] * 9 + [2, 3, 10, 0, 2, 3, 10, 1, 2, 3, 20, 9, 2, 3]
    assert draft(SuffixDrafter(24, 0), View(prompt), **chain(1)).tokens[1] == 10
    assert draft(SuffixDrafter(1, 0), View(prompt), **chain(1)).tokens[1] == 50


def test_the_corpus_is_bounded_and_forgets_its_oldest_text():
    drafter, answers = SuffixDrafter(24, 400), [list(range(100 * i, 100 * i + 90)) for i in range(1, 12)]
    for answer in answers:
        view = View([1])
        view.tokens += answer
        drafter.release(view)
        assert len(drafter.corpus) <= 400
    assert [len(draft(drafter, View(answer[:3]), **chain(1))) for answer in (answers[0], answers[-1])] == [1, 2]


@pytest.mark.parametrize("make", [lookup, lambda ops: SuffixDrafter(24, 0), lambda ops: NgramDrafter(5, 5)])
def test_a_long_run_of_one_token_is_continued(ops, make):
    assert draft(make(ops), View([7] * 8000), **chain(1)).tokens == [7, 7]


def test_merging_keeps_each_path_once_and_the_likeliest_first():
    prompt = [1, 2, 10, 0, 1, 2, 10, 0, 1, 2, 20, 0, 9, 1, 2]
    merged = Ensemble([NgramDrafter(2, 2), SuffixDrafter(2, 0)])
    tree = draft(merged, View(prompt), 12)
    assert len(set(zip(tree.parents, tree.tokens, strict=True))) == len(tree) == 13
    assert draft(merged, View(prompt), 2, shape=((0,), (1,))).tokens == [2, 20, 10]


class Letters:
    """A tokenizer with a token for each character."""

    vocab_size = 128

    def __init__(self, fingerprint):
        self.fingerprint, self.num_calls = fingerprint, 0

    def encode_batch(self, texts):
        self.num_calls += 1
        return [list(text.encode()) for text in texts]


@pytest.fixture
def small_prior(tmp_path, monkeypatch):
    (tmp_path / "prior.xz").write_bytes(lzma.compress(b"\f".join([b"abcdef"] * 50)))
    monkeypatch.setattr(prior_module, "TEXT_PATH", tmp_path / "prior.xz")
    monkeypatch.setenv("OUTRIDER_CACHE", str(tmp_path / "cache"))
    return tmp_path


def continues_abc(ops, encoder):
    drafter = LookupDrafter(ops, 0, prior_module.start_indexing(encoder))
    drafter.wait_until_ready()
    return bytes(draft(drafter, View(b"abc"), **chain(3)).tokens) == b"cdef"


def test_the_prior_is_indexed_once_for_each_tokenizer(ops, small_prior):
    first, again, other = Letters("one"), Letters("one"), Letters("two")
    assert all(continues_abc(ops, encoder) for encoder in (first, again, other))
    assert (first.num_calls, again.num_calls, other.num_calls) == (1, 0, 1)


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data[:-8] + b"\x7f" * 8, lambda data: b""])
def test_a_damaged_index_is_built_again(ops, small_prior, damage):
    assert continues_abc(ops, Letters("one"))
    [path] = (small_prior / "cache/priors").iterdir()
    whole = path.read_bytes()
    path.write_bytes(damage(whole))
    assert continues_abc(ops, Letters("one")) and path.read_bytes() == whole


def test_the_prior_works_without_a_cache(ops, small_prior):
    (small_prior / "cache").write_text("a file where the folder should be")
    assert continues_abc(ops, Letters("one"))


def test_drafting_goes_on_without_a_prior_and_says_so(ops, small_prior, caplog):
    (small_prior / "prior.xz").unlink()
    with caplog.at_level(logging.WARNING, "outrider"):
        assert not continues_abc(ops, Letters("one"))
    assert "without the phrase prior" in caplog.text
