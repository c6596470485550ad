"""`outrider info`, `llm.info` and the line at start-up."""

import json

import pytest
from support.architectures import make_architecture
from support.commands import outrider
from support.environment import ROOT
from support.tiny import make_model

from outrider import LLM
from outrider.models.checkpoint import Checkpoint
from outrider.models.transformers_backend import probe

pytestmark = pytest.mark.usefixtures("no_prior")

KEYS = "model_impl exact weights kernels threads drafters trees prefix_cache max_model_len tool_parser reasoning_parser"
PUBLISHED = sorted(path.parent.name for path in (ROOT.parent / "shared/fixtures/published").glob("*/config.json"))


def test_the_command_says_what_python_does_and_reads_no_weights(tmp_path, monkeypatch):
    info = LLM(make_model(tmp_path), quantization="int8", drafter="ngram").info
    assert list(info) == KEYS.split()
    assert [info[key] for key in ("model_impl", "exact", "weights", "drafters")] == ["native", True, "int8", ["ngram"]]
    monkeypatch.setattr(Checkpoint, "fetch_weights", lambda self: pytest.fail("the weights were asked for"))
    arguments = "info", tmp_path, "--quantization", "int8", "--drafter", "ngram"
    report = json.loads(outrider(*arguments, "--json").out)
    assert report.items() >= info.items()
    assert (
        0 < report["memory"]["weight_bytes"] < report["memory"]["least_bytes"] <= report["memory"]["full_context_bytes"]
    )
    assert "bit-identical" in outrider(*arguments).out


def test_a_model_that_does_not_fit_is_described_all_the_same(tmp_path, monkeypatch):
    monkeypatch.setattr("outrider.llm.memory.available_memory", lambda: 1 << 20)
    status, out, _ = outrider("info", make_model(tmp_path))
    assert status == 0 and "Does not fit" in out and "use quantization 'int8'" in out


@pytest.mark.slow
def test_a_weaker_promise_is_given_with_its_reason(tmp_path):
    report = json.loads(outrider("info", make_architecture(tmp_path, "bloom"), "--json").out)
    assert not any(report[key] for key in ("exact", "trees", "prefix_cache"))
    assert report["why_inexact"] == "the model computes attention in code of its own"
    _, _, err = outrider("generate", tmp_path, "the", "--max-tokens", "2")
    assert "equal up to rounding" in err and "in chains; no prefix cache" in err and "code of its own" in err


def test_a_command_says_at_start_up_how_it_runs(tmp_path):
    _, out, err = outrider("generate", make_model(tmp_path), "the", "--max-tokens", "2", "--quantization", "int4")
    assert "Native decoder, bit-identical; int4 on " in err and "drafter lookup in trees" in err and "int4" not in out


@pytest.mark.slow
def test_the_probe_runs_once_for_a_config_unless_its_verdict_is_damaged(tmp_path, monkeypatch):
    monkeypatch.setenv("OUTRIDER_CACHE", str(tmp_path / "cache"))
    folder, real, runs = make_architecture(tmp_path / "model", "lfm2"), probe.choose_layout, []
    monkeypatch.setattr(probe, "choose_layout", lambda *arguments: runs.append(1) or real(*arguments))
    assert LLM(folder).info == LLM(folder).info and len(runs) == 1
    [verdict] = (tmp_path / "cache").glob("probe-*")
    verdict.write_text('{"way": ')
    assert LLM(folder).info["exact"] and len(runs) == 2
    assert LLM(make_architecture(folder, "lfm2", conv_L_cache=2)).info["exact"] and len(runs) == 3


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLISHED or ["none"])
def test_a_published_config_is_bit_identical(shared, name):
    folder = shared / "fixtures" / "published" / name
    status, out, err = outrider("info", folder, "--json")
    assert status == 0, err
    assert all(json.loads(out)[key] for key in ("exact", "trees"))
