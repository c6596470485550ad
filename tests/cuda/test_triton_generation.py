"""Whole generations on the Triton kernels: on a GPU if there is one, and otherwise in Triton's interpreter."""

import pytest
from support.environment import use_back_end
from support.internals import engine_of
from support.scripted import greedy, ids, random_tokens, token_ids, total
from support.tiny import make_model
from support.tiny_heads import make_head

from outrider import LLM

pytest.importorskip("triton")
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_prior")]

WORDS = 8  # so few that even a random head is often right
TREE = [(0,), (1,), (2,), (3,), (0, 0), (1, 0), (1, 1)]


def test_speculation_gives_the_text_of_plain_decoding_and_of_the_cpu(tmp_path, monkeypatch):
    target = make_model(tmp_path / "target", vocab_size=WORDS, num_hidden_layers=1, intermediate_size=64)
    head = make_head(tmp_path / "head", "eagle3", target)
    prompts = [ids(random_tokens(length, length, WORDS)) for length in (13, 3)]  # the first answer crosses a page
    params = [greedy(5), greedy(4, temperature=0.9, top_p=0.9)]
    expected = LLM(target, drafter="none", device="cpu").generate(prompts, params)

    use_back_end(monkeypatch, "triton")
    small = {"batch_invariant": True, "kv_cache_memory_bytes": 1 << 18, "max_model_len": 64, "max_num_seqs": 2}
    plain = LLM(target, drafter="none", enforce_eager=True, max_num_batched_tokens=16, **small)
    drafting = LLM(target, drafter=head, speculative_token_tree=TREE, max_num_batched_tokens=16, **small)
    assert engine_of(plain).ops.name == engine_of(drafting).ops.name == "triton"
    results = drafting.generate(prompts, params)
    assert token_ids(results) == token_ids(plain.generate(prompts, params)) == token_ids(expected)
    assert 0 < total(results, "num_accepted_tokens") < total(results, "num_draft_tokens")
    counts = engine_of(drafting).runner.counts
    assert counts["graph_passes"] and counts["device_drafts"] and counts["device_acceptances"]
