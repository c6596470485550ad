"""GGUF files: what llama.cpp's converter writes, every block type, the ways to name a file, and damaged ones."""

import os
import random
import shutil
import struct
import subprocess
import sys
from contextlib import suppress

import pytest
import torch
from safetensors.torch import load_file
from support.commands import outrider, refusal
from support.environment import ROOT
from support.internals import engine_of
from support.kernel_checks import relative_error
from support.mock_hub import serving_hub
from support.scripted import (
    BUSH,
    alone,
    assert_about_as_close_as_int8,
    draft_logits,
    first_logits,
    greedy,
    ids,
    plain,
    random_tokens,
    recording,
    token_ids,
    total,
)
from support.sharded import LAYOUTS
from support.tiny import make_model
from support.tiny_gguf import make_gguf

from outrider import LLM
from outrider.models.checkpoint import Checkpoint
from outrider.models.formats.gguf_model import GgufModel
from outrider.models.gguf_names import choose_file
from outrider.ops.stored import BLOCK_TYPES
from outrider.text.tokenizer import Tokenizer

pytestmark = pytest.mark.usefixtures("no_prior")

SAMPLES = ROOT / "tests" / "samples" / "gguf"
EXPECTED = load_file(SAMPLES / "logits.safetensors")
PROMPT = random_tokens(40, 0, 96)
GGUF_TYPES = [kind for kind in BLOCK_TYPES if not kind.startswith("affine")]


@pytest.fixture(scope="module")
def words(tmp_path_factory):
    """A tokenizer for the samples, which have none."""
    return make_model(tmp_path_factory.mktemp("words"), vocab_size=96)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_gguf(tmp_path_factory.mktemp("gguf") / "tiny-Q4_K_M.gguf", settings={"general.file_type": 15})


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in EXPECTED if "." not in name])
def test_a_converted_model_gives_its_originals_logits(words, name):
    for options, tolerance in (({"dtype": "float32"}, 2e-5), ({}, 2e-2)):  # the default has a float16 KV cache
        llm = plain(SAMPLES / f"{name}.gguf", tokenizer=words, max_model_len=128, **options)
        assert relative_error(first_logits(llm, PROMPT), EXPECTED[name]) < tolerance
    assert llm.info["exact"] and llm.info["weights"] == "F16"


@pytest.mark.slow
@pytest.mark.parametrize("name", [name.removesuffix(".draft") for name in EXPECTED if "." in name])
def test_a_converted_drafter_gives_its_originals_draft_logits(words, name):
    file = SAMPLES / f"{name}.gguf"
    target, drafter = (file, "mtp") if name in EXPECTED else (SAMPLES / "llama3.gguf", file)
    llm = LLM(target, drafter=drafter, tokenizer=words, dtype="float32", num_speculative_tokens=2, max_model_len=128)
    with draft_logits() as rows:
        llm.generate(ids(PROMPT), greedy(4))
    assert relative_error(rows[min(rows, key=lambda key: tuple(map(len, key)))], EXPECTED[f"{name}.draft"]) < 1e-4


