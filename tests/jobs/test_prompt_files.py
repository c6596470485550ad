import json
import os
from pathlib import Path

import pytest

from outrider.text import prompt_files
from outrider.text.prompt_files import PromptRow, read_prompts

PROMPTS = ["Où est le café, s’il vous plaît?", 'Say "hi"; twice']
USER = {"role": "user", "content": "Hi"}
ANSWER = {"role": "assistant", "content": "Hello"}
SYSTEM = {"role": "system", "content": "Be brief"}
FIRST, SECOND = PROMPTS[0], '"Say ""hi""; twice"'
FILES = {
    "plain.txt": f"{PROMPTS[0]}\n\n  \n{PROMPTS[1]}",
    "rows.JSONL": "\n\n".join(json.dumps({"Prompt": prompt}, ensure_ascii=False) for prompt in PROMPTS),
    "strings.json": json.dumps(PROMPTS, ensure_ascii=False),
    "wrapped.json": json.dumps({"v": 1, "Data": [{"text": p} for p in PROMPTS]}, indent=1, ensure_ascii=False),
    "comma.csv": f'id,prompt\n1,"{FIRST}"\n,\n\n2,{SECOND}\n',
    "titled.CSV": f"My prompts;\n\n ID ; QUESTION \n1;{FIRST}\n2;{SECOND}\n",
    "title-like-header.csv": f"Prompt;\nid;prompt\n1;{FIRST}\n2;{SECOND}\n",
    "declared.csv": f"sep=^\nid^text\n1^{FIRST}\n2^{SECOND}\n",
    "spaced.csv": f'id, prompt\n1, "{FIRST} "\n2, {SECOND}\n',
    "fenced.json": f"```json\n{json.dumps(PROMPTS)}\n```\n",
    "one-column.csv": f"prompt\n{FIRST}\n{SECOND}\n",
    "joined.tsv": f"id\tprompt\n1\t{FIRST}\nid\tprompt\n2\t{PROMPTS[1]}\n",
    "by-column.json": json.dumps({"prompt": dict(enumerate(PROMPTS))}, ensure_ascii=False),
    "by-label.json": json.dumps({f"q{n}": {"prompt": p} for n, p in enumerate(PROMPTS)}, indent=1, ensure_ascii=False),
    "split.json": json.dumps({"columns": ["prompt"], "data": [[p] for p in PROMPTS]}, ensure_ascii=False),
    "rows.txt": "\n".join(json.dumps({"prompt": prompt}, ensure_ascii=False) for prompt in PROMPTS),
    "phrases.txt": f"Row number;Prompt\n1;{FIRST}\n2;{SECOND}\n",
    "spreadsheet.txt": f"id\tprompt\n1\t{FIRST}\n2\t{SECOND}\n",
}


@pytest.fixture
def read(tmp_path):
    def read(name, content, **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_prompts(tmp_path / name, **options)

    return read


@pytest.mark.parametrize("name", FILES)
def test_formats_in_every_encoding(read, name):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"):
        for ending in ("\n", "\r\n", "\r"):
            rows = read(name, FILES[name].replace("\n", ending).encode(encoding))
            assert [row.text for row in rows] == PROMPTS, (encoding, ending)


@pytest.mark.skipif(not Path("/dev/fd").exists(), reason="needs /dev/fd")
@pytest.mark.parametrize("name", FILES)
def test_pipes(name):
    source, sink = os.pipe()
    with open(sink, "wb") as writer:
        writer.write(FILES[name].encode())
    with open(source, "rb"):
        assert [row.text for row in read_prompts(Path(f"/dev/fd/{source}"))] == PROMPTS


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"turns": ["Hi", "Again"]}, "Hi"),
        ({"instruction": "Add", "input": "1 2", "output": "3", "text": "### Add 1 2 3"}, "Add\n\n1 2"),
        ({"instruction": "Add", "input": ""}, "Add"),
        ({"question": "Who?", "context": "Ann did."}, "Who?\n\nAnn did."),
        ({"url": "/v1/completions", "body": {"model": "m", "prompt": "Hi"}}, "Hi"),
        ({"url": "/v1/chat/completions", "body": {"messages": [USER]}}, [USER]),
        ({"url": "/v1/responses", "body": {"instructions": "Be brief", "input": "Hi"}}, [SYSTEM, USER]),
        ({"prompt": "Hi", "messages": [USER, ANSWER, USER, ANSWER, ANSWER]}, [USER, ANSWER, USER]),
        ({"Messages": [{"Role": "User", "Content": [{"Type": "text", "Text": "Hi"}]}]}, [USER]),
        ({"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]}, [USER]),
        ({"system": "Be brief", "prompt": "Hi"}, [SYSTEM, USER]),
        ({"prompt": [SYSTEM, USER]}, [SYSTEM, USER]),
        ([SYSTEM, USER], [SYSTEM, USER]),
    ],
)
def test_row_shapes(read, row, expected):
    text, messages = (expected, None) if isinstance(expected, str) else (None, expected)
    assert read("a.jsonl", json.dumps(row)) == [PromptRow(1, messages, text, None)]


