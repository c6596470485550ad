"""What `generate` reads and writes: --file, piped input, a row's own fields, tables, and a full disk."""

import csv
import errno
import io
import json
import os
import resource
import sys
import time
from contextlib import contextmanager

import pytest
from support.commands import outrider, parse_outrider, press_ctrl_c, refusal, user
from support.tiny import make_model

from outrider.cli.prompt_input import note_unread_input
from outrider.files import atomic_path
from outrider.jobs.answer_formats import CsvFormat
from outrider.llm.llm_engine import LLMEngine
from outrider.text.prompt_files import PromptRow

FLAGS = ("--max-tokens", 4, "--ignore-eos", "--drafter", "none")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def batch(model, tmp_path):
    (tmp_path / "in.csv").write_text(',ID,Prompt,answer\n0,a,One,-5\n1,b,"Two,\n2",=1+1\n2,c,Three,\n')
    return ("generate", model, "--prompts", "in.csv", *FLAGS)


def records(text):
    return [json.loads(line) for line in text.splitlines()]


def test_a_file_goes_before_the_question(model, tmp_path, monkeypatch):
    def prepare_chat(llm, messages, *_, **__):
        raise ValueError(json.dumps(messages[0]["content"]))

    def prompt(*arguments, **streams):
        return json.loads(refusal("generate", model, *arguments, **streams).removeprefix("outrider: "))

    monkeypatch.setattr(LLMEngine, "prepare_chat", prepare_chat)
    (tmp_path / "a").write_text("Cześć\n", encoding="cp1250")
    assert prompt("Why?", "--file", "-", stdin="Piped\n") == "Piped\n\nWhy?"
    assert prompt("--file", "a", "--encoding", "cp1250") == "Cześć"
    assert prompt("-", "--file", "a", "--encoding", "cp1250", stdin="Why?\n") == "Cześć\n\nWhy?"
    both = prompt("Why?", "--file", "a", "--file", "-", "--encoding", "cp1250", stdin="Piped")
    assert both == "a:\nCześć\n\nStandard input:\nPiped\n\nWhy?"


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["Hi", "--file", "absent"], "--file absent cannot be read"),
        (["Hi", "--file", "-"], "standard input is empty"),
        (["-", "--file", "-"], "only once"),
        (["--prompts", "in.csv", "--file", "in.csv"], "--file goes with one prompt"),
        (["Hi", "--encoding", "cp1250"], "--encoding applies"),
        (["--prompts", "in.csv", "--encoding", "hex"], "not a text encoding"),
        (["Hi", "--output-format", "csv"], "--output-format applies"),
        (["--prompts", "in.csv", "--output-format", "xlsx"], "'jsonl', 'csv'"),
        (["--prompts", "in.csv", "--output-format", "csv", "--logprobs", 0], "no column for logprobs"),
    ],
)
def test_mistakes(model, batch, arguments, named):
    assert named in refusal("generate", model, *arguments)


@pytest.mark.parametrize(("data", "ended", "is_noted"), [(b"text", True, True), (b"", False, True), (b"", True, False)])
def test_piped_input_is_noted_and_left_unread(monkeypatch, capsys, data, ended, is_noted):
    source, sink = os.pipe()
    with open(source, "rb") as reader, open(sink, "wb", buffering=0) as writer:
        monkeypatch.setattr(sys, "stdin", reader)
        writer.write(data)
        if ended:
            writer.close()
        note_unread_input(["-"])
        assert not capsys.readouterr().err
        note_unread_input([None, "notes.txt"])
        assert ("--file -" in capsys.readouterr().err) == is_noted
        writer.close()
        assert reader.read() == data


def test_sizes_and_vllms_flags():
    flags = "--max-model-len 8k --kv-cache-memory-bytes 1G --kv-cache-dir kv --kv-cache-dir-bytes 2g"
    options = parse_outrider(["generate", "MODEL", *flags.split(), "--enable-chunked-prefill"])
    assert (options.max_model_len, options.kv_cache_memory_bytes, options.kv_cache_dir_bytes) == (
        8000,
        2**30,
        2 * 10**9,
    )
    assert "enable_lora" in refusal("generate", "MODEL", "Hi", "--enable-lora")


