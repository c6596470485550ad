"""Data parallelism, with real processes. Starting them is the cost, so each start carries many checks."""

import json
import logging
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import replace

import openai
import psutil
import pytest
import torch
from support.commands import outrider, refusal
from support.extraction import ROWS, contents
from support.internals import llm_engine_of, replica_processes_of, router_of, seeds_of
from support.replica_entry import work_without_prior
from support.scripted import BUSH, FEW, greedy, ids, plain, random_tokens, token_ids, total
from support.serving import PATIENCE, serving, user, wait_until
from support.tiny import make_model
from support.tiny_heads import make_head
from support.tiny_mtp import load_target, random_mtp, save_mtp
from support.tiny_vision import TEXT_ONLY, about, make_image, make_vision_model, png

from outrider import LLM, SamplingParams
from outrider.distributed import dp_client

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_prior"), pytest.mark.filterwarnings("ignore:deprecated")]

SHAPES = {"chain": {"num_speculative_tokens": 3}, "tree": {"speculative_token_tree": BUSH}}
ENDLESS = greedy(None, speculate=False)
TEXT = "/v1/completions"


@pytest.fixture(scope="module", autouse=True)
def replicas_without_prior():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dp_client, "run_replica", work_without_prior)
        yield


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"), num_hidden_layers=3, max_position_embeddings=32768)


@pytest.fixture(scope="module")
def options(tmp_path_factory, model):
    return {"drafter": make_head(tmp_path_factory.mktemp("head"), "eagle3", model), "seed": 7, **SHAPES["tree"]}


@pytest.fixture(scope="module")
def pair(model, options):
    with LLM(model, data_parallel_size=2, max_num_seqs=4, **options) as llm:
        yield llm


def processes(llm):
    return [psutil.Process(process.pid) for process in replica_processes_of(llm)]


def routed(llm):
    return [lane.num_routed for lane in router_of(llm).loads]


def wait_until_idle(llm):
    wait_until(lambda: not any(router_of(llm).stats()[index] for index in (0, 1, 3)), "the replicas to idle")


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@contextmanager
def stopped(process):
    process.suspend()
    try:
        yield
    finally:
        with suppress(psutil.NoSuchProcess):
            process.resume()


def untimed(results):
    for output in (output for result in results for output in result.outputs):
        assert output.metrics.first_token_seconds > 0
        output.metrics.first_token_seconds = output.metrics.decode_seconds = 0
    return results


