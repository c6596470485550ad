"""Any input to our parsers is read correctly, or refused by a ValueError that names the cause and the remedy.

The examples are the same in every run. `OUTRIDER_FUZZ=20 pytest tests/test_fuzz.py` tries 20 times as many, at random.
"""

import csv
import inspect
import io
import json
import lzma
import os
import sys
from contextlib import closing

import pytest
import safetensors.torch
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from support.internals import llm_engine_of
from support.tiny import make_model
from support.tiny_heads import KINDS, make_head

from outrider import LLM, SamplingParams
from outrider.config import MAX_TREE_NODES, vllm
from outrider.config.speculation import fixed_shape
from outrider.drafters.prior import PRIOR_FILE, read_prior
from outrider.errors import InputError
from outrider.jobs.batch_job import Journal
from outrider.models.weights import load_tensor, read_tensor_infos
from outrider.server.api_errors import ApiError
from outrider.server.apis.messages_request import MessagesRequest, MessagesTranslation
from outrider.server.apis.response_store import ResponseStore
from outrider.server.apis.responses_request import ResponsesRequest, ResponsesTranslation
from outrider.server.bodies import parse_body
from outrider.server.media import SafeMessages
from outrider.server.options import ServerOptions
from outrider.server.preparation import RequestPreparer
from outrider.text.prompt_files import read_prompts
from outrider.text.prompt_rows import PROMPT_FIELDS, READ_FIELDS

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_prior")]

EFFORT = int(os.environ.get("OUTRIDER_FUZZ", "0"))
REFUSED = object()


def examples(count):
    return settings(
        max_examples=count * (EFFORT or 1),
        derandomize=not EFFORT,
        database=None,
        deadline=None,
        phases=(Phase.explicit, Phase.generate, Phase.shrink),
        suppress_health_check=list(HealthCheck),
    )


def attempt(call, *arguments, naming="", **keywords):
    try:
        return call(*arguments, **keywords)
    except ValueError as error:
        message = str(error)
        assert naming in message and ("; " in message or " must be " in message), message
        assert "set_int_max_str_digits" not in message
        return REFUSED


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz")


NUMBERS = (0, 1, 2, 3, -1, 16, 64, 320, 2**31, 2**63, 10**12, 10**400, 0.5, 1.0, 1e-320, 1e308)
EXTREMES = st.sampled_from((*NUMBERS, float("nan"), float("inf"), None, True, False, "", " ", "\0", "\ud800", [], {}))


def json_values(words):
    words = st.sampled_from(sorted(words))
    return st.recursive(
        EXTREMES | words,
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner, max_size=3),
        max_leaves=6,
    )


@st.composite
def damaged(draw, sound, pieces):
    """Sound bytes or text, with a few spans replaced."""
    data = draw(sound)
    for _ in range(draw(st.integers(0, 3))):
        start = draw(st.integers(0, len(data)))
        data = data[:start] + draw(pieces) + data[start + draw(st.sampled_from((0, 0, 1, 1, 4, len(data)))) :]
    return data


# Prompt files

ROW_WORDS = {*READ_FIELDS, "Prompt", "data", "role", "content", "from", "value", "user", "assistant", "human", "url"}
ROW_WORDS |= {"type", "image", "image_url", "tool_calls", "tools", "history", "instructions", "Hi"}
ROW_VALUES = json_values(ROW_WORDS)
TURNS = st.lists(
    st.fixed_dictionaries(
        {"role": st.sampled_from(("user", "assistant", "system")), "content": st.just("Hi") | ROW_VALUES}
    ),
    max_size=3,
)
ROWS = st.dictionaries(st.sampled_from(sorted(READ_FIELDS)), st.just("Hi") | TURNS | ROW_VALUES, max_size=3)
SYNTAX = (*"\"',;\t|\n\r{}[]:\\ \0\x1a\ufeffé中", "\r\n", '""', "sep=", "```", "prompt", "text", "id", "9" * 5000, "")
PROMPT = st.text(st.sampled_from("ab \"',;\t|\n{}[]:\\é中😀\u2028\f"), min_size=1).map(str.strip).filter(bool)
SUFFIXES = st.sampled_from((".txt", ".json", ".jsonl", ".csv", ".tsv", ""))
ENCODINGS = st.sampled_from(("utf-8", "utf-8-sig", "utf-16", "utf-32"))


