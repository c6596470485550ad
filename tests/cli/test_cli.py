"""Flags, mistakes, one prompt and chat. Commands run in this process, except where the process is what is tested."""

import dataclasses
import json
import os
import subprocess
import sys

import pytest
from support.commands import Screen, outrider, press_ctrl_c, refusal, stream_instead, user
from support.tiny import make_model

from outrider import LLM, SamplingParams, __version__
from outrider.cli import terminal
from outrider.cli.flags import ENGINE_FLAGS, SAMPLING_FLAGS
from outrider.config import EngineOptions
from outrider.outputs import Piece


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"), max_position_embeddings=2048)


@pytest.fixture(scope="module")
def llm(model):
    with LLM(model, drafter="none") as loaded:
        yield loaded


def answer(llm, *messages, **options):
    return llm.chat(list(messages), SamplingParams(**{"temperature": 0, "max_tokens": 12, **options}))[0].outputs[0]


def as_line(text):
    return text.removesuffix("\n") + "\n"


def test_every_option_has_a_flag():
    engine = {field.name for field in dataclasses.fields(EngineOptions) if field.init}
    sampling = {field.name for field in dataclasses.fields(SamplingParams)}
    assert engine - {"model", "seed"} == set(ENGINE_FLAGS)
    assert sampling - {"hidden_state_layers", "output_kind"} == set(SAMPLING_FLAGS)