@pytest.mark.parametrize("experts", [0, pytest.param(4, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kinds", [*zip(GGUF_TYPES), ("Q4_K", "Q6_K"), ("Q4_K", "Q3_K")], ids="-".join)
def test_every_type_is_close_to_its_decoded_weights_and_bit_identical_under_speculation(tmp_path, kinds, experts):
    file = make_gguf(tmp_path / "model.gguf", kinds, experts=experts)
    reference, prompts = plain(file), [random_tokens(length, length) for length in (5, 70, 21)]
    assert_about_as_close_as_int8(reference, file)
    _, expected = alone(reference, map(ids, prompts), params := [greedy(12, seed=seed) for seed in range(3)])
    llm = LLM(file, drafter=file, speculative_token_tree=BUSH, max_num_batched_tokens=48)
    with recording(llm) as draws:
        results = llm.generate(list(map(ids, prompts)), params)
    assert draws == expected and len(draws) == 36 and total(results, "num_accepted_tokens") > 15


def test_the_file_stays_as_small_as_it_is_and_other_types_are_announced(model, tmp_path, caplog):
    assert engine_of(llm := plain(model)).model.streamed_bytes < model.stat().st_size and not caplog.text
    assert llm.info["weights"] == "Q4_K_M"
    assert plain(model, quantization="int4").info["weights"] == "int4" and "rounds it a second time" in caplog.text
    plain(make_gguf(tmp_path / "small.gguf", ("Q4_K", "Q3_K")))
    assert "no kernel for Q3_K, so those tensors are widened to int8: they take" in caplog.text


def test_a_quantised_draft_model_drafts_for_another_file(model, tmp_path):
    twin = make_gguf(tmp_path / "twin.gguf", settings={"general.name": "the same weights"})
    results = LLM(model, drafter=twin, num_speculative_tokens=3).generate("the sky", greedy(20))
    assert token_ids(results) == token_ids(plain(model).generate("the sky", greedy(20)))
    assert total(results, "num_accepted_tokens") >= 12


@pytest.mark.slow
@pytest.mark.parametrize(("layout", "experts"), [("tensor", 0), ("pipeline", 0), ("tensor", 4)])
def test_the_parallel_layouts_take_it(tmp_path, layout, experts):
    file = make_gguf(tmp_path / "model.gguf", ("Q4_K", "Q5_0"), experts=experts)
    with plain(file, max_model_len=128, **LAYOUTS[layout]) as many:
        assert_about_as_close_as_int8(many, file)


@pytest.mark.slow
def test_the_jobs_take_it(model, tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("".join(f"the sky {index}\n" for index in range(12)))
    head, limit = tmp_path / "head", ("--max-tokens", "8")
    for command in (
        ("extract", model, "--prompts", prompts, "--output", tmp_path / "states", *limit),
        ("train", model, "--prompts", prompts, "--output", head, "--minutes", "0.01", "--max-model-len", "160"),
        ("check", model, "--drafter", head, "--limit", "2", *limit),
    ):
        status, _, err = outrider(*command)
        assert status == 0, err


def test_a_folder_split_parts_and_a_file_without_a_suffix_give_the_same_model(model, tmp_path):
    make_gguf(tmp_path / "split" / "tiny-Q4_K_M.gguf", split_max_tensors=8)
    parts = sorted((tmp_path / "split").iterdir())
    names = [
        model.parent,
        f"{model.parent}:q4_k_m",
        parts[0],
        parts[1],
        tmp_path / "split",
        shutil.copy(model, tmp_path / "blob"),
    ]
    expected = first_logits(plain(model), PROMPT)
    assert len(parts) == 3 and all(torch.equal(first_logits(plain(name), PROMPT), expected) for name in names)
    parts[2].unlink()
    assert parts[2].name in refusal("generate", parts[0], "hi")


@pytest.mark.parametrize(
    ("wanted", "chosen"),
    [
        ("q4_k_m", 0),
        ("Q4_K_XL", 1),
        ("UD-Q4_K_XL", 1),
        ("Q8_0", 2),
        ("BF16", 4),
        ("m-Q4_K_M.gguf", 0),
        ("Q4_K", None),
        ("F16", None),
        (None, None),
    ],
)
def test_a_type_chooses_one_of_a_repositorys_files(wanted, chosen):
    files = ["m-Q4_K_M.gguf", "m-UD-Q4_K_XL.gguf", *(f"Q8_0/m-Q8_0-0000{part}-of-00002.gguf" for part in (1, 2))]
    files += ["m.bf16.gguf", "mmproj-F16.gguf", "README.md"]
    if chosen is None:
        with pytest.raises(ValueError, match="one of Q8_0, Q4_K_M, UD-Q4_K_XL, bf16, as in"):
            choose_file("owner/m", files, wanted)
    else:
        assert choose_file("owner/m", files, wanted) == files[chosen]


@pytest.mark.slow
def test_the_command_downloads_one_file_from_the_hub_and_then_needs_no_network(model, tmp_path):
    make_gguf(tmp_path / "hub/owner/tiny-GGUF/tiny-Q8_0.gguf", ("Q8_0",))
    shutil.copy(model, tmp_path / "hub/owner/tiny-GGUF")
    with serving_hub(tmp_path / "hub") as (address, asked):
        own = {
            "HF_ENDPOINT": address,
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": "0",
            "NO_PROXY": "127.0.0.1",
        }

        def generate(name):
            command = [sys.executable, "-m", "outrider", "generate", name, "Why is the sky blue?", "--max-tokens", "5"]
            return subprocess.run(
                [*command, "--drafter", "ngram"], env=os.environ | own, capture_output=True, text=True
            )

        assert "one of Q4_K_M, Q8_0" in generate("owner/tiny-GGUF").stderr
        first = generate("owner/tiny-GGUF:Q4_K_M")
        assert first.returncode == 0, first.stderr
        assert [path.rpartition("/")[2] for method, path in asked if method == "GET" and "resolve" in path] == [
            model.name
        ]
        asked.clear()
        assert generate(f"owner/tiny-GGUF/{model.name}").stdout == first.stdout and not asked
    assert first.stdout == outrider("generate", model, "Why is the sky blue?", "--max-tokens", "5").out


@pytest.mark.parametrize("name", ["deepseek-coder", "gpt-2", "llama-spm"])
def test_llama_cpps_tokenizer_tests_pass(shared, name):
    file = shared / "fixtures" / "gguf-vocabularies" / f"ggml-vocab-{name}.gguf"
    tokenizer = Tokenizer.load(GgufModel(file).folder)
    texts = file.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    lines = file.with_suffix(".gguf.out").read_text().splitlines()
    assert len(texts) > 40
    for text, line in zip(texts, lines, strict=True):
        assert (tokens := tokenizer.encode(text, add_special_tokens=False)) == list(map(int, line.split()))
        # DeepSeek's own tokenizer decodes its added token "ü" as a lone byte too.
        assert tokenizer.decode(tokens) == text or (name == "deepseek-coder" and "ü" in text)


def test_an_unknown_pre_tokenizer_is_refused_and_tokenizer_is_the_remedy(model, tmp_path):
    file = make_gguf(tmp_path / "new.gguf", settings={"tokenizer.ggml.pre": "novel"})
    assert "unknown pre-tokenizer 'novel'; give the original model's Hub id or folder as tokenizer" in refusal(
        "generate", file, "hi"
    )
    expected = plain(model).generate("the sky", greedy(4))
    for source in (model, make_model(tmp_path / "original")):
        llm = plain(file, tokenizer=source)
        assert token_ids(llm.generate("the sky", greedy(4))) == token_ids(expected)
        assert llm.get_tokenizer().decode(llm.get_tokenizer().encode("the sky")) == "the sky"
    assert "tokenizer './none' is neither a folder" in refusal("generate", model, "hi", "--tokenizer", "./none")


def test_a_template_in_the_file_runs_in_the_sandbox(tmp_path):
    template = "{{ messages.__class__.__mro__[1].__subclasses__() }}"
    llm = plain(make_gguf(tmp_path / "model.gguf", settings={"tokenizer.chat_template": template}))
    with pytest.raises(ValueError, match="unsafe"):
        llm.chat([{"role": "user", "content": "hi"}], greedy(1))


def after(data, name, skipped, replacement):
    at = data.index(name) + len(name) + skipped
    return data[:at] + replacement + data[at + len(replacement) :]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "is not a GGUF file"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1", "git-lfs pointer"),
        (lambda data: data[:300], "end inside its header"),
        (lambda data: data[:-1], "ends at"),
        (lambda data: after(data, b"GGUF", 0, struct.pack(">I", 3)), "little-endian"),
        (lambda data: after(data, b"GGUF", 4, struct.pack("<Q", 2**60)), "tensors, and the limit is"),
        (lambda data: after(data, b"ggml.tokens", 8, struct.pack("<Q", 2**40)), "items in an array, and the limit is"),
        (lambda data: after(data, b"token_embd.weight", 12, struct.pack("<Q", 2**50)), "token_embd.weight ends at"),
        (lambda data: after(data, b"token_embd.weight", 20, struct.pack("<I", 999)), "in type 999"),
        (lambda data: after(data, b"block_count", 4, struct.pack("<I", 2**30)), "claims 1,073,741,824 layers"),
        (lambda data: after(data, b"general.architecture", 12, b"novel"), "the architecture 'novel'"),
    ],
)
def test_a_damaged_file_gets_one_message(model, tmp_path, damage, message):
    (file := tmp_path / "bad.gguf").write_bytes(damage(model.read_bytes()))
    err = refusal("generate", file, "hi")
    assert message in err and str(file) in err and "; " in err and err.count("\n") == 1


@pytest.mark.slow
def test_a_fuzzed_header_opens_or_is_a_value_error(model, tmp_path):
    rng, file, opened = random.Random(0), tmp_path / "fuzzed.gguf", 0
    sources = [path.read_bytes() for path in (model, SAMPLES / "qwen3_5_moe_text.gguf", SAMPLES / "deepseek_v3.gguf")]
    for _ in range(400):
        data = bytearray(rng.choice(sources))
        tensors = range(data.index(b".weight"), data.rindex(b".weight") + 40)
        for _ in range(rng.randint(1, 3)):
            at = rng.choice(rng.choice([range(1200), tensors, range(tensors.stop)]))
            data[at] = rng.choice([0, 1, 255, data[at] ^ 1 << rng.randrange(8)])
        file.write_bytes(data)
        with suppress(ValueError):
            Checkpoint.open(str(file)).fetch_weights()
            opened += 1
    assert 20 < opened < 380


def test_old_and_sparse_headers_are_read_as_llama_cpp_reads_them(tmp_path):
    tokens = GgufModel(make_gguf(tmp_path / "plain.gguf")).file.settings["tokenizer.ggml.tokens"]
    settings = {"llama.rope.scale_linear": 4.0, "tokenizer.ggml.tokens": [*tokens[:-1], "<|eot_id|>"]}
    checkpoint = Checkpoint.open(str(make_gguf(tmp_path / "old.gguf", settings=settings)))
    assert checkpoint.config["rope_parameters"] == {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}
    assert checkpoint.stop_token_ids == (2, 0, 319) and Tokenizer.load(checkpoint.folder).encode("<|eot_id|>") == [319]


def test_side_files_are_chosen_only_by_name():
    files = ["M-Imatrix-Q8_0.gguf", "imatrix.gguf", "eagle3-M-Q8_0.gguf", "mtp-M-Imatrix-Q8_0.gguf"]
    assert [choose_file("owner/m", files, wanted) for wanted in (None, "Q8_0", files[2])] == [
        files[0],
        files[0],
        files[2],
    ]
