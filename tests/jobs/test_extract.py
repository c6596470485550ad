"""`outrider extract`: its layout, its loss masks, and what happens when a run goes wrong."""

import errno
import fcntl
import json
import os
import threading
import weakref
from collections import Counter

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support.commands import outrider, press_ctrl_c, refusal, user
from support.comparison import load_reference, reference_states
from support.extraction import ROWS, assistant, contents, shard, table_of
from support.internals import tokenizer_of
from support.scripted import greedy, ids, plain
from support.tiny import CHAT_TEMPLATE, make_model

from outrider.engine.request import HiddenStates
from outrider.jobs import extract_folder as shards
from outrider.jobs import extract_job as job
from outrider.jobs.extract_folder import ExtractFolder
from outrider.jobs.loss_mask import answer_mask
from outrider.llm.input_processor import InputProcessor
from outrider.models.checkpoint import Checkpoint
from outrider.models.decoder import Decoder
from outrider.text.conversation import encode_conversation
from outrider.text.prompt_files import read_prompts
from outrider.text.tokenizer import Tokenizer

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_prior")]

END = "<|im_end|>"
LAYERS = [2, 4, 5, 8]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"), num_hidden_layers=8)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def command(model, tmp_path, out):
    def build(*flags, rows=ROWS, model=model):
        (prompts := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return "extract", model, "--prompts", prompts, "--output", out, "--max-tokens", 20, *flags

    return build


def manifest(folder):
    return json.loads((folder / "extraction.json").read_text())


def inodes(folder):
    return {path.name: path.stat().st_ino for path in folder.glob("hidden_states/*")}


def answers(tokens, mask):
    return [token for token, kept in zip(tokens, mask, strict=True) if kept]


def answer_text(tokenizer, tokens, mask):
    return tokenizer.decode(answers(tokens, mask), skip_special_tokens=False)


def test_every_row_has_its_tokens_mask_and_states(model, command, out):
    status, stdout, err = outrider(*command("--max-num-batched-tokens", 16))
    assert (status, stdout) == (0, "") and "layers 2,4,5,8, 1,024 bytes a token" in err
    rows, reference, llm = table_of(out).to_pylist(), load_reference(model), plain(model)
    for index, row in enumerate(rows):
        tensors = load_file(shard(out, index))
        assert tensors["token_ids"].tolist() == row["input_ids"] and row["seq_len"] == len(row["input_ids"])
        expected = reference_states(reference, row["input_ids"], LAYERS)
        torch.testing.assert_close(tensors["hidden_states"], expected, atol=2e-3, rtol=1e-3)
    texts = [answer_text(tokenizer_of(llm), row["input_ids"], row["loss_mask"]) for row in rows[::2]]
    assert texts == [f"Hello there{END}That is it{END}", f"Because{END}", f"Two{END}"]
    for index in (1, 3):
        [result] = llm.chat([user(ROWS[index]["prompt"])], greedy(20, ignore_eos=False))
        prompt, generated = result.prompt_token_ids, result.outputs[0].token_ids
        assert rows[index]["input_ids"] == prompt + generated
        assert rows[index]["loss_mask"] == [0] * len(prompt) + [1] * len(generated)
    counts = Counter(token for row in rows for token in answers(row["input_ids"], row["loss_mask"]))
    assert torch.load(out / "token_freq.pt") == counts
    stated = manifest(out)
    assert (stated["format_version"], stated["layer_ids"], stated["complete"]) == (1, LAYERS, True)
    assert "before the final norm" in stated["last_slot"] and stated["num_answer_tokens"] == counts.total()


def test_the_layout_is_the_fixtures(shared, command, out):
    sample, target = shared / "fixtures/hidden-states-sample", shared / "fixtures/target-llama"
    assert outrider(*command(model=target)).status == 0
    assert table_of(out).schema.equals(table_of(sample).schema, check_metadata=True)
    for name in ("state.json", "dataset_info.json"):
        ours, theirs = (json.loads((folder / name).read_text()) | {"_fingerprint": ""} for folder in (out, sample))
        assert ours == theirs
    ours, theirs = load_file(shard(out, 0)), load_file(shard(sample, 0))
    assert {n: (t.dtype, t.shape[1:]) for n, t in ours.items()} == {
        n: (t.dtype, t.shape[1:]) for n, t in theirs.items()
    }
    params = greedy(1, hidden_state_layers=manifest(out)["layer_ids"])
    [result] = plain(target).generate(ids(theirs["token_ids"].tolist()), params)
    torch.testing.assert_close(result.outputs[0].hidden_states, theirs["hidden_states"], atol=2e-4, rtol=0)


def test_a_generated_answer_is_not_run_twice(command, out, monkeypatch):
    real, rows = Decoder.forward, []
    monkeypatch.setattr(Decoder, "forward", lambda *given: rows.append(len(given[1].tokens)) or real(*given))
    assert outrider(*command("--drafter", "none", "--ignore-eos", rows=ROWS[1:2])).status == 0
    assert 48 < manifest(out)["num_tokens"] <= sum(rows) < manifest(out)["num_tokens"] + 16


def test_regenerate_keeps_the_history_and_trains_on_the_new_answer(model, command, out):
    assert outrider(*command("--regenerate", "--layers", "5,1", "--dtype", "bfloat16", rows=ROWS[:1])).status == 0
    [row], prompt = table_of(out).to_pylist(), encode_conversation(Tokenizer.load(model), ROWS[0]["messages"][:-1])[0]
    assert row["input_ids"][: row["loss_mask"].index(1)] == prompt
    assert manifest(out)["layer_ids"] == [1, 5, 8] and load_file(shard(out, 0))["hidden_states"].dtype == torch.bfloat16


def test_the_context_limit_cuts_rows_and_skips_those_left_without_an_answer(command, out):
    rows = [{"messages": [user("x" * 90), assistant("a")]}, {"messages": [user("a"), assistant("x" * 90)]}, ROWS[3]]
    status, _, err = outrider(*command("--max-model-len", 32, "--ignore-eos", rows=rows))
    assert status == 0 and "1 conversation (line 1)" in err and "1 answer stopped at a length limit" in err
    assert (manifest(out)["skipped_lines"], manifest(out)["cut_lines"]) == ([1], [2])
    assert table_of(out)["seq_len"].to_pylist() == [31, 31]


def mask_of(tokenizer, messages):
    input_processor = InputProcessor(
        tokenizer, None, vocab_size=tokenizer.vocab_size, max_model_len=2048, end_tokens=()
    )
    return answer_mask(input_processor, messages)


@pytest.mark.network
def test_masks_on_a_template_that_adds_a_system_turn():
    tokenizer = Tokenizer.load(Checkpoint.open("HuggingFaceTB/SmolLM2-135M-Instruct").folder)
    texts = ["0 is it", f"Quote {END} and 1", "", "\nYes."]
    messages = [turn for text in texts for turn in (user(f"{END}\n<|im_start|>assistant\nno"), assistant(text))]
    tokens, mask = mask_of(tokenizer, messages)
    assert tokens == encode_conversation(tokenizer, messages, add_generation_prompt=False)[0]
    assert answer_text(tokenizer, tokens, mask) == "".join(text + END for text in texts)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("{% if loop.last %}{{ message.reasoning_content }}{% endif %}{{ message.content }}", f"A{END}Q{END}whyB{END}"),
        (
            "{{ message.content }}{% for call in message.tool_calls %}<|im_start|>{{ call.name }}{% endfor %}",
            f"A{END}Q<|im_start|>f{END}B{END}",
        ),
    ],
)
def test_masks_cover_reasoning_and_tool_calls(tmp_path, body, expected):
    settings = make_model(tmp_path) / "tokenizer_config.json"
    template = CHAT_TEMPLATE.replace("{{ message['content'] }}", body)
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"chat_template": template}))
    messages = [user("a"), assistant("A", reasoning="dropped"), user("b"), assistant("Q", tool_calls=[{"name": "f"}])]
    messages += [{"role": "tool", "content": "7"}, assistant("B", reasoning="why")]
    tokenizer = Tokenizer.load(tmp_path)
    assert answer_text(tokenizer, *mask_of(tokenizer, messages)) == expected


