"""Comparing a layout of processes with one process. Starting workers is the cost, so engines share them."""

import torch

from outrider import LLM, SamplingParams
from outrider.config.speculation import fixed_shape
from support.internals import drafting
from support.scripted import BUSH, FEW, draft_logits, greedy, ids, random_tokens, token_ids, total

LAYOUTS = {
    "tensor": {"tensor_parallel_size": 2},
    "pipeline": {"pipeline_parallel_size": 2},
    "both": {"tensor_parallel_size": 2, "pipeline_parallel_size": 2},
}
SHAPES = {"chain": fixed_shape(3, None), "tree": fixed_shape(None, BUSH)}
PROMPTS = [ids(random_tokens(length, seed)) for seed, length in enumerate((37, 5, 18))]
PARAMS = [
    greedy(10, trace=True, **FEW),
    SamplingParams(seed=1, max_tokens=10, ignore_eos=True, trace=True, **FEW),
    greedy(6, trace=True, logprobs=1, prompt_logprobs=0),
]


def assert_same_drafts(one, many, names, shape):
    """Lookup learns from whatever ends first, so its requests run one at a time."""
    runs = []
    for llm in (drafting(one, names, shape), drafting(many, names, shape)):
        with draft_logits() as rows:
            if "lookup" in names:
                results = [llm.generate(*request)[0] for request in zip(PROMPTS, PARAMS, strict=True)]
            else:
                results = llm.generate(PROMPTS, PARAMS)
            results += llm.generate(PROMPTS[0], PARAMS[1])  # a prefix hit
        runs.append((results, rows))
    (expected, expected_rows), (results, rows) = runs
    assert token_ids(results) == token_ids(expected)
    assert [result.outputs[0].steps for result in results] == [result.outputs[0].steps for result in expected]
    assert total(results, "num_accepted_tokens") > 0 and (rows or names == ["lookup"])
    assert results[-1].num_cached_tokens == expected[-1].num_cached_tokens
    torch.testing.assert_close(rows, expected_rows, atol=3e-4, rtol=0)
    torch.testing.assert_close(*(logprobs(run[2]) for run in (results, expected)), atol=3e-4, rtol=0)


def logprobs(result):
    rows = [*result.prompt_logprobs[1:], *result.outputs[0].logprobs]
    return torch.tensor([entry.logprob for row in rows for entry in row.values()])


def assert_same_states(one, many, names, layers):
    params = [greedy(5, hidden_state_layers=layers, **FEW), greedy(5, hidden_state_layers=layers[1:2]), greedy(5)]
    runs = [drafting(llm, names, SHAPES["chain"]).generate(PROMPTS, params)[:2] for llm in (many, one)]
    states = [[result.outputs[0].hidden_states for result in results] for results in runs]
    torch.testing.assert_close(*states, atol=3e-4, rtol=1e-4)


def both(folder, layout, **options):
    options = {"dtype": "float32", "max_num_batched_tokens": 32, "max_model_len": 128} | options
    one = LLM(folder, **{name: value for name, value in options.items() if name != "draft_tensor_parallel_size"})
    return one, LLM(folder, **options, **layout)
