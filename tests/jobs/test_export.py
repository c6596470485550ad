import errno
import json

import pytest
import torch
from safetensors.torch import load_file
from support.tiny import make_model
from support.tiny_heads import make_head

from outrider.batch import Batch, Segment, Tree
from outrider.cli.commands import run
from outrider.config import EngineOptions
from outrider.jobs.export_job import LAYOUTS, export_head
from outrider.kv_cache import KvCache
from outrider.llm.llm_engine import LLMEngine

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_prior")]

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
HEADS = {
    "plain": {"draft_vocab_size": 100},
    "normed": {"norm_before_residual": True, "norm_before_fc": True, "fc_norm": True, "norm_output": True},
    "deep": {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"], "sliding_window": 3},
    "qwen3": {"model_type": "qwen3", "logit_scale": 0.5, "bias": True, "rope_scaling": YARN},
    "llama3": {"rope_theta": 500.0, "rope_scaling": LLAMA3},
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"), num_hidden_layers=4)


def eagle3(folder, model, **config):
    return make_head(folder, "eagle3", model, **{"eagle_aux_hidden_state_layer_ids": [1, 2, 4]} | config)


def draft_logits(model, head):
    """Of a first and a second step, on random states."""
    runner = LLMEngine(EngineOptions(str(model), drafter=str(head), dtype="float32"))
    runner.load()
    [source], engine = runner.drafters.sources, runner.engine
    head = source.load(engine.ops, engine.model, "float32")
    cache = KvCache(engine.ops, source.cache_shape(torch.float32), 2)
    states = torch.randn(12, 3, 64, generator=torch.Generator().manual_seed(0))
    y = head.forward(Batch.build([Segment(Tree.chain(list(range(5, 17))), 1, [0], 0, 1)]), head.features(states), cache)
    first = head.logits(y)
    y = head.forward(Batch.build([Segment(Tree.chain([9]), 13, [0], 0, 1)]), head.feedback(y[-1:]), cache)
    return torch.cat([first, head.logits(y)]), source


def assert_same_head(model, original, exported):
    (expected, before), (logits, after) = draft_logits(model, original), draft_logits(model, exported)
    torch.testing.assert_close(logits, expected, atol=1e-5, rtol=0)
    assert after.taps == before.taps
    assert after.token_ids is before.token_ids is None or torch.equal(after.token_ids, before.token_ids)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", HEADS)
def test_an_exported_head_drafts_the_same(model, tmp_path, name, layout):
    head = eagle3(tmp_path / "head", model, **HEADS[name])
    export_head(str(head), layout, tmp_path / "out", str(model))
    assert_same_head(model, head, tmp_path / "out")


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["eagle3", "eagle3-specforge", "eagle3-speculators-normed"])
def test_upstream_checkpoints_convert(shared, tmp_path, name, layout):
    target, head = shared / "fixtures/target-llama", shared / "fixtures" / name
    export_head(str(head), layout, tmp_path, str(target))
    assert_same_head(target, head, tmp_path)


def test_the_sglang_layout_is_the_one_that_specforge_writes(shared, tmp_path):
    export_head(str(shared / "fixtures/eagle3"), "sglang", tmp_path, str(shared / "fixtures/target-llama"))
    ours, theirs = (load_file(at / "model.safetensors") for at in (tmp_path, shared / "fixtures/eagle3-specforge"))
    assert ours.keys() == theirs.keys()
    assert all(torch.equal(ours[name], theirs[name]) for name in ours)


def test_each_layout_has_its_own_numbering_and_tables(model, tmp_path, caplog):
    head = eagle3(tmp_path / "head", model, base_model_name_or_path=str(model))
    configs, tensors = {}, {}
    for layout in LAYOUTS:
        with pytest.raises(SystemExit) as ended:
            run(["export", str(head), "--format", layout, "--output", str(tmp_path / layout)])
        assert ended.value.code == 0
        configs[layout] = json.loads((tmp_path / layout / "config.json").read_text())
        tensors[layout] = load_file(tmp_path / layout / "model.safetensors")
        assert configs[layout]["eagle_aux_hidden_state_layer_ids"] == [1, 2, 4]
    assert configs["sglang"]["eagle_config"]["eagle_aux_hidden_state_layer_ids"] == [0, 1, 3]
    assert configs["speculators"]["norm_before_residual"] is False  # vLLM's default is true
    embedding = load_file(model / "model.safetensors")["model.embed_tokens.weight"]
    assert torch.equal(tensors["speculators"]["embed_tokens.weight"], embedding)
    assert "layers.0.hidden_norm.weight" in tensors["speculators"]
    for layout in ("sglang", "eagle"):
        assert {"midlayer.hidden_norm.weight", "lm_head.weight", "d2t", "t2d"} <= tensors[layout].keys()
        assert "embed_tokens.weight" not in tensors[layout]
    assert "the original EAGLE code always reads layers" in caplog.text
    assert caplog.text.count("which SGLang's Llama does not capture") == 1


def test_a_switch_that_the_loader_may_ignore_is_named(model, tmp_path, caplog):
    export_head(str(eagle3(tmp_path / "head", model, norm_before_fc=True)), "sglang", tmp_path / "out", str(model))
    assert "depends on norm_before_fc" in caplog.text


def test_an_export_that_failed_or_was_killed_can_be_repeated(model, tmp_path, monkeypatch):
    def full_disk(*given, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    head, out = eagle3(tmp_path / "head", model), tmp_path / "out"
    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"config\.json could not be written"):
        patch.setattr("pathlib.Path.write_text", full_disk)
        export_head(str(head), "eagle", out, str(model))
    (out / ".model.0123abcd.safetensors").touch()
    export_head(str(head), "eagle", out, str(model))
    assert sorted(path.name for path in out.iterdir()) == ["config.json", "model.safetensors"]


def test_mistakes_are_named_and_write_nothing(model, tmp_path):
    head, out = eagle3(tmp_path / "head", model), tmp_path / "out"
    shallow = eagle3(tmp_path / "shallow", model, eagle_aux_hidden_state_layer_ids=[0, 1, 2])
    for drafter, layout, output, target, message in (
        (head, "gguf", out, model, "--format must be one of"),
        (head, "eagle", head, model, "not an empty folder"),
        (head, "eagle", out, None, "name that with --model"),
        (shallow, "sglang", out, model, "no id in SGLang's numbering"),
        (make_head(tmp_path / "dflash", "dflash", model), "eagle", out, model, "give an EAGLE-3 head"),
    ):
        with pytest.raises(ValueError, match=message):
            export_head(str(drafter), layout, output, target and str(target))
    assert not out.exists()
