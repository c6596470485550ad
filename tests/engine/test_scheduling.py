"""Pages, prefix hits, preemption and metrics, and what happens when a run is cut short."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from itertools import count
from pathlib import Path

import pytest
from support.internals import engine_of, llm_engine_of, model_of, scheduler_of
from support.scripted import (
    Branching,
    Chain,
    Custom,
    alone,
    answer,
    greedy,
    ids,
    is_idle,
    plain,
    random_tokens,
    small_pool,
    speculating,
    token_ids,
    total,
)
from support.tiny import make_model

from outrider import LLM, Step
from outrider.batch import PAGE_SIZE, Tree
from outrider.kv_cache import PagePool
from outrider.llm.engine_loop import EngineLoop
from outrider.llm.llm_engine import SyncClient

PROMPT = ids(random_tokens(21))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def reference(model):
    return plain(model)


def batch(size, max_tokens=30, length=20, **fields):
    prompts = [ids(random_tokens(length + index, index)) for index in range(size)]
    return prompts, [greedy(max_tokens, seed=index, **fields) for index in range(size)]


def watch_passes(llm, before_pass=lambda: None):
    """The list of the batches that the model is given from now on."""
    model, batches = model_of(llm), []
    real = model.forward

    def forward(batch, cache, taps):
        batches.append(batch)
        before_pass()
        return real(batch, cache, taps)

    model.forward = forward
    return batches


def test_metrics_count_real_drafts(model, reference):
    [expected], draws = alone(reference, [PROMPT], [greedy(40)])
    llm = speculating(model, Chain(draws, wrong_at=3), 4)
    # Ten steps of three tokens, with room for four drafts in all but the last.
    metrics = answer(llm, PROMPT, greedy(31)).metrics
    assert (metrics.num_steps, metrics.num_draft_tokens, metrics.num_accepted_tokens) == (10, 38, 20)
    output = answer(llm, PROMPT, greedy(31, speculate=False))
    metrics = output.metrics
    assert (metrics.num_steps, metrics.num_draft_tokens, metrics.num_accepted_tokens) == (30, 0, 0)
    assert output.token_ids == expected.outputs[0].token_ids[:31] and output.steps is None
    metrics = answer(llm, PROMPT, greedy(1)).metrics
    assert (metrics.num_steps, metrics.num_draft_tokens, metrics.decode_seconds) == (0, 0, 0)


def test_times_run_from_the_calls_entry_and_from_the_first_token(model, monkeypatch):
    llm = plain(model, max_num_seqs=1, max_num_batched_tokens=16)
    passes = watch_passes(llm)
    for module in ("engine.engine", "engine.request", "llm"):  # a clock that ticks once a pass
        monkeypatch.setattr(f"outrider.{module}.perf_counter", lambda: 100.0 + len(passes))
    metrics = [result.outputs[0].metrics for result in llm.generate([PROMPT] * 3, greedy(5))]
    assert [(entry.first_token_seconds, entry.decode_seconds) for entry in metrics] == [(2, 4), (8, 4), (14, 4)]


def test_the_trace_holds_each_verified_tree(model, reference):
    [expected], draws = alone(reference, [PROMPT], [greedy(8, trace=True)])
    tokens = expected.outputs[0].token_ids
    assert expected.outputs[0].steps == [Step([token], [-1], []) for token in tokens[:-1]]
    output = answer(speculating(model, Branching(draws), 8), PROMPT, greedy(8, trace=True))
    first, second, last = output.steps
    for step, start in ((first, 0), (second, 3)):
        assert (step.parents, step.accepted) == ([-1, 0, 1, 0, 0, 4, 5, 4, 4], [4, 8])
        assert [step.tokens[node] for node in (0, 4, 8)] == tokens[start : start + 3]
    assert last == Step([tokens[6]], [-1], [])
    metrics = output.metrics
    assert (metrics.num_steps, metrics.num_draft_tokens, metrics.num_accepted_tokens) == (3, 16, 4)


@pytest.mark.parametrize(("max_num_seqs", "max_rows"), [(3, 512), (64, 20), (64, 5)])
def test_no_pass_exceeds_its_limits(model, reference, max_num_seqs, max_rows):
    prompts, params = batch(9)
    expected, draws = alone(reference, prompts, params)
    llm = speculating(model, Chain(draws), 4, max_num_seqs=max_num_seqs, max_num_batched_tokens=max_rows)
    passes = watch_passes(llm)
    assert token_ids(llm.generate(prompts, params)) == token_ids(expected)
    rows, sequences = max(len(b.tokens) for b in passes), max(len(b.row_starts) - 1 for b in passes)
    assert rows <= max_rows and sequences <= max_num_seqs
    assert rows == max_rows or sequences == max_num_seqs


def test_a_last_chunk_of_one_token_shares_a_pass_with_a_tree(model, reference):
    prompts, params = [ids(random_tokens(4)), ids(random_tokens(10, 1))], [greedy(30), greedy(30, seed=1)]
    expected, draws = alone(reference, prompts, params)
    llm = speculating(model, Chain(draws), 4, max_num_batched_tokens=9)
    passes = watch_passes(llm)
    results = llm.generate(prompts, params)
    assert [b.row_starts.diff().tolist() for b in passes[:3]] == [[4, 5], [5, 4], [5, 1]]
    assert token_ids(results) == token_ids(expected)
    assert total(results, "num_accepted_tokens") == total(results, "num_draft_tokens")


@pytest.mark.parametrize(("length", "hit"), [(15, 0), (16, 0), (17, 16), (48, 32), (49, 48)])
def test_a_repeated_prompt_reuses_its_full_pages(model, length, hit):
    llm, prompt = LLM(model, drafter="none"), ids(random_tokens(length))
    [cold], passes = llm.generate(prompt, greedy(10)), watch_passes(llm)
    [warm] = llm.generate(prompt, greedy(10))
    assert (cold.num_cached_tokens, warm.num_cached_tokens, len(passes[0].tokens)) == (0, hit, length - hit)
    assert token_ids([warm]) == token_ids([cold])


def test_a_page_is_shared_only_after_the_same_tokens(model, reference):
    llm = LLM(model, drafter="none")
    a, b, c = (random_tokens(PAGE_SIZE, seed) for seed in range(3))
    llm.generate([ids(a + b + c), ids(c + a)], greedy(1))
    hits = [llm.generate(ids([*tokens, 5]), greedy(1))[0].num_cached_tokens for tokens in (b + c, c + b, a + b + a)]
    assert hits == [0, 16, 32]
    assert [reference.generate(PROMPT, greedy(1))[0].num_cached_tokens for _ in range(2)] == [0, 0]


def test_only_requests_of_one_salt_share_pages(model):
    llm, salts = LLM(model, drafter="none"), [None, "a", "b", "None", "", "\ud800"]
    for hit in (0, 16):
        results = llm.generate([PROMPT] * len(salts), [greedy(2, cache_salt=salt) for salt in salts])
        assert [result.num_cached_tokens for result in results] == [hit] * len(salts)


def test_the_choices_of_a_request_compute_its_prompt_once(model):
    llm = LLM(model, drafter="none")
    passes = watch_passes(llm)
    llm.generate(ids(random_tokens(65)), greedy(1, n=8))
    assert sum(len(b.tokens) for b in passes) == 65 + 7


def test_the_next_turn_reuses_an_answer_that_ended_inside_a_run(model, reference):
    [full], draws = alone(reference, [PROMPT], [greedy(60)])
    tokens = full.outputs[0].token_ids
    ends = [end for end in range(22, 40) if tokens.index(tokens[end]) == end]
    assert len(ends) > 8
    for end in ends:
        llm = speculating(model, Branching(draws), 40)
        output = answer(llm, PROMPT, greedy(60, stop_token_ids=[tokens[end]]))
        assert output.token_ids == tokens[: end + 1] and output.metrics.num_accepted_tokens > 15
        known = PROMPT["prompt_token_ids"] + output.token_ids
        # The second turn goes on with the drafts that were verified, but came after the end.
        for rest in (random_tokens(20), tokens[end + 1 :]):
            turn, params = ids(known + rest), greedy(8, logprobs=1, seed=1)
            [warm] = llm.generate(turn, params)
            assert len(known) - PAGE_SIZE <= warm.num_cached_tokens <= len(known)
            assert warm.outputs[0].logprobs == answer(reference, turn, params).logprobs


def test_preempted_requests_finish_and_stream_nothing_twice(model, reference):
    prompts, params = batch(6, max_tokens=70, length=5)
    expected, draws = alone(reference, prompts, params)
    for caching in (False, True):
        limits = small_pool(reference, 10) | {"max_num_batched_tokens": 40, "enable_prefix_caching": caching}
        llm = speculating(model, Chain(draws, 3), 4, **limits)
        generations = [llm_engine_of(llm).prepare(*request) for request in zip(prompts, params, strict=True)]
        texts, client = dict.fromkeys((generation.id for generation in generations), ""), SyncClient(llm_engine_of(llm))
        for generation in generations:
            client.submit(generation, streams=True)
        while client.active:
            for delta in client.poll().deltas:
                texts[delta.generation_id] += delta.text
        assert list(texts.values()) == [result.outputs[0].text for result in expected]
        assert scheduler_of(llm).num_preemptions > 2 and is_idle(llm)


def test_many_short_requests_leak_no_page_and_no_drafter_state(model, reference):
    drafter = Custom(lambda request: Tree.chain(request.tokens[-1:] * 21))
    llm = speculating(model, drafter, 20, **small_pool(reference, 12))
    results = llm.generate([ids(random_tokens(1 + index % 40, index)) for index in range(500)], greedy(4))
    assert total(results, "num_draft_tokens") > 500
    assert is_idle(llm) and len(drafter.released) == 500
    assert len(answer(llm, ids([5]), greedy(None)).token_ids) == 12 * PAGE_SIZE - 1


def test_the_prefix_cache_evicts_before_it_touches_more_memory():
    pool = PagePool(num_pages=100, num_warm=4)
    for name in (b"a", b"b", b"c"):
        pages = [pool.take(), pool.take()]
        for index, page in enumerate(pages):
            pool.publish(page, name + bytes([index]))
        pool.release(pages)
    assert [len(pool.find([name + b"\0", name + b"\1"])) for name in (b"a", b"b", b"c")] == [0, 2, 2]
    pool.take()
    assert len(pool.find([b"b\0", b"b\1"])) == 1 and pool.num_touched == 4
    assert len({pool.take() for _ in range(99)}) == 99 and pool.num_available == 0


def test_a_closed_stream_frees_its_pages_and_leaves_others_alone(model, reference):
    prompts, params = batch(2, max_tokens=60)
    expected, draws = alone(reference, prompts, params)
    drafter = Chain(draws, 3)
    llm = speculating(model, drafter, 4)
    kept, dropped = (llm.stream(*request) for request in zip(prompts, params, strict=True))
    text, _ = next(kept), next(dropped)
    dropped.close()
    [request] = scheduler_of(llm).running
    assert scheduler_of(llm).pool.num_pages - scheduler_of(llm).pool.num_available == len(request.pages)
    assert len(drafter.released) == 1
    assert text + "".join(kept) == expected[0].outputs[0].text
    assert is_idle(llm)


def test_an_abort_reaches_requests_that_decode_prefill_and_wait(model):
    drafter = Custom(lambda request: Tree.chain(request.tokens[-1:] * 2))
    llm = speculating(model, drafter, 1, max_num_batched_tokens=16)
    generations = [llm_engine_of(llm).prepare(ids(random_tokens(length, length)), greedy(50)) for length in (5, 100, 7)]
    with closing(llm_engine_of(llm).run(generations)) as steps:
        next(steps), next(steps)
        assert [request.is_decoding for request in scheduler_of(llm).running] == [True, False]
        assert len(scheduler_of(llm).waiting) == 1
    assert is_idle(llm) and len(drafter.released) == 3
    assert [generation.result().outputs[0].finish_reason for generation in generations] == ["abort"] * 3


def test_a_stream_that_is_garbage_collected_in_the_middle_of_a_step(model, reference):
    prompts, params = batch(2, max_tokens=60)
    expected, draws = alone(reference, prompts, params)
    llm = speculating(model, Chain(draws, 3), 4)
    forgotten = [llm.stream(prompts[0], params[0])]
    next(forgotten[0])
    passes = watch_passes(llm, forgotten.clear)
    assert answer(llm, prompts[1], params[1]).token_ids == expected[1].outputs[0].token_ids
    assert [len(b.row_starts) - 1 for b in passes[:2]] == [2, 1] and is_idle(llm)


class Interrupter:
    """Raises KeyboardInterrupt at the n-th different line that a step runs, from the inbox to its deltas."""

    def __init__(self, n):
        self.fired, self.functions = False, set()
        self._n, self._seen = n, set()

    def __call__(self, frame, event, argument):
        return self._line if frame.f_code is EngineLoop._step.__code__ or self._is_inside(frame) else None

    def _is_inside(self, frame):
        path = Path(frame.f_code.co_filename)
        ours = "outrider" in path.parts[-3:-1] and path.parent.name not in ("ops", "models")
        caller = frame.f_back.f_back if frame.f_code.co_name == "step" else frame.f_back  # past torch's decorator
        return ours and caller.f_trace is not None

    def _line(self, frame, event, argument):
        if event == "line":
            self.functions.add(frame.f_code.co_name)
            self._seen.add((frame.f_code.co_filename, frame.f_lineno))
            if len(self._seen) == self._n:
                self.fired = True
                raise KeyboardInterrupt
        return self._line


@pytest.mark.slow
def test_ctrl_c_at_any_line_of_a_step_spoils_no_other_call(model, reference):
    prompts = [ids(random_tokens(length, length)) for length in (14, 15, 13)]
    readable = partial(greedy, 10, logprobs=1, allowed_token_ids=range(300, 320))
    stop = answer(reference, prompts[0], readable()).text[9:14]
    params = [readable(stop=stop), readable(seed=1), readable(seed=2, prompt_logprobs=0)]
    expected, draws = alone(reference, prompts, params)
    assert expected[0].outputs[0].finish_reason == "stop"
    llm = speculating(model, Branching(draws), 4, max_num_batched_tokens=30, **small_pool(reference, 4))
    runner, tracer = llm_engine_of(llm), sys.gettrace()
    for n in count(1):
        scheduler_of(llm).reset()
        generations = [runner.prepare(*request) for request in zip(prompts, params, strict=True)]
        suspended, interrupter = SyncClient(runner), Interrupter(n)
        for index, generation in enumerate(generations):
            suspended.submit(generation, streams=index != 1)
        deltas = suspended.poll().deltas
        num_preemptions = scheduler_of(llm).num_preemptions
        sys.settrace(interrupter)
        try:
            with suppress(KeyboardInterrupt):
                llm.generate(PROMPT, greedy(3, seed=3))
        finally:
            sys.settrace(tracer)
        for _ in range(50):
            deltas += suspended.poll().deltas if suspended.active else []
        assert not suspended.active
        streamed = ["".join(delta.text for delta in deltas if delta.generation_id == one.id) for one in generations]
        assert streamed == [result.outputs[0].text for result in expected]
        assert [content(generation.result()) for generation in generations] == list(map(content, expected))
        assert is_idle(llm)
        if not interrupter.fired:
            break
    assert {"_score_prompt", "_retire", "push", "publish", "take_delta", "_deliver", "_add"} <= interrupter.functions
    assert scheduler_of(llm).num_preemptions > num_preemptions


def content(result):
    [output] = result.outputs
    return result.prompt_logprobs, output.token_ids, output.text, output.logprobs, output.finish_reason


def test_a_drafters_exception_reaches_the_caller_and_the_next_call_works(model, reference):
    llm = speculating(model, Custom(lambda request: 1 / 0), 4)
    with pytest.raises(ZeroDivisionError):
        llm.generate(*batch(3))
    assert is_idle(llm)
    expected, draws = alone(reference, *batch(3))
    engine_of(llm).drafter = Chain(draws)
    assert token_ids(llm.generate(*batch(3))) == token_ids(expected)


def test_threads_get_their_own_answers_from_shared_passes(model, reference):
    prompts, params = batch(6, max_tokens=300)
    expected, draws = alone(reference, prompts, params)
    llm = speculating(model, Chain(draws, 2), 2)
    passes, start = watch_passes(llm), threading.Barrier(6)

    def work(index):
        start.wait()
        if index % 2:
            return "".join(llm.stream(prompts[index], params[index]))
        return answer(llm, prompts[index], params[index]).text

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(work, range(6))) == [result.outputs[0].text for result in expected]
    assert max(len(b.row_starts) - 1 for b in passes) > 2 and is_idle(llm)


def test_a_call_from_another_thread_does_not_wait_for_a_long_answer(model):
    llm, begun, done = plain(model), threading.Event(), threading.Event()
    passes = watch_passes(llm, lambda: (begun.set(), done.wait(0.005)))  # as slow as a real model's

    def short_call():
        begun.wait()
        llm.generate(PROMPT, greedy(3))
        done.set()
        return len(passes)

    with ThreadPoolExecutor(1) as pool:
        passes_at_its_end = pool.submit(short_call)
        llm.generate(PROMPT, greedy(490))
    assert passes_at_its_end.result() < 400
