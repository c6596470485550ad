"""Limits, guards, clients that leave, and how the process starts and ends."""

import json
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from itertools import pairwise

import openai
import pytest
from pydantic import ValidationError
from support.serving import PATIENCE, read, serving, user, wait_until
from support.tiny import make_model

from outrider.cli import main
from outrider.server.protocol import CompletionRequest
from outrider.text.conversation import encode_conversation
from outrider.text.tokenizer import Tokenizer

TEXT = "/v1/completions"
SHORT = {"prompt": "the cat", "max_tokens": 8, "temperature": 0}
ENDLESS = {"prompt": "a", "max_tokens": None, "ignore_eos": True, "cache_salt": "slow", "speculate": False}

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:deprecated"),  # the client's word on /v1/completions
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"), max_position_embeddings=8192)


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    flags = ["--max-num-seqs", "2", "--max-num-batched-tokens", "8", "--max-pending", "4", "--max-body-bytes", "50000"]
    flags += ["--allowed-origins", '["https://app.example"]', "--allowed-hosts", "proxy.example"]
    with serving(model, tmp_path_factory.mktemp("server"), *flags, key="sesame") as server:
        yield server
        assert "Traceback" not in server.log


def test_the_key_guards_all_but_the_page_and_health(server):
    wrong = {"Authorization": "Bearer other"}
    for path in ("/v1/models", "/metrics", "/openapi.json", "/nowhere"):
        assert server.call(path, headers=wrong).status == 401
    assert server.call("/tokenize", {"prompt": "a"}, wrong).status == 401
    assert server.call("/health", headers=wrong).status == 200
    for path in ("/", "/static/index.html"):
        page = server.call(path, headers=wrong)
        assert page.status == 200 and "default-src 'none'" in page.headers["Content-Security-Policy"]
    assert server.call("/static/../app.py", headers=wrong).status == 404
    assert server.call("/docs").json["error"]["code"] == 404
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key="other").models.list()


def test_other_web_pages_are_kept_out(server):
    hosts = {
        "rebound.example": 403,
        "localhost.example:80": 403,
        "localhost:1": 200,
        "[::1]": 200,
        "proxy.example": 200,
    }
    assert {host: server.call("/health", headers={"Host": host}).status for host in hosts} == hosts
    assert server.call(TEXT, SHORT, {"Content-Type": "text/plain"}).status == 415
    for origin, allowed in (("https://app.example", True), ("https://other.example", False)):
        assert ("Access-Control-Allow-Origin" in server.call(TEXT, SHORT, {"Origin": origin}).headers) == allowed


def test_a_request_brings_no_template(server):
    reply = server.call("/v1/chat/completions", {"messages": user("a"), "chat_template": "{{ 1 }}"})
    assert (reply.status, reply.json["error"]["param"]) == (400, "chat_template")


def test_bodies_are_limited(server):
    assert server.call(TEXT, {"prompt": "a" * 50000}).status == 413
    assert server.call(TEXT, iter([b" " * 25001] * 2)).status == 413
    for data in (b"", b"[]", b"{", b"\xff", b"[" * 40000, b'{"prompt": "a", "temperature": NaN}'):
        assert server.call(TEXT, data).status == 400
    assert server.call(TEXT, SHORT | {"n": 5}).status == 400


def test_a_full_queue_answers_429(server):
    holder = server.open(TEXT, ENDLESS | {"n": 4})
    server.wait_for("outrider:num_pending", 4)
    with pytest.raises(openai.RateLimitError):
        server.client.completions.create(model="m", prompt="a")
    assert server.call("/health").status == 200
    holder.close()
    server.wait_until_idle()
    assert server.call(TEXT, SHORT).status == 200


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("stage", ["queued", "prefill", "decoding"])
def test_a_client_that_leaves_is_cancelled(server, stage, stream):
    def aborted():
        return server.metric("vllm:request_success_total", "abort")

    beside = SHORT | {"max_tokens": 40, "ignore_eos": True}
    expected, before = server.call(TEXT, beside).json["choices"], aborted()
    holder = server.open(TEXT, ENDLESS | {"n": 2}) if stage == "queued" else None
    server.wait_for("vllm:num_requests_running", 2 if holder else 0)
    leaver = server.open(TEXT, ENDLESS | {"stream": stream} | ({"prompt": [9] * 8000} if stage == "prefill" else {}))
    server.wait_for("vllm:num_requests_waiting" if holder else "vllm:num_requests_running", 1)
    other = server.open(TEXT, beside)
    if stream and stage == "decoding":
        with leaver.getresponse() as response:
            assert any(line.startswith(b"data: ") for line in response)
    leaver.close()
    wait_until(lambda: aborted() == before + 1, "the abort")
    if holder:
        holder.close()
    assert read(other).json["choices"] == expected
    server.wait_until_idle()


def test_prompts_stay_out_of_the_log(server):
    server.call(TEXT + "?secret", SHORT | {"prompt": "secret"})
    server.call(TEXT, {"prompt": "secret", "stop": 5, "other": "secret"})
    server.call(TEXT, b'{"prompt": "secret')
    assert "secret" not in server.log and "sesame" not in server.log


