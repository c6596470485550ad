"""The native decoder over real processes. A broken drafter still gives the right text, so drafts are compared too."""

import asyncio
import os
import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from datetime import timedelta
from itertools import pairwise
from time import sleep
from types import SimpleNamespace

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file
from support.internals import (
    drafter_of,
    drafting,
    engine_of,
    leader_of,
    llm_engine_of,
    model_of,
    rank_stats_of,
    scheduler_of,
    workers_of,
)
from support.scripted import FEW, answer, greedy, ids, is_idle, random_tokens, token_ids, total
from support.sharded import LAYOUTS, PARAMS, PROMPTS, SHAPES, assert_same_drafts, assert_same_states, both
from support.tiny import make_model
from support.tiny_heads import make_head

from outrider import LLM, SamplingParams
from outrider.batch import Batch, Tree
from outrider.distributed import shard_rank
from outrider.distributed import shard_setup as runner_module
from outrider.distributed.worker_group import WorkerGroup
from outrider.llm.async_llm import DeltaStream
from outrider.llm.llm_engine import SyncClient
from outrider.models.checkpoint import StoredBits
from outrider.models.loader import NativeLoader
from outrider.models.sharding import ShardSpec
from outrider.models.spec import DecoderSpec
from outrider.server.options import ServerOptions
from outrider.server.service import Service

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_prior")]

DEPTH, WIDTH, VOCAB = 5, 64, 321
TWINS = (9, 300)  # tokens with equal logits, which two ranks compute
MODELS = {
    "tensor": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "pipeline": ("mistral", {"sliding_window": 24, "tie_word_embeddings": True}),
    "both": ("qwen3", {"num_key_value_heads": 1}),
}


@pytest.fixture(scope="module")
def setups(tmp_path_factory):
    """Each layout starts when it is first asked for."""
    started = {}

    def start(layout):
        if layout not in started:
            started[layout] = _start(tmp_path_factory.mktemp(layout), layout)
        return started[layout]

    yield start
    for setup in started.values():
        workers = workers_of(setup.many)
        setup.many.close()
        assert not any(psutil.pid_exists(worker.pid) for worker in workers)


def evenly_rounded(folder):
    """In int8, ranks round as one process does only if each has whole groups of inputs, and no column is enlarged."""
    tensors = load_file(folder / "model.safetensors")
    even = {name: x.sign() * x.std() if x.ndim == 2 else x.clone() for name, x in tensors.items()}
    save_file(even, folder / "model.safetensors")
    return folder


def _start(root, layout):
    family, config = MODELS[layout]
    folder = make_model(root / "model", family, num_hidden_layers=DEPTH, vocab_size=VOCAB, **config)
    if layout == "tensor":
        tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
        tensors["lm_head.weight"][TWINS[1]] = tensors["lm_head.weight"][TWINS[0]]
        save_file(tensors, folder / "model.safetensors")
    drafters = {
        "lookup": "lookup",
        "eagle3": make_head(root / "eagle3", "eagle3", folder, num_key_value_heads=1),
        "eagle": make_head(root / "eagle", "eagle", folder),
        "dflash": make_head(root / "dflash", "dflash", folder),
        "odd": make_head(root / "odd", "eagle", folder, num_attention_heads=3, num_key_value_heads=3),
        "model": evenly_rounded(make_model(root / "small", seed=1, vocab_size=VOCAB, head_dim=32)),
        "itself": folder,
    }
    with pytest.MonkeyPatch.context() as patch:  # workers are often idle for longer than they are told here
        patch.setenv("OUTRIDER_WORKER_TIMEOUT", "1")
        patch.setattr("outrider.distributed.worker_group._timeout", lambda: timedelta(minutes=10))
        one, many = both(folder, LAYOUTS[layout], drafter=list(map(str, drafters.values())))
    return SimpleNamespace(one=one, many=many, drafters=drafters, folder=folder)


@pytest.fixture(params=LAYOUTS)
def setup(request, setups):
    return setups(request.param)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("kind", ["lookup", "eagle3"])
def test_tokens_and_drafts_are_one_processs(setup, kind, shape):
    assert_same_drafts(setup.one, setup.many, [setup.drafters[kind]], SHAPES[shape])


