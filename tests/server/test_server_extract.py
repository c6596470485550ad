"""vLLM's `extract_hidden_states` method, against the Python API's states."""

import fcntl
import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support.serving import serving, user, wait_until
from support.tiny import make_model

from outrider import LLM, SamplingParams
from outrider.cli import main
from outrider.config import EngineOptions
from outrider.llm.llm_engine import LLMEngine

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
PROMPT = [5, 6, 7, 8] * 10
ASK = {"prompt": PROMPT, "max_tokens": 1, "temperature": 0}
PATH_FIELD = "kv_transfer_params.hidden_states_path"

pytestmark = pytest.mark.slow


def method(layers=(2, 0, 1), **changes):
    draft = {"hf_config": {"eagle_aux_hidden_state_layer_ids": layers}}
    config = {"method": "extract_hidden_states", "num_speculative_tokens": 1, "draft_model_config": draft}
    return json.dumps(config | changes)


def connector(name="ExampleHiddenStatesConnector", **extra):
    return json.dumps({"kv_connector": name, "kv_role": "kv_producer", "kv_connector_extra_config": extra})


def path_of(reply):
    return Path(reply["kv_transfer_params"]["hidden_states_path"])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"), dtype=torch.bfloat16)


@pytest.fixture(scope="module")
def check(model):
    llm = LLM(model, drafter="none")

    def check(path, tokens):
        params = SamplingParams(max_tokens=1, hidden_state_layers=[0, 1, 2])
        [result] = llm.generate({"prompt_token_ids": tokens}, params)
        saved = load_file(path)
        assert saved["token_ids"].dtype == torch.int64 and saved["token_ids"].tolist() == tokens
        assert saved["hidden_states"].dtype == torch.bfloat16
        assert torch.equal(saved["hidden_states"], result.outputs[0].hidden_states.bfloat16())

    return check


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("storage") / "states"


@pytest.fixture(scope="module")
def server(model, folder, tmp_path_factory):
    flags = "--speculative_config", method(), "--kv_transfer_config", connector(shared_storage_path=str(folder))
    with serving(model, tmp_path_factory.mktemp("server"), *flags) as running:
        yield running


@pytest.fixture(scope="module")
def trusting(model, tmp_path_factory):
    home = tmp_path_factory.mktemp("trusting")
    config = connector(shared_storage_path=str(home), allow_custom_save_path=True)
    flags = "--speculative-config", method(), "--kv-transfer-config", config, "--drafter", "lookup"
    with serving(model, home, *flags) as running:
        yield running


def test_a_prompt_is_saved_beside_a_free_lock(server, check):
    for max_tokens in (1, 5, 0):  # the later ones could hit the prefix cache
        reply = server.call(TEXT, ASK | {"max_tokens": max_tokens, "return_token_ids": True}).json
        assert reply["choices"][0]["prompt_token_ids"] == PROMPT
        check(path_of(reply), PROMPT)
        with open(f"{path_of(reply)}.lock") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)


def test_a_chat_saves_what_render_gives(server, check):
    body = {"messages": [*user("hi"), {"role": "assistant", "content": "yes"}], "add_generation_prompt": False}
    tokens = server.call(f"{CHAT}/render", body).json["token_ids"]
    reply = server.call(CHAT, body | {"max_tokens": 1, "return_token_ids": True}).json
    assert reply["prompt_token_ids"] == tokens
    check(path_of(reply), tokens)
    cut = body | {"truncate_prompt_tokens": 4, "truncation_side": "right"}
    assert server.call(f"{CHAT}/render", cut).json["token_ids"] == tokens[:4]


def test_a_stream_ends_with_the_file_of_its_answer(trusting, check):
    body = ASK | {"max_tokens": 12, "ignore_eos": True, "stream": True, "return_token_ids": True}
    events = trusting.call(TEXT, body | {"kv_transfer_params": {"include_output_tokens": True}}).events
    answer = [token for event in events for token in event["choices"][0]["token_ids"]]
    assert len(answer) == 12
    check(path_of(events[-1]), PROMPT + answer[:-1])


