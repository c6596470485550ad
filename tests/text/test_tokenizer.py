import json
import pickle
import shutil
import subprocess
import sys
import threading
import time

import pytest
from support.tiny_tokenizer import PLAIN_TEMPLATE, write_sentencepiece

from outrider.text.conversation import encode_conversation
from outrider.text.tokenizer import Tokenizer, TooLong

TEXTS = ["Why is the sky blue?", "  two  spaces\n\ttab 12345", "ő 鬱x 🦉🦉", "<s>a</s> <|im_end|> b", ""]
CHAT = [
    {"role": "system", "content": "Be <brief> & clear."},
    {"role": "user", "content": "Où est 🦉?"},
    {"role": "assistant", "content": " It is ", "reasoning": "hm", "name": None},
]


def chat_ids(tokenizer, messages, **options):
    return encode_conversation(tokenizer, messages, **options)[0]


def reference(folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("OUTRIDER_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def folder(tmp_path):
    return write_sentencepiece(tmp_path / "model")


def assert_same_as_transformers(folder):
    theirs = reference(folder)
    first, cached = Tokenizer.load(folder), Tokenizer.load(folder)
    assert first.fingerprint == cached.fingerprint
    for ours in (first, cached):
        assert (ours.eos_token_id, ours.vocab_size) == (theirs.eos_token_id, len(theirs))
        assert ours.encode_batch(TEXTS) == [theirs.encode(text, add_special_tokens=False) for text in TEXTS]
        for text in TEXTS:
            ids = ours.encode(text)
            assert ids == theirs.encode(text)
            for skip in (True, False):
                assert ours.decode(ids, skip_special_tokens=skip) == theirs.decode(ids, skip_special_tokens=skip)
        assert chat_ids(ours, CHAT) == theirs.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]


def test_smollm_matches_transformers(smol_folder):
    assert_same_as_transformers(smol_folder)


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"legacy": True},
        {"split_special_tokens": True},
        {"tokenizer_class": "PreTrainedTokenizerFast"},
        {"tokenizer_class": "CodeLlamaTokenizer"},
        {"tokenizer_class": None},
        {"chat_template": [{"name": "default", "template": PLAIN_TEMPLATE}, {"name": "other", "template": "x"}]},
    ],
    ids=str,
)
def test_sentencepiece_matches_transformers(tmp_path, config):
    assert_same_as_transformers(write_sentencepiece(tmp_path / "model", **config))


@pytest.mark.parametrize("model_type", ["mistral", "qwen2", "qwen3"])
def test_model_type_picks_the_class_as_in_transformers(folder, model_type):
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    assert_same_as_transformers(folder)


def test_tokenizer_without_a_pipeline_stays_on_transformers(tmp_path, cache):
    config = {"tokenizer_class": "ByT5Tokenizer", "chat_template": PLAIN_TEMPLATE}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    assert_same_as_transformers(tmp_path)
    assert not cache.exists()