def test_tool_calls_and_reasoning_are_kept(read):
    call = {"role": "assistant", "content": None, "tool_calls": [{"id": "1"}], "reasoning_content": "hm"}
    [row] = read("a.json", json.dumps({"messages": [USER, call, {"role": "tool", "content": "3"}, ANSWER]}))
    assert [message["role"] for message in row.messages] == ["user", "assistant", "tool"]
    assert (row.messages[1]["tool_calls"], row.messages[1]["reasoning_content"]) == ([{"id": "1"}], "hm")


def test_lines_and_categories(read):
    rows = read("a.csv", 'Title\nprompt,category\n"a\r\nb",math\n\nc,\n')
    assert rows == [PromptRow(3, None, "a\nb", "math"), PromptRow(6, None, "c", None)]
    assert [row.line for row in read("a.json", '{"prompts": [\n"a",\n\n{"text":\n"b"}]}')] == [2, 4]


@pytest.mark.parametrize("first", ["[INST] Hi", "{name} is", "Define token, text, and word", "a\u2028b", "42"])
def test_prose_is_not_mistaken_for_structure(read, first):
    assert [row.text for row in read("a.txt", f"{first}\ntext\nHi, you")] == [first, "text", "Hi, you"]


@pytest.mark.parametrize("name", ["a.txt", "pipe"])
@pytest.mark.parametrize("place", [0, 1, 2])
@pytest.mark.parametrize(
    "line",
    [
        "Define these terms: input, output, prompt",
        "Compare input, output, prompt",
        "Define the words input,output,prompt",
        "Which is longest? input,output,prompt",
        '{"a": 1} is this valid JSON?',
        '{"prompt": "a"} differs how from {"text": "a"}',
        '{"a": 1,} fails why?',
        '["a", "b"]',
    ],
)
def test_a_line_of_a_list_is_one_prompt(read, name, place, line):
    lines = ["Why is the sky blue?", "Name three colours: red, green, blue"]
    lines.insert(place, line)
    assert [row.text for row in read(name, "\n".join(lines))] == lines


@pytest.mark.parametrize(
    ("name", "content", "prompts", "notice"),
    [
        ("a.txt", "Hi\nid,prompt\n1,a", ["Hi", "id,prompt", "1,a"], "If line 2 is a table's header"),
        ("a.csv", "Why?\nHow?\ntext\nHi", ["Hi"], "is skipped (lines 1, 2)"),
        ("a.csv", "id,text\n1,a\nid,text\n2,b", ["a", "b"], "header is skipped (line 3)"),
        ("a.tsv", 'id\ttext\n1\t"a\n2\t5"', ["a\n2\t5"], "joins lines 2 to 3"),
        ("a.json", '{"data": ["a"], "test": ["b"]}', ["a"], "'test' is not read"),
        ("a.json", '{"instruction": "a", "questions": ["b"]}', ["a"], "'questions' is not read"),
    ],
)
def test_no_row_is_dropped_unannounced(read, caplog, name, content, prompts, notice):
    assert [row.text for row in read(name, content)] == prompts
    assert notice in caplog.text


@pytest.mark.parametrize(("name", "delimiter"), [("a.tsv", "\t"), ("a.csv", ",")])
def test_a_cell_may_begin_with_a_quotation(read, name, delimiter):
    content = 'id,prompt\n1,"To be" is from where?\n2,"a ""b""\nc"\n3,"Hi" or "Ho"?'.replace(",", delimiter)
    rows = [(row.line, row.text) for row in read(name, content)]
    assert rows == [(2, '"To be" is from where?'), (3, 'a "b"\nc'), (5, '"Hi" or "Ho"?')]


def test_a_wrappers_fields_are_each_rows_defaults(read):
    other = {"role": "system", "content": "Other"}
    rows = ["Hi", {"prompt": "Hi", "system_prompt": "Other", "max_new_tokens": 3}, {"messages": [other, USER]}]
    found = read("a.json", json.dumps({"system": "Be brief", "max_tokens": 5, "prompts": rows}), keep_fields=True)
    assert [row.messages for row in found] == [[SYSTEM, USER], [other, USER], [other, USER]]
    assert [row.settings["max_tokens"] for row in found] == [5, 3, 5]


