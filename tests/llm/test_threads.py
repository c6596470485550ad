"""The option `threads` and its default."""

import asyncio
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil
import pytest
import torch
from support.commands import outrider
from support.internals import workers_of
from support.scripted import answer, greedy, ids, plain
from support.tiny import make_model

from outrider import AsyncLLM
from outrider.config import EngineOptions
from outrider.distributed.dp_replica import ReplicaOptions
from outrider.models.decoder import Decoder
from outrider.ops import threads

PROMPT = ids([5, 6, 7])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def counts(monkeypatch):
    """The kernels' number of threads as each model loads, and in each of its passes."""
    seen = []
    for name in ("__init__", "forward"):

        def counting(*args, real=getattr(Decoder, name)):  # noqa: B008
            seen.append(torch.get_num_threads())
            return real(*args)

        monkeypatch.setattr(Decoder, name, counting)
    return seen


def test_each_engine_has_its_own_on_any_thread_and_torch_keeps_its_count(model, counts):
    before = torch.get_num_threads()
    llms = {count: plain(model, threads=count) for count in (3, 4)}
    assert counts == [3, 4] and [llm.info["threads"] for llm in llms.values()] == [3, 4]
    with ThreadPoolExecutor(1) as pool:
        for count in (3, 4, 3):
            counts.clear()
            run = partial(answer, llms[count], PROMPT, greedy(2))
            assert run().token_ids == pool.submit(run).result().token_ids and set(counts) == {count}
    assert torch.get_num_threads() == before


def test_the_async_engine_has_them_too(model, counts):
    async def run(llm):
        return [output async for output in llm.generate(PROMPT, greedy(2))]

    llm = AsyncLLM(model, drafter="none", threads=3)
    asyncio.run(run(llm))
    assert len(counts) > 1 and set(counts) == {3} and llm.info["threads"] == 3
    llm.close()


def test_a_command_keeps_all_its_work_to_the_flag(model, counts, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    assert json.loads(outrider("info", model, "--threads", 5, "--json").out)["threads"] == 5
    status, _, err = outrider("generate", model, "Hi", "--raw", "--max-tokens", 2, "--drafter", "none", "--threads", 3)
    assert status == 0 and "with 3 threads" in err and {*counts, torch.get_num_threads()} == {3}


@pytest.mark.parametrize("value", [0, -1, 1.5, True, "all", 10**6])
def test_a_bad_count_is_refused(value):
    with pytest.raises(ValueError, match="threads must be"):
        EngineOptions("model", threads=value)


def test_too_many_and_too_few_are_warned_of(model, monkeypatch, caplog):
    monkeypatch.setattr(threads, "cpu_quota", lambda: 1)
    plain(model, threads=2)
    threads.warn_of_threads(3, 4, on_one_machine=True)
    assert "threads is 2, but this process has CPUs for 1" in caplog.text and "each of the 4 processes" in caplog.text


def test_replicas_divide_them():
    replica = ReplicaOptions(EngineOptions("model", threads=13, data_parallel_size=3), None, 1, lambda own, _: own)
    assert replica.open(1).threads == 4


@pytest.mark.slow
def test_ranks_divide_them(model, counts):
    before = torch.get_num_threads()
    with plain(model, threads=6, tensor_parallel_size=2) as llm:
        answer(llm, PROMPT, greedy(1))
        [worker] = workers_of(llm)
        assert set(counts) == {3} and psutil.Process(worker.pid).environ()["OMP_NUM_THREADS"] == "3"
        assert llm.info["threads"] == 6 and torch.get_num_threads() == before


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or psutil.cpu_count(logical=False) < 2, reason="needs two cores on Linux")
def test_the_default_keeps_to_the_quota_and_the_mask_unless_the_user_has_set_a_count():
    script = """
import os, torch
from outrider.ops import threads
own, mask = torch.get_num_threads(), os.sched_getaffinity(0)
threads.cpu_quota = lambda: None
assert threads.default_threads() == own > 1
os.sched_setaffinity(0, [min(mask)])
assert threads.default_threads() == 1
os.sched_setaffinity(0, mask)
threads.cpu_quota = lambda: 1
engine = threads.EngineThreads(None)
assert engine.total == 1 and torch.get_num_threads() == own
os.environ["OMP_NUM_THREADS"] = str(own)
assert threads.default_threads() == own
del os.environ["OMP_NUM_THREADS"]
if torch.backends.mkl.is_available():  # Without it, a count that equals the default cannot be told from that.
    torch.set_num_threads(own)
    assert threads.default_threads() == own
torch.set_num_threads(own + 1)
assert threads.default_threads() == engine.total == own + 1
"""
    environment = {name: value for name, value in os.environ.items() if name not in threads.THREAD_VARIABLES}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
