import errno
import json
import lzma
import os
import random
import shutil
import socket
import subprocess
import sys
from dataclasses import replace
from itertools import count
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.simulated_gpu import simulated_gpu
from support.tiny import make_model
from support.tiny_heads import make_head

from outrider import LLM, SamplingParams
from outrider.batch import Batch, Segment, Tree
from outrider.cli.commands import run
from outrider.config import EngineOptions
from outrider.drafters import loader, prior
from outrider.jobs.export_job import open_eagle3
from outrider.jobs.prompts import Template
from outrider.jobs.train import initialization
from outrider.jobs.train.answers import read_rows
from outrider.jobs.train.corpus import AnswerStore, Sample, in_groups
from outrider.jobs.train.features import FeatureCache, Features
from outrider.jobs.train.job import TrainJob
from outrider.jobs.train.ranks import Ranks, with_own_device
from outrider.jobs.train.recipe import Recipe, TrainOptions
from outrider.jobs.train.trainer import PackedSamples, Trainer, orthogonalize, row_losses, unroll
from outrider.kv_cache import KvCache
from outrider.llm.llm_engine import LLMEngine
from outrider.text.prompt_files import read_prompts

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_prior")]

SMALL = {"max_tokens": 12, "batch_tokens": 40, "vocab_size": 200, "head_dim": 16, "num_answers": 20}
NO_WRITING = {"generate_share": 0, "num_answers": None}
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"), num_hidden_layers=4)


@pytest.fixture(scope="module")
def llm_engine(model):
    return load(model)


def load(model, **options):
    llm_engine = LLMEngine(EngineOptions(str(model), drafter="none", max_num_seqs=4, device="cpu", **options))
    llm_engine.load()
    return llm_engine


class Watcher:
    """Stops the run at a stage's nth report: politely, as Ctrl-C does, or else at once."""

    def __init__(self, stage=None, nth=0, polite=False):
        self.stage, self.left, self.polite = stage, nth, polite

    def show(self, stage, fraction, detail):
        self.left -= stage == self.stage
        if self.stage and not self.left and not self.polite:
            raise KeyboardInterrupt

    def interrupted(self):
        return self.polite and self.left <= 0


def train(llm_engine, output, watcher=None, recipe=None, **flags):
    options = TrainOptions(output=output, recipe=Recipe(**SMALL | (recipe or {})), **{"steps": 4} | flags)
    rows = read_prompts(options.prompts, keep_answers=options.keep_answers) if options.prompts else []
    job = TrainJob(llm_engine, options, rows, Ranks(CPU))
    with job.workspace.held():
        return job.run(watcher or Watcher())


def command(*arguments):
    with pytest.raises(SystemExit) as ended:
        run(["train", *map(str, arguments)])
    return ended.value.code


def state(output):
    return load_file(output / "training/state.safetensors")


def assert_same_state(one, other):
    torch.testing.assert_close(state(one), state(other), atol=0, rtol=0)


def stored_rows(output):
    return [row for path in output.glob("training/answers/*/*.json") for row in json.loads(path.read_text())["samples"]]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def chat(*turns):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(turns)]


def student_of(llm_engine, head, samples, tmp_path):
    source, design = open_eagle3(str(head), llm_engine.loader)
    cache = FeatureCache(tmp_path / "features", llm_engine, design.taps, 8, 0, 1)
    features = [cache.get(sample) for sample in samples]
    weights = initialization.stored_weights(source, design, llm_engine, features[0].states.float())
    return source, initialization.make_student(design, weights, source.token_ids, Recipe(), llm_engine), features


def everywhere(pack, depth):
    return torch.ones(2, depth, len(pack.tokens), dtype=torch.bool)


def random_sample(seed, length, *spans):
    return Sample.of(str(seed), random.Random(seed).choices(range(3, 320), k=length), spans, "given")