@pytest.mark.parametrize(
    ("fields", "settings"),
    [
        ({"max_completion_tokens": 5.0, "stop": "\n", "top_p": float("nan")}, {"max_tokens": 5, "stop": "\n"}),
        ({"logprobs": True, "top_logprobs": 2}, {"logprobs": 2}),
        ({"logprobs": False, "response_format": {"type": "text"}, "seed": None}, {}),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": "array"}}}},
            {"structured_outputs": {"json": {"type": "array"}}},
        ),
        ({"guided_choice": ["a", "b"]}, {"structured_outputs": {"choice": ["a", "b"]}}),
        (
            {"reasoning_effort": "none", "chat_template_kwargs": {"a": 1}},
            {"chat_template_kwargs": {"reasoning_effort": "none", "enable_thinking": False, "a": 1}},
        ),
    ],
)
def test_settings_are_found_wherever_a_row_keeps_them(read, caplog, fields, settings):
    request = {"model": "m", "messages": [USER], **fields}
    rows = [request, {"body": request}, {"params": request}, {"prompt": "Hi", "sampling_params": fields}]
    found = read("a.jsonl", "\n".join(json.dumps({"custom_id": 0, **row}) for row in rows), keep_fields=True)
    assert [(row.ids, row.settings) for row in found] == [({"custom_id": 0}, settings)] * 4
    assert not caplog.text


def test_a_tables_settings_are_typed(read):
    header = "ID;prompt;Max Tokens;temperature;stop;ignore_eos\n"
    first, second = read("a.csv", header + '007;Hi;5;0,5;1;TRUE\n8;Ho;;NaN;["a"];', keep_fields=True)
    assert first.settings == {"max_tokens": 5, "temperature": 0.5, "stop": "1", "ignore_eos": True}
    assert (first.ids, second.settings) == ({"id": "007"}, {"stop": ["a"]})
    with pytest.raises(ValueError, match=r"line 2: 'max_tokens' is '1\.000'"):
        read("a.csv", header + "1;Hi;1.000;;;", keep_fields=True)


def test_a_data_sets_own_fields_are_not_taken_for_settings(read, caplog):
    [row] = read("a.json", '{"prompt": "Hi", "seed": "A page of text", "prediction": "No"}', keep_fields=True)
    assert row.settings == {} and "not applied: seed" in caplog.text


@pytest.mark.parametrize(("text", "encoding"), [("Co słychać?", "cp1250"), ("Привет", "koi8-r"), ("空は青い", "sjis")])
def test_a_named_encoding_is_obeyed(read, caplog, text, encoding):
    assert read("a.csv", f"prompt\n{text}".encode(encoding), encoding=encoding)[0].text == text
    assert not caplog.text
    with pytest.raises(ValueError, match="line 2: is not valid ascii; name its encoding"):
        read("a.csv", f"prompt\n{text}".encode(encoding), encoding="ascii")


def test_unmarked_utf16_without_latin_letters(read):
    assert [row.text for row in read("a.txt", "天空为什么是蓝色的\n你好".encode("utf-16-le"))][1] == "你好"


@pytest.mark.parametrize("text", ["é", "😀", "ab", "a;|", "中\\;é", "∑∫√≈ ±×÷", "Ã©", "charset=cp1252 é"])
def test_valid_utf8_is_never_taken_for_another_encoding(read, caplog, text):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-32"):
        assert [row.text for row in read("a.txt", text.encode(encoding))] == [text]
    assert not caplog.text


@pytest.mark.parametrize("text", [*FILES.values(), "Plain words.\n" * 900 + "café"], ids=range(len(FILES) + 1))
@pytest.mark.parametrize("damage", [b"\xe9", b"\x92s", b"\xc3", b"\x81"])
def test_damaged_utf8_is_never_read_in_silence(read, caplog, text, damage):
    refusal = ""
    try:
        read("a.txt", text.encode() + damage)
    except ValueError as error:
        refusal = str(error)
    assert "as UTF-8" in caplog.text + refusal


def test_a_guessed_encoding_is_named(read, caplog):
    assert read("a.txt", FIRST.encode("cp1252"))[0].text == FIRST
    assert "a.txt is not UTF-8, so it is read as CP1252" in caplog.text and "--encoding" in caplog.text