def table(prompts, delimiter):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([("id", "prompt"), *enumerate(prompts)])
    return text.getvalue()


WRITERS = {
    "list.json": json.dumps,
    "wrapped.json": lambda prompts: json.dumps({"v": [1], "data": [{"text": one} for one in prompts]}, indent=1),
    "rows.jsonl": lambda prompts: "\n".join(json.dumps({"prompt": one}, ensure_ascii=False) for one in prompts),
    "commas.csv": lambda prompts: table(prompts, ","),
    "semicolons.csv": lambda prompts: table(prompts, ";"),
    "tabs.tsv": lambda prompts: table(prompts, "\t"),
}
PROMPTS = st.lists(PROMPT, min_size=1, max_size=3)
SOUND_FILES = st.builds(lambda write, prompts: write(prompts), st.sampled_from(list(WRITERS.values())), PROMPTS)


def check_prompt_file(path, content, keep_answers=False):
    path.write_bytes(content)
    rows = attempt(read_prompts, path, keep_answers=keep_answers, naming=path.name)
    if rows is not REFUSED:
        assert rows and [row.line for row in rows] == sorted(row.line for row in rows)
        for row in rows:
            assert row.text.strip().encode() if row.messages is None else row.messages and row.text is None


@examples(100)
@given(PROMPTS, st.sampled_from(list(WRITERS)), ENCODINGS, st.sampled_from(("\n", "\r\n", "\r")))
def test_written_prompts_are_read_back(folder, prompts, name, encoding, ending):
    (folder / name).write_bytes(WRITERS[name](prompts).replace("\n", ending).encode(encoding))
    assert [row.text for row in read_prompts(folder / name)] == prompts


@examples(150)
@given(st.lists(ROWS | TURNS, min_size=1, max_size=2), st.booleans())
def test_rows_of_any_shape(folder, rows, keep_answers):
    check_prompt_file(folder / "rows.jsonl", "\n".join(map(json.dumps, rows)).encode(), keep_answers)


@examples(150)
@given(
    damaged(SOUND_FILES, st.sampled_from(SYNTAX)) | st.lists(st.sampled_from((*SYNTAX, *PROMPT_FIELDS))).map("".join),
    SUFFIXES,
)
def test_prompt_files_of_any_text(folder, text, suffix):
    check_prompt_file(folder / f"text{suffix}", text.encode())


@examples(100)
@given(damaged(st.builds(str.encode, SOUND_FILES, ENCODINGS), st.binary(max_size=4)) | st.binary(), SUFFIXES)
def test_prompt_files_of_any_bytes(folder, content, suffix):
    check_prompt_file(folder / f"bytes{suffix}", content)


def test_a_million_carriage_returns_do_not_take_for_ever(folder):
    (folder / "returns.txt").write_bytes(b"a" + b"\r" * 10**6 + b"b\r\r\nc")
    assert [(row.line, row.text) for row in read_prompts(folder / "returns.txt")] == [
        (1, "a"),
        (10**6 + 1, "b"),
        (10**6 + 2, "c"),
    ]


def test_a_number_too_long_for_python_is_named(folder):
    digits = "9" * 5000
    (folder / "long.jsonl").write_text(f'"Hi"\n{{"prompt": "Hi", "id": {digits}}}')
    with pytest.raises(ValueError, match="line 2: a number has 5,000 digits; shorten it"):
        read_prompts(folder / "long.jsonl")
    with pytest.raises(ValueError, match=r"speculative_config .*5,000 digits"):
        vllm.from_speculative_config(f'{{"prompt_lookup_max": {digits}}}')
    with pytest.raises(ValueError, match="each key of logit_bias must be"):
        SamplingParams(logit_bias={digits: 1})