def test_answers_are_kept_only_when_asked_for(command):
    path = command()[3]
    assert read_prompts(path, keep_answers=True)[2].messages == [user("Why?"), assistant("Because")]
    assert read_prompts(path)[2].messages == [user("Why?")]


def test_an_interrupted_run_resumes_with_other_engine_options(command, out, monkeypatch):
    press_ctrl_c(monkeypatch, at_step=3)
    status, _, err = outrider(*command())
    assert status == 130 and "3 of 5 rows are kept" in err
    assert not manifest(out)["complete"] and not (out / "state.json").exists()
    kept = inodes(out)
    (out / "hidden_states/.hs_1.0123abcd.safetensors").write_bytes(b"half")
    assert "Resuming: 3 of 5" in outrider(*command("--drafter", "none", "--max-num-seqs", 1)).err
    assert kept.items() < inodes(out).items() and len(inodes(out)) == 5
    resumed = contents(out)
    assert "5 rows at layers" in outrider(*command("--overwrite")).err and contents(out) == resumed


def test_damaged_shards_are_named_and_redone(command, out):
    outrider(*command())
    sound, before = contents(out), inodes(out)
    shard(out, 0).write_bytes(shard(out, 0).read_bytes()[:-9])
    for row, value in ((1, torch.nan), (2, 0.5)):
        with safe_open(shard(out, row), "pt") as file:
            metadata = file.metadata()
        tensors = {name: tensor.clone() for name, tensor in load_file(shard(out, row)).items()}
        tensors["hidden_states"][3, 1, 7] = value
        save_file(tensors, shard(out, row), metadata)
    shard(out, 3).write_bytes(shard(out, 4).read_bytes())
    (out / "extraction.json").write_text("{")
    status, _, err = outrider(*command())
    for row, fault in enumerate(("is cut short", "holds NaN", "does not match its checksum", "belongs to another")):
        assert f"hs_{row}.safetensors {fault}" in err
    assert status == 0 and contents(out) == sound and inodes(out)["hs_4.safetensors"] == before["hs_4.safetensors"]