def test_remote_code_needs_consent_every_time(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    write_sentencepiece(folder, tokenizer_class="Loud", auto_map={"AutoTokenizer": [None, "loud.Loud"]})
    (folder / "config.json").write_text('{"model_type": "loud"}')
    (folder / "loud.py").write_text(
        "from transformers import TokenizersBackend\n"
        "class Loud(TokenizersBackend):\n"
        "    def decode(self, *args, **kwargs):\n"
        "        return super().decode(*args, **kwargs).upper()\n"
    )
    tokenizer = Tokenizer.load(folder, trust_remote_code=True)
    assert tokenizer.decode(tokenizer.encode("hi")) == "HI"
    with pytest.raises(ValueError, match="set trust_remote_code"):
        Tokenizer.load(folder)


@pytest.mark.slow
def test_second_load_imports_no_transformers(folder):
    expected = chat_ids(Tokenizer.load(folder), CHAT)
    script = (
        "import sys; from outrider.text.tokenizer import Tokenizer\n"
        "from outrider.text.conversation import encode_conversation\n"
        f"assert encode_conversation(Tokenizer.load(sys.argv[1]), {CHAT!a})[0] == {expected}\n"
        "assert not {'transformers', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, folder], check=True)


@pytest.mark.parametrize(
    "damage", [lambda data: data[:900], lambda data: data.replace(b'"a":', b'"z":'), lambda _: b""]
)
def test_damaged_cache_is_rebuilt(folder, cache, damage):
    expected = Tokenizer.load(folder).encode("a bat")
    [entry] = (cache / "tokenizers").iterdir()
    intact = entry.read_bytes()
    assert damage(intact) != intact
    entry.write_bytes(damage(intact))
    assert Tokenizer.load(folder).encode("a bat") == expected
    assert entry.read_bytes() == intact


def test_cache_that_cannot_be_written_is_tolerated(folder, cache):
    cache.write_text("a file, so no folder can be made here")
    assert Tokenizer.load(folder).eos_token_id == 2


def test_fingerprint_follows_the_tokenisation_and_cache_follows_the_files(folder, tmp_path):
    before = Tokenizer.load(folder)
    (folder / "chat_template.jinja").write_text("{{ 'hi' }}")
    after = Tokenizer.load(folder)
    assert after.decode(chat_ids(after, CHAT)) == "hi"
    assert after.fingerprint == before.fingerprint
    assert Tokenizer.load(shutil.copytree(folder, tmp_path / "copy")).fingerprint == before.fingerprint
    for change in ({"split_special_tokens": True}, {"pad_token": "<pad>"}):
        assert Tokenizer.load(write_sentencepiece(folder, **change)).fingerprint != before.fingerprint


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokenizer.json", None, "has no tokenizer"),
        ("tokenizer.json", '{"version": "1.0", "mod', "tokenizer.json is damaged"),
        ("tokenizer.json", "{}", "cannot load the tokenizer"),
        ("tokenizer_config.json", "[]", "tokenizer_config.json is damaged"),
    ],
)
def test_bad_files_name_cause_and_remedy(folder, name, content, message):
    (folder / name).unlink()
    if content:
        (folder / name).write_text(content)
    with pytest.raises(ValueError, match=f"{message}.*download the model again"):
        Tokenizer.load(folder)


def test_files_that_the_class_does_not_read_are_not_a_vocabulary(folder):
    (folder / "tokenizer.json").rename(folder / "vocab.bak")
    with pytest.raises(ValueError, match="no vocabulary"):
        Tokenizer.load(folder)


TEMPLATES = [
    PLAIN_TEMPLATE,
    "{% for m in messages %}{{ m.content | trim }}|{% endfor %}",
    "{% for m in messages %}\n  {% if loop.first %}{% continue %}{% endif %}\n{{ m.content }}\n"
    "{% if loop.index > 2 %}{% break %}{% endif %}{% endfor %}\n",
    "{% set x = 1 %}{% for m in messages %}{% generation %}{% set x = 2 %}{{ m.content }}{% endgeneration %}{{ x }}"
    "{% endfor %}",
    "{{ tools | tojson }}{{ tools | tojson(indent=2, sort_keys=true) }}{{ documents is none }}{{ mood }}"
    "{{ messages[-1].content }}",
    "{{ strftime_now('%Y') }}{{ add_generation_prompt }}{{ messages[2].reasoning_content }}{{ messages[2].thinking }}"
    "{{ 'name' in messages[2] }}{{ messages[-1].content }}",
    "{% set ns = namespace(n=0) %}{% for m in messages %}{% set ns.n = ns.n + 1 %}{% endfor %}{{ dict(n=ns.n) }}"
    "{{ dict.fromkeys('ab') }}{{ messages[-1].content }}",
]