PROMPTS = [ids(random_tokens(5 + 9 * seed, seed, 8)) for seed in range(4)]
TRACED = [greedy(20, trace=True, temperature=seed // 2, seed=seed, **FEW) for seed in range(4)]


def assert_same_tokens_and_drafts(one, two):
    before, results = routed(two), two.generate(PROMPTS, TRACED)
    assert all(now > then for now, then in zip(routed(two), before, strict=True))
    assert_same_steps(results, one.generate(PROMPTS, TRACED), two)


def assert_same_steps(results, expected, two):
    assert untimed(results) == untimed(expected)
    assert total(results, "num_accepted_tokens") > 0
    steps = [step for result in results for step in result.outputs[0].steps]
    branches = any(len(set(step.parents)) < len(step.parents) for step in steps)
    assert branches == (llm_engine_of(two).options.speculative_token_tree is not None)


@pytest.mark.parametrize("shape", SHAPES)
def test_lookup_gives_the_tokens_and_drafts_of_one_process(model, shape):
    """Lookup learns from all that its engine writes, so each replica is compared with a process that has its share."""
    ones = [LLM(model, drafter="lookup", **SHAPES[shape]) for _ in range(2)]
    with LLM(model, drafter="lookup", data_parallel_size=2, **SHAPES[shape]) as two:
        results = [two.generate(*request)[0] for request in zip(PROMPTS, TRACED, strict=True)]
        assert_same_steps(results, [ones[i % 2].generate(PROMPTS[i], TRACED[i])[0] for i in range(4)], two)
        assert routed(two) == [2, 2]
        workers = processes(two)
    assert all(map(is_gone, workers))
    with pytest.raises(ValueError, match="closed"):
        two.generate("a")


def test_eagle3_trees_and_requests_without_seeds_are_those_of_one_process(model, options, pair):
    one = LLM(model, **options)
    assert_same_tokens_and_drafts(one, pair)
    seeds_of(one).seed(7)
    seeds_of(pair).seed(7)
    answers = token_ids(pair.generate(["a"] * 12, SamplingParams(n=2)))
    assert answers == token_ids(one.generate(["a"] * 12, SamplingParams(n=2))) and len(set(map(tuple, answers))) > 12


def test_eagle3_chains_are_those_of_one_process_and_a_dropped_llm_ends_its_replicas(model, options, caplog):
    settings = {"drafter": options["drafter"], "kv_cache_memory_bytes": 1 << 20, **SHAPES["chain"]}
    with caplog.at_level(logging.WARNING, "outrider"):
        two = LLM(model, data_parallel_size=2, **settings)
    assert caplog.text.count("the KV cache has room for") == 1
    one = LLM(model, **settings)
    assert one.max_model_len == two.max_model_len < 32768
    assert_same_tokens_and_drafts(one, two)
    workers = processes(two)
    del two
    assert all(map(is_gone, workers))


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    folder = make_vision_model(tmp_path_factory.mktemp("llava"))
    return save_mtp(folder, random_mtp(load_target(folder), 1), layout="qwen", count_key="mtp_num_hidden_layers")


@pytest.mark.parametrize("shape", SHAPES)
def test_mtp_and_images_give_the_tokens_and_drafts_of_one_process(seeing, shape, tmp_path):
    one = LLM(seeing, drafter="mtp", **SHAPES[shape])
    with LLM(seeing, drafter="mtp", data_parallel_size=2, **SHAPES[shape]) as two:
        assert_same_tokens_and_drafts(one, two)
        if shape == "chain":
            return
        make_image(2).save(path := tmp_path / "image.png")
        chats = [about(image) for image in (make_image(0), png(make_image(1)), str(path))]
        params = greedy(6, logprobs=0, **TEXT_ONLY)
        for ours, theirs in zip(two.chat(chats, params), one.chat(chats, params), strict=True):
            assert token_ids([ours]) == token_ids([theirs])
            assert ours.outputs[0].cumulative_logprob == pytest.approx(theirs.outputs[0].cumulative_logprob, abs=1e-3)
        generation = llm_engine_of(two).prepare_chat(chats[2], params)
        make_image(3).save(path)
        list(llm_engine_of(two).run([generation]))
        with pytest.raises(ValueError, match="an image changed"):
            generation.result()
        assert token_ids(two.chat(chats[0], params)) == token_ids(one.chat(chats[0], params))


def test_every_field_of_a_result_is_that_of_one_process(model, options, pair):
    one, text = LLM(model, **options), "the cat is on it"
    stop = one.generate(text, greedy(40))[0].outputs[0].text[20:23]
    cases = [
        greedy(40, stop=[stop]),
        greedy(9, n=3, temperature=1, logprobs=2, prompt_logprobs=1, logit_bias={5: 3.0}, bad_words=["the"]),
        greedy(9, ignore_eos=False, structured_outputs={"choice": ["red", "green"]}),
        greedy(9, hidden_state_layers=[3, 0], n=2, temperature=1),
    ]
    cases = [replace(params, cache_salt=f"field {index}") for index, params in enumerate(cases)]
    expected = untimed(one.generate([text] * len(cases), cases))
    together = pair.generate([text] * len(cases), cases)
    alone = [pair.generate(text, replace(params, cache_salt=params.cache_salt + "!"))[0] for params in cases]
    for results in (together, alone):  # reported at their ends, and step by step
        assert untimed(results) == expected
        for ours, theirs in zip(results[3].outputs, expected[3].outputs, strict=True):
            assert torch.equal(ours.hidden_states, theirs.hidden_states)
    assert expected[0].outputs[0].stop_reason == stop and expected[2].outputs[0].text in ("red", "green")
    pieces = list(pair.stream(text, cases[0]))
    assert len(pieces) > 3 and "".join(pieces) == expected[0].outputs[0].text


def test_known_states_allow_a_prefix_hit_and_come_back_whole(model, pair):
    params, runner = greedy(40, hidden_state_layers=[1]), llm_engine_of(pair)
    [first] = pair.generate(ids([9, 8, 7]), params)[0].outputs
    prompt, reading = ids([9, 8, 7, *first.token_ids]), replace(params, max_tokens=1)
    generation = runner.prepare(prompt, reading)
    generation.known_states = first.hidden_states
    list(runner.run([generation]))
    result, [expected] = generation.result(), plain(model).generate(prompt, reading)
    assert result.num_cached_tokens == 32
    assert torch.equal(result.outputs[0].hidden_states, expected.outputs[0].hidden_states)


def test_a_shared_prefix_goes_to_the_replica_that_holds_it(pair):
    texts = [random_tokens(64, seed) for seed in (11, 12)]

    def cached(text, **fields):
        return pair.generate(ids([*texts[text], 5]), greedy(2, **fields))[0].num_cached_tokens

    before = routed(pair)
    assert [cached(text) for text in (0, 1, 1, 1, 0, 0)] == [0, 0, 64, 64, 64, 64]
    assert [now - then for now, then in zip(routed(pair), before, strict=True)] == [3, 3]
    assert [cached(0, cache_salt="other") for _ in range(2)] == [0, 64]


def test_a_closed_stream_frees_its_replica(pair):
    with closing(pair.stream("a", ENDLESS)) as pieces:
        next(pieces)
        assert router_of(pair).stats().num_held_pages > 0
    wait_until_idle(pair)
    assert sum(status.num_touched_pages for status in router_of(pair).replica_stats) < 32768 // 16


@pytest.mark.parametrize("slow", [0, 1])
def test_a_stopped_replica_holds_up_only_its_own_batch(model, pair, slow):
    prompts, runner = [ids([token]) for token in range(3, 27)], llm_engine_of(pair)
    generations, finished = [runner.prepare(prompt, greedy(5)) for prompt in prompts], []
    with closing(runner.run(generations)) as steps, ThreadPoolExecutor(3) as threads:
        with stopped(processes(pair)[slow]):
            wait_until(lambda: finished.extend(next(steps)) or len(finished) == len(prompts) - 4, "the other replica")
            others = list(threads.map(lambda prompt: pair.generate(prompt, greedy(5))[0], prompts[:3]))
            assert next(steps) == []
        list(steps)
    expected = token_ids(plain(model).generate(prompts, greedy(5)))
    assert token_ids(generation.result() for generation in generations) == expected
    assert token_ids(others) == expected[:3]


def test_sharded_replicas_give_the_tokens_of_one_process_and_end_together(model, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    prompts = [ids(random_tokens(20, seed)) for seed in range(4)]
    with LLM(model, drafter="ngram", data_parallel_size=2, tensor_parallel_size=2) as llm:
        assert token_ids(llm.generate(prompts, greedy(12))) == token_ids(plain(model).generate(prompts, greedy(12)))
        assert routed(llm) == [2, 2]
        replicas = processes(llm)
        shards = [child for replica in replicas for child in replica.children()]
        assert len(shards) == len(list(tmp_path.glob("outrider-*/outrider-*"))) == 2
        with ThreadPoolExecutor(2) as threads:
            waiting = [threads.submit(llm.generate, prompt, ENDLESS) for prompt in "ab"]
            wait_until(lambda: router_of(llm).stats().num_running == 2, "both to start")
            with stopped(replicas[0]):
                replicas[1].kill()
                for call in waiting:
                    with pytest.raises(ChildProcessError, match=r"replica 1 has stopped.*signal 9"):
                        call.result(30)
                assert all(map(is_gone, replicas))
        wait_until(lambda: all(map(is_gone, shards)), "the shards to end")
        with pytest.raises(ChildProcessError, match="replica 1 has stopped"):
            llm.generate("a")
    assert not list(tmp_path.glob("outrider-*"))


def test_the_server_answers_from_both_replicas_until_one_dies(model, tmp_path):
    flags = "--data-parallel-size", "2", "--drafter", "ngram", "--num-speculative-tokens", "3", "--max-pending", "4"
    endless = {"prompt": "a", "max_tokens": None, "ignore_eos": True, "speculate": False}
    [expected] = plain(model).chat(user("Hi"), greedy(20, n=2, temperature=1, seed=3, logprobs=0, **FEW))
    with serving(model, tmp_path, *flags, scripted=False) as server:
        ask = {"model": "m", "messages": user("Hi"), "max_tokens": 20, "seed": 3, "n": 2, "extra_body": FEW}
        reply = server.client.chat.completions.create(**ask, logprobs=True)
        for choice, output in zip(reply.choices, expected.outputs, strict=True):
            assert choice.message.content == output.text
            assert sum(entry.logprob for entry in choice.logprobs.content) == pytest.approx(output.cumulative_logprob)
        choices = [c for chunk in server.client.chat.completions.create(**ask, stream=True) for c in chunk.choices]
        assert "".join(c.delta.content or "" for c in choices if c.index == 1) == expected.outputs[1].text
        assert server.metric("vllm:generation_tokens_total") == 80
        accepted = reply.metrics["speculative_decoding"]["num_accepted_draft_tokens"]
        assert server.metric("vllm:spec_decode_num_accepted_tokens_total") == 2 * accepted > 0

        holder = server.open(TEXT, endless | {"prompt": ["a", "b", "c", "d"]})
        server.wait_for("vllm:num_requests_running", 4)
        assert [server.metric("outrider:replica_requests_running", f'replica="{i}"') for i in "01"] == [2, 2]
        assert server.metric("outrider:replica_requests_total") == 8
        assert server.call(TEXT, {"prompt": "a"}).status == 429
        holder.close()
        server.wait_until_idle()
        assert server.metric("vllm:request_success_total", "abort") == 4
        assert server.call("/health").status == 200

        streams = [
            server.client.completions.create(model="m", prompt="", stream=True, extra_body=endless) for _ in "ab"
        ]
        replicas = psutil.Process(server.process.pid).children()
        replicas[0].kill()
        for stream in streams:
            with pytest.raises(openai.APIError, match=r"replica . has stopped.*restart the server"):
                list(stream)
        assert server.call("/health").status == server.call(TEXT, {"prompt": "a"}).status == 503
        assert len(replicas) == 2 and all(map(is_gone, replicas))
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(PATIENCE) == 1 and "Traceback" not in server.log


def test_extraction_spans_the_ranks_of_torchrun(model, tmp_path):
    (prompts := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    command = ["extract", str(model), "--prompts", str(prompts), "--layers", "1,3", "--drafter", "ngram"]
    command += ["--max-tokens", "20", "--max-num-seqs", "1", "--output"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "-m", "outrider"]
    done = subprocess.run(
        [*torchrun, *command, tmp_path / "two", "--data-parallel-size", "2"],
        capture_output=True,
        text=True,
        timeout=2 * PATIENCE,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
    )
    assert (done.returncode, done.stdout, done.stderr.count("holds 5 rows")) == (0, "", 1), done.stderr
    assert outrider(*command, tmp_path / "one").status == 0
    assert contents(tmp_path / "two") == contents(tmp_path / "one")


@pytest.mark.parametrize("command", ["bench", "check"])
def test_commands_that_measure_one_engine_refuse_replicas(model, command):
    assert "--data-parallel-size" in refusal(command, model, "--drafter", "lookup", "--data-parallel-size", 2)


def test_torchrun_without_a_layout_is_refused_once_for_each_machine(model, monkeypatch):
    for name, value in {"TORCHELASTIC_RUN_ID": "x", "WORLD_SIZE": "2", "LOCAL_RANK": "0"}.items():
        monkeypatch.setenv(name, value)
    assert "2 ranks would do the whole job" in refusal("generate", model, "Hi")
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert outrider("generate", model, "Hi") == (0, "", "")


def test_a_start_that_fails_leaves_no_process(tmp_path):
    before = set(psutil.Process().children())
    with pytest.raises(ValueError, match=r"config\.json"):
        LLM(tmp_path, data_parallel_size=2)
    assert set(psutil.Process().children()) <= before
