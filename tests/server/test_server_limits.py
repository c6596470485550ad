"""The cost of one request, silent streams, readers that stop, and an engine that is stuck."""

import json
import signal
import socket

import pytest
from support.internals import llm_engine_of
from support.scripted import plain
from support.serving import PATIENCE, read, serving, user, wait_until
from support.tiny import make_model

from outrider.server import capacity, costs
from outrider.server.api_errors import ApiError
from outrider.server.bodies import MAX_SEPARATORS, parse_body
from outrider.server.exchange import Exchange
from outrider.server.options import ServerOptions, vllm_key_warning
from outrider.server.preparation import RequestPreparer
from outrider.server.protocol import ChatRequest, CompletionRequest

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
SHORT = {"prompt": "the cat", "max_tokens": 3}

pytestmark = pytest.mark.usefixtures("no_prior")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"), max_position_embeddings=131072)


@pytest.fixture(scope="module")
def preparer(model):
    with plain(model) as llm:
        yield RequestPreparer(llm_engine_of(llm), ServerOptions(names=("m",)))


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    """The last test stops it."""
    flags = ["--send-timeout", "0.2", "--stall-timeout", "0.5", "--shutdown-timeout", "0", "--max-pending", "64"]
    with serving(model, tmp_path_factory.mktemp("server"), *flags, "--drafter", "none") as server:
        yield server


def prepare(preparer, check_wanted=lambda: None, **fields):
    body = parse_body(json.dumps(fields).encode(), CompletionRequest if "prompt" in fields else ChatRequest)
    if "prompt" in fields:
        return preparer.completion(body, check_wanted)
    return preparer.chat(body, fields["messages"], check_wanted)


def test_prompts_share_their_options_and_keep_their_order(preparer):
    generations = prepare(preparer, prompt=["a", "ccc", "bb"] * 333, stop_token_ids=[5] * 100_000).generations
    assert [len(generation.prompt_token_ids) for generation in generations] == [1, 3, 2] * 333
    assert len({id(generation.rules) for generation in generations}) == 1
    assert generations[0].params.stop_token_ids == (5,)


def test_preparation_stops_when_the_client_has_left(preparer):
    exchange, calls = Exchange(None, None, capacity.Capacity(1), 1), []

    def check_wanted():
        calls.append(1)
        exchange._interruption = ApiError("the client has left") if len(calls) == 3 else None
        exchange.check_wanted()

    with pytest.raises(ApiError, match="has ended"):
        prepare(preparer, check_wanted, prompt=["a"] * 1000)
    assert len(calls) == 3


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"prompt": [[5] * 2000] * 7, "n": 128, "echo": True, "logprobs": 20}, "echo"),
        ({"prompt": [5] * 2000, "n": 128, "prompt_logprobs": 20}, "prompt_logprobs"),
        ({"prompt": [5] * 70_000, "n": 128, "return_token_ids": True}, "return_token_ids"),
        ({"prompt": [[5] * 70_000] * 2, "n": 128}, "n"),
        ({"prompt": ["a" * 100_000] * 100}, "prompt"),
        ({"prompt": ["a"] * 1000, "prediction": {"type": "content", "content": "a" * 5000}}, "prediction"),
        ({"prompt": "a", "prediction": {"type": "content", "content": "a b" * 10**6}}, "prediction"),
        ({"messages": user("a"), "n": 128, "logprobs": True, "top_logprobs": 20, "max_tokens": 1000}, "logprobs"),
    ],
)
def test_a_costly_request_is_refused_before_the_work(preparer, fields, param):
    with pytest.raises(ApiError) as caught:
        prepare(preparer, **fields)
    assert (caught.value.status, caught.value.param) == (400, param)


def test_an_open_length_is_cut_to_what_its_logprobs_allow(preparer):
    def max_tokens(**fields):
        return prepare(preparer, messages=user("a"), logprobs=True, **fields).generations[0].params.max_tokens

    assert max_tokens() is None and max_tokens(n=128, top_logprobs=20) == 2**20 // (128 * 21)


def test_real_use_is_within_the_limits(preparer):
    schema = {"type": "object", "properties": {"path": {"type": "string", "description": "Where it is."}}}
    tools = [{"type": "function", "function": {"name": f"tool_{n}", "parameters": schema}} for n in range(200)]
    turns = [{"role": role, "content": " the cat and" * 8} for role in ("user", "assistant") * 750]
    [generation] = prepare(preparer, messages=turns + user("so?"), tools=tools).generations
    assert len(generation.prompt_token_ids) > 100_000
    assert len(prepare(preparer, prompt=[[5] * 4096] * 64, logprobs=1, echo=True, max_tokens=1).generations) == 64


def test_a_request_overrides_the_default_switch_under_either_name(preparer):
    template = "{{ thinking }} {{ tone }}"
    defaults = {"enable_thinking": False, "tone": "dry"}
    options = ServerOptions(names=("m",), chat_template=template, default_chat_template_kwargs=defaults)
    other = RequestPreparer(preparer._llm, options)

    def prompt(**fields):
        return other.detokenize(prepare(other, messages=user("a"), **fields).generations[0].prompt_token_ids)

    assert (prompt(), prompt(reasoning_effort="low")) == ("False dry", "True dry")
    assert prompt(chat_template_kwargs={"thinking": True, "tone": "warm"}) == "True warm"