@pytest.mark.parametrize("row", ['{"prompt": "Hi", "category": %s}', '{"prompt": %s}', '{"Text": %s, "text": [%s]}'])
def test_nesting_near_the_recursion_limit(folder, row):
    limit = sys.getrecursionlimit() - len(inspect.stack(0))
    for depth in range(limit - 30, limit):
        check_prompt_file(folder / "deep.jsonl", row.replace("%s", "[" * depth + "]" * depth).encode())


# Trees and speculative_config


@st.composite
def trees(draw):
    paths = [()]
    for _ in range(draw(st.integers(1, 6))):
        paths.append((*draw(st.sampled_from(paths)), draw(st.integers(0, 3))))
    return draw(st.permutations(sorted(set(paths[1:]))))


TREE_SYNTAX = (*"[](){},:-+*.'\"\\#\n\0 01j", "", "True", "1e999", "9" * 400 + "+1j", "0x" + "f" * 4000, "(" * 300)


def check_shape(shape):
    assert 1 <= len(set(shape)) == len(shape) <= MAX_TREE_NODES
    for index, path in enumerate(shape):
        assert path[:-1] in ((), *shape[:index]) and type(path[-1]) is int and path[-1] >= 0
    json.dumps(shape)  # as a batch's journal does


@examples(50)
@given(trees(), st.sampled_from((list, repr, json.dumps)))
def test_written_trees_are_read_back(paths, spell):
    shape = fixed_shape(None, spell(paths))
    check_shape(shape)
    assert set(shape) == set(paths)


@examples(200)
@given(damaged(trees().map(repr), st.sampled_from(TREE_SYNTAX)) | json_values({"0", "[(0,)]"}))
def test_trees_of_any_text(tree):
    shape = attempt(fixed_shape, None, tree, naming="speculative_token_tree")
    if shape is not REFUSED and tree is not None:
        check_shape(shape)


@pytest.mark.parametrize(
    "tree", [f"[({'9' * 400}+1j,)]", f"[(0x{'f' * 4000},)]", "[(0,), {0, 1}]", f"[{'(0,),' * 10**5}]"], ids=len
)
def test_only_a_short_text_of_whole_numbers_is_parsed_as_a_tree(tree):
    with pytest.raises(ValueError, match="must be a list of rank paths"):
        fixed_shape(None, tree)


def test_a_tree_may_hold_comments():
    assert fixed_shape(None, "[[0],  # the first choice\n [0, 0]]") == ((0,), (0, 0))


def test_the_longest_chain_can_be_written_out():
    chain = fixed_shape(MAX_TREE_NODES, None)
    assert fixed_shape(None, repr(list(chain))) == chain


METHODS = ("ngram", "suffix", "lookup", "eagle3", "draft_model", "mtp", "deepseek_mtp", "medusa")
CONFIG_KEYS = (*vllm._TRANSLATED_KEYS, "draft_tensor_parallel_size", "rejection_sample_method", "prompt-lookup-max")


@examples(150)
@given(
    st.sampled_from(METHODS),
    st.dictionaries(st.sampled_from(CONFIG_KEYS), EXTREMES | json_values({*METHODS, "..", "[(0,)]"}), max_size=3),
    st.data(),
)
def test_speculative_configs(method, changes, data):
    config = {"method": method, "num_speculative_tokens": 1} | changes
    speculation = attempt(vllm.from_speculative_config, config, naming="speculative_")
    assert attempt(vllm.from_speculative_config, json.dumps(config)) == speculation
    if speculation is not REFUSED:
        assert len(speculation.drafters) == 1 and 1 <= speculation.prompt_lookup_min <= speculation.prompt_lookup_max
    text = data.draw(damaged(st.just(json.dumps(config)), st.sampled_from(SYNTAX)))
    attempt(vllm.from_speculative_config, text, naming="speculative_")


# Drafter configs

