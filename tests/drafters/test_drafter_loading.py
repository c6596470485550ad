"""Opening drafters: what is recognised, and what is refused with which words."""

import json
import shutil
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file
from support.tiny import make_model
from support.tiny_heads import KINDS, make_head, rewrite

from outrider.config import EngineOptions, Speculation
from outrider.models.checkpoint import Checkpoint
from outrider.models.sources import ModelSource, open_drafter, open_model

IDS = "eagle_aux_hidden_state_layer_ids"


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("target"), num_hidden_layers=8)


def opened(drafter, target, speculation=None):
    checkpoint = Checkpoint.open(str(target))
    source = open_drafter(str(drafter), open_model(checkpoint), speculation or Speculation())
    assert not checkpoint.tensors
    return source


def configured(target, **config):
    speculation = EngineOptions(str(target), speculative_config=config).speculation
    return opened(speculation.drafters[0], target, speculation)


def refused(drafter, target, message):
    with pytest.raises(ValueError, match=message) as caught:
        opened(drafter, target)
    assert str(caught.value).startswith(f"drafter {str(drafter)!r}")
    assert "; " in str(caught.value)


@pytest.mark.parametrize("kind", KINDS)
def test_the_kind_comes_from_the_contents(target, tmp_path, kind, caplog):
    head = make_head(tmp_path / "eagle3-dflash-medusa", kind, target)
    source = configured(target, method=kind, model=head)
    assert (source.kind, source.token_ids) == (kind, None)
    assert not caplog.records
    with pytest.raises(ValueError, match=f"method 'draft_model'.*set method to '{kind}'"):
        configured(target, method="draft_model", model=head)


@pytest.mark.parametrize(
    ("kind", "config", "taps", "warns"),
    [
        ("eagle3", {IDS: [8, 1, 3]}, (1, 3, 8), False),
        ("eagle3", {IDS: None, "eagle_config": {IDS: [0, 2, 7]}}, (1, 3, 8), False),
        ("eagle3", {IDS: None}, (2, 4, 5), False),
        ("eagle3", {IDS: None, "speculators_model_type": "eagle3"}, (2, 4, 5), True),
        ("dflash", {"target_layer_ids": None, "num_hidden_layers": 3}, (2, 4, 6), True),
    ],
)
def test_taps(target, tmp_path, caplog, kind, config, taps, warns):
    assert opened(make_head(tmp_path, kind, target, **config), target).taps == taps
    assert len(caplog.records) == warns


@pytest.mark.parametrize(
    ("kind", "config", "message"),
    [
        ("eagle", {"hidden_size": 96}, "hidden size 96, but the target's is 64"),
        ("eagle3", {"vocab_size": 999}, "vocabulary size 999, but the target's is 320"),
        ("dflash", {"num_target_layers": 36}, "layer count 36, but the target's is 8"),
        ("eagle3", {IDS: [1, 2, 9]}, "from 0 to 8"),
        ("eagle3", {IDS: [-1, 2, 3]}, "from 0 to 8"),
        ("eagle3", {IDS: [1, 1, 2]}, "twice"),
        ("eagle3", {IDS: [1, 2]}, "fc.weight.*has shape"),
        ("dflash", {"target_layer_ids": [1, 8]}, "from 0 to 7"),
        ("eagle", {"bias": False}, "holds the tensor fc.bias"),
        ("eagle3", {"norm_before_fc": True}, "lacks the tensor input_norm.weight"),
        ("eagle3", {"draft_vocab_size": 16}, "lacks the tensor d2t"),
        ("eagle3", {"eagle_config": {"use_mtp_layernorm": True}}, "use_mtp_layernorm=True"),
        ("eagle3", {"eagle_config": {"eh_proj_before_attn": True}}, "eh_proj_before_attn"),
        ("eagle3", {"architectures": ["Eagle3DeepseekV2ForCausalLM"]}, "MLA"),
        ("eagle3", {"speculators_model_type": "peagle"}, "P-EAGLE"),
        ("eagle", {"medusa_num_heads": 4}, "Medusa"),
        ("eagle", {"model_type": "mlp_speculator"}, "MLP speculator"),
        ("dflash", {"architectures": ["DFlash2DraftModel"]}, "lacks the tensor candidate_selector"),
        ("dflash", {"markov_rank": 256}, "lacks the tensor markov_head"),
        ("dflash", {"dflash_config": {"projector_type": "domino"}}, "Domino"),
        ("dflash", {"sample_from_anchor": True, "dflash_config": {"sample_from_anchor": False}}, "differs"),
    ],
)
def test_configs_that_are_refused(target, tmp_path, kind, config, message):
    refused(rewrite(make_head(tmp_path / "a", kind, target), tmp_path / "b", **config), target, message)