@pytest.mark.slow
def test_help_imports_nothing_heavy():
    script = """
import contextlib, sys
from outrider.cli import main
for command in ([], ["generate"], ["chat"], ["bench"], ["check"]):
    with contextlib.suppress(SystemExit):
        main([*command, "--help"])
sys.exit(" ".join({"torch", "transformers", "numpy", "matplotlib"} & set(sys.modules)) or 0)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.count("--max-model-len") == 4


def test_version():
    assert outrider("--version") == (0, f"outrider {__version__}\n", "")


def test_answer_is_greedy_and_uses_the_template(model, llm):
    status, out, err = outrider("generate", model, "Hello", "--max-tokens", 12, "--system", "Be brief")
    assert (status, out) == (0, as_line(answer(llm, {"role": "system", "content": "Be brief"}, user("Hello")).text))
    assert err.startswith("Native decoder, bit-identical;") and err.count("\n") == 2
    assert "tokens/s," in err and "tokens/step" in err


def test_raw_prompt_from_standard_input(model, llm):
    [expected] = llm.generate("caf\xe9\n", SamplingParams(temperature=0, max_tokens=12))
    result = outrider("generate", model, "-", "--raw", "--max-tokens", 12, stdin="\ufeffcaf\xe9\n")
    assert result.out == as_line(expected.outputs[0].text)


def test_sampling_flags_reach_the_engine(model, llm):
    flags = "--temperature 0.9 --top-k 20 --seed 3 --max-tokens 12 --stop-token-ids 7 --stop-token-ids 8,9"
    result = outrider("generate", model, "Hi", "--json", *flags.split(), "--logit-bias", '{"9": 4}', "--no-speculate")
    expected = answer(llm, user("Hi"), temperature=0.9, top_k=20, seed=3, stop_token_ids=[7, 8, 9], logit_bias={9: 4})
    assert json.loads(result.out)["token_ids"] == expected.token_ids


def test_what_text_cannot_show_comes_as_json(model):
    flags = "--n 2 --temperature 1 --seed 0 --logprobs 1 --prompt-logprobs 0 --trace --max-tokens 5 --ignore-eos"
    record = json.loads(outrider("generate", model, "Hi", *flags.split()).out)
    first, second = record["outputs"]
    assert record["token_ids"] == first["token_ids"] != second["token_ids"]
    assert all(str(token) in entry for token, entry in zip(second["token_ids"], second["logprobs"], strict=True))
    assert len(second["steps"]) == second["metrics"]["num_steps"]
    assert len(record["prompt_logprobs"]) == len(record["prompt_token_ids"])


@pytest.mark.slow
def test_limits_that_the_user_did_not_set_are_announced(model):
    command = ("generate", model, "Hi", "--ignore-eos", "--drafter", "none")
    assert "Stopped at 1,024 tokens" in outrider(*command).err
    assert "context limit of 40 tokens" in outrider(*command, "--max-model-len", 40).err
    assert "Stopped" not in outrider(*command, "--max-tokens", 1).err


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ([], "--prompts"),
        (["Hi", "--prompts", "p.txt"], "either"),
        ([" "], "empty"),
        (["-"], "empty"),
        (["x" * 100, "--max-model-len", 50], "too long"),
        (["Hi", "--output", "out.jsonl"], "--output"),
        (["Hi", "--overwrite"], "--overwrite"),
        (["Hi", "--raw", "--system", "S"], "--system"),
        (["Hi", "--top-p", 0.5], "--temperature"),
        (["Hi", "--temperature", -1], "temperature"),
        (["Hi", "--stop-token-ids", "x"], "--stop-token-ids"),
        (["Hi", "--stop-token-ids", 9999], "out of range"),
        (["Hi", "--logit-bias", "{"], "--logit-bias"),
        (["Hi", "--tensor-parallel-size", 0], "tensor_parallel_size"),
        (["Hi", "--drafter", "none", "--drafter", "ngram"], "none"),
        (["--prompts", "absent.txt"], "absent.txt"),
    ],
)
def test_a_mistake_is_one_message(model, arguments, named):
    message = refusal("generate", model, *arguments)
    assert message.count("\n") == 1 and named in message


def test_other_mistakes(model, tmp_path):
    assert "config.json" in refusal("generate", tmp_path, "Hi")
    assert "UTF-8" in refusal("generate", model, "-", stdin=b"\xff")
    assert "--max-tokens" in refusal("generate", model, "Hi", "--max-tokens", "many")
    assert "--logprobs" in refusal("chat", model, "--logprobs", 1)


def test_ctrl_c_exits_with_130(model, monkeypatch):
    press_ctrl_c(monkeypatch, at_step=3)
    status, _, err = outrider("generate", model, "Hi", "--ignore-eos")
    assert (status, err.splitlines()[1:]) == (130, [])


@pytest.mark.slow
def test_a_closed_pipe_is_quiet(model):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "outrider", "generate", model, "Hi", "--drafter", "none"]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)
    assert (done.returncode, done.stderr.splitlines()[1:]) == (141, [])


def test_model_text_cannot_control_a_terminal(model, monkeypatch):
    text = "[red]a[/red]\x1b]0;title\x07\x9b2J\tb\r\n"
    stream_instead(monkeypatch, [Piece(text, False)])
    command = ("generate", model, "Hi", "--max-tokens", 1)
    assert outrider(*command, out=Screen()).out == "[red]a[/red]\\x1b]0;title\\x07\\x9b2J\tb\n"
    assert outrider(*command).out == text


def test_chat_remembers_until_cleared(model, llm):
    first = answer(llm, user("One")).text
    second = answer(llm, user("One"), {"role": "assistant", "content": first}, user("Two\nlines")).text
    typed = "One\n\nTwo\\\nlines\n/undo\nTwo\\\nlines\n/clear\n/oops\nOne\n/exit\nNever\n"
    status, out, err = outrider("chat", model, "--max-tokens", 12, stdin=typed)
    assert (status, out) == (0, "".join(map(as_line, (first, second, second, first))))
    assert err.count("tokens/step") == 4 and "/oops is not a command" in err


def test_chat_colours_drafts_only_on_a_terminal(model, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    stream_instead(monkeypatch, [Piece("a", False), Piece("b", True)])
    command = ("chat", model, "--max-tokens", 1)
    assert outrider(*command, stdin="Hi", out=Screen()).out == f"a\x1b[{terminal.GREEN}mb\x1b[0m\n"
    assert outrider(*command, stdin="Hi").out == "ab\n"


@pytest.mark.parametrize("at_step", [1, 4])
def test_ctrl_c_stops_the_answer_and_not_the_chat(model, llm, monkeypatch, at_step):
    expected = as_line(answer(llm, user("Two")).text)
    press_ctrl_c(monkeypatch, at_step=at_step)
    flags = ("--max-tokens", 12, "--max-num-batched-tokens", 16, "--drafter", "none")
    status, out, err = outrider("chat", model, *flags, stdin="One\n/clear\nTwo\n")
    assert status == 0 and "Stopped" in err and out.endswith(expected)


def test_chat_says_when_the_context_is_full(model):
    status, _, err = outrider("chat", model, "--max-model-len", 48, "--ignore-eos", stdin="One\nTwo\n/clear\nThree\n")
    assert status == 0 and "outrider: the context is full" in err and err.count("tokens/step") == 2