ROPE_KEYS = (
    *("factor", "rope_theta", "original_max_position_embeddings", "low_freq_factor", "high_freq_factor"),
    *("beta_slow", "beta_fast", "attention_factor", "mscale", "mscale_all_dim", "truncate"),
)
HEAD_KEYS = (
    *("architectures", "model_type", "speculators_model_type", "speculators_config", "transformer_layer_config"),
    *("vocab_size", "draft_vocab_size", "hidden_size", "target_hidden_size", "intermediate_size", "head_dim"),
    *("num_hidden_layers", "num_target_layers", "num_attention_heads", "num_key_value_heads", "rms_norm_eps"),
    *("max_position_embeddings", "rope_theta", "rope_scaling", "layer_types", "sliding_window", "logit_scale"),
    *("eagle_config", "eagle_aux_hidden_state_layer_ids", "target_layer_ids", "bias", "fc_norm", "norm_output"),
    *("dflash_config", "block_size", "mask_token_id", "sample_from_anchor", "is_causal", "use_swa", "swa_window_size"),
    *("eos_token_id", "dtype", "hidden_act", "quantization_config", "verifier", "layer_ids"),
)
SOUND_ROPE = {"factor": 2, "original_max_position_embeddings": 64, "low_freq_factor": 1, "high_freq_factor": 4}
ROPES = st.builds(
    lambda kind, changes: {"rope_scaling": {"rope_type": kind, **SOUND_ROPE, **changes}},
    st.sampled_from(("linear", "llama3", "yarn")),
    st.dictionaries(st.sampled_from(ROPE_KEYS), st.sampled_from(NUMBERS), max_size=2),
)
WINDOWS = st.builds(
    lambda size, depth: {"sliding_window": size, "layer_types": ["sliding_attention"] * depth},
    st.sampled_from(NUMBERS),
    st.integers(1, 2),
)
HEAD_VALUES = EXTREMES | json_values({*HEAD_KEYS, "eagle3", "dflash", "qwen2", "sliding_attention"})
HEAD_CHANGES = st.dictionaries(st.sampled_from(HEAD_KEYS), HEAD_VALUES, min_size=1, max_size=2) | ROPES | WINDOWS


def tokens_with(model, drafter, **options):
    with LLM(model, drafter=drafter, max_model_len=64, kv_cache_memory_bytes=1 << 20, **options) as llm:
        [result] = llm.generate("the sky", SamplingParams(temperature=0, max_tokens=5, ignore_eos=True))
    return result.outputs[0].token_ids


@pytest.fixture(scope="module")
def try_head(folder):
    """Whether a head with these changes to its config is accepted. It must then run, and leave the text alone."""
    model = make_model(folder / "model")
    expected = tokens_with(model, "none")
    configs = {kind: json.loads((make_head(folder / kind, kind, model) / "config.json").read_text()) for kind in KINDS}

    def try_head(kind, changes):
        (folder / kind / "config.json").write_text(json.dumps(configs[kind] | changes))
        tokens = attempt(tokens_with, model, folder / kind, num_speculative_tokens=2, naming=f"drafter '{folder}")
        assert tokens in (REFUSED, expected)
        return tokens is not REFUSED

    return try_head


@examples(120)
@given(st.sampled_from(KINDS), HEAD_CHANGES)
def test_head_configs(try_head, kind, changes):
    try_head(kind, changes)


@pytest.mark.parametrize("kind", KINDS)
def test_the_heads_are_sound_before_they_are_changed(try_head, kind):
    assert try_head(kind, {})


@pytest.mark.parametrize(
    "changes",
    [
        {"num_hidden_layers": 10**12},
        {"max_position_embeddings": 10**400, "rope_scaling": {"rope_type": "linear", "factor": 2}},
        {"rope_scaling": {"rope_type": "linear", "factor": 1e308}},
        {"rope_scaling": {"rope_type": "llama3", **SOUND_ROPE, "original_max_position_embeddings": 2**70}},
        {"rope_scaling": {"rope_type": "yarn", **SOUND_ROPE, "beta_slow": 1e-320}},
        {"rope_scaling": {"rope_type": "yarn", **SOUND_ROPE, "beta_fast": 1e308}},
    ],
)
def test_numbers_that_would_overflow_are_refused(try_head, changes):
    assert not try_head("eagle3", changes)


# The items and blocks of agents' requests, which the OpenAPI description leaves open