@pytest.mark.parametrize("layout", ["tensor", "pipeline"])
@pytest.mark.parametrize("kind", ["eagle", "dflash", "odd", "itself"])
def test_other_drafters_give_one_processs_drafts(setups, layout, kind):
    setup = setups(layout)
    assert_same_drafts(setup.one, setup.many, [setup.drafters[kind]], SHAPES["tree"])


def test_a_divided_draft_model_drafts_like_a_whole_one(setups):
    setup = setups("tensor")
    pair = [drafting(llm, [setup.drafters["model"]], SHAPES["chain"]) for llm in (setup.one, setup.many)]
    expected, results = (llm.generate(PROMPTS, PARAMS) for llm in pair)
    assert [result.outputs[0].steps for result in results] == [result.outputs[0].steps for result in expected]
    whole, divided = (drafter_of(llm).learned[0].streamed_bytes for llm in pair)
    assert divided < 0.8 * whole


def test_planned_trees_of_mixed_drafters_keep_the_text(setup):
    llm = drafting(setup.many, ["lookup", setup.drafters["eagle3"]])
    results = llm.generate(PROMPTS, greedy(30, **FEW))
    assert token_ids(results) == token_ids(drafting(setup.one, []).generate(PROMPTS, greedy(30, **FEW)))
    assert total(results, "num_draft_tokens") > 0 and is_idle(llm)


def test_hidden_states_come_from_every_stage(setup):
    assert_same_states(setup.one, setup.many, [setup.drafters["eagle3"]], [5, 1, 3, 0, 4])


def test_a_rows_bits_do_not_depend_on_its_company(setup):
    def logprobs(llm, prompts):
        output = llm.generate(prompts, greedy(8, logprobs=0, **FEW))[0].outputs[0]
        return [entry.logprob for row in output.logprobs for entry in row.values()]

    drafted = drafting(setup.many, [setup.drafters["eagle3"]], SHAPES["tree"])
    assert logprobs(drafted, PROMPTS) == logprobs(drafting(setup.many, []), PROMPTS[:1])


def test_requests_are_preempted_and_run_out_of_draft_room(setup):
    prompts = [ids(random_tokens(14 + seed, seed)) for seed in range(5)]
    llm = drafting(setup.many, [setup.drafters["eagle3"]], SHAPES["tree"], num_pages=6)
    expected = drafting(setup.one, []).generate(prompts, greedy(24, **FEW))
    assert token_ids(llm.generate(prompts, greedy(24, **FEW))) == token_ids(expected)
    assert scheduler_of(llm).num_preemptions > 0 and is_idle(llm)


@pytest.mark.parametrize("params", [{"temperature": 0}, {"temperature": 1, "top_k": 1}])
@pytest.mark.parametrize("nudge", [-1e-3, 1e-3])
def test_one_rank_settles_a_tie_for_all(setups, monkeypatch, params, nudge):
    setup = setups("tensor")
    tp_group = leader_of(setup.many).rank.tp_group
    gather = tp_group.gather
    monkeypatch.setattr(tp_group, "gather", lambda x, widths: gather(x + nudge, widths))
    fields = {"seed": 0, "max_tokens": 8, "allowed_token_ids": TWINS, "hidden_state_layers": [DEPTH]} | params
    output = answer(drafting(setup.many, ["lookup"], SHAPES["tree"]), PROMPTS[1], SamplingParams(**fields))
    assert output.token_ids == [TWINS[nudge < 0]] * 8
    # The other rank's keys and values are those of the same tokens.
    fields["allowed_token_ids"] = output.token_ids[:1]
    expected = answer(drafting(setup.one, []), PROMPTS[1], SamplingParams(**fields))
    torch.testing.assert_close(output.hidden_states, expected.hidden_states, atol=3e-4, rtol=1e-4)