def test_a_rows_id_and_settings_carry_through(model, tmp_path):
    sampled = {"temperature": 1.5, "seed": 3, "max_tokens": 6}
    rows = [{"custom_id": "x", "body": {"messages": [user("Hi")], **sampled}}, {"id": 0, "prompt": "Hi"}]
    (path := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    command = ("generate", model, "--prompts", path, "--output", "out.jsonl", *FLAGS)
    assert "in 1 row: max_tokens, seed, temperature" in outrider(*command).err
    first, second = records((tmp_path / "out.jsonl").read_text())
    alone = outrider("generate", model, "Hi", "--json", *FLAGS, "--temperature", 1.5, "--seed", 3, "--max-tokens", 6)
    assert (first["custom_id"], first["token_ids"]) == ("x", json.loads(alone.out)["token_ids"])
    assert (second["id"], len(second["token_ids"])) == (0, 4)
    for change, named in (
        ({"id": 1}, "the rows' other fields"),
        ({"max_tokens": 2}, "the rows' own settings"),
        ({"max_tokens": "many"}, "line 2: max_tokens must be"),
    ):
        path.write_text("\n".join(map(json.dumps, [rows[0], rows[1] | change])))
        assert named in refusal(*command)


def test_a_table_keeps_the_columns_and_resumes(batch, tmp_path):
    texts = [record["text"] for record in records(outrider(*batch).out)]
    command = (*batch, "--output", "out[1].csv", "--max-num-seqs", 1)
    with pytest.MonkeyPatch.context() as patch:
        press_ctrl_c(patch, at_step=5)
        assert "--output-format csv writes a table" in outrider(*command).err
    (tmp_path / ".out[1].0123abcd.outrider.csv").write_text("what a kill left")
    assert "Resuming: 1 of 3" in outrider(*command, "--output-format", "csv").err
    assert sorted(os.listdir()) == ["in.csv", "out[1].csv", "out[1].csv.journal"]
    with open("out[1].csv", encoding="utf-8-sig", newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["", "ID", "Prompt", "answer", "model_answer", "finish_reason"]
    assert [row[:4] for row in rows] == [
        ["0", "a", "One", "-5"],
        ["1", "b", "Two,\n2", "'=1+1"],
        ["2", "c", "Three", ""],
    ]
    assert [row[4].removeprefix("'") for row in rows] == [text.replace("\0", "\ufffd") for text in texts]
    assert "already holds" in outrider(*command, "--output-format", "csv").err
    assert "differs in --output-format" in refusal(*command)


@pytest.mark.parametrize("text", ["=A1", "+A1", "-2+A1", "@SUM(1)", "\t1", "\r1", " \n=A1", "＝A1"])
def test_no_text_becomes_a_formula(text):
    table = CsvFormat([PromptRow(1, None, text, None, columns={text: text})], None, has_choices=True)
    answer = {"text": text, "finish_reason": "stop"}
    written = table.header + table.render(0, json.dumps({"outputs": [answer, answer]}))
    safe = "'" + text
    rows = [[safe, "choice", "answer", "finish_reason"], [safe, "0", safe, "stop"], [safe, "1", safe, "stop"]]
    assert list(csv.reader(io.StringIO(written, newline=""))) == rows


@contextmanager
def files_limited_to(num_bytes):
    """Python ignores SIGXFSZ, so a write past this limit fails part way, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (num_bytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_failed_write_loses_nothing(batch, tmp_path):
    command = (*batch, "--max-num-seqs", 1, "--output")
    outrider(*command, "whole.jsonl")
    whole = (tmp_path / "whole.jsonl").read_text()
    manifest = json.loads((tmp_path / "whole.jsonl.journal").read_text())
    size = len(json.dumps({name: manifest[name] for name in ("format", "format_version", "run")}))
    for limit, message in (
        (size // 2, "cannot start out.jsonl"),
        (size + len(whole) // 2, "1 of 3 prompts are answered"),
    ):
        with files_limited_to(limit):
            status, _, err = outrider(*command, "out.jsonl")
        assert status == 1 and message in err and "File too large" in err
    assert "same command resumes" in err and "Resuming: 1 of 3" in outrider(*command, "out.jsonl").err
    resumed = records((tmp_path / "out.jsonl").read_text())
    assert [record["text"] for record in resumed] == [record["text"] for record in records(whole)]


def test_a_full_standard_output_is_named(batch):
    class Full(io.StringIO):
        def write(self, text):
            raise OSError(errno.ENOSPC, "No space left on device")

    status, _, err = outrider(*batch, out=Full())
    assert status == 1 and "standard output (No space left on device; free some space)" in err


def test_a_later_write_removes_abandoned_temporary_files(tmp_path):
    names = [".old.0123abcd.outrider.bin", ".mine.20240101.json", ".busy.0123abcd.outrider.bin"]
    for name, age in zip(names, (7200, 7200, 0), strict=True):
        (tmp_path / name).touch()
        os.utime(tmp_path / name, (time.time() - age,) * 2)
    with atomic_path(tmp_path / "new") as temporary:
        temporary.touch()
    assert set(os.listdir()) == {*names[1:], "new"}
