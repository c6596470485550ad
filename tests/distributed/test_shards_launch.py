"""Layouts as users start them: from a script, under torchrun, and through each command."""

import json
import os
import socket
import subprocess
import sys

import psutil
import pytest
import torch
from safetensors.torch import load_file
from support.commands import outrider
from support.scripted import answer, greedy, ids, plain
from support.serving import read, serving, wait_until
from support.tiny import make_model
from support.tiny_heads import make_head

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_prior")]

ENVIRONMENT = {"OMP_NUM_THREADS": "1"}
ANSWER = """
from outrider import LLM, SamplingParams

def tokens(llm):
    params = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
    return llm.generate(dict(prompt_token_ids=[5, 6, 7]), params)[0].outputs[0].token_ids
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"), num_hidden_layers=3)


@pytest.fixture(scope="module")
def expected(model):
    return answer(plain(model), ids([5, 6, 7]), greedy(8)).token_ids


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("ending", ["returns", "is killed"])
def test_a_script_needs_no_guard_and_its_workers_end_with_it(model, expected, tmp_path, ending):
    script = f"""{ANSWER}
import torch
torch.set_num_threads(2)
llm = LLM({str(model)!r}, drafter="ngram", tensor_parallel_size=2)
print([tokens(llm), torch.get_num_threads()], flush=True)
input()
"""
    environment = os.environ | ENVIRONMENT | {"TMPDIR": str(tmp_path)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], env=environment, **pipes) as process:
        try:
            assert json.loads(process.stdout.readline()) == [expected, 2]
            [worker] = psutil.Process(process.pid).children()
            assert list(tmp_path.glob("outrider-*"))
            if ending == "returns":
                process.communicate(b"\n")
                assert process.returncode == 0
        finally:
            process.kill()
    wait_until(lambda: has_ended(worker), "the worker to end")
    assert not list(tmp_path.glob("outrider-*"))


def test_under_torchrun_rank_0_runs_the_program_and_the_other_serves_each_llm(model, expected, tmp_path):
    (script := tmp_path / "script.py").write_text(f"""{ANSWER}
import os, psutil
with LLM({str(model)!r}, drafter="ngram", tensor_parallel_size=2) as first:
    second = LLM({str(model)!r}, drafter="ngram", pipeline_parallel_size=2)
    answers = [tokens(first), tokens(second)]
print([*answers, tokens(second), int(os.environ["RANK"]), len(psutil.Process().children())])
""")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    done = subprocess.run(
        [*command, f"--master-port={port}", script], env=os.environ | ENVIRONMENT, capture_output=True, timeout=600
    )
    assert done.returncode == 0, done.stderr.decode()
    assert json.loads(done.stdout) == [expected, expected, expected, 0, 0]


def test_a_server_whose_rank_dies_fails_its_requests_and_its_health_check(model, tmp_path):
    with serving(model, tmp_path, "--pipeline-parallel-size", "2", "--drafter", "ngram", scripted=False) as server:
        body = {"model": "m", "prompt": "a", "max_tokens": 4}
        assert server.call("/v1/completions", body).status == server.call("/health").status == 200
        [worker] = psutil.Process(server.process.pid).children()
        worker.suspend()
        waiting = [server.open("/v1/completions", body) for _ in range(3)]
        server.wait_for("outrider:num_pending", 3)
        worker.kill()
        for reply in map(read, waiting):
            assert reply.status == 503 and "worker 1 of 2 processes was ended by signal 9" in reply.text
        assert server.call("/health").status == 503 and not worker.is_running()


def test_extract_writes_one_processs_states(model, tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("one\ntwo and three\n")
    found = []
    for flags in ((), ("--pipeline-parallel-size", 3)):
        out = tmp_path / str(len(flags))
        command = "extract", model, "--prompts", prompts, "--output", out, "--layers", "0,1,2,3", "--max-tokens", 6
        result = outrider(*command, "--temperature", 0, *flags)
        assert result.status == 0, result.err
        found.append({path.name: load_file(path) for path in out.glob("hidden_states/*")})
    assert len(found[0]) == 2
    torch.testing.assert_close(*found, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("command", "flag"), [("bench", "--pipeline-parallel-size"), ("check", "--tensor-parallel-size")]
)
def test_bench_and_check_run_on_a_divided_model(model, tmp_path, command, flag):
    (prompts := tmp_path / "prompts.txt").write_text("one\ntwo and three\n")
    head = make_head(tmp_path / "head", "eagle3", model)
    result = outrider(command, model, "--drafter", head, "--prompts", prompts, "--max-tokens", 12, "--json", flag, 2)
    report = json.loads(result.out)
    if command == "bench":
        assert result.status == 0 and report["identical"]
    else:
        assert [drafter["name"] for drafter in report["drafters"]] == [str(head)]
