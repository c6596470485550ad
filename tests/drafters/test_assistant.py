"""Gemma 4's assistant, against Transformers' own."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.architectures import make_architecture
from support.commands import outrider
from support.scripted import BUSH, answer, draft_logits, greedy, ids, plain, random_tokens
from support.tiny import make_model
from transformers import AutoModelForCausalLM

from outrider import LLM

pytestmark = [pytest.mark.usefixtures("no_prior"), pytest.mark.slow]

OPTIONS = {"dtype": "float32", "max_model_len": 128}
PROMPT = ids(random_tokens(50, 0, 96))


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return make_architecture(tmp_path_factory.mktemp("gemma"), "gemma4_text")


def make_assistant(folder, **config):
    text = {"global_head_dim": 32, "hidden_size": 48} | config.pop("text_config", {})
    make_architecture(folder, "gemma4_assistant", seed=1, text_config=text, **config)
    tensors = load_file(folder / "model.safetensors")
    if (name := "masked_embedding.token_ordering") in tensors:
        tensors[name] = torch.randperm(len(tensors[name]), generator=torch.Generator().manual_seed(0))
    tensors |= {name: torch.tensor([0.8]) for name in tensors if name.endswith("layer_scalar")}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@torch.no_grad()
def upstream_logits(model, assistant, tokens, path):
    output = model(torch.tensor([tokens[:-1]]), output_hidden_states=True, return_shared_kv_states=True)
    state, shared, seen = (
        output.hidden_states[-1][:, -1:],
        dict(output.shared_kv_states),
        model.config.sliding_window - 1,
    )
    shared["sliding_attention"] = tuple(part[:, :, -seen:] for part in shared["sliding_attention"])
    for token in (tokens[-1], *path):
        inputs = torch.cat([model.get_input_embeddings()(torch.tensor([[token]])), state], -1)
        output = assistant(
            inputs_embeds=inputs, position_ids=torch.tensor([[len(tokens) - 1]]), shared_kv_states=shared
        )
        state = output.last_hidden_state
    return output.logits[0, 0]


@pytest.mark.parametrize("ordered", [False, True])
def test_it_drafts_what_transformers_does_in_trees_batches_and_from_a_prefix_hit(target, tmp_path, ordered):
    folder = make_assistant(tmp_path, use_ordered_embeddings=ordered)
    model, assistant = (AutoModelForCausalLM.from_pretrained(one) for one in (target, folder))
    llm, prompts = LLM(target, drafter=folder, speculative_token_tree=BUSH, **OPTIONS), [PROMPT, ids([5, 6, 7])]
    expected = [output.outputs[0].token_ids for output in plain(target, **OPTIONS).generate(prompts, greedy(6))]
    with draft_logits() as rows:
        answer(llm, PROMPT, greedy(1))
        outputs = llm.generate(prompts, greedy(6, trace=True))
    assert [output.outputs[0].token_ids for output in outputs] == expected and outputs[0].num_cached_tokens == 48
    assert {len(path) for _, path in rows} == set(range(max(map(len, BUSH))))
    for (tokens, path), logits in rows.items():
        theirs = upstream_logits(model, assistant, tokens, path)
        torch.testing.assert_close(logits.topk(8).values, theirs.topk(8).values, atol=2e-3, rtol=0)
    first = upstream_logits(model, assistant, [5, 6, 7, expected[1][0]], ())
    assert outputs[1].outputs[0].steps[0].tokens[1] == first.argmax()


def test_vllms_method_mtp_names_it_and_planned_trees_keep_the_text(target, tmp_path):
    config = {"method": "mtp", "model": str(make_assistant(tmp_path / "v1", use_ordered_embeddings=True))}
    options, params = {"quantization": "int8", "max_model_len": 128}, greedy(30, temperature=0.9, seed=1)
    with draft_logits() as rows:
        output = answer(
            LLM(target, speculative_config=config | {"num_speculative_tokens": 2}, **options), PROMPT, params
        )
    merged = answer(LLM(target, drafter=["lookup", config["model"]], **options), PROMPT, params)
    assert rows and output.token_ids == merged.token_ids == answer(plain(target, **options), PROMPT, params).token_ids


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        ({"backbone_hidden_size": 32}, {}, "needs a target whose width and vocabulary"),
        ({"text_config": {"global_head_dim": 16}}, {}, "no full_attention layer with"),
        ({}, {"pipeline_parallel_size": 2}, "reads the target's KV cache"),
    ],
)
def test_an_assistant_that_does_not_fit_is_refused(target, tmp_path, config, options, message):
    with pytest.raises(ValueError, match=message):
        LLM(target, drafter=make_assistant(tmp_path, **config), **options)


def test_check_names_it_and_says_why_it_is_seldom_right(target, tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("one two\n")
    folder, flags = make_assistant(tmp_path / "a"), ("--raw", "--ignore-eos", "--max-tokens", "24", "--no-speed")
    text = outrider("check", target, "--drafter", folder, "--prompts", prompts, *flags).out
    assert "Gemma 4 assistant" in text and "another Gemma 4 checkpoint" in " ".join(text.split())


def test_a_target_of_another_family_is_refused(tmp_path):
    with pytest.raises(ValueError, match="the target is no Gemma 4 model"):
        LLM(make_model(tmp_path / "llama"), drafter=make_assistant(tmp_path / "assistant"))