def test_passes_overlap_and_an_abort_waits_for_its_own(setups):
    setup = setups("pipeline")
    llm = drafting(setup.many, [setup.drafters["eagle3"]], SHAPES["tree"])
    runner, params = llm_engine_of(llm), greedy(16, **FEW)
    generations = [runner.prepare(prompt, params) for prompt in PROMPTS]
    client, aborted = SyncClient(runner), None
    for generation in generations:
        client.submit(generation, streams=True)
    while client.active:
        client.poll()
        flying = [request for request in scheduler_of(llm).in_flight if request.num_generated > 2]
        if flying and not aborted:
            client.abort(aborted := client.active[flying[0].generation_id])
            assert flying[0].finish_reason == "abort" and not flying[0].pages
    assert aborted and is_idle(llm)
    for generation, expected in zip(generations, drafting(setup.one, []).generate(PROMPTS, params), strict=True):
        tokens = generation.answers[0].token_ids
        assert tokens == expected.outputs[0].token_ids[: len(tokens)]
        assert len(tokens) > 2 if generation is aborted else len(tokens) == 16


def test_the_server_delivers_an_answer_that_ends_while_another_is_aborted(setups):
    llm = drafting(setups("pipeline").many, [])
    client = Service(llm_engine_of(llm), ServerOptions(names=("m",))).client
    generations = [llm_engine_of(llm).prepare(PROMPTS[1], greedy(count)) for count in (9, 9, 9, 1)]
    seen = []

    async def ask():
        *_, dropped, kept = streams = [DeltaStream([one]) for one in generations]

        def after_step():
            seen.append({request.generation_id for request in scheduler_of(llm).in_flight})
            client.release(dropped)
            if len(seen) == 2:
                client.llm.loop.stop()

        for stream in streams:
            client.submit(stream, 0.0)
        client.llm.loop.serve(after_step)
        return await asyncio.wait_for(kept.take(), 5)

    [delta] = asyncio.run(ask())
    assert seen[0] == {one.id for one in generations[2:]}
    expected = answer(setups("pipeline").one, PROMPTS[1], greedy(1)).token_ids
    assert (delta.token_ids, delta.finish_reason) == (expected, "length")
    for generation in generations:
        client.llm.abort(generation)
    assert is_idle(llm)


def test_each_plan_is_observed_with_the_time_of_all_stages(setups, monkeypatch):
    llm, calls = drafting(setups("pipeline").many, ["lookup"]), []
    leader, planner = leader_of(llm), engine_of(llm).planner
    finish, plan, observe = leader.finish, planner.plan, planner.observe
    monkeypatch.setattr(leader, "finish", lambda *arguments: (finish(*arguments)[0], 1e4))
    planner.plan = lambda *given: calls.append(("plan", plan(*given), None)) or calls[-1][1]
    planner.observe = lambda made, tokens, time: calls.append(("observe", made, time)) or observe(made, tokens, time)
    llm.generate(PROMPTS, greedy(12, **FEW))
    assert min(time.seconds for name, _, time in calls if name == "observe") >= 1e4
    drafted = [(name, made) for name, made, _ in calls if made.proposals]
    assert ("plan", "plan") in pairwise(name for name, _ in drafted), "no two plans were in flight at once"
    planned, observed = ([id(made) for name, made in drafted if name == kind] for kind in ("plan", "observe"))
    assert planned == observed


@pytest.mark.parametrize("where", ["between collectives", "between commands"])
def test_an_interrupt_leaves_the_ranks_in_step(setups, monkeypatch, where):
    setup = setups("both")
    llm, calls = drafting(setup.many, [setup.drafters["eagle3"]], SHAPES["tree"]), Counter()
    owner, name = (
        (leader_of(llm).rank.tp_group, "all_reduce") if "collectives" in where else (engine_of(llm).ops, "sample")
    )
    real = getattr(owner, name)

    def interrupted(*arguments):
        calls[name] += 1
        if calls[name] == 18:
            os.kill(os.getpid(), signal.SIGINT) if name == "all_reduce" else signal.default_int_handler(0, None)
        return real(*arguments)

    monkeypatch.setattr(owner, name, interrupted)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            llm.generate(PROMPTS, PARAMS)
    finally:
        signal.signal(signal.SIGINT, handler)
    for worker in workers_of(llm):
        worker.send_signal(signal.SIGINT)
    assert token_ids(llm.generate(PROMPTS, PARAMS)) == token_ids(drafting(setup.one, []).generate(PROMPTS, PARAMS))
    assert is_idle(llm) and not leader_of(llm).rank._waiting


