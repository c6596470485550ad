"""The router's choices, against replicas that the test plays itself."""

from dataclasses import replace
from itertools import pairwise
from queue import SimpleQueue

import pytest
import torch
from support.scripted import greedy, ids, random_tokens
from support.serving import PATIENCE, wait_until
from support.tiny import make_model

from outrider.config import EngineOptions
from outrider.distributed import dp_client
from outrider.distributed.dp_messages import AbortRequest, Connection, Ready, ReplicaOutput, ThreadPeer
from outrider.distributed.dp_replica import ReplicaOptions
from outrider.distributed.dp_router import Router
from outrider.llm import memory
from outrider.llm.llm_engine import LLMEngine
from outrider.outputs import EngineStats, OutputDelta

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"), max_position_embeddings=4096)


class Stage:
    def __init__(self, model, capacity=4, num_kept_pages=1000):
        self.runner, self.orders, ends = LLMEngine(EngineOptions(model)), SimpleQueue(), [ThreadPeer(), ThreadPeer()]
        self.connections = [
            Connection(ThreadPeer(end), lambda m, i=i: self.orders.put((i, m))) for i, end in enumerate(ends)
        ]
        self.router, self.deliveries = Router(ends, lambda: None), SimpleQueue()
        for connection in self.connections:
            connection.send(Ready(4096, capacity, num_kept_pages, EngineStats()))
            self.router.startup.get(timeout=PATIENCE)

    def submit(self, tokens, **fields):
        generation = self.runner.prepare(ids(tokens), greedy(100, **fields))
        generation.max_length = len(tokens) + 100
        self.router.submit(generation, self.deliveries.put)
        return generation

    def next_order(self):
        return self.orders.get(timeout=PATIENCE)

    def finish(self, replica, key, answer=(5,)):
        delta = OutputDelta(generation_id=key, index=0, token_ids=list(answer), finish_reason="stop")
        self.connections[replica].send(ReplicaOutput([delta], EngineStats()))
        self.deliveries.get(timeout=PATIENCE)

    def start(self, tokens, **fields):
        self.submit(tokens, **fields)
        return self.next_order()[0]

    def answer(self, tokens, answer=(5,), **fields):
        generation = self.submit(tokens, **fields)
        self.finish(replica := self.next_order()[0], generation.id, answer)
        return replica


@pytest.fixture
def staged(model):
    stages = []
    yield lambda **limits: stages.append(Stage(model, **limits)) or stages[-1]
    for stage in stages:
        for part in (stage.router, *stage.connections):
            part.close()


def test_a_prefix_draws_only_prompts_that_can_use_it(staged):
    stage, text = staged(), random_tokens(64)
    assert [stage.answer([*text, last]) for last in (5, 6, 7)] == [0, 0, 0]
    assert [stage.answer(text, cache_salt=salt) for salt in "abca"] == [1, 0, 1, 1]
    assert [stage.answer(text, prompt_logprobs=0) for _ in range(2)] == [0, 1]


def test_a_conversation_returns_to_the_replica_that_wrote_its_answer(staged):
    stage, answer = staged(), random_tokens(40)
    assert stage.answer([5, 6], answer) == stage.answer([5, 6, *answer, 7]) == 0


@pytest.mark.parametrize(("num_kept_pages", "replica"), [(0, 1), (4, 1), (8, 0)])
def test_prefixes_are_forgotten_as_the_cache_forgets_them(staged, num_kept_pages, replica):
    stage = staged(num_kept_pages=num_kept_pages)
    assert [stage.answer(random_tokens(65, seed)) for seed in range(3)] == [0, 1, 0]
    assert stage.answer(random_tokens(65, 0)) == replica


def test_load_outweighs_a_short_prefix_at_once_and_a_long_one_later(staged):
    short, long = staged(capacity=64), staged(capacity=64)
    assert [short.start([*random_tokens(16), last]) for last in range(3, 7)] == [0, 1, 0, 1]
    routes = [long.start([*random_tokens(800), last]) for last in range(3, 15)]
    assert routes == [0] * 8 + [1] * 4