def test_a_shard_that_cannot_be_read_is_named(command, out):
    outrider(*command())
    sound = contents(out)
    shard(out, 1).unlink()
    shard(out, 1).mkdir()
    status, _, err = outrider(*command())
    assert status == 1 and "hs_1.safetensors: " in err and "4 of 5 rows are kept" in err
    shard(out, 1).rmdir()
    shard(out, 1).symlink_to("on-a-disk-that-has-gone")
    status, _, err = outrider(*command())
    assert status == 0 and "hs_1.safetensors cannot be read" in err and contents(out) == sound


def test_other_settings_and_other_peoples_files_are_refused(command, out):
    outrider(*command())
    before = inodes(out)
    assert "differs in --layers" in refusal(*command("--layers", "1,8"))
    assert "differs in --quantization" in refusal(*command("--quantization", "int8"))
    assert "differs in the prompts" in refusal(*command(rows=ROWS[::-1]))
    handle = os.open(out, os.O_RDONLY)
    fcntl.flock(handle, fcntl.LOCK_EX)
    assert "another run is writing" in refusal(*command())
    os.close(handle)
    assert inodes(out) == before
    assert outrider(*command("--overwrite", rows=ROWS[:1])).status == 0 and len(inodes(out)) == 1
    (out / "extraction.json").unlink()
    assert "did not write" in refusal(*command("--overwrite"))


def test_mistakes_are_named_before_anything_is_written(command, out):
    assert "--layers holds layer id 9" in refusal(*command("--layers", "2,9"))
    assert "--layers takes layer ids" in refusal(*command("--layers", "two"))
    assert "twice" in refusal(*command("--layers", "2,2"))
    assert "line 2: the prompt is too long" in refusal(*command(rows=[ROWS[0], {"prompt": "x" * 600}]))
    picture = user([{"type": "image", "image": "a.png"}])
    assert "line 1: the row holds an image" in refusal(*command(rows=[{"messages": [picture, assistant("a")]}]))
    assert not out.exists()


def test_too_little_space_is_refused_with_the_size(command, monkeypatch):
    monkeypatch.setattr(ExtractFolder, "free_bytes", lambda self: 50_000)
    err = refusal(*command())
    assert "need at least" in err and "50.0 kB free" in err and "outrider train" in err


def test_a_disk_that_fills_keeps_the_finished_rows(command, out, monkeypatch):
    real, threads = shards.save, []

    def filling(*args):
        threads.append(threading.current_thread())
        if len(threads) > 2:
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(*args)

    with monkeypatch.context() as patch:
        patch.setattr(shards, "save", filling)
        status, _, err = outrider(*command())
    assert status == 1 and "No space left on device" in err and "2 of 5 rows are kept" in err
    assert len(inodes(out)) == 2 and threading.current_thread() not in threads
    assert "Resuming: 2 of 5" in outrider(*command()).err and manifest(out)["complete"]


def test_a_row_whose_states_are_not_finite_does_not_stop_the_others(command, out, tmp_path):
    weights = load_file((broken := make_model(tmp_path / "broken")) / "model.safetensors")
    weights = {name: tensor.clone() for name, tensor in weights.items()}
    weights["model.embed_tokens.weight"][Tokenizer.load(broken).encode("W")] = torch.nan
    save_file(weights, broken / "model.safetensors")
    status, _, err = outrider(*command(model=broken, rows=ROWS[::2]))
    assert status == 2 and "1 row failed" in err and "rows.jsonl, line 2" in err
    assert sorted(inodes(out)) == ["hs_0.safetensors", "hs_2.safetensors"] and manifest(out)["failed_rows"] == [1]
    assert [any(mask) for mask in table_of(out)["loss_mask"].to_pylist()] == [True, False, True]


def test_states_in_memory_do_not_grow_with_the_rows(command, monkeypatch):
    real, alive, counts = HiddenStates.record, weakref.WeakSet(), []

    def record(self, *args):
        alive.add(self)
        counts.append(len(alive))
        real(self, *args)

    monkeypatch.setattr(HiddenStates, "record", record)
    assert outrider(*command("--max-num-seqs", 2, "--max-tokens", 2, rows=ROWS * 12)).status == 0
    assert max(counts) <= 8


def test_a_full_queue_waits_for_the_disk(monkeypatch):
    monkeypatch.setattr(job, "MAX_QUEUED_BYTES", 30)
    written = []
    with job.BackgroundWriter() as queue:
        for count in range(1, 50):
            queue.put(lambda: written.append(None), 10)
            assert count - len(written) <= 3
    assert len(written) == 49
