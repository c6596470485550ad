"""A trained model against float32 Transformers. `pytest -s` shows the measured agreement."""

import pytest
import torch
from support.scripted import Branching, greedy, ids, plain, recording, speculating, token_ids, total
from transformers import AutoModelForCausalLM, AutoTokenizer

from outrider import SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = [
    "Explain how a refrigerator keeps food cold.",
    "Write a Python function that merges two sorted lists.",
    "Tell a short story about a lighthouse keeper and a storm.",
    "What were the main causes of the French Revolution?",
    "A train covers 180 km in 2.5 hours. Work out its average speed, step by step.",
    "Give me a recipe for lentil soup.",
    "Write an email that asks my landlord to repair the heating.",
    "Compare cats and dogs as pets for a small flat.",
    "Plan a three-day visit to Kyoto.",
    "What is the difference between TCP and UDP?",
    "Write a poem about the first snow of the year.",
    "How should a beginner train for a 10 km race?",
]
CHATS = [[{"role": "user", "content": question}] for question in QUESTIONS]

pytestmark = [pytest.mark.slow, pytest.mark.network]


@pytest.fixture(scope="module")
def reference():
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval()


@torch.inference_mode()
def reference_logprobs(reference, result):
    """What Transformers makes of each place in our answer, given our tokens before it."""
    answer = result.outputs[0].token_ids
    tokens = torch.tensor([result.prompt_token_ids + answer[:-1]])
    return reference(tokens, logits_to_keep=len(answer)).logits[0].log_softmax(1)


@pytest.mark.parametrize("model_impl", ["native", "transformers"])
def test_float32_matches_transformers(reference, model_impl):
    chats = [*CHATS[:2], [{"role": "user", "content": "What is the capital of France?"}]]
    with plain(MODEL, dtype="float32", model_impl=model_impl) as llm:
        results = llm.chat(chats, SamplingParams(temperature=0, max_tokens=32, logprobs=5))
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    for chat, result in zip(chats, results, strict=True):
        [output], expected = result.outputs, reference_logprobs(reference, result)
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        assert result.prompt_token_ids == prompt
        assert output.token_ids == expected.argmax(1).tolist()
        assert output.text == tokenizer.decode(output.token_ids, skip_special_tokens=True)
        for entry, row in zip(output.logprobs, expected, strict=True):
            assert [value.logprob for value in entry.values()] == pytest.approx(row[list(entry)].tolist(), abs=1e-3)
    assert "Paris" in output.text
    assert (output.finish_reason, output.token_ids[-1]) == ("stop", tokenizer.eos_token_id)


@pytest.mark.parametrize(
    ("options", "least"), [({"dtype": "bfloat16"}, 0.98), ({"quantization": "int8"}, 0.95)], ids=["bfloat16", "int8"]
)
def test_greedy_tokens_are_transformers_top_tokens(reference, options, least):
    with plain(MODEL, **options) as llm:
        results = llm.chat(CHATS, SamplingParams(temperature=0, max_tokens=90))
    ours = torch.tensor([token for answer in token_ids(results) for token in answer])
    theirs = torch.cat([reference_logprobs(reference, result).argmax(1) for result in results])
    agreed = int((ours == theirs).sum())
    print(f"{options}: {agreed} of {len(ours)} tokens, {agreed / len(ours):.2%}")
    assert len(ours) >= 900
    assert agreed >= least * len(ours)


def test_trees_in_a_batch_give_the_bits_of_plain_decoding():
    params = [greedy(24), greedy(24, temperature=0.8, top_p=0.95, seed=1)]
    with plain(MODEL, quantization="int8") as llm, recording(llm) as expected:
        prompts = [ids(llm.chat(*request)[0].prompt_token_ids) for request in zip(CHATS, params, strict=False)]
    llm = speculating(MODEL, Branching(expected, shuffle=True), 12, quantization="int8", max_num_batched_tokens=30)
    with llm, recording(llm) as draws:
        results = llm.generate(prompts, params)
    assert [place for place in expected if draws[place] != expected[place]] == []
    assert total(results, "num_accepted_tokens") > 30
    assert results[1].num_cached_tokens > 0  # the system turn
