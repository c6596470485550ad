"""The prefix cache on disk. Each `LLM` stands for a new process."""

import errno
import logging
import os
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file, save_file
from support.architectures import make_architecture
from support.internals import cache_shape_of, llm_engine_of, scheduler_of
from support.scripted import FEW, alone, greedy, ids, is_idle, plain, random_tokens, recording
from support.tiny import make_model

from outrider import LLM, InputError
from outrider.engine import disk_cache
from outrider.engine.disk_store import OVERHEAD, DiskStore, private_folder
from outrider.llm.llm_engine import SyncClient

pytestmark = pytest.mark.usefixtures("no_prior")

PROMPT = random_tokens(150)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def cold(model):
    return plain(model)


def entries(folder):
    """Newest first."""
    found = [path for path in folder.glob("*/*") if len(path.name) == 64]
    return sorted(found, key=lambda path: -path.stat().st_mtime_ns)


def restarted(model, folder, tokens=PROMPT, cold=None, max_tokens=4, cache_salt=None, **options):
    """The result from a new engine, which is not closed. With `cold`, every logit is compared with that engine's."""
    llm = LLM(model, **{"drafter": "ngram", "kv_cache_dir": folder} | options)
    params = greedy(max_tokens, cache_salt=cache_salt, **FEW)
    with recording(llm) as draws:
        [result] = llm.generate(ids(tokens), params)
    assert is_idle(llm) and (cold is None or draws == alone(cold, [ids(tokens)], [params])[1])
    return result


def test_a_prompt_and_its_answer_are_restored_bit_for_bit(model, cold, tmp_path, monkeypatch):
    first = restarted(model, tmp_path, cold=cold, max_tokens=40)
    assert first.num_cached_tokens == 0
    assert restarted(model, tmp_path, [*PROMPT, *first.outputs[0].token_ids, 7], cold).num_cached_tokens == 176
    monkeypatch.setattr(disk_cache, "_RESTORE_SECONDS", 0)  # one page in each step
    assert restarted(model, tmp_path, PROMPT[:70] + [5] * 30, cold).num_cached_tokens == 64


def test_restores_that_take_several_steps_do_not_evict_each_other(model, tmp_path, monkeypatch):
    prompts = [ids(random_tokens(150, seed)) for seed in range(4)]
    LLM(model, drafter="none", kv_cache_dir=tmp_path).generate(prompts, greedy(1))
    monkeypatch.setattr(disk_cache, "_RESTORE_SECONDS", 0)
    engine = llm_engine_of(llm := LLM(model, drafter="none", kv_cache_dir=tmp_path))
    scheduler_of(llm).pool.num_warm = 4
    generations = {SyncClient(engine): engine.prepare(prompt, greedy(1)) for prompt in prompts}
    for client, generation in generations.items():
        client.submit(generation)
    for client in list(generations) * 20:
        client.poll()
    assert [generation.result().num_cached_tokens for generation in generations.values()] == [144] * 4


@pytest.mark.slow
def test_a_hybrid_resumes_from_a_stored_state_and_stores_one_where_prompts_parted(tmp_path):
    cold, folder = plain(hybrid := make_architecture(tmp_path / "model", "qwen3_5_text")), tmp_path / "kv"
    prompts = [PROMPT, PROMPT, *(PROMPT[:70] + random_tokens(40, seed) for seed in (1, 2))]
    assert [restarted(hybrid, folder, prompt, cold).num_cached_tokens for prompt in prompts] == [0, 128, 0, 64]


def test_a_sliding_window_needs_only_its_last_pages(tmp_path):
    cold = plain(model := make_model(tmp_path / "model", "mistral", sliding_window=20), max_model_len=400)
    options = {"max_num_batched_tokens": 32, "max_model_len": 400}
    options["kv_cache_memory_bytes"] = 12 * cache_shape_of(cold).page_bytes
    assert scheduler_of(LLM(model, drafter="none", **options)).windows is not None
    prompts = [random_tokens(300), random_tokens(300), random_tokens(100)]
    found = [restarted(model, tmp_path / "kv", prompt, cold, **options).num_cached_tokens for prompt in prompts]
    assert found == [0, 288, 96]


