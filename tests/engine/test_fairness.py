"""No client starves another. Waits are counted in the rows that the model runs, not by a clock."""

import os
from contextlib import closing

import pytest
from support.internals import llm_engine_of, model_of, scheduler_of, seeds_of
from support.scripted import greedy, ids, is_idle, plain, random_tokens, small_pool
from support.tiny import make_model
from support.tiny_vision import about, make_image, make_vision_model

from outrider import LLM
from outrider.llm.llm_engine import SyncClient


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("llama"), max_position_embeddings=4096)


class Clients:
    """Submits prompts as separate clients, steps the engine, and counts its rows."""

    def __init__(self, llm):
        self.llm, self.rows, self.clients = llm_engine_of(llm), 0, []
        real = model_of(llm).forward

        def forward(batch, cache, taps):
            self.rows += len(batch.tokens)
            return real(batch, cache, taps)

        model_of(llm).forward = forward

    def submit(self, lengths, max_tokens, **fields):
        self.clients.append(client := SyncClient(self.llm))
        prompts = [ids(random_tokens(length, 1000 * len(self.clients) + i)) for i, length in enumerate(lengths)]
        generations = [self.llm.prepare(prompt, greedy(max_tokens, **fields)) for prompt in prompts]
        for generation in generations:
            client.submit(generation)
        return generations

    def step(self):
        self.clients[-1].poll()
        for client in self.clients[:-1]:
            if not client._mailbox.empty():
                client.poll()

    def rows_until(self, generations, each_step=lambda: None):
        start = self.rows
        while not all(generation.finished for generation in generations):
            each_step()
            self.step()
        return self.rows - start

    def check(self, reference, generations):
        for generation in generations:
            [expected] = reference.generate(ids(generation.prompt_token_ids), generation.params)
            assert [answer.token_ids for answer in generation.answers] == [one.token_ids for one in expected.outputs]


def test_a_short_request_passes_a_long_prompt_in_short_steps(model):
    clients = Clients(llm := LLM(model, drafter="none"))
    long = clients.submit([4000], 2)
    clients.step()
    assert clients.rows == 512  # Alone, it has whole steps.
    short = clients.submit([3], 3)
    assert clients.rows_until(short) == (3 + 64) + 2 * (1 + 64)
    clients.rows_until(long)
    clients.check(plain(model), long + short)
    assert is_idle(llm)


def test_an_agents_next_turn_counts_as_short(model):
    clients = Clients(llm := LLM(model, drafter="none"))
    llm.generate(ids(history := random_tokens(3000)), greedy(1))
    clients.submit([2000], 1)
    clients.step()
    clients.clients.append(agent := SyncClient(clients.llm))
    agent.submit(turn := clients.llm.prepare(ids([*history, 5, 6]), greedy(1)))
    assert clients.rows_until([turn]) < 100


@pytest.mark.parametrize("limits", [{}, {"max_num_seqs": 3}, {"pages": 70}], ids=["rows", "places", "pages"])
def test_a_long_prompt_is_not_starved_by_short_ones(model, limits):
    limits = small_pool(plain(model), limits["pages"]) if "pages" in limits else limits
    clients = Clients(LLM(model, drafter="none", **limits))
    clients.submit([60], 3)
    long = clients.submit([1000], 1)
    assert clients.rows_until(long, lambda: [clients.submit([60], 3) for _ in range(5)]) < 2500


def test_a_client_with_many_prompts_does_not_hold_the_queue(model):
    clients = Clients(LLM(model, drafter="none", max_num_seqs=8))
    clients.submit([1] * 200, 1)
    clients.step()
    assert clients.rows_until(clients.submit([30], 1)) < 50


@pytest.mark.parametrize("caches", [True, False])
def test_a_client_that_fills_the_batch_gives_up_one_place(model, caches):
    clients = Clients(llm := LLM(model, drafter="none", max_num_seqs=4, enable_prefix_caching=caches))
    many = clients.submit([20], 40, n=6, temperature=1)
    for _ in range(5):
        clients.step()
    short = clients.submit([40], 3)
    assert clients.rows_until(short) == 40 + 2 + 3 * 3 and scheduler_of(llm).num_preemptions == 1
    clients.rows_until(many)
    clients.check(plain(model), many + short)