TEXT_PART = {"type": "text", "text": "a"}
FUNCTION = {"type": "function", "name": "f", "parameters": {"type": "object"}, "strict": True}
RESPONSES_BODY = {
    "input": [
        {"role": "user", "content": [TEXT_PART]},
        {"type": "additional_tools", "tools": [FUNCTION]},
        {"type": "reasoning", "summary": [TEXT_PART], "content": None, "encrypted_content": "outrider:YQ=="},
        {"type": "function_call", "call_id": "c", "name": "f", "namespace": "n", "arguments": "{}"},
        {"type": "custom_tool_call", "call_id": "d", "name": "g", "input": "a"},
        {"type": "function_call_output", "call_id": "c", "output": "a"},
    ],
    "tools": [
        {"type": "namespace", "name": "n", "description": "a", "tools": [FUNCTION]},
        {"type": "custom", "name": "g", "format": {"definition": "a"}},
    ],
    "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [FUNCTION]},
}
DOCUMENT = {"type": "document", "title": "a", "source": {"type": "content", "content": [TEXT_PART]}}
TOOL_USE = {"type": "tool_use", "id": "c", "name": "f", "input": {"a": 1}}
MESSAGES_BODY = {
    "max_tokens": 1,
    "system": [TEXT_PART],
    "messages": [
        {"role": "user", "content": [DOCUMENT]},
        {
            "role": "assistant",
            "content": [{"type": "thinking", "thinking": "", "signature": "outrider:YQ=="}, TOOL_USE],
        },
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": [TEXT_PART]}]},
    ],
    "tools": [{"name": "f", "input_schema": {"type": "object"}, "input_examples": [{}]}],
}
API_VALUES = json_values(
    {"type", "image", "input_image", "item_reference", "namespace", "assistant", "outrider:é", "id"}
)


@st.composite
def changed(draw, value):
    """The value with one of its parts, at any depth, replaced."""
    if not isinstance(value, list | dict) or not value or draw(st.integers(0, 9)) == 9:
        return draw(API_VALUES)
    key = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    copy = value.copy()
    copy[key] = draw(changed(value[key]))
    return copy


@pytest.fixture(scope="module")
def try_body(folder):
    """Whether a body is accepted. The server makes a 4xx of both kinds of error that are caught here."""
    with LLM(make_model(folder / "served", max_position_embeddings=4096), drafter="none") as llm:
        preparer = RequestPreparer(llm_engine_of(llm), ServerOptions(names=("m",)))

        def try_body(kind, fields):
            try:
                body = parse_body(json.dumps(fields).encode(), kind)
                if kind is ResponsesRequest:
                    chat = ResponsesTranslation(body, ResponseStore(0), 1).chat
                else:
                    chat = MessagesTranslation(body, thinks_by_default=False).chat
                return bool(preparer.chat(chat, SafeMessages(chat.messages).messages, lambda: None))
            except (ApiError, InputError):
                return False

        assert try_body(ResponsesRequest, RESPONSES_BODY) and try_body(MessagesRequest, MESSAGES_BODY)
        yield try_body


@examples(100)
@given(changed(RESPONSES_BODY), changed(MESSAGES_BODY))
def test_agents_requests_of_any_shape(try_body, responses_body, messages_body):
    try_body(ResponsesRequest, responses_body)
    try_body(MessagesRequest, messages_body)


# Stored files

TENSORS = {"a": torch.arange(6.0).view(2, 3), "b": torch.arange(6, dtype=torch.int32), "c": torch.zeros(0, 2)}
STORED = safetensors.torch.save(TENSORS)
HEADER_END = 8 + int.from_bytes(STORED[:8], "little")
OFFSETS = st.sampled_from((24, 48, *NUMBERS))


def with_entry(name, key, value):
    header = json.loads(STORED[8:HEADER_END])
    header[name][key] = value
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + STORED[HEADER_END:]


CHANGED_HEADERS = st.builds(
    with_entry,
    st.sampled_from(list(TENSORS)),
    st.sampled_from(("dtype", "shape", "data_offsets")),
    st.lists(OFFSETS, min_size=2, max_size=2) | json_values({"F32", "I32", "U8"}),
)