def test_entries_are_keyed_by_salt_types_and_weights(model, tmp_path):
    copy, folder = shutil.copytree(model, tmp_path / "copy"), tmp_path / "kv"
    restarted(model, folder)
    assert restarted(copy, folder, drafter="none", max_num_batched_tokens=40).num_cached_tokens == 144
    for options in ({"cache_salt": "other"}, {"quantization": "int8"}, {"dtype": "bfloat16"}):
        assert restarted(model, folder, **options).num_cached_tokens == 0
    weights, before = load_file(path := copy / "model.safetensors"), path.stat()
    weights["model.layers.0.input_layernorm.weight"][3] += 1
    save_file({name: weight.clone() for name, weight in weights.items()}, path, {"format": "pt"})
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert restarted(copy, folder).num_cached_tokens == 0


@pytest.mark.parametrize(
    "damage",
    [
        lambda data, other: data[:-1] + bytes([data[-1] ^ 1]),
        lambda data, other: data[:100],
        lambda data, other: b"",
        lambda data, other: other,
    ],
    ids=["a flipped bit", "cut off", "empty", "another entry"],
)
def test_a_damaged_entry_is_computed_and_stored_again(model, cold, tmp_path, damage):
    restarted(model, tmp_path)
    pages = entries(tmp_path)
    pages[3].write_bytes(damage(pages[3].read_bytes(), pages[4].read_bytes()))
    assert [restarted(model, tmp_path, cold=cold).num_cached_tokens for _ in range(2)] == [48, 144]


def test_the_cap_evicts_the_ends_of_the_least_recently_used_texts(model, cold, tmp_path):
    cap = 22 * (cache_shape_of(cold).page_bytes + OVERHEAD)

    def cached(seed, length=150):
        result = restarted(model, tmp_path, random_tokens(length, seed), kv_cache_dir_bytes=cap)
        assert sum(path.stat().st_size for path in entries(tmp_path)) <= cap
        return result.num_cached_tokens

    assert [cached(seed) for seed in (1, 2, 1, 3, 1)] == [0, 0, 144, 0, 144]
    assert 0 < cached(2) < 144
    assert cached(4, 480) == 0 and 16 * 16 <= cached(4, 480) < 22 * 16  # A text that is too long keeps its start.


def test_the_folder_is_private_and_other_files_are_left_alone(model, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    restarted(model, tmp_path)
    [own] = [path for path in tmp_path.iterdir() if path.is_dir()]
    assert stat.S_IMODE(own.stat().st_mode) == 0o700
    assert {stat.S_IMODE(path.stat().st_mode) for path in own.iterdir()} == {0o600}
    (own / "unfinished").write_text("left by a killed process")
    DiskStore(own, 1).flush()
    assert [path.name for path in own.iterdir()] == ["size"] and (tmp_path / "notes.txt").read_text() == "mine"


def test_writers_share_one_cap_and_readers_see_only_whole_entries(tmp_path):
    folder, cap = private_folder(tmp_path), 30 * (4096 + OVERHEAD)

    def use(first):
        store, found, data = DiskStore(folder, cap), 0, np.empty(4096, np.uint8)
        for number in range(first, first + 60):
            store.write(f"{number:064x}", lambda number=number: np.full(4096, number, np.uint8))
            store.flush()
            for earlier in range(max(number - 3, 0), number + 1):
                if store.read(f"{earlier:064x}", data):
                    assert (data == earlier).all()
                    found += 1
        return found

    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(use, (0, 20, 100)))
    assert 20 <= len(entries(tmp_path)) <= 30


def test_a_full_disk_costs_one_warning_and_no_answer(model, cold, tmp_path, monkeypatch, caplog):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "replace", full)
    with caplog.at_level(logging.WARNING, "outrider"):
        restarted(model, tmp_path, cold=cold)
    assert caplog.text.count("No space left") == 1 and [path.name for path in tmp_path.glob("*/*")] == ["size"]


def test_what_cannot_work_is_refused_by_name(model, tmp_path):
    (tmp_path / "file").touch()
    for options, words in (
        ({"kv_cache_dir": tmp_path / "file"}, "cannot be written"),
        ({"kv_cache_dir": tmp_path, "kv_cache_dir_bytes": 1000}, "no room for one page"),
        ({"kv_cache_dir": tmp_path, "enable_prefix_caching": False}, "needs enable_prefix_caching"),
        ({"kv_cache_dir_bytes": 1 << 30}, "give that too"),
    ):
        with pytest.raises(InputError, match=words):
            LLM(model, **options)


def test_the_first_format_still_opens(tmp_path):
    shutil.copy(Path(__file__).parents[1] / "samples" / "prefix-cache-v1.entry", private_folder(tmp_path) / ("0" * 64))
    data = np.empty(64, np.uint8)
    assert DiskStore(private_folder(tmp_path), 1000).read("0" * 64, data) and data.tolist() == list(range(64))
