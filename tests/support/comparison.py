"""Compares the engine with Transformers on one checkpoint, through mixed batches, chunks and branching drafts."""

import random

import torch
from transformers import AutoModelForCausalLM

from outrider import LLM, SamplingParams
from outrider.batch import Tree
from outrider.interfaces import Drafter, Proposal
from support.internals import engine_of, loader_of, spec_of

TOLERANCE = 2e-3  # of a log-probability, in float32
NUM_TOKENS = 16


class HalfRight(Drafter):
    """Knows each answer. Its trees hold the right path for a random way, always behind a wrong sibling."""

    def __init__(self, answers, vocab_size):
        self._answers, self._vocab_size, self._draws = answers, vocab_size, random.Random(0)

    def propose(self, requests, budget):
        return Proposal([self._tree(request, budget.chains) for request in requests])

    def _tree(self, request, chain):
        prompt = tuple(request.tokens[: request.num_prompt_tokens])
        rest = self._answers[prompt][len(request.tokens) - len(prompt) :][:3]
        tree, parent, num_right = Tree.chain(request.tokens[-1:]), 0, self._draws.randrange(4)
        for depth, token in enumerate(rest):
            wrong = [(token + step) % self._vocab_size for step in (1, 2)]
            for guess in [*wrong[: not chain], token if depth < num_right else wrong[1]]:
                tree.tokens.append(guess)
                tree.parents.append(parent)
                tree.probs.append(0.5)
            parent = len(tree) - 1
        return tree


def some_prompts():
    draws = random.Random(1)
    return [[draws.randrange(4, 300) for _ in range(length)] for length in (1, 9, 30)]


def answer(llm, prompts, **changes):
    # After a padding token, RoBERTa's own cache disagrees with its one pass over the text.
    usual = {"temperature": 0, "max_tokens": NUM_TOKENS, "ignore_eos": True, "logit_bias": {0: -100}}
    params = SamplingParams(**usual | changes)
    return llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)


def open_llm(folder, **options):
    settings = {"model_impl": "transformers", "drafter": "ngram", "num_speculative_tokens": 6, "dtype": "float32"}
    return LLM(folder, **settings | {"max_num_batched_tokens": 23, "kv_cache_memory_bytes": 1 << 24} | options)


def speculate(llm, prompts):
    """Results with log-probabilities, of which some tokens were accepted drafts and some drafts were rejected."""
    plain = answer(llm, prompts, speculate=False, cache_salt="plain")
    answers = {tuple(result.prompt_token_ids): result.outputs[0].token_ids for result in plain}
    engine_of(llm).drafter = HalfRight(answers, spec_of(llm).vocab_size)
    results = answer(llm, prompts, logprobs=5, prompt_logprobs=1)
    metrics = [result.outputs[0].metrics for result in results]
    assert 0 < sum(m.num_accepted_tokens for m in metrics) < sum(m.num_draft_tokens for m in metrics)
    return results


def same_bits(llm, prompts, results):
    """Whether `speculate`'s results are, to the bit, those of plain decoding alone, and those after a prefix hit."""
    settings = {"speculate": False, "logprobs": 5}
    alone = [answer(llm, [prompt], **settings, cache_salt="alone")[0] for prompt in prompts]
    again = answer(llm, prompts, logprobs=5)
    assert again[-1].num_cached_tokens or not llm.info["prefix_cache"]
    found = [[result.outputs[0].logprobs for result in some] for some in (results, alone, again)]
    return found[0] == found[1] == found[2]


def errors(folder, results):
    """For every position, the largest gap to Transformers' log-probabilities in one float32 pass over the text."""
    model = load_reference(folder)
    gaps = []
    for result in results:
        [output] = result.outputs
        with torch.no_grad():
            expected = model(torch.tensor([result.prompt_token_ids + output.token_ids[:-1]])).logits[0].log_softmax(1)
        for row, entry in zip(expected, [*result.prompt_logprobs[1:], *output.logprobs], strict=True):
            gaps.append(max(abs(float(row[token]) - found.logprob) for token, found in entry.items()))
    return torch.tensor(gaps)


def way_of(llm):
    layout = loader_of(llm).layout
    return "own cache" if layout.cache_name else "chains" if layout.mixers else "trees"


def reference_states(reference, tokens, layers):
    """[tokens, layers, hidden], with the last layer's output before the final norm."""
    reference.config.tie_last_hidden_states = False
    with torch.no_grad():
        states = reference(torch.tensor([tokens]), output_hidden_states=True).hidden_states
    return torch.stack([states[layer][0] for layer in layers], 1)


def load_reference(folder):
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}  # grouped_mm refuses odd widths
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **eager)
