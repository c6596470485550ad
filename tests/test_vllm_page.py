"""The tables of docs/vllm.md hold for the code."""

import shlex
from dataclasses import fields, replace

import pytest
from support.commands import outrider, parse_outrider
from support.manual import table

from outrider import SamplingParams
from outrider.cli.flags import flag_name
from outrider.config import EngineOptions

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
    with pytest.raises(AssertionError, match="No such option"):
        parse_outrider(["serve", "MODEL", flag, "2"])
