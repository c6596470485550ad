"""scripts/compare_peers.py, with scripted engines whose speeds are made up, and with our own on a tiny model."""

import json
import subprocess
import sys
import time
from contextlib import closing
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from support.environment import ROOT
from support.tiny import make_model

from outrider import LLM, SamplingParams

SCRIPTS = ROOT / "scripts"
CONDITIONS = {"cpu": "a processor", "threads": 2, "max_tokens": 128, "large": "a/L", "medium": "a/M", "small": "a/S"}

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="the benchmark needs Linux")]


@pytest.fixture
def peers(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)
    names = ("chart", "scenarios", "kit", "processes", "prompts", "quality", "report", "results", "settings", "runs")
    return SimpleNamespace(**{name: import_module(f"peers.{name}") for name in names})


def pace(setting):
    """Tokens a second. llama.cpp is the best plain peer with flash attention, and OpenVINO speculates best."""
    options = setting.options
    if setting.engine == "Outrider":
        return {"none": 12, "auto": 19, "lookup": 19}.get(str(options["drafter"]), 30)
    if setting.engine == "llama.cpp":
        return 10 if options["-fa"] == "on" else 8
    if setting.engine == "Transformers":
        return 2
    return 12 if setting.draft and options.get("num_assistant_tokens") == 5 else 9 - len(options) / 10


class Stage:
    """Starts scripted engines, and notes what they are asked."""

    def __init__(self, peers, path, *, fails=lambda setting, prompt: None, limit=48, version="1"):
        self.calls, self.open, self.fails, self.version = [], [], fails, version
        self.results = peers.results.Results(path)
        self.results.begin(CONDITIONS)
        prompts = SimpleNamespace(
            benchmark=[[number] for number in range(100, 112)],
            tuning=lambda: [[1], [2], [3]],
            short=lambda count, spare=True: [[200 + number] for number in range(count)],
            long=lambda count, length: [[length + number] * length for number in range(count)],
        )
        interleaver = peers.runs.Interleaver(self.results, self.start, [0])
        engines = ["OpenVINO GenAI", "llama.cpp", "Transformers"]
        self.scenarios = peers.scenarios.Scenarios(None, interleaver, prompts, engines, "a/L", "a/M", "a/S", 128, limit)

    def start(self, setting):
        def call(method, prompts, max_tokens, exact=False, speculate=True):
            self.calls.append((str(setting), prompts[0][0]))
            self.fails(setting, prompts[0][0])
            loops = prompts == [[105]] and setting.engine == "llama.cpp"
            answer = [7] * max_tokens if loops else list(range(max_tokens))
            speed = pace(setting) if speculate else 12
            seconds, wait = (max_tokens - 1) / speed, sum(map(len, prompts)) / (10 * speed)
            times = {"seconds": wait + seconds, "first_token_seconds": wait, "decode_seconds": seconds}
            native = {"kernel_seconds": 0.88 * seconds, "lookup_seconds": 0, "peak_bytes": 1e8}
            return {"answers": [answer] * len(prompts), **times, **native}

        self.open.append(setting)
        return SimpleNamespace(version=self.version, call=call, close=lambda: self.open.remove(setting))

    def timed(self):
        return [(setting, prompt) for setting, prompt in self.calls if 100 <= prompt < 200]


def row(text, start):
    return next(line for line in text.splitlines() if line.startswith(f"| {start}"))[2:-2].split(" | ")


def test_the_table_sets_us_against_the_tuned_peers(peers, tmp_path):
    stage = Stage(peers, tmp_path / "results.jsonl")
    for scenario in peers.scenarios.SCENARIOS[:-1]:
        stage.scenarios.run(scenario)
    text = peers.report.markdown(peers.results.Results(tmp_path / "results.jsonl"))

    plain = "10.0 tokens/s: llama.cpp Q8_0, -fa on, -lm none"
    # One peer loops on one of the twelve prompts, which then counts for nobody.
    assert row(text, "int8 plain")[1:] == ["1.1x", "12.0 tokens/s", plain, "1.20x", "1.20 to 1.20", "11"]
    assert row(text, "int8 with the default")[1::3] == ["2.0x", "1.90x"]
    best = row(text, "The same, against")
    assert best[3:5] == ["12.0 tokens/s: OpenVINO GenAI int8, draft S int8, num_assistant_tokens=5", "2.50x"]
    assert row(text, "Our best int4")[2] == "30.0 tokens/s"
    assert row(text, "Prefill")[3:5] == ["100.0 tokens/s: llama.cpp Q8_0, -fa on, -lm none", "1.20x"]
    assert row(text, "prefill | Transformers")[2] == "1 of 3"
    assert row(text, "Lookup against plain")[4:] == ["1.58x", "1.58 to 1.58", "4"]
    assert row(text, "Share of a step")[1:3] == ["under 10%", "12.0%"]
    assert row(text, "Mean KL")[2] == "not measured"
    assert not stage.open


