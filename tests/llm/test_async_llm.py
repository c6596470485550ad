"""`AsyncLLM` as an asyncio program calls it."""

import asyncio
import gc
import subprocess
import sys
import threading
import weakref
from contextlib import aclosing
from itertools import pairwise

import pytest
from support.internals import engine_of, model_of, scheduler_of
from support.scripted import greedy, ids, is_idle, plain
from support.serving import PATIENCE, wait_until
from support.tiny import make_model

from outrider import AsyncLLM, InputError, SamplingParams

pytestmark = pytest.mark.usefixtures("no_prior")

CHAT = [{"role": "user", "content": "Why is the sky blue?"}]
ENDLESS = greedy(None)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("llama"), max_position_embeddings=32768)


@pytest.fixture
def llm(model):
    with AsyncLLM(model) as llm:
        yield llm


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, PATIENCE))


async def collect(outputs):
    return [output async for output in outputs]


def content(result):
    return result.prompt_logprobs, [(o.text, o.token_ids, o.logprobs, o.finish_reason) for o in result.outputs]


def test_concurrent_requests_share_passes_and_give_the_answers_of_llm(model, llm, monkeypatch):
    prompts = ["the sky", ids([5, 6, 7]), CHAT]
    params = [greedy(60, logprobs=1, prompt_logprobs=0), greedy(40, n=2, temperature=0.9), greedy(50, stop="zzz")]
    reference, sizes, forward = plain(model), [], model_of(llm).forward
    expected = [*reference.generate(prompts[:2], params[:2]), *reference.chat(CHAT, params[2])]
    monkeypatch.setattr(model_of(llm), "forward", lambda *a: sizes.append(len(a[0].segments)) or forward(*a))

    async def ask():
        return await asyncio.gather(*(collect(llm.generate(*one)) for one in zip(prompts, params, "abc", strict=True)))

    for name, outputs, whole in zip("abc", run(ask()), expected, strict=True):
        assert content(outputs[-1]) == content(whole)
        assert [(output.request_id, output.finished) for output in outputs[::-1]] == [(name, True)] + [
            (name, False)
        ] * (len(outputs) - 1)
    assert max(sizes) > 2
    wait_until(lambda: is_idle(llm), "the engine to idle")


def test_each_output_holds_the_answer_so_far_and_is_not_changed_later(llm):
    async def ask():
        async with aclosing(llm.generate("a", ENDLESS)) as outputs:
            return [await anext(outputs) for _ in range(4)]

    outputs = run(ask())
    assert len({output.request_id for output in outputs}) == 1 and outputs[0].request_id
    for [earlier], [later] in pairwise(output.outputs for output in outputs):
        assert earlier.finish_reason is None and len(earlier.token_ids) < len(later.token_ids)
        assert later.token_ids[: len(earlier.token_ids)] == earlier.token_ids and later.text.startswith(earlier.text)
    wait_until(lambda: is_idle(llm), "the closed generator's request to end")


def test_cancelling_a_task_aborts_its_request_and_no_other(model, llm):
    async def ask():
        doomed = asyncio.create_task(collect(llm.generate("a", ENDLESS, "doomed")))
        while not scheduler_of(llm).running:
            await asyncio.sleep(0.001)
        [request] = scheduler_of(llm).running
        kept = asyncio.create_task(collect(llm.generate("b", greedy(80))))
        doomed.cancel()
        with pytest.raises(asyncio.CancelledError):
            await doomed
        return request, await kept, await collect(llm.generate("b", greedy(1), "doomed"))

    request, kept, again = run(ask())
    assert request.finish_reason == "abort" and not request.pages and again[-1].finished
    assert content(kept[-1]) == content(plain(model).generate("b", greedy(80))[0])