@pytest.mark.parametrize(
    "config",
    [
        None,
        {"draft_vocab_size": 100, "norm_before_residual": True, "fc_norm": True, "norm_output": True},
        {"model_type": "qwen3", "num_hidden_layers": 2, "layer_types": ["sliding_attention"] * 2, "sliding_window": 3},
    ],
)
def test_trainer_and_engine_give_the_same_logits_at_every_depth(model, llm_engine, tmp_path, config):
    head = tmp_path / "head"
    train(llm_engine, head) if config is None else make_head(head, "eagle3", model, **config)
    samples = [random_sample(0, 14, (6, 14)), random_sample(1, 24, (4, 10), (15, 24))]
    source, student, features = student_of(llm_engine, head, samples, tmp_path)
    pack, ops = PackedSamples(samples, features, CPU), llm_engine.engine.ops
    levels = list(unroll(student, pack, 4, everywhere(pack, 4)))
    assert [len(level.places) for level in levels] == [23, 20, 17, 14]
    served = source.load(ops, llm_engine.engine.model, "float32")
    for depth, level in enumerate(levels):
        for place, logits in zip(level.places, level.logits, strict=True):
            text, known = int(pack.texts[place]), int(pack.offsets[place]) + 1
            tokens, cache = samples[text].tokens.tolist(), KvCache(ops, source.cache_shape(torch.float32), 2)
            batch = Batch.build([Segment(Tree.chain(tokens[1 : known + 1]), 1, [0, 1], 0, 1)])
            y = served.forward(batch, served.features(features[text].states[:known].float()), cache)[-1:]
            for slot in range(known + 1, known + 1 + depth):
                batch = Batch.build([Segment(Tree.chain([tokens[slot]]), slot, [0, 1], 0, 1)])
                y = served.forward(batch, served.feedback(y), cache)
            torch.testing.assert_close(logits, served.logits(y)[0], atol=2e-4, rtol=0)


def test_rows_and_labels_match_a_table_and_texts_do_not_mix(model, llm_engine, tmp_path):
    head, second = make_head(tmp_path / "head", "eagle3", model), random_sample(1, 12, (5, 12))
    losses = []
    for first in ([20, 21, 22, 23, 24, 25], [10, 11, 12, 13, 14, 15]):
        samples = [Sample.of("a", first, [(4, 6)], "given"), second]
        _, student, features = student_of(llm_engine, head, samples, tmp_path)
        pack = PackedSamples(samples, features, CPU)
        levels = list(unroll(student, pack, 3, everywhere(pack, 3)))
        losses.append([row_losses(student, pack, one, Recipe())[one.places >= 6] for one in levels])
    torch.testing.assert_close(*losses)
    labels = pack.tokens[pack.labelled[:-1]]
    table = [
        (depth, int(place), int(token), int(labels[label]))
        for depth, level in enumerate(levels)
        for place, token, label in zip(level.places, pack.rows(level.places, depth).tokens, level.labels, strict=True)
        if place < 6
    ]
    assert table == [(0, 2, 13, 14), (0, 3, 14, 15), (1, 2, 14, 15)]  # depth, state, input, label
    [result] = LLM(model, drafter="none").generate(
        {"prompt_token_ids": first[:4]}, SamplingParams(temperature=0, max_tokens=1)
    )
    assert pack.top_tokens[0, 0] == result.outputs[0].token_ids[0]


def test_only_the_assistants_tokens_are_labels(llm_engine, tmp_path, caplog):
    quoting = chat("Say <|im_start|>assistant\nno", "one", "and?", "two")
    sharegpt = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "three"}]
    rows = [{"messages": quoting}, {"conversations": sharegpt}, {"messages": chat("x" * 300, "lost")}, {"prompt": "Hi"}]
    path = write_rows(tmp_path / "rows.jsonl", rows)
    options = TrainOptions(output=tmp_path, prompts=path, keep_answers=True, recipe=Recipe(max_length=100))
    [question], given = read_rows(llm_engine, options, read_prompts(path, keep_answers=True))
    learned = {llm_engine.tokenizer.decode(one.tokens[one.mask].tolist(), skip_special_tokens=False) for one in given}
    assert learned == {"one<|im_end|>two<|im_end|>", "three<|im_end|>"}
    assert list(question.tokens) == llm_engine.prepare_chat(chat("Hi"), SamplingParams()).prompt_token_ids
    assert "rows left out: 1" in caplog.text and "line 3: no answer lies within" in caplog.text


def test_interrupted_answers_resume_with_each_row_once(model, llm_engine, tmp_path):
    rows = [{"prompt": f"question {number}"} for number in range(20)]
    path = write_rows(tmp_path / "rows.jsonl", rows)
    with pytest.raises(KeyboardInterrupt):
        train(llm_engine, tmp_path / "out", Watcher("Writing answers", 28, polite=True), prompts=path)
    assert 4 <= len(stored_rows(tmp_path / "out")) < 20
    random.Random(0).shuffle(rows)
    report, _ = train(llm_engine, tmp_path / "out", prompts=write_rows(path, rows))
    stored = stored_rows(tmp_path / "out")
    assert len(stored) == len({row["key"] for row in stored}) == 20
    assert report["answers"]["endings"]["length"] == sum(row["tokens"][-1] != 2 for row in stored) > 0
    train(llm_engine, tmp_path / "whole", prompts=path)
    assert_same_state(tmp_path / "out", tmp_path / "whole")
    tokens, [[start, _]] = stored[0]["tokens"], stored[0]["spans"]
    params = SamplingParams(temperature=0.6, min_p=0.1, max_tokens=12, seed=int(stored[0]["key"][:15], 16))
    [result] = LLM(model, drafter="none").generate({"prompt_token_ids": tokens[:start]}, params)
    assert result.outputs[0].token_ids == tokens[start:]