def test_prompts_wait_at_the_router_for_whichever_replica_has_room(staged):
    stage = staged(capacity=1)
    generations = [stage.submit([token]) for token in range(3, 9)]
    assert {(replica, add.generation_id) for replica, add in (stage.next_order(), stage.next_order())} == {
        (0, generations[0].id),
        (1, generations[1].id),
    }
    wait_until(lambda: stage.router.stats().num_waiting == 6, "every prompt to be counted")
    stage.router.abort(generations.pop(3).id)
    for done, following in pairwise(generations[1:]):
        stage.finish(1, done.id)
        replica, add = stage.next_order()
        assert (replica, add.generation_id) == (1, following.id)
    stage.router.abort(generations[0].id)
    assert stage.next_order() == (0, AbortRequest(generations[0].id))
    assert [(load.num_answers, load.work) for load in stage.router.loads] == [(0, 0), (1, 101)]


def test_replicas_divide_the_memory(model, monkeypatch):
    monkeypatch.setattr(memory, "available_memory", lambda: 2 << 30)
    options = EngineOptions(model, kv_cache_memory_bytes=1 << 30, data_parallel_size=2)
    assert LLMEngine(replace(options, data_parallel_size=1)).max_model_len == 4096
    with pytest.raises(ValueError, match="kv_cache_memory_bytes"):
        ReplicaOptions(options, None, 1, LLMEngine).open(1)


def test_each_replica_takes_its_own_gpus_and_threads(model, monkeypatch):
    launched = []
    monkeypatch.setattr(
        dp_client, "launch", lambda entry, payload, size, **rest: launched.append((payload, size, rest))
    )
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 13)
    options = EngineOptions(model, data_parallel_size=3, tensor_parallel_size=2)
    dp_client.ReplicaManager(options, torch.device("cuda:1"), lambda options, num_sharing: options.device)
    [(assignment, size, rest)] = launched
    assert [assignment.open(member) for member in range(1, size)] == ["cuda:1", "cuda:3", "cuda:5"]
    assert rest["threads"] == 4
    with pytest.raises(ValueError, match="need 6 GPUs from cuda:3"):
        dp_client.ReplicaManager(options, torch.device("cuda:3"), LLMEngine)


def test_a_new_client_does_not_wait_behind_one_that_fills_the_replicas(staged):
    stage = staged(capacity=2)
    for seed in range(6):
        stage.submit(random_tokens(20, seed))
    for _ in range(4):
        stage.next_order()
    newcomer = stage.runner.prepare(ids([5]), greedy(3))
    newcomer.client = 1
    stage.router.submit(newcomer, stage.deliveries.put)
    assert stage.next_order()[1].generation_id == newcomer.id


def test_new_clients_do_not_pass_one_that_waits_without_a_place(staged):
    stage = staged(capacity=1)

    def submit(client, n=1):
        generation = stage.runner.prepare(ids([5 + client]), greedy(3, n=n))
        generation.client = client
        stage.router.submit(generation, stage.deliveries.put)
        return generation.id

    first, _ = submit(1), submit(2)
    replicas = {order.generation_id: replica for replica, order in (stage.next_order(), stage.next_order())}
    large, waiting = submit(3, n=2), submit(4)
    stage.finish(replicas[first], first)
    assert stage.next_order()[1].generation_id == large
    submit(5)
    other = next(key for key in replicas if key != first)
    stage.finish(replicas[other], other)
    assert stage.next_order()[1].generation_id == waiting


def test_a_replica_that_falls_silent_shows_as_a_stall(staged, monkeypatch):
    monkeypatch.setattr("outrider.distributed.dp_router.perf_counter", lambda: 0.0)
    stage = staged()
    assert stage.router.stalled_seconds() == 0
    monkeypatch.setattr("outrider.distributed.dp_router.perf_counter", lambda: 100.0)
    stage.connections[0].send(ReplicaOutput([], EngineStats()))
    assert stage.router.stalled_seconds() > 90
    stage.connections[1].send(ReplicaOutput([], EngineStats()))
    wait_until(lambda: stage.router.stalled_seconds() == 0, "the heartbeat")
