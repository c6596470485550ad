"""Jobs and the server on real Ray clusters. All but one test share a cluster of two nodes."""

import ipaddress
import json
import os
import shutil
import signal
import socket
import tempfile
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest
from support.commands import outrider, press_ctrl_c
from support.environment import unavailable
from support.extraction import ROWS, contents
from support.serving import serving, user, wait_until
from support.tiny import make_model

from outrider import LLM, SamplingParams
from outrider.cluster import connection
from outrider.jobs import batch_job
from outrider.jobs import extract_job as extraction
from outrider.jobs.batch_job import Journal
from outrider.jobs.extract_folder import ExtractFolder

NUM_PROMPTS = 120
FLAGS = ("--drafter", "ngram", "--max-num-seqs", 4, "--temperature", 0.8, "--seed", 5)
MESSAGES = user("Tell me about it")

# Every Python process of a cluster loads this. It stops, and reports, any try to leave the machine.
WATCH = """
import os, sys

def watch(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    else:
        return
    with open(os.path.join(os.path.dirname(__file__), "hosts"), "a") as file:
        print(host, file=file)
    if host not in ("127.0.0.1", "::1", "localhost"):
        raise OSError("not loopback")

sys.addaudithook(watch)
"""

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", autouse=True)
def private_ray(tmp_path_factory):
    if find_spec("ray") is None:
        unavailable("needs the extra ray")
    (watch := tmp_path_factory.mktemp("watch") / "sitecustomize.py").write_text(WATCH)
    folder = tempfile.mkdtemp()  # short enough for the paths of sockets
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_TMPDIR", folder)
        patch.setenv("PYTHONPATH", str(watch.parent), prepend=os.pathsep)
        yield
    shutil.rmtree(folder, ignore_errors=True)
    assert set(watch.with_name("hosts").read_text().split()) <= {"127.0.0.1", "::1", "localhost"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"), num_hidden_layers=4)


@pytest.fixture(scope="module")
def reply(model):
    with LLM(model, drafter="none") as llm:
        return llm.chat(MESSAGES, SamplingParams(temperature=0, max_tokens=24))[0].outputs[0].text


def check_api(client, reply):
    request = {"model": "m", "messages": MESSAGES, "temperature": 0, "max_tokens": 24}
    assert [model.id for model in client.models.list()] == ["m"]
    assert client.chat.completions.create(**request).choices[0].message.content == reply
    pieces = [chunk.choices[0].delta.content or "" for chunk in client.chat.completions.create(**request, stream=True)]
    assert "".join(pieces) == reply and len(pieces) > 3


def test_a_local_cluster_is_private_and_leaves_nothing(model, reply, tmp_path, monkeypatch):
    monkeypatch.setattr("support.serving.PATIENCE", 400)  # a cluster, Serve and an engine start one after another
    with serving(model, tmp_path, "--ray", "local", "--drafter", "ngram", key="secret", scripted=False) as server:
        check_api(server.client, reply)
        processes = list(filter(is_running, psutil.Process(server.process.pid).children(recursive=True)))
        names = " ".join(" ".join(process.cmdline()[:3]) for process in processes)
        assert "raylet" in names and "dashboard.py" not in names, names
        pids = {server.process.pid, *(process.pid for process in processes)}
        hosts = [ipaddress.ip_address(one.laddr.ip) for one in psutil.net_connections() if one.pid in pids]
        assert hosts and all((getattr(host, "ipv4_mapped", None) or host).is_loopback for host in hosts), hosts
        server.process.terminate()
        assert server.process.wait() == 0
    assert len(server.log.splitlines()) == 2, server.log
    wait_until(lambda: not any(map(is_running, processes)), "the cluster to end")


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.fixture(scope="module")
def shared_cluster():
    with pytest.MonkeyPatch.context() as patch:
        for name, value in connection.ENVIRONMENT.items():
            patch.setenv(name, value)
        from ray.cluster_utils import Cluster

        cluster = Cluster(enable_token_auth=False)
        settings = connection.SETTINGS | {"prestart_worker_first_driver": False}
        try:
            with connection.private_start():
                cluster.add_node(_system_config=settings, **connection.NODE_OPTIONS)
            yield cluster
        finally:
            cluster.shutdown()


@pytest.fixture
def cluster(shared_cluster):
    if not shared_cluster.worker_nodes:
        with connection.private_start():
            shared_cluster.add_node(**connection.NODE_OPTIONS)
    return shared_cluster


def engines_on(node):
    raylet = psutil.Process(node.all_processes["raylet"][0].process.pid)
    return [child for child in raylet.children() if is_running(child) and "MapWorker" in " ".join(child.cmdline())]


def at_first_call(monkeypatch, owner, name, action):
    """Returns the arguments of all calls."""
    method, calls = getattr(owner, name), []

    def watched(self, *arguments):
        method(self, *arguments)
        calls.append(arguments)
        if len(calls) == 1:
            action()

    monkeypatch.setattr(owner, name, watched)
    return calls


def signalling(task, number, mark, node_id=None):
    """The same task, but once, on its tenth row, an engine signals itself. Ray would outrun a signal from outside."""

    class Signalling(task):
        def process(self, llm, index, row):
            import ray

            llm.num_rows = getattr(llm, "num_rows", 0) + 1
            is_chosen = node_id in (None, ray.get_runtime_context().get_node_id())
            if is_chosen and llm.num_rows == 10 and not mark.exists():
                mark.touch()
                os.kill(os.getpid(), number)
            return (yield from task.process(self, llm, index, row))

    return Signalling


def rows_of(text):
    return [{**json.loads(line), "metrics": None} for line in text.splitlines()]


@pytest.fixture(scope="module")
def job(model, tmp_path_factory):
    (prompts := tmp_path_factory.mktemp("job") / "prompts.txt").write_text(
        "\n".join(f"Question {index} " * (1 + index % 3) for index in range(NUM_PROMPTS))
    )
    command = ("generate", model, "--prompts", prompts, "--max-tokens", 12, *FLAGS)
    expected = rows_of(outrider(*command).out)
    assert len({tuple(row["token_ids"]) for row in expected}) > NUM_PROMPTS / 2
    return command, expected


def test_the_openai_client_works_against_the_serve_application(cluster, model, reply):
    import openai
    from ray import serve

    from outrider.cluster.serving import application, running

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    given = {"model": model, "device": "cpu", "ray_cpus": 1, "data_parallel_size": 2, "drafter": "ngram"}
    built = application(
        {name: str(value) for name, value in given.items()} | {"api_key": "7", "served_model_name": "m"}
    )
    with (
        connection.connect(cluster.address, 0),
        running(built, "127.0.0.1", port),
        openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="7", max_retries=0) as client,
    ):
        assert serve.status().applications["outrider"].deployments["Engine"].replica_states == {"RUNNING": 2}
        check_api(client, reply)
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="8").models.list()
        with pytest.raises(openai.BadRequestError, match="temperature"):
            client.completions.create(model="m", prompt="Hi", temperature=-1)