def test_engines_rotate_within_each_task_and_see_each_prompt_once(peers, tmp_path):
    stage = Stage(peers, tmp_path / "results.jsonl")
    stage.scenarios.run("medium")
    timed = stage.timed()
    firsts = [setting for setting, _ in timed[::2]]
    assert len(set(timed)) == len(timed) == 24
    assert all(firsts[number] != firsts[number + 6] for number in range(6)) and firsts[0] != firsts[1]


def test_a_resumed_scenario_goes_on_in_fresh_processes(peers, tmp_path):
    def interrupt(setting, prompt):
        if prompt == 103 and setting.engine == "Outrider":
            raise KeyboardInterrupt

    path = tmp_path / "results.jsonl"
    first = Stage(peers, path, fails=interrupt)
    with pytest.raises(KeyboardInterrupt):
        first.scenarios.run("medium")
    assert not first.open
    with path.open("a") as file:
        file.write('{"heat": "medium", "si')

    second = Stage(peers, path, limit=6)
    second.scenarios.run("medium")
    assert sorted(prompt for _, prompt in second.calls) == [0, 0, 103, 103, 104, 104, 105, 105]
    assert len(peers.results.Results(path).of("medium")) == 6

    second.results.forget("medium")
    third = Stage(peers, path, limit=1)
    third.scenarios.run("medium")
    assert [prompt for _, prompt in third.calls] == [0, 100, 0, 100]


def test_a_failed_setting_is_reported_and_a_changed_best_setting_is_not_mixed_in(peers, tmp_path):
    def refuse(setting, prompt):
        if setting.options.get("num_assistant_tokens") == 5:
            raise peers.processes.EngineError("too many")

    path = tmp_path / "results.jsonl"
    stage = Stage(peers, path, fails=refuse, limit=2)
    stage.scenarios.run("medium")
    assert "num_assistant_tokens=5 | too many |" in peers.report.markdown(stage.results)
    stage.results.forget("tune")
    with pytest.raises(ValueError, match=r"begun with other engines.*--again"):
        Stage(peers, path).scenarios.run("medium")
    with pytest.raises(ValueError, match=r"no longer the fastest.*--only medium --again"):
        Stage(peers, path).scenarios.run("tune")


def test_another_build_does_not_continue_a_scenario(peers, tmp_path):
    Stage(peers, tmp_path / "results.jsonl", limit=2).scenarios.run("medium")
    stage = Stage(peers, tmp_path / "results.jsonl", limit=3, version="2")
    with pytest.raises(ValueError, match="1, not 2; take it from its start with --only medium --again"):
        stage.scenarios.run("medium")
    stage.scenarios.restart(["medium"])
    stage.scenarios.run("medium")
    assert [run["engines"]["ours"]["version"] for run in stage.results.of("medium")] == ["2"] * 3


def test_a_restart_that_the_tuning_refuses_keeps_the_old_runs(peers, tmp_path):
    stage = Stage(peers, tmp_path / "results.jsonl", limit=2)
    stage.scenarios.run("int8")
    with pytest.raises(ValueError, match="--only tune --again"):
        replace(stage.scenarios, engines=["llama.cpp"]).restart(["int8"])
    assert len(stage.results.of("int8")) == 2


@pytest.mark.parametrize("text", ["notes", "notes\n", '{"turns": ["Hi"]}\n', '{"format_version": 99}\n'])
def test_a_foreign_file_is_refused(peers, tmp_path, text):
    (tmp_path / "other").write_text(text)
    with pytest.raises(ValueError, match="line 1: not a result"):
        peers.results.Results(tmp_path / "other")


def test_the_file_keeps_the_keys_of_its_first_format(peers, tmp_path):
    Stage(peers, path := tmp_path / "results.jsonl").results.add_run("int8", {"ours": {}})
    assert json.loads(path.read_text().splitlines()[-1]) == {"heat": "int8", "sides": {"ours": {}}}
    assert peers.results.Results(path).of("int8") == [{"scenario": "int8", "engines": {"ours": {}}}]