def test_a_client_does_not_choose_the_path(server, folder):
    wish = {"hidden_states_path": str(folder.parent / "mine.safetensors")}
    replies = [
        server.call(TEXT, ASK | {"request_id": "../mine"}),
        server.call(TEXT, ASK, {"X-Request-Id": "../mine"}),
        server.call(TEXT, ASK | {"kv_transfer_params": wish}),
    ]
    paths = {path_of(reply.json) for reply in replies}
    assert len(paths) == 3 and all(path.parent == folder and "mine" not in path.name for path in paths)
    assert list(folder.parent.iterdir()) == [folder]
    assert replies[-1].headers["X-Outrider-Ignored-Fields"] == PATH_FIELD


def test_one_request_has_one_answer(server):
    for change, name in (({"n": 2}, "n"), ({"prompt": ["a", "b"]}, "prompt")):
        assert server.call(TEXT, ASK | change).json["error"]["param"] == name


def test_a_client_that_leaves_during_the_write_leaves_no_file(server, folder):
    before = set(folder.iterdir())
    connection = server.open(TEXT, ASK | {"prompt": [9] * 77})
    wait_until(lambda: set(folder.iterdir()) - before, "the write to start")
    connection.close()
    wait_until(lambda: set(folder.iterdir()) == before, "the file to go")


def test_custom_paths_and_a_full_disk(trusting, check, tmp_path):
    def ask(name):
        return trusting.call(TEXT, ASK | {"kv_transfer_params": {"hidden_states_path": str(tmp_path / name)}})

    full = ask("full.safetensors")
    assert full.status == 507 and "No space left" in full.text
    for name in ("notes.txt", "a\0.safetensors", "a" * 300 + ".safetensors"):
        assert ask(name).json["error"]["param"] == PATH_FIELD
    assert not list(tmp_path.iterdir())
    with (tmp_path / "a.safetensors.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert ask("a.safetensors").status == 409
    assert path_of(ask("a.safetensors").json) == tmp_path / "a.safetensors"
    check(tmp_path / "a.safetensors", PROMPT)
    trusting.wait_until_idle()


@pytest.mark.parametrize(
    ("speculative", "transfer", "words"),
    [
        (method(draft_model_config=None), connector(), "needs layer ids"),
        (method([]), connector(), "needs layer ids"),
        (method([1, 1]), connector(), "twice"),
        (method([99]), connector(), "out of range"),
        (method(num_speculative_tokens=2), connector(), "num_speculative_tokens must be 1"),
        (method(draft_sample_method="probabilistic"), connector(), "must be 'greedy'"),
        (method(disable_padded_drafter_batch=True), connector(), "disable_padded_drafter_batch must be false"),
        (method(), None, "needs a connector"),
        (None, connector(), "serves only"),
        (method(), connector("NixlConnector"), "kv_connector must be"),
        (method(), connector(allow_custom_save_path="false"), "true or false"),
        (method(), connector(shared_storage_path=f"{__file__}/states"), "cannot be written"),
    ],
)
def test_bad_settings_are_refused_before_the_weights(model, speculative, transfer, words, monkeypatch, capsys):
    monkeypatch.setattr(LLMEngine, "load", lambda *_: pytest.fail("the weights were loaded"))
    flags = {"--speculative-config": speculative, "--kv-transfer-config": transfer}
    with pytest.raises(SystemExit) as stop:
        main(["serve", str(model), "--port", "0", *(f"{flag}={value}" for flag, value in flags.items() if value)])
    assert stop.value.code == 2 and words in " ".join(capsys.readouterr().err.split())


def test_the_method_is_only_for_the_server():
    with pytest.raises(ValueError, match=r"hidden_state_layers.*outrider extract"):
        EngineOptions("m", speculative_config=method())