def test_a_long_command_goes_in_two_messages(setups):
    setup = setups("pipeline")
    runner = llm_engine_of(drafting(setup.many, [], num_pages=8))
    tokens, outputs = random_tokens(20), []
    for engine in (runner.engine, engine_of(drafting(setup.one, []))):
        batch = Batch.build([(Tree.chain(tokens), 0, [0, 1] + [2] * shard_rank.FRAME_WORDS)])
        outputs.append(engine.model.logits(engine.model.forward(batch, engine.cache)))
    assert torch.equal(*outputs)


def test_only_loopback_is_used_and_the_default_group_is_left_alone(setups):
    processes = [psutil.Process(worker.pid) for worker in workers_of(setups("both").many)]
    sockets = [socket for process in processes for socket in process.net_connections()]
    sockets += [socket for socket in psutil.Process().net_connections() if socket.status == psutil.CONN_LISTEN]
    assert len(sockets) > 9 and {end.ip for one in sockets for end in (one.laddr, one.raddr) if end} == {"127.0.0.1"}
    assert all(os.getsid(process.pid) != os.getsid(0) for process in processes)
    assert not torch.distributed.is_initialized()


def test_a_peer_that_cannot_read_the_groups_store_is_refused():
    store = torch.distributed.HashStore()
    unread = SimpleNamespace(get=lambda key: bytes(len(store.get(key))))
    leader, other = WorkerGroup(store, 0, 2, 1, None), WorkerGroup(store, 1, 2, 1, None)
    other._authenticate = lambda rank: WorkerGroup._authenticate(
        SimpleNamespace(_store=unread, rank=1, world=other.world), rank
    )
    with ThreadPoolExecutor() as pool:
        errors = [
            future.exception() for future in [pool.submit(worker_group.connect) for worker_group in (leader, other)]
        ]
    assert "in place of rank 1" in str(errors[0]) and "in place of rank 0" in str(errors[1])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_traffic_is_what_the_docs_say(setups, layout):
    """One decoding step of a tree, with three taps of which two lie in the first stage, and a whole drafter."""
    setup = setups(layout)
    runner = llm_engine_of(llm := drafting(setup.many, ["lookup"], SHAPES["tree"]))
    generation = runner.prepare(ids([5, 6, 7, 5, 7, 6] * 3), greedy(20, trace=True, hidden_state_layers=[0, 2, 4]))
    with closing(runner.stream(generation)) as steps:
        next(steps)
        before = rank_stats_of(llm)
        next(steps)
        after = rank_stats_of(llm)
    rows = len(generation.answers[0].steps[0].tokens)
    size, stages = runner.options.tensor_parallel_size, runner.options.pipeline_parallel_size
    unit = 4 * rows * WIDTH
    assert rows > 1
    for number, (old, new) in enumerate(zip(before, after, strict=True)):
        cut = shard_rank.shard_of(runner.options, number, False)
        calls, sent = new.calls - old.calls, new.sent_bytes - old.sent_bytes
        sums = (size > 1) * (2 * len(cut.layers(DEPTH)) + (cut.stage == 0))
        expected = {"sum": sums * unit * (size - 1)}
        if not cut.is_last:
            expected["stream"] = unit * (1 + 2 * (cut.rank == 0)) + 4
        elif cut.rank:
            expected["gather"] = 4 * rows * len(cut.spans(VOCAB)[cut.rank])
        else:
            expected["rows"] = unit * (size - 1)
        assert Counter(expected) + Counter() == Counter({k: sent[k] for k in sent if k not in ("command", "object")})
        assert calls["sum"] == sums
    workers, commands = size * stages - 1, (after[0].calls - before[0].calls)["command"]
    least = workers + (size - 1) * (1 + (stages > 1)) + workers  # the last for the report
    assert commands in (least, least + workers)
    assert (after[0].sent_bytes - before[0].sent_bytes)["command"] < workers * (20 * rows + 400)