def test_answers_with_slow_grammars_take_turns(model, monkeypatch):
    clients = Clients(llm := LLM(model, drafter="none"))
    slow = clients.submit([3], 12, n=8, temperature=1, structured_outputs={"regex": "[a-z]{99}"})
    clients.step()
    assert all(request.grammar_seconds > 0 for request in scheduler_of(llm).running)
    monkeypatch.setattr(
        "outrider.engine.request.Request.grammar_seconds",
        property(lambda r: 0.06 * bool(r.constraint), lambda *_: None),
    )
    assert clients.rows_until(clients.submit([3], 4)) == 3 + 3 + 4 * 2
    assert clients.rows_until(slow) and {len(answer.token_ids) for answer in slow[0].answers} == {12}


@pytest.mark.slow
def test_answers_go_on_while_images_are_encoded_and_an_abort_stops_the_encoding(tmp_path):
    clients = Clients(llm := LLM(make_vision_model(tmp_path), drafter="none", enable_prefix_caching=False))
    engine, params = clients.llm, greedy(5)
    [expected] = llm.chat(about(make_image(1)), greedy(5, cache_salt="apart"))
    [tower] = [module for name, module in model_of(llm).module.named_modules() if name.endswith("vision_tower")]
    seen = []
    tower.register_forward_pre_hook(lambda *_: seen.append(clients.rows))
    tower.register_forward_hook(lambda *_: seen.append(clients.rows))
    text = clients.submit([5], 60)
    clients.step()
    with closing(SyncClient(engine)) as client:
        clients.clients.append(client)
        client.submit(pictured := engine.prepare_chat(about(make_image(1)), params))
        clients.rows_until([pictured, *text])
        assert seen[1] > seen[0] and pictured.answers[0].token_ids == expected.outputs[0].token_ids
        clients.check(llm, text)
        client.submit(left := engine.prepare_chat(about(make_image(2)), params))
        tower.register_forward_pre_hook(lambda *_: client.abort(left))
        client.poll()
        assert len(seen) == 3 and is_idle(llm)


@pytest.mark.slow
def test_a_step_that_fails_while_images_are_encoded_is_not_blamed_on_them(tmp_path):
    clients = Clients(llm := LLM(make_vision_model(tmp_path), drafter="none"))
    clients.submit([5], 60)
    clients.step()

    def forward(*_):
        raise RuntimeError("the step failed")

    model_of(llm).forward = forward
    with closing(SyncClient(clients.llm)) as client, pytest.raises(RuntimeError, match=r"^the step failed$"):
        client.submit(clients.llm.prepare_chat(about(make_image(1)), greedy(5)))
        client.poll()


def test_a_step_that_does_not_end_shows_as_a_stall(model, monkeypatch):
    llm, now, stalls = LLM(model, drafter="none"), [0.0], []
    real = model_of(llm).forward

    def forward(*arguments):
        now[0] += 100
        stalls.append(llm_engine_of(llm).stalled_seconds())
        return real(*arguments)

    monkeypatch.setattr("outrider.llm.engine_loop.monotonic", lambda: now[0])
    model_of(llm).forward = forward
    llm.generate(ids([5]), greedy(2))
    now[0] += 100
    assert stalls == [100, 100] and llm_engine_of(llm).stalled_seconds() == 0


def test_long_lists_of_ids_are_compiled_once_for_a_call(model, monkeypatch):
    from outrider.penalties import LogitAdjuster

    real, masks = LogitAdjuster._mask, []
    monkeypatch.setattr(LogitAdjuster, "_mask", lambda self, tokens: masks.append(tokens) or real(self, tokens))
    results = plain(model).generate([ids([5]), ids([6])], greedy(4, allowed_token_ids=[7, 9] * 1000, n=2))
    assert len(masks) == 1 and all(set(one.token_ids) <= {7, 9} for result in results for one in result.outputs)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_children_draw_different_seeds(model):
    seeds, (reader, writer) = seeds_of(plain(model)), os.pipe()
    for _ in range(2):
        if not (child := os.fork()):
            os.write(writer, seeds.getrandbits(64).to_bytes(8))
            os._exit(0)
        os.waitpid(child, 0)
    assert os.read(reader, 8) != os.read(reader, 8)