def test_other_conditions_are_refused(peers, tmp_path):
    Stage(peers, tmp_path / "results.jsonl")
    with pytest.raises(ValueError, match="threads 2, and this run has 4"):
        peers.results.Results(tmp_path / "results.jsonl").begin(CONDITIONS | {"threads": 4})


def test_a_missing_model_file_comes_with_its_command(peers, tmp_path):
    kit = peers.kit.Kit(1, Path(sys.executable), tmp_path, tmp_path)
    with pytest.raises(ValueError, match=r"optimum-cli export openvino -m a/L .*int4"):
        kit.check(peers.settings.Setting("OpenVINO GenAI", "a/L", "int4"))
    with pytest.raises(ValueError, match="llama-server with --llama-cpp"):
        kit.check(peers.settings.Setting("llama.cpp", "a/L", "Q4_0"))


def test_the_chart_names_each_engine(peers, tmp_path):
    pytest.importorskip("matplotlib")
    stage = Stage(peers, tmp_path / "results.jsonl")
    stage.scenarios.run("int8")
    peers.chart.write_chart(stage.results, tmp_path / "speed.svg")
    drawn = (tmp_path / "speed.svg").read_text()
    for label in ("Outrider, lookup + S draft", "Outrider, default", "llama.cpp, plain", "30.0  (3.0x)"):
        assert label in drawn


def test_long_prompts_are_exact_and_share_nothing_with_the_benchmark(peers, tmp_path):
    model, path = make_model(tmp_path / "model"), tmp_path / "prompts.jsonl"
    path.write_text("".join(json.dumps({"prompt": f"<{number}>" * 100}) + "\n" for number in range(54)))
    prompts = peers.prompts.Prompts(path, str(model))
    long = prompts.long(2, 700)
    texts = list(map(prompts._tokenizer.decode, long))
    assert list(map(len, long)) == [700, 700] and all("saying what it reports." in text for text in texts)
    assert "<48>" in texts[0] and "<48>" not in texts[1] and "<47>" not in texts[0]
    with pytest.raises(ValueError, match="use a longer file"):
        prompts.long(4, 700)


def test_our_engine_answers_as_the_library_does_and_is_held_still(peers, tmp_path):
    model, prompt = str(make_model(tmp_path)), [5, 6, 7, 5, 6]
    with LLM(model, quantization="int8", drafter="none") as llm:
        [expected] = llm.generate({"prompt_token_ids": prompt}, SamplingParams(temperature=0, max_tokens=12))
    with closing(peers.kit.Kit(1).start(peers.settings.ours(model, 8, "ngram", profile=True))) as engine:
        reply, process = engine.call("generate", prompts=[prompt], max_tokens=12), psutil.Process(engine.child.pid)
        wait_for(lambda: process.status() == psutil.STATUS_STOPPED)
    assert reply["answers"] == [expected.outputs[0].token_ids]
    assert 0 < reply["kernel_seconds"] < reply["decode_seconds"]
    assert not process.is_running()


def test_quality_is_scored_on_the_right_positions(peers, tmp_path):
    model = str(make_model(tmp_path))
    reference = peers.quality.Reference(peers.kit.Kit(1), model, [[5, 6, 7], list(range(10, 80))], 6)
    exact, coarse = (
        peers.quality.means(reference.compare(peers.quality.scoring_setting(model, name)))
        for name in ("float32", "int4")
    )
    assert exact[1] < 1e-8 and exact[2] == 1 and coarse[1] > 1e-5


def test_a_stopped_worker_dies_with_its_parent():
    code = (
        "import signal, sys; from peers.processes import Process; engine = Process(['sleep', '600'], 1); "
        "engine.child.send_signal(signal.SIGSTOP); print(engine.child.pid, flush=True); sys.stdin.read()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], cwd=SCRIPTS, **pipes) as parent:
        worker = psutil.Process(int(parent.stdout.readline()))
        wait_for(lambda: worker.status() == psutil.STATUS_STOPPED)
        parent.kill()
    wait_for(lambda: is_dead(worker))


def is_dead(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def wait_for(condition):
    for _ in range(600):
        if condition():
            return
        time.sleep(0.05)
    pytest.fail("it never happened")