def test_sigterm_drains_and_a_second_gives_up(model, tmp_path):
    def refuses():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", server.port)) != 0

    with serving(model, tmp_path, "--shutdown-timeout", "600") as server:
        endless = server.open(TEXT, ENDLESS)
        brief = server.open(TEXT, ENDLESS | {"max_tokens": 30, "stream": True})
        response = brief.getresponse()
        server.wait_for("vllm:num_requests_running", 2)
        server.process.send_signal(signal.SIGTERM)
        wait_until(refuses, "the port to close")
        *_, last, done, _ = response.read().split(b"\n\n")
        assert json.loads(last[6:])["choices"][0]["finish_reason"] == "length" and done == b"data: [DONE]"
        server.process.send_signal(signal.SIGTERM)
        assert read(endless).status == 503
        assert server.process.wait(PATIENCE) == 0 and "Traceback" not in server.log


def test_a_dead_engine_fails_everyone(model, tmp_path):
    with serving(model, tmp_path) as server:
        stream = server.client.completions.create(model="m", prompt="", stream=True, extra_body=ENDLESS)
        assert server.call(TEXT, SHORT | {"cache_salt": "die"}).status == 503
        with pytest.raises(openai.APIError, match="engine has stopped"):
            list(stream)
        assert server.call("/health").status == server.call(TEXT, SHORT).status == 503
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(PATIENCE) == 1 and "scripted failure" in server.log


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--port", "TAKEN"], "--port"),
        (["--port", "70000"], "--port"),
        (["--api-key", ""], "--api-key"),
        (["--max-pending", "0"], "--max-pending"),
        (["--stall-timeout", "0"], "--stall-timeout"),
        (["--default-chat-template-kwargs", "[]"], "--default-chat-template-kwargs"),
        (["--default-chat-template-kwargs", '{"tools": []}'], "--default-chat-template-kwargs"),
        (["--no-think", "--default-chat-template-kwargs", '{"enable_thinking": true}'], "--no-think"),
        (["--temperature", "-1"], "temperature"),
        (["--chat-template", "missing.jinja"], "--chat-template"),
        (["--allowed-media-domains", "https://a.example/"], "--allowed-media-domains"),
        (["--port", "0", "--tool-call-parser", "other"], "tool_call_parser"),
    ],
)
def test_a_mistake_is_one_message(model, capsys, monkeypatch, flags, named):
    monkeypatch.setattr("outrider.cli.serve.load_weights", lambda runner: pytest.fail("the weights were loaded"))
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(SystemExit) as end:
        main(["serve", str(model), *(flag.replace("TAKEN", str(taken.getsockname()[1])) for flag in flags)])
    [message] = capsys.readouterr().err.splitlines()
    assert end.value.code == 2 and named in message


def test_a_missing_extra_is_named_without_heavy_imports():
    code = "import sys; sys.modules['fastapi'] = sys.modules['torch'] = None; from outrider.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", code, "serve", "m"], capture_output=True, text=True, check=False)
    assert done.returncode == 2 and "outrider[serve]" in done.stderr


def test_slow_grammars_hold_up_nobody_else(model, tmp_path):
    with serving(model, tmp_path) as server:
        slow = [server.open(TEXT, SHORT | {"guided_regex": f"{n}?" + "a?" * 100_000}) for n in range(8)]
        server.wait_for("outrider:num_pending", 8)
        assert server.call(TEXT, SHORT).status == 200
        assert server.metric("outrider:num_pending") > 4
        refused = read(slow.pop(0))
        assert (refused.status, refused.json["error"]["param"]) == (400, "guided_regex") and "seconds" in refused.text
        for connection in slow:
            connection.close()
        server.wait_until_idle()
        assert server.call(TEXT, SHORT | {"guided_regex": "ok"}).json["choices"][0]["text"] == "ok"
        assert "Traceback" not in server.log


@pytest.mark.parametrize("direction", ["encode_chat", "decode"])
def test_a_long_text_lets_other_threads_run(model, direction):
    tokenizer, ticks, done = Tokenizer.load(model), [], threading.Event()
    given = user("the cat " * 200_000) if direction == "encode_chat" else [70] * 2_000_000
    encode_conversation(tokenizer, user("loads the template"))

    def tick():
        while not done.wait(0.001):
            ticks.append(time.process_time())

    (thread := threading.Thread(target=tick)).start()
    start = time.process_time()
    (encode_conversation if direction == "encode_chat" else Tokenizer.decode)(tokenizer, given)
    end = time.process_time()
    done.set()
    thread.join()
    assert max(later - earlier for earlier, later in pairwise(sorted([start, *ticks, end]))) < (end - start) / 2


def test_a_long_bad_list_gives_one_error():
    with pytest.raises(ValidationError) as caught:
        CompletionRequest.model_validate({"prompt": [-1] * 1000, "stop_token_ids": [""] * 1000})
    assert caught.value.error_count() < 10


def test_help_gives_the_servers_own_defaults(capsys):
    with suppress(SystemExit):
        main(["serve", "--help"])
    assert "--temperature" in (text := capsys.readouterr().out) and "default, 0," not in text
