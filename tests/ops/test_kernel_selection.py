"""Which kernels run: what the processor offers, what the environment asks for, and what passes the self-check."""

import logging
import platform
from pathlib import Path

import pytest
from torch import Tensor

import outrider.ops
from outrider.ops import kernel_sets, select_ops
from outrider.ops.interface import WEIGHT_TYPES
from outrider.ops.reference import ReferenceOps

PORTABLE = kernel_sets()["portable"]


@pytest.fixture(autouse=True)
def nothing_forced(monkeypatch):
    monkeypatch.delenv("OUTRIDER_ISA", raising=False)
    monkeypatch.delenv("OUTRIDER_OPS", raising=False)


@pytest.fixture
def offer(monkeypatch):
    """Pretends that the processor runs these sets, and a sound portable one."""
    return lambda sets: monkeypatch.setattr(outrider.ops, "kernel_sets", lambda: sets | {"portable": PORTABLE})


@pytest.fixture
def skipped(caplog):
    caplog.set_level(logging.WARNING, "outrider")
    return lambda: [message for message in caplog.messages if "self-check" in message]


def spoiled(name, spoil, output=-1):
    """The portable set, but `spoil` gets one kernel's output: by default, the last tensor that it is passed."""

    def kernel(*arguments):
        PORTABLE[name](*arguments)
        spoil([argument for argument in arguments if isinstance(argument, Tensor)][output])

    return PORTABLE | {name: kernel}


def test_the_sets_are_those_that_linux_reports():
    if platform.system() != "Linux":
        pytest.skip("reads /proc/cpuinfo")
    flags = set(Path("/proc/cpuinfo").read_text().split())
    avx2 = {"avx2", "fma", "f16c"}
    avx512 = avx2 | {"avx512f", "avx512bw", "avx512vl", "avx512dq"}
    needs = {
        "amx": avx512 | {"avx512_vnni", "amx_tile", "amx_int8", "amx_bf16"},
        "avx512-bf16": avx512 | {"avx512_vnni", "avx512_bf16"},
        "avx512-vnni": avx512 | {"avx512_vnni"},
        "avx512-bw": avx512,
        "avx-vnni": avx2 | {"avx_vnni"},
        "avx2": avx2,
        "neon": {"asimddp"},
        "portable": set(),
    }
    expected = [name for name, needed in needs.items() if needed <= flags]
    # A sandbox may list AMX and still refuse the use of its registers.
    assert list(kernel_sets()) in (expected, [name for name in expected if name != "amx"])


@pytest.mark.parametrize("weight_type", WEIGHT_TYPES)
def test_the_fastest_set_is_the_default(weight_type, skipped):
    assert select_ops(weight_type).name == next(iter(kernel_sets()))
    assert not skipped()


@pytest.mark.parametrize(
    ("value", "chosen"),
    [("", "amx"), ("portable", "portable"), ("AVX2", "avx2"), ("avx512", "avx512-vnni"), ("avx512-bw", "avx512-bw")],
)
def test_the_environment_names_a_set(monkeypatch, offer, value, chosen):
    offer(dict.fromkeys(["amx", "avx512-vnni", "avx512-bw", "avx2"], PORTABLE))
    monkeypatch.setenv("OUTRIDER_ISA", value)
    assert select_ops("int8").name == chosen


def test_the_reference_needs_no_kernels(monkeypatch):
    monkeypatch.delattr(outrider.ops, "kernel_sets")
    monkeypatch.setenv("OUTRIDER_OPS", "reference")
    assert isinstance(select_ops("int8"), ReferenceOps)


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ({"OUTRIDER_ISA": "amx"}, r"OUTRIDER_ISA='amx' cannot run on this machine.*\['avx2', 'portable'\]"),
        ({"OUTRIDER_ISA": "avx"}, "OUTRIDER_ISA='avx' cannot run on this machine"),
        ({"OUTRIDER_OPS": "fast"}, "OUTRIDER_OPS='fast' is not supported; use 'cpu', 'triton' or 'reference'"),
        ({"OUTRIDER_OPS": "reference", "OUTRIDER_ISA": "avx2"}, "unset one of them"),
    ],
    ids=["absent set", "part of a name", "unknown back end", "both"],
)
def test_a_bad_choice_names_the_remedy(monkeypatch, offer, environment, message):
    offer({"avx2": PORTABLE})
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=message):
        select_ops("int8")


FAULTS = {
    "weights left as zeros": (spoiled("pack", Tensor.zero_), "linear"),
    "a wrong last row": (spoiled("linear", lambda out: out[-1].neg_()), "linear"),
    "NaN": (spoiled("linear", lambda out: out[0, :1].fill_(float("nan"))), "linear"),
    "rounding that depends on the rows": (
        spoiled("linear", lambda out: out.mul_(1 + len(out) / 1e6)),
        "row invariance",
    ),
    "wrong angles": (spoiled("rope_angles", Tensor.abs_), "attention"),
    "a wrong cache": (spoiled("rope_and_store", Tensor.neg_), "attention"),
    "wrong attention": (spoiled("attend", lambda out: out[-1].zero_()), "attention"),
    "moves that do nothing": (PORTABLE | {"move_slots": lambda *arguments: None}, "moving slots"),
    "the next token": (spoiled("sample", lambda token: token.add_(1)), "sampling"),
    "the wrong top tokens": (spoiled("top_tokens", lambda tokens: tokens[0, :1].add_(1), output=1), "top tokens"),
    "wrong log-probabilities": (spoiled("top_tokens", lambda logprobs: logprobs.add_(1), output=2), "top logprobs"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_set_is_skipped_with_a_warning(offer, skipped, fault):
    kernels, blamed = FAULTS[fault]
    offer({"amx": kernels, "avx2": PORTABLE})
    assert select_ops("int8").name == "avx2"
    assert skipped() == [f"the amx kernels failed their self-check ({blamed}), so they are skipped"]


def test_a_faulty_set_that_was_asked_for_is_not_replaced(monkeypatch, offer):
    offer({"amx": FAULTS["NaN"][0]})
    monkeypatch.setenv("OUTRIDER_ISA", "amx")
    with pytest.raises(ValueError, match=r"no kernel set of \['amx'\] passed its self-check; unset OUTRIDER_ISA"):
        select_ops("int8")
