"""Files that an earlier Outrider wrote still work. A failure here is mended in the code, never in samples/v1.

The model is stored with them and runs in float32, so that they hold on any processor.
"""

import json
import lzma
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support.commands import outrider
from support.sample_commands import BATCH, DRAFT, EXTRACT, GENERATE, PHRASES, REPORTS, TRAIN

from outrider.drafters import loader, prior
from outrider.engine.engine import Engine
from outrider.jobs.train.features import FeatureCache
from outrider.jobs.train.trainer import Trainer

SAMPLES = Path(__file__).parent / "samples" / "v1"

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    """With an empty shipped prior, which is indexed before drafting starts."""
    monkeypatch.chdir(shutil.copytree(SAMPLES, tmp_path / "samples"))
    (tmp_path / "prior.txt.xz").write_bytes(lzma.compress(b""))
    monkeypatch.setattr(prior, "TEXT_PATH", tmp_path / "prior.txt.xz")

    def index_now(*arguments):
        (future := prior.start_indexing(*arguments)).result()
        return future

    monkeypatch.setattr(loader, "start_indexing", index_now)


def run(*arguments):
    result = outrider(*arguments)
    assert result.status == 0, result.err
    return result


def read_json(path):
    return json.loads(Path(path).read_text())


def records(text):
    return [json.loads(line) for line in text.splitlines()]


def answers(rows):
    return [(row["index"], row["text"], row["token_ids"], row["finish_reason"]) for row in rows]


def plain_answers():
    return answers(records((SAMPLES / "finished.jsonl").read_text()))


def fields(value, place=""):
    """The place and JSON type of each value, with all of a list's items in one place."""
    if isinstance(value, dict):
        return {field for key, item in value.items() for field in fields(item, f"{place}.{key}")}
    if isinstance(value, list):
        return {(place, "list")}.union(*(fields(item, f"{place}[]") for item in value))
    return {(place, "number" if type(value) in (int, float) else type(value).__name__)}


def assert_has_the_fields(today, sample):
    """A null in the sample may now be any value. Which drafters are recommended depends on timing."""
    found = fields(today)
    places = {place for place, _ in found}
    lost = {field for field in fields(sample) - found if field[1] != "NoneType" or field[0] not in places}
    assert {field for field in lost if field[0] != ".recommendation.drafters[]"} == set()
    assert today.get("format_version") == sample.get("format_version")


def test_a_stopped_batch_resumes():
    _, *kept = Path("stopped.jsonl.journal").read_text().splitlines()
    assert "Resuming: 4 of 6" in run(*BATCH, "--output", "stopped.jsonl").err
    text = Path("stopped.jsonl").read_text()
    assert answers(records(text)) == plain_answers() and set(kept) < set(text.splitlines())
    assert_has_the_fields(records(text)[-1], json.loads(kept[0]))


def test_a_finished_batch_is_recognised(monkeypatch):
    monkeypatch.setattr(Engine, "step", lambda _: pytest.fail("it was answered again"))
    run(*BATCH, "--output", "finished.jsonl")
    assert Path("finished.jsonl").read_bytes() == (SAMPLES / "finished.jsonl").read_bytes()


@pytest.mark.parametrize(("name", "num_kept"), [("extraction-stopped", 4), ("extraction-finished", 6)])
def test_an_extraction_resumes(name, num_kept):
    import pyarrow

    folder, whole = Path(name), SAMPLES / "extraction-finished"
    kept = {path: path.stat().st_ino for path in folder.glob("hidden_states/*")}
    run(*EXTRACT, "--output", folder)
    assert len(kept) == num_kept and kept == {path: path.stat().st_ino for path in kept}
    for row in range(6):
        shards = (load_file(one / f"hidden_states/hs_{row}.safetensors") for one in (folder, whole))
        torch.testing.assert_close(*shards, atol=1e-3, rtol=1e-3)
    for file in ("extraction.json", "state.json", "dataset_info.json"):
        assert_has_the_fields(read_json(folder / file), read_json(whole / file))
    for file, read in (
        ("data-00000-of-00001.arrow", lambda path: pyarrow.ipc.open_stream(path.read_bytes()).read_all().to_pylist()),
        ("token_freq.pt", lambda path: torch.load(path, weights_only=True)),
    ):
        assert read(folder / file) == read(whole / file)


