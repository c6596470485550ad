"""The prompts and settings that scripts/measure_quality.py chooses. test_compare_peers.py tests the scoring."""

import json
from importlib import import_module

import pytest
from support.environment import ROOT
from support.tiny import make_model

THINKING = "{% if enable_thinking is not false %}{{ 'Think. ' * 30 }}{% endif %}{{ messages[0].content }}"


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return import_module("measure_quality")


@pytest.mark.parametrize(("template", "lengths"), [(THINKING, [5, 9]), (None, [48, 48])])
def test_prompts_suit_a_model_that_thinks_and_one_with_no_chat_template(script, tmp_path, template, lengths):
    folder, path = make_model(tmp_path / "model"), tmp_path / "prompts.jsonl"
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": template}))
    texts = ["a" * 5, "a" * 5, "b" * 200, "c" * 9, "d" * 300]
    path.write_text("".join(json.dumps({"prompt": text}) + "\n" for text in texts))
    assert list(map(len, script.short_prompts(path, str(folder), 2))) == lengths
    with pytest.raises(ValueError, match="has 2 of a suitable length"):
        script.short_prompts(path, str(folder), 3)


def test_the_type_of_the_kv_cache_reaches_our_engine_and_is_refused_for_others(script):
    assert script.setting_of("a/b", "int4", "int8").options["kv_cache_dtype"] == "int8"
    with pytest.raises(ValueError, match="measure Q8_0 in a run without it"):
        script.setting_of("a/b", "Q8_0", "int8")
