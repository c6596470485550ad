"""The flags for a chat template's variables, and how commands treat a model's reasoning."""

import csv
import io
import json
import sys

import pytest
from support.commands import Screen, outrider, press_ctrl_c, refusal, stream_instead
from support.tiny import CHAT_TEMPLATE, make_model

from outrider.cli import answers, generate
from outrider.llm.llm_engine import LLMEngine
from outrider.outputs import Piece

PLAIN = ("--drafter", "none")
SWITCH = "{% if enable_thinking is false %}<think></think>{% else %}<think>{% endif %}"
MOOD = "{{ mood }}"


def with_template(folder, opening, before=""):
    path = make_model(folder, max_position_embeddings=2048) / "tokenizer_config.json"
    template = before + CHAT_TEMPLATE.replace("assistant\n", "assistant\n" + opening)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"chat_template": template}))
    return folder


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return with_template(tmp_path_factory.mktemp("model"), SWITCH, MOOD)


@pytest.fixture
def prompts(tmp_path):
    (path := tmp_path / "prompts.txt").write_text("One\nTwo\nThree\n")
    return path


@pytest.fixture
def short_defaults(monkeypatch):
    for module in (answers, generate):
        monkeypatch.setattr(module, "DEFAULT_MAX_TOKENS", 4)
    monkeypatch.setattr(answers, "REASONING_TOKENS", 6)


@pytest.mark.parametrize("command", ["generate", "batch", "chat", "bench", "check", "extract", "train"])
def test_every_command_gives_the_template_its_variables(model, prompts, tmp_path, monkeypatch, command):
    def watched(llm, *arguments, **options):
        generation = prepare_chat(llm, *arguments, **options)
        seen.append(llm.tokenizer.decode(generation.prompt_token_ids))
        return generation

    seen, prepare_chat = [], LLMEngine.prepare_chat
    monkeypatch.setattr(LLMEngine, "prepare_chat", watched)
    monkeypatch.setattr(LLMEngine, "load", lambda *_: sys.exit())
    arguments = {
        "generate": ("generate", model, "Hi", *PLAIN),
        "batch": ("generate", model, "--prompts", prompts, *PLAIN),
        "chat": ("chat", model, *PLAIN),
        "bench": ("bench", model, *PLAIN),
        "check": ("check", model, "--drafter", "ngram"),
        "extract": ("extract", model, "--prompts", prompts, "--output", tmp_path / "out", *PLAIN),
        "train": ("train", model, "--prompts", prompts, "--output", tmp_path / "out", "--method", "lookup"),
    }[command]
    outrider(*arguments, "--no-think", "--chat-template-kwargs", '{"mood": "calm"}', stdin="Hi")
    assert seen[0].startswith("calm") and seen[0].endswith("<think></think>")
    assert "'moood'" in refusal(*arguments, "--chat-template-kwargs", '{"moood": 1}')


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--no-think", "--raw"], "--no-think needs the chat template"),
        (["--chat-template-kwargs", '{"mood": 1}', "--raw"], "--chat-template-kwargs needs"),
        (["--chat-template-kwargs", "[1]"], "takes a JSON object"),
        (["--chat-template-kwargs", '{"enable_thinking": true}', "--no-think"], "contradicts"),
    ],
)
def test_contradictions_are_refused(model, flags, named):
    assert named in refusal("generate", model, "Hi", *flags)


def test_no_think_is_refused_only_if_the_model_would_still_reason(tmp_path):
    flags = ("Hi", "--no-think", "--max-tokens", 1, *PLAIN)
    assert "--no-think cannot" in refusal("generate", with_template(tmp_path / "always", "<think>"), *flags)
    status, _, err = outrider("generate", with_template(tmp_path / "never", ""), *flags)
    assert status == 0 and "--no-think changes nothing" in err
    other_name = with_template(tmp_path / "other", SWITCH.replace("enable_", ""))
    assert "warning" not in outrider("generate", other_name, *flags).err


def test_only_a_terminal_shows_reasoning_apart(model, monkeypatch):
    texts = ["Hm\x1b", ".</th", "ink>\n\n", "Yes"]
    stream_instead(monkeypatch, [Piece(text, False) for text in texts])
    monkeypatch.setenv("NO_COLOR", "1")
    for command in (("generate", model, "Hi"), ("chat", model)):
        command += ("--max-tokens", 1, *PLAIN)
        assert outrider(*command, stdin="Hi").out == "".join(texts) + "\n"
        assert outrider(*command, stdin="Hi", out=Screen()).out == "[reasoning]\nHm\\x1b.\n\n[answer]\nYes\n"


def test_the_default_length_leaves_room_for_reasoning(model, short_defaults):
    def run(*flags):
        _, out, err = outrider("generate", model, "Hi", "--json", "--ignore-eos", *PLAIN, *flags)
        return len(json.loads(out)["token_ids"]), "during reasoning" in err and "--no-think" in err

    assert [run(), run("--no-think"), run("--max-tokens", 2)] == [(10, True), (4, False), (2, True)]


def test_a_table_gives_reasoning_a_column(model, prompts):
    command = ("generate", model, "--prompts", prompts, "--max-tokens", 5, "--allowed-token-ids", 70, *PLAIN)
    text = json.loads(outrider(*command).out.splitlines()[0])["text"]
    _, out, err = outrider(*command, "--output-format", "csv")
    row = next(csv.DictReader(io.StringIO(out)))
    assert row == {"prompt": "One", "answer": "", "reasoning": text, "finish_reason": "length"}
    assert "3 answers stopped during reasoning" in err


def test_a_run_stored_with_the_shorter_default_goes_on_with_it(model, prompts, tmp_path, short_defaults):
    output = tmp_path / "out.jsonl"
    command = ("generate", model, "--prompts", prompts, "--output", output, "--ignore-eos", "--max-num-seqs", 1, *PLAIN)

    def lengths():
        return [len(json.loads(line)["token_ids"]) for line in output.read_text().splitlines()]

    with pytest.MonkeyPatch.context() as patch:
        press_ctrl_c(patch, at_step=5)
        assert outrider(*command, "--max-tokens", 4).status == 130
    for flag in ("--no-think", "--split-special-tokens"):
        assert flag in refusal(*command, "--max-tokens", 4, flag)
    assert "--kv-cache-dtype" in refusal(*command, "--max-tokens", 4, "--kv-cache-dtype", "int8")
    assert "Resuming: 1 of 3" in outrider(*command).err and lengths() == [4, 4, 4]
    assert "already holds" in outrider(*command).err
    assert outrider(*command, "--overwrite").status == 0 and lengths() == [10, 10, 10]
