"""The tables of docs/vllm.md hold for the code."""

import ast
import importlib
import shlex
from dataclasses import fields, replace

import pytest
from support.commands import outrider, parse_outrider
from support.manual import table

from outrider import InputError, SamplingParams
from outrider.cli.flags import flag_name
from outrider.config import EngineOptions
from outrider.config.vllm_keywords import ENGINE_KEYWORDS

PAGE = "docs/vllm.md"


def test_the_names_that_carry_over_exist():
    [_, engine], [_, sampling], [_, server] = table(PAGE, "Part", "The same names")
    assert set(engine) <= {field.name for field in fields(EngineOptions)}
    assert set(sampling) <= {field.name for field in fields(SamplingParams)}
    assert {*server, *map(flag_name, engine)} <= set(outrider("serve", "--help").out.replace(",", " ").split())


@pytest.mark.parametrize(("configs", "flags"), table(PAGE, "`speculative_config`", "Flags"), ids=str)
def test_a_config_says_the_same_as_its_flags(configs, flags):
    expected = parse_outrider(["serve", "MODEL", *shlex.split(*flags)]).speculation
    for config in configs:  # a method only adds a check of the checkpoint's kind
        assert replace(EngineOptions("MODEL", speculative_config=config).speculation, method=None) == expected


@pytest.mark.parametrize("flag", [flag for flags, _ in table(PAGE, "vLLM's", "Instead") for flag in flags])
def test_a_flag_that_is_listed_as_refused_is_refused(flag):
    keyword = ENGINE_KEYWORDS.get(flag.removeprefix("--").removeprefix("no-").replace("-", "_"))
    error, message = (InputError, "cannot be honoured") if keyword else (AssertionError, "No such option")
    with pytest.raises(error, match=message):
        parse_outrider(["serve", "MODEL", flag, *([] if keyword and keyword.is_switch else ["2"])])


def test_the_listed_imports_exist():
    for [module], names in table(PAGE, "Module", "Names"):
        assert set(names) <= set(importlib.import_module(module).__all__)


def test_the_listed_values_are_accepted(caplog):
    rows = table(PAGE, "Option", "Accepted", "No effect, and named in a warning")
    assert {name for names, _, _ in rows for name in names} == ENGINE_KEYWORDS.keys()
    for names, accepted, idle in rows:
        for value in (*accepted, *idle):
            caplog.clear()
            assert EngineOptions("MODEL", **dict.fromkeys(names, ast.literal_eval(value))) == EngineOptions("MODEL")
            assert len(caplog.messages) == len(names) * (value in idle)
