"""MTP layers in the real engine. Broken ones still give the right text, so their logits and acceptance are checked."""

import json
import logging

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.commands import outrider
from support.scripted import BUSH, FEW, answer, draft_logits, greedy, ids, plain, random_tokens, token_ids, total
from support.tiny import make_model
from support.tiny_mtp import KINDS, mtp_logits, save_mtp, with_mtp
from transformers import AutoModelForCausalLM, LlamaConfig, modeling_layers

from outrider import LLM
from outrider.cli.check import format_report

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_prior")]

FIXTURES = ("mtp-deepseek-v3", "mtp-glm4-moe", "mtp-deepseek-v3-two-layers")


def without(folder, part):
    tensors = load_file(folder / "model.safetensors")
    kept = {name: tensor.clone() for name, tensor in tensors.items() if part not in name}
    assert len(kept) < len(tensors)
    save_file(kept, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize("name", FIXTURES)
def test_fixtures_give_their_upstream_logits_and_tokens(shared, name):
    folder = shared / "fixtures" / name
    expected, two_layers = load_file(folder / "expected.safetensors"), name.endswith("two-layers")
    logits = expected["per_layer_logits"][:, -1] if two_layers else expected["chain_logits"]
    tokens = expected["per_layer_tokens" if two_layers else "chain_tokens"].tolist()
    llm, prompt = (
        LLM(folder, drafter="mtp", num_speculative_tokens=len(tokens), max_num_batched_tokens=11),
        expected["prompt_ids"].tolist(),
    )
    with draft_logits() as rows:
        output = answer(llm, ids(prompt), greedy(12, trace=True))
    first = torch.stack([row for (text, _), row in rows.items() if len(text) == len(prompt) + 1])
    torch.testing.assert_close(first, logits, atol=2e-4, rtol=0)
    assert output.steps[0].tokens == [*expected["first_token"].tolist(), *tokens]
    assert output.token_ids == expected["greedy_tokens"].tolist()


@pytest.mark.parametrize("kind", KINDS)
def test_every_draft_logit_is_transformers_in_batches_chunks_and_prefix_hits(tmp_path, kind):
    folder, model, mtp = with_mtp(tmp_path, kind)
    llm = LLM(folder, drafter="mtp", max_num_batched_tokens=25, speculative_token_tree=BUSH)
    opening = random_tokens(32)
    with draft_logits() as rows:
        results = llm.generate([ids([*opening, 9, 8]), ids(random_tokens(5, 1))], greedy(9, **FEW))
        results += llm.generate(ids([*opening, 7]), greedy(6, **FEW))
    assert total(results, "num_accepted_tokens") > 0 and max(len(path) for _, path in rows) == 2
    assert results[-1].num_cached_tokens == (16 if "qwen" in kind else 32)
    for (text, path), row in rows.items():
        torch.testing.assert_close(row, mtp_logits(model, mtp, [*text, *path], len(text)), atol=2e-4, rtol=0)


def test_experts_stored_apart_load_beside_a_target_that_stacks_them(tmp_path):
    folder, model, mtp = with_mtp(tmp_path, "qwen3_5_moe")
    save_file(model.state_dict(), folder / "model.safetensors", {"format": "pt"})
    save_mtp(folder, mtp, layout="qwen", count_key="mtp_num_hidden_layers")
    with draft_logits() as rows:
        answer(LLM(folder, drafter="mtp", num_speculative_tokens=2), ids([5, 9, 8]), greedy(5, **FEW))
    assert rows
    for (text, path), row in rows.items():
        torch.testing.assert_close(row, mtp_logits(model, mtp, [*text, *path], len(text)), atol=2e-4, rtol=0)


def test_the_shared_embedding_and_head_are_never_unpacked(tmp_path, monkeypatch):
    folder, _, _ = with_mtp(tmp_path, "one")
    unpack = "outrider.models.transformers_backend.packing.WeightPlaceholder.values_in_full"
    monkeypatch.setattr(unpack, lambda weight: pytest.fail(f"a weight of {weight.shape} was unpacked"))
    answer(LLM(folder, drafter="mtp", num_speculative_tokens=2), ids([5]), greedy(4))


def test_more_layers_than_prompt_tokens(tmp_path):
    folder, _, _ = with_mtp(tmp_path, "three")
    with draft_logits() as rows:
        results = LLM(folder, drafter="mtp", num_speculative_tokens=4).generate(ids([9]), greedy(12))
    assert all(row.isfinite().all() for row in rows.values()) and len(rows) > 4
    assert token_ids(results) == token_ids(plain(folder).generate(ids([9]), greedy(12)))


def toy_texts(count, length, seed):
    """Each token follows from the one two before it, and no pair comes twice, so lookup is no help."""
    draws = torch.Generator().manual_seed(seed)
    texts = list(torch.randint(61, (2, count), generator=draws))
    while len(texts) < length:
        texts.append((2 * texts[-2] + 7) % 61)
    return torch.stack(texts, 1) + 10


def test_a_trained_layer_is_accepted_and_is_on_by_default(tmp_path):
    torch.manual_seed(0)
    config = LlamaConfig.from_pretrained(make_model(tmp_path, num_hidden_layers=1, num_mtp_layers=1))
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    mtp = modeling_layers.MtpModel(model, 1)
    optimiser = torch.optim.AdamW([*model.parameters(), *mtp.layers.parameters()], 5e-3, weight_decay=0.1)
    for step in range(200):
        texts = toy_texts(24, 22, step)
        states = model.model(texts[:, :-1]).last_hidden_state
        drafts = mtp.forward_layer(0, states[:, :-1], torch.arange(1, 21)[None], None, input_ids=texts[:, 1:-1])
        logits = model.lm_head(torch.cat([states[:, 1:], drafts]))
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), texts[:, 2:].repeat(2, 1).flatten()).backward()
        optimiser.step()
        optimiser.zero_grad()
    model.save_pretrained(tmp_path)
    save_mtp(tmp_path, mtp, layout="deepseek", count_key="num_mtp_layers")

    texts = toy_texts(6, 20, seed=-1).tolist()
    prompts = [ids(text[:4]) for text in texts]
    for drafter, least, most in (("auto", 0.75, 1), ("mtp", 0.75, 1), ("lookup", 0, 0.5)):
        results = LLM(tmp_path, drafter=drafter, num_speculative_tokens=1).generate(prompts, greedy(16))
        assert sum(found == text[4:] for found, text in zip(token_ids(results), texts, strict=True)) >= 5
        assert least <= total(results, "num_accepted_tokens") / total(results, "num_steps") <= most