def test_batch_sampling_fields_get_one_warning(read, caplog):
    bodies = [{"model": "m", "messages": [USER], name: 0} for name in ("temperature", "max_tokens")]
    read("a.jsonl", "\n".join(json.dumps({"body": body}) for body in bodies))
    [record] = caplog.records
    assert record.name == "outrider"
    assert "not applied: max_tokens, temperature." in record.getMessage()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '"a"\n{"prompt": "b"\n{"prompt": "c"}', "line 2: is not valid JSON"),
        ("a.json", '[\n"a",\n"b" "c"]', "line 3: is not valid JSON"),
        ("a.json", '[\n"a",\n7]', "line 3: a row cannot be 7"),
        ("a.json", "[" * 100_000, "line 1: the JSON is nested too deeply"),
        ("a.jsonl", '{"input": "a"}', "line 1: no prompt among the fields"),
        ("a.jsonl", '{"prompt": null}', "line 1: 'prompt' is empty"),
        ("a.jsonl", '{"prompt": ["a", "b"]}', "line 1: 'prompt' is .* not text"),
        ("a.jsonl", '{"prompt": "\\ud83e"}', "line 1: 'prompt' holds a lone surrogate"),
        ("a.jsonl", '{"prompt": "a", "prompt": "b"}', "line 1: 'prompt' appears twice"),
        ("a.jsonl", '{"prompt": "a", "Prompt": "b"}', "line 1: 'prompt' appears twice"),
        ("a.jsonl", '{"question": "a", "text": "b"}', "line 1: both 'question' and 'text'"),
        ("a.jsonl", json.dumps({"messages": [SYSTEM, ANSWER]}), "line 1: 'messages' has no user message"),
        ("a.jsonl", '{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "line 1: .*holds no image"),
        ("a.jsonl", '{"url": "/v1/embeddings", "body": {"input": "a"}}', "line 1: .*/v1/embeddings"),
        ("a.txt", '{"prompt": "a"}\nHi', "line 2: is not valid JSON"),
        ("a.txt", '[{"prompt": "a"} {]', "line 1: is not valid JSON"),
        ("a.txt", "{'prompt': 'a'}\n{'prompt': 'b'}", "line 1: is not valid JSON"),
        ("a.json", '{"prompt": {"system": "a", "user": "b"}}', "line 1: 'prompt' is .* not text"),
        ("a.json", '{"prompt": {"0": "a", "0": "b"}}', "line 1: '0' appears twice"),
        ("a.csv", "id,prompt\n1,a\n2,b, c\n", "line 3: has 3 cell"),
        ("a.csv", "prompt,category\na,x\nb, c,\n", "line 3: has 3 cell"),
        ("a.csv", "prompt,category\na\nb,x\n", "line 2: has 1 cell"),
        ("a.csv", 'id,prompt\n1,"a\n2,b\n', "line 2: a quote is not closed"),
        ("a.csv", "instruction,input\n,a\n", "line 2: 'instruction' is empty"),
        ("a.csv", "prompt,Prompt\na,b\n", "line 1: the column 'prompt' appears twice"),
        ("a.csv", "1,Hi\n2,Ho\n", "line 1: no header"),
        ("a.csv", "code,Hi\ntext,Ho\ncode,Hu\n", "line 1: could be a row or a title"),
        ("a.txt", "prompt\nHi\n", "line 1: 'prompt' could be a header or a prompt"),
        ("a.txt", "é\n".encode() + "é\n".encode("cp1252"), "line 2: is not valid UTF-8"),
        ("a.txt", "Hi\nПривет".encode("cp1251"), "line 2: is not valid UTF-8"),
        ("a.txt", "Hello there\nyou\0 two\n", "line 2: holds the control character"),
        ("a.xlsx", b"PK\x03\x04", "is a workbook"),
        ("a.csv", "prompt\n\n", "holds no prompts"),
        ("a.json", "[]", "holds no prompts"),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_bad_input_names_file_line_cause_and_remedy(read, name, content, message):
    with pytest.raises(ValueError, match=f"{name},? {message}.*; "):
        read(name, content)


def test_missing_file(tmp_path):
    with pytest.raises(ValueError, match=r"absent\.txt cannot be read"):
        read_prompts(tmp_path / "absent.txt")


def test_size_limits(read, monkeypatch):
    assert len(read("a.csv", "id,prompt\n1," + "a" * 1_000_000)[0].text) == 1_000_000
    monkeypatch.setattr(prompt_files, "MAX_FILE_BYTES", 10)
    with pytest.raises(ValueError, match="over the limit of 10 bytes"):
        read("a.txt", "a" * 11)