def test_a_row_that_fails_is_flagged_and_the_rest_go_on(llm_engine, tmp_path, monkeypatch):
    real, calls = llm_engine.prepare, count()

    def prepare(prompt, params):
        if next(calls) == 2:
            raise ValueError("no room")
        return real(prompt, params)

    monkeypatch.setattr(llm_engine, "prepare", prepare)
    report, _ = train(llm_engine, tmp_path)
    assert report["answers"]["endings"]["failed"] == report["answers"]["skipped"] == 1
    assert [row["ending"] for row in stored_rows(tmp_path) if not row["spans"]] == ["failed: no room"]


def test_a_row_that_failed_is_named_and_asked_again(llm_engine, tmp_path, monkeypatch, caplog):
    path, real = write_rows(tmp_path / "rows.jsonl", [{"prompt": f"row {n}"} for n in range(6)]), llm_engine.prepare

    def prepare(prompt, params):
        if "row 3" in llm_engine.tokenizer.decode(prompt["prompt_token_ids"]):
            raise ValueError("no room")
        return real(prompt, params)

    with monkeypatch.context() as patch:
        patch.setattr(llm_engine, "prepare", prepare)
        train(llm_engine, tmp_path / "out", prompts=path, steps=1)
    assert "rows.jsonl, line 4: no room" in caplog.text
    report, _ = train(llm_engine, tmp_path / "out", prompts=path, steps=1, restart=True)
    assert report["answers"]["samples"] == 5 and "failed" not in report["answers"]["endings"]


def test_a_run_in_which_every_prompt_fails_stops_with_the_cause(llm_engine, tmp_path, monkeypatch):
    def prepare(prompt, params):
        raise ValueError("no room")

    with monkeypatch.context() as patch:
        patch.setattr(llm_engine, "prepare", prepare)
        with pytest.raises(ValueError, match="64 prompts in a row could not be answered: no room"):
            train(llm_engine, tmp_path / "endless", steps=None, minutes=0.2, recipe={"num_answers": None})
        with pytest.raises(ValueError, match="20 of 20 prompts could not be answered: no room"):
            train(llm_engine, tmp_path / "few")
    assert train(llm_engine, tmp_path / "few")[0]["answers"]["skipped"] == 0