def test_what_clients_languages_write_is_mended():
    fields = {"messages": user("a\ud83d"), "max_tokens": 4096.0, "stop_token_ids": [5.0], "tools": [{"minimum": 1.0}]}
    body = parse_body(json.dumps(fields).encode(), ChatRequest)
    assert repr((body.messages[0].content, body.max_tokens, body.stop_token_ids, body.tools)) == repr(
        ("a\ufffd", 4096, [5], [{"minimum": 1.0}])
    )
    with pytest.raises(ApiError, match="max_tokens"):
        parse_body(json.dumps(fields | {"max_tokens": 1.5}).encode(), ChatRequest)


def test_large_requests_share_a_limit_that_spares_small_ones():
    shared = capacity.Capacity(1)
    first, second, small = (Exchange(None, None, shared, 1) for _ in range(3))
    first.hold(capacity.MAX_HELD_BYTES + 1)
    small.hold(capacity.SMALL_BYTES)
    with pytest.raises(ApiError) as caught:
        second.hold(capacity.SMALL_BYTES + 1)
    for exchange in (first, second, small):
        exchange.close()
    assert (caught.value.status, shared.num_bytes) == (429, 0)


def test_vllms_key_gets_a_warning(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "sesame")
    warning = vllm_key_warning(ServerOptions(names=("m",)))
    assert "OUTRIDER_API_KEY" in warning and "sesame" not in warning
    assert vllm_key_warning(ServerOptions(names=("m",), api_keys=("sesame",))) is None


def test_what_other_servers_accept_is_accepted(server):
    thought = {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm."}]}
    messages = [*user("a"), thought, {"role": "tool", "content": None}, *user("b")]
    body = {"messages": messages, "max_tokens": 8}
    reply = server.call(CHAT, body | {"top_p": 0, "store": True})
    assert reply.json["choices"] == server.call(CHAT, body | {"temperature": 0}).json["choices"]
    assert reply.headers["X-Outrider-Ignored-Fields"] == "store"


def test_the_token_routes_and_bodies_are_bounded(server):
    for path, body, words in (
        ("/detokenize", {"tokens": [5] * (costs.MIN_TEXT_TOKENS + 1)}, "send it in parts"),
        ("/tokenize", {"prompt": "a b" * 10**6}, "the most that the server tokenizes"),
        (TEXT, {"prompt": "a b" * 10**6}, "maximum context length is 131072 tokens"),
        (TEXT, b'{"prompt": [%b5]}' % (b"5," * MAX_SEPARATORS), "commas"),
        (TEXT, b'{"prompt": "a", "guided_json": "[%b]"}' % (rb"5\u002c" * (MAX_SEPARATORS + 1)), "commas"),
        (CHAT, {"messages": user("a") * (costs.MAX_MESSAGES + 1)}, "messages; send fewer"),
    ):
        reply = server.call(path, body)
        assert reply.status == 400 and words in reply.text
    server.wait_for("outrider:request_bytes", 0)


@pytest.mark.parametrize("stream", [False, True])
def test_a_reader_that_stops_loses_its_places(server, stream):
    body = {"prompt": [5] * 200, "n": 64, "echo": True, "logprobs": 20, "max_tokens": 1, "stream": stream}
    data, before = json.dumps(body).encode(), server.log.count("read nothing")
    with socket.socket() as reader:
        reader.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        reader.connect(("127.0.0.1", server.port))
        head = (
            f"POST {TEXT} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(data)}"
        )
        reader.sendall(head.encode() + b"\r\n\r\n" + data)
        wait_until(lambda: server.log.count("read nothing") > before, "the reader to be dropped")
        server.wait_until_idle()
        assert server.call(TEXT, SHORT).status == 200 and "Traceback" not in server.log


def test_a_slow_step_shows_in_health_and_keeps_streams_open(server, tmp_path):
    fields = {"stream": True, "cache_salt": f"wait:{tmp_path / 'go'}"}
    waiting = {
        TEXT: (SHORT, "data: [DONE]"),
        "/v1/responses": ({"input": "a", "max_output_tokens": 2}, "event: response.incomplete"),
        "/v1/messages": ({"messages": user("a"), "max_tokens": 2}, "event: message_stop"),
    }
    connections = [server.open(path, body | fields | {"ignore_eos": True}) for path, (body, _) in waiting.items()]
    responses = [connection.getresponse() for connection in connections]
    for response in responses:
        assert response.status == 200 and b": keep-alive\n" in iter(response.readline, b"")
    health = server.call("/health")
    assert health.status == 503 and "--stall-timeout" in health.text
    (tmp_path / "go").touch()
    for connection, response, (_, end) in zip(connections, responses, waiting.values(), strict=True):
        assert end in response.read().decode()
        connection.close()
    wait_until(lambda: server.call("/health").status == 200, "health to return")


def test_sigterm_ends_a_process_whose_engine_is_stuck(server):
    stuck = server.open(TEXT, SHORT | {"cache_salt": "hang"})
    wait_until(lambda: server.call("/health").status == 503, "the stall")
    server.process.send_signal(signal.SIGTERM)
    assert read(stuck).status == 503
    assert server.process.wait(PATIENCE) == 1 and "--shutdown-timeout" in server.log
