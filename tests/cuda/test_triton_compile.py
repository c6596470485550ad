"""Every Triton kernel compiles for the A100 and the H100. This needs no GPU."""

import ast
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.environment import ROOT

import outrider

pytest.importorskip("triton")

# sm_80's kernels are held to the limit of sm_86 and sm_89, which run the same instructions with less shared memory.
SHARED_BYTES = {80: 99 * 1024, 90: 227 * 1024}

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def everything(tmp_path_factory):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path_factory.mktemp("triton"))}
    command = [sys.executable, ROOT / "tests" / "support" / "triton_compile.py", *map(str, SHARED_BYTES)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return [json.loads(line) for line in done.stdout.splitlines()]


@pytest.fixture(params=SHARED_BYTES, ids="sm_{}".format)
def compiled(everything, request):
    return [facts for facts in everything if facts["capability"] == request.param]


def kernels_in_the_source():
    """The jitted functions that no other function calls."""
    jitted, called = set(), set()
    for path in (Path(outrider.__file__).parent / "cuda" / "kernels").glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.FunctionDef) and any("jit" in ast.unparse(mark) for mark in node.decorator_list):
                jitted.add((path.stem, node.name))
                called |= {ast.unparse(call.func) for call in ast.walk(node) if isinstance(call, ast.Call)}
    return {f"{module}.{name}" for module, name in jitted if name not in called}


def test_every_kernel_compiles_and_fits(compiled):
    assert {facts["kernel"] for facts in compiled} == kernels_in_the_source()
    for facts in compiled:
        assert facts["binary"] and facts["shared"] <= SHARED_BYTES[facts["capability"]], facts


def test_products_use_tensor_cores_but_never_tf32(compiled):
    products = {(facts["kernel"], product) for facts in compiled for product in facts["products"]}
    assert products == {
        ("attention._attend", "f16"),
        ("matmul._multiply", "bf16"),
        ("matmul._multiply", "f16"),
        ("quantized._multiply", "s8"),
    }


def test_angles_do_not_use_the_rough_cosine(compiled):
    assert {facts["rough_angles"] for facts in compiled if facts["kernel"] == "kv._angles"} == {False}


def test_attention_sums_a_trees_tiles_as_it_sums_committed_ones(compiled):
    """The compiler lays out each of the two loops by itself, and a sum's order follows its layout."""
    for facts in compiled:
        if facts["kernel"] == "attention._attend":
            dots, [in_place, in_tree] = facts["dot_layouts"], facts["row_sum_layouts"]
            assert len(dots) == 4 and dots[:2] == dots[2:] and in_place == in_tree, facts


def test_another_number_of_rows_compiles_nothing_new(compiled):
    assert not [facts for facts in compiled if facts["workload"] == "48 rows" and facts["kernel"] != "attention._join"]
    assert not [facts for facts in compiled if facts["workload"] == "3 rows"]