def test_finished_answers_outlive_a_crash(llm_engine, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        train(llm_engine, tmp_path, Watcher("Writing answers", 60))
    assert 4 <= len(stored_rows(tmp_path)) < 20


def test_a_resumed_head_keeps_its_vocabulary_and_is_not_set_up_again(llm_engine, tmp_path, monkeypatch):
    train(llm_engine, tmp_path / "whole")
    with pytest.raises(KeyboardInterrupt):
        train(llm_engine, tmp_path / "out", Watcher("Training", 2))
    monkeypatch.setattr(initialization, "choose_vocabulary", lambda samples, size, _: torch.arange(100, 100 + size))
    monkeypatch.setattr(
        initialization, "set_to_copy", lambda *given: pytest.fail("the first weights were solved for again")
    )
    train(llm_engine, tmp_path / "out")
    heads = (load_file(tmp_path / name / "model.safetensors") for name in ("out", "whole"))
    torch.testing.assert_close(*heads, atol=0, rtol=0)


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_a_killed_run_resumes_exactly(llm_engine, tmp_path, monkeypatch, optimizer):
    flags = {"steps": 20, "recipe": {"optimizer": optimizer, "lm_head": "trained"}}
    expected, _ = train(llm_engine, tmp_path / "whole", **flags)
    with pytest.raises(KeyboardInterrupt):
        train(llm_engine, tmp_path / "out", Watcher("Training", 11), **flags)
    saved = (tmp_path / "out/training/state.safetensors").read_bytes()

    def full_disk(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"state\.safetensors could not be written"):
        patch.setattr("outrider.models.heads.head_writer.save_file", full_disk)
        train(llm_engine, tmp_path / "out", **flags)
    assert (tmp_path / "out/training/state.safetensors").read_bytes() == saved
    report, _ = train(llm_engine, tmp_path / "out", **flags)
    assert_same_state(tmp_path / "out", tmp_path / "whole")
    assert report["training"]["curve"] == expected["training"]["curve"]


def test_minutes_count_recorded_work_and_not_the_pause(llm_engine, tmp_path, monkeypatch):
    ticks = count()
    for module in ("answers", "job"):
        monkeypatch.setattr(f"outrider.jobs.train.{module}.perf_counter", lambda: next(ticks) / 4)
    flags = {"steps": None, "minutes": 1.5, "recipe": {"num_answers": None, "generate_share": 0.9, "max_epochs": 999}}
    expected, _ = train(llm_engine, tmp_path / "whole", **flags)
    assert 81 <= expected["answers"]["seconds"] < 85
    assert expected["answers"]["seconds"] + expected["training"]["seconds"] == pytest.approx(90, abs=0.5)
    with pytest.raises(KeyboardInterrupt):
        train(llm_engine, tmp_path / "out", Watcher("Training", 8), **flags)
    ticks = count(10**6)
    train(llm_engine, tmp_path / "out", **flags)
    assert_same_state(tmp_path / "out", tmp_path / "whole")


def test_a_run_with_little_text_ends_early(llm_engine, tmp_path):
    report, _ = train(llm_engine, tmp_path, steps=None, minutes=600, recipe={"max_epochs": 2})
    assert 2 <= report["training"]["tokens"] / report["answers"]["tokens"] < 2.3
    assert report["training"]["curve"][-1]["tokens"] == report["training"]["tokens"]


def test_a_model_on_transformers_gives_the_same_features_and_trains(model, llm_engine, tmp_path):
    hosted = LLMEngine(EngineOptions(str(model), drafter="none", model_impl="transformers", device="cpu"))
    hosted.load()
    sample = random_sample(0, 20, (8, 20))
    ours, theirs = (FeatureCache(tmp_path / "f", one, (1, 4), 4, 0, 1).get(sample) for one in (llm_engine, hosted))
    torch.testing.assert_close(theirs, ours, atol=0.02, rtol=0.01)
    report, _ = train(hosted, tmp_path / "out", recipe={"num_answers": 4})
    assert report["training"]["skipped_steps"] == 0 and open_eagle3(str(tmp_path / "out"), hosted.loader)


def test_cached_and_recomputed_features_train_the_same_head(llm_engine, tmp_path):
    for name, budget in (("all", 1), ("some", 1e-4), ("none", 0)):
        train(llm_engine, tmp_path / name, disk_budget=budget)
        assert_same_state(tmp_path / name, tmp_path / "all")
    all_, some, none = (
        [path.stat().st_size for path in (tmp_path / name).glob("training/features/*/*/*")]
        for name in ("all", "some", "none")
    )
    assert len(all_) == 20 and 0 < sum(some) <= 100_000 and not none


def test_damage_is_named_and_repaired(llm_engine, tmp_path, caplog):
    train(llm_engine, tmp_path)
    expected = state(tmp_path)
    shard = next(tmp_path.glob("training/answers/*/*.json"))
    shard.write_text(shard.read_text().replace("1", "2", 9))
    with pytest.raises(ValueError, match=f"{shard.name} is missing or damaged"):
        train(llm_engine, tmp_path)
    train(llm_engine, tmp_path, restart=True)
    for path in (tmp_path / "training/state.safetensors", *tmp_path.glob("training/features/*/*/*")):
        path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match=r"state\.safetensors is damaged; add --restart"):
        train(llm_engine, tmp_path)
    train(llm_engine, tmp_path, restart=True)
    assert f"{shard.name} is damaged" in caplog.text and "so it is computed again" in caplog.text
    torch.testing.assert_close(state(tmp_path), expected, atol=0, rtol=0)


@pytest.mark.parametrize("byte", [b"\x00", b"\xff"])
def test_overwritten_features_are_computed_again(llm_engine, tmp_path, caplog, byte):
    cache, sample = FeatureCache(tmp_path, llm_engine, (1, 4), 4, 1e9, 1), random_sample(0, 20, (8, 20))
    expected, [path] = cache.get(sample), tmp_path.glob("*/*")
    cache.get(sample)
    assert not caplog.text
    size = sum(tensor.nbytes for tensor in expected)
    path.write_bytes(path.read_bytes()[:-size] + byte * size)
    torch.testing.assert_close(cache.get(sample), expected, atol=0, rtol=0)
    assert f"{path.name} is damaged" in caplog.text


def test_a_head_that_diverged_is_not_written(llm_engine, tmp_path, monkeypatch):
    monkeypatch.setattr("outrider.jobs.train.trainer.orthogonalize", lambda matrix, rows: matrix * torch.inf)
    with pytest.raises(ValueError, match="weights are not finite"):
        train(llm_engine, tmp_path, steps=1)
    assert not (tmp_path / "model.safetensors").exists()


def test_max_length_bounds_invented_prompts_too(llm_engine, tmp_path):
    with pytest.raises(ValueError, match="fill max_length"):
        train(llm_engine, tmp_path, recipe={"max_length": 8, "num_answers": 4})