def test_a_replica_that_cannot_start_gives_its_cause_without_rays_traceback(cluster, tmp_path):
    from outrider.cluster.serving import application, running

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    built = application({"model": str(tmp_path / "absent"), "device": "cpu", "ray_cpus": 1})
    with (
        connection.connect(cluster.address, 0),
        pytest.raises(ValueError, match=r"^an engine cannot start on node .*absent.*check the path$"),
        running(built, "127.0.0.1", port),
    ):
        pass


def test_extraction_outlives_a_killed_engine_and_equals_the_direct_one(cluster, model, tmp_path, monkeypatch):
    (prompts := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, ROWS * 6)))
    command = ("extract", model, "--prompts", prompts, "--max-tokens", 12, *FLAGS, "--output")
    assert outrider(*command, tmp_path / "direct").status == 0
    monkeypatch.setattr(
        extraction, "ExtractTask", signalling(extraction.ExtractTask, signal.SIGKILL, tmp_path / "mark")
    )
    added = at_first_call(monkeypatch, ExtractFolder, "add", lambda: None)
    status, out, err = outrider(*command, tmp_path / "ray", "--ray", cluster.address, "--data-parallel-size", 1)
    assert (status, out) == (0, "") and "of the rows again" in err, err
    assert sorted(row for row, _ in added) == list(range(len(ROWS) * 6))
    assert contents(tmp_path / "ray") == contents(tmp_path / "direct")


def test_a_job_resumes_with_and_without_ray(cluster, job, tmp_path, monkeypatch):
    command, expected = job
    command += ("--output", output := tmp_path / "answers.jsonl")

    def journalled():
        return [json.loads(line)["index"] for line in Path(f"{output}.journal").read_text().splitlines()[1:]]

    with monkeypatch.context() as patch:
        press_ctrl_c(patch, at_step=30)
        assert outrider(*command).status == 130
    before = journalled()
    with monkeypatch.context() as patch:
        at_first_call(patch, Journal, "add", lambda: signal.raise_signal(signal.SIGINT))
        status, _, err = outrider(*command, "--ray", cluster.address, "--data-parallel-size", 1)
    assert status == 130 and f"Resuming: {len(before)} of" in err, err
    assert 0 < len(before) < len(after := journalled()) == len(set(after)) < NUM_PROMPTS
    wait_until(lambda: not any(map(engines_on, cluster.list_all_nodes())), "the engine to end")
    assert outrider(*command).status == 0 and rows_of(output.read_text()) == expected


def test_losing_a_node_loses_and_repeats_no_row(cluster, job, tmp_path, monkeypatch):
    command, expected = job
    [node], mark = cluster.worker_nodes, tmp_path / "mark"
    monkeypatch.setattr(batch_job, "AnswerTask", signalling(batch_job.AnswerTask, signal.SIGSTOP, mark, node.node_id))

    def kill():
        wait_until(mark.exists, "the engine to stop with rows in hand")
        [engine] = engines_on(node)
        cluster.remove_node(node, allow_graceful=False)
        if is_running(engine):
            engine.kill()

    added = at_first_call(monkeypatch, Journal, "add", kill)
    status, out, err = outrider(*command, "--output", output := tmp_path / "answers.jsonl", "--ray", cluster.address)
    assert (status, out) == (0, "") and "2 engines with 1 CPU each" in err and "of the rows again" in err, err
    assert sorted(index for [lines] in added for index in lines) == list(range(NUM_PROMPTS))
    assert rows_of(output.read_text()) == expected
    assert f"{NUM_PROMPTS} answers" in err and "Traceback" not in err