@pytest.mark.parametrize("template", TEMPLATES)
def test_templates_render_as_in_transformers(folder, template):
    ours, theirs = Tokenizer.load(folder), reference(folder)
    variables = {"tools": [{"z": "<é>", "a": 1}], "mood": "calm"}
    for start, resume in ((True, False), (False, False), (False, True)):
        options = {"chat_template": template, "add_generation_prompt": start, "continue_final_message": resume}
        expected = theirs.apply_chat_template(CHAT, **options, **variables)["input_ids"]
        assert chat_ids(ours, CHAT, **options, chat_template_kwargs=variables) == expected


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ namespace(_hidden=1) }}", "unsafe"),
        ("{% if %}", "chat template failed"),
        ("chatml.jinja", "not a Jinja template"),
    ],
)
def test_bad_templates_are_refused(folder, template, message):
    with pytest.raises(ValueError, match=message):
        chat_ids(Tokenizer.load(folder), CHAT, chat_template=template)


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ([], "at least one message"),
        ("hi", "must be a list"),
        (["hi"], r"messages\[0\] must be an object"),
        ([{"content": "hi"}], r"messages\[0\].role is missing"),
        ([{"role": "usr", "content": "hi"}], "'usr'"),
        ([{"role": "user", "content": None}], r"messages\[0\].content is missing or null"),
        ([{"role": "user", "content": 3}], "must be a string"),
        ([{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}], "image_url"),
    ],
)
def test_bad_messages_are_named(folder, messages, message):
    with pytest.raises(ValueError, match=message):
        chat_ids(Tokenizer.load(folder), messages)


def test_openai_messages_get_one_bos(folder):
    tokenizer = Tokenizer.load(folder)
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    call = {"role": "assistant", "content": None, "tool_calls": [{"id": "1"}]}
    ids = chat_ids(tokenizer, [{"role": "user", "content": parts}, call])
    assert tokenizer.decode(ids, skip_special_tokens=False) == "<s>[user] a\nb</s>[assistant] </s>"


def test_missing_template_names_the_remedy(folder):
    tokenizer = Tokenizer.load(write_sentencepiece(folder, chat_template=None))
    assert not tokenizer.has_chat_template
    with pytest.raises(ValueError, match=r"no chat template.*--raw"):
        chat_ids(tokenizer, CHAT)


def test_surrogates_are_refused_and_unknown_ids_are_silent(folder):
    tokenizer = Tokenizer.load(folder)
    with pytest.raises(ValueError, match="U\\+DC80"):
        tokenizer.encode("a\udc80")
    with pytest.raises(ValueError, match="lone surrogate"):
        tokenizer.encode_batch(["a", "\udc80"])
    assert tokenizer.decode([*tokenizer.encode("hi"), tokenizer.vocab_size, 2**40]) == "hi"


def test_encode_batch_lets_other_threads_run(folder):
    worker = threading.Thread(target=Tokenizer.load(folder).encode_batch, args=(["hi a bat " * 400] * 200,))
    ticks = 0
    worker.start()
    while worker.is_alive():
        time.sleep(0.0005)
        ticks += 1
    assert ticks > 10


@pytest.mark.parametrize("unit", ["a b ", "🦉", " "])
def test_text_over_a_limit_is_refused_without_tokenizing_all_of_it(folder, unit, monkeypatch):
    tokenizer, lengths = Tokenizer.load(folder), []
    ids = tokenizer.encode(text := unit * 20_000)
    monkeypatch.setattr("outrider.text.tokenizer._BYTES_PER_TOKEN", 0)  # so that text which fits is counted first too
    monkeypatch.setattr("outrider.text.tokenizer._PART", 4999)
    assert tokenizer.encode(text, limit=len(ids)) == ids
    with pytest.raises(TooLong, match=f"at least {len(ids)} tokens.*maximum context length is {len(ids) - 1} tokens"):
        tokenizer.encode(text, limit=len(ids) - 1)
    real = tokenizer._encode
    monkeypatch.setattr(tokenizer, "_encode", lambda part, add: lengths.append(len(part)) or real(part, add))
    with pytest.raises(TooLong) as raised:
        tokenizer.encode(text * 100, limit=len(ids))
    assert sum(lengths) < 1.5 * len(text) and pickle.loads(pickle.dumps(raised.value)).num_tokens > len(ids)