def test_stripped_weights_are_an_error_for_mtp_and_a_notice_for_auto(tmp_path, caplog):
    folder, model, _ = with_mtp(tmp_path, "one")
    without(folder, f"layers.{model.config.num_hidden_layers}.")
    with pytest.raises(ValueError, match=r"drafter 'mtp': config.json implies 1 MTP layer, but the weights hold none"):
        LLM(folder, drafter="mtp")
    with caplog.at_level(logging.WARNING, "outrider"):
        assert len(answer(LLM(folder), ids([5]), greedy(4)).token_ids) == 4
    assert "without the model's MTP layers" in caplog.text and "stripped" in caplog.text


def test_a_missing_tensor_is_named_and_never_left_random(tmp_path, caplog):
    folder = without(with_mtp(tmp_path, "one")[0], "eh_proj")
    with pytest.raises(ValueError, match=r"they lack layers\.0\.eh_proj\.weight"):
        LLM(folder, drafter="mtp")
    with caplog.at_level(logging.WARNING, "outrider"), draft_logits() as rows:
        answer(LLM(folder, num_speculative_tokens=2), ids([5]), greedy(4))
    assert "eh_proj" in caplog.text and not rows


def test_a_model_without_mtp_and_an_old_transformers(tmp_path, monkeypatch, caplog):
    with pytest.raises(ValueError, match="has no MTP layers"):
        LLM(make_model(tmp_path / "llama"), drafter="mtp")
    folder, _, _ = with_mtp(tmp_path / "mtp", "one")
    monkeypatch.delattr(modeling_layers, "MtpModel")
    with pytest.raises(ValueError, match=r"needs Transformers 5\.20 or later"):
        LLM(folder, drafter="mtp")
    with caplog.at_level(logging.WARNING, "outrider"):
        LLM(folder)
    assert "5.20" in caplog.text


def test_check_describes_the_layers(tmp_path):
    folder, _, _ = with_mtp(tmp_path, "one")
    arguments = ["check", str(folder), "--drafter", "mtp", "--limit", "2", "--max-tokens", "16", "--json", "--no-speed"]
    whole = json.loads(outrider(*arguments).out)
    [report] = whole["drafters"]
    assert report["fit"]["kind"] == "mtp" and report["verdict"] == "low"
    assert "Fits: MTP layers" in format_report(whole)
    whole["target"]["rope_base"] = report["fit"]["rope_base"] = None  # as for a model with learned positions
    assert "RoPE base: none (the target's is none)" in format_report(whole)