@examples(150)
@given(CHANGED_HEADERS | damaged(st.just(STORED), st.binary(max_size=2)))
def test_safetensors_files_are_read_as_the_library_reads_them(folder, content):
    path = folder / "model.safetensors"
    path.write_bytes(content)
    if (infos := attempt(read_tensor_infos, path, naming=path.name)) is not REFUSED:
        theirs = dict(safetensors.deserialize(content))
        assert {name: list(info.shape) for name, info in infos.items()} == {k: v["shape"] for k, v in theirs.items()}
        for name in (name for name, info in infos.items() if info.num_bytes):
            assert load_tensor(name, infos[name]).flatten().view(torch.uint8).numpy().tobytes() == theirs[name]["data"]


@pytest.mark.parametrize("offsets", [[0, 24], [10**400, 0.5]], ids=["overlap", "overflow"])
def test_impossible_offsets_are_refused(folder, offsets):
    (path := folder / "model.safetensors").write_bytes(with_entry("b", "data_offsets", offsets))
    assert attempt(read_tensor_infos, path, naming=path.name) is REFUSED


PRIORS = st.fixed_dictionaries({"format_version": st.just(1) | EXTREMES, "texts": json_values({"the sky", "is"})})


@examples(60)
@given(PRIORS, st.data())
def test_phrase_priors(folder, content, data):
    packed = lzma.compress(json.dumps(content).encode(), preset=0)
    (folder / PRIOR_FILE).write_bytes(data.draw(st.just(packed) | damaged(st.just(packed), st.binary(max_size=2))))
    if (prior := attempt(read_prior, str(folder), naming=PRIOR_FILE)) is not REFUSED:
        assert prior.texts == content["texts"]


@pytest.mark.parametrize("texts", ['"the sky"', "[1]", '["\\ud800"]', "[" * 10**5, f'["{"a" * 10**6}"]'], ids=len)
def test_a_prior_that_is_not_a_modest_list_of_texts_is_refused(folder, monkeypatch, texts):
    monkeypatch.setattr("outrider.drafters.prior._MAX_BYTES", 10**6)
    (folder / PRIOR_FILE).write_bytes(lzma.compress(f'{{"format_version": 1, "texts": {texts}}}'.encode(), preset=0))
    assert attempt(read_prior, str(folder), naming=PRIOR_FILE) is REFUSED


@examples(60)
@given(st.data())
def test_a_damaged_journal_is_refused_untouched_or_gives_each_line_once(folder, data):
    output, path = folder / "out.jsonl", folder / "out.jsonl.journal"
    lines = {index: json.dumps({"index": index, "text": "Hi"}) + "\n" for index in range(3)}
    for stale in (output, path):
        stale.unlink(missing_ok=True)
    with closing(Journal(output, {"--seed": 1}, 3, overwrite=False)) as journal:
        journal.add({index: lines[index] for index in (2, 0)})
    stray = st.builds(lambda index: f"\n{json.dumps({'index': index})}\n".encode(), EXTREMES)
    path.write_bytes(content := data.draw(damaged(st.just(path.read_bytes()), st.binary(max_size=2) | stray)))
    journal = attempt(Journal, output, {"--seed": 1}, 3, overwrite=False, naming=output.name)
    if journal is REFUSED:
        assert path.read_bytes() == content
        return
    with closing(journal):
        journal.add({index: line for index, line in lines.items() if index not in journal.done})
        journal.finish()
    assert [str(json.loads(line)["index"]) for line in output.read_bytes().split(b"\n")[:-1]] == ["0", "1", "2"]


def test_false_is_not_the_index_of_an_answer(tmp_path):
    with closing(Journal(tmp_path / "out", {}, 2, overwrite=False)) as journal:
        journal.add({0: '{"index": false}\n', 1: '{"index": 1}\n'})
    with closing(Journal(tmp_path / "out", {}, 2, overwrite=False)) as journal:
        assert list(journal.done) == [1]
