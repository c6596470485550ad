"""What the server makes of an engine whose worker processes fail, or whose steps run on a GPU."""

import asyncio

import pytest
from support.internals import llm_engine_of
from support.scripted import greedy, plain
from support.tiny import make_model

from outrider.llm.async_llm import DeltaStream
from outrider.server.api_errors import ApiError
from outrider.server.options import ServerOptions
from outrider.server.service import Service

pytestmark = pytest.mark.usefixtures("no_prior")

CAUSE = "worker 1 of 2 processes was ended by signal 9"


@pytest.fixture
def service(tmp_path):
    return Service(llm_engine_of(plain(make_model(tmp_path))), ServerOptions(names=("m",)))


def test_health_turns_bad_when_a_worker_dies_while_the_engine_is_idle(service, caplog):
    service.llm.failure = lambda: None
    service.check_alive()
    service.llm.failure = lambda: CAUSE
    for _ in range(2):
        with pytest.raises(ApiError, match=CAUSE) as raised:
            service.check_alive()
    assert raised.value.status == 503 and service.is_dead and caplog.text.count(CAUSE) == 1


def test_a_worker_that_dies_in_a_step_fails_every_request_with_the_cause(service, caplog):
    def step():
        raise ChildProcessError(CAUSE)

    async def ask():
        generations = [service.llm.prepare(prompt, greedy(5)) for prompt in "ab"]
        streams = [DeltaStream([generation]) for generation in generations]
        for stream in streams:
            service.client.submit(stream, 0.0)
        service.run_engine()
        return await asyncio.gather(*(stream.take() for stream in streams), return_exceptions=True)

    service.llm.engine.step = step
    assert [(error.status, str(error)) for error in asyncio.run(ask())] == [(503, f"{CAUSE}; restart the server")] * 2
    assert CAUSE in caplog.text and "Traceback" not in caplog.text


def test_the_engines_counters_are_metrics(service):
    service.llm.engine.runner.counts.update(graph_passes=7, eager_passes=2)
    service.llm.engine.scheduler.num_preemptions = 3
    lines = service.metrics.render().decode().splitlines()
    assert 'outrider:gpu_steps_total{engine="0",model_name="m",path="graph_passes"} 7.0' in lines
    assert 'vllm:num_preemptions_total{engine="0",model_name="m"} 3.0' in lines