def test_a_stopped_training_run_resumes(monkeypatch):
    folder, step, steps = Path("training-stopped"), Trainer.step, []
    answers_before = sorted(folder.glob("training/answers/*/*"))

    def watched(trainer, fraction):
        if not steps:
            trainer.save(Path("restored.safetensors"))
        steps.append(trainer.progress.steps)
        step(trainer, fraction)

    monkeypatch.setattr(Trainer, "step", watched)
    monkeypatch.setattr(FeatureCache, "_compute", lambda *_: pytest.fail("stored features were not used"))
    run(*TRAIN, "--output", folder)
    assert steps == list(range(30, 40)) and sorted(folder.glob("training/answers/*/*")) == answers_before
    stored = load_file(SAMPLES / folder / "training/state.safetensors")
    torch.testing.assert_close(load_file("restored.safetensors"), stored, atol=0, rtol=0)

    def distance(one):
        """From the head that the same run ended with when the samples were made."""
        ours, theirs = (load_file(head / "model.safetensors") for head in (one, SAMPLES / "head"))
        return sum((ours[name].float() - tensor.float()).square().sum() for name, tensor in theirs.items()) ** 0.5

    assert distance(folder) < distance(SAMPLES / folder) / 2
    report, sample = read_json(folder / "report.json"), read_json(SAMPLES / "head/report.json")
    assert report["answers"] == sample["answers"] and report["training"]["curve"][:7] == sample["training"]["curve"][:7]
    assert_has_the_fields(report, sample)


def test_a_trained_head_drafts_as_it_did():
    def drafts(rows):
        return {(row["index"], *step["tokens"]) for row in rows for step in row["steps"] if step["tokens"][1:]}

    today, sample = records(run(*DRAFT).out), records(Path("drafts.jsonl").read_text())
    assert answers(today) == plain_answers()
    assert len(drafts(today) & drafts(sample)) > 0.8 * len(drafts(sample)) > 10  # rounding can tip a near tie
    assert_has_the_fields(today[0], sample[0])


def test_a_phrase_prior_drafts():
    accepted = {}
    for drafter in ("lookup", "prior"):
        rows = records(run(*GENERATE, "--drafter", drafter, "--num-speculative-tokens", 4).out)
        assert answers(rows) == plain_answers()
        accepted[drafter] = sum(row["metrics"]["num_accepted_tokens"] for row in rows)
    assert accepted["prior"] >= accepted["lookup"] + 8
    run(*PHRASES, "--output", "again")
    assert_has_the_fields(read_json("again/report.json"), read_json("prior/report.json"))


@pytest.mark.parametrize("name", REPORTS)
def test_a_report_has_every_field_that_it_had(name):
    assert_has_the_fields(json.loads(run(*REPORTS[name]).out), read_json(name))


def test_the_info_report_has_every_field_that_it_had():
    assert_has_the_fields(json.loads(run("info", "model", "--json").out), read_json(SAMPLES.with_name("info-v1.json")))


@pytest.mark.parametrize("today", [{"a": [{}], "c": None}, {"a": [{"b": "1"}], "c": None}, {"a": [{"b": 1}]}])
def test_a_lost_or_retyped_field_is_noticed(today):
    sample = {"a": [{"b": 1.5}], "c": None}
    assert_has_the_fields({"a": [{"b": 1, "new": 2}], "c": "known"}, sample)
    with pytest.raises(AssertionError):
        assert_has_the_fields(today, sample)