def test_the_budget_counts_half_of_a_real_models_weights_for_each_rank():
    config = {"model_type": "llama", "vocab_size": 49152, "hidden_size": 2048, "intermediate_size": 8192}
    config |= {"num_hidden_layers": 24, "num_attention_heads": 32, "tie_word_embeddings": True}
    whole = NativeLoader(SimpleNamespace(bits=StoredBits()), DecoderSpec.from_config(config))
    assert 2 * whole.for_shard(ShardSpec(1, 2)).weight_bytes("int8") == whole.weight_bytes("int8")


def test_ranks_stream_their_share_of_the_weights(setups):
    setup = setups("both")
    whole = model_of(setup.one).streamed_bytes
    shares = [report.streamed_bytes / whole for report in rank_stats_of(setup.many)[1:]]
    assert max(shares) < 0.45


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor_parallel_size": 3}, "does not divide 4 attention heads with 2 KV heads; use one of 1, 2, 4"),
        ({"pipeline_parallel_size": 3}, "more than the model's 2 layers"),
        ({"tensor_parallel_size": 2, "draft_tensor_parallel_size": 2}, "3 attention.*draft_tensor_parallel_size to 1"),
        ({"tensor_parallel_size": 4, "draft_tensor_parallel_size": 2}, "1 or the tensor_parallel_size"),
        (LAYOUTS["both"] | {"draft_tensor_parallel_size": 2}, "whole on the last stage"),
    ],
)
def test_a_bad_split_is_refused_before_any_worker_starts(tmp_path, monkeypatch, options, message):
    monkeypatch.setattr("outrider.distributed.shard_setup.launch", lambda *args, **kwargs: pytest.fail("it started"))
    folder = make_model(tmp_path / "model")
    head = make_head(tmp_path / "head", "eagle", folder, num_attention_heads=3, num_key_value_heads=3)
    with pytest.raises(ValueError, match=message):
        LLM(folder, drafter=head, **options)


def test_a_worker_that_cannot_load_stops_the_start_with_its_reason(tmp_path, monkeypatch):
    folder, launched, real = make_model(tmp_path), [], runner_module.launch

    def launch(entry, orders, *arguments, **keywords):
        elsewhere = orders._replace(options=replace(orders.options, model=tmp_path / "gone"))
        launched.append(real(entry, elsewhere, *arguments, **keywords))
        return launched[0]

    monkeypatch.setattr(runner_module, "launch", launch)
    with pytest.raises(ValueError, match="gone' is neither a folder"):
        LLM(folder, tensor_parallel_size=2)
    assert not psutil.pid_exists(launched[0].processes[0].pid)


# These two end their workers, so they come last.


def test_idle_workers_wait_but_one_that_does_not_answer_times_out(setups):
    llm = drafting(setups("tensor").many, [])
    link, [worker] = leader_of(llm), workers_of(llm)
    sleep(1.5)
    assert len(answer(llm, PROMPTS[1], greedy(3)).token_ids) == 3 and llm_engine_of(llm).failure() is None
    link.rank.tp_group.timeout = timedelta(seconds=0.5)
    worker.send_signal(signal.SIGSTOP)
    with pytest.raises(ChildProcessError, match=r"did not answer.*OUTRIDER_WORKER_TIMEOUT"):
        llm.generate(PROMPTS, greedy(3))
    assert "did not answer" in llm_engine_of(llm).failure() and not psutil.pid_exists(worker.pid)


def test_a_killed_rank_fails_every_waiting_request_and_leaves_no_process(setups):
    llm = drafting(setups("both").many, ["lookup"])
    workers, streams = list(workers_of(llm)), [llm.stream(prompt, greedy(80)) for prompt in PROMPTS]
    for stream in streams:
        next(stream)
    workers[-1].kill()  # of the first stage, with which the leader shares no collective
    for stream in streams:
        with pytest.raises(ChildProcessError, match="worker 3 of 4 processes was ended by signal 9"):
            list(stream)
    assert "signal 9" in llm_engine_of(llm).failure() and not any(psutil.pid_exists(worker.pid) for worker in workers)
    with pytest.raises(ChildProcessError, match="the engine has stopped"):
        llm.generate(PROMPTS, greedy(3))