@pytest.mark.parametrize("awaits", [False, True])
def test_abort_frees_the_pages_at_once_and_ends_with_a_last_output(llm, awaits):
    async def ask():
        outputs = llm.generate("a", ENDLESS, "one")
        first = await anext(outputs)
        aborting = llm.abort(["one", "unknown"])
        if awaits:
            await aborting
        wait_until(lambda: is_idle(llm), "the pages to be freed, though nobody reads the outputs")
        return first, await collect(outputs)

    first, [last] = run(ask())
    assert last.finished and last.outputs[0].finish_reason == "abort"
    assert last.outputs[0].text.startswith(first.outputs[0].text)


def test_a_request_can_be_aborted_while_its_prompt_is_checked(llm):
    async def ask():
        task = asyncio.create_task(collect(llm.generate("a", ENDLESS, "one")))
        await asyncio.sleep(0)
        llm.abort("one")
        return await task

    assert [output.outputs[0].finish_reason for output in run(ask())] == ["abort"]
    wait_until(lambda: is_idle(llm), "the engine to idle")


def test_bad_input_raises_in_its_own_task_with_the_field(llm):
    async def refusal(*arguments):
        with pytest.raises(InputError) as raised:
            await collect(llm.generate(*arguments))
        return raised.value.field

    async def ask():
        async with aclosing(llm.generate("a", ENDLESS, "taken")) as running:
            await anext(running)
            dead_end = SamplingParams(structured_outputs={"regex": "[0-9]{2}"}, min_tokens=4)
            cases = [("a", None, "taken"), ("a", None, 3), ("a", {"temperature": 0}), ("a", dead_end)]
            return [await refusal(*case) for case in cases], await anext(running)

    fields, output = run(ask())
    assert fields == ["request_id", "request_id", "sampling_params", "structured_outputs"] and not output.finished


def test_it_serves_one_event_loop_after_another(llm):
    first, second = (run(collect(llm.generate("a", greedy(5))))[-1] for _ in range(2))
    assert content(first) == content(second) and first.request_id != second.request_id


def test_close_fails_running_and_later_requests_and_frees_the_weights(model):
    async def ask():
        async with AsyncLLM(model) as llm:
            weights, outputs = weakref.ref(model_of(llm)), llm.generate("a", ENDLESS)
            await anext(outputs)
        for failing in (outputs, llm.generate("a")):
            with pytest.raises(ValueError, match="closed; create a new one"):
                await collect(failing)
        llm.close()
        return weights()

    assert run(ask()) is None


def test_a_failed_step_fails_every_request_with_its_cause(llm):
    engine_of(llm).step = lambda: 1 / 0
    with pytest.raises(ZeroDivisionError):
        run(collect(llm.generate("a")))
    wait_until(lambda: not engine_threads(), "the engine's thread to end")
    with pytest.raises(ZeroDivisionError):
        run(collect(llm.generate("a")))


def engine_threads():
    return [thread for thread in threading.enumerate() if thread.name == "outrider-engine"]


def test_no_thread_is_left_by_a_failed_start_or_a_dropped_object(model, tmp_path):
    (make_model(tmp_path) / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(ValueError, match=r"model\.safetensors"):
        AsyncLLM(tmp_path)
    AsyncLLM(model)
    gc.collect()
    assert not engine_threads()


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["", "data_parallel_size=2", "pipeline_parallel_size=2"])
def test_a_program_that_never_closes_it_exits_cleanly(model, layout):
    program = f"""
import asyncio, outrider
llm = outrider.AsyncLLM({str(model)!r}, drafter="ngram", device="cpu", {layout})
async def main():
    async for output in llm.generate("a", outrider.SamplingParams(temperature=0, max_tokens=9, ignore_eos=True)):
        pass
    print(output.outputs[0].token_ids)
    await anext(llm.generate("a", outrider.SamplingParams(max_tokens=None, ignore_eos=True)))
asyncio.run(main())
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=300)
    expected = plain(model).generate("a", greedy(9))[0].outputs[0].token_ids
    assert (done.returncode, done.stdout, done.stderr) == (0, f"{expected}\n", "")