def test_default_taps_need_a_deep_target(tmp_path):
    target = make_model(tmp_path / "target", num_hidden_layers=6)
    refused(make_head(tmp_path / "head", "eagle3", target, **{IDS: None}), target, "6 layers is too shallow")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"norm.weight": None}, "lacks the tensor norm.weight"),
        ({"lm_head.weight": None}, "lacks the tensor lm_head.weight"),
        ({"input_norm.weight": torch.ones(192)}, "holds the tensor input_norm.weight"),
        ({"mask_hidden": torch.ones(192)}, "P-EAGLE"),
        ({"d2t": torch.full((16,), 305)}, "distinct ids below 320"),
        ({"d2t": torch.arange(16)}, "keep different tokens"),
        ({"d2t": torch.zeros(16)}, "not 16 integers"),
    ],
)
def test_tensors_that_are_refused(target, tmp_path, changes, message):
    head = make_head(tmp_path / "a", "eagle3", target, draft_vocab_size=16)
    assert torch.equal(opened(head, target).token_ids, load_file(head / "model.safetensors")["t2d"].nonzero()[:, 0])
    changed = rewrite(head, tmp_path / "b", lambda old: {k: v for k, v in (old | changes).items() if v is not None})
    refused(changed, target, message)


def test_a_map_of_absolute_ids_is_named_as_such(target, tmp_path):
    head = make_head(tmp_path / "a", "eagle3", target, draft_vocab_size=16)
    refused(rewrite(head, tmp_path / "b", lambda old: old | {"d2t": old["d2t"] + torch.arange(16)}), target, "arange")


def test_missing_and_damaged_files(target, tmp_path):
    refused(tmp_path / "absent", target, "neither a folder nor a Hub id")
    head = make_head(tmp_path, "dflash", target)
    torch.save(SimpleNamespace(), head / "mask_embedding.pt")
    refused(head, target, "more than tensors")
    torch.save(torch.ones(3), head / "mask_embedding.pt")
    refused(head, target, "width 64")
    (head / "model.safetensors").write_bytes((head / "model.safetensors").read_bytes()[:-9])
    refused(head, target, "cut off")


def test_draft_models_are_judged_by_their_tokens(target, tmp_path, caplog):
    padded = make_model(tmp_path, "qwen3", vocab_size=384)
    tokenizer = json.loads((target / "tokenizer.json").read_text())
    tokenizer["added_tokens"].append({"id": 320, "content": "<think>"})
    (padded / "tokenizer.json").write_text(json.dumps(tokenizer))
    for source in (opened(padded, target), opened(target, padded)):
        assert isinstance(source, ModelSource) and source.checkpoint.tensors and not source.is_target
    assert opened(target, target).is_target
    assert not caplog.records
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (padded / "tokenizer.json").write_text(json.dumps(tokenizer))
    assert opened(padded, target).drafts_text
    (padded / "tokenizer.json").unlink()
    opened(padded, target)
    assert "no tokenizer" in caplog.text
    (make_model(padded, vocab_size=2000) / "tokenizer.json").unlink()
    refused(padded, target, "2000 tokens to the target's 320")


def test_drafters_inside_the_target(tmp_path):
    target = make_model(tmp_path)
    make_head(target / "eagle3", "eagle3", target)
    make_head(target / "heads/block", "dflash", target)
    assert configured(target, method="eagle3").kind == "eagle3"
    assert configured(target, subfolder="heads/block").name == f"{target}/heads/block"
    with pytest.raises(ValueError, match=r"no folder 'eagle'.*as model"):
        configured(target, method="eagle")


def test_a_subfolder_and_a_revision_on_the_hub(tmp_path, monkeypatch):
    remote, revisions = make_model(tmp_path / "remote"), []
    make_head(remote / "dflash", "dflash", remote)
    files = [path.relative_to(remote).as_posix() for path in remote.rglob("*") if path.is_file()]

    def model_info(name, *, revision, timeout):
        revisions.append(revision)
        return SimpleNamespace(siblings=[SimpleNamespace(rfilename=file) for file in files])

    def snapshot_download(name, *, revision, allow_patterns):
        snapshot = tmp_path / (revision or "main")
        for file in allow_patterns:
            (snapshot / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(remote / file, snapshot / file)
        return snapshot

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *args, **keywords: None)
    monkeypatch.setattr(huggingface_hub, "model_info", model_info)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    assert configured("owner/model", method="dflash", revision="v2").checkpoint.folder == tmp_path / "v2/dflash"
    assert "v2" in revisions
    assert not (tmp_path / "v2/model.safetensors").exists()
