"""The front's choices, against replicas that the test plays itself."""

from itertools import pairwise
from queue import SimpleQueue

import pytest
import torch
from support.scripted import greedy, ids, random_tokens
from support.serving import PATIENCE, wait_until
from support.tiny import make_model

from outrider.config import EngineOptions
from outrider.distributed import dp_client
from outrider.distributed.dp_messages import Abort, Connection, Gain, News, Ready, ReplicaOutput, ThreadPeer
from outrider.distributed.dp_replica import ReplicaOptions
from outrider.distributed.dp_router import RemoteRequest, Router
from outrider.llm import llm_engine, memory
from outrider.llm.llm_engine import LLMEngine
from outrider.llm.output_processor import Update
from outrider.outputs import EngineStats, Metrics

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"), max_position_embeddings=4096)


class Stage:
    def __init__(self, model, capacity=4, num_kept_pages=1000):
        self.runner, self.orders, ends = LLMEngine(EngineOptions(model)), SimpleQueue(), [ThreadPeer(), ThreadPeer()]
        self.links = [Connection(ThreadPeer(end), lambda m, i=i: self.orders.put((i, m))) for i, end in enumerate(ends)]
        self.dispatcher, self.deliveries = Router(ends, lambda: None), SimpleQueue()
        for link in self.links:
            link.send(Ready(4096, capacity, num_kept_pages, EngineStats()))
            self.dispatcher.milestones.get(timeout=PATIENCE)

    def submit(self, tokens, **fields):
        generation = self.runner.prepare(ids(tokens), greedy(100, **fields))
        self.runner.input_processor.copies(generation, 0.0)
        self.dispatcher.submit(ticket := RemoteRequest(generation, 0, 0.0, self.deliveries.put, False))
        return ticket

    def next_order(self):
        return self.orders.get(timeout=PATIENCE)

    def finish(self, replica, key, answer=(5,)):
        gain = Gain(Update(0, [], list(answer), [], [], "stop", None), Metrics(), 0, None, None, None)
        self.links[replica].send(ReplicaOutput([News(key, gain)], EngineStats(), 0.0))
        self.deliveries.get(timeout=PATIENCE)

    def start(self, tokens, **fields):
        self.submit(tokens, **fields)
        return self.next_order()[0]

    def answer(self, tokens, answer=(5,), **fields):
        ticket = self.submit(tokens, **fields)
        self.finish(replica := self.next_order()[0], ticket.key, answer)
        return replica


@pytest.fixture
def staged(model):
    stages = []
    yield lambda **limits: stages.append(Stage(model, **limits)) or stages[-1]
    for stage in stages:
        for part in (stage.dispatcher, *stage.links):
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


def test_prompts_wait_at_the_front_for_whichever_replica_has_room(staged):
    stage = staged(capacity=1)
    tickets = [stage.submit([token]) for token in range(3, 9)]
    assert {(replica, add.key) for replica, add in (stage.next_order(), stage.next_order())} == {
        (0, tickets[0].key),
        (1, tickets[1].key),
    }
    wait_until(lambda: stage.dispatcher.stats().num_waiting == 6, "every prompt to be counted")
    stage.dispatcher.abort(tickets.pop(3))
    for done, following in pairwise(tickets[1:]):
        stage.finish(1, done.key)
        replica, add = stage.next_order()
        assert (replica, add.key) == (1, following.key)
    stage.dispatcher.abort(tickets[0])
    assert stage.next_order() == (0, Abort(tickets[0].key))
    assert [(lane.num_answers, lane.work) for lane in stage.dispatcher.loads] == [(0, 0), (1, 101)]


def test_replicas_divide_the_memory(model, monkeypatch):
    monkeypatch.setattr(memory, "available_memory", lambda: 2 << 30)
    options = EngineOptions(model, kv_cache_memory_bytes=1 << 30, data_parallel_size=2)
    assert llm_engine.open_engine(options).max_model_len == 4096
    with pytest.raises(ValueError, match="kv_cache_memory_bytes"):
        ReplicaOptions(options, None, 1).open(1)


def test_each_replica_takes_its_own_gpus_and_threads(model, monkeypatch):
    launched = []
    monkeypatch.setattr(
        dp_client, "launch", lambda entry, payload, size, **rest: launched.append((payload, size, rest))
    )
    monkeypatch.setattr(llm_engine, "open_engine", lambda options, sharers: options.device)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 13)
    options = EngineOptions(model, data_parallel_size=3, tensor_parallel_size=2)
    dp_client.ReplicaManager(options, torch.device("cuda:1"))
    [(assignment, size, rest)] = launched
    assert [assignment.open(member) for member in range(1, size)] == ["cuda:1", "cuda:3", "cuda:5"]
    assert rest["threads"] == 4
    with pytest.raises(ValueError, match="need 6 GPUs from cuda:3"):
        dp_client.ReplicaManager(options, torch.device("cuda:3"))