def test_a_newer_store_is_refused(tmp_path, monkeypatch):
    store = AnswerStore(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr("outrider.jobs.train.corpus.FORMAT_VERSION", 2)
        store.add([random_sample(0, 5, (2, 5))])
    with pytest.raises(ValueError, match="format version 2"):
        store.read(store.shards())


def test_stale_answers_are_never_used(model, llm_engine, tmp_path):
    out, path = tmp_path / "out", write_rows(tmp_path / "rows.jsonl", [{"prompt": f"old {n}"} for n in range(4)])
    train(llm_engine, out, prompts=path)
    write_rows(path, [{"prompt": f"new {n}"} for n in range(3)])
    with pytest.raises(ValueError, match="differs in the prompts"):
        train(llm_engine, out, prompts=path)
    report, [held] = train(llm_engine, out, prompts=path, restart=True)
    assert report["answers"]["samples"] == 2 and "new" in llm_engine.tokenizer.decode(held.tokens.tolist())
    _, [held] = train(llm_engine, out, prompts=path, restart=True, recipe={"max_tokens": 5})
    assert held.num_labels == 5
    settings = shutil.copytree(model, tmp_path / "model") / "tokenizer_config.json"
    settings.write_text(settings.read_text().replace("assistant", "robot"))
    _, [held] = train(load(settings.parent), out, prompts=path, restart=True, recipe={"max_tokens": 5})
    assert "robot" in llm_engine.tokenizer.decode(held.tokens.tolist())


def test_a_second_run_reuses_answers_and_features(llm_engine, tmp_path, monkeypatch):
    train(llm_engine, tmp_path / "first")
    monkeypatch.setattr(llm_engine.engine.model, "forward", None)
    train(llm_engine, tmp_path / "second", answers=tmp_path / "first", recipe=NO_WRITING)
    assert_same_state(tmp_path / "first", tmp_path / "second")


def test_long_and_empty_rows_do_not_end_a_run(llm_engine, tmp_path, caplog):
    rows = [chat("Hi", f"answer {n}") for n in range(6)] + [chat("Hi", "long " * 2000), chat("long " * 2000, "no")]
    path = write_rows(tmp_path / "rows.jsonl", [{"messages": row} for row in rows])
    report, _ = train(llm_engine, tmp_path / "out", prompts=path, keep_answers=True, recipe={"max_length": 100})
    assert report["answers"]["endings"] == {"given": 7} and report["answers"]["tokens"] < 200
    assert "line 8" in caplog.text and report["training"]["skipped_steps"] == 0
    assert all(tensor.isfinite().all() for tensor in state(tmp_path / "out").values())
    samples = [random_sample(0, length) for length in (5, 5, 100, 5)]
    assert [len(group) for group in in_groups(samples, 12)] == [2, 1, 1]


def test_a_step_that_is_not_finite_is_skipped_and_counted(llm_engine, tmp_path, monkeypatch):
    monkeypatch.setattr("outrider.jobs.train.trainer.row_losses", lambda *given: row_losses(*given) * torch.nan)
    report, _ = train(llm_engine, tmp_path)
    assert report["training"]["skipped_steps"] == 4
    assert all(tensor.isfinite().all() for tensor in state(tmp_path).values())
    with pytest.raises(ValueError, match="11 of 11 steps had gradients that were not finite"):
        train(llm_engine, tmp_path, steps=20, restart=True)


def test_an_overfitted_head_is_accepted_in_another_process_as_predicted(model, llm_engine, tmp_path, monkeypatch):
    evaluate, seen = Trainer.evaluate, []

    def on_training_samples(trainer, samples):
        seen[:] = trainer._corpus.training
        # The engine gives a head the target's states in float32. The cache rounds them, which can tip a near tie.
        with monkeypatch.context() as patch:
            patch.setattr(Features, "narrowed", Features)
            patch.setattr(FeatureCache, "get", FeatureCache._compute)
            return evaluate(trainer, seen)

    monkeypatch.setattr(Trainer, "evaluate", on_training_samples)
    recipe = {"num_answers": 9, "temperature": 0, "max_tokens": 16, "batch_tokens": 128, "depth": 4}
    report, _ = train(llm_engine, tmp_path / "head", steps=100, recipe=recipe | {"learning_rate": 0.02})
    predicted = report["training"]["curve"][-1]["tokens_per_step"]
    script = """
import json, sys
from pathlib import Path
from outrider import LLM, SamplingParams
from outrider.jobs.export_job import export_head
export_head(sys.argv[2], "speculators", Path(sys.argv[2] + "-out"))
llm = LLM(sys.argv[1], drafter=sys.argv[2] + "-out", num_speculative_tokens=4)
results = llm.generate(json.loads(sys.argv[3]), SamplingParams(temperature=0, max_tokens=16))
outputs = [result.outputs[0] for result in results]
print(sum(len(one.token_ids) - 1 for one in outputs) / sum(one.metrics.num_steps for one in outputs))
"""
    prompts = json.dumps([{"prompt_token_ids": one.tokens[: one.spans[0][0]].tolist()} for one in seen])
    served = float(subprocess.check_output([sys.executable, "-c", script, model, tmp_path / "head", prompts]))
    assert predicted > 3 and served == predicted


def test_the_weights_that_are_evaluated_are_those_that_are_stored(llm_engine, tmp_path, monkeypatch):
    students = []
    monkeypatch.setattr(
        "outrider.jobs.train.trainer.unroll", lambda *given: students.append(given[0]) or unroll(*given)
    )
    train(llm_engine, tmp_path)
    stored = load_file(tmp_path / "model.safetensors")
    for name in ("fc.weight", "norm.weight", "lm_head.weight"):
        assert torch.equal(students[-1].load(name), stored[name].float())


def test_two_ranks_match_one(model, llm_engine, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": loopback, "WORLD_SIZE": "2"}
    arguments = [sys.executable, "-m", "outrider", "train", model, "--output", tmp_path / "two", "--steps", "4"]
    arguments += ["--recipe", json.dumps(SMALL), "--no-speed", "--device", "cpu"]
    ranks = [subprocess.Popen(arguments, env=os.environ | shared | {"RANK": rank}) for rank in "01"]
    try:
        train(llm_engine, tmp_path / "one")
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    assert len(stored_rows(tmp_path / "two")) == 20
    torch.testing.assert_close(state(tmp_path / "two"), state(tmp_path / "one"), atol=2e-5, rtol=0)


def test_each_process_takes_its_own_gpu(monkeypatch):
    def choose_device(name):
        return torch.device("cuda:0" if name in ("auto", "cuda") else name)

    def placed(name):
        return with_own_device(EngineOptions("model", device=name)).device

    monkeypatch.setattr("outrider.jobs.train.ranks.choose_device", choose_device)
    assert [placed(name) for name in ("auto", "cuda:3", "cpu")] == ["cuda:0", "cuda:3", "cpu"]
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert [placed(name) for name in ("auto", "cuda", "cpu")] == ["cuda:1", "cuda:1", "cpu"]
    with pytest.raises(ValueError, match="every process on one GPU"):
        placed("cuda:0")


def test_target_and_head_share_a_simulated_gpu(model, tmp_path, monkeypatch):
    step, seen = Trainer.step, set()

    def watched(trainer, fraction):
        seen.add((str(trainer.student.device), str(trainer.student.target.embedding.device)))
        step(trainer, fraction)

    monkeypatch.setattr(Trainer, "step", watched)
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    recipe = json.dumps(SMALL | {"num_answers": 3, "max_tokens": 4})
    flags = ["--output", tmp_path, "--steps", 2, "--recipe", recipe, "--raw", "--disk-budget", 0, "--no-speed"]
    flags += ["--device", "cuda", "--enforce-eager"]  # graphs cannot be simulated
    flags += ["--max-num-batched-tokens", 16, "--max-num-seqs", 4]
    with simulated_gpu(2**32):
        assert command(model, *flags) == 0
        assert command(model, *flags) == 0  # which restores the state
    assert seen == {("cuda:0", "cuda:0")} and torch.get_float32_matmul_precision() == "highest"


def test_a_new_head_favours_copies_before_it_has_learned_anything(tmp_path):
    llm_engine = load(make_model(tmp_path / "model", hidden_size=256, num_hidden_layers=3))
    texts = [random.Random(seed).sample(range(3, 320), 30) for seed in range(36)]
    samples = [Sample.of(str(seed), text * 2, [(33, 60)], "given") for seed, text in enumerate(texts)]
    features = FeatureCache(tmp_path / "features", llm_engine, (0, 3), 8, 1e9, 1)

    def lift_of_the_copy(attention_init):
        recipe = Recipe(attention_init=attention_init, taps=(0, 3), head_dim=64).sized(256, 0)
        design, states = initialization.new_design(recipe, llm_engine.spec), features.get(samples[0]).states.float()
        seen = ((torch.from_numpy(one.tokens).long(), features.get(one).states) for one in samples[:32])
        weights = initialization.new_weights(design, recipe, llm_engine, None, states, seen, 0)
        pack = PackedSamples(samples[32:], [features.get(one) for one in samples[32:]], CPU)
        [level] = unroll(initialization.make_student(design, weights, None, recipe, llm_engine), pack, 1)
        return level.logits.gather(1, pack.tokens[level.places + 2, None]).mean() / level.logits.std()

    assert lift_of_the_copy("copy") > 0.5 and abs(lift_of_the_copy("self")) < 0.25


def test_fine_tuning_a_head_without_a_final_norm_adds_none(model, llm_engine, tmp_path):
    head = make_head(tmp_path / "head", "eagle3", model, architectures=["LlamaForCausalLMEagle3"], norm_output=False)
    tensors = load_file(head / "model.safetensors")
    save_file({name.replace("layers.0", "midlayer"): one for name, one in tensors.items()}, head / "model.safetensors")
    train(llm_engine, tmp_path / "out", start_from=str(head), recipe={"vocab_size": None, "head_dim": 128})
    before, after = (open_eagle3(str(folder), llm_engine.loader)[1] for folder in (head, tmp_path / "out"))
    assert before.norm_before_head is after.norm_before_head is False and before.taps == after.taps


def test_fine_tuning_keeps_shape_and_vocabulary(model, llm_engine, tmp_path):
    head = make_head(tmp_path / "head", "eagle3", model, draft_vocab_size=100, norm_output=True)
    train(llm_engine, tmp_path / "out", start_from=str(head), recipe={"vocab_size": None, "head_dim": 128})
    before, after = (load_file(folder / "model.safetensors") for folder in (head, tmp_path / "out"))
    assert before.keys() == after.keys() and torch.equal(before["d2t"], after["d2t"])
    assert (after["fc.weight"] - before["fc.weight"]).abs().max() < 0.03
    assert not torch.equal(after["fc.weight"], before["fc.weight"].bfloat16())
    assert open_eagle3(str(tmp_path / "out"), llm_engine.loader)[1].norm_feedback


def test_every_other_choice_of_recipe_trains(llm_engine, tmp_path):
    recipe = {"loss": "kl", "lm_head": "random", "fc_init": "random", "attention_init": "random", "normed": True}
    train(llm_engine, tmp_path, recipe=recipe | {"taps": [3, 1], "num_heads": 4, "num_kv_heads": 2, "window": 5})
    _, design = open_eagle3(str(tmp_path), llm_engine.loader)
    assert (design.taps, design.decoder.windows, design.decoder.num_kv_heads) == ((1, 3), (5,), 2)
    assert design.norm_feedback and len(design.tap_norms) == 2


def test_muon_evens_out_singular_values():
    matrix = torch.randn(16, 100, generator=torch.Generator().manual_seed(0)) * torch.logspace(0, 1.5, 16)[:, None]
    values = torch.linalg.svdvals(orthogonalize(matrix, 16)) / 2
    assert 0.6 < values.min() < values.max() < 1.3


@pytest.mark.parametrize("plots", [True, False])
def test_the_command_leaves_a_drafter_a_card_and_a_plot(model, tmp_path, capsys, monkeypatch, plots):
    if not plots:
        monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    flags = ["--steps", 2, "--recipe", json.dumps(SMALL), *([] if plots else ["--no-speed"])]
    assert command(model, "--output", tmp_path, *flags) == 0
    printed, card = capsys.readouterr(), (tmp_path / "README.md").read_text()
    assert "held out: first draft" in printed.err and "Held out" in card and str(model.parent) not in card
    assert (tmp_path / "acceptance.png").exists() == ("acceptance.png" in card) == plots
    assert ("without Matplotlib" in printed.err) != plots
    assert ("Speed with lookup and DIR" in printed.out) == plots
    assert "embed_tokens.weight" not in load_file(tmp_path / "model.safetensors")


def test_a_failed_timing_leaves_the_card(model, tmp_path, monkeypatch):
    def fail(*given):
        raise ValueError("no memory")

    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    monkeypatch.setattr("outrider.jobs.train.report.try_drafter", fail)
    assert command(model, "--output", tmp_path, "--steps", 1, "--recipe", json.dumps(SMALL)) == 2
    assert "Held out" in (tmp_path / "README.md").read_text()


def test_flags_that_find_nothing_to_act_on_are_named(llm_engine, tmp_path, caplog):
    def read(rows, **flags):
        path = write_rows(tmp_path / "rows.jsonl", rows)
        options = TrainOptions(output=tmp_path, prompts=path, keep_answers=True, **flags)
        return read_rows(llm_engine, options, read_prompts(path, keep_answers=True))

    read([{"prompt": "a"}, {"prompt": "b"}])
    assert "--keep-answers found none" in caplog.text
    with pytest.raises(ValueError, match="only one distinct row"):
        read([{"prompt": "a"}] * 2)
    with pytest.raises(ValueError, match="a system message of its own"):
        read([{"messages": [{"role": "system", "content": "x"}, *chat("a", "b")]}], template=Template(system="y"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--minutes", 1, "--steps", 1], "give only one"),
        (["--minutes", 0], "--minutes must be"),
        (["--recipe", "{depth"], "takes a JSON object"),
        (["--recipe", '{"deph": 2}'], "did you mean 'depth'"),
        (["--recipe", '{"taps": [9]}'], "ids run from 0 to 4"),
        (["--recipe", '{"num_heads": 5}'], "do not divide"),
        (["--from", "x", "--recipe", '{"vocab_size": 5}'], "--from keeps"),
        (["--method", "lookup", "--steps", 1], "is for heads"),
        (["--method", "lookup", "--recipe", '{"depth": 2}'], "depth in --recipe is for heads"),
        (["--method", "lookup", "--seed", 3], "--seed is for heads"),
        (["--method", "lookup", "--disk-budget", 3], "--disk-budget is for heads"),
        (["--steps", 1, "--recipe", '{"generate_share": 0.2}'], "no effect with --steps"),
        (["--steps", 1, "--recipe", '{"max_epochs": 2}'], "no effect with --steps"),
        (["--recipe", '{"top_k": 21}'], "top_k must be an integer from 1 to 20"),
        (["--recipe", '{"generate_share": 0}'], "nothing to learn from"),
        (["--device", "cuda:99"], "use "),
        (["--tensor-parallel-size", 2], "No such option"),
        (["--draft-tensor-parallel-size", 1], "No such option"),
        (["--keep-answers"], "needs conversations"),
        (["--answers", "absent"], "has none from this model"),
    ],
)
def test_mistakes_are_named_before_the_weights_load(model, tmp_path, capsys, monkeypatch, flags, message):
    monkeypatch.setattr(LLMEngine, "load", None)
    assert command(model, "--output", tmp_path / "out", *flags) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_a_folder_in_use_is_left_alone(model, llm_engine, tmp_path):
    with pytest.raises(ValueError, match="neither empty nor a training run"):
        train(llm_engine, model, restart=True)
    options = TrainOptions(output=tmp_path, steps=4, recipe=Recipe(**SMALL))
    with (
        TrainJob(llm_engine, options, [], Ranks(CPU)).workspace.held(),
        pytest.raises(ValueError, match="another run is writing"),
    ):
        train(llm_engine, tmp_path)


def test_a_file_system_without_locks_takes_a_run(llm_engine, tmp_path, monkeypatch):
    def no_locks(file, operation):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("fcntl.flock", no_locks)
    train(llm_engine, tmp_path)
    assert (tmp_path / "model.safetensors").is_file()


def test_a_phrase_prior_is_loaded_as_lookup(model, llm_engine, tmp_path, monkeypatch):
    (tmp_path / "shipped.xz").write_bytes(lzma.compress(b"nothing of use"))
    monkeypatch.setattr(prior, "TEXT_PATH", tmp_path / "shipped.xz")
    monkeypatch.setattr(loader, "start_indexing", prior.start_indexing)
    words = make_model(tmp_path / "words", vocab_size=200)  # whose answers survive being spelled out
    out, path = tmp_path / "out", write_rows(tmp_path / "rows.jsonl", [{"prompt": f"w{n} w9"} for n in range(10, 16)])
    flags = ["--prompts", path, "--raw", "--recipe", '{"temperature": 0, "max_tokens": 32}']
    assert command(words, "--output", out, "--method", "lookup", *flags) == 0
    assert "Speed with DIR" in (out / "README.md").read_text()
    params, outputs = SamplingParams(temperature=0, max_tokens=32, prediction="w3"), []
    for drafter in ("lookup", out, ["lookup", out]):
        own = LLMEngine(EngineOptions(str(words), drafter=drafter, num_speculative_tokens=4))
        own.load()
        own.engine.drafter.wait_until_ready()
        generations = [own.prepare(f"w{n} w9", replace(params, cache_salt=str(n))) for n in range(10, 16)]
        list(own.run(generations))
        outputs.append([generation.result().outputs[0] for generation in generations])
    assert [one.token_ids for one in outputs[0]] == [one.token_ids for one in outputs[1]]
    steps = [sum(one.metrics.num_steps for one in side) for side in outputs]
    assert steps[1] == steps[2] < 0.7 * steps[0]
    assert len(list(Path(out, "index").iterdir())) == 1
    for content, message in ((b"junk", "is damaged"), (lzma.compress(b'{"format_version": 2}'), "format version 2")):
        (out / prior.PRIOR_FILE).write_bytes(content)
        with pytest.raises(ValueError, match=message):
            LLM(words, drafter=out)
