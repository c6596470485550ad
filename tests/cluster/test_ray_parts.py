"""What Ray jobs do that needs no cluster."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib.util import find_spec
from queue import SimpleQueue

import pytest
import torch
from support.commands import refusal
from support.environment import unavailable
from support.serving import wait_until
from support.tiny import make_model

from outrider import SamplingParams
from outrider.cluster import connection, ray_data
from outrider.cluster.connection import ClusterRequest, Placement
from outrider.cluster.node import NodeOptions
from outrider.cluster.ray_data import BlockReply, EngineActor, pack, unpack
from outrider.config import EngineOptions
from outrider.engine.engine import Engine
from outrider.llm.llm_engine import LLMEngine

CPUS = [{"CPU": 0}, {"CPU": 16}, {"CPU": 16}]
GPUS = [{"CPU": 4}, {"CPU": 32, "GPU": 3}, {"CPU": 32, "GPU": 4}]

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def with_ray(monkeypatch):
    if find_spec("ray") is None:
        unavailable("needs the extra ray")
    for name, value in connection.ENVIRONMENT.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def node_options(model, monkeypatch):
    monkeypatch.setattr("gc.freeze", lambda: None)
    checker = LLMEngine(EngineOptions(model, drafter="none", max_num_seqs=4), check_only=True)
    return NodeOptions.matching(checker, Placement(1, torch.get_num_threads(), 0))


@pytest.mark.parametrize(
    ("nodes", "asked", "options", "expected"),
    [
        (CPUS, (None, None), {}, (2, 16, 0)),
        (CPUS, (3, None), {}, (3, 8, 0)),
        (CPUS, (None, 5), {}, (6, 5, 0)),
        (GPUS, (None, None), {}, (7, 1, 1)),
        (GPUS, (None, None), {"tensor_parallel_size": 2}, (3, 2, 2)),
        (GPUS, (1, 8), {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}, (1, 8, 4)),
        (GPUS, (2, None), {"device": "cpu"}, (2, 32, 0)),
    ],
)
def test_engines_fill_the_cluster(nodes, asked, options, expected):
    assert ClusterRequest("auto", *asked).place(EngineOptions("m", **options), nodes) == Placement(*expected)


def test_engines_that_do_not_fit_are_refused():
    with pytest.raises(ValueError, match="room for 1 of the 2 engines with 4 CPUs and 4 GPUs each"):
        ClusterRequest("auto", 2).place(EngineOptions("m", tensor_parallel_size=4), GPUS)
    with pytest.raises(ValueError, match=r"room for 0 .* GPUs: 0"):
        ClusterRequest("auto").place(EngineOptions("m", device="cuda"), CPUS)


def test_mistakes_are_named_before_ray_starts(with_ray, model, tmp_path, monkeypatch):
    monkeypatch.setattr(connection, "connect", lambda *_: pytest.fail("Ray was started"))
    (prompts := tmp_path / "prompts.txt").write_text("Hi\n" + "long " * 900)
    command = ("generate", model, "--prompts", prompts)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert "no Ray cluster answers" in refusal(*command, "--ray", f"127.0.0.1:{closed.getsockname()[1]}")
    for address in ("", "head", "ray://head:10001", "head:port"):
        assert "HOST:PORT" in refusal(*command, "--ray", address)
    assert "--prompts" in refusal("generate", model, "Hi", "--ray", "local")
    assert "add that" in refusal(*command, "--ray-cpus", 2)
    assert "--ray-cpus" in refusal(*command, "--ray", "local", "--ray-cpus", 0)
    assert "Ray assigns" in refusal(*command, "--ray", "local", "--device", "cuda:1")
    assert "line 2" in refusal(*command, "--ray", "local", "--device", "cuda")
    monkeypatch.setattr(connection, "find_spec", lambda name: None)
    for whole in (command, ("extract", *command[1:], "--output", tmp_path / "out"), ("serve", model)):
        [line] = refusal(*whole, "--ray", "local").splitlines()
        assert "pip install 'outrider[ray]'" in line


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"device": "auto"}, "needs model and device"),
        ({"device": "cpu"}, "ray_cpus"),
        ({"api_key": 7}, "api_key must be text"),
        ({"max_num_seq": "4"}, "max_num_seqs"),
        ({"max_pending": "0"}, "max-pending"),
        ({"seed": "1", "data_parallel_size": "2"}, "same stream"),
    ],
)
def test_the_application_refuses_bad_arguments(with_ray, given, message):
    from outrider.cluster.serving import application

    with pytest.raises(ValueError, match=message):
        application({"model": "m", "device": "cuda"} | given)


class Lengths:
    """A row is the number of tokens to write."""

    def concurrency(self, llm):
        return 4

    def process(self, llm, index, row):
        generation = llm.prepare("Hi", SamplingParams(max_tokens=row, ignore_eos=True))
        yield generation
        return len(generation.result().outputs[0].token_ids)


def test_blocks_share_a_batch_and_a_broken_engine_ends_its_process(node_options, monkeypatch):
    step, sizes, exits, go = Engine.step, [], SimpleQueue(), threading.Event()

    def counting(engine):
        go.wait()
        deltas = step(engine)
        sizes.append(len(engine.scheduler.running))
        return deltas

    monkeypatch.setattr(Engine, "step", counting)
    actor, blocks = (
        EngineActor(node_options, Lengths()),
        [{0: 60}, {1: 10, 2: 0}, *({index: 10} for index in range(3, 14))],
    )
    with ThreadPoolExecutor(len(blocks)) as calls:
        replies = calls.map(lambda block: unpack(actor(pack(block))), blocks)
        wait_until(lambda: actor._waiting.qsize() >= 9, "the blocks to arrive")
        go.set()
        results = {index: result for reply in replies for index, result in reply.results.items()}
    assert "max_tokens" in str(results.pop(2)) and results == {0: 60} | dict.fromkeys({*range(1, 14)} - {2}, 10)
    assert max(sizes) == 4 and len(sizes) < 100  # one block at a time would take 180 steps

    monkeypatch.setattr(ray_data, "_EXIT_DELAY_SECONDS", 0)
    monkeypatch.setattr("os._exit", exits.put)
    monkeypatch.setattr(Engine, "step", lambda engine: 1 / 0)
    assert "ZeroDivisionError" in unpack(actor(pack({0: 5}))).fault and exits.get() == 1


def test_a_node_without_the_same_model_refuses(node_options, tmp_path):
    for folder, message in ((make_model(tmp_path, seed=1), "its copy of the model"), (tmp_path / "no", "neither")):
        actor = EngineActor(replace(node_options, options=replace(node_options.options, model=folder)), Lengths())
        refused = unpack(actor(pack({0: 5}))).refusal
        assert message in refused and socket.gethostname() in refused


def test_rows_are_delivered_once_and_retries_end(with_ray, node_options, monkeypatch):
    from outrider.cluster.ray_data import RayEngines

    asked = []

    def run(pool, task, rows):
        asked.append(sorted(rows))
        if 0 in rows:
            yield from (BlockReply({0: "first"}), BlockReply({0: "again"}))
        yield BlockReply(fault="it broke")

    monkeypatch.setattr(RayEngines, "_run", run)
    deliveries = RayEngines(node_options, Placement(1, 1, 0)).map(Lengths(), {0: 5, 1: 5})
    assert next(deliveries) == {0: "first"}
    with pytest.raises(OSError, match=r"3 tries in a row .*it broke"):
        next(deliveries)
    assert asked == [[0, 1], [1], [1], [1]]
